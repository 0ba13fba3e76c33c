"""What would make a launch or a resume fail, found before anything is stored or rented."""

import io
import shlex
import zipfile
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path

from orchestrator.base.errors import NEEDS_TRAIN_EXTRA, BadInput, Mistake
from orchestrator.base.home import offline
from orchestrator.base.wording import listed
from orchestrator.catalog.offer import LOCAL
from orchestrator.job.batching import Batching
from orchestrator.job.defaults import with_defaults
from orchestrator.job.load import JobFile, cannot_train, load_job
from orchestrator.job.paths import DATA_KEYS, matching_files, output_folder, resolve
from orchestrator.job.trackers import reporting_packages
from orchestrator.model.lookup import has_weights
from orchestrator.planning.examine import examine
from orchestrator.planning.placement.workload import ROWS_VERSION, Workload
from orchestrator.results.delivery import find_obstacle
from orchestrator.run.explanation import relaunch
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.records import Drill
from orchestrator.store.run_store import USER_CODE
from orchestrator.submit.bundle import deciding_facts

_RESUME_MAY_CHANGE = (
    "limits",
    "resources",
    "checkpoint.every",
    "checkpoint.keep",
    "output.dir",
    "train.micro_batch",
    "image",
)
_TRAINING_STACK = ("torch", "transformers", "trl", "peft", "tensorboard")


def find_launch_mistakes(
    source: JobFile, workload: Workload, environment: Mapping[str, str], *, rehearsal: bool, held_back: bool = False
) -> Iterator[Mistake]:
    job, model = source.job, workload.model
    yield from cannot_train(source)
    here, rents = rehearsal or LOCAL in job.resources.providers, not rehearsal and job.resources.providers != (LOCAL,)
    output, store = output_folder(job, source.folder), job.checkpoint.store
    for origin in filter(None, (model, model and model.adapter)):
        if origin.source == "folder" and not Path(origin.name).is_dir():
            continue  # A resumed run has its copy in the store.
        if not has_weights(origin):
            yield source.mistake("model", f"{origin.name} holds no weights", "give a folder with .safetensors files")
        if origin.needs_token and rents and "HF_TOKEN" not in job.secrets:
            problem = "is gated or private, and the machine would have no token"
            yield source.mistake("model", problem, "add secrets: [HF_TOKEN]")
        if origin.source == "folder" and Path(origin.name).resolve().is_relative_to(output.resolve()):
            yield source.mistake("output.dir", "holds the model that this run starts from", "choose another folder")
    if job.output.hub_repo and not rehearsal:
        yield from _cannot_push(source, job.output.hub_repo, environment, rents=rents and not held_back)
    yield from find_unset_secrets(source, job.secrets, environment)
    if in_the_way := find_obstacle(output):
        yield source.mistake("output.dir", in_the_way, "choose a new or empty folder")
    if store and "://" not in store and resolve(store, source.folder).is_relative_to(output):
        yield source.mistake("checkpoint.store", "lies inside output.dir", "put it beside that folder")
    if here and not job.command and job.engine == "trl" and not all(map(find_spec, _TRAINING_STACK)):
        yield NEEDS_TRAIN_EXTRA
    for name in reporting_packages(job) if here and not job.setup else ():
        if not find_spec(name):
            yield source.mistake("train.args.report_to", f"{name} is not installed here", f"run pip install {name}")


def _cannot_push(source: JobFile, repo: str, environment: Mapping[str, str], *, rents: bool) -> Iterator[Mistake]:
    from orchestrator.results.hub import PushRefused, check_access

    if rents and "HF_TOKEN" not in source.job.secrets:
        yield source.mistake(
            "output.hub_repo", "the machine would have no token to push with", "add secrets: [HF_TOKEN]"
        )
    elif not offline():
        try:
            check_access(repo, environment, private=source.job.output.private)
        except PushRefused as refusal:
            yield source.mistake("output.hub_repo", refusal.problem, refusal.fix)


def find_unset_secrets(source: JobFile, names: tuple[str, ...], environment: Mapping[str, str]) -> Iterator[Mistake]:
    for name in names:
        if not environment.get(name):
            yield source.mistake("secrets", f"{name} is not set", f"export {name} in this shell")


