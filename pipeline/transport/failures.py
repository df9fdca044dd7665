"""Reading librdkafka's errors: which will pass, and what to tell a person about the rest."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException

from pipeline.errors import SettingsError
from pipeline.settings import Settings

Client = TypeVar("Client")


def _codes(names: str) -> frozenset[int]:
    return frozenset(getattr(KafkaError, name) for name in names.split())


_SILENT = _codes("_TRANSPORT _TIMED_OUT _TIMED_OUT_QUEUE _MSG_TIMED_OUT _ALL_BROKERS_DOWN _RESOLVE")
# A topic is unknown to some brokers for a moment after it is created.
_PASSING = _SILENT | _codes(
    "_WAIT_COORD _UNKNOWN_PARTITION _UNKNOWN_TOPIC _NOENT _DESTROY_BROKER UNKNOWN_TOPIC_OR_PART "
    "UNKNOWN_TOPIC_ID LEADER_NOT_AVAILABLE NOT_LEADER_FOR_PARTITION REQUEST_TIMED_OUT BROKER_NOT_AVAILABLE "
    "REPLICA_NOT_AVAILABLE NETWORK_EXCEPTION COORDINATOR_LOAD_IN_PROGRESS COORDINATOR_NOT_AVAILABLE "
    "NOT_COORDINATOR NOT_CONTROLLER KAFKA_STORAGE_ERROR FENCED_LEADER_EPOCH UNKNOWN_LEADER_EPOCH "
    "OFFSET_NOT_AVAILABLE UNSTABLE_OFFSET_COMMIT THROTTLING_QUOTA_EXCEEDED"
)
_REFUSED = _codes("_AUTHENTICATION _SSL SASL_AUTHENTICATION_FAILED")
_FORBIDDEN = _codes(
    "TOPIC_AUTHORIZATION_FAILED GROUP_AUTHORIZATION_FAILED CLUSTER_AUTHORIZATION_FAILED "
    "TRANSACTIONAL_ID_AUTHORIZATION_FAILED"
)


def is_passing(error: KafkaError) -> bool:
    """Whether the same request may succeed if it is made again."""
    return error.code() in _PASSING or error.retriable()


def is_forbidden(error: KafkaError) -> bool:
    return error.code() in _FORBIDDEN


def open_client(kind: Callable[[dict[str, Any]], Client], config: dict[str, Any]) -> Client:
    """Makes a client. Some properties, such as a certificate's path, are only found wrong here."""
    try:
        return kind(config)
    except KafkaException as failure:
        raise SettingsError(
            f"The Kafka properties do not work: {_one_line(failure.args[0])}. "
            "Check PIPELINE_KAFKA_* and [kafka] in pipeline.toml."
        ) from None


def look_up(client: Any, topic: str) -> None:
    """Without this, a client's first use of a topic waits up to a second for its next scan of topics."""
    with suppress(KafkaException):
        client.list_topics(topic, 1)


class ConnectionWatch:
    """Keeps a client's last connection error. A request only ever says that it timed out; this says why."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._last: KafkaError | None = None
        self.refused = False

    def note(self, error: KafkaError) -> None:
        """The client's `error_cb`."""
        if error.code() != KafkaError._ALL_BROKERS_DOWN and not self.refused:
            self._last = error
            self.refused = error.code() in _REFUSED

    def forgive(self) -> None:
        self.refused = False

    def explain(self) -> str:
        """Why no broker answers."""
        brokers = self._settings.brokers
        cause = _one_line(self._last) if self._last else f"no answer in {self._settings.connect_timeout:g} s"
        if self.refused:
            return (
                f"Could not authenticate with Kafka at {brokers}: {cause}. "
                "Check the PIPELINE_KAFKA_SASL_* and PIPELINE_KAFKA_SSL_* settings."
            )
        return (
            f"Cannot reach Kafka at {brokers}: {cause}. "
            "Check PIPELINE_BROKERS, or start a local broker with `pipeline dev`."
        )

    def cause(self, error: KafkaError) -> str:
        """Why a request failed, as a sentence."""
        text = _one_line(error)
        if error.code() in _SILENT and self._last:
            return f"{text} (the last connection error was: {_one_line(self._last)})."
        if error.code() in _FORBIDDEN:
            return f"{text}. Ask the cluster's owner for access; `pipeline plan` lists what is needed."
        return f"{text}."


def _one_line(error: KafkaError) -> str:
    text = re.sub(r" ?\(after \d+ms in state [^)]*\)", "", error.str())
    return " ".join(re.sub(r"^\S+/(bootstrap|\d+): ", "", text).split()).rstrip(".")
