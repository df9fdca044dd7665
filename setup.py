"""Builds the native codec. Without a C compiler the install still succeeds, and fastavro is used."""

import sys
from pathlib import Path

from setuptools import Extension, setup

RECORDS = Path("pipeline", "records")


def extensions() -> list[Extension]:
    codec = Extension("pipeline.records._native", [str(RECORDS / "_native.pyx")])
    try:
        from Cython.Build import cythonize

        built: list[Extension] = cythonize([codec], quiet=True)
    except Exception as error:
        print(f"warning: the native codec is left out, since Cython failed: {error}", file=sys.stderr)
        return []
    for extension in built:
        # cythonize makes new Extension objects, and does not copy this.
        extension.optional = True
    return built


setup(ext_modules=extensions())
