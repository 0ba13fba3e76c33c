"""The paths in a job file."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from orchestrator.base.errors import quoted
from orchestrator.base.wording import closest
from orchestrator.job.document import Key
from orchestrator.job.explain import KeyMistake
from orchestrator.job.spec import Job


def data_paths(job: Job) -> Iterator[tuple[Key, str]]:
    """Yield each file, glob or Hub address that a job reads rows from, after the key that names it."""
    for name, typed in (("train", job.data.train), ("eval", job.data.eval)):
        if isinstance(typed, str):
            yield ("data", name), typed
        elif typed:
            yield from ((("data", name, number), source.path) for number, source in enumerate(typed))
    for number, benchmark in enumerate(job.data.benchmarks):
        yield ("data", "benchmarks", number), benchmark
    if job.evaluation.regression:
        yield ("evaluation", "regression"), job.evaluation.regression


def local_data_files(job: Job, folder: Path) -> list[Path]:
    """List the files on this computer that a job reads rows from."""
    return [path for _, typed in data_paths(job) if "://" not in typed for path in matching_files(typed, folder)]


def resolve(typed: str, folder: Path) -> Path:
    """Resolve a path against the job's folder. `~` and the backslashes of a file written on Windows work."""
    return Path(os.path.normpath(folder / os.path.expanduser(typed.replace("\\", "/"))))  # noqa: PTH111


def matching_files(typed: str, folder: Path) -> list[Path]:
    """List the files that a path or a glob names, in a fixed order."""
    literal = resolve(typed, folder)
    if os.path.isfile(literal):  # noqa: PTH113 - Path.is_file raises on long names
        return [literal]
    # Spark and Dask save a table as a folder of parts.
    if literal.suffix.lower() == ".parquet" and os.path.isdir(literal):  # noqa: PTH112
        return sorted(literal.glob("[!._]*.parquet"))
    # The folder's own name may hold brackets, and is no pattern.
    pattern = resolve(typed, Path(glob.escape(str(folder))))
    found = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return sorted(path for path in found if path.is_file())


def output_folder(job: Job, folder: Path) -> Path:
    """Return the folder that receives the result: `output.dir`, or else out/NAME."""
    return resolve(job.output.dir or output_name(job), folder)


def output_name(job: Job) -> str:
    """Give the default of `output.dir`."""
    name = re.sub(r"[^\w.-]+", "-", job.name or "").strip(".-") or "run"
    return f"out/{name[:60]}"


def paths_outside(job: Job, folder: Path, root: Path) -> Iterator[str]:
    """Yield the job's paths that would lead nowhere in a copy of `root` on another computer."""
    paths = [*(typed for _, typed in data_paths(job)), job.workdir, job.model, job.chat_template]
    for typed in filter(None, paths):
        is_outside = Path(typed).expanduser().is_absolute() or not resolve(typed, folder).is_relative_to(root)
        if "://" not in typed and is_outside:
            yield typed


def missing_files(job: Job, folder: Path) -> Iterator[KeyMistake]:
    """Yield a mistake for each local data path that matches no file."""
    for key, typed in data_paths(job):
        if "://" not in typed and not matching_files(typed, folder):
            problem = f"no file matches {quoted(typed)} in {folder}"
            yield KeyMistake(key, problem, _where_to_look(typed, folder))


def _where_to_look(typed: str, folder: Path) -> str:
    path = resolve(typed, folder)
    if os.path.isdir(path):  # noqa: PTH112
        return f"that is a folder; name its files, such as {typed.rstrip('/')}/*.jsonl"
    if matching_files(typed, Path.cwd()):
        return f"paths are relative to the job file; write {resolve(typed, Path.cwd())}"
    neighbours = glob.glob("*", root_dir=path.parent)  # noqa: PTH207
    guess = closest(path.name, neighbours)
    if guess:
        return f"did you mean {Path(typed).parent / guess}?"
    return "correct the path; it is relative to the job file"
