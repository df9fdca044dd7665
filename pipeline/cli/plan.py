"""`pipeline plan`: what a topology is made of, and what to ask a cluster's owner for. It needs no Kafka."""

import json
from typing import Annotated, Any, Literal

import typer

from pipeline.cli.loading import load_topology
from pipeline.cli.options import TopologyArgument, with_settings
from pipeline.plan.planner import Plan
from pipeline.settings import Settings

_ACCESS = {"source": ["read"], "output": ["write"], "shuffle": ["read", "write", "delete"]}


def _describe(plan: Plan, settings: Settings) -> dict[str, Any]:
    from pipeline.runtime.topics import Need, needs
    from pipeline.transport.schemas import schemas_topic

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
        ],
        "topics": [
            {
                "name": need.name,
                "role": need.role,
                "external": need.external,
                "partitions": need.partitions,
                "config": need.config,
                "access": _ACCESS.get(need.role, ["read", "write"]),
            }
            for need in (*needs(plan), Need(schemas.name, "schemas", schemas.config, 1))
        ],
        "groups": [
            plan.group,
            *(p.group for p in plan.projections.values()),
            f"{settings.prefix}pipeline.reader",
        ],
        "transactional_id_prefix": plan.worker_prefix,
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


@with_settings
def plan(
    topology: TopologyArgument,
    settings: Settings,
    format: Annotated[Literal["text", "json"], typer.Option()] = "text",
) -> None:
    """Show the stages, and every topic, group and transactional id that they need."""
    found = _describe(Plan(load_topology(topology), settings.prefix), settings)
    if format == "json":
        print(json.dumps(found, indent=2))
    else:
        _print(found, settings)
