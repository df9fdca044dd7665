"""What a topology runs for its side effects: command handlers and subscribers, with their rules."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pipeline.durations import Duration, duration_micros
from pipeline.errors import DefinitionError
from pipeline.plan.nodes import Node
from pipeline.records.iglu import Iglu
from pipeline.records.types import RecordType

if TYPE_CHECKING:
    from pipeline.notify.subscriber import Subscriber

MOST_CONCURRENCY = 10_000


@dataclass(frozen=True, eq=False)
class Rules:
    """The handlers that share one of these share its `concurrency`."""

    retries: int
    concurrency: int
    timeout: int
    backoff: int
    max_backoff: int

    @classmethod
    def checked(
        cls, retries: int, concurrency: int, timeout: Duration, backoff: Duration, max_backoff: Duration
    ) -> "Rules":
        if type(retries) is not int or retries < 0:
            raise DefinitionError(f"`retries` is a whole number from 0, not {retries!r}.")
        if type(concurrency) is not int or not 1 <= concurrency <= MOST_CONCURRENCY:
            raise DefinitionError(
                f"`concurrency` is a whole number from 1 to {MOST_CONCURRENCY:,}, not {concurrency!r}."
            )
        first = duration_micros(backoff, "`backoff`")
        longest = max(first, duration_micros(max_backoff, "`max_backoff`"))
        return cls(retries, concurrency, duration_micros(timeout, "`timeout`"), first, longest)


@dataclass(frozen=True)
class Handler:
    type: RecordType
    rules: Rules
    call: Callable[[Any, Any], Any]  # given the payload and its context; may return an awaitable
    is_async: bool
    iglu: Iglu


@dataclass(frozen=True, eq=False)
class ExecutorNode(Node):
    """All that reads one topic in one consumer group: its command handlers, or else one subscriber."""

    topic: str
    external: bool
    handlers: dict[str, Handler] = field(default_factory=dict)
    subscriber: "Subscriber | None" = None


def handler_of(function: Callable[..., Any], type: RecordType, rules: Rules, iglu: str | None) -> Handler:
    pattern = Iglu.of(type) if iglu is None else Iglu.parse(iglu)
    if pattern is None:
        raise DefinitionError(f'`iglu` is a URI such as "iglu:com.acme/send/jsonschema/1-*-*", not {iglu!r}.')
    advice = f"The handler of {type.name} must be a plain or async function of (command) or (command, context)"
    if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise DefinitionError(f"{advice}, not {function!r}.")
    call = _adapt(function)
    if call is None:
        raise DefinitionError(f"{advice}, and it takes {inspect.signature(function)}.")
    return Handler(type, rules, call, inspect.iscoroutinefunction(function), pattern)


def _adapt(function: Callable[..., Any]) -> Callable[[Any, Any], Any] | None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-ins have none
        return lambda command, _: function(command)

    def takes(*args: None, **kwargs: None) -> bool:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    if "context" in signature.parameters and takes(None, context=None):
        return lambda command, context: function(command, context=context)
    if takes(None):
        return lambda command, _: function(command)
    return function if takes(None, None) else None
