import subprocess
import sys
import traceback
from contextlib import closing

import pytest

from pipeline.sinks import SinkError
from pipeline.sinks.urls import open_sink, redact
from tests.sinks.samples import ITEMS


def test_three_slashes_are_relative_and_four_are_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in ("sqlite:///a/relative.db", f"sqlite:///{tmp_path}/b/absolute.db"):
        with closing(open_sink(url)) as sink:
            sink.open(ITEMS)
    made = sorted(str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.db"))
    assert made == ["a/relative.db", "b/absolute.db"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:hunter2@db:5432/shop", "postgresql://me:***@db:5432/shop"),
        ("postgresql://me@db:5432/shop", "postgresql://me@db:5432/shop"),
        (
            "postgresql://db/shop?sslmode=require&password=a@b",
            "postgresql://db/shop?sslmode=require&password=***",
        ),
        ("redis://:a/b@c@cache/0", "redis://:***@cache/0"),
        ("redis://hunter2@cache", "redis://***@cache"),
        ("sqlite:////a:b@c.db", "sqlite:////a:b@c.db"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("", "sqlite:///relative.db"),
        ("out.db", "sqlite:///relative.db"),
        ("sqlite://out.db", "three slashes"),
        ("sqlite:///:memory:", "names no file"),
        ("mysql://me:hunter2@db/shop", "postgresql://"),
        ("host=db password=hunter2", "postgresql://"),
        ("postgresql:/me:hunter2@db/shop", "postgresql://"),
        ("postgresql://me:a@hunter2@db/shop", "%40"),
        ("postgres://me:hunter2/x@db/shop", "%2F"),
        ("postgresql://me:hunter2%zz@db/shop", "percent-encode"),
        ("postgresql://db/shop?password=a&hunter2", "percent-encode"),
        ("redis://:hunter2#x@cache", "%23"),
        ("redis://:hunter2@cache:port", "not a valid Redis URL"),
        ("redis://:hunter2@cache/shop", "not a valid Redis URL"),
        ("redis://:hunter2@cache/0?nonsense=1", "not a valid Redis URL"),
    ],
)
def test_a_bad_url_gets_advice_and_keeps_its_password(url, advice):
    with pytest.raises(SinkError, match=advice) as caught:
        open_sink(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("url", "extra"), [("postgres://db/shop", "postgres"), ("rediss://cache", "redis")])
def test_without_the_client_libraries_only_their_urls_fail(url, extra):
    script = (
        "import sys; sys.modules.update(psycopg=None, redis=None); from pipeline.sinks import open_sink; "
        f"open_sink('sqlite:///unused.db'); open_sink({url!r})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith(f"pip install 'changelog-pipeline[{extra}]'\n")
