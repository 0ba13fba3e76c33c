"""Held machines under a sweep, a pipeline and a remote controller."""

import orchestrator
from orchestrator.store.records import EndReason
from tests.support.command import run

HOLD = "limits.hold_on_failure=8h"


def until_held(office):
    for _ in range(60):
        office.pass_time(minutes=1)
        held = [status for status in orchestrator.runs() if status.hold]
        if held:
            return held[0]
    raise AssertionError("no machine was held")


def test_a_sweep_goes_on_beside_a_held_trial_and_keeps_to_its_budget(office):
    office.fate_of = lambda job: EndReason.DIVERGED if job.train.seed == 0 else None
    grid = {"train.seed": [0, 1, 2]}
    budget = 4 * orchestrator.sweep_plan(office.job, grid=grid).total_usd
    sweep = orchestrator.sweep(office.job, [HOLD, "sweep.parallel=1", f"sweep.budget={budget}"], grid=grid)
    held = until_held(office)
    office.pass_time(minutes=1)
    assert len(office.machines) == 2
    assert f"The machine of run {held.id} is held" in run("status", sweep.id).stdout
    office.finish()
    done = orchestrator.sweep_status(sweep.id)
    assert sorted(trial.state for trial in done.runs) == ["failed", "succeeded", "succeeded"]
    assert budget / 4 < orchestrator.status(held.id).hold_usd < done.usd <= budget


def test_cancelling_a_pipeline_that_has_failed_ends_its_hold(office):
    office.fate_of = lambda job: EndReason.USER_ERROR
    office.job.write_text(office.job.read_text() + "\nstages: [{name: one}, {name: two}]\n")
    pipeline = orchestrator.pipeline(office.job, [HOLD])
    held = until_held(office)
    assert f"The machine of run {held.id} is held" in run("status", pipeline.id).stdout
    orchestrator.pipeline_cancel(pipeline.id)
    office.look()
    assert (orchestrator.pipeline_status(pipeline.id).state, office.machines) == ("failed", {})


def test_a_colleague_ends_a_hold_through_the_remote_controller(team, office):
    office.fate_of = lambda job: EndReason.USER_ERROR
    orchestrator.launch(team.job, [HOLD])
    held = until_held(office)
    team.serve()
    team.be("bo")
    office.pass_time(minutes=10)
    assert len(office.machines) == 1
    assert (run("cancel", held.id).exit_code, office.machines) == (0, {})
