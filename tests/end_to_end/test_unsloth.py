"""Unsloth in its own environment. On a CPU it does SFT without quantization, and none of its GPU kernels run."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import orchestrator
from tests.support.chat_models import TOOLS, assistant, call, chat_model, user
from tests.support.jobs import write_job
from tests.support.processes import orchestrate_json
from tests.support.training import Bench

ROOT = Path(__file__).parents[2]
UNSLOTH = ("--set", "engine=unsloth", "--set", "resources.providers=local")


@pytest.mark.training
@pytest.mark.skipif("ORCHESTRATE_UNSLOTH_PYTHON" not in os.environ, reason="`make test-unsloth` runs it")
@pytest.mark.parametrize(
    ("setting", "weights"),
    [
        ("tuning=lora", "adapter_model"),
        ("tuning=full", "model"),
        ("lora={dora: true, rslora: true, train_fully: [norm, lm_head]}", "adapter_model"),
    ],
)
def test_unsloth_trains_and_resumes_bit_for_bit(job, setting, weights):
    results = []
    for drills in ((), ("--preempt-at", 3, "--kill-at", 11)):
        run = orchestrate_json("launch", job, *UNSLOTH, "--set", setting, *drills)
        results.append((job.parent / "out" / f"{weights}.safetensors").read_bytes())
    assert [each["resumed_from"] for each in run["attempts"]] == [0, 3, 8]
    assert (results[0] == results[1], run["eval_loss_after"] < run["eval_loss_before"]) == (True, True)
    assert "unsloth 20" in (job.parent / "out" / "README.md").read_text()


@pytest.mark.training
@pytest.mark.skipif("ORCHESTRATE_UNSLOTH_PYTHON" not in os.environ, reason="`make test-unsloth` runs it")
def test_both_engines_train_the_same_tokens_and_deliver_the_same_end_token(tmp_path):
    model = chat_model(tmp_path / "model", "qwen3", weights=True)
    turns = [user("a"), assistant("x", weight=0), user("b"), call(reasoning="t"), user("c")]
    rows = [{"messages": [*turns, assistant(f"{n}", reasoning="u")], "tools": TOOLS} for n in range(10)]
    job, found = write_job(tmp_path, "train: {steps: 2, batch_size: 2}\noutput: {dir: out}", model, rows), []
    for engine in ("trl", "unsloth"):
        run = orchestrate_json("launch", job, *UNSLOTH, "--set", f"engine={engine}")
        first_loss = next(entry["loss"] for entry in orchestrator.metrics(run["id"]) if entry["step"] == 1)
        files = [(tmp_path / "out" / name).read_text() for name in ("generation_config.json", "chat_template.jinja")]
        found.append((pytest.approx([run["eval_loss_before"], first_loss], rel=1e-4), files))
        assert "lm_head" in (tmp_path / "out" / "adapter_config.json").read_text()
    assert (found[0][0].expected, found[0][1]) == found[1]


@pytest.mark.training
@pytest.mark.skipif("ORCHESTRATE_UNSLOTH_PYTHON" not in os.environ, reason="`make test-unsloth` runs it")
@pytest.mark.parametrize("vllm", [False, True])
def test_unsloths_rewrite_of_grpo_keeps_our_batches_and_our_methods(tmp_path, tiny_model, vllm):
    settings = ("train.batch_size=8", "grpo.generations=8", "train.learning_rate=5e-6", "train.warmup=2 steps")
    spec = Bench(tmp_path, tiny_model, "grpo", None, *settings).prepared(micro_batch=2).spec
    spec = spec.but(assignment=spec.assignment.but(vllm=vllm))
    (tmp_path / "spec.json").write_text(spec.model_dump_json())
    paths = os.pathsep.join(map(str, (os.environ["PYTHONPATH"], ROOT, ROOT / "training")))
    command = [os.environ["ORCHESTRATE_UNSLOTH_PYTHON"], "-m", "tests.support.unsloth_grpo", "spec.json"]
    environment = os.environ | {"PYTHONPATH": paths, "UNSLOTH_DISABLE_STATISTICS": "1"}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    built = json.loads(ended.stdout.splitlines()[-1])
    assert "UnslothGRPOTrainer" in built["classes"]
    assert all(module.startswith("orchestrator_training.") for module in built["hooks"])
    ours = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "generation_batch_size": 8,
        "num_generations": 8,
        "max_completion_length": 4,
        "learning_rate": 5e-6,
        "warmup_steps": 2,
        "weight_decay": 0,
        "seed": 0,
        "use_vllm": vllm,
    }
    trls = {"loss_type": "dapo", "beta": 0}
    assert {name: built["settings"][name] for name in ours | trls} == ours | trls
    if vllm:
        assert built["adapters"] == ["the adapter"], "without it, the evaluation would score the base model"
        assert built["stops"] == [json.loads((tiny_model / "config.json").read_text())["eos_token_id"]]


def test_what_unsloth_cannot_do_on_a_cpu_is_refused_and_a_rehearsal_says_that_it_uses_trl(job):
    with pytest.raises(orchestrator.NoOffer, match="on a CPU, Unsloth does SFT without quantization only"):
        orchestrator.launch(job, ["engine=unsloth", "tuning=qlora", "resources.providers=local"])
    assert "trains with TRL" in " ".join(orchestrator.dry_run(job, ["engine=unsloth"], rehearse=True).plan.notes)
