"""What `make test-gpu` checks. Each check takes a scratch folder, and gives lines for the report or raises."""

import json
import os
import sys
import traceback
from itertools import product
from pathlib import Path

import orchestrator
from orchestrator.planning.memory.ledger import required_gib
from orchestrator_providers.local.this_machine import local_offer
from tests.support.families import FAMILIES, build_family
from tests.support.jobs import write_rows
from tests.support.processes import end_processes_of
from tests.support.random_models import build_random_model, rows_of, spread_lengths
from tests.support.training import Bench

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 4096}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SMALL_MODELS = {
    "Qwen/Qwen2.5-0.5B": {},
    "mistralai/Mistral-7B-v0.1": {"sliding_window": 96},
    "Qwen/Qwen3-30B-A3B": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "google/gemma-2-9b": {},
}
DENSE, WINDOWED, EXPERTS, PADDED = SMALL_MODELS
# Attention's gradient can differ from run to run only in rows of several blocks of keys.
LENGTHS = spread_lengths(40, median=300, sigma=0.6, longest=900)


def small_bench(folder, method, name=DENSE, *settings, **keys):
    model = build_random_model(name, folder / name, **SMALL | HEADS | SMALL_MODELS[name])
    train = {"steps": 6, "batch_size": 4, "learning_rate": 1e-3, "args": {}}
    if method == "grpo":
        train["args"] = {"mask_truncated_completions": False}
        keys["grpo"] = {"rewards": ["rewards.py:says_is"], "generations": 2, "max_completion_length": 8, "vllm": False}
    job_folder = folder / f"job-{len(list(folder.iterdir()))}"
    return Bench(job_folder, model, method, rows_of(LENGTHS, method), *settings, train=train, **keys)


def precisions():
    offer = local_offer()
    if offer.gpu == "CPU":
        return ["fp32"]
    return ["bf16", "fp16"] if offer.compute_capability >= 8 else ["fp16"]


def resumes(folder, method, tunings=("lora", "qlora", "full"), name=DENSE):
    """Kill each kind of training after a checkpoint, resume it, and compare its weights with an unbroken run's."""
    differing = []
    for tuning, precision in product(tunings, precisions()):
        bench = small_bench(folder, method, name, f"train.precision={precision}", tuning=tuning)
        terms = bench.planned(local_offer()) | {"every": "2 steps", "recomputed_layers": 1}
        whole = bench.train(**terms)
        resumed = bench.train(bench.train(kill_at=4, **terms), **terms)
        assert resumed.steps == [3, 4, 5, 6]
        assert any(whole.history("grad_norm").values()), f"{method} {tuning} {precision} has no gradient"
        distance = resumed.distance(whole)
        yield f"- {tuning}, {precision}: the weights differ by {distance:g}"
        if distance:
            differing.append((tuning, precision))
    assert not differing


def families_resume(folder, names):
    """Do the same for tiny models of the published classes, with each recipe that the CPU's tests have."""
    failed = []
    for name in names:
        model = build_family(name, folder / name, "bfloat16")
        outcomes = []
        for recipe in FAMILIES[name].recipes:
            settings = ("train.steps=4", "evaluation.samples=0", f"lora.targets={recipe.targets}")
            try:
                bench = Bench(
                    folder / "-".join([name, *recipe]), model, recipe.method, None, *settings, tuning=recipe.tuning
                )
                terms = bench.planned(local_offer()) | {"every": "2 steps"}
                whole = bench.train(**terms)
                outcome = f"{bench.train(bench.train(kill_at=3, **terms), **terms).distance(whole):g}"
            except Exception as error:
                traceback.print_exc()
                outcome = repr(error)[:200]
            outcomes.append(f"{' '.join(recipe)}: {outcome}")
            if outcome != "0":
                failed.append((name, recipe))
        yield f"- {name}: the weights differ by {'; '.join(outcomes)}"
    assert not failed


