"""Puts lists whose order changes no result, such as an aggregate's columns, in the order that was deployed.

State, packed rows and published schemas are laid out in that order. A step that is put back may emit another
row type than the one written, so each step after it is made again too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.dataflow.deployment import Names
from pipeline.dataflow.node import Node
from pipeline.plan.stored import Step


def _sorted_like(stored: str, argument: Any) -> Any:
    """`stored` is the repr of a dict, with the argument's names for keys."""
    if not isinstance(argument, Mapping | list | tuple):
        return argument
    names = sorted(argument, key=lambda name: stored.find(f"{name!r}: "))
    return {name: argument[name] for name in names} if isinstance(argument, Mapping) else names


def _put_back(node: Node, signature: Mapping[str, str], names: Names) -> Node:
    """A node that differs in more than order is left as it is, to be refused."""
    for argument, fact in node.unordered.items():
        if node.recipe and (stored := signature.get(fact)) and stored != repr(node.signature(names)[fact]):
            other = node.recipe(**{argument: _sorted_like(stored, node.recipe.keywords[argument])})
            node = other if stored == repr(other.signature(names)[fact]) else node
    return node.as_deployed(signature)


def in_stored_order(nodes: Sequence[Node], stored: Mapping[str, Step], names: Names) -> list[Node]:
    """`nodes` are as written, each after its inputs. They keep their names."""
    made: dict[Node, Node] = {}
    for node in nodes:
        now = node
        if node.recipe and any(made[input] is not input for input in node.inputs):
            now = node.remade([made[input] for input in node.inputs])
        now = _put_back(now, stored.get(node.name, Step()).signature, names)
        made[node] = node if now is node else replace(now, name=node.name, unnamed=node.unnamed)
    return list(made.values())
