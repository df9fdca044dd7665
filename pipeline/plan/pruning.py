"""The rule that drops, before a step which stores its rows, the columns that nothing after it reads.

A deployed step keeps the columns that it has stored, even once fewer would do.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.dataflow.deployment import Names
from pipeline.dataflow.node import Node
from pipeline.dataflow.operators.expressions import SelectNode
from pipeline.plan.computed import copies
from pipeline.plan.stored import Step

Port = tuple[Node, int]


class _PruneNode(SelectNode):
    def signature(self, names: Names) -> Mapping[str, Any]:
        return {"keeps": " ".join(sorted(self.columns))}


def _name(node: Node, port: int) -> str:
    return f"{node.name}/pruned{port or ''}"


def _kept(nodes: Sequence[Node], stored: Mapping[str, Step], enabled: bool) -> dict[Port, frozenset[str]]:
    wanted: dict[Node, set[str]] = defaultdict(set)
    kept = {}
    for node in reversed(nodes):
        reads = node.reads(frozenset(wanted[node])) if node.recipe else [None] * len(node.inputs)
        for port, (input, read) in enumerate(zip(node.inputs, reads, strict=True)):
            fields, time = input.type.fields, input.properties.time
            needed = set(fields if read is None else read) | ({time.field} if time else set())
            if read is not None and any(table.type is input.type for table in node.tables()):
                if before := stored.get(_name(node, port)):
                    needed |= fields.keys() & before.signature["keeps"].strip("'").split()
                needed = needed or {next(iter(fields))}
                if before or (enabled and node.name not in stored):
                    kept[node, port] = frozenset(needed)
            wanted[input] |= needed or {next(iter(fields))}
    return kept


def pruned(nodes: Sequence[Node], stored: Mapping[str, Step], enabled: bool) -> list[Node]:
    """`nodes` come each after its inputs. `stored` has the steps whose state goes on."""
    kept = _kept(nodes, stored, enabled)
    made: dict[Node, Node] = {}
    result = []
    for node in nodes:
        inputs = [made[input] for input in node.inputs]
        for port, input in enumerate(inputs):
            if (keep := kept.get((node, port))) and not keep >= input.type.fields.keys():
                inputs[port] = replace(_PruneNode.of(input, copies(input.type, keep)), name=_name(node, port))
                result.append(inputs[port])
        if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
            made[node] = node
        else:
            made[node] = node.remade(inputs) if node.recipe else replace(node, inputs=tuple(inputs))
        result.append(made[node])
    return result
