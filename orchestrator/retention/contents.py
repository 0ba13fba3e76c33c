"""Sorts the keys of a run's store, and chooses those that go. No I/O."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from orchestrator.run.run import Run
from orchestrator.store.manifests import MANIFEST
from orchestrator.store.run_store import ANNOUNCED, EXAMPLES, TASK, handover_key

Kind = Literal["checkpoints", "results", "models", "data", "code", "logs", "records", "other"]
"""`models` are those that a run starts from. `other` is not ours, and is never deleted."""

_KINDS: tuple[tuple[Kind, str], ...] = (
    # A service that takes keys for paths would follow these out of the run's folder.
    ("other", r"(.*/)?\.{0,2}(/.*)?$"),
    ("checkpoints", r"attempts/\d+/checkpoints/"),
    ("results", r"attempts/\d+/(result|merged|best|gguf|unfinished)/"),
    ("logs", r"attempts/\d+/(logs|metrics)/"),
    ("models", r"bundle/(model|adapter|evaluated)/"),
    ("records", rf"attempts/\d+/|control/|({ANNOUNCED}|{TASK}|{EXAMPLES})$"),
    ("data", r"bundle/[^/]+\.jsonl$"),
    ("code", r"bundle/"),
)
_PATTERN = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS), re.DOTALL)
_WEIGHTS = re.compile(r"(\.(safetensors|pt|pth|ckpt|distcp|gguf|onnx|npz|h5|keras|msgpack)|model[^/]*\.bin)$")
_NUMBERED_CONTROL = re.compile(r"control/[^/]+/\d{6}\.json")


def kind_of(key: str) -> Kind:
    match = _PATTERN.match(key)
    return next((kind for kind, _ in _KINDS if match and match[kind] is not None), "other")


def keys_to_remove(run: Run, keys: Collection[str]) -> set[str]:
    """Choose all of a run's keys but its record, and the control record that tells any machine to stop."""
    controls = (key for key in keys if key.startswith(f"control/{run.term}/") and _NUMBERED_CONTROL.fullmatch(key))
    kept = {handover_key(run.term), max(controls, default=""), ANNOUNCED}
    return {key for key in keys if kind_of(key) != "other" and key not in kept}


def keys_to_expire(run: Run, keys: Collection[str]) -> set[str]:
    """Choose a run's checkpoints and data. The model that it started from stays, since an adapter needs its base."""
    kinds = {"checkpoints", "data"}
    if run.workload.evaluates:
        # An evaluation has only copies, and has made nothing that needs them.
        kinds.add("models")
    return {key for key in keys if kind_of(key) in kinds}


def has_weights_only_in_checkpoints(run: Run, sizes: Mapping[str, int]) -> bool:
    """Tell whether a user's own command has saved weights that its result lacks.

    In place of an empty output folder, the agent keeps only as much of the checkpoint folder as fits its limit.
    """
    saved: Counter[str] = Counter()
    rescued_bytes = 0
    for key in filter(_WEIGHTS.search, sizes if run.job.command else ()):
        folder, _, name = key.partition("/files/")
        if kind_of(key) == "checkpoints":
            saved[folder] += sizes[key]
        elif folder.endswith("/result") and name.startswith("checkpoint/"):
            rescued_bytes += sizes[key]
        elif folder.endswith("/result"):
            return False
    return bool(saved) and rescued_bytes < saved[max(saved)]


def manifests_among(keys: Iterable[str]) -> set[str]:
    """Choose the keys that say that other files are whole. A user's own manifest.json lies under files/."""
    return {key for key in keys if key == TASK or (key.endswith(f"/{MANIFEST}") and "/files/" not in key)}
