"""Times the dashboard's pages over 10,000 runs, against a target of one second: python benchmarks/dashboard.py

The runs are copies of simulated ones of 2,000 steps, spread over a year: single runs that succeed, are lost twice or
fail, sweeps of 12 trials and pipelines of two stages, under many names, models and tags. Ten more are going, and a
schedule has had a night on each day. Every page is asked for over HTTP, as the first request to a new dashboard, so
nothing that it keeps in memory helps. It is then asked for with the runs as a remote controller's, joined with a
second database.
"""

import gc
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TypeVar
from unittest import mock
from urllib.request import ProxyHandler, build_opener

import pytest
import time_machine

sys.path.insert(0, str(Path(__file__).parents[1]))

import orchestrator
from orchestrator.base.frozen import Frozen
from orchestrator.control.clients import Clients
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.state.replica import JoinedDatabase
from orchestrator.store.records import EndReason
from orchestrator.workflows.pipelines.record import Pipeline, Pipelines
from orchestrator.workflows.schedules.record import Night, Schedules
from orchestrator.workflows.sweeps.record import Sweep, Sweeps
from tests.support.jobs import write_job
from tests.support.office import JOB, Office

RUNS, GOING, DAYS, REPEATS, TARGET_S = 10_000, 10, 365, 5, 1.0
MODELS = ("Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-7B", "meta-llama/Llama-3.1-8B-Instruct", "google/gemma-2-2b")
LONG = ["train.steps=2000", "evaluation.every=200", "evaluation.scorers=exact_match"]
_MOMENT = re.compile(r'(?<=")\d{4}-\d\d-\d\dT[\d:.]+Z(?=")')

F = TypeVar("F", bound=Frozen)
Family = tuple[list[Run], Sweep | Pipeline | Night | None]
"""Runs that were launched together, and what they belong to."""


def simulate(office: Office) -> list[Family]:
    """Give three single runs, a sweep, a pipeline and a night."""
    database = office.database
    office.steps_a_minute, office.tokens_a_step = 40, 4096
    office.loss_of = lambda job: 1 + abs((job.train.learning_rate or 0) - 2e-4) * 900
    singles = []
    for losses, fate in ((0, None), (2, None), (0, EndReason.DIVERGED)):
        singles.append(orchestrator.launch(office.job, LONG).id)
        office.pass_time(minutes=15)
        for _ in range(losses):
            office.preempt()
            office.pass_time(minutes=15)
        office.fate_of = lambda job, fate=fate: fate  # type: ignore[misc]
        office.finish()
    office.fate_of = lambda job: None
    grid = ["train.learning_rate=1e-4,2e-4,5e-4,1e-3", "lora.rank=8,16,32"]
    sweep_id = orchestrator.sweep(office.job, LONG, grid=grid).id
    stages = "stages: [{name: general}, {name: own, train: {learning_rate: 1e-4}}]\n"
    pipeline_id = orchestrator.pipeline(write_job(office.folder / "staged", JOB + stages)).id
    orchestrator.schedule_add("nightly", office.job, cron="0 2 * * *", tz="UTC")
    office.pass_time(hours=26)
    office.finish()
    sweep, pipeline = Sweeps(database).get(sweep_id), Pipelines(database).get(pipeline_id)
    night = next(Schedules(database).nights("nightly"))
    return [
        *(([database.get(run_id)], None) for run_id in singles),
        ([run for _, run in Sweeps(database).runs(sweep)], sweep),
        (Pipelines(database).runs(pipeline), pipeline),
        (Schedules(database).runs(night), night),
    ]


def add_copy(database: Database, family: Family, days_ago: float, chance: random.Random) -> None:
    """Store a family again, with other ids, names and times. Its runs share the stores of the first."""
    runs, parent = family
    ids = {run.id: "".join(chance.choices("bcdfghjkmnpqrstvwxz", k=8)) for run in runs}
    if isinstance(parent, Sweep | Pipeline):
        ids[parent.id] = f"{parent.id.partition('-')[0]}-{chance.getrandbits(32):08x}"
    name = f"{chance.choice(('support', 'ranker', 'tickets', 'summaries'))}-{chance.randrange(50)}"
    tags = {"team": f"team-{chance.randrange(7)}", "data": f"v{chance.randrange(40)}"}
    model = chance.choice(MODELS)

    def copy(record: F) -> F:
        text = re.sub("|".join(ids), lambda found: ids[found[0]], record.model_dump_json())
        text = _MOMENT.sub(lambda found: str(datetime.fromisoformat(found[0]) - timedelta(days=days_ago)), text)
        text = text.replace('"name":"support"', f'"name":"{name}"').replace(runs[0].workload.subject, model)
        return type(record).model_validate_json(text)

    for run in runs:
        tagged = run.but(workload=run.workload.but(job=run.job.but(tags=tags)))
        database.add(copy(tagged).but(store_url=run.store_url))
    if isinstance(parent, Sweep):
        Sweeps(database).put(copy(parent))
    elif isinstance(parent, Pipeline):
        Pipelines(database).put(copy(parent))
    elif parent:
        Schedules(database).claim(copy(parent))


