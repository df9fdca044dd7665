"""Throws a seeded series of faults at working workers and their servers, and heals each a little later.

A fault waits only for the next commit anywhere, not for the last fault to heal, so they overlap. One counts
only once it has happened. A worker that exits without being made to fails the run.
"""

import fcntl
import os
import random
import re
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import psycopg

from tests.faults.crew import COMMIT_STEPS, SINK_STEPS
from tests.servers.waiting import wait_for

SESSION = 4
TIMEOUTS = {"session.timeout.ms": str(SESSION * 1_000), "transaction.timeout.ms": "6000"}
_STALL = 180
DEATHS = (
    "ops.deploy.live Generation await_stop",
    "sinks.swapping SwappingSink switch",
    "ops.deploy.differences Differences write_topics",
)


class Storm:
    def __init__(self, crew, kafka, postgres, redis, *, size, seed, topic="orders", table="hourly"):
        self._topic, self._table = topic, table
        self._crew, self._kafka, self._postgres, self._redis = crew, kafka, postgres, redis
        self._size, self._random = size, random.Random(seed)
        self._workers = [crew.start() for _ in range(size)]
        self._healing = {}  # for each worker or server that is ailing: when to heal it, and how
        self._struck_at = time.time()
        self._deploy, self._earlier = None, []  # the command that is under way, and the workers it replaces
        self._tries = 0
        self.counts = Counter()

    def faults(self):
        """One of each kind, by name. Each returns whether it happened."""
        at = self._at_step
        steps = (*COMMIT_STEPS, *SINK_STEPS)
        return {
            **{f"kill -9 when {step}": partial(at, step, "kill") for step in steps},
            **{f"zombie when {step}": partial(at, step, "pause") for step in steps},
            **{f"timeout when {step}": partial(at, step, "timeout") for step in COMMIT_STEPS[1:5]},
            "abort": partial(at, "flushed", "refuse"),
            "abort that fails": partial(at, "flushed", "refuse-and-fail-to-abort"),
            "kill -9 at random": partial(self._kill, lambda slot: None),
            "local state deleted": partial(self._kill, self._delete_state),
            "local state corrupted": partial(self._kill, self._corrupt_state),
            "zombie at random": self._pause,
            "worker added or removed": self._resize,
            "broker killed": self._kill_broker,
            "broker paused": self._pause_broker,
            "PostgreSQL killed": partial(self._kill_server, self._postgres),
            "Redis killed": partial(self._kill_server, self._redis),
            "table dropped": self._drop_table,
            "deploy": partial(self._begin_deploy, None),
            **{
                f"deploy that dies after {point.split()[2]}": partial(self._begin_deploy, point)
                for point in DEATHS
            },
        }

    def blow(self, names):
        for name in names:
            wait_for(self.faults()[name], 2 * _STALL, f"a chance for {name!r}")
            self.counts[name] += 1
            self._struck_at = time.time()
            print(time.strftime("%X"), self.counts.total(), name, flush=True)

    def calm(self):
        wait_for(lambda: not self._heal(), 3 * _STALL, "everything to heal")  # that may be a whole rebuild

    def _later(self, patient, seconds, cure):
        self._healing[patient] = time.monotonic() + seconds, cure

    def _heal(self):
        for patient, (when, cure) in list(self._healing.items()):
            if when <= time.monotonic():
                del self._healing[patient]
                cure()
        for worker in self._workers:
            assert worker.running or worker in self._healing, (
                f"A worker exited with {worker.wait()}:\n{worker.log[-4_000:]}"
            )
        self._tend_deploy()
        return len(self._healing) + bool(self._deploy)

    def _begin_deploy(self, death):
        """As a rolling update: a worker of the next edition first, and the others once that is live."""
        self._victim()
        if self._deploy or "kafka" in self._healing:
            return False
        os.environ["MARKET_EDITION"] = str(int(os.environ["MARKET_EDITION"]) + 1)
        vars(self._crew.deployment).pop("plan", None)
        self._earlier, self._tries = list(self._workers), 0
        self._workers.append(self._crew.start())
        dying = {"launcher": "tests.deploy.dying", "env": {"DIE_AFTER": death}} if death else {}
        self._deploy = self._crew.deployment.start("--yes", name="deploy", **dying)
        return True

    def _tend_deploy(self):
        """One that has died, or has given up on a server that was down, is run again."""
        if not self._deploy or self._deploy.running or "kafka" in self._healing:
            return
        if self._deploy.wait():
            self._tries += 1
            assert self._tries < 5 and "Traceback" not in self._deploy.log, self._deploy.log[-4_000:]
            self._deploy = self._crew.deployment.start("--yes", name="deploy")
            return
        self._deploy = None
        for worker in self._earlier:
            if worker in self._workers:
                self._healing.pop(worker, None)
                self._replace(worker)
        for worker in self._workers[self._size + 1 :]:
            self._workers.remove(worker)
            self._healing.pop(worker, None)
            worker.kill()

    def _victim(self):
        """A worker that has committed since the last fault."""

        def working():
            self._heal()
            well = (each for each in self._workers if each not in self._healing and "state in" in each.log)
            return [worker for worker in well if self._crew.worked_since(worker, self._struck_at)]

        return self._random.choice(wait_for(working, _STALL, "any worker to commit"))

    def _replace(self, worker):
        worker.kill()
        self._workers[self._workers.index(worker)] = self._crew.start()

    def _at_step(self, step, action):
        crew, worker = self._crew, self._victim()
        crew.order(worker, step, action)
        with suppress(AssertionError):
            wait_for(lambda: crew.obeyed(worker), 3)
        crew.file(worker, "order").unlink(missing_ok=True)
        if not crew.obeyed(worker):  # it has lost its tasks meanwhile
            self._struck_at = time.time()
            return False
        if action == "kill":
            assert worker.wait() == -signal.SIGKILL
            self._replace(worker)
        elif action == "pause":
            self._later(worker, SESSION + self._random.uniform(1, 5), worker.resume)
        return True

    def _pause(self):
        (worker := self._victim()).pause()
        self._later(worker, SESSION + self._random.uniform(1, 5), worker.resume)
        return True

    def _kill(self, damage):
        (worker := self._victim()).kill()
        # A worker takes a slot anew after a deploy, and another may by now have the last one that it had.
        slot, damaged = Path(re.findall(r"state in (.*slot-\d+)", worker.log)[-1]), False
        with suppress(BlockingIOError, FileNotFoundError), (slot / "identity").open("rb") as identity:
            fcntl.flock(identity, fcntl.LOCK_EX | fcntl.LOCK_NB)
            damage(slot)
            damaged = True
        self._replace(worker)
        return damaged

    def _delete_state(self, slot):
        shutil.rmtree(slot.rename(slot.with_name("deleted")))

    def _corrupt_state(self, slot):
        for path in sorted(slot.glob("*/*")):
            if path.suffix in (".sst", ".log") or path.name.startswith("MANIFEST"):
                with suppress(FileNotFoundError), path.open("r+b") as file:
                    if self._random.random() < 0.5 and (size := file.seek(0, os.SEEK_END)):
                        file.seek(self._random.randrange(size))
                        file.write(self._random.randbytes(16))

    def _resize(self):
        worker = self._victim()
        if len(self._workers) <= self._size:
            self._workers.append(self._crew.start())
        elif "kafka" in self._healing:
            return False
        else:
            self._workers.remove(worker)
            assert worker.terminate() == 0, worker.log[-4_000:]
        return True

    def _leader(self):
        """The node that leads a partition of the input, once all is well with the cluster."""
        self._victim()
        deployment = self._crew.deployment
        # A worker exits if it cannot reach Kafka while it starts.
        started = (re.search("INFO Running |waits for a deploy", worker.log) for worker in self._workers)
        if "kafka" in self._healing or not all(started):
            return None
        topics = deployment.cluster._admin.list_topics(timeout=60).topics
        partitions = [partition for topic in topics.values() for partition in topic.partitions.values()]
        if any(len(each.isrs) < len(each.replicas) or each.leader < 0 for each in partitions):
            return None
        return self._random.choice(topics[deployment.settings.prefix + self._topic].partitions).leader

    def _kill_broker(self):
        if (node := self._leader()) is not None:
            self._kafka.kill(node)
            self._later("kafka", self._random.uniform(2, 10), partial(self._kafka.start, node))
        return node is not None

    def _pause_broker(self):
        if (node := self._leader()) is not None:
            os.kill(pid := self._kafka.pid(node), signal.SIGSTOP)
            self._later("kafka", self._random.uniform(2, 8), partial(os.kill, pid, signal.SIGCONT))
        return node is not None

    def _kill_server(self, server):
        self._victim()
        if server in self._healing:
            return False
        server.kill()
        self._later(server, self._random.uniform(1, 4), server.start)
        return True

    def _drop_table(self):
        self._victim()
        if self._postgres in self._healing:
            return False
        try:
            with psycopg.connect(self._postgres.url, options="-c lock_timeout=2s") as connection:
                connection.execute(f"DROP TABLE {self._table}")
        except (psycopg.errors.UndefinedTable, psycopg.OperationalError):
            return False
        return True
