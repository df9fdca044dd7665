import socket

import pytest

from pipeline.settings import Settings


@pytest.fixture
def settings(kafka, prefix):
    return Settings(brokers=kafka, prefix=prefix, partitions=1)


@pytest.fixture
def no_broker():
    """Settings for a port that this test holds and nothing listens on."""
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield Settings(brokers=f"127.0.0.1:{ours.getsockname()[1]}", connect_timeout=0.3)