def populate(folder: Path) -> None:
    """Fill the state folder."""
    began = datetime.now(UTC) - timedelta(hours=34)
    with time_machine.travel(began, tick=False) as clock, pytest.MonkeyPatch.context() as patch:
        office = Office(folder, patch, clock)
        *families, night = simulate(office)
        office.pass_time(until=began + timedelta(hours=33, minutes=40))
        for number in range(GOING):
            orchestrator.launch(office.job, [*LONG, f"name=going-{number}", f"output.dir=going-{number}"])
        office.pass_time(minutes=20)
    database, chance = Database(), random.Random(0)
    ages = sorted((chance.uniform(0, DAYS) for _ in range(RUNS)), reverse=True)
    with database.transaction():
        for day in range(DAYS, 2, -1):
            add_copy(database, night, day, chance)
        count = database.count()
        while count < RUNS + GOING:
            (family,) = chance.choices(families, weights=(50, 25, 12, 8, 5))
            family = family if count + len(family[0]) <= RUNS + GOING else families[0]
            add_copy(database, family, ages[count - GOING], chance)
            count += len(family[0])


def paths(database: Database) -> dict[str, str]:
    lost = [run for run in database.newest(200) if len(run.attempts) == 3]
    return {
        "Home": "/",
        "Runs": "/runs",
        "Runs, the last page by cost": "/runs?sort=-cost&page=200",
        "Runs, with five filters": "/runs?name=rank&state=succeeded&tag=team%3Dteam-3&model=qwen&provider=aws",
        "A run": f"/runs/{lost[0].id}",
        "A run, by its name": f"/runs/{lost[0].name}",
        "Its logs": f"/runs/{lost[0].id}/logs",
        "Six runs compared": "/compare?" + "&".join(f"run={run.id}" for run in lost[:6]),
        "Costs of 30 days": "/costs",
        "All costs": "/costs?since=all",
        "Sweeps": "/sweeps",
        "A sweep": f"/sweeps/{Sweeps(database).newest(1)[0].id}",
        "Pipelines": "/pipelines",
        "Schedules": "/schedules",
        "Nights": "/schedules/one?name=nightly",
    }


def first_request(path: str) -> tuple[float, float]:
    """Give the seconds on the clock and of the processor, which counts the client too."""
    with orchestrator.dashboard(0) as served:
        host, _, token = served.url.partition("/?")
        began_s, began_cpu_s = time.perf_counter(), time.process_time()
        with build_opener(ProxyHandler({})).open(f"{host}{path}{'&' if '?' in path else '?'}{token}") as reply:
            reply.read()
        return time.perf_counter() - began_s, time.process_time() - began_cpu_s


def medians(measure: Callable[[str], tuple[float, float]], path: str) -> list[float]:
    return [statistics.median(times) for times in zip(*(measure(path) for _ in range(REPEATS)), strict=True)]


def measure(folder: Path) -> bool:
    """Print the table, and tell whether every page has met the target."""
    gc.set_threshold(200_000)  # As the command does.
    database, own = Database(), Database(folder / "own.db")

    def joined_request(path: str) -> tuple[float, float]:
        with mock.patch.object(Clients, "view", side_effect=lambda **_: JoinedDatabase(database.path, own.path)):
            return first_request(path)

    print(f"{database.count():,} runs in {database.path.stat().st_size / 2**20:.0f} MiB; load {os.getloadavg()[0]:.1f}")
    print("| Page | Wall | CPU | Wall, remote | CPU, remote |\n| --- | --- | --- | --- | --- |")
    slowest_s = 0.0
    for name, path in paths(database).items():
        times = [*medians(first_request, path), *medians(joined_request, path)]
        slowest_s = max(slowest_s, *times)
        print(f"| {name} | " + " | ".join(f"{took_s:.2f}" for took_s in times) + " |", flush=True)
    print(f"The slowest took {slowest_s:.2f} s, and the target is {TARGET_S:g} s.")
    return slowest_s <= TARGET_S


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(ORCHESTRATE_HOME=f"{scratch}/home", ORCHESTRATE_OFFLINE="1")
        populate(Path(scratch))
        sys.exit(0 if measure(Path(scratch)) else 1)


if __name__ == "__main__":
    main()
