"""Real tokens a second: our defaults beside bare TRL with its defaults, and with each of its faster settings.

    .venv/bin/python benchmarks/tokens_per_second.py [--gsm8k train.jsonl] [--shape Qwen/Qwen2.5-3B] [--rounds 3]

It runs on the GPU if there is one. Every side trains the same LoRA from the same start, on the same tokens and the same
16 rows in each step, in this process. The sides take turns for some rounds, and each step but the first counts with its
best time, which leaves out a shared host's slow spells and the compiling of kernels. The gradient of the second step is
compared with that of TRL's defaults. Without --gsm8k, random words with like lengths take its place.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", ORCHESTRATE_OFFLINE="1")
sys.path.insert(0, str(Path(__file__).parents[1]))

import datasets
import numpy as np
import torch
import transformers
from accelerate.state import AcceleratorState
from peft import LoraConfig
from transformers.integrations import sdpa_attention
from trl import SFTConfig, SFTTrainer

from orchestrator_providers.local.this_machine import local_offer
from orchestrator_training.trainer import attention, building
from tests.support.random_models import build_random_model, rows_of, spread_lengths
from tests.support.training import Bench

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 4096,
}
BATCH_SIZE, LEARNING_RATE = 16, 2e-4
OURS, DEFAULTS = "ours", "TRL's defaults"
ON_GPU = torch.cuda.is_available()


class Measured(NamedTuple):
    tokens_per_s: float
    step_s: float
    gradient_error: float


class Clock(transformers.TrainerCallback):
    """Gives every side the same adapter, and keeps one gradient and the time at which each step ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        self.trained = [weight for weight in model.parameters() if weight.requires_grad]
        generator = torch.Generator().manual_seed(0)
        for weight in self.trained:
            if weight.any():
                weight.data.copy_(torch.randn(weight.shape, generator=generator) / weight.shape[1] ** 0.5 / 2)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if len(self.ends) == 1:
            self.gradient = torch.cat([weight.grad.flatten().float() for weight in self.trained]).cpu()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def trl_settings() -> dict[str, dict[str, Any]]:
    """TRL's defaults, and the settings that could be its best on this hardware."""
    lean: dict[str, Any] = {"activation_checkpointing": False, "pad_to_multiple_of": None}
    if not ON_GPU:
        rows = {f"micro-batch {size}, not recomputed": lean | {"per_device_train_batch_size": size} for size in (1, 2)}
        return {DEFAULTS: {"pad_to_multiple_of": None}, **rows}
    dtype = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    lean |= {"per_device_train_batch_size": BATCH_SIZE, "model_init_kwargs": {"dtype": dtype}}
    settings = {DEFAULTS: {}, "padded, not recomputed": lean | {"per_device_train_batch_size": 4}}
    if dtype == "bfloat16":
        free = lean | {"padding_free": True, "model_init_kwargs": {"dtype": dtype, "attn_implementation": "varlen"}}
        settings["padding-free"] = free
        if find_spec("liger_kernel"):
            settings["padding-free with Liger"] = free | {"use_liger_kernel": True}
    return settings


def attend_by_positions(module: Any, query: Any, key: Any, value: Any, _mask: Any, **options: Any) -> Any:
    """Stands in for flash-attn2, which TRL would download. torch's variable-length kernel is the same one."""
    positions = options["position_ids"]
    if not hasattr(positions, "rows"):
        starts = (positions[0] == 0).nonzero()[:, 0].tolist()
        lengths = [end - start for start, end in zip(starts, [*starts[1:], positions.shape[1]], strict=True)]
        positions.rows = attention.FlatRows.of(lengths, positions.device)
    return attention._attend_with_flash(query, key, value, positions.rows, options), None


def train_bare(model: Path, dataset: Any, folder: Path, steps: int, settings: dict[str, Any]) -> None:
    transformers.AttentionInterface.register("varlen", attend_by_positions)
    transformers.AttentionInterface.register("sdpa", sdpa_attention.sdpa_attention_forward)
    torch.backends.cuda.enable_cudnn_sdp(True)
    has_bf16 = ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False)
    needed = {
        "max_steps": steps,
        "max_length": None,
        "learning_rate": LEARNING_RATE,
        "gradient_accumulation_steps": BATCH_SIZE // settings.get("per_device_train_batch_size", 8),
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": not ON_GPU,
        "bf16": has_bf16,
        "fp16": ON_GPU and not has_bf16,
    }
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(
        str(model), SFTConfig(str(folder), **needed | settings), train_dataset=dataset, peft_config=lora
    )
    trainer.remove_callback(transformers.PrinterCallback)
    # Liger replaces classes in the model's module, where the other sides would find them.
    modeling = vars(sys.modules[type(trainer.model.get_base_model()).__module__])
    with patch.object(sdpa_attention, "use_gqa_in_sdpa", attention._passes_grouped_keys), patch.dict(modeling):
        trainer.train()


