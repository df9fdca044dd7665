"""librdkafka's configuration for each kind of client: our defaults, the user's properties, the caller's.

The guarantee rests on a few properties. A user's setting that would change one is refused, not overridden.
"""

import logging
from collections.abc import Mapping
from typing import Any

from confluent_kafka import KafkaException, Producer

from pipeline.errors import SettingsError
from pipeline.kafka.tokens import tokens_for
from pipeline.settings import Settings, is_secret

PLUGINS = "plugin.library.paths"
_ALIASES = {
    "metadata.broker.list": "bootstrap.servers",
    "request.required.acks": "acks",
    "auto.commit.enable": "enable.auto.commit",
    "queue.buffering.max.ms": "linger.ms",
    "message.send.max.retries": "retries",
    "compression.codec": "compression.type",
    "delivery.timeout.ms": "message.timeout.ms",
    "fetch.message.max.bytes": "max.partition.fetch.bytes",
    "max.in.flight": "max.in.flight.requests.per.connection",
    "sasl.mechanisms": "sasl.mechanism",
    "log.level": "log_level",  # The one useful name with an underscore, which a variable cannot spell.
}
_PRODUCER_ONLY = (
    *("acks", "batch.", "compression.", "delivery.", "enable.gapless.", "enable.idempotence", "linger."),
    *("message.timeout.", "partitioner", "produce.", "queue.buffering.", "queuing.", "request.timeout."),
    *("retries", "sticky.", "transaction"),
)
_CONSUMER_ONLY = (
    *("auto.", "check.crcs", "consume.", "coordinator.", "enable.auto.", "enable.partition.eof", "fetch."),
    *("group.", "heartbeat.", "isolation.", "max.partition.fetch.", "max.poll.", "offset.store."),
    *("partition.assignment.", "queued.", "session.", "share."),
)

_METADATA_LOGIN = "sasl.oauthbearer.metadata.authentication.type"
_TRUE, _FALSE = ("true", "t", "1"), ("false", "f", "0")
# For each guarded property: the values that are harmless, and what any other would do.
_GUARDED: dict[str, tuple[tuple[str, ...], str]] = {
    "acks": (("all", "-1"), "an acknowledged record could be lost with its broker"),
    "enable.idempotence": (_TRUE, "a retry could double or reorder records"),
    "max.in.flight.requests.per.connection": (tuple("12345"), "Kafka keeps order for 5 requests at most"),
    "queuing.strategy": (("fifo",), "changes would be reordered"),
    "partitioner": (("murmur2_random",), "one key could land on two partitions"),
    "delivery.report.only.error": (_FALSE, "no write would ever be confirmed"),
    "transactional.id": ((), "each worker needs its own, to fence its past"),
    "enable.auto.commit": (_FALSE, "positions would be committed without their results"),
    "isolation.level": (("read_committed",), "records of aborted transactions would be counted"),
    "auto.offset.reset": (("error",), "lost input would be skipped or repeated in silence"),
    "enable.partition.eof": (_TRUE, "a worker could not tell that it has caught up"),
    "offset.store.method": (("broker",), "positions are committed in Kafka's transactions"),
    "group.id": ((), "each stage and sink needs its own group (PIPELINE_PREFIX changes their names)"),
    "group.instance.id": ((), "a worker has several consumers, and a static member would weaken fencing"),
    "group.protocol": (("classic",), "fencing relies on the classic protocol's generations"),
    "partition.assignment.strategy": (("cooperative-sticky",), "workers hand over tasks one by one"),
    "allow.auto.create.topics": (_FALSE, "a topic could appear with the wrong partitions and retention"),
    "topic.blacklist": ((), "a topic could be hidden from the worker"),
    "bootstrap.servers": ((), "the brokers are set by PIPELINE_BROKERS"),
}


class _DebugLog:
    """Takes librdkafka's lines. It reports every reconnection as an error; we report what matters once."""

    _logger = logging.getLogger("pipeline.librdkafka")

    def log(self, level: int, message: str, *args: object) -> None:
        self._logger.debug(message, *args)


def producer_config(settings: Settings, **ours: Any) -> dict[str, Any]:
    defaults = {
        "enable.idempotence": True,
        "acks": "all",
        "partitioner": "murmur2_random",
        "compression.type": "lz4",
        "linger.ms": 5,
    }
    return _merge(settings, defaults, ours, without=_CONSUMER_ONLY)


def consumer_config(settings: Settings, **ours: Any) -> dict[str, Any]:
    defaults = {
        "isolation.level": "read_committed",
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "auto.offset.reset": "error",
        "enable.partition.eof": True,
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 50,
        "session.timeout.ms": 15_000,
        "partition.assignment.strategy": "cooperative-sticky",
        "queued.max.messages.kbytes": 8 * 1024,
    }
    return _merge(settings, defaults, ours, without=_PRODUCER_ONLY)


def admin_config(settings: Settings) -> dict[str, Any]:
    return _merge(settings, {}, {}, without=_PRODUCER_ONLY + _CONSUMER_ONLY)


def security_protocol(settings: Settings) -> str:
    with_tokens = settings.oauth_callback or settings.msk_region
    return settings.kafka.get("security.protocol", "sasl_ssl" if with_tokens else "plaintext").lower()


