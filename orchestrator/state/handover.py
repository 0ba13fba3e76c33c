"""Keeps a copy of a run's record in its store, from which another computer can take the run over.

Each controller writes under a term of its own, and the highest term holds. A controller that is about to launch first
writes and then looks for a higher term, and one that takes over first claims its term and then reads. So at least one
of the two sees the other, and no attempt number is used twice.
"""

from datetime import datetime
from typing import ClassVar

from orchestrator.run.attempt import Attempt
from orchestrator.run.events import Intervention
from orchestrator.run.missing_files import require_files
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.records import Control, Record
from orchestrator.store.run_store import RunStore, handover_key, read_record, write_record


class Handover(Record):
    """All that a controller knew of the run, so that another can take it over."""

    format: int = 2
    migrations: ClassVar = {1: lambda fields: fields | {"run": Run.migrated(fields["run"])}}

    run: Run


def remember(run: Run, store: Store) -> None:
    """Write the run's record to its store, without the accounts that it is bound to."""
    write_record(store, handover_key(run.term), Handover(run=run.but(binding=None)))


def announce(run: Run, store: Store) -> None:
    """Tell the machines which attempt is wanted. Raises `Superseded` if that is no longer ours to say."""
    remember(run, store)
    current, standby = run.current, run.standby
    is_stopping = bool(current and current.stop_asked_at)
    control = Control(
        current=current.assignment if current else None,
        cancel=is_stopping,
        moving=is_stopping and not run.cancel,
        standby=standby.assignment if standby and standby.existed else None,
    )
    RunStore(store).announce(control, run.term)


def clear_for_launch(run: Run, attempt: Attempt, store: Store) -> None:
    """Record a launch before it is made. Raises `Superseded` if another controller has taken the run over."""
    if attempt.is_tentative:
        remember(run, store)
        RunStore(store).require_term(run.term)
    else:
        announce(run, store)


def stored_run(store: Store) -> Run | None:
    """Read the newest record of the run in a store, if there is one."""
    key = RunStore(store).newest_handover_key()
    handover = read_record(store, key, Handover) if key else None
    return handover.run if handover else None


def as_launched(run: Run, now: datetime) -> Run:
    """Count a launch as made. The record is written just before it, so it is waited for and never sent again."""
    attempt = run.standby or run.current
    if attempt and (not attempt.existed or attempt.rental.awaits_its_order):
        return run.with_rental(attempt.number, accepted=True, launch_sent_at=now, launches=1)
    return run


def take_over(store: Store, owner: str, now: datetime) -> Run:
    """Claim a new term, and return the run as this computer's. It has yet to be announced."""
    term = RunStore(store).claim(owner)
    run = stored_run(store)
    assert run, "its record has been read before"
    require_files(run)
    run = as_launched(run, now)
    if run.state == "succeeded":
        run = run.but(state="running", cause=None, ended_at=None, verdict="")
    # Its sweep or its schedule has stayed behind.
    run = run.but(parent=None, queued=False, offered=None, held_back=False, remote=False)
    return run.but(term=term, store_url=store.url, delivered=False).with_events(Intervention(at=now, kind="adopted"))
