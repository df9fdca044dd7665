"""Measures of spread, from exact sums, and exact quantiles."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from datetime import UTC, date, datetime, time
from fractions import Fraction
from typing import Any

from pipeline.data.types import FieldType
from pipeline.dataflow.aggregates.exact import ExactDecimal
from pipeline.dataflow.aggregates.functions import FLOAT, BuiltIn, discrete, ranked, share
from pipeline.dataflow.aggregates.layout import Column, Group, Layout
from pipeline.durations import EPOCH, from_micros, to_micros
from pipeline.errors import DefinitionError

_WIDEST_IN_FLOATS = 18  # the digits of a decimal that DuckDB interpolates as a float


@dataclass(frozen=True, repr=False)
class Variance(BuiltIn):
    """The float nearest to the exact variance of a sample, which needs two values, or of a `population`."""

    field: str
    _: KW_ONLY
    population: bool = False
    distinct: bool = False

    def _rounded(self, numerator: int, denominator: int) -> float:
        return numerator / denominator

    def _bind(self, layout: Layout) -> Column:
        exact, field = layout.number(self.field, self), self.field
        count = layout.count_of(field, self, distinct=self.distinct)
        total = layout.sum_of(field, "sum", exact.integers, self, self.distinct)
        squares = layout.sum_of(field, "squares", exact.squares, self, self.distinct)
        less, unit = int(not self.population), exact.unit**2

        def result(group: Group) -> float | None:
            totals = group.totals
            if (n := totals[count]) <= less:
                return None
            if not exact.finite(totals[squares]):
                return math.nan
            # It is below zero only while a retraction waits for its row.
            spread = max(n * totals[squares] - totals[total] ** 2, 0)
            try:
                return self._rounded(spread, n * (n - less) * unit)
            except OverflowError:
                return math.inf

        return Column(FLOAT, lambda groups, _: list(map(result, groups)))


class StdDev(Variance):
    """The standard deviation: the square root of the `Variance`."""

    def _rounded(self, numerator: int, denominator: int) -> float:
        # Scaled towards 1, since the variance may be too large or too small for a float when its root is not.
        half = (numerator.bit_length() - denominator.bit_length()) // 2
        scaled = (numerator << max(-2 * half, 0)) / (denominator << max(2 * half, 0))
        return math.ldexp(math.sqrt(scaled), half)


def _between_moments(low: Any, high: Any, part: float) -> datetime:
    low, high = (to_micros(_moment(each)) for each in (low, high))
    return from_micros(low + int((high - low) * Fraction(part) + Fraction(1, 2)))


def _moment(value: date | time) -> datetime:
    if isinstance(value, time):
        return datetime.combine(EPOCH, value, UTC)
    return value if isinstance(value, datetime) else datetime.combine(value, time(), UTC)


def _interpolation(type: FieldType) -> tuple[FieldType, Callable[[Any, Any, float], Any]] | None:
    """The type of a value that lies a part of the way between two others, and how DuckDB rounds it."""
    decimals = ExactDecimal(type.scale)

    def between_decimals(low: Any, high: Any, part: float) -> Any:
        low, high = decimals.integers([low, high])
        if type.precision > _WIDEST_IN_FLOATS or not part:
            found = low + int((high - low) * part)
        else:
            found = int(float(low + (high - low) * Fraction(part)))
        return decimals.total(min(max(found, low), high))

    match type.kind:
        case "int" | "float":
            return FLOAT, lambda low, high, part: low * (1 - part) + high * part if part else float(low)
        case "decimal":
            return type, between_decimals
        case "datetime" | "date":
            return FieldType("datetime"), _between_moments
        case "time":
            return type, lambda *given: _between_moments(*given).time()
    return None


@dataclass(frozen=True, repr=False)
class Quantile(BuiltIn):
    """SQL's exact `quantile_disc`, or `quantile_cont`. A change reads all of its group's values."""

    field: str
    q: float
    _: KW_ONLY
    continuous: bool = False

    def _bind(self, layout: Layout) -> Column:
        q, values = share(self.q, self), layout.values_of(self.field, self)
        given = layout.type.fields[self.field]
        if not self.continuous:
            return Column(replace(given, nullable=True), discrete(values, q))
        if (found := _interpolation(given)) is None:
            raise DefinitionError(f"{self!r} needs a number or a time, and {self.field!r} is {given}.")
        type, between = found

        def result(entries: list[tuple[Any, int]]) -> Any:
            if not entries:
                return None
            place = (sum(count for _, count in entries) - 1) * self.q
            below, above = math.floor(place), math.ceil(place)
            return between(ranked(entries, below + 1), ranked(entries, above + 1), place - below)

        return Column(
            replace(type, nullable=True),
            lambda groups, read: [result(list(read(group, values))) for group in groups],
        )
