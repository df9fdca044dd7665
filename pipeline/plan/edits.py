"""Compares a plan with the stored one, and makes the next revision of that.

A retraction must meet the state that its row made. So a change of structure is refused, and a change of code,
which may be harmless, is a warning.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from pipeline.errors import PipelineError
from pipeline.plan.fills import Additions
from pipeline.plan.planner import Plan
from pipeline.plan.staleness import Changes, changes_in, incomparable, marked, sentences
from pipeline.plan.stored import CONSISTENT, EXPRESSIONS, PYTHON, Revision, Step

_MOST_EARLIER = 100
_NEW = "is new, and would miss all that"
HARMLESS_ADVICE = "If both do give the same results, say so with `pipeline deploy --harmless`."
_LEFT_OVER = (
    "Newer code has been deployed since this was. If this worker is left over from a rollout, replace it, "
    "and no deploy is needed.\n"
)


class PlanChanged(PipelineError):
    """The topology differs from the one that made its state, in a way that the state cannot follow."""


def rebuild_advice(plan: Plan, *, damaged: bool = False) -> str:
    """`damaged` is for a fault of the state, which a deploy would not find by comparing plans."""
    command = "pipeline deploy --rebuild" if damaged else "pipeline deploy"
    return f"Run `{command}` with this code, to make the results of {plan.topology.name!r} right for it."


def refuse_change(plan: Plan, problems: list[str]) -> None:
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in dict.fromkeys(problems))
        raise PlanChanged(
            f"Topology {plan.topology.name!r} has changed in a way that its state cannot follow:{listed}\n"
            + _LEFT_OVER * is_superseded(plan)
            + rebuild_advice(plan)
        )


def _items(text: str) -> list[str]:
    return sorted(re.split(r", (?=')", text[1:-1])) if text.startswith("{") else [text]


def _differences(name: str, before: Step, now: Step) -> Iterator[str]:
    if before.kind not in ("", now.kind):
        yield f"{name!r} was made by `{before.kind}`, and is now made by `{now.kind}`"
        return
    if now.stateless:  # its signature is in that of each step that it leads to
        return
    old, new = (step.signature.get(EXPRESSIONS, "") for step in (before, now))
    if old != new:
        yield f"{name!r} has other {EXPRESSIONS}: a condition or a column was added, changed or removed"
    if not before.kind and before.signature.keys() - now.signature.keys():
        yield f"{name!r} was another kind of step"
    if (CONSISTENT in before.signature) != (on := CONSISTENT in now.signature):
        yield f"consistent=True has been {'added' if on else 'removed'}"
    for fact, value in now.signature.items():
        if fact == EXPRESSIONS or (old := before.signature.get(fact, value)) == value:
            continue
        if _items(old) != _items(value):
            yield f"{name!r} had {fact} {old}, and now has {value}"
        else:
            yield f"{name!r} stores its {fact} in the order {old}. To need no rebuild, keep that order"
    if before.unshuffled and not now.unshuffled:
        yield f"{name!r} ran where its input is made, and now needs a shuffle, which would move its state"
    if before.compact and not now.compact:
        yield f"{name!r} kept many rows or values in each entry of its state, and now cannot"


def _problems(plan: Plan, stored: Mapping[str, Step]) -> Iterator[str]:
    for node in plan.nodes:
        name, before = node.name, stored.get(node.name)
        if before is not None:
            yield from _differences(name, before, plan.steps[name])
        if node.starts_anywhere:
            continue
        for head in (head.name for input in node.inputs for head in input.heads() if head.name in stored):
            if before is None:
                yield f"{name!r} {_NEW} {head!r} has emitted"
            elif before.retired != stored[head].retired:
                yield f"{name!r} was removed, and has missed what {head!r} emitted since"
            else:
                continue
            break


def obstacles(plan: Plan) -> list[str]:
    """What keeps the stored plan's state from following this one, even if new steps are filled from it."""
    stored = plan.stored
    if stored is None or not stored.number:
        return plan.ambiguities
    problems = [*plan.ambiguities, *_problems(plan, stored.steps)]
    if reasons := list(Additions(plan.nodes, stored).obstacles()):
        return list(dict.fromkeys([*problems, *reasons]))
    return [problem for problem in problems if _NEW not in problem]


def fills(plan: Plan) -> list[str]:
    """The new steps and outputs that would be filled from state. None, if the plan has `obstacles`."""
    if plan.stored is None or not plan.stored.number or obstacles(plan):
        return []
    return [node.name for node in Additions(plan.nodes, plan.stored).filled if not node.stateless]


