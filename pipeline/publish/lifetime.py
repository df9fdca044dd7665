"""What happens to open publishers when the process forks or exits.

A forked child has librdkafka's memory but not its threads: using a client there hangs, and so does freeing
one. So the child keeps its inheritance for ever, untouched, and connects afresh.
"""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable
from itertools import count
from weakref import WeakMethod

_Hooks = dict[int, "WeakMethod[Callable[[], None]]"]

_fork_hooks: _Hooks = {}
_exit_hooks: _Hooks = {}
_numbers = count()
_hooked_process = 0
exiting = False


def on_fork(method: Callable[[], None]) -> None:
    """Calls the method in each forked child, for as long as its object lives."""
    _add(_fork_hooks, method)


def on_exit(method: Callable[[], None]) -> None:
    """Calls the method as the process exits, if its object is still alive."""
    _add(_exit_hooks, method)


def never_free(inherited: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def hook_worker_process() -> None:
    """A `multiprocessing` child skips `atexit`, and clears its own hooks as it starts. Call this later."""
    global _hooked_process
    multiprocessing = sys.modules.get("multiprocessing.util")
    if multiprocessing and _hooked_process != os.getpid():
        _hooked_process = os.getpid()
        multiprocessing.Finalize(None, _at_exit, exitpriority=0)


def _add(hooks: _Hooks, method: Callable[[], None]) -> None:
    number = next(_numbers)
    hooks[number] = WeakMethod(method, lambda _: hooks.pop(number, None))


def _run(hooks: _Hooks) -> None:
    # All are held first, since one hook may drop the last reference to another's object.
    for method in [hook() for hook in hooks.copy().values()]:
        if method:
            method()


def _at_exit() -> None:
    global exiting
    exiting = True
    _run(_exit_hooks)


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _run(_fork_hooks))
