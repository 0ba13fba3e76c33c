import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from orchestrator.base.errors import OrchestrateError
from orchestrator.run.events import Noted
from orchestrator.state.database import Database
from tests.support.jobs import mistakes_of, workload_of
from tests.support.world import World


@pytest.fixture
def database(tmp_path):
    world = World(tmp_path)
    for run_id, name, state in (
        ("bc11", "a", "failed"),
        ("bc22", "a", "succeeded"),
        ("d1", "b", "running"),
        ("d2", "b", "running"),
    ):
        world.database.add(world.run.but(id=run_id, workload=workload_of(name=name), state=state))
    return world.database


@pytest.mark.parametrize(("reference", "run_id"), [("bc11", "bc11"), ("BC1", "bc11"), ("a", "bc22"), ("b", "d2")])
def test_a_run_is_found_by_id_prefix_or_job_name(database, reference, run_id):
    assert database.find(reference).id == run_id


@pytest.mark.parametrize(
    ("reference", "said"), [("bc", "bc11 or bc22"), ("%", "no run"), ("", "no run"), ("tset", "did you mean test?")]
)
def test_an_ambiguous_or_unknown_name_is_refused(database, reference, said):
    assert said in str(mistakes_of(database.find, reference)[0])


def test_a_name_does_not_choose_which_of_two_active_runs_to_cancel(database):
    assert "d1 or d2" in mistakes_of(database.find, "b", only_one_active=True)[0].fix


def test_writers_at_the_same_time_lose_nothing(database):
    def tell(number):
        Database(database.path).update("run", lambda run: run.with_events(Noted(at=run.created_at, note=str(number))))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(tell, range(40)))
    assert len(database.get("run").events) == 40


def test_a_database_from_a_newer_release_is_refused(database):
    with closing(sqlite3.connect(database.path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(OrchestrateError, match="Upgrade"):
        Database(database.path)
