"""Our side of Nexmark: the example's own SQL, with its result in a topic."""

import os

from topologies.nexmark import nexmark

_NAME = os.environ.get("BENCH_NAME", "nexmark")
_QUERY, *_VARIANT = os.environ.get("BENCH_QUERY", "q0").split("-")

topology = nexmark(
    [_QUERY],
    append_only="corrected" not in _VARIANT,
    with_old_rows=True,
    output=lambda _, rows: rows.to_topic(_NAME),
    name=_NAME,
)
