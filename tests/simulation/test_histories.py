"""The real controller under faults. benchmarks/fault_histories.py plays 10,000 of these."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest

from orchestrator.control.decisions import allowances, reuse
from orchestrator.control.decisions.actions import ConfirmDeleted
from orchestrator.control.process import placer, reconciler
from orchestrator.control.process.publisher import Publisher
from orchestrator.store.records import Assignment
from orchestrator.store.run_store import RunStore
from tests.simulation.history import FAULTS, History
from tests.simulation.referee import Violation
from tests.simulation.services import GUESTS
from tests.simulation.team import TEAM_FAULTS, TeamHistory

# Each history commits to SQLite some hundred times, so it is played in memory where the system has a folder for that.
SCRATCH = "/dev/shm" if Path("/dev/shm").is_dir() else None


def play(seed, *, with_a_sweep=False, kind=History, guest="runpod", with_holds=False):
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        try:
            return kind(seed, Path(folder), with_a_sweep=with_a_sweep, guest=guest, with_holds=with_holds).play()
        except Violation as violation:
            raise AssertionError(f"{violation} (seed {seed})") from None


@pytest.mark.parametrize("first", [0, 150])
def test_no_history_leaks_a_machine_loses_progress_or_passes_a_budget(first, caplog):
    counts = sum(map(play, range(first, first + 150)), Counter())
    assert all(any(name.startswith(fault) for name in counts) for fault in FAULTS)
    assert counts["run succeeded (succeeded)"] > 75
    assert counts["budgets reached"] > 10
    assert counts["attempt moved"] > 3
    assert min(counts[name] for name in ("slices renewed", "free first hours", "quota held", "tokens renewed")) > 0
    assert [each.message for each in caplog.records if not each.message.startswith("deleting ")] == []


@pytest.mark.parametrize("guest", sorted(GUESTS.keys() - {"runpod"}))
def test_the_same_holds_with_each_other_providers_fees_and_traps(guest, caplog):
    counts = sum((play(seed, guest=guest, with_a_sweep=seed % 6 == 5) for seed in range(40)), Counter())
    assert min(counts[f"machine on {guest}"], counts["run succeeded (succeeded)"]) > 15
    assert [trap for trap in GUESTS[guest].TRAPS if not counts[trap]] == []
    assert [each.message for each in caplog.records if not each.message.startswith("deleting ")] == []


def test_no_sweep_that_passes_machines_on_leaks_one_miscounts_a_second_or_passes_its_budget(caplog):
    counts = sum((play(seed, with_a_sweep=True) for seed in range(60)), Counter())
    assert counts["warm starts"] > 30
    assert min(counts[name] for name in ("orders lost", "waited in vain", "budgets reached")) > 0
    assert [each.message for each in caplog.records if not each.message.startswith("deleting ")] == []


def play_with_holds(count):
    kinds = (History, History, History, TeamHistory)
    histories = (
        play(seed, with_holds=True, with_a_sweep=seed % 5 == 4, kind=kinds[seed % len(kinds)]) for seed in range(count)
    )
    return sum(histories, Counter())


def test_no_hold_leaks_a_machine_passes_a_budget_or_goes_uncounted(caplog):
    counts = play_with_holds(30)
    endings = ("holds cancelled", "holds resumed", "holds declined", "holds that the machine ended", "budgets reached")
    assert min(counts[name] for name in (*endings, "hold after user_error", "hold after cuda_out_of_memory")) > 0
    errors = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert [error for error in errors if not error.startswith("deleting ")] == []


def deleting_a_held_machine(monkeypatch):
    monkeypatch.setattr(allowances.Attempt, "is_on_hold", lambda attempt, now: False)


def billing_no_hold(monkeypatch):
    gone = allowances.Attempt.gone

    def gone_with_its_outcome(attempt, now):
        return gone(attempt.with_rental(billed_until=attempt.ended_at) if attempt.hold else attempt, now)

    monkeypatch.setattr(allowances.Attempt, "gone", gone_with_its_outcome)


def holding_through_a_retry(monkeypatch):
    monkeypatch.setattr(placer, "awaits_verdict", lambda run: False)


@pytest.mark.parametrize(
    ("sabotage", "caught_as"),
    [
        (deleting_a_held_machine, "hold cut short"),
        (billing_no_hold, "hold miscounted"),
        (holding_through_a_retry, "held for nothing"),
    ],
)
def test_a_hold_that_is_broken_on_purpose_is_caught(monkeypatch, sabotage, caught_as):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=caught_as):
        play_with_holds(300)


def test_a_delete_under_a_clock_that_is_behind_does_not_make_the_machine_free():
    assert play(7130)["clock jump"]


def test_a_delete_that_is_slow_after_costly_saves_stays_within_the_budget():
    assert play(8133)["budgets reached"]


def trusting_a_delete(monkeypatch):
    next_cleanup = reconciler.next_cleanup
    monkeypatch.setattr(
        reconciler,
        "next_cleanup",
        lambda run, attempt, *rest: (
            ConfirmDeleted(attempt) if attempt.rental.delete_sent_at else next_cleanup(run, attempt, *rest)
        ),
    )


def forgetting_what_was_spent(monkeypatch):
    monkeypatch.setattr(allowances.Run, "held_usd", lambda run, now: 0)


def taking_an_unreachable_store_for_empty(monkeypatch):
    checkpoints = placer.checkpoints

    def forgiving(store):
        try:
            return checkpoints(store)
        except reconciler.StoreUnavailable:
            return ()

    monkeypatch.setattr(placer, "checkpoints", forgiving)
    # It shows only when that one call fails, which at the usual rate takes hundreds of histories.
    monkeypatch.setitem(FAULTS, "throttling", 0.25)


def ignoring_an_adoption(monkeypatch):
    monkeypatch.setattr(RunStore, "require_term", lambda store, term: list(store.store.list("control/")))


def forgetting_the_traffic(monkeypatch):
    monkeypatch.setattr(Assignment, "traffic_usd", lambda assignment, heartbeat: 0)


def deleting_on_a_notice(monkeypatch):
    monkeypatch.setattr(allowances.Attempt, "spared_until", None)


@pytest.mark.parametrize(
    ("sabotage", "caught_as"),
    [
        (trusting_a_delete, "leaked machine"),
        (forgetting_what_was_spent, "budget passed"),
        (forgetting_the_traffic, "budget passed"),
        (deleting_on_a_notice, "free hour forfeited"),
        (taking_an_unreachable_store_for_empty, "progress lost"),
        (ignoring_an_adoption, "two live attempts"),
    ],
)
def test_a_controller_that_is_broken_on_purpose_is_caught(monkeypatch, sabotage, caught_as):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=caught_as):
        sum(map(play, range(3000)), Counter())


def passing_a_machine_on_and_deleting_it_too(monkeypatch):
    monkeypatch.setattr(reuse, "passed_on", lambda attempt, now: attempt.with_rental(kept_until=now))


def leaving_the_wait_to_nobody(monkeypatch):
    passed_on = reuse.passed_on
    monkeypatch.setattr(reuse, "passed_on", lambda attempt, now: passed_on(attempt, attempt.ended_at))


@pytest.mark.parametrize("sabotage", [passing_a_machine_on_and_deleting_it_too, leaving_the_wait_to_nobody])
def test_a_controller_that_passes_machines_on_wrongly_is_caught(monkeypatch, sabotage):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match="seconds miscounted"):
        sum((play(seed, with_a_sweep=True) for seed in range(100)), Counter())


@pytest.mark.parametrize(("with_a_sweep", "count"), [(False, 30), (True, 15)])
def test_no_team_leaks_a_machine_launches_twice_or_is_surprised_by_a_launch(with_a_sweep, count):
    counts = sum((play(seed, with_a_sweep=with_a_sweep, kind=TeamHistory) for seed in range(count)), Counter())
    assert all(any(name.startswith(fault) for name in counts) for fault in TEAM_FAULTS)
    assert min(counts[name] for name in ("overtaken", "two at once", "launch taken", "launch not taken")) > 0


def test_a_remote_controller_that_launches_before_its_state_is_in_the_store_is_caught(monkeypatch):
    monkeypatch.setattr(Publisher, "secure", Publisher.look)
    with pytest.raises(AssertionError, match=r"unrecorded machine|launch lost|leaked machine"):
        sum((play(seed, kind=TeamHistory) for seed in range(100)), Counter())