def timed(train: Any, *arguments: Any, **options: Any) -> Clock:
    clock = Clock()
    AcceleratorState._reset_state(reset_partial_state=True)
    with patch.object(transformers.trainer, "DEFAULT_CALLBACKS", [*transformers.trainer.DEFAULT_CALLBACKS, clock]):
        try:
            train(*arguments, **options)
        finally:
            clock.trained = []
            gc.unfreeze()
            gc.collect()
            torch.cuda.empty_cache()
    return clock


def compare(model: Path, rows: list[dict[str, str]], steps: int, rounds: int = 1) -> dict[str, Measured | None]:
    """Measure every side on the rows. One that runs out of memory has None."""
    clocks: dict[str, list[Clock]] = {side: [] for side in (OURS, *trl_settings())}
    made, as_dataset = [], building.as_dataset
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train = {"steps": steps, "warmup": 0, "args": {"train_sampling_strategy": "sequential"}}
        data = {"train": "rows.jsonl", "holdout": 0, "dedupe": "none"}
        bench = Bench(folder, model, "sft", rows[: steps * BATCH_SIZE], train=train, data=data)
        for _ in range(rounds):
            # Bare TRL gets the very tokens and labels that we train on.
            with patch.object(building, "as_dataset", lambda *split: made.append(as_dataset(*split)) or made[0]):
                clocks[OURS].append(timed(bench.train, kill_at=steps, **bench.planned(local_offer())))
            for side, settings in trl_settings().items():
                with suppress(torch.OutOfMemoryError):
                    clocks[side].append(timed(train_bare, model, made[0], folder, steps, settings))
    tokens = sum(map(len, made[0]["input_ids"][BATCH_SIZE:]))
    reference = (clocks[DEFAULTS] or clocks[OURS])[0].gradient

    def measured(side_clocks: list[Clock]) -> Measured:
        seconds = np.diff([clock.ends for clock in side_clocks]).min(axis=0).sum()
        error = (side_clocks[0].gradient - reference).norm() / reference.norm()
        return Measured(tokens / seconds, seconds / (steps - 1), error.item())

    return {side: measured(side_clocks) if side_clocks else None for side, side_clocks in clocks.items()}


def as_table(results: dict[str, Measured | None]) -> list[str]:
    ours = results[OURS]
    lines = ["| Side | Tokens a second | Step, s | Ours over it | Gradient's error |", "| --- " * 5 + "|"]
    for side, result in results.items():
        if result:
            figures = (
                f"{result.tokens_per_s:,.0f} | {result.step_s:.3f} | {ours.tokens_per_s / result.tokens_per_s:.2f}"
            )
            lines.append(f"| {side} | {figures} | {result.gradient_error:.1e} |")
        else:
            lines.append(f"| {side} | out of memory | | | |")
    return lines


def make_datasets(steps: int, gsm8k: Path | None) -> dict[str, list[dict[str, str]]]:
    """GSM8K or rows of like lengths, and rows of very uneven length."""
    count = steps * BATCH_SIZE
    uneven = spread_lengths(count, median=150, sigma=1.1, longest=2048)
    if not gsm8k:
        return {
            "rows as long as GSM8K's": rows_of(spread_lengths(count, 200, 0.3, 576)),
            "uneven rows": rows_of(uneven),
        }
    problems = [json.loads(line) for line in gsm8k.read_text().splitlines()]
    rows = [{"prompt": row["question"], "completion": row["answer"]} for row in problems]
    text = " ".join(row["completion"] for row in rows[count:]).split()
    # In this text a word is about two tokens.
    long_rows = [
        {
            "prompt": " ".join(text[start : start + length // 5]),
            "completion": " ".join(text[-start - length * 3 // 10 :][: length * 3 // 10]),
        }
        for start, length in zip(range(0, len(text), 700), uneven, strict=False)
    ]
    return {"GSM8K": rows[:count], "uneven rows": long_rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--tokenizer", default=SMALL_MODEL, help="for --gsm8k")
    parser.add_argument("--shape", help="the Hub id of the model whose shape is trained; default: a small Llama")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = options.gsm8k and options.tokenizer
        if tokenizer and not options.shape:
            # With the whole vocabulary, the small model's head would be two thirds of it.
            whole = transformers.AutoTokenizer.from_pretrained(tokenizer)
            tokenizer = folder / "tokenizer"
            lines = options.gsm8k.read_text().splitlines()
            whole.train_new_from_iterator(lines, SMALL_LLAMA["vocab_size"]).save_pretrained(tokenizer)
        sizes = {} if options.shape else SMALL_LLAMA
        model = build_random_model(options.shape or SMALL_MODEL, folder / "model", tokenizer, **sizes)
        for title, rows in make_datasets(options.steps, options.gsm8k).items():
            results = compare(model, rows, options.steps, options.rounds)
            print(f"\n{title}", *as_table(results), sep="\n", flush=True)


if __name__ == "__main__":
    main()
