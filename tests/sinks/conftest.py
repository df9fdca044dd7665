from contextlib import ExitStack, closing

import pytest

from pipeline.sinks import open_sink


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/new folder?/sink.db"


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def connect(url):
    """Makes another sink on the same database, as another worker would."""
    with ExitStack() as stack:
        yield lambda url=url, **options: stack.enter_context(closing(open_sink(url, **options)))


@pytest.fixture
def sink(connect):
    return connect()