def gradients(folder):
    """Compare a step's gradient, as planned and with a T4's kernels, with that of one row at a time in fp32."""
    from unittest.mock import patch

    import torch
    from transformers import Trainer

    from orchestrator_training.trainer.attention import flash_agrees

    if "bf16" in precisions():
        agreeing = [width for width in (64, 96, 128, 256) if flash_agrees(torch.device("cuda"), torch.bfloat16, width)]
        yield f"- The variable-length kernel is used for heads of width {agreeing}"
        assert {64, 96, 128} <= set(agreeing)
    seen = []

    def record(trainer, model):
        trainer.accelerator.unscale_gradients()
        seen.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]))
        return seen[-1].norm()

    for name, tuning, method in [(DENSE, "full", "sft"), (DENSE, "qlora", "dpo"), (WINDOWED, "lora", "sft")]:
        bench = small_bench(folder, method, name, tuning=tuning)
        planned = bench.planned(local_offer())
        plain = planned | {"flattened": False, "micro_batch_tokens": 0, "micro_batch": 1}
        sides = {"one row at a time": plain, "as planned": planned, "without flash attention": planned}
        with patch.object(Trainer, "_clip_grad_norm", record):
            bench.train(kill_at=1, **plain | {"precision": "fp32"})
            errors = {}
            for side, terms in sides.items():
                torch.backends.cuda.enable_flash_sdp(side != "without flash attention")
                bench.train(kill_at=1, **terms)
                errors[side] = ((seen.pop() - seen[0]).norm() / seen[0].norm()).item()
        torch.backends.cuda.enable_flash_sdp(True)
        assert seen[0].norm() > 1e-3
        seen.clear()
        yield f"- {name}, {method}, {tuning}: " + ", ".join(f"{side} {error:.1e}" for side, error in errors.items())
        assert max(errors.values()) < 2 * errors["one row at a time"] + 1e-4


def launched(folder, name, sizes, lengths, keys, **drills):
    """Run a job on this computer through the controller and the agent."""
    os.environ["ORCHESTRATE_HOME"] = str(folder / "home")
    model = build_random_model(name, folder / "model", **sizes)
    write_rows(folder / "rows.jsonl", rows_of(lengths))
    job = {"model": str(model), "data": {"train": "rows.jsonl"}, "resources": {"providers": "local"}, **keys}
    (folder / "job.yaml").write_text(json.dumps(job | {"output": {"dir": "out"}}))
    try:
        run = orchestrator.wait(orchestrator.launch(folder / "job.yaml", **drills).id)
    finally:
        end_processes_of(folder / "home")
    lines = [f"- {event.text}" for event in run.events]
    assert run.state == "succeeded", [*lines, run.attempts[-1].evidence]
    assert (folder / "out" / "adapter_model.safetensors").exists()
    return run, lines


def launch_through_a_kill(folder):
    """Launch a job, and kill its machine without notice."""
    keys = {"train": {"steps": 8, "batch_size": 4}, "checkpoint": {"every": "2 steps"}}
    run, lines = launched(folder, DENSE, SMALL | HEADS, LENGTHS, keys, kill_at=[5])
    assert run.attempts[-1].resumed_from > 0
    return lines


def repair_of_out_of_memory(folder):
    """Give a job less of the GPU than its plan counts on, and see it go on with leaner settings."""
    keys = {"train": {"steps": 2, "batch_size": 8}}
    share = 3.5 / local_offer().vram_gib
    keys["env"] = {"PYTORCH_ALLOC_CONF": f"expandable_segments:True,per_process_memory_fraction:{share:.3f}"}
    run, lines = launched(folder, DENSE, {"num_hidden_layers": 8}, [1024] * 18, keys)
    assert run.attempts[0].end_reason == "cuda_out_of_memory", lines
    return lines


def peaks_and_steps(folder, cases=None, **sizes):
    """Hold the ledger to the real peaks, reserved memory included, and set predicted steps beside measured ones."""
    import gpu_peaks

    offer = local_offer()
    peaks = {}
    for listed in cases or gpu_peaks.CASES:
        case = listed if listed.precision in precisions() else listed._replace(precision=precisions()[0])
        if required_gib(case.step()) < offer.vram_gib:
            peaks[case] = gpu_peaks.measure(case, folder, **sizes)
    yield from gpu_peaks.as_table(peaks, offer)
    for case, peak in peaks.items():
        assert peak.reserved_gib + peak.context_gib < required_gib(case.step()), case


def speed(folder, steps=6, rounds=2, **sizes):
    """Compare our defaults with bare TRL, on the larger of two models that TRL's fastest settings can hold."""
    import tokens_per_second

    name = "Qwen/Qwen2.5-3B" if local_offer().vram_gib > 40 and not sizes else DENSE
    model = build_random_model(name, folder / name, **sizes)
    for title, rows in tokens_per_second.make_datasets(steps, None).items():
        results = tokens_per_second.compare(model, rows, steps, rounds)
        yield from [f"{name}, {title}:", "", *tokens_per_second.as_table(results), ""]
        ours = results.pop(tokens_per_second.OURS)
        assert ours.gradient_error < 2 * max(result.gradient_error for result in results.values() if result) + 1e-4