def check_guarantee(settings: Settings) -> None:
    """Raises SettingsError for a Kafka property that is unknown, malformed, or would void the guarantee."""
    for given, value in settings.kafka.items():
        name, word = _canonical(given), str(value).strip().lower()
        harmless, reason = _GUARDED.get(name, ((word,), ""))
        if name == "retries" and word == "0":
            harmless, reason = (), "an idempotent producer must be able to retry"
        if word not in harmless:
            raise SettingsError(
                f"The Kafka property {given}={value} is refused: {reason}. Remove it ({_where(given)})."
            )
    # A property may be valid only after another, as a plugin's are, so each is tried with those before it.
    lines = sorted(settings.kafka.items(), key=lambda line: line[0] != PLUGINS)
    for count, (given, _) in enumerate(lines if lines and complaint(dict(lines)) else (), 1):
        if found := complaint(dict(lines[:count])):
            raise SettingsError(
                f"The Kafka property {given} is not valid: {found}. Mend or remove it ({_where(given)})."
            )
    _check_login(settings)


def _where(name: str) -> str:
    return f"PIPELINE_KAFKA_{name.upper().replace('.', '_')}, or [kafka] in pipeline.toml"


def complaint(given: Mapping[str, str]) -> str | None:
    """What librdkafka has against these properties."""
    properties = {_canonical(name): str(value) for name, value in given.items()}
    for name in properties:
        if name.endswith("_cb") or name in ("logger", "on_delivery", "default.topic.config", "log.queue"):
            return "it cannot be set from outside" + " (see PIPELINE_OAUTH_CALLBACK)" * ("oauth" in name)
    # The client acts on this one before all others, and looks for AWS credentials. `open_client` checks it.
    if properties.get(_METADATA_LOGIN) == "aws_iam":
        del properties[_METADATA_LOGIN]
    # Properties are applied in order, so a last one that cannot exist stops a client from being started.
    stop = "pipeline.end.of.check"
    try:
        Producer(properties | {stop: ""})
    except (KafkaException, TypeError, ValueError) as error:
        text = str(error.args[0].str() if isinstance(error, KafkaException) else error)
        if stop not in text:
            for secret in (value for name, value in properties.items() if value and is_secret(name)):
                text = text.replace(secret, "***")
            return text.rstrip(". \n")
    return None


def _check_login(settings: Settings) -> None:
    """With any of these, a client would only wait, or would not log in at all."""
    given = {_canonical(name): str(value).lower() for name, value in settings.kafka.items()}
    mechanism, oidc = given.get("sasl.mechanism"), given.get("sasl.oauthbearer.method") == "oidc"
    unsecured = given.get("enable.sasl.oauthbearer.unsecure.jwt") in _TRUE
    logs_in = "sasl" in security_protocol(settings)
    if tokens_for(settings):
        if not logs_in or mechanism not in (None, "oauthbearer") or oidc or unsecured:
            raise SettingsError(
                "PIPELINE_OAUTH_CALLBACK and PIPELINE_MSK_REGION log in with SASL/OAUTHBEARER and their own "
                "tokens. Remove the Kafka properties that say otherwise: security.protocol, sasl.mechanism, "
                "sasl.oauthbearer.method or enable.sasl.oauthbearer.unsecure.jwt."
            )
    elif logs_in and mechanism == "aws_msk_iam":
        raise SettingsError(
            "Only Java's client has sasl.mechanism=AWS_MSK_IAM. Remove it, and set PIPELINE_MSK_REGION."
        )
    elif logs_in and mechanism == "oauthbearer" and not (oidc or unsecured):
        raise SettingsError(
            "sasl.mechanism=OAUTHBEARER needs tokens. Set PIPELINE_KAFKA_SASL_OAUTHBEARER_METHOD=oidc, "
            "PIPELINE_OAUTH_CALLBACK or PIPELINE_MSK_REGION."
        )


def _login(settings: Settings) -> dict[str, Any]:
    if (tokens := tokens_for(settings)) is None:
        return {}
    return {
        "security.protocol": security_protocol(settings),
        "sasl.mechanism": "OAUTHBEARER",
        "oauth_cb": tokens,
    }


def _canonical(name: str) -> str:
    # librdkafka also accepts each per-topic property with "topic." before it.
    if not name.startswith(("topic.metadata.", "topic.blacklist")):
        name = name.removeprefix("topic.")
    return _ALIASES.get(name, name)


def _merge(
    settings: Settings, defaults: Mapping[str, Any], ours: Mapping[str, Any], without: tuple[str, ...]
) -> dict[str, Any]:
    check_guarantee(settings)
    users = {_canonical(name): value for name, value in settings.kafka.items()}
    return {
        "bootstrap.servers": settings.brokers,
        "client.id": "pipeline",
        "logger": _DebugLog(),
        "allow.auto.create.topics": False,
        "socket.keepalive.enable": True,
        "socket.nagle.disable": True,
        "reconnect.backoff.max.ms": 2_000,
        **defaults,
        **{name: value for name, value in users.items() if not name.startswith(without)},
        **_login(settings),
        **{_canonical(name): value for name, value in ours.items()},
    }
