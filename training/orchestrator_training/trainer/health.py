"""Finds the signs, in the Trainer's history, that a run is learning nothing."""

import math
from itertools import islice
from typing import Any

from orchestrator_training.trainer.errors import Diverged

SKIPPED_STEPS = 30
"""In fp16 an infinite gradient is routine: the scaler skips that step and halves its scale. This many are not."""
FLAT_STEPS = 50
"""A GRPO run that has had nothing to learn from in this many first steps is ended."""
NO_SPREAD = "all completions of each prompt have had the same reward, so GRPO has had nothing to learn from"
ALL_CUT_OFF = "every completion was cut off, and such are not trained on; raise grpo.max_completion_length"

History = list[dict[str, Any]]


def check_health(history: History, *, fp16: bool, masks_cut_off: bool = False) -> None:
    """Raise `Diverged` if the loss or the gradient is no longer finite, or if GRPO has nothing to learn from."""
    step_entries = (entry for entry in reversed(history) if "loss" in entry)
    recent = list(islice(step_entries, SKIPPED_STEPS))
    step = recent[0]["step"]
    bad_steps_that_end = {"loss": 1, "grad_norm": SKIPPED_STEPS if fp16 else 1}
    for name, steps in bad_steps_that_end.items():
        if len(recent) >= steps and not any(math.isfinite(entry.get(name, 0)) for entry in recent[:steps]):
            advice = "try a lower train.learning_rate"
            if fp16:
                advice += ", or train.precision: bf16"
            raise Diverged(f"the {name} is {recent[0][name]} at step {step}; {advice}")
    if step != FLAT_STEPS:
        return
    if masks_cut_off and is_all_cut_off(history):
        raise Diverged(f"for {step} steps {ALL_CUT_OFF}", had_nothing_to_learn=True)
    if has_no_spread(history):
        advice = "add a reward that is earned in part, or use a stronger model"
        raise Diverged(f"for {step} steps {NO_SPREAD}; {advice}", had_nothing_to_learn=True)


def is_all_cut_off(history: History) -> bool:
    """Whether every completion so far has reached the limit on its length."""
    return _is_always_one(history, "completions/clipped_ratio")


def has_no_spread(history: History) -> bool:
    """Whether, for every prompt so far, all completions have had the same reward."""
    return _is_always_one(history, "frac_reward_zero_std")


def _is_always_one(history: History, name: str) -> bool:
    shares = [entry[name] for entry in history if name in entry]
    return bool(shares) and min(shares) == 1
