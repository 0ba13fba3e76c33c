"""Runs of the office that have come to rest, and what their stores hold."""

from datetime import timedelta

import orchestrator
from orchestrator.market.settings import save_settings
from orchestrator.retention.contents import kind_of
from orchestrator.store.opening import open_store


def succeeded(office, *settings):
    run_id = orchestrator.launch(office.job, settings).id
    office.finish()
    assert office.database.get(run_id).state == "succeeded"
    return run_id


def cancelled(office, *settings):
    """It has saved, and can be resumed."""
    run_id = orchestrator.launch(office.job, settings).id
    office.pass_time(minutes=12)
    orchestrator.cancel(run_id)
    office.finish()
    assert office.database.get(run_id).saved_step
    return run_id


def store_of(office, run_id):
    return open_store(office.database.get(run_id).store_url)


def files_of(office, run_id):
    return store_of(office, run_id).list("")


def kinds_of(office, run_id):
    return set(map(kind_of, files_of(office, run_id)))


def come_back_after(office, **duration):
    """No controller runs meanwhile. Then a command starts one."""
    office.set_clock(office.now + timedelta(**duration))
    office.restart()
    office.look()


def keep_for(value):
    save_settings({"keep_for": value})
