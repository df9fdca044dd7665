"""From a URL to a sink. A database's client library is imported only when its URL is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.sinks.contract import Sink, SinkError
from pipeline.sinks.redaction import redact
from pipeline.sinks.sqlite import SqliteSink

__all__ = ["open_sink", "redact"]


def open_sink(url: str, *, timeout: float = 30.0) -> Sink:
    """A sink that is not yet connected. It waits `timeout` seconds for a lock or a statement."""
    scheme, separator, rest = url.partition("://")
    scheme = scheme.lower() if separator else ""
    if scheme == "sqlite":
        return SqliteSink(_sqlite_path(url, rest), timeout)
    if scheme in ("postgresql", "postgres"):
        _refuse_unclear_password(url, rest)
        with _extra("postgres", url):
            from pipeline.sinks.postgres import PostgresSink
        return PostgresSink(f"{scheme}://{rest}", timeout)
    if scheme in ("redis", "rediss", "valkey", "valkeys"):
        _refuse_unclear_password(url, rest)
        with _extra("redis", url):
            from pipeline.sinks.redis import RedisSink
        return RedisSink(f"{scheme.replace('valkey', 'redis')}://{rest}", timeout)
    raise SinkError(
        f"The sink {redact(url)!r} is not a URL of a known kind. Use sqlite:///relative.db, "
        "sqlite:////absolute.db, postgresql://user@host/database or redis://host:6379/0."
    )


def _sqlite_path(url: str, rest: str) -> Path:
    if not rest.startswith("/") or rest.endswith("/") or rest == "/:memory:" or "\0" in rest:
        raise SinkError(
            f"The sink {redact(url)!r} names no file. Use sqlite:///relative.db (three slashes) or "
            "sqlite:////absolute.db (four)."
        )
    return Path(rest[1:]).expanduser().absolute()


def _refuse_unclear_password(url: str, rest: str) -> None:
    """A client would take part of such a password for the host, and print it when it cannot connect."""
    credentials = rest.rpartition("@")[0]
    if ":" in credentials and any(mark in credentials for mark in "@/?#"):
        raise SinkError(
            f"The sink {redact(url)!r} can be read in more than one way. In a user name, password or "
            "parameter, write @ as %40, / as %2F, ? as %3F and # as %23."
        )


@contextmanager
def _extra(name: str, url: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise SinkError(
            f"The sink {redact(url)} needs a package that is missing ({error}). "
            f"Run: pip install 'changelog-pipeline[{name}]'"
        ) from error
