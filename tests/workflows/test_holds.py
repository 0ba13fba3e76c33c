"""Held machines under a sweep and a pipeline."""

import pytest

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


def sweep_with_a_failure(office, hold, times_the_cost, failing_seed=0):
    office.fate_of = lambda job: EndReason.DIVERGED if job.train.seed == failing_seed else None
    grid = {"train.seed": [0, 1, 2]}
    budget = times_the_cost * orchestrator.sweep_plan(office.job, grid=grid).total_usd
    settings = [f"limits.hold_on_failure={hold}", "sweep.parallel=1", f"sweep.budget={budget}"]
    return orchestrator.sweep(office.job, settings, grid=grid)


def finished(office, sweep):
    office.finish()
    done = orchestrator.sweep_status(sweep.id)
    assert sorted(trial.state for trial in done.runs) == ["failed", "succeeded", "succeeded"]
    assert done.usd <= done.budget
    return done


def test_a_sweep_goes_on_beside_a_held_trial(office):
    sweep = sweep_with_a_failure(office, "15m", 10)
    held = until_held(office)
    office.pass_time(minutes=1)
    assert len(office.machines) == 2
    assert f"The machine of run {held.id} is held" in run("status", sweep.id).stdout
    finished(office, sweep)
    assert orchestrator.status(held.id).hold_usd == pytest.approx(held.hold.usd_per_hour / 4)


@pytest.mark.parametrize(("times_the_cost", "failing_seed"), [(4, 0), (3.5, 1)], ids=["two are left", "just enough"])
def test_a_hold_does_not_use_up_what_the_other_trials_need(office, times_the_cost, failing_seed):
    finished(office, sweep_with_a_failure(office, "8h", times_the_cost, failing_seed))


def test_cancelling_a_pipeline_that_has_failed_ends_its_hold(office):
    office.fate_of = lambda job: EndReason.USER_ERROR
    office.job.write_text(office.job.read_text() + "\nstages: [{name: one}, {name: two}]\n")
    pipeline = orchestrator.pipeline(office.job, [HOLD])
    held = until_held(office)
    assert f"The machine of run {held.id} is held" in run("status", pipeline.id).stdout
    orchestrator.pipeline_cancel(pipeline.id)
    office.pass_time(minutes=1)
    assert (orchestrator.pipeline_status(pipeline.id).state, office.machines) == ("failed", {})
