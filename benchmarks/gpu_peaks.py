"""Measures the real trainer's peak memory and step time, beside the ledger's and the speed model's figures.

`make test-gpu` runs the cases that the card can hold.
"""

import gc
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.catalog.offer import Offer
from orchestrator.job.spec import Job
from orchestrator.model.lookup import known_configs
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.ledger import required_gib
from orchestrator.planning.memory.parameters import GIB
from orchestrator.planning.memory.step import StepMemory
from orchestrator.planning.placement.fit import Fit
from orchestrator.planning.placement.lengths import Lengths
from orchestrator.planning.placement.speed import step_seconds

STEPS = 4


class Case(NamedTuple):
    model: str
    method: str = "sft"
    tuning: str = "lora"
    length: int = 1024
    rows: int = 2
    """In a micro-batch. A step has two micro-batches."""
    recomputed: int = 0
    precision: str = "bf16"
    flattened: bool = True

    def __str__(self) -> str:
        words = [self.model.rpartition("/")[2], self.method, self.tuning, self.precision, f"{self.rows}x{self.length}"]
        return " ".join([*words, f"{self.recomputed}-recomputed", "flat" if self.flattened else "padded"])

    @property
    def tokens(self) -> int:
        return self.rows * self.length * (2 if self.method == "dpo" else 1)

    def keys(self) -> dict[str, Any]:
        train = {"steps": STEPS, "batch_size": 2 * self.rows, "max_length": self.length, "precision": self.precision}
        keys = {"tuning": self.tuning, "evaluation": {"samples": 0}}
        if self.method == "grpo":
            # Half of each row is generated.
            train |= {"max_length": self.length // 2, "args": {"mask_truncated_completions": False}}
            grpo = {"rewards": ["rewards.py:says_is"], "generations": 2, "max_completion_length": self.length // 2}
            return keys | {"train": train, "grpo": grpo | {"vllm": False}}
        return keys | {"train": train}

    def step(self) -> StepMemory:
        return StepMemory(
            Job.model_validate(self.keys() | {"method": self.method}),
            Shape.from_config(known_configs()[self.model]),
            self.rows,
            self.precision,
            padded=True,
            flattened=self.flattened,
            token_budget=0 if self.method == "grpo" else self.tokens,
            recomputed_layers=self.recomputed,
        )

    def predicted_step_s(self, offer: Offer) -> float:
        step = self.step()
        layout = {"flattened": self.flattened, "micro_batch_tokens": step.token_budget}
        fit = Fit(self.rows, self.precision, 0, recomputed_layers=self.recomputed, **layout)
        lengths = Lengths(mean=step.job.max_length * (2 if self.method == "dpo" else 1))
        return step_seconds(step.job, step.shape, lengths, offer, fit)


SMALL, MEDIUM, LARGE = "Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-3B", "meta-llama/Llama-3.1-8B"
CASES = [
    Case(SMALL, length=512, rows=4),
    Case(SMALL, length=2048, rows=8),
    Case(SMALL, tuning="qlora", length=256),
    Case(SMALL, tuning="full", length=2048, rows=1, recomputed=12),
    Case(SMALL, length=512, recomputed=24, flattened=False),
    Case(SMALL, method="dpo", length=256),
    Case(SMALL, method="grpo", length=64, rows=4),
    Case(MEDIUM, length=512),
    Case(MEDIUM, length=2048, rows=8, recomputed=36, precision="fp16"),
    Case(MEDIUM, length=2048, rows=4, recomputed=36, flattened=False),
    Case(MEDIUM, tuning="full", length=2048, rows=2, recomputed=36),
    Case(MEDIUM, method="dpo", tuning="qlora", length=2048, rows=1, recomputed=36),
    Case(MEDIUM, method="grpo", tuning="qlora", length=32, rows=8),
    Case(LARGE, length=512, rows=8),
    Case(LARGE, length=8192, rows=1, recomputed=32),
    Case(LARGE, tuning="qlora", length=2048, rows=1, recomputed=32),
    Case(LARGE, tuning="qlora", length=512, rows=8),
]


class Peak(NamedTuple):
    allocated_gib: float
    reserved_gib: float
    context_gib: float
    """What the process holds on the GPU beside torch's memory."""
    step_s: float


def measure(case: Case, models: Path, **sizes: Any) -> Peak:
    """Evaluate and then train four steps, on rows that all have the greatest length and are trained throughout."""
    import torch

    from tests.support.random_models import build_random_model, rows_of
    from tests.support.training import Bench

    model = build_random_model(case.model, models / case.model, **sizes)
    count = 2 * case.rows * (STEPS + 1)
    # Rows that are to be padded must differ in length.
    lengths = [case.length - (0 if case.flattened else number % 2) for number in range(count)]
    if case.method == "grpo":
        rows = rows_of([case.length // 2 - 4] * count, "grpo", prompt_share=1)
    else:
        rows = rows_of(lengths, case.method, prompt_share=0)
    terms = {
        "on_cpu": not torch.cuda.is_available(),
        "precision": case.precision,
        "micro_batch": case.rows,
        "micro_batch_tokens": 0 if case.method == "grpo" else case.tokens,
        "flattened": case.flattened,
        "recomputed_layers": case.recomputed,
        "activation_checkpointing": case.recomputed > 0,
    }
    with tempfile.TemporaryDirectory() as folder:
        data = {"train": "rows.jsonl", "holdout": 1 / (STEPS + 1), "dedupe": "none"}
        bench = Bench(Path(folder), model, case.method, rows, data=data, **case.keys())
        gc.unfreeze()
        gc.collect()
        if not terms["on_cpu"]:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        steps = bench.train(kill_at=STEPS, **terms).of_kind("stepped")
    context = 0
    if not terms["on_cpu"]:
        free, total = torch.cuda.mem_get_info()
        context = total - free - torch.cuda.memory_reserved()
    figures = torch.cuda.max_memory_reserved() / GIB, context / GIB, min(step.seconds for step in steps[1:])
    return Peak(steps[-1].peak_gib, *(round(figure, 3) for figure in figures))


def as_table(peaks: dict[Case, Peak], offer: Offer) -> list[str]:
    lines = ["| Case | Tensors, GiB | Ledger | Taken of the GPU | Required | Step, s | Predicted |", "| --- " * 7 + "|"]
    for case, peak in peaks.items():
        step = case.step()
        tensors = f"{peak.allocated_gib:.2f} | {step.peak() / GIB / peak.allocated_gib - 1:+.1%}"
        taken = f"{peak.reserved_gib + peak.context_gib:.2f} | {required_gib(step):.2f}"
        predicted_s = case.predicted_step_s(offer)
        lines.append(f"| {case} | {tensors} | {taken} | {peak.step_s:.3f} | {predicted_s:.3f} |")
    return lines
