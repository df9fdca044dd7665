"""The physical plan as data: what a deploy leaves behind for the next one to be compared with."""

import sys
from collections.abc import Collection, Iterable, Mapping
from hashlib import blake2b

import msgspec

from pipeline.dataflow.deployment import Heritage, Names
from pipeline.dataflow.node import Node
from pipeline.plan.fingerprint import fingerprint
from pipeline.plan.reach import reach, without_environment

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
"""Fingerprints of code are comparable only within one version of Python."""
EXPRESSIONS = "expressions before it"
"""A fact of a signature, which is left out if there are none."""
CONSISTENT = "consistent"
"""A fact of each source, if the topology has that option."""


class Step(msgspec.Struct, omit_defaults=True, frozen=True):
    signature: dict[str, str] = {}
    inputs: tuple[str, ...] | None = None  # unknown, if it was stored in format 1
    code: dict[str, str] = {}  # by a suffix for its name
    likeness: str = ""  # these two tell an unnamed step from others of its kind
    place: str = ""
    stateless: bool = False
    starts_anywhere: bool = False
    unshuffled: bool = False
    retired: int = 0  # the revision that left it out
    kind: str = ""  # unknown, if it was stored in format 1
    reach: str | None = None  # a digest of all that its code reaches; unknown, if it was stored in format 1
    compact: bool = False


class Revision(msgspec.Struct, frozen=True, omit_defaults=True):
    """Steps that have been removed stay, so that their state cannot come back under a new meaning."""

    number: int  # 0 for one that only lends its names to a new generation
    steps: dict[str, Step]
    python: str
    code_id: str
    digest: str = ""
    earlier: tuple[str, ...] = ()  # the digests of the revisions before it
    barred: tuple[str, ...] = ()  # those of them that a deploy has replaced, and whose workers must wait
    thorough: tuple[str, ...] = ()  # the steps that may start anywhere, and have been there from the start
    heritage: Heritage | None = None
    filled: dict[str, int] = {}  # the steps that were filled from state, each with the revision that added it
    stale: dict[str, tuple[str, ...]] = {}  # the steps whose state was made by other code, with what changed
    harmless: int = 0  # the last revision whose changes were declared harmless

    def lending_names(self, heritage: Heritage | None = None) -> "Revision":
        return Revision(
            0, self.steps, self.python, self.code_id, self.digest, self.earlier, heritage=heritage
        )


class Outline(msgspec.Struct):
    """What format 1 stored. Its hash is how the record of generations knows a topology's code."""

    structure: dict[str, dict[str, str]]
    code: dict[str, str]
    python: str

    @classmethod
    def of(cls, steps: Mapping[str, Step]) -> "Outline":
        structure = {name: step.signature for name, step in steps.items() if not step.stateless}
        code = {name + suffix: text for name, step in steps.items() for suffix, text in step.code.items()}
        return cls(structure, code, PYTHON)

    def revision(self) -> Revision:
        codes: dict[str, dict[str, str]] = {name: {} for name in self.structure}
        steps = {}
        for name, text in self.code.items():
            owner, _, column = name.partition("/")
            if f"'{column}': " in self.structure.get(owner, {}).get("columns", ""):
                codes[owner][f"/{column}"] = text
            else:
                steps[name] = Step(code={"": text}, stateless=True, starts_anywhere=True)
        for name, facts in self.structure.items():
            steps[name] = Step(facts, code=codes[name], starts_anywhere=name.startswith("to_commands."))
        return Revision(1, steps, self.python, digest_of(self))


def digest_of(data: object) -> str:
    return blake2b(msgspec.json.encode(data, order="sorted"), digest_size=8).hexdigest()


def _shortened(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:180]}... {digest_of(text)}"


def code_ids(code_id: str, steps: Mapping[str, Step]) -> set[str]:
    """Either may say that a swap replaced some code. Only the second sees what its functions use.

    That leaves out the environment, which a backfill need not share with the workers.
    """
    used = {without_environment(step.reach) for step in steps.values() if step.reach and not step.retired}
    return {code_id, digest_of([code_id, *sorted(used)])}


class Reaches:
    """What code reaches, as it was first seen. A function may fill a cache as it runs, which is no change."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[object, str]] = {}  # the objects are kept, for the sake of their ids

    def of(self, node: Node) -> str:
        code = [each for parts in node.code().values() if not isinstance(parts, str) for each in parts]
        types = [each.type for each in (*node.inputs, node) if not each.type.derived]
        rows = list(dict.fromkeys(cls for type in types for cls in type.classes.values()))
        if node.inputs and not code:  # It runs only the hooks of the classes that its `into` brings in.
            given = {cls for each in node.inputs for cls in each.type.classes.values()}
            if not (rows := [cls for cls in rows if cls not in given and hasattr(cls, "__post_init__")]):
                return ""
        options = sorted(node.options().items())
        # A bound method is a new object each time that it is asked for.
        ids = [(id(getattr(each, "__self__", each)), id(getattr(each, "__func__", each))) for each in code]
        if (key := (*ids, *rows, repr(options))) not in self._known:
            self._known[key] = code, reach([*code, *options], rows)
        return self._known[key][1]


def describe(
    nodes: Iterable[Node], names: Names, unshuffled: Collection[str] = (), reaches: Reaches | None = None
) -> dict[str, Step]:
    """`nodes` come each after its inputs."""
    likeness = {node: fingerprint(*node.likeness()) if node.default_names else "" for node in nodes}
    places, steps = _places(likeness), {}
    expressions: dict[Node, list[str]] = {}  # on the way from the last step with state
    for node in likeness:
        heads = [sorted(head.name for head in input.heads()) for input in node.inputs]
        facts = dict(node.signature(names))
        before = [expressions.get(input, []) for input in node.inputs]
        if not node.stateless:
            facts = {"input": heads, **({EXPRESSIONS: before} if any(before) else {}), **facts}
        elif facts or any(before):
            path = before[0] if len(before) == 1 else [digest_of(sorted(before))]
            expressions[node] = [*path, *(_shortened(f"{fact} {value}") for fact, value in facts.items())]
        if names.consistent and not node.inputs:
            facts[CONSISTENT] = True
        steps[node.name] = Step(
            {fact: repr(value) for fact, value in facts.items()},
            tuple(input.name for input in node.inputs),
            {
                suffix: code if isinstance(code, str) else fingerprint(*code)
                for suffix, code in node.code().items()
            },
            likeness[node],
            places.get(node, ""),
            node.stateless,
            node.starts_anywhere,
            node.name in unshuffled,
            kind=node.kind,
            reach=reaches.of(node) if reaches else None,
            compact=node.compact,
        )
    return steps


def _places(likeness: Mapping[Node, str]) -> dict[Node, str]:
    """For each unnamed node, a digest of all that lies between it and the named ones, in both directions."""
    above: dict[Node, str] = {}
    for node, like in likeness.items():
        unnamed = node.default_names
        above[node] = (
            digest_of([unnamed.family, like, [above[n] for n in node.inputs]]) if unnamed else node.name
        )
    below: dict[Node, list[tuple[int, str]]] = {node: [] for node in likeness}
    places = {}
    for node in reversed(below):
        if node.default_names:
            places[node] = digest_of([above[node], sorted(below[node])])
        for port, input in enumerate(node.inputs):
            below[input].append((port, places.get(node, node.name)))
    return places
