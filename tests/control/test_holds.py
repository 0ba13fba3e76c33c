"""The machine of a failed run, which limits.hold_on_failure keeps."""

from datetime import timedelta

import pytest

import orchestrator
from orchestrator.control.requests import CancelRun
from orchestrator.job.load import load_job
from orchestrator.run.costs import costs_of
from orchestrator.run.run import Parent
from orchestrator.run.status import status_of
from orchestrator.store.records import JOBS_FAULT, KEEP_LIMIT, EndReason, Hold, Outcome
from orchestrator.store.run_store import is_released
from orchestrator.submit.preflight import find_resume_mistakes
from orchestrator.upkeep import leaks
from tests.support.jobs import offer_of, write_job
from tests.support.world import World

HOLD = timedelta(minutes=15)


def fail(world, reason=EndReason.USER_ERROR, hold=HOLD):
    """The agent writes its outcome, and stays."""
    unconfirmed = hold if reason in JOBS_FAULT else KEEP_LIMIT
    heartbeat = world.beat(is_last=True, hold=Hold(until=world.now + hold, unconfirmed_until=world.now + unconfirmed))
    outcome = Outcome(at=world.now, reason=reason, evidence="it broke", heartbeat=heartbeat)
    world.store.write_outcome(world.run.attempts[-1].number, outcome)


def started(folder, **limits):
    world = World(folder, limits={"hold_on_failure": "15m", **limits})
    world.look()
    world.live(5, beating=True)
    return world


@pytest.fixture
def held(tmp_path):
    world = started(tmp_path)
    fail(world)
    world.look()
    return world


def status(world):
    return status_of(world.run, world.now)


def test_a_failed_machine_is_kept_and_paid_for_until_the_hold_ends_without_a_warning(held):
    until, rate = held.now + HOLD, held.run.attempts[0].rental.usd_per_hour
    assert held.run.attempts[0].assignment.hold_s == 900
    held.restart()
    held.live(14.5)
    assert (held.run.state, list(held.cloud.running), status(held).undeleted) == ("failed", ["run-1"], ())
    assert (status(held).hold.until, status(held).hold.usd_per_hour) == (until, rate)
    held.live(1)
    assert (held.cloud.running, held.run.settled, status(held).hold) == ({}, True, None)
    assert (status(held).hold_usd, status(held).usd) == (pytest.approx(rate / 4), pytest.approx(rate / 3))
    assert (status(held).overrun_usd, held.run.warned) == (0, ())
    assert costs_of(held.run, held.now).usd == pytest.approx(rate / 3, abs=1e-5)


@pytest.mark.parametrize("held_back", [False, True], ids=["a run", "a trial"])
def test_the_notification_says_until_when_and_at_what_price(tmp_path, held_back):
    world = started(tmp_path)
    world.database.update("run", lambda run: run.but(held_back=held_back))
    fail(world)
    world.look()
    ((document,),) = world.database.query("SELECT document FROM alerts")
    assert "held until 2026-01-01 00:20 UTC, at $0.2" in document
    assert "orchestrate cancel run" in document


def test_the_rest_of_a_hold_is_reserved_of_the_month_and_counts_against_the_budget(held):
    rate = held.run.attempts[0].rental.usd_per_hour
    assert held.database.month(10, held.now).reserved == pytest.approx(rate / 4)
    assert held.run.held_usd(held.now) == pytest.approx(rate / 3)


def test_a_machine_cannot_claim_a_longer_hold_than_the_job_has(tmp_path):
    world = started(tmp_path)
    fail(world, hold=timedelta(days=1))
    world.look()
    assert world.live(16).settled


def test_a_cancel_ends_the_hold_at_once_and_the_run_stays_failed(held):
    held.live(3)
    CancelRun(run="run").apply(held.database, held.now)
    assert status(held).hold is None
    held.look()
    assert (held.cloud.running, held.run.state, held.run.settled, status(held).overrun_usd) == ({}, "failed", True, 0)
    assert status(held).hold_usd == pytest.approx(held.run.attempts[0].rental.usd_per_hour / 20)


