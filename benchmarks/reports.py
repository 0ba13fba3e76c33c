"""Times `orchestrate report` over many runs, as a whole process in each format: python benchmarks/reports.py

Each run is a copy of a simulated one with two attempts, moved to its own time within a year.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import time_machine

sys.path.insert(0, str(Path(__file__).parents[1]))

import orchestrator
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from tests.support.office import Office

COUNTS, REPEATS = (2_500, 5_000, 10_000, 20_000), 5
FORMATS = {"terminal": (), **{name: ("--format", name) for name in ("html", "markdown", "csv", "json")}}


def sample(folder: Path) -> Run:
    with (
        time_machine.travel(datetime.now(UTC) - timedelta(days=366), tick=False) as clock,
        pytest.MonkeyPatch.context() as patch,
    ):
        office = Office(folder, patch, clock)
        started = orchestrator.launch(office.job)
        office.pass_time(minutes=12)
        office.preempt()
        office.finish()
        return office.database.get(started.id)


def moved(value: object, by: timedelta) -> object:
    if isinstance(value, datetime):
        return value + by
    if isinstance(value, tuple):
        return tuple(moved(part, by) for part in value)
    if hasattr(value, "but") and type(value).__name__ in {"Run", "Attempt", "Rental", "Heartbeat"}:
        return value.but(**{name: moved(field, by) for name, field in vars(value).items()})
    return value


def seconds(options: tuple[str, ...]) -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "orchestrator", "report", *options], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(ORCHESTRATE_HOME=f"{scratch}/sample", ORCHESTRATE_OFFLINE="1")
        run, added = sample(Path(scratch)), 0
        os.environ["ORCHESTRATE_HOME"] = f"{scratch}/many"
        database = Database()
        for count in COUNTS:
            with database.transaction():
                for number in range(added, added := count):
                    job = run.job.but(name=f"job-{number % 50}", tags={"team": f"team-{number % 7}"})
                    copy = run.but(id=f"r{number}", workload=run.workload.but(job=job))
                    database.add(moved(copy, timedelta(minutes=number * 7919 % (364 * 24 * 60))))
            times = {name: statistics.median(seconds(flags) for _ in range(REPEATS)) for name, flags in FORMATS.items()}
            print(f"{count:>6,} runs: " + ", ".join(f"{name} {took_s:.2f} s" for name, took_s in times.items()))


if __name__ == "__main__":
    main()
