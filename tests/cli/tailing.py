"""Runs `pipeline tail` as a user would."""

import json
import subprocess
import sys

from tests.workers import PATIENCE, ROOT


def tail_command(settings, *arguments):
    flags = ["--brokers", settings.brokers, "--prefix", settings.prefix]
    flags += ["--registry-url", settings.registry_url] if settings.registry_url else []
    return [sys.executable, "-m", "pipeline", "tail", *arguments, *flags]


def run_tail(settings, *arguments):
    command = tail_command(settings, *arguments)
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)


def tail(settings, *arguments):
    done = run_tail(settings, *arguments)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]
