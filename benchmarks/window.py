"""The worker's CPU per record on the windowed workload, beside a bare consume loop on the same topic.

Each contender is a whole process with default settings, and they take turns. Each is also run on an empty
topic, which gives the cost of starting and stopping it. The worker's table is checked after every round.
"""

import argparse
import secrets
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.measuring import Cost, measure, scratch_and_broker
from benchmarks.orders import orders
from pipeline import Publisher
from pipeline.settings import Settings
from pipeline.transport.cluster import Cluster, TopicSpec

Totals = dict[tuple[str, str], tuple[int, int]]


def publish(brokers: str, prefix: str, records: int) -> Totals:
    """Returns what the table must hold."""
    counts: Counter[tuple[str, str]] = Counter()
    cents: Counter[tuple[str, str]] = Counter()
    with Publisher(brokers, prefix=prefix) as publisher:
        for order in orders(records):
            publisher.append("orders", order)
            if order.status != "cancelled":
                group = order.store, order.placed_at.isoformat()[:16]
                counts[group] += 1
                cents[group] += order.cents
    return {group: (count, cents[group]) for group, count in counts.items()}


def run_worker(brokers: str, prefix: str, folder: Path, version: int, expected: Totals) -> Cost:
    """A new version of the topology reads the topic from its start."""
    folder = folder / f"{prefix}{version}"
    folder.mkdir()
    (file := folder / "job.py").write_text(
        f"from benchmarks.orders import topology\ntopology.version = {version}\n"
    )
    env = {"PIPELINE_BROKERS": brokers, "PIPELINE_PREFIX": prefix, "PIPELINE_STATE_DIR": str(folder)}
    cost = measure("-m", "pipeline", "run", str(file), "--until-caught-up", env=env)
    with closing(sqlite3.connect(folder / "projections.db")) as database:
        rows = database.execute("SELECT store, window_start, orders, cents FROM sales")
        if {(store, start[:16]): (count, cents) for store, start, count, cents in rows} != expected:
            raise SystemExit("The worker's table is wrong.")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brokers", help="by default, a Kafka is started for the run")
    options = parser.parse_args()
    sizes = {f"bench{secrets.token_hex(3)}.": records for records in (options.records, 0)}
    costs: dict[tuple[str, int], list[Cost]] = {}
    with scratch_and_broker(options.brokers) as (folder, brokers):
        expected = {prefix: publish(brokers, prefix, records) for prefix, records in sizes.items()}
        Cluster(Settings(brokers=brokers)).ensure(TopicSpec(f"{prefix}orders") for prefix in sizes)
        for turn in range(1, options.rounds + 1):
            for prefix, records in sizes.items():
                bare = measure("-m", "benchmarks.bare_loop", brokers, f"{prefix}orders", str(records))
                costs.setdefault(("bare loop", records), []).append(bare)
                worker = run_worker(brokers, prefix, folder, turn, expected[prefix])
                costs.setdefault(("worker", records), []).append(worker)

    print(f"{options.records:,} records, median of {options.rounds} rounds\n")
    print(
        f"{'':10} {'CPU s (range)':>20} {'start-up s':>11} {'µs a record':>12} {'wall s':>7} {'peak MB':>8}"
    )
    whole, net = {}, {}
    for name in "bare loop", "worker":
        runs = costs[name, options.records]
        cpu, fixed = [run.cpu for run in runs], median(run.cpu for run in costs[name, 0])
        whole[name], net[name] = median(cpu), (median(cpu) - fixed) / options.records * 1e6
        spread = f"{whole[name]:.2f} ({min(cpu):.2f}-{max(cpu):.2f})"
        wall, peak = median(run.wall for run in runs), median(run.peak_mb for run in runs)
        print(f"{name:10} {spread:>20} {fixed:11.2f} {net[name]:12.2f} {wall:7.1f} {peak:8.0f}")
    print(f"\nWorker to bare loop, CPU a record: {net['worker'] / net['bare loop']:.2f}", end="")
    print(f" ({whole['worker'] / whole['bare loop']:.2f} with start-up counted)")


if __name__ == "__main__":
    main()
