"""Does capture keep up with one unpipelined redis-benchmark client?

    python benchmarks/capture.py kvrocks://127.0.0.1:6666

It needs redis-benchmark, a Kafka (PIPELINE_BROKERS), and an empty Kvrocks that nothing else uses. For each
command it measures the source alone, capture alone on that backlog, and then both at once. It leaves its keys
and its topics behind.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from threading import Event, Thread

from pipeline.errors import PipelineError
from pipeline.keyspace.capture import Capture, tune_collector
from pipeline.keyspace.connection import Address, Connection
from pipeline.keyspace.kvrocks.feed import KvrocksFeed
from pipeline.settings import Settings

COMMANDS = {
    "SET": "SET string:__rand_int__ __rand_int__",
    "HSET": "HSET hash field:__rand_int__ __rand_int__",
    "ZINCRBY": "ZINCRBY zset 1.5 member:__rand_int__",
    "LPUSH": "LPUSH list __rand_int__",
}


def write(program: str, address: Address, command: str, count: int, keys: int) -> float:
    """The commands a second that redis-benchmark reports."""
    place = ["-h", address.host, "-p", str(address.port)]
    options = ["-c", "1", "-P", "1", "-n", str(count), "-r", str(keys), "--csv"]
    done = subprocess.run(
        [program, *place, *options, *command.split()], capture_output=True, text=True, check=True
    )
    return float(done.stdout.splitlines()[-1].split(",")[1].strip('"'))


def measure(arguments: argparse.Namespace, address: Address, settings: Settings) -> None:
    topic = f"benchmark-{secrets.token_hex(4)}"

    def catch_up() -> float:
        """In seconds, start-up included."""
        began = time.monotonic()
        Capture(KvrocksFeed(address), topic, settings, Event()).run(until_caught_up=True)
        return time.monotonic() - began

    catch_up()
    print(f"{arguments.count:,} commands over {arguments.keys:,} names, on {os.cpu_count()} cores")
    print(
        "| Command | Source alone, /s | Capture alone, /s | Source while captured, /s | Lag at the end, s |"
    )
    print("|---|---|---|---|---|")
    for name, command in COMMANDS.items():
        load = (arguments.redis_benchmark, address, command, arguments.count, arguments.keys)
        alone = write(*load)
        drained = arguments.count / catch_up()

        stop, feed = Event(), KvrocksFeed(address)
        thread = Thread(target=Capture(feed, topic, settings, stop).run, daemon=True)
        thread.start()
        await_sequence(feed, address, thread)
        together = write(*load)
        ended = time.monotonic()
        await_sequence(feed, address, thread)
        stop.set()
        thread.join()
        lag = time.monotonic() - ended
        print(f"| {name} | {alone:,.0f} | {drained:,.0f} | {together:,.0f} | {lag:.1f} |", flush=True)


def await_sequence(feed: KvrocksFeed, address: Address, capture: Thread) -> None:
    with Connection(address, 10) as server:
        latest = int(server.info("keyspace")["sequence"])
    while (feed.sequence or 0) < latest:
        capture.join(0.02)
        if not capture.is_alive():
            sys.exit("The capture stopped.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="An empty Kvrocks with no password.")
    parser.add_argument("--count", type=int, default=200_000, help="Commands in each run.")
    parser.add_argument("--keys", type=int, default=100_000, help="How many names they are spread over.")
    parser.add_argument("--redis-benchmark", default="redis-benchmark", help="The program.")
    arguments = parser.parse_args()
    tune_collector()
    try:
        address = Address.parse(arguments.url, ["kvrocks"])
        with Connection(address, 10) as server:
            if server.call("SCAN", 0) != [b"0", []]:
                sys.exit(f"The server at {address} is not empty, and this would write to it.")
        with tempfile.TemporaryDirectory() as folder:
            measure(arguments, address, Settings.load(state_dir=Path(folder)))
    except (PipelineError, FileNotFoundError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
