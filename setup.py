"""Builds the native codec. Without a C compiler the install still succeeds, and fastavro is used."""

import sys

from setuptools import Extension, setup

MODULES = [
    "pipeline.data._native",
    "pipeline.kafka._bulk",
    "pipeline.keyspace.kvrocks._fast_path",
    "pipeline.publish._fast_path",
]


def extensions() -> list[Extension]:
    sources = [Extension(name, [name.replace(".", "/") + ".pyx"]) for name in MODULES]
    try:
        from Cython.Build import cythonize

        built: list[Extension] = cythonize(sources, quiet=True)
    except Exception as error:
        print(f"warning: the native codec is left out, since Cython failed: {error}", file=sys.stderr)
        return []
    for extension in built:
        # cythonize makes new Extension objects, and does not copy this.
        extension.optional = True
    return built


setup(ext_modules=extensions())
