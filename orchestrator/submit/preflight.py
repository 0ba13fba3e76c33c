"""What would make a launch or a resume fail, found before anything is stored or rented."""

import io
import shlex
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from orchestrator.base.errors import NEEDS_TRAIN_EXTRA, BadInput, Mistake
from orchestrator.base.home import offline
from orchestrator.base.wording import listed
from orchestrator.catalog.offer import LOCAL
from orchestrator.control.client import ControllerClient
from orchestrator.job.batching import Batching
from orchestrator.job.defaults import with_defaults
from orchestrator.job.gguf import WRITTEN_BY_CONVERTER
from orchestrator.job.load import JobFile, cannot_train, load_job
from orchestrator.job.paths import local_data_files, output_folder, resolve
from orchestrator.job.trackers import reporting_packages
from orchestrator.model.headers import find_damage
from orchestrator.model.lookup import has_weights
from orchestrator.model.support import model_support
from orchestrator.planning.examine import ExaminedJob, examine
from orchestrator.planning.placement.workload import ROWS_VERSION, Workload
from orchestrator.results.delivery import find_obstacle
from orchestrator.results.programs import QUANTIZER, find_missing_program
from orchestrator.run.explanation import relaunch
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.records import Drill
from orchestrator.store.run_store import USER_CODE
from orchestrator.submit.bundle import deciding_facts, starting_models
from orchestrator.submit.earlier_runs import find_earlier_result

_RESUME_MAY_CHANGE = (
    "limits",
    "resources",
    "checkpoint.every",
    "checkpoint.keep",
    "output.dir",
    "train.micro_batch",
    "image",
)
LENGTH_KEYS = ("train.steps", "train.epochs")
"""More of either trains a finished run further."""
_TRAINING_STACK = ("torch", "transformers", "trl", "peft", "tensorboard")


def find_launch_mistakes(
    source: JobFile,
    workload: Workload,
    environment: Mapping[str, str],
    client: ControllerClient,
    *,
    rehearsal: bool,
    held_back: bool = False,
) -> Iterator[Mistake]:
    """Yield what a job lacks to start under a controller: weights, tokens, a place for its result, and packages."""
    job = source.job
    trains_here = rehearsal or LOCAL in job.resources.providers
    rents = not rehearsal and job.resources.providers != (LOCAL,)
    yield from cannot_train(source)
    output = output_folder(job, source.folder)
    yield from _model_mistakes(source, workload, output, rents=rents)
    if job.output.hub_repo and not rehearsal:
        yield from _push_mistakes(source, job.output.hub_repo, environment, machine_pushes=rents and not held_back)
    yield from find_unset_secrets(source, job.secrets, environment)
    obstacle = find_obstacle(output)
    if obstacle:
        yield source.mistake("output.dir", obstacle, "choose a new or empty folder")
    store = job.checkpoint.store
    if store and "://" not in store and resolve(store, source.folder).is_relative_to(output):
        yield source.mistake("checkpoint.store", "lies inside output.dir", "put it beside that folder")
    if trains_here and not client.is_on_another_computer:
        yield from _missing_packages(source, workload)
    elif trains_here and not (job.command or client.can_train):
        fix = "pass --here to train on this computer, or install the extra there"
        yield Mistake(f"{client.place} would do the training, and lacks the train extra", fix)


def has_training_stack() -> bool:
    """Whether this computer has the packages that our trainer needs."""
    return all(map(find_spec, _TRAINING_STACK))


def _model_mistakes(source: JobFile, workload: Workload, output: Path, *, rents: bool) -> Iterator[Mistake]:
    for model in starting_models(workload):
        is_folder = model.source == "folder"
        if is_folder and not Path(model.name).is_dir():
            continue  # A resumed run has its copy in the store.
        if not has_weights(model):
            yield source.mistake("model", f"{model.name} holds no weights", "give a folder with .safetensors files")
        damage = find_damage(Path(model.name)) if is_folder else None
        if damage:
            yield source.mistake("model", damage, "download or copy the model again")
        if model.needs_token and rents and "HF_TOKEN" not in source.job.secrets:
            problem = "is gated or private, and the machine would have no token"
            yield source.mistake("model", problem, "add secrets: [HF_TOKEN]")
        if is_folder and Path(model.name).resolve().is_relative_to(output.resolve()):
            yield source.mistake("output.dir", "holds the model that this run starts from", "choose another folder")


