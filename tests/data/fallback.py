"""Switches a running process to the code that it would have without the compiled module."""

import runpy
import sys
from functools import cache
from unittest import mock

from pipeline.data import columns, keys, messages, native, vectors, writes
from pipeline.dataflow.aggregates import loops
from pipeline.dataflow.joins import runs
from pipeline.dataflow.top import entries


@cache
def _python_twins():
    """By the id of each compiled function that `or_compiled` chose, the Python one that it replaced."""
    twins = {}

    def note(function):
        twins[id(getattr(native.compiled, function.__name__.lstrip("_")))] = function
        return function

    with mock.patch.object(native, "or_compiled", note):
        for module in loops, columns, keys, messages, vectors, writes, runs, entries:
            runpy.run_path(module.__file__)
    return twins


def use_fallback(patch):
    if not native.AVAILABLE:
        return
    twins = _python_twins()
    patch.setattr(native, "AVAILABLE", False)
    for name, module in list(sys.modules.items()):
        for attribute, value in (
            list(vars(module).items()) if name.startswith(("pipeline.", "tests.")) else ()
        ):
            if id(value) in twins and module is not native.compiled:
                patch.setattr(module, attribute, twins[id(value)])
