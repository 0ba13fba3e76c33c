"""Real processes, left alone or mistreated."""

import os
import signal
import subprocess

import pytest

import orchestrator
from orchestrator.control.decisions import changes
from orchestrator.run.attempt import Attempt
from orchestrator.run.rental import Rental
from orchestrator.state.database import Database
from orchestrator.store.records import utc_now
from tests.support.havoc import run_through_kills
from tests.support.processes import (
    COMMAND,
    controller_of,
    end_processes_of,
    hook,
    hooked,
    machine_processes,
    obey_ctrl_c,
    orchestrate,
    orchestrate_json,
    until,
)

pytestmark = pytest.mark.training

LOCAL = ("--set", "resources.providers=local")


def adapter_in(folder):
    return (folder / "out" / "adapter_model.safetensors").read_bytes()


def test_random_kills_end_in_the_same_weights_and_leave_no_process(job, uninterrupted, home, monkeypatch):
    """benchmarks/random_kills.py does this with 50."""
    hook(monkeypatch, STEP_S="0.5")
    # Some kills are meant to fall into the trainer's imports.
    monkeypatch.delenv("WARM_START", raising=False)
    kills, run = run_through_kills(job, home, count=6, seed=0)
    assert (kills.total(), len(kills), run.state) == (6, 3, "succeeded")
    assert adapter_in(job.parent) == uninterrupted
    assert until(lambda: not controller_of(home) and not machine_processes(home))


def test_out_of_memory_is_repaired_and_the_next_plan_knows(job, monkeypatch):
    hook(monkeypatch, LARGEST_MICRO_BATCH="1")
    run = orchestrate_json("launch", job, *LOCAL)
    assert [(each["micro_batch"], each["end_reason"]) for each in run["attempts"]] == [
        (2, "host_out_of_memory"),
        (1, "succeeded"),
    ]
    assert orchestrator.plan(job, LOCAL[1:]).candidates[0].micro_batch == 1
    said = orchestrate("why", "tiny").stdout
    assert ("host out of memory" in said, "can't allocate memory" in said) == (True, True)


def test_cron_alone_replaces_a_lost_machine_and_a_foreground_controller_finishes_the_run(
    job, uninterrupted, home, monkeypatch
):
    hook(monkeypatch, HOLD_AT="6")
    run = orchestrator.launch(job, LOCAL[1:])
    until(lambda: [each.saved_step for each in orchestrator.status(run.id).attempts] == [4])
    end_processes_of(home)
    until(lambda: not controller_of(home) and not machine_processes(home))
    hook(monkeypatch, HOLD_AT="")
    assert "Attempt 2" in orchestrate("controller", "--once").stdout
    assert (controller_of(home), bool(machine_processes(home))) == (None, True)
    foreground = subprocess.Popen([*COMMAND, "controller"], stdout=subprocess.PIPE, text=True, preexec_fn=obey_ctrl_c)
    until(lambda: Database().get(run.id).settled)
    assert orchestrate("controller", "--once").stdout == ""
    assert foreground.poll() is None
    foreground.send_signal(signal.SIGINT)
    assert "The run succeeded at step 15" in foreground.communicate(timeout=60)[0]
    assert adapter_in(job.parent) == uninterrupted


def test_a_fresh_computer_adopts_a_run_with_its_machine_and_the_former_controller_stands_down(
    job, uninterrupted, aws, home, tmp_path_factory
):
    aws.executes = True
    aws.machine_environment |= hooked(HOLD_AT="6")
    run = orchestrator.launch(job, ["env={CUDA_VISIBLE_DEVICES: ''}", "train.precision=fp32"])
    until(lambda: orchestrator.status(run.id).step == 6)
    fresh = tmp_path_factory.mktemp("fresh")
    there = {"cwd": fresh, "env": os.environ | {"ORCHESTRATE_HOME": str(fresh / "home")}}
    try:
        assert "not set up here" in orchestrate("resume", run.store, expect=2, **there).stderr
        (fresh / "home" / "config.yaml").write_bytes((home / "config.yaml").read_bytes())
        adopted = orchestrate_json("resume", run.store, "--detach", **there)
        assert (adopted["id"], len(adopted["attempts"]), len(aws.alive())) == (run.id, 1, 1)
        del aws.machine_environment["HOLD_AT"]
        aws.take_away()
        finished = orchestrate_json("status", run.id, "-f", **there)
        assert until(lambda: orchestrator.status(run.id).cause) == "adopted"
    finally:
        end_processes_of(fresh / "home")
    assert ([each["end_reason"] for each in finished["attempts"]], len(aws.computers)) == (
        ["preempted", "succeeded"],
        2,
    )
    assert (adapter_in(fresh), aws.alive(), (job.parent / "out").exists()) == (uninterrupted, [], False)
    assert "take it back" in orchestrate("resume", run.id, expect=2).stderr


def test_a_standby_takes_over_with_no_step_lost_and_the_same_weights(job, uninterrupted, home, monkeypatch):
    """The policy never leaves this computer, so the move is put into the run's record here."""
    hook(monkeypatch, HOLD_AT="1:6")
    run_id = orchestrator.launch(job, LOCAL[1:]).id
    until(lambda: orchestrator.status(run_id).step == 6)

    def move(run):
        old, now = run.current, utc_now()
        rental = Rental(name=f"{run_id}-2", host="local", owner=old.rental.owner, offer=old.offer, started_at=now)
        assignment = old.assignment.but(attempt=2, started_at=now)
        standby = Attempt(rental=rental, assignment=assignment, standby_for="as a test")
        return changes.moving(run, standby, old.assignment.allowance, now)

    Database().update(run_id, move)
    old, new = orchestrator.wait(run_id, 240).attempts
    assert (old.end_reason, old.evidence, new.end_reason) == (
        "moved",
        "the run is moving to another machine",
        "succeeded",
    )
    assert (new.resumed_from, adapter_in(job.parent)) == (old.last_step, uninterrupted)
    assert until(lambda: not machine_processes(home))
