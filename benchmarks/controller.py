"""How fast the controller answers a loss, and how it copes with many runs: python benchmarks/controller.py

The controller, its threads, its database and its folder stores are real. The providers are dictionaries that answer at
once, and are listed every 3 s as the clouds are.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from orchestrator.control.process.worker_pools import WorkerPools
from orchestrator.daemon.server import LOOK_EVERY_S, SHORTEST_PAUSE_S, THREADS_IN_A_POOL
from tests.support.fleet import Fleet

POLL_S = 3
LOSSES = 10
COMMANDS = 20


def look_until(fleet: Fleet, pools: WorkerPools, condition: Callable[[], object]) -> None:
    while fleet.look() and not condition():
        time.sleep(SHORTEST_PAUSE_S)
        pools.news.wait(LOOK_EVERY_S)


def started(folder: Path, pools: WorkerPools, runs_on: dict[str, int]) -> Fleet:
    folder.mkdir()
    fleet = Fleet(folder, pools, runs_on)
    for cloud in fleet.clouds.values():
        cloud.poll_s = POLL_S
    look_until(
        fleet, pools, lambda: all(run.current and run.current.rental.listed for run in fleet.database.unsettled())
    )
    fleet.beat()
    look_until(fleet, pools, lambda: all(run.attempts[0].heartbeat for run in fleet.database.unsettled()))
    return fleet


def seconds_to_relaunch(fleet: Fleet, pools: WorkerPools, name: str, number: int) -> float:
    """The loss falls at a random moment between two lists."""
    cloud, lost_at = fleet.clouds[name], time.monotonic() + random.Random(number).uniform(0, POLL_S)
    threading.Timer(lost_at - time.monotonic(), cloud.states.update, [{f"{name}{number}-1": "deleted"}]).start()
    look_until(fleet, pools, lambda: f"{name}{number}-2" in cloud.launched)
    return cloud.launched[f"{name}{number}-2"] - lost_at


def show_losses(title: str, fleet: Fleet, pools: WorkerPools, name: str, first: int = 0) -> None:
    times = [seconds_to_relaunch(fleet, pools, name, number) for number in range(first, first + LOSSES)]
    print(f"Loss to launch, {title}: median {statistics.median(times):.1f} s, most {max(times):.1f} s")


def show_calls(fleet: Fleet, pools: WorkerPools) -> None:
    calls, until = fleet.clouds["one"].calls, time.monotonic() + 4 * POLL_S
    calls.clear()
    look_until(fleet, pools, lambda: time.monotonic() > until)
    print(f"Calls to a provider with {len(fleet.clouds['one'].states)} machines in {4 * POLL_S} s: {len(calls)}")


def pass_seconds(fleet: Fleet, pools: WorkerPools) -> float:
    """Every run has a new heartbeat to read and to store."""
    while not pools.idle:
        time.sleep(0.01)
    fleet.beat()
    began = time.monotonic()
    fleet.controller.hear_command()
    fleet.look()
    while not pools.idle:
        time.sleep(0.005)
    return time.monotonic() - began


def show_commands(fleet: Fleet, pools: WorkerPools) -> None:
    """They write to the database while the controller does."""
    change = "lambda run: run.with_events(Noted(at=run.created_at, note='a command'))"
    code = f"""
import pathlib, sys
from orchestrator.run.events import Noted
from orchestrator.state.database import Database
database = Database(pathlib.Path(sys.argv[1]))
for _ in range(25):
    database.find('one1'), database.update('one1', {change})
"""
    commands = [subprocess.Popen([sys.executable, "-c", code, fleet.database.path]) for _ in range(COMMANDS)]
    look_until(fleet, pools, lambda: fleet.beat() or all(each.poll() is not None for each in commands))
    kept = sum(str(event) == "a command" for event in fleet.database.get("one1").events)
    failed = sum(bool(each.returncode) for each in commands)
    print(f"{COMMANDS} processes at once: {failed} failed, and {kept} of {25 * COMMANDS} writes are kept")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, closing(WorkerPools(THREADS_IN_A_POOL)) as pools:
        os.environ["ORCHESTRATE_HOME"] = scratch
        few = started(Path(scratch) / "few", pools, {"one": LOSSES})
        show_calls(few, pools)
        show_losses(f"{LOSSES} runs", few, pools, "one")
        many = started(Path(scratch) / "many", pools, {"one": 500, "two": 500})
        show_calls(many, pools)
        passes = [pass_seconds(many, pools) for _ in range(5)]
        print(f"A pass over 1,000 runs: median {statistics.median(passes):.2f} s, most {max(passes):.2f} s")
        show_losses("1,000 runs", many, pools, "one")
        many.clouds["two"].gate = gate = threading.Event()
        many.clouds["two"].states.clear()
        show_losses("1,000 runs, while the other provider never answers", many, pools, "one", LOSSES)
        print(f"Resident memory: {psutil.Process().memory_info().rss / 1e6:.0f} MB")
        show_commands(many, pools)
        gate.set()


if __name__ == "__main__":
    main()
