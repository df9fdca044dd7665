"""What an event costs the program that emits it, with no subscriber, a healthy one and a hung one.

Events go in bursts that fit the queue. `emit` is the time in the call. `process` is the CPU of all threads,
which includes delivery. The ratio is that of `emit` to a plain append to a queue.
"""

import argparse
import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from statistics import median

from pipeline import Event, Notifier, Subscriber, record

BURST = 5_000


@record("bench.Saved")
class Saved:
    key: str


class Healthy(Subscriber):
    def on_event(self, event: Event) -> None:
        """Returns at once, so that only the notifier is measured."""


class Hung(Subscriber):
    def __init__(self) -> None:
        self.released = threading.Event()

    def on_event(self, event: Event) -> None:
        self.released.wait()


def cost(emit: Callable[[Saved], object], settle: Callable[[], object], bursts: int) -> tuple[float, float]:
    """Microseconds an event: the median in the call, and the mean in the process."""
    event, times, cpu = Saved(key="a"), [], time.process_time()
    for _ in range(bursts):
        began = time.perf_counter()
        for _ in range(BURST):
            emit(event)
        times.append(time.perf_counter() - began)
        settle()
    return median(times) / BURST * 1e6, (time.process_time() - cpu) / bursts / BURST * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bursts", type=int, default=100)
    bursts = parser.parse_args().bursts
    logging.disable(logging.WARNING)
    floor, _ = cost(SimpleQueue[Saved]().put, lambda: None, bursts)
    hung = Hung()
    cases: dict[str, list[Subscriber]] = {"none": [], "healthy": [Healthy()], "hung": [hung]}
    for name, subscribers in cases.items():
        with Notifier(subscribers) as notifier:
            call, process = cost(notifier.emit, (lambda: None) if name == "hung" else notifier.flush, bursts)
            dropped = sum(stats["dropped"] for stats in notifier.stats().values())
            print(
                f"{name:8} emit {call:5.2f} us ({call / floor:3.0f}x)  "
                f"process {process:5.2f} us  dropped {dropped}"
            )
            if name == "hung":
                hung.released.set()


if __name__ == "__main__":
    main()
