"""Waiting on a condition, with a deadline."""

import time


def wait_for(condition, timeout=30, what=""):
    """Calls `condition` until its value is true, and returns that. Fails the test after `timeout` seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            what = what or getattr(condition, "__qualname__", condition)
            raise AssertionError(f"Waited {timeout} s for {what}; the last value was {value!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value
