"""The versions that pyproject.toml allows: the lowest of each library, and each Python that it names."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.workers import ROOT

DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = DECLARED["project"]
PYTHONS = re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["classifiers"]))
EXTRAS = ["parquet", "postgres", "redis", "registry"]
REQUIRED = [
    Requirement(line)
    for lines in (PROJECT["dependencies"], *map(PROJECT["optional-dependencies"].get, EXTRAS))
    for line in lines
]
TOOLS = [
    "setuptools",
    "cython",
    "pytest",
    "pytest-timeout",
    "hypothesis",
    "psutil",
    "duckdb",
    "pytz",
    "playwright",
]
SAMPLE = [
    *("tests/data/test_codec.py", "tests/data/test_types.py", "tests/plan", "tests/dataflow"),
    *("tests/dataflow", "tests/test_settings.py", "tests/test_logs.py", "tests/archive/test_files.py"),
    *("tests/kafka/test_config.py", "tests/kafka/test_contexts.py", "tests/cli/test_commands.py"),
    *("tests/sinks/test_postgres.py", "tests/sinks/test_redis.py", "tests/publish/test_files.py"),
    *("tests/worker/test_flights.py", "tests/web/test_routes.py"),
    "tests/security/test_tokens.py::test_a_producer_a_consumer_and_an_admin_client_log_in",
]


def lowest(requirements):
    floors = ((each.name, limit) for each in requirements for limit in each.specifier)
    return "".join(f"{name}=={limit.version}\n" for name, limit in floors if limit.operator == ">=")


def find_python(version):
    for path in (
        shutil.which(f"python{version}"),
        *Path.home().glob(f".pyenv/versions/{version}.*/bin/python"),
    ):
        if path and not subprocess.run([path, "-c", ""], capture_output=True).returncode:
            return path
    return pytest.skip(f"Python {version} is needed. Put python{version} on PATH.")


def test_the_pinned_versions_are_within_the_ranges():
    pins = dict(
        re.findall(r"(?m)^(.+)==(.+)$", (ROOT / "constraints.txt").read_text().lower().replace("_", "-"))
    )
    assert [each.name for each in REQUIRED if pins[each.name] not in each.specifier] == []


@pytest.mark.soak
@pytest.mark.timeout(1_800)
@pytest.mark.parametrize(
    ("python", "versions"), [(PYTHONS[0], "lowest"), *((v, "pinned") for v in PYTHONS[1:])]
)
def test_a_worker_and_a_sample_of_the_tests_run(python, versions, kafka, tmp_path):
    copy, venv = tmp_path / "checkout", tmp_path / "venv"
    built = shutil.ignore_patterns(".*", "*.so", "*.c", "build", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, copy, ignore=built)
    if versions == "lowest":
        building = map(Requirement, DECLARED["build-system"]["requires"])
        (copy / "constraints.txt").write_text(lowest([*REQUIRED, *building]))

    def run(*command):
        env = os.environ | {"PIPELINE_TEST_BROKERS": kafka, "CFLAGS": "-O0"}
        done = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-8_000:] + done.stderr[-4_000:]

    run(find_python(python), "-m", "venv", venv)
    install = venv / "bin/pip", "install", "--quiet", "--constraint", "constraints.txt"
    run(*install, *TOOLS)
    run(*install, "--no-build-isolation", "--editable", f".[{','.join(EXTRAS)}]")
    run(
        venv / "bin/python",
        "-c",
        "import pipeline.data._native, pipeline.kafka._bulk, pipeline.publish._fast_path",
    )
    run(venv / "bin/pytest", "-q", "--tb=short", "--show-capture=no", *SAMPLE)