def _missing_packages(source: JobFile, workload: Workload) -> Iterator[Mistake]:
    job = source.job
    if not job.command and job.engine == "trl" and not has_training_stack():
        yield NEEDS_TRAIN_EXTRA
    if job.output.gguf and job.output.gguf not in WRITTEN_BY_CONVERTER:
        missing = find_missing_program(QUANTIZER)
        if missing:
            yield source.mistake("output.gguf", missing.problem, missing.fix)
    if job.setup:
        return  # It may install the rest.
    for name in reporting_packages(job):
        if not find_spec(name):
            yield source.mistake("train.args.report_to", f"{name} is not installed here", f"run pip install {name}")
    if workload.model and job.engine == "trl":
        for name in model_support(job.engine, workload.model.model_type).needs:
            if not find_spec(name):
                yield source.mistake("model", f"needs {name}, which is not installed here", f"run pip install {name}")


def _push_mistakes(
    source: JobFile, repo: str, environment: Mapping[str, str], *, machine_pushes: bool
) -> Iterator[Mistake]:
    from orchestrator.results.hub import PushRefused, check_access

    if machine_pushes and "HF_TOKEN" not in source.job.secrets:
        problem = "the machine would have no token to push with"
        yield source.mistake("output.hub_repo", problem, "add secrets: [HF_TOKEN]")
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
    """Yield what is wrong with `--preempt-at` and `--kill-at`."""
    for drill in drills:
        flag = "--preempt-at" if drill.notice else "--kill-at"
        if not rehearsal and workload.job.resources.providers != (LOCAL,):
            yield Mistake("works only on this machine", "add --rehearse, or --set resources.providers=local", flag)
        elif not 1 <= drill.step <= (workload.total_steps or drill.step):
            last = f" to {workload.total_steps}" if workload.total_steps else ""
            yield Mistake(f"the run has no step {drill.step}", f"give a step from 1{last}", flag)


def find_resume_mistakes(run: Run, source: JobFile, *, adopting: bool = False) -> Iterator[Mistake]:
    """Yield why a run can't be resumed, or not with the overrides that `source` has."""
    if run.cause == "adopted":
        fix = f"take it back with `orchestrate resume {shlex.quote(run.store_url)}`"
        yield Mistake(f"another computer has taken run {run.id} over", fix)
    if run.state == "succeeded" and not adopting:
        fix = f"get its result with `orchestrate fetch {run.id}`"
        if not run.job.command:
            fix += ", or train it further with a higher --set train.steps"
        yield Mistake(f"run {run.id} has succeeded already", fix)
    if run.awaits_weights and (run.at_rest or adopting):
        problem = f"run {run.id} starts from an earlier stage, and has not got its weights"
        yield Mistake(problem, f"launch its pipeline again with `{relaunch(run)}`")
    if source.job.limits.hold_on_failure and not run.takes_commands:
        problem = f"run {run.id} was launched by an earlier release, whose agent holds no machine"
        yield source.mistake("limits.hold_on_failure", problem, "leave it out, or launch the job again")
    if run.at_rest:
        yield from find_fixed_keys(run, source)
        return
    for key in source.overridden:
        if not (adopting and key == ("output", "dir")):
            yield source.mistake(key, f"run {run.id} is still going", f"first run `orchestrate cancel {run.id}`")


def find_fixed_keys(run: Run, source: JobFile, also_free: Sequence[str] = ()) -> Iterator[Mistake]:
    """Yield the overrides in `source` with which the run's checkpoints could not be used."""
    free = (*_RESUME_MAY_CHANGE, *also_free)
    for key in source.overridden:
        name = ".".join(map(str, key))
        if not any(name == allowed or name.startswith(f"{allowed}.") for allowed in free):
            command = relaunch(run, f"{name}=...")
            fix = f"start a new run with `{command}`"
            fix += f"; a resume may change {listed(free, 'and')}"
            yield source.mistake(key, "can't change during a run", fix)
    if "steps_per_generation" in run.job.train.args and Batching.of(source.job) != Batching.of(run.job):
        problem = "with it, another micro-batch or GPU count would change how many completions are sampled at once"
        yield source.mistake("train.args.steps_per_generation", problem, "keep their product, or start a new run")


class Changes(NamedTuple):
    """How a run's job, data and code on this computer differ from those that the run has."""

    examined: ExaminedJob | None = None
    """The job as it is now. None if it is not on this computer, or has `mistakes`."""
    mistakes: Sequence[Mistake] = ()
    facts: Sequence[str] = ()
    code_files: Sequence[str] = ()

    def but_for_the_code(self, run: Run) -> list[Mistake]:
        """List what stands in the way of a resume that takes the new code."""
        fix = f"undo that, or start a new run with `{relaunch(run)}`"
        return [Mistake(_describe_changes(run, self.facts), fix, run.job_file)] if self.facts else []