def test_a_cancelled_hold_that_cannot_be_deleted_is_told_to_end_itself_and_is_warned_of(held):
    held.cloud.deletes_work = False
    CancelRun(run="run").apply(held.database, held.now)
    held.live(1.5)
    assert is_released(held.store.list_control(), 1)
    assert len(status(held).undeleted) == 1


def test_a_resume_deletes_the_held_machine_before_it_rents_another(held):
    held.live(3)
    held.cloud.deletes_work = False
    held.database.update("run", lambda run: run.resumed(run.workload, run.output_dir, run.providers, held.now))
    assert len(held.look().attempts) == 1
    held.cloud.deletes_work = True
    held.live(0.5)
    assert (list(held.cloud.running), status(held).hold, status(held).overrun_usd) == (["run-2"], None, 0)


def test_a_failure_that_is_tried_again_keeps_no_machine(tmp_path):
    world = started(tmp_path)
    fail(world, EndReason.CUDA_OUT_OF_MEMORY)
    world.look()
    world.look()
    assert (list(world.cloud.running), status(world).hold_usd) == (["run-2"], 0)


def test_the_last_machine_to_run_out_of_memory_is_held(tmp_path):
    world = World(tmp_path, limits={"hold_on_failure": "15m"}, train={"batch_size": 1})
    world.cloud.on_sale = (offer_of("T4", 0.2),)
    while not world.look().at_rest:
        fail(world, EndReason.CUDA_OUT_OF_MEMORY)
    assert world.store.control().current is None, "this is what confirms the hold to the machine"
    world.live(10)
    assert (world.run.state, list(world.cloud.running)) == ("failed", [world.run.attempts[-1].rental.name])


@pytest.mark.parametrize(("reason", "minutes"), [(EndReason.USER_ERROR, 15), (EndReason.HUNG, 2)])
def test_a_hold_that_no_controller_saw_costs_what_the_machine_stayed_for(tmp_path, reason, minutes):
    world = started(tmp_path, max_attempts=1)
    fail(world, reason)
    world.now += timedelta(hours=8)
    world.cloud.running.clear()
    run = world.live(1)
    rate = run.attempts[0].rental.usd_per_hour
    assert (run.settled, run.usd(world.now)) == (True, pytest.approx(rate * (5 + minutes) / 60))
    assert "held" not in str(run.events[-1])


def test_a_trial_that_its_sweep_may_give_more_money_is_not_held(tmp_path):
    world = started(tmp_path)
    parent = Parent(kind="sweep", name="sweep-1")
    world.database.update(
        "run", lambda run: run.but(parent=parent, workload=run.workload.but(job=run.job.changed("limits.budget", 0.03)))
    )
    fail(world, EndReason.HUNG)
    world.look()
    assert (world.look().cause, world.cloud.running) == ("budget", {})


def test_gc_leaves_a_held_machine_alone_until_its_hold_is_over(held, monkeypatch):
    monkeypatch.setattr(leaks, "utc_now", lambda: held.now)
    record = held.run, held.run.attempts[0]
    found = leaks._classify("cloud", "run-1", record, only_secrets=False)
    assert (found.verdict, "held until" in found.detail) == ("in_use", True)
    held.now += HOLD
    assert leaks._classify("cloud", "run-1", record, only_secrets=False).verdict == "leaked"


def test_the_plans_worst_case_counts_the_hold(tmp_path):
    job = write_job(tmp_path)
    plain, holding = orchestrator.plan(job), orchestrator.plan(job, {"limits.hold_on_failure": "30m"})
    before, after = plain.candidates[0], holding.candidates[0]
    assert (after.id, after.usd_to_finish) == (before.id, before.usd_to_finish)
    assert after.usd_high - before.usd_high == pytest.approx(before.held_usd_per_hour / 2)
    assert any("held for up to 30m" in note for note in holding.notes)


def test_a_run_of_the_first_release_is_refused_a_hold(held, tmp_path):
    source = load_job(write_job(tmp_path), ["limits.hold_on_failure=5m"])
    (mistake,) = find_resume_mistakes(held.run.but(takes_renewals=False), source)
    assert "earlier release" in mistake.problem
