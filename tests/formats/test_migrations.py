"""The steps from one format to the next lose nothing, and are taken whole or not at all."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from orchestrator.control.local_client import LocalClient
from orchestrator.run.run import Parent, Run
from orchestrator.state import migrations
from orchestrator.state.database import Database, DatabaseLost
from orchestrator.state.handover import Handover, stored_run
from orchestrator.state.salvage import is_whole, readable_records
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.folder import FolderStore
from orchestrator.store.records import Control, NodeReport, Outcome, Task

FORMAT_1 = Path(__file__).parent / "1"


def old_database(folder, sample="state.sql", *statements):
    with closing(sqlite3.connect(folder / "state.db")) as connection:
        connection.executescript((FORMAT_1 / sample).read_text() + "".join(statements))
    return folder / "state.db"


def query(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


def stored_runs(path):
    return [json.loads(document) for (document,) in query(path, "SELECT document FROM runs ORDER BY number")]


def tables(path):
    names = query(path, "SELECT name FROM sqlite_master ORDER BY name")
    return {name: query(path, f"PRAGMA table_info('{name}')") for (name,) in names}


def test_a_migrated_database_has_the_tables_of_a_new_one(tmp_path):
    migrated, new = Database(old_database(tmp_path)).path, Database(tmp_path / "new.db").path
    assert tables(migrated) == tables(new)
    assert query(migrated, "PRAGMA user_version") == query(new, "PRAGMA user_version")


@pytest.mark.parametrize("sample", ["state.sql", "schedules.sql"])
def test_every_field_of_a_run_comes_through(tmp_path, sample):
    path = old_database(tmp_path, sample)
    for old, run in zip(stored_runs(path), Database(path).all(), strict=True):
        new = run.model_dump(mode="json")
        assert (run.message, run.sweep) == (old.pop("message"), old.pop("sweep", None))
        told = [(event["text"], event["alert"]) for event in old.pop("events")]
        assert [(str(event), event.alert) for event in run.events] == told
        for old_attempt, attempt in zip(old.pop("attempts"), new["attempts"], strict=True):
            assert_holds(attempt | attempt["rental"] | {"machine": attempt["rental"]["name"]}, old_attempt)
        assert (old["workload"]["model"] or {}).pop("quantized", False) is False
        assert_holds(new, old)


def assert_holds(new, old):
    """Later releases may add fields."""
    if not isinstance(old, dict):
        assert new == old
        return
    for name, value in old.items():
        assert_holds(new[name], value)


def test_the_runs_of_sweeps_and_nights_get_their_parents(tmp_path):
    database = Database(old_database(tmp_path, "schedules.sql"))
    ((sweep_id,),) = database.query("SELECT id FROM sweeps")
    assert {run.parent for run in database.all()} == {
        Parent(kind="sweep", name=sweep_id),
        Parent(kind="night", name="nightly"),
    }


def test_what_was_known_only_from_a_sentence_becomes_data(tmp_path):
    (old,) = stored_runs(old_database(tmp_path))
    old["message"] = "Waiting for spot capacity, for up to 2 h."
    old["events"].append({"at": old["created_at"], "text": "The run was resumed.", "alert": None})
    old["attempts"][0] |= {"end_reason": "diverged", "evidence": "all completions have had the same reward"}
    run = Run.load(old)
    assert (run.waiting.kind, run.events[-1].kind) == ("spot_capacity", "resumed")
    assert run.attempts[0].heartbeat.had_nothing_to_learn


def test_a_model_that_was_stored_quantized_stays_so(tmp_path):
    (old,) = stored_runs(old_database(tmp_path))
    assert Run.load(old).workload.model.quantization is None
    old["workload"]["model"]["quantized"] = True
    assert Run.load(old).workload.model.quantization.method == "an unknown format"


def test_traffic_still_counts_against_the_month(tmp_path):
    noon = datetime(2026, 1, 1, 12, tzinfo=UTC)
    traffic = f"INSERT INTO charges VALUES ('run', -1, 3, {noon.timestamp() - 3600}, {noon.timestamp()}, 0);"
    (tmp_path / "with").mkdir()
    without = Database(old_database(tmp_path)).month(10, noon)
    assert Database(old_database(tmp_path / "with", "state.sql", traffic)).month(10, noon).spent == pytest.approx(
        without.spent + 3
    )


def test_a_migration_that_is_cut_off_changes_nothing(tmp_path, monkeypatch):
    path = old_database(tmp_path)
    before = tables(path), stored_runs(path)

    def cut_off(connection, step=migrations._STEPS[1]):
        step(connection)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setitem(migrations._STEPS, 1, cut_off)
        with pytest.raises(KeyboardInterrupt):
            Database(path)
    assert (tables(path), stored_runs(path)) == before
    assert len(Database(path).get("run").attempts) == 2


def test_a_damaged_run_is_left_for_recovery_and_the_others_are_migrated(tmp_path):
    path = old_database(tmp_path, "schedules.sql", "UPDATE runs SET document = '{\"id\": 1}' WHERE number = 1;")
    assert len(list(readable_records(path, "runs", Run.load))) == 2
    database = Database(path)
    assert len(database.newest(2)) == 2
    with pytest.raises(DatabaseLost, match="orchestrate recover"):
        database.all()


def test_a_damaged_page_is_not_migrated_away(tmp_path):
    path = old_database(tmp_path)
    ((page,),) = query(path, "SELECT rootpage FROM sqlite_master WHERE name = 'charges'")
    ((size,),) = query(path, "PRAGMA page_size")
    with path.open("r+b") as file:
        # The page's count of rows, which was two.
        file.seek((page - 1) * size + 3)
        file.write((1).to_bytes(2))
    assert not is_whole(path)
    assert query(path, "PRAGMA user_version") == [(1,)]


def test_a_run_that_an_old_command_adds_after_the_migration_opens(tmp_path):
    (old,) = stored_runs(old_database(tmp_path))
    database = Database(tmp_path / "state.db")
    database.query("INSERT INTO runs VALUES (2, 'late', 'test', 0, 1, ?)", json.dumps(old | {"id": "late"}))
    assert [len(run.attempts) for run in database.unsettled()] == [2, 2]


@pytest.mark.parametrize("holds_the_lock", [True, False])
def test_a_controller_of_the_old_release_is_replaced_and_no_other_process_is_ended(home, monkeypatch, holds_the_lock):
    woken = []
    monkeypatch.setattr(LocalClient, "wake", lambda client: woken.append(client))
    opened = home / ("controller.lock" if holds_the_lock else "another.file")
    program = "import sys; file = open(sys.argv[1], 'w'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", program, opened], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        (home / "controller.pid").write_text(str(process.pid))
        old_database(home)
        LocalClient().greet()
        assert (process.poll() is not None, bool(woken)) == (holds_the_lock, holds_the_lock)


@pytest.mark.parametrize(("evidence", "had_nothing"), [("all had the same reward", True), ("the loss is nan", False)])
def test_the_outcome_of_an_old_agent_says_whether_there_was_anything_to_learn(evidence, had_nothing):
    old = json.loads(json.loads((FORMAT_1 / "store.json").read_text())["attempts/0001/outcome.json"])
    outcome = Outcome.load(old | {"reason": "diverged", "evidence": evidence})
    assert outcome.heartbeat.had_nothing_to_learn == had_nothing


def test_a_database_that_is_current_is_not_migrated_again(tmp_path, monkeypatch):
    path = Database(old_database(tmp_path)).path
    monkeypatch.setattr(migrations, "stop_older_controller", pytest.fail)
    assert Database(path).has("run")


def test_a_run_in_a_store_from_a_newer_release_asks_for_an_upgrade(tmp_path):
    store = FolderStore(tmp_path)
    store.put("control/0001/run.json", b'{"format": 99}')
    with pytest.raises(StoreUnavailable, match="has format 99; upgrade"):
        stored_run(store)


def test_the_formats_are_those_that_other_releases_count_on():
    def format_of(model):
        return model.model_fields["format"].default

    # An older controller goes by the outer number, and a run keeps the agent that it was launched with.
    assert format_of(Handover) == format_of(Run)
    assert {format_of(model) for model in (Control, NodeReport, Task)} == {1}
