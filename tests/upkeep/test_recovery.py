"""A database that is damaged or deleted."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import orchestrator
from orchestrator.catalog.registry import provider_names
from orchestrator.state.database import Database, database_path
from tests.support.command import run, run_json
from tests.support.office import Cloud

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def with_every_provider(office):
    office.clouds |= {name: Cloud(office, ()) for name in provider_names() if name not in office.clouds}


def flushed():
    with closing(sqlite3.connect(database_path())) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return database_path()


def replaced_by(content):
    path = flushed()
    for file in path.parent.glob("state.db*"):
        file.unlink()
    if content is not None:
        path.write_bytes(content)


def with_a_garbled_record():
    with closing(sqlite3.connect(database_path())) as connection, connection:
        connection.execute("UPDATE runs SET document = substr(document, 1, 500) WHERE NOT settled")


DAMAGES = {
    "deleted": lambda: replaced_by(None),
    "emptied": lambda: replaced_by(b""),
    "overwritten": lambda: replaced_by(b"no database" * 1000),
    "cut short": lambda: replaced_by(flushed().read_bytes()[:9000]),
    "garbled": with_a_garbled_record,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_one_command_brings_back_the_runs_the_machine_the_spending_and_the_schedules(office, damage):
    done = orchestrator.launch(office.job).id
    office.finish()
    orchestrator.schedule_add("nightly", office.job, cron="0 0 29 2 *", tz="UTC")
    going = orchestrator.launch(office.job, ["train.steps=300"]).id
    office.pass_time(minutes=10)
    spent = office.database.month(100, office.now).spent
    DAMAGES[damage]()
    damaged = database_path().read_bytes() if database_path().exists() else None
    for command in (["status"], ["cancel", going], ["resume", going], ["gc", "--yes"]):
        assert "`orchestrate recover`" in run(*command, expect=1).output
    recovery = run_json("recover")
    assert (recovery["runs"], recovery["schedules"]) == ([done, going], ["nightly"])
    assert [machine["verdict"] for machine in recovery["inventory"]["machines"]] == ["in_use"]
    assert (recovery["kept"] and Path(recovery["kept"]).read_bytes()[:9000]) == (
        damaged and damaged[:9000]
    ) or damaged == b""
    office.database = Database()
    assert office.database.month(100, office.now).spent == pytest.approx(spent)
    office.restart()
    office.finish()
    assert [(each.state, len(each.attempts)) for each in orchestrator.runs()] == [("succeeded", 1)] * 2
    assert (len(office.launched), office.machines, run_json("recover")["runs"]) == (2, {}, [])


def test_without_the_index_the_stores_are_searched_and_only_this_computers_runs_are_taken(office, home):
    theirs = orchestrator.launch(office.job).id
    office.finish()
    (home / "owner").write_text("another")
    office.restart()
    ours = orchestrator.launch(office.job).id
    office.finish()
    store = orchestrator.status(theirs).store.rpartition("/")[0]
    replaced_by(b"no database" * 1000)
    shutil.rmtree(home / "state.index")
    assert orchestrator.recover([store]).runs == (ours,)
    assert orchestrator.status(ours).delivered


def test_a_store_that_is_away_is_named_and_a_second_recovery_adds_its_run(office):
    launched = orchestrator.launch(office.job)
    office.finish()
    replaced_by(None)
    folder = Path(launched.store.removeprefix("file://"))
    folder.rename(folder.with_name("away"))
    assert launched.store in run_json("recover", expect=1)["unread"]
    folder.with_name("away").rename(folder)
    assert run_json("recover")["runs"] == [launched.id]


def test_trials_do_not_go_on_spending_without_their_sweep(office):
    orchestrator.sweep(office.job, ["train.steps=300", "sweep.parallel=1"], grid={"lora.rank": [4, 8]})
    office.pass_time(minutes=10)
    replaced_by(None)
    orchestrator.recover()
    office.database = Database()
    office.restart()
    office.finish()
    assert ([each.state for each in orchestrator.runs()], len(office.launched)) == (["cancelled"] * 2, 1)


def test_a_database_of_the_first_release_gets_its_index(office, home):
    launched = orchestrator.launch(office.job)
    shutil.rmtree(home / "state.index")
    assert Database().index.store_urls() == [launched.store]


def test_a_run_keeps_its_accounts_and_a_schedule_its_gate(office, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "mine")
    orchestrator.schedule_add("nightly", office.job, ["train.steps=300"], cron="0 0 29 2 *", tz="UTC")
    orchestrator.schedule_run("nightly")
    office.finish()
    office.loss_of = lambda job: 1.5
    orchestrator.schedule_run("nightly")
    office.pass_time(minutes=10)
    replaced_by(None)
    monkeypatch.setenv("AWS_REGION", "theirs")
    orchestrator.recover()
    office.database = Database()
    assert [run.binding.settings["AWS_REGION"] for run in office.database.unsettled()] == ["mine"]
    office.restart()
    office.finish()
    assert [night.state for night in orchestrator.schedule_history("nightly")] == ["passed", "held"]


def pipeline_after(office, minutes):
    office.job.write_text(office.job.read_text() + "stages: [{name: first}, {name: second}]")
    started = orchestrator.pipeline(office.job, ["limits.budget=1"])
    office.pass_time(minutes=minutes, watched=bool(minutes))
    return started


def recovered_and_finished(office, pipeline):
    recovery = run_json("recover")
    assert (recovery["pipelines"], recovery["relaunches"]) == ([pipeline.id], [])
    office.database = Database()
    office.restart()
    office.finish()
    return orchestrator.pipeline_status(pipeline.id)


@pytest.mark.parametrize(
    ("damage", "minutes"), [("deleted", 0), ("garbled", 12), ("deleted", 12), ("deleted", 40), ("deleted", 90)]
)
def test_a_pipeline_is_rebuilt_and_goes_on_without_paying_for_a_stage_twice(office, damage, minutes):
    started = pipeline_after(office, minutes)
    DAMAGES[damage]()
    ended = recovered_and_finished(office, started)
    assert (ended.state, ended.delivered, len(office.launched), office.machines) == ("succeeded", True, 2, {})
    assert [(stage.id, stage.pipeline) for stage in ended.stages] == [
        (stage.id, started.id) for stage in started.stages
    ]
    assert 0 < ended.usd < ended.budget == 1


@pytest.mark.parametrize("minutes", [0, 12])
def test_a_pipeline_that_was_being_cancelled_rents_nothing_after_a_recovery(office, minutes):
    started = pipeline_after(office, minutes)
    launched = len(office.launched)
    orchestrator.pipeline_cancel(started.id)
    DAMAGES["deleted"]()
    ended = recovered_and_finished(office, started)
    assert (ended.state, len(office.launched), office.machines) == ("cancelled", launched, {})


@pytest.mark.parametrize("minutes", [0, 12, 40])
def test_a_pipeline_whose_record_is_lost_too_bills_nothing_more_and_a_launch_goes_on_with_it(office, minutes):
    started = pipeline_after(office, minutes)
    DAMAGES["deleted"]()
    (office.database.index.folder / f"{started.id}.json").unlink()
    assert run_json("recover")["relaunches"] == [f"orchestrate launch {office.job} --set limits.budget=1"]
    office.database = Database()
    office.restart()
    if minutes:
        assert "outside any pipeline" in run("launch", office.job, expect=2).stderr
    office.finish()
    assert (office.machines, office.database.unsettled()) == ({}, [])

    again = orchestrator.pipeline(office.job, ["limits.budget=1"])
    office.finish()
    assert (orchestrator.pipeline_status(again.id).delivered, len(office.launched)) == (True, 2)
