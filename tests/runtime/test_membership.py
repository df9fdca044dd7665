from contextlib import closing

from pipeline.settings import Settings
from pipeline.transport.cluster import Cluster, TopicSpec
from pipeline.transport.membership import Membership
from tests.servers.waiting import wait_for


def test_a_member_that_is_fenced_gives_up_its_partitions_and_joins_again(kafka, prefix):
    settings, topic = Settings(brokers=kafka), f"{prefix}t"
    Cluster(settings).ensure([TopicSpec(topic, 1)])

    def seated(member):
        member.poll()
        return member.owned

    with closing(Membership(settings, topic, [topic], "seat")) as first:
        wait_for(lambda: seated(first), 60)
        with closing(Membership(settings, topic, [topic], "seat")) as second:
            wait_for(lambda: seated(second), 60)
        assert wait_for(first.poll, 60) == {(topic, 0)}
        wait_for(lambda: seated(first), 60)
