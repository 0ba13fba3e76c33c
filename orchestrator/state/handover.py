"""Keeps a copy of a run's record in its store, from which another computer can take the run over.

Each controller writes under a term of its own, and the highest term holds. A controller that is about to launch first
writes and then looks for a higher term, and one that takes over first claims its term and then reads. So at least one
of the two sees the other, and no attempt number is used twice.
"""

from datetime import datetime

from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.records import Control, Handover
from orchestrator.store.run_store import DamagedRecord, RunStore


def remember(run: Run, store: Store) -> None:
    RunStore(store).write_handover(run.term, Handover(run=run.model_dump(mode="json", exclude={"binding"})))


def announce(run: Run, store: Store) -> None:
    """Tell the machines which attempt is wanted. Raises `Superseded` if that is no longer ours to say."""
    remember(run, store)
    current, standby = run.current, run.standby
    control = Control(
        current=current.assignment if current else None,
        cancel=bool(current and current.stop_asked_at),
        moving=bool(current and current.stop_asked_at and not run.cancel),
        standby=standby.assignment if standby and standby.existed else None,
    )
    RunStore(store).announce(control, run.term)


def clear_for_launch(run: Run, attempt: Attempt, store: Store) -> None:
    """Raises `Superseded`."""
    if attempt.is_tentative:
        remember(run, store)
        RunStore(store).require_term(run.term)
    else:
        announce(run, store)


def stored_run(store: Store) -> Run | None:
    if (handover := RunStore(store).handover()) is None:
        return None
    try:
        return Run.model_validate(handover.run)
    except ValueError as error:
        raise DamagedRecord(f"the run's record in {store.url} is damaged") from error


def as_launched(run: Run, now: datetime) -> Run:
    """The record is written just before a launch, which is therefore waited for, and never sent again."""
    if (attempt := run.standby or run.current) and not attempt.existed:
        return run.with_attempt(attempt.number, accepted=True, launch_sent_at=now, launches=1)
    return run


def take_over(store: Store, owner: str, now: datetime) -> Run:
    """The run under a new term. It has yet to be announced."""
    term = RunStore(store).claim(owner)
    run = stored_run(store)
    assert run, "its record has been read before"
    run = as_launched(run, now)
    if run.state == "succeeded":
        run = run.but(state="running", cause=None, ended_at=None, message="")
    # Its sweep or its schedule has stayed behind.
    run = run.but(sweep=None, queued=False, held_back=False)
    return run.but(term=term, store_url=store.url, delivered=False).telling(now, "This computer took the run over.")
