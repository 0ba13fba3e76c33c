"""Writes all that a machine needs to the store: the task, the data, the user's code and our own."""

import hashlib
import io
import json
import tempfile
import zipfile
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.job.spec import job_keys
from orchestrator.job.user_code import UserCode
from orchestrator.model.folder import model_files
from orchestrator.model.lookup import Origin
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.run import Run
from orchestrator.store.base import Store, Value
from orchestrator.store.manifests import upload_files
from orchestrator.store.records import StartingAdapter, Task
from orchestrator.store.run_store import ADAPTER, CODE, MODEL, TASK, USER_CODE, split_key, write_record

if TYPE_CHECKING:
    from orchestrator.data.dataset import Dataset

_PACKAGES = ("orchestrator", "orchestrator_training")
_KEYS_THAT_DECIDE_THE_RESULT = (
    "method",
    "tuning",
    "quantization",
    "engine",
    "lora.",
    "train.",
    "grpo.",
    "evaluation.",
    "command",
    "setup",
    "env",
)
_MEMORY_KEYS = {"train.micro_batch", "train.precision", "train.activation_checkpointing"}
_PLACEMENT_KEYS = ("resources.", "image")


def fingerprint(workload: Workload) -> str:
    """Hash what decides a run's result. Where the job runs and how it saves memory are left out."""
    return hashlib.sha256(json.dumps(deciding_facts(workload), sort_keys=True).encode()).hexdigest()


def work_key(workload: Workload, code: UserCode, job_file: Path, varied: Iterable[str] = ()) -> str:
    """Make a key that is equal for runs that one would not pay for twice.

    `varied` are the job keys that a sweep varies. They count even if they decide no result.
    """
    # A work folder often holds the job file, whose budget or sweep may have been edited.
    other_files = UserCode({name: path for name, path in code.files.items() if not path.samefile(job_file)})
    facts = deciding_facts(workload.but(code_fingerprint=other_files.fingerprint))
    # A later release's new keys, at their defaults, must not make finished work look new.
    defaults = {key: field.get_default(call_default_factory=True) for key, field in job_keys().items()}
    chosen = {key: value for key, value in facts.items() if key not in defaults or value != defaults[key]}
    extra_keys = {key for key in varied if key in _MEMORY_KEYS or key.startswith(_PLACEMENT_KEYS)}
    extra_keys.add("train.precision")
    extra_values = [workload.job.get(key) for key in sorted(extra_keys)]
    text = json.dumps(chosen, sort_keys=True) + repr(extra_values)
    return hashlib.sha256(text.encode()).hexdigest()


def deciding_facts(workload: Workload) -> dict[str, Any]:
    """Gather all that decides a run's result, under the names that the user knows it by."""
    job = workload.job
    models = starting_models(workload)
    keys = [key for key in job_keys() if key.startswith(_KEYS_THAT_DECIDE_THE_RESULT) and key not in _MEMORY_KEYS]
    return {
        **{key: job.get(key) for key in keys},
        "the model": [(model.name, model.digest) for model in models],
        "the chat template": (job.chat_template == "plain", workload.template_digest),
        "the data": workload.data_fingerprint,
        "your code": workload.code_fingerprint,
        "the revision": [model.revision for model in models],
    }


def starting_models(workload: Workload) -> list[Origin]:
    """List the base model and then the adapter that training starts from, as far as the job has them."""
    model = workload.model
    if model is None:
        return []
    if model.adapter is None:
        return [model]
    return [model, model.adapter]


def write_bundle(store: Store, run: Run, dataset: "Dataset | None", code: UserCode) -> None:
    """Upload a run's code, data and any model from a folder, and last of all its task.

    What it has from an earlier run is left to `inherit_weights`.
    """
    store.create()
    values: dict[str, Value] = {CODE: zip_own_code()}
    if code.files:
        values[USER_CODE] = zip_files(code.files)
    splits = dataset.splits if dataset else {}
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in splits.items():
            path = Path(folder, name)
            with path.open("wb") as file:
                file.writelines(rows.as_jsonl())
            values[split_key(name)] = path
        store.put_many(values)
    task = _make_task(run, code)
    model = run.workload.model
    is_inherited = model and model.earlier_run and (model.source == "run" or model.earlier_run.has_base)
    if task.model_in_bundle and not is_inherited:
        upload_files(store, MODEL, model_files(Path(task.model)), 0, run.fingerprint)
    if model and model.adapter and model.adapter.source == "folder":
        upload_files(store, ADAPTER, model_files(Path(model.adapter.name)), 0, run.fingerprint)
    write_record(store, TASK, task)


def _make_task(run: Run, code: UserCode) -> Task:
    workload = run.workload
    model = workload.model
    job = run.job
    if run.held_back:
        job = job.changed("output.hub_repo", None)
    adapter = None
    if model and model.adapter:
        in_bundle = model.adapter.source in {"folder", "run"}
        adapter = StartingAdapter(name=model.adapter.name, revision=model.adapter.revision, in_bundle=in_bundle)
    # The checks knew only the first model's tokenizer. The machine has the one that the earlier run has saved.
    keeps_template = model and model.earlier_run and job.chat_template == "auto"
    return Task(
        run_id=run.id,
        job=job,
        model=model.name if model else "",
        revision=model.revision if model else None,
        model_in_bundle=run.has_model_in_bundle,
        model_digest=model.digest if model else "",
        has_towers=bool(model and model.shape.tensors.towers),
        model_type=model.model_type if model else "",
        adapter=adapter,
        total_steps=workload.total_steps,
        fingerprint=run.fingerprint,
        has_user_code=bool(code.files),
        rewards=code.rewards,
        scorers=code.scorers,
        harness_tasks=code.tasks,
        evaluates=workload.evaluates,
        data_fingerprint=workload.data_fingerprint,
        train_rows=workload.train_rows,
        eval_sources=workload.eval_sources,
        rehearsal=run.rehearsal,
        contamination=workload.contamination,
        chat_template=None if keeps_template else workload.chat_template,
        launched_at=run.created_at,
    )


def package_folder(package: str) -> Path:
    """Find the folder of one of our packages, without importing it."""
    spec = find_spec(package)
    assert spec, f"{package} is part of this distribution"
    return Path(spec.origin or "").parent


def zip_own_code() -> bytes:
    """Zip the packages that a machine runs."""
    files = {
        path.relative_to(root.parent).as_posix(): path
        for root in map(package_folder, _PACKAGES)
        for path in sorted(root.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    return zip_files(files)


def zip_files(files: dict[str, Path]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, path in files.items():
            archive.write(path, name)
    return buffer.getvalue()
