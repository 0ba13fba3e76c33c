"""The model card: what the result was made from, how it scored, what it cost, and how to use it."""

import json
import re
from pathlib import PurePath

from orchestrator.base.wording import dollars
from orchestrator.job.defaults import learning_rate
from orchestrator.job.gguf import USUAL_GGUF
from orchestrator.results.converting import GGUF_FOLDER, MODELFILE, gguf_name
from orchestrator.store.records import Heartbeat, Task

CARD = "README.md"
ADAPTER_FOLDER = "adapter"
"""Where the adapter goes when the merged model takes the top of the folder."""

_TASKS_ARE_NOT_HELD_OUT = (
    "That does not hold for the tasks of lm-evaluation-harness, whose questions may be in the training data. "
    "Each was scored on at most its first {rows:,}."
)
_LOADING = """
## Use

Run these in the folder that holds this card. The tokenizer has the chat template of the training.

```python
{imports}
tokenizer = AutoTokenizer.from_pretrained(".")
{model}
messages = [{{"role": "user", "content": "Hello"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=200)[0]))
```

{serving}
"""
_WHOLE_MODEL = _LOADING.format(
    imports="from transformers import AutoModelForCausalLM, AutoTokenizer\n",
    model='model = AutoModelForCausalLM.from_pretrained(".")',
    serving="To serve it with vLLM:\n\n```sh\nvllm serve . --host 127.0.0.1\n```",
)
_SERVING_AN_ADAPTER = """\
To serve it with vLLM, save the merged model:

```python
model.save_pretrained("merged")
tokenizer.save_pretrained("merged")
```

```sh
vllm serve merged --host 127.0.0.1
```"""
_ADAPTER = _LOADING.format(
    imports="from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer, GenerationConfig\n",
    model="""\
model = AutoPeftModelForCausalLM.from_pretrained(".").merge_and_unload()
model.generation_config = GenerationConfig.from_pretrained(".")  # the stop tokens of the training""",
    serving=_SERVING_AN_ADAPTER,
)
# AutoModelForCausalLM refuses some multimodal models, and drops the towers of others.
_WHOLE_WITH_TOWERS = _WHOLE_MODEL.replace("AutoModelForCausalLM", "AutoModelForImageTextToText")
_ADAPTER_WITH_TOWERS = _LOADING.format(
    imports="""\
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
""",
    model="""\
config = PeftConfig.from_pretrained(".")
base = AutoModelForImageTextToText.from_pretrained(config.base_model_name_or_path, revision=config.revision)
model = PeftModel.from_pretrained(base, ".").merge_and_unload()
model.generation_config = GenerationConfig.from_pretrained(".")  # the stop tokens of the training""",
    serving=_SERVING_AN_ADAPTER.replace("vllm serve", "cp *processor_config.json merged\nvllm serve"),
)
_RUNNING = """
To run it with llama.cpp or Ollama:

```sh
{export}llama-server --jinja --model {model}
ollama create {run} --file {modelfile} && ollama run {run}
```

Where it was launched, `orchestrate serve {run}` starts a server with the OpenAI API.
"""


def model_card(task: Task, heartbeat: Heartbeat, usd: float, attempts: int) -> str:
    """Write a result's README.md, from its task and its last heartbeat."""
    job = task.job
    facts = {"Run": _escape(task.run_id)}
    if job.command:
        facts["Command"] = "your own"
    else:
        facts |= _training_facts(task, heartbeat)
    facts["Cost"] = "none: this was a rehearsal" if task.rehearsal else f"{dollars(usd)} at quoted prices"
    facts["Attempts"] = str(attempts)
    lines = [*_front_matter(task), f"# {_escape(job.name or task.run_id)}", "", "Trained with orchestrate.", ""]
    lines += ["| | |", "| --- | --- |", *(f"| {name} | {value} |" for name, value in facts.items())]
    before = heartbeat.scores_before
    after = heartbeat.scores_after
    if before and after:
        rows = "Both models were measured on the same rows, which were not trained on."
        if job.evaluation.tasks:
            rows = f"{rows} {_TASKS_ARE_NOT_HELD_OUT.format(rows=job.evaluation.task_rows)}"
        lines += ["", "## Scores", "", rows, ""]
        lines += ["| Score | Before | After | 95% intervals |", "| --- | --- | --- | --- |"]
        lines += [
            f"| {_escape(name)} | {before[name]:.4f} | {after[name]:.4f} | {_intervals(heartbeat, name)} |"
            for name in before
            if name in after
        ]
    if task.contamination:
        lines += ["", "| Questions of | Overlap by 13 words |", "| --- | --- |"]
        lines += [f"| {_escape(PurePath(overlap.name).name)} | {overlap} |" for overlap in task.contamination]
    card = "\n".join(lines) + "\n"
    if job.command:
        return card
    whole, adapter = (_WHOLE_WITH_TOWERS, _ADAPTER_WITH_TOWERS) if task.has_towers else (_WHOLE_MODEL, _ADAPTER)
    return card + (whole if job.tuning == "full" else adapter) + _how_to_run(task)


