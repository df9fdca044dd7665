"""Single foreign values as our own: numbers, booleans, text and bytes, in each spelling that writers use.

Nothing is guessed. Where a value could mean two things, the refusal names the option that settles it.
"""

import logging
import re
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple
from uuid import UUID

from pipeline.data.codec import schema_codec
from pipeline.data.fields import MAX_PRECISION
from pipeline.data.formats.choices import Debezium, Format
from pipeline.data.formats.forms import Form
from pipeline.data.scalars import DecodeError, Misfit, parse_uuid, wrong

Convert = Callable[[Any], Any]
"""Takes a value that is not None. Raises Misfit."""

NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,6})?")
_NOT_FINITE = {
    **dict.fromkeys(("NaN", "NAN", "nan"), "nan"),
    **dict.fromkeys(("Infinity", "+Infinity", "infinity", "inf", "POSITIVE_INFINITY"), "inf"),
    **dict.fromkeys(("-Infinity", "-infinity", "-inf", "NEGATIVE_INFINITY"), "-inf"),
}
_BOOLEANS: dict[Any, bool] = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", 1, b"\1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", 0, b"\0"), False),
    # MySQL's BIT and Oracle's NUMBER(1) are bytes, which JSON has in base64.
    "AQ==": True,
    "AA==": False,
}
_HEX = re.compile("(?:[0-9a-f]{2})+")  # as Debezium writes it
_BIG_DECIMAL = {
    "type": "record",
    "name": "BigDecimal",
    "fields": [{"name": "value", "type": "bytes"}, {"name": "scale", "type": "int"}],
}
_log = logging.getLogger(__name__)


class Place(NamedTuple):
    """The name of a source's type, and the outermost field, which options go by."""

    owner: str
    field: str


def _base64(value: Any, alphabet: bytes | None = None) -> bytes:
    if type(value) is bytes:
        return value
    if type(value) is not str:
        raise wrong("bytes, or base64 text", value)
    try:
        return b64decode(value, alphabet, validate=True)
    except ValueError:
        raise Misfit("the text is not base64") from None


def binary(form: Form, format: Format) -> Convert:
    debezium = isinstance(format, Debezium)
    # A converter spells true bytes in base64, whatever the option says of strings.
    mode = "bytes" if form.kind in ("bytes", "fixed") else format.binary
    doubtful = mode is None and (debezium or form.kind == "string")

    def convert(value: Any) -> bytes:
        if type(value) is str:
            if mode is None and form.avro and not debezium:
                return value.encode()
            if mode == "hex":
                try:
                    return bytes.fromhex(value)
                except ValueError:
                    raise Misfit("the text is not pairs of hex digits") from None
            if doubtful and _HEX.fullmatch(value):
                raise Misfit(
                    f"the text could be hex or base64; give {format._name} the connector's "
                    'binary.handling.mode, as in binary="hex" or binary="bytes"'
                )
        return _base64(value, b"-_")  # which takes either alphabet

    return convert


def text(form: Form) -> Convert:
    def convert(value: Any) -> Any:
        if type(value) is not bytes:
            return value
        if form.meaning == "uuid":
            return str(uuid(value))
        if form.kind != "bytes" or form.meaning:
            raise wrong("str", value)
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise Misfit("the bytes are not UTF-8; make the field `bytes`") from None

    return convert


def boolean(form: Form, format: Format, place: Place) -> Convert:
    exact = decimal(form, format, place)

    def convert(value: Any) -> bool:
        spelled = exact(value) if form.meaning.endswith("decimal") or type(value) is dict else value
        if type(spelled) is str and spelled not in _BOOLEANS:
            spelled = spelled.lower()
        if type(spelled) is list or spelled not in _BOOLEANS:
            raise wrong("bool, or 0 or 1", value)
        return _BOOLEANS[spelled]

    return convert


def _unscaled(value: Any, scale: Any) -> Decimal:
    data = _base64(value)
    if not 0 < len(data) <= MAX_PRECISION or type(scale) is not int or abs(scale) > 100 * MAX_PRECISION:
        raise Misfit("the bytes are not those of a decimal")
    return Decimal(f"{int.from_bytes(data, signed=True)}E{-scale}")


@cache
def _big_decimals() -> Any:
    return schema_codec(_BIG_DECIMAL)


@cache
def _warn_of_scale(owner: str, field: str, scale: int) -> None:
    """Once for a process, however many partitions meet the field."""
    _log.warning(
        "%s.%s: Debezium's JSON without schemas does not send a decimal's scale, so the field's own, %d, is "
        "ASSUMED. If the column has another, every value is wrong by a power of ten. Give the column's, as "
        'in Debezium(scale={"%s": %d}), or turn schemas on in the converter.',
        *(owner, field, scale, field, scale),
    )


def decimal(form: Form, format: Format, place: Place, own_scale: int | None = None) -> Convert:
    unsaid = isinstance(format, Debezium) and form.kind == "any"
    mode = format.decimals if isinstance(format, Debezium) else None
    given = format._scale_of(place.field) if isinstance(format, Debezium) else None

    def from_base64(value: str) -> Decimal:
        if given is not None:
            return _unscaled(value, given)
        if own_scale is None:
            raise Misfit("the scale of this decimal is not sent; give Debezium() the column's, as in scale=2")
        found = _unscaled(value, own_scale)
        _warn_of_scale(*place, own_scale)
        return found

    def from_text(value: str) -> Decimal:
        number = NUMBER.fullmatch(value)
        if unsaid and mode != "string" and len(value) % 4 == 0 and not set(value) & set(".-"):
            if mode is None and (number or value in _NOT_FINITE):
                raise Misfit(
                    "the text could be digits or base64; give Debezium() the connector's "
                    'decimal.handling.mode, as in decimals="precise"'
                )
            return from_base64(value)
        if not number:
            raise Misfit("the text is not a number")
        return Decimal(value)

    def convert(value: Any) -> Decimal:
        if type(value) is dict and value.keys() >= {"scale", "value"}:
            return _unscaled(value["value"], value["scale"])
        if type(value) in (int, float, Decimal):
            return Decimal(str(value))
        if form.meaning == "decimal":
            return _unscaled(value, form.scale)
        if form.meaning == "big-decimal":
            with suppress(DecodeError):
                return _unscaled(**_big_decimals().decode(value, 0))
            raise Misfit("the bytes are not those of a big-decimal")
        if type(value) is str:
            return from_text(value)
        if type(value) is bytes:
            raise Misfit(
                "the writer's schema gives these bytes no valid decimal type; make the field `bytes`"
            )
        raise wrong("a number", value)

    return convert


def real(form: Form, format: Format, place: Place) -> Convert:
    exact = decimal(form, format, place)

    def convert(value: Any) -> float:
        return float(_NOT_FINITE[value] if type(value) is str and value in _NOT_FINITE else exact(value))

    return convert


def whole(form: Form, format: Format, place: Place) -> Convert:
    exact = decimal(form, format, place)

    def convert(value: Any) -> int:
        # Writers quote 64-bit numbers, which JavaScript would round. A float that large has been rounded.
        if type(value) is bool or (type(value) is float and not abs(value) < 2**53):
            raise wrong("int", value)
        number = exact(value)
        if not (number.is_finite() and number.adjusted() < 20 and number == number.to_integral_value()):
            raise Misfit("expected a whole number of up to 64 bits")
        return int(number)

    return convert


def uuid(value: Any) -> UUID:
    try:
        return UUID(bytes=value) if type(value) is bytes else parse_uuid(value)
    except (ValueError, TypeError):
        raise Misfit("it is not a UUID") from None
