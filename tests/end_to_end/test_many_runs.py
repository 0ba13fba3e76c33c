"""Sweeps and schedules with real processes, on the real clock."""

import json
import os
import subprocess
from datetime import timedelta

import pytest

import orchestrator
from orchestrator.state.database import Database
from orchestrator.store.records import utc_now
from orchestrator.workflows.schedules.github_actions import VARIABLE, Exported
from orchestrator.workflows.schedules.record import Rules, Schedules
from tests.support.processes import COMMAND, orchestrate, orchestrate_json, until

pytestmark = pytest.mark.training


def yearly_at(due):
    return f"{due.minute} {due.hour} {due.day} {due.month} *"


def test_a_scheduled_rehearsal_fires_once_and_finishes(job, uninterrupted):
    due = utc_now().replace(second=0, microsecond=0)
    orchestrate("schedule", "add", "nightly", job, "--cron", yearly_at(due), "--tz", "UTC", "--rehearse")
    # The schedule is made older than its due time, which saves waiting for the next minute.
    schedules = Schedules(Database())
    schedules.put(schedules.find("nightly").but(claimed_until=due - timedelta(seconds=1)))
    controllers = [subprocess.Popen([*COMMAND, "controller"], stdout=subprocess.DEVNULL) for _ in range(2)]
    try:
        night = until(lambda: (night := schedules.night("nightly", due)) and night.ended_at and night, limit_s=400)
    finally:
        for each in controllers:
            each.kill()
            each.wait()
    assert (night.state, night.published) == ("passed", True), night.reason
    assert (job.parent / "out" / "adapter_model.safetensors").read_bytes() == uninterrupted
    (run,) = orchestrate_json("report", "--rehearsals")["runs"]
    assert (run["id"], run["tags"]) == (night.result, {"schedule": "nightly"})
    assert run["training_usd"] > 0 < run["startup_usd"]


def test_a_sweep_delivers_its_best_and_is_not_paid_for_twice(job, uninterrupted):
    arguments = ("sweep", job, "--grid", "train.learning_rate=1e-6,1e-2", "--rehearse", "--parallel", 2)
    first, again = orchestrate_json(*arguments), orchestrate_json(*arguments)
    assert [each["settings"] for each in first["runs"]] == [{"train.learning_rate": each} for each in ("0.01", "1e-06")]
    assert (job.parent / "out" / "adapter_model.safetensors").read_bytes() == uninterrupted
    assert (again["usd"], again["best"], len(orchestrator.runs())) == (0, first["best"], 2)
    assert list(Database().get(first["best"]).attempts[0].heartbeat.evaluations) == [0, 6, 12, 15]


def test_a_visit_trains_on_the_runner_and_the_next_knows_of_it(tmp_path):
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository" / "job.yaml").write_text("command: echo hello > $ORCHESTRATE_OUTPUT_DIR/result.txt")
    due = utc_now() - timedelta(minutes=2)
    rules = Rules(name="nightly", job_file="job.yaml", cron=yearly_at(due), tz="UTC", rehearse=True, gate=False)
    state, before = (tmp_path / "state").as_uri(), due - timedelta(days=1)
    exported = Exported(rules=rules, state=state, settings={}, exported_at=before, trains_here=True)
    environment = {**os.environ, VARIABLE: json.dumps(exported.model_dump(mode="json")), "HF_TOKEN": ""}
    said = [
        orchestrate(
            "schedule", "visit", "--summary", tmp_path / name, env=environment, cwd=tmp_path / "repository"
        ).stdout
        for name in ("first.md", "second.md")
    ]
    assert ["Attempt 1" in each for each in said] == [True, False]
    assert (tmp_path / "second.md").read_text().count("| passed |") == 1
    assert (tmp_path / "repository" / "out" / "repository" / "result.txt").read_text() == "hello\n"
