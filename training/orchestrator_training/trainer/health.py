"""Signs, in the Trainer's history, that a run is learning nothing."""

import math
from itertools import islice
from typing import Any

from orchestrator_training.trainer.connection import Diverged

SKIPPED_STEPS = 30
"""In fp16 an infinite gradient is routine: the scaler skips that step and halves its scale. This many are not."""
FLAT_STEPS = 50
NO_SPREAD = "all completions of each prompt have had the same reward, so GRPO has had nothing to learn from"
ALL_CUT_OFF = "every completion was cut off, and such are not trained on; raise grpo.max_completion_length"

History = list[dict[str, Any]]


def check_health(history: History, *, fp16: bool, masks_cut_off: bool = False) -> None:
    recent = list(islice((entry for entry in reversed(history) if "loss" in entry), SKIPPED_STEPS))
    step = recent[0]["step"]
    for name, steps in (("loss", 1), ("grad_norm", SKIPPED_STEPS if fp16 else 1)):
        if len(recent) >= steps and not any(math.isfinite(entry.get(name, 0)) for entry in recent[:steps]):
            advice = "try a lower train.learning_rate" + ", or train.precision: bf16" * fp16
            raise Diverged(f"the {name} is {recent[0][name]} at step {step}; {advice}")
    if step == FLAT_STEPS and masks_cut_off and is_all_cut_off(history):
        raise Diverged(f"for {step} steps {ALL_CUT_OFF}")
    if step == FLAT_STEPS and has_no_spread(history):
        raise Diverged(f"for {step} steps {NO_SPREAD}; add a reward that is earned in part, or use a stronger model")


def is_all_cut_off(history: History) -> bool:
    shares = [entry["completions/clipped_ratio"] for entry in history if "completions/clipped_ratio" in entry]
    return bool(shares) and min(shares) == 1


def has_no_spread(history: History) -> bool:
    shares = [entry["frac_reward_zero_std"] for entry in history if "frac_reward_zero_std" in entry]
    return bool(shares) and min(shares) == 1
