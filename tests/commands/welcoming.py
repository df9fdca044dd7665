"""A stream that sends commands, with their handler and a subscriber, which note each call in a file."""

from pipeline import Topology, record
from tests.commands.journalled import Announcements, Job, Listener, note


@record("test.Member", primary_key="name")
class Member:
    name: str
    visits: int = 0


topology = Topology("welcoming")
members = topology.source("members", Member)
members.materialize("members")
members.to_commands("jobs", lambda member: Job(key=member.name), once_per="name")
topology.command("jobs", Job)(lambda job: note("calls", job.key))
topology.subscribe("events", Listener())
topology.announce_to(Announcements())
