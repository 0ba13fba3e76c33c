"""Looking for mistakes in a job, a script or training data."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.job.load import JobPath, load_job
from orchestrator.job.overrides import Overrides
from orchestrator.planning.checks.data import DroppedRow, PreviewedRow, dropped_rows, preview_rows
from orchestrator.planning.checks.finding import error
from orchestrator.planning.checks.job import Check
from orchestrator.submit.checking import check_run, check_script
from orchestrator.submit.earlier_runs import examine_job
from orchestrator.workflows.pipelines.preview import check_pipeline


def check(path: JobPath, overrides: Overrides = (), *, fix: bool = False) -> Check:
    """Find what would stop, waste or degrade a job's run or its stages, or a script's if `path` ends in .py.

    Bad input is a finding too. With `fix`, the safe changes are written to the script.
    """
    try:
        if Path(path).suffix.lower() == ".py":
            return check_script(Path(path), fix=fix)
        if fix:
            raise BadInput(Mistake("rewrites Python scripts only", "leave it out, or give a .py file", "--fix"))
        source = load_job(path, overrides)
        return check_pipeline(source) if source.stages else check_run(source)
    except BadInput as bad:
        return Check(findings=tuple(map(error, bad.mistakes)))


def data_dropped(job: JobPath, overrides: Overrides = ()) -> Iterator[DroppedRow]:
    """Yield each row of `data.train` that is not used, with the row that it repeats or overlaps."""
    return dropped_rows(examine_job(load_job(job, overrides)))


def data_preview(job: JobPath, overrides: Overrides = (), *, rows: int = 3) -> list[PreviewedRow]:
    """Show the first training rows as the model will see them."""
    return preview_rows(examine_job(load_job(job, overrides)), rows)
