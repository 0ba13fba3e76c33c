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
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.run import Run
from orchestrator.store.base import Store, Value
from orchestrator.store.manifests import upload_files
from orchestrator.store.records import StartingAdapter, Task
from orchestrator.store.run_store import ADAPTER, CODE, MODEL, TASK, USER_CODE, split_key, write_record

if TYPE_CHECKING:
    from orchestrator.data.dataset import Dataset

_PACKAGES = ("orchestrator", "orchestrator_training")
_DECIDING = (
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
_PORTIONS = {"train.micro_batch", "train.precision", "train.activation_checkpointing"}
_WHERE = ("resources.", "image")


def fingerprint(workload: Workload) -> str:
    """Of what decides the result. Where and in what portions the job runs is left out."""
    return hashlib.sha256(json.dumps(deciding_facts(workload), sort_keys=True).encode()).hexdigest()


def work_key(workload: Workload, code: UserCode, job_file: Path, varied: Iterable[str] = ()) -> str:
    """Equal for runs that one would not pay for twice. `varied` are keys that count though they decide no result."""
    # A work folder often holds the job file, whose budget or sweep may have been edited.
    others = UserCode({name: path for name, path in code.files.items() if not path.samefile(job_file)})
    keys = sorted({"train.precision", *(key for key in varied if key in _PORTIONS or key.startswith(_WHERE))})
    facts = deciding_facts(workload.but(code_fingerprint=others.fingerprint))
    # A later release's new keys, at their defaults, must not make finished work look new.
    defaults = {key: field.get_default(call_default_factory=True) for key, field in job_keys().items()}
    chosen = {key: value for key, value in facts.items() if key not in defaults or value != defaults[key]}
    text = json.dumps(chosen, sort_keys=True) + repr(list(map(workload.job.get, keys)))
    return hashlib.sha256(text.encode()).hexdigest()


def deciding_facts(workload: Workload) -> dict[str, Any]:
    """Each under the name that the user knows it by."""
    job, model = workload.job, workload.model
    facts = {key: job.get(key) for key in job_keys() if key.startswith(_DECIDING) and key not in _PORTIONS}
    origins = [(each.name, each.digest) for each in (model, model and model.adapter) if each]
    return {
        **facts,
        "the model": origins,
        "the chat template": (job.chat_template == "plain", workload.template_digest),
        "the data": workload.data_fingerprint,
        "your code": workload.code_fingerprint,
        "the revision": [each.revision for each in (model, model and model.adapter) if each],
    }


def write_bundle(store: Store, run: Run, dataset: "Dataset | None", code: UserCode) -> None:
    workload, model = run.workload, run.workload.model
    adapter = model.adapter if model else None
    store.create()
    values: dict[str, Value] = {CODE: _zipped(_own_code()), **({USER_CODE: _zipped(code.files)} if code.files else {})}
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in (dataset.splits if dataset else {}).items():
            values[split_key(name)] = path = Path(folder, name)
            with path.open("wb") as file:
                file.writelines(rows.as_jsonl())
        store.put_many(values)
    task = Task(
        run_id=run.id,
        job=run.job.changed("output.hub_repo", None) if run.held_back else run.job,
        model=model.name if model else "",
        revision=model.revision if model else None,
        model_in_bundle=bool(model and model.source == "folder" and not run.store_url.startswith("file:")),
        model_digest=model.digest if model else "",
        adapter=StartingAdapter(name=adapter.name, revision=adapter.revision, in_bundle=adapter.source == "folder")
        if adapter
        else None,
        total_steps=workload.total_steps,
        fingerprint=run.fingerprint,
        has_user_code=bool(code.files),
        rewards=code.rewards,
        data_fingerprint=workload.data_fingerprint,
        train_rows=workload.train_rows,
        rehearsal=run.rehearsal,
        contamination=workload.contamination,
        chat_template=workload.chat_template,
        launched_at=run.created_at,
    )
    if task.model_in_bundle:
        upload_files(store, MODEL, model_files(Path(task.model)), 0, run.fingerprint)
    if task.adapter and task.adapter.in_bundle:
        upload_files(store, ADAPTER, model_files(Path(task.adapter.name)), 0, run.fingerprint)
    write_record(store, TASK, task)


def package_folder(package: str) -> Path:
    """Where one of our packages lies. It is found, and not imported."""
    spec = find_spec(package)
    assert spec, f"{package} is part of this distribution"
    return Path(spec.origin or "").parent


def _own_code() -> dict[str, Path]:
    return {
        path.relative_to(root.parent).as_posix(): path
        for root in map(package_folder, _PACKAGES)
        for path in sorted(root.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }


def _zipped(files: dict[str, Path]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, path in files.items():
            archive.write(path, name)
    return buffer.getvalue()
