import os
import subprocess
import sys

from tests.workers import ROOT


def demo(tmp_path, **env):
    command = [sys.executable, "-m", "pipeline", "demo"]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path), **env}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_runs_on_kafka_and_ignores_the_users_settings(local_kafka, tmp_path):
    said = demo(tmp_path, PIPELINE_SINK=f"sqlite:///{tmp_path}/theirs.db", PIPELINE_PREFIX="theirs.")
    assert "in process" not in said
    assert "have been corrected" in said
    assert "All 358 rows equal the batch query" in said
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith("hsperf")] == []


def test_without_java_the_demo_says_so_and_runs_in_process(tmp_path):
    said = demo(tmp_path, PATH=str(tmp_path), JAVA_HOME="")
    assert "Java" in said
    assert "in process instead" in said
    assert "All 358 rows equal the batch query" in said
