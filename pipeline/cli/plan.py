"""`pipeline plan`: what a topology is made of, and what to ask a cluster's owner for. It needs no Kafka."""

import json
import sys
from typing import Annotated, Any, Literal

import typer
from msgspec.structs import replace

from pipeline.cli.loading import load_topology
from pipeline.cli.options import TopologyArgument, with_settings
from pipeline.errors import BrokerError
from pipeline.plan.planner import Plan
from pipeline.settings import Settings

_ACCESS = {"source": ["read"], "output": ["write"], "shuffle": ["read", "write", "delete"]}
_ACCESS["journal"] = _ACCESS["shuffle"]


def _describe(plan: Plan, settings: Settings) -> dict[str, Any]:
    from pipeline.runtime.topics import Need, needs
    from pipeline.transport.schemas import schemas_topic

    def _role(need: Need) -> str:
        return "source" if need.external else "" if need.read_back else need.role

    schemas = schemas_topic(settings)
    return {
        "name": plan.name,
        "stages": [
            {
                "name": stage.name,
                "reads": stage.topic,
                "steps": [step.name for step in stage.steps],
                "feeds": list(dict.fromkeys(target.name for target, _ in stage.feeds)),
            }
            for stage in plan.stages.values()
        ]
        + [
            {"name": stage.name, "reads": stage.topic, "steps": list(stage.node.handlers), "feeds": []}
            for stage in plan.executors.values()
        ],
        "topics": [
            {
                "name": need.name,
                "role": need.role,
                "external": need.external,
                "partitions": need.partitions,
                "config": need.config,
                "access": _ACCESS.get(_role(need), ["read", "write"]),
            }
            for need in (*needs(plan), Need(schemas.name, "schemas", schemas.config, 1))
        ],
        "groups": [
            *plan.task_groups,
            *(p.group for p in plan.projections.values()),
            *map(plan.archive_group, plan.archives),
            f"{settings.prefix}pipeline.reader",
        ],
        "transactional_id_prefix": plan.worker_prefix,
        "backfills": {
            "control": f"{plan.root}.control",
            "transactional_id": f"{plan.root}.worker-generations",
            "prefixes": [f"{plan.root}-g", *(f"{plan.prefix}{output.topic}-g" for output in plan.outputs)],
        },
    }


def _print(found: dict[str, Any], settings: Settings) -> None:
    print(f"Stages of {found['name']}")
    for stage in found["stages"]:
        print(f"  {stage['name']}\n      reads  {stage['reads']}")
        for label, key in ("runs ", "steps"), ("feeds", "feeds"):
            for name in stage[key]:
                print(f"      {label}  {name}")
    print("\nTopics (each also needs describe and describe-configs)")
    for topic in found["topics"]:
        count = topic["partitions"] or f"any ({settings.partitions} if we create it)"
        count = f"as many as {count}" if isinstance(topic["partitions"], str) else count
        print(f"  {topic['name']}\n      {topic['role']}; {', '.join(topic['access'])}; ", end="")
        print("external, never created" if topic["external"] else f"partitions: {count}")
        if topic["config"]:
            print("     ", *(f"{key}={value}" for key, value in topic["config"].items()))
    print("\nConsumer groups (read)", *found["groups"], sep="\n  ")
    print(f"\nTransactional ids (write)\n  {found['transactional_id_prefix']}*")
    backfills = found["backfills"]
    print("\nBackfills (topics, groups and transactional ids as above, with create and delete)")
    print(*(f"  {prefix}*" for prefix in backfills["prefixes"]), sep="\n")
    print(f"  and in every generation, topic {backfills['control']} and id {backfills['transactional_id']}")


def _live(plan: Plan, settings: Settings) -> Plan:
    """A swap changes the names, so Kafka is asked, briefly, once there is any sign of a cluster."""
    from pipeline.runtime.generations import live_plan
    from pipeline.transport.cluster import Cluster

    if settings.brokers == Settings().brokers and not (settings.state_dir / plan.root).exists():
        return plan
    try:
        return live_plan(Cluster(replace(settings, connect_timeout=min(settings.connect_timeout, 2))), plan)
    except BrokerError:
        print(
            "Kafka did not say which generation is live, so these are the first one's names.", file=sys.stderr
        )
        return plan


@with_settings
def plan(
    topology: TopologyArgument,
    settings: Settings,
    format: Annotated[Literal["text", "json"], typer.Option()] = "text",
) -> None:
    """Show the stages, and every topic, group and transactional id that they need."""
    found = _describe(_live(Plan(load_topology(topology), settings.prefix), settings), settings)
    if format == "json":
        print(json.dumps(found, indent=2))
    else:
        _print(found, settings)
