"""The rule that has joins and aggregates keep many rows or values in one entry of state.

A deployed step keeps the layout that it began with, so one from the first release keeps an entry for each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pipeline.dataflow.node import Node
from pipeline.plan.stored import Step


def laid_out(nodes: Sequence[Node], stored: Mapping[str, Step], enabled: bool) -> list[Node]:
    """`nodes` come each after its inputs. `stored` has the steps that have state, retired or not."""
    made: dict[Node, Node] = {}
    for node in nodes:
        inputs = tuple(made[input] for input in node.inputs)
        now = node if inputs == node.inputs else replace(node, inputs=inputs)
        made[node] = (
            now.with_compact_state()
            if (stored[node.name].compact if node.name in stored else enabled)
            else now
        )
    return list(made.values())