def changed_since_launch(run: Run, store: Store) -> Iterator[Mistake]:
    """Yield a mistake if the job, its data or its code has been edited since the launch.

    A resume uses the store's copies, and whoever has edited the job would expect the edits to count.
    """
    changes = find_changes(run, store)
    if changes.mistakes:
        yield from changes.mistakes
        yield Mistake(f"can't be compared with run {run.id}", "mend it, or pass --as-launched", run.job_file)
    elif changes.facts or changes.code_files:
        fix = f"start a new run with `{relaunch(run)}`, or pass --as-launched to finish the old one"
        if not changes.facts:
            fix = f"pass --new-code to go on with the edits, {fix}"
        yield Mistake(_describe_changes(run, [*changes.facts, *changes.code_files]), fix, run.job_file)


def find_changes(run: Run, store: Store) -> Changes:
    """Read a run's job file again, and compare all that decides the result."""
    if run.overrides is None or not Path(run.job_file).is_file():
        return Changes()
    # The same files may give other rows than they did in the release that launched it. Then only their times can tell.
    has_same_data = run.workload.rows_version != ROWS_VERSION and _is_data_untouched(run)
    try:
        examined = _examine_again(run, run.overrides)
    except BadInput as bad:
        is_untouched = has_same_data and _are_older_than_run([Path(run.job_file)], run)
        return Changes(mistakes=() if is_untouched else bad.mistakes)
    then = deciding_facts(run.workload.but(job=with_defaults(run.job)))
    now = deciding_facts(examined.workload)
    ignored = _facts_to_ignore(run, examined.workload, has_same_data=has_same_data)
    facts = [name for name in then if then[name] != now[name] and name not in ignored]
    if then["your code"] == now["your code"]:
        return Changes(examined, facts=facts)
    return Changes(examined, facts=facts, code_files=list(_edited_code_files(run, store, examined.code.root)))


def _examine_again(run: Run, overrides: tuple[str, ...]) -> ExaminedJob:
    of_its_stage = [f"stage={run.stage}"] if run.stage else []
    source = load_job(run.job_file, (f"defaults={run.job.defaults}", *overrides, *of_its_stage))
    model = run.workload.model
    # A job's name may stand for a later run by now.
    if model and model.earlier_run and source.job.model == run.job.model:
        return examine(source, model=model)
    return examine(source, model=find_earlier_result(source) if model and model.earlier_run else None)


def _describe_changes(run: Run, names: Sequence[str]) -> str:
    if len(names) > 6:
        names = [*names[:5], f"{len(names) - 5:,} more"]
    return f"{listed(names, 'and')} changed since run {run.id} was launched, so its checkpoints don't match"


def _facts_to_ignore(run: Run, workload: Workload, *, has_same_data: bool) -> set[str]:
    """Name the deciding facts that may differ from the launch's although the user has edited nothing."""
    # A model on the Hub stays at its pinned revision. Files that are new, such as a log, change nothing.
    ignored = {"the revision", "your code"}
    # What was left to us has been resolved once, and stays.
    ignored |= {key for key in workload.defaulted if key in run.workload.defaulted or run.job.get(key) is None}
    if workload.job.grpo.vllm == "auto":
        ignored.add("grpo.vllm")
    if run.workload.rows_version != ROWS_VERSION:
        ignored.add("the chat template")
    if has_same_data and run.job.data == workload.job.data:
        ignored.add("the data")
    return ignored


def _edited_code_files(run: Run, store: Store, root: Path) -> Iterator[str]:
    """Name the files of the run's bundle that have since been edited or removed, apart from the job file."""
    bundled = store.get(USER_CODE)
    if not bundled:
        return
    with zipfile.ZipFile(io.BytesIO(bundled)) as archive:
        for name in archive.namelist():
            path = root / name
            is_same = path.is_file() and (path.samefile(run.job_file) or path.read_bytes() == archive.read(name))
            if not is_same:
                yield name


def _is_data_untouched(run: Run) -> bool:
    return _are_older_than_run(local_data_files(run.job, Path(run.job_file).parent), run)


def _are_older_than_run(paths: list[Path], run: Run) -> bool:
    # Unlike st_mtime, st_ctime also moves when another file is renamed into a file's place.
    return all(path.stat().st_ctime <= run.created_at.timestamp() for path in paths)
