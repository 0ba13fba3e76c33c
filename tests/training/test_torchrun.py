"""Two nodes of two processes each, under the real torchrun, with a trainer that only stands in."""

import json
import os
import signal
import socket
import sys

import pytest

from orchestrator.store.records import Assignment, Task
from orchestrator_training.agent.trainer_process import TrainerProcess
from orchestrator_training.channel import AttemptSpec
from tests.support.jobs import job_with
from tests.support.processes import has_ended, until

WAITS = """\
import json, os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: print("asked to stop"))
helper = subprocess.Popen(["sleep", "600"])
names = "RANK", "WORLD_SIZE", "TORCHELASTIC_MAX_RESTARTS"
print(json.dumps({"pids": [os.getpid(), helper.pid], **{name: os.environ[name] for name in names}}))
time.sleep(600)
"""


@pytest.fixture
def start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    task = Task(run_id="r", job=job_with(), model="m", revision=None, total_steps=1, fingerprint="job")
    assignment = Assignment(attempt=1, micro_batch=1, precision="fp32", on_cpu=True, gpus=2, nodes=2)
    started = []

    def start_node(node, lines):
        order = AttemptSpec(task=task, assignment=assignment, folder=tmp_path / str(node), node=node, port=port)
        order.user_code.mkdir(parents=True)
        started.append(TrainerProcess([sys.executable, "-u", "-c", WAITS], order, os.environ, lines.append))
        return started[-1]

    yield start_node
    for each in started:
        each.kill()


def test_only_the_first_is_asked_to_stop_and_a_killed_one_ends_its_node_with_that_signal(start):
    lines = []
    first, second = start(0, lines), start(1, lines)

    def greetings():
        assert (first.exit_status(), second.exit_status()) == (None, None), lines
        return len(found := [line for line in lines if "pids" in line]) == 4 and found

    said = {int(each["RANK"]): each for each in (json.loads(line.removeprefix("[1] ")) for line in until(greetings))}
    assert {(each["WORLD_SIZE"], each["TORCHELASTIC_MAX_RESTARTS"]) for each in said.values()} == {("4", "0")}
    assert sum(line.startswith("[1] {") for line in lines) == 2

    first.ask_to_stop()
    until(lambda: "asked to stop" in lines)
    os.kill(said[3]["pids"][0], signal.SIGKILL)
    assert until(second.exit_status) == -signal.SIGKILL
    assert until(lambda: all(map(has_ended, said[2]["pids"] + said[3]["pids"])))
    assert (first.exit_status(), [line for line in lines if "asked" in line]) == (None, ["asked to stop"])


def test_a_stop_ends_a_node_that_still_waits_for_the_others(start):
    (alone := start(0, [])).ask_to_stop()
    assert until(alone.exit_status) == -signal.SIGKILL
