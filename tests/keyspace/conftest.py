import pytest

from tests.keyspace.commands import Commands
from tests.servers.kvrocks import Kvrocks


@pytest.fixture
def start_kvrocks(tmp_path_factory):
    """Starts servers for this test alone: a log and a checkpoint outlive FLUSHALL."""
    servers = []

    def start(config=None):
        servers.append(Kvrocks(tmp_path_factory.mktemp("kvrocks"), config))
        return servers[-1].start()

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def kvrocks(start_kvrocks):
    return start_kvrocks()


@pytest.fixture
def source(kvrocks):
    with kvrocks.client() as client:
        yield client.execute_command


@pytest.fixture
def commands(kafka, prefix, tmp_path):
    commands = Commands(kafka, prefix, tmp_path)
    yield commands
    commands.kill_all()


@pytest.fixture(params=["redis", "kvrocks"])
def target_url(request, start_kvrocks):
    return request.getfixturevalue("redis_url") if request.param == "redis" else start_kvrocks().url
