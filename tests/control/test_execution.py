"""The sender's side of `exec`, with a machine that is silent."""

from types import SimpleNamespace

import pytest

from orchestrator.control import execution
from orchestrator.control.exec_keys import own_exec_key
from orchestrator.control.execution import NotExecuted, execute_on
from orchestrator.store import commands
from orchestrator.store.commands import OutputPart
from orchestrator.store.folder import FolderStore
from orchestrator.store.hub import HubStore
from orchestrator.store.records import EndReason
from tests.support.world import World


@pytest.fixture
def world(tmp_path, monkeypatch):
    """Its store has the Hub's pace, and waiting takes no time. `meanwhile` is called at each wait."""
    world = World(tmp_path, limits={"hold_on_failure": "1m"})
    world.look()
    world.beat()
    world.look()
    world.waits, world.meanwhile = [], lambda: None

    def sleep(seconds):
        world.waits.append(seconds)
        world.meanwhile()

    monkeypatch.setattr(execution, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: sum(world.waits)))
    monkeypatch.setattr(FolderStore, "poll_s", HubStore.poll_s)
    return world


def execute(world):
    client = SimpleNamespace(database=world.database, catch_up=lambda: None, exec_key=own_exec_key)
    return execute_on(client, world.run, ["ls"], 0, 600, None)


def sent(world):
    return commands.commands_among(world.store.list_control(), 1, 0)


def start(world, **output):
    commands.write_part(world.store.store, sent(world)[0], 0, OutputPart(**output))


def test_a_command_that_no_machine_takes_is_withdrawn(world):
    with pytest.raises(NotExecuted, match="has not answered"):
        execute(world)
    assert sent(world) == []


def test_waiting_for_a_long_command_reads_the_hub_about_as_seldom_as_a_machine_does(world):
    world.meanwhile = lambda: start(world)
    with pytest.raises(NotExecuted, match="has not said how"):
        execute(world)
    assert 600 < sum(world.waits) < 800
    assert len(world.waits) <= sum(world.waits) / HubStore.poll_s + 8


def test_a_machine_that_is_lost_ends_the_wait_and_the_next_is_sent_nothing(world):
    def lose_it():
        if len(world.run.attempts) == 1:
            start(world, stdout="\x1b[2Jso far\n")
            world.end(EndReason.PREEMPTED)
            world.look()

    world.meanwhile = lose_it
    done = execute(world)
    assert (done.attempt, done.ending, done.exit_code, done.stdout) == (1, "machine_ended", 125, "so far\n")
    assert world.run.current.number == 2
    assert [key for key in world.store.list_control() if "exec" in key] == []
