"""The agent as a real process, with a scripted trainer."""

import os
import subprocess
import sys
from pathlib import Path

from orchestrator.store.commands import SIGNER, signer_of
from orchestrator.store.folder import FolderStore
from orchestrator.store.manifests import checkpoints, stored_checkpoints
from orchestrator.store.records import Assignment, Control, Task
from orchestrator.store.run_store import TASK, RunStore, split_key, write_record
from orchestrator.store.streams import StreamReader
from tests.support.jobs import job_with
from tests.support.processes import until

SCRIPTED = Path(__file__).with_name("scripted_trainer.py")
AGENT = '''
import contextlib, os, sys; from pathlib import Path
from orchestrator.store import saving
from orchestrator.store.base import StoreUnavailable
from orchestrator_training.agent import gauges, hold, retry, sampler, stall_watchdog, uploads
from orchestrator_training.agent.notices import Notices
from orchestrator.store.opening import open_store
from orchestrator_training.agent.supervisor import Agent
url, attempt, folder, script = sys.argv[1:]
notices = Notices(os.environ.get("METADATA"))
saving.SHORTEST_S = float(os.environ.get("SHORTEST_S", saving.SHORTEST_S))
stall_watchdog.LEASE /= float(os.environ.get("SHORTER_LEASE", 1))
hold.KEEP_LIMIT *= float(os.environ.get("KEEP_S", 120)) / 120
sampler.SAMPLE_EVERY_S = float(os.environ.get("SAMPLE_EVERY_S", sampler.SAMPLE_EVERY_S))
gauges.QUERY_TIMEOUT_S = float(os.environ.get("QUERY_TIMEOUT_S", gauges.QUERY_TIMEOUT_S))
store, gate = open_store(url), Path(os.environ.get("GATE", "/absent"))

def gated(operation):
    """While the gate's file exists, checkpoints can be neither read nor written."""
    def call(keys, *rest):
        if "/checkpoints/" in str(keys) and "manifest" not in str(keys):
            with contextlib.suppress(FileNotFoundError), gate.open("r+") as file:
                file.write("shut")
                raise StoreUnavailable("the gate is shut")
        return operation(keys, *rest)
    return call

if rented := "SHORTER_LEASE" in os.environ:
    stall_watchdog.CHECK_EVERY_S = 0.2
    sys.modules["orchestrator_training.agent.preparation"].training_pythons = lambda *_, **__: []

def unless_full(operation):
    """While that file exists, the store refuses the keys that contain its text. It still reads and deletes."""
    def call(values):
        with contextlib.suppress(FileNotFoundError):
            if Path(folder).with_name("full").read_text() in str(list(values)):
                raise StoreUnavailable("no space left")
        return operation(values)
    return call

uploads.REPORT_FAILURE_AFTER_S = retry.RETRY_FOR_S = float(os.environ.get("PATIENCE_S", 600))
uploads.MAX_PAUSE_S = 0.5
store.slowest_report_s = float(os.environ.get("SLOWEST_REPORT_S", store.slowest_report_s))
node = int(os.environ.get("NODE", 0))
store.put_many, store.get_file = unless_full(gated(store.put_many)), gated(store.get_file)
Agent(store, int(attempt), Path(folder), notices, [sys.executable, "-u", script], rented=rented).run(node)
'''
ENDLESS = 10**6
IMPATIENT = {"limits": {"stall": "5s"}}


class Rig:
    def __init__(self, folder, store=None):
        self.folder, self.store, self.attempt, self.agents = folder, store or FolderStore(folder / "store"), 0, []
        self.run = RunStore(self.store)
        self.store.create()
        self.exec_key = os.urandom(32)

    def start(self, steps=12, environment=None, job=None, **terms):
        task = Task(
            run_id="r",
            job=job_with(secrets=["MY_KEY"], **job or {}),
            model="m",
            revision=None,
            total_steps=steps,
            fingerprint="job",
        )
        write_record(self.store, TASK, task)
        for name in ("train", "eval"):
            self.store.put(split_key(name), b"")
        self.attempt += 1
        defaults = {
            "micro_batch": 1,
            "precision": "fp32",
            "on_cpu": True,
            "every": "3 steps",
            "resume": checkpoints(self.store),
        }
        self.assignment = Assignment(attempt=self.attempt, **defaults | terms)
        self.run.announce(Control(current=self.assignment))
        return self.boot(environment)

    def boot(self, environment=None):
        arguments = [self.store.url, str(self.attempt), self.folder / f"machine-{len(self.agents)}", SCRIPTED]
        environment = os.environ | {SIGNER: signer_of(self.exec_key)} | (environment or {})
        self.agents.append(subprocess.Popen([sys.executable, "-c", AGENT, *arguments], env=environment))
        return self.agents[-1]

    def finish(self):
        self.agents[-1].wait(120)
        return self.run.outcome(self.attempt)

    def training(self):
        return until(lambda: (beat := self.run.heartbeat(self.attempt)) and beat.saved_step)

    def log(self):
        return list(StreamReader(self.store, self.attempt, "logs").new_lines())

    def steps(self):
        return [ref.step for ref in stored_checkpoints(self.store)]