def with_fills(plan: Plan) -> Plan:
    """The plan whose tasks fill its new steps. It follows the revision that is to be stored for that."""
    if plan.stored is None or not fills(plan):
        return plan
    revision = next_revision(plan)
    added = {node.name: revision.number for node in Additions(plan.nodes, plan.stored).nodes}
    return plan.following(replace(revision, filled=revision.filled | added, barred=revision.earlier))


def check_fills(plan: Plan, latest: int) -> None:
    """Raises PlanChanged if a task's state has had a fill that was deployed since this worker started."""
    if latest > max(plan.stored.filled.values() if plan.stored else (), default=0):
        raise PlanChanged(
            f"Newer code of {plan.topology.name!r} has been deployed, with steps that this code lacks and "
            "would not feed. Start this worker with that code, or go back with `pipeline deploy`."
        )


def stale_warnings(plan: Plan, changes: Changes, also: Iterable[str] = ()) -> list[str]:
    return [
        f"{edit} Rows added by the old code will not be cancelled by retractions from the new, unless both "
        f"give the same results. {rebuild_advice(plan)} {HARMLESS_ADVICE}"
        for edit in (*also, *sentences(changes))
    ]


def check_edit(plan: Plan, *, fill: bool = False, harmless: bool = False) -> list[str]:
    """Raises PlanChanged if state cannot follow the plan, even by a `fill` if allowed. Returns warnings."""
    stored = plan.stored
    if stored is None or not stored.number:
        refuse_change(plan, plan.ambiguities)
        return []
    refuse_change(plan, obstacles(plan) if fill else [*plan.ambiguities, *_problems(plan, stored.steps)])
    if harmless:
        return []
    changes = changes_in(plan.steps, stored)
    earlier = sentences({name: found for name, found in stored.stale.items() if name in plan.steps})
    remembered = [f"The results are stale. {each}" for each in earlier if each not in sentences(changes)]
    return stale_warnings(plan, changes, [*incomparable(plan.steps, stored), *remembered])


def is_superseded(plan: Plan) -> bool:
    """Whether this code was deployed before the stored plan's, as an old worker's is during a rollout."""
    stored = plan.stored
    if stored is None or plan.backfilling or plan.digest == stored.digest:
        return False
    return plan.digest in stored.earlier or (
        plan.code_id in stored.earlier and plan.code_id != stored.code_id
    )


def is_barred(plan: Plan, stored: Revision | None) -> bool:
    """Whether a deploy has replaced this code with one whose state it would spoil."""
    if stored is None or plan.digest == stored.digest:
        return False
    return plan.digest in stored.barred or (plan.code_id in stored.barred and plan.code_id != stored.code_id)


def next_revision(plan: Plan, *, harmless: bool = False) -> Revision:
    """The stored one itself, if nothing has changed. Changed code leaves it stale, unless `harmless`."""
    stored = plan.stored or Revision(0, {}, PYTHON, "")
    number = stored.number + 1
    gone = {
        name: step if step.retired else replace(step, retired=number)
        for name, step in stored.steps.items()
        if name not in plan.steps and (stored.number or (step.starts_anywhere and not step.stateless))
    }
    if not stored.number:  # of another generation, whose other steps are not here
        gone = {name: replace(step, inputs=None) for name, step in gone.items()}
    unchanged = (gone | plan.steps, plan.digest, PYTHON) == (stored.steps, stored.digest, stored.python)
    if stored.number and unchanged and not harmless:
        return stored
    replaced = stored.digest or stored.code_id
    earlier = [each for each in (*stored.earlier, replaced) if each not in ("", plan.digest, plan.code_id)]
    earlier = earlier[-_MOST_EARLIER:]
    anywhere = [name for name, step in plan.steps.items() if step.starts_anywhere and not step.stateless]
    revision = Revision(
        *(number, gone | plan.steps, PYTHON, plan.code_id, plan.digest, tuple(earlier)),
        barred=tuple(each for each in earlier if each in stored.barred or (stored.heritage and number == 1)),
        thorough=tuple(name for name in anywhere if name in stored.thorough or number == 1),
        heritage=stored.heritage,
        filled=stored.filled,
        stale={} if harmless else stored.stale,
        harmless=number if harmless else stored.harmless,
    )
    return revision if harmless else marked(revision, changes_in(plan.steps, stored))
