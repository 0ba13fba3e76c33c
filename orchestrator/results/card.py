"""The model card: what the result was made from, how it scored, and what it cost."""

import json
import re
from pathlib import PurePath

from orchestrator.base.wording import dollars
from orchestrator.job.defaults import learning_rate
from orchestrator.store.records import Heartbeat, Task

CARD = "README.md"
ADAPTER_FOLDER = "adapter"
"""Where the adapter goes when the merged model takes the top of the folder."""


def model_card(task: Task, heartbeat: Heartbeat, usd: float, attempts: int) -> str:
    job = task.job
    facts = {"Run": _text(task.run_id), **({"Command": "your own"} if job.command else _training(task, heartbeat))}
    facts["Cost"] = "none: this was a rehearsal" if task.rehearsal else f"{dollars(usd)} at quoted prices"
    facts["Attempts"] = str(attempts)
    lines = [*_metadata(task), f"# {_text(job.name or task.run_id)}", "", "Trained with orchestrate.", ""]
    lines += ["| | |", "| --- | --- |", *(f"| {name} | {value} |" for name, value in facts.items())]
    if (before := heartbeat.scores_before) and (after := heartbeat.scores_after):
        lines += ["", "## Scores", "", "Both models were measured on the same rows, which were not trained on.", ""]
        lines += ["| Score | Before | After |", "| --- | --- | --- |"]
        lines += [f"| {_text(name)} | {before[name]:.4f} | {after[name]:.4f} |" for name in before if name in after]
    if task.contamination:
        lines += ["", "| Questions of | Overlap by 13 words |", "| --- | --- |"]
        lines += [f"| {_text(PurePath(each.name).name)} | {each} |" for each in task.contamination]
    return "\n".join(lines) + "\n"


def as_merged(card: str) -> str:
    """An adapter's card, for the model that it has been merged into."""
    card = card.replace('library_name: "peft"', 'library_name: "transformers"', 1)
    card = card.replace('base_model_relation: "adapter"', 'base_model_relation: "finetune"', 1)
    return f"{card}\nThe adapter is merged into these weights. By itself it is in `{ADAPTER_FOLDER}/`.\n"


def _metadata(task: Task) -> list[str]:
    job, adapter = task.job, task.job.tuning != "full"
    keys: dict[str, object] = {"tags": ["orchestrate"]}
    if not job.command:
        keys = {"library_name": "peft" if adapter else "transformers", "pipeline_tag": "text-generation"}
        keys["tags"] = ["orchestrate", job.engine, job.method]
        # The Hub refuses a base that is not one of its ids.
        if not task.model_digest:
            keys |= {"base_model": task.model, "base_model_relation": "adapter" if adapter else "finetune"}
    return ["---", *(f"{key}: {json.dumps(value)}" for key, value in keys.items()), "---", ""]


def _training(task: Task, heartbeat: Heartbeat) -> dict[str, str]:
    job, summary = task.job, heartbeat.summary
    tuning = {"full": "all weights", "lora": "LoRA", "qlora": f"QLoRA on {job.quantization}"}[job.tuning]
    facts = {
        "Base model": PurePath(task.model).name if task.model_digest else task.model,
        "Base revision": task.revision or task.model_digest or "not pinned",
        "Started from": task.adapter
        and (PurePath(task.adapter.name).name if task.adapter.in_bundle else task.adapter.name),
        "Method": f"{job.method.upper()}, {tuning}" + ("" if job.tuning == "full" else f", rank {job.lora.rank}"),
        "Rewards": job.method == "grpo" and ", ".join(each.rpartition(":")[2] for each in job.grpo.rewards),
        "Steps": f"{summary.step if summary else task.total_steps} of {task.total_steps}",
        "Batch size": job.train.batch_size,
        "Learning rate": f"{learning_rate(job):g}",
        "Seed": str(job.train.seed),
        "Training rows": f"{task.train_rows:,}",
        "Data fingerprint": task.data_fingerprint,
        "Versions": summary and ", ".join(f"{name} {version}" for name, version in summary.versions.items()),
    }
    return {name: _text(str(value)) for name, value in facts.items() if value}


def _text(text: str) -> str:
    """Keeps a name from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|#&~!$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