def find_drill_mistakes(drills: tuple[Drill, ...], workload: Workload, *, rehearsal: bool) -> Iterator[Mistake]:
    for drill in drills:
        flag = "--preempt-at" if drill.notice else "--kill-at"
        if not rehearsal and workload.job.resources.providers != (LOCAL,):
            yield Mistake("works only on this machine", "add --rehearse, or --set resources.providers=local", flag)
        elif not 1 <= drill.step <= (workload.total_steps or drill.step):
            last = f" to {workload.total_steps}" if workload.total_steps else ""
            yield Mistake(f"the run has no step {drill.step}", f"give a step from 1{last}", flag)


def find_resume_mistakes(run: Run, source: JobFile, *, adopting: bool = False) -> Iterator[Mistake]:
    if run.cause == "adopted":
        fix = f"take it back with `orchestrate resume {shlex.quote(run.store_url)}`"
        yield Mistake(f"another computer has taken run {run.id} over", fix)
    if run.state == "succeeded" and not adopting:
        yield Mistake(f"run {run.id} has succeeded already", f"get its result with `orchestrate fetch {run.id}`")
    for key in source.overridden:
        name = ".".join(map(str, key))
        if not run.at_rest and not (adopting and name == "output.dir"):
            yield source.mistake(key, f"run {run.id} is still going", f"first run `orchestrate cancel {run.id}`")
        elif not any(name == each or name.startswith(f"{each}.") for each in _RESUME_MAY_CHANGE):
            fix = f"start a new run with `{relaunch(run)} --set {name}=...`"
            fix += f"; a resume may change {listed(_RESUME_MAY_CHANGE, 'and')}"
            yield source.mistake(key, "can't change during a run", fix)
    if "steps_per_generation" in run.job.train.args and Batching.of(source.job) != Batching.of(run.job):
        problem = "with it, another micro-batch or GPU count would change how many completions are sampled at once"
        yield source.mistake("train.args.steps_per_generation", problem, "keep their product, or start a new run")


def changed_since_launch(run: Run, store: Store) -> Iterator[Mistake]:
    """A resume uses the store's copies. Whoever has edited the job since would expect the edits to count."""
    if run.overrides is None or not Path(run.job_file).is_file():
        return
    fix = f"start a new run with `{relaunch(run)}`, or pass --as-launched to finish the old one"
    # The same files may give other rows than they did in the release that launched it. Then only their times can tell.
    has_same_data = run.workload.rows_version != ROWS_VERSION and _is_data_untouched(run)
    try:
        _, workload, _, code, *_ = examine(load_job(run.job_file, (f"defaults={run.job.defaults}", *run.overrides)))
    except BadInput as bad:
        if not (has_same_data and _is_older([Path(run.job_file)], run)):
            yield from bad.mistakes
            yield Mistake(f"can't be compared with run {run.id}", "mend it, or pass --as-launched", run.job_file)
        return
    then = deciding_facts(run.workload.but(job=with_defaults(run.job)))
    now = deciding_facts(workload)
    # A model on the Hub stays at its pinned revision. Files that are new, such as a log, change nothing.
    settled = {"the revision", "your code"}
    # What was left to us has been resolved once, and stays.
    settled |= {key for key in workload.defaulted if key in run.workload.defaulted or run.job.get(key) is None}
    if run.workload.rows_version != ROWS_VERSION:
        settled.add("the chat template")
    if has_same_data and run.job.data == workload.job.data:
        settled.add("the data")
    changed = [name for name in then if then[name] != now[name] and name not in settled]
    if then["your code"] != now["your code"] and (sent := store.get(USER_CODE)):
        with zipfile.ZipFile(io.BytesIO(sent)) as archive:
            for name in archive.namelist():
                path = code.root / name
                if not (path.is_file() and (path.samefile(run.job_file) or path.read_bytes() == archive.read(name))):
                    changed.append(name)
    if changed:
        names = listed(changed if len(changed) <= 6 else [*changed[:5], "more"], "and")
        yield Mistake(
            f"{names} changed since run {run.id} was launched, so its checkpoints don't match", fix, run.job_file
        )


def _is_data_untouched(run: Run) -> bool:
    job, folder = run.job, Path(run.job_file).parent
    named = filter(None, (*map(job.get, DATA_KEYS), *job.data.benchmarks))
    return _is_older([path for typed in named if "://" not in typed for path in matching_files(typed, folder)], run)


def _is_older(paths: list[Path], run: Run) -> bool:
    """A file's change time also moves when another is renamed into its place."""
    return all(path.stat().st_ctime <= run.created_at.timestamp() for path in paths)