def _how_to_run(task: Task) -> str:
    quantization = task.job.output.gguf
    export = "" if quantization else f"orchestrate export gguf {task.run_id} --to {GGUF_FOLDER}\n"
    model = f"{GGUF_FOLDER}/{gguf_name(quantization or USUAL_GGUF)}"
    return _RUNNING.format(run=task.run_id, export=export, model=model, modelfile=f"{GGUF_FOLDER}/{MODELFILE}")


def as_merged(card: str) -> str:
    """Rewrite an adapter's card for the model that it has been merged into."""
    card = card.replace('library_name: "peft"', 'library_name: "transformers"', 1)
    card = card.replace('base_model_relation: "adapter"', 'base_model_relation: "finetune"', 1)
    card = card.replace(_ADAPTER, _WHOLE_MODEL, 1).replace(_ADAPTER_WITH_TOWERS, _WHOLE_WITH_TOWERS, 1)
    return f"{card}\nThe adapter is merged into these weights. By itself it is in `{ADAPTER_FOLDER}/`.\n"


def _intervals(heartbeat: Heartbeat, name: str) -> str:
    summary = heartbeat.summary
    both = [summary.intervals_before.get(name), summary.intervals_after.get(name)] if summary else []
    return ", ".join(f"{interval[0]:.3g} to {interval[1]:.3g}" for interval in both if interval)


def _front_matter(task: Task) -> list[str]:
    job = task.job
    is_adapter = job.tuning != "full"
    keys: dict[str, object] = {}
    if job.command:
        keys["tags"] = ["orchestrate"]
    else:
        keys["library_name"] = "peft" if is_adapter else "transformers"
        keys["pipeline_tag"] = "text-generation"
        keys["tags"] = ["orchestrate", job.engine, job.method]
        # The Hub refuses a base that is not one of its ids.
        if not task.model_digest:
            keys["base_model"] = task.model
            keys["base_model_relation"] = "adapter" if is_adapter else "finetune"
    return ["---", *(f"{key}: {json.dumps(value)}" for key, value in keys.items()), "---", ""]


def _training_facts(task: Task, heartbeat: Heartbeat) -> dict[str, str]:
    job = task.job
    summary = heartbeat.summary
    facts = {
        "Base model": PurePath(task.model).name if task.model_digest else task.model,
        "Base revision": task.revision or task.model_digest or "not pinned",
    }
    if task.adapter:
        facts["Started from"] = PurePath(task.adapter.name).name if task.adapter.in_bundle else task.adapter.name
    tuning = {
        "full": "all weights",
        "lora": f"LoRA, rank {job.lora.rank}",
        "qlora": f"QLoRA on {job.quantization}, rank {job.lora.rank}",
    }
    facts["Method"] = f"{job.method.upper()}, {tuning[job.tuning]}"
    if job.method == "grpo":
        facts["Rewards"] = ", ".join(reward.rpartition(":")[2] for reward in job.grpo.rewards)
    steps_done = summary.step if summary else task.total_steps
    facts |= {
        "Steps": f"{steps_done} of {task.total_steps}",
        "Batch size": str(job.train.batch_size),
        "Learning rate": f"{learning_rate(job):g}",
        "Seed": str(job.train.seed),
        "Training rows": f"{task.train_rows:,}",
        "Data fingerprint": task.data_fingerprint,
    }
    if summary:
        facts["Versions"] = ", ".join(f"{name} {version}" for name, version in summary.versions.items())
    return {name: _escape(value) for name, value in facts.items() if value}


def _escape(text: str) -> str:
    """Keep a name from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|#&~!$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
