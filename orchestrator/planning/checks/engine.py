"""Whether the engine's pinned libraries can load the job's model, and have the packages that its settings need."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from orchestrator.base.errors import quoted
from orchestrator.base.wording import closest, listed
from orchestrator.job.document import Key
from orchestrator.job.load import JobFile
from orchestrator.job.trackers import named_trackers
from orchestrator.job.user_code import UserCode
from orchestrator.model.lookup import Model
from orchestrator.model.support import EngineSupport, ModelSupport, engine_support
from orchestrator.planning.checks.finding import Finding, error, warning

_ARGS = ("train", "args")
_LOADING = (*_ARGS, "model_init_kwargs")
_ATTENTION = (*_LOADING, "attn_implementation")
_FLASH_PACKAGES = {
    "flash_attention_2": "flash-attn",
    "flash_attention_3": "flash-attn-3",
    "flash_attention_4": "flash-attn-4",
}
# The agent installs the other trackers.
_TRACKER_PACKAGES = {
    "azure_ml": "azureml-core",
    "dagshub": "dagshub",
    "flyte": "flytekit",
    "kubeflow": "kubeflow",
    "neptune": "neptune",
}
_REQUIREMENTS_FILE = re.compile(r"(.*requirements.*\.(txt|in)|pyproject\.toml|setup\.(py|cfg))")


def check_engine(source: JobFile, model: Model, code: UserCode) -> Iterator[Finding]:
    """Find what would stop the trainer as it loads the model, or at its first step."""
    yield from _EngineCheck(source, model, code).findings()


@dataclass(frozen=True)
class _EngineCheck:
    """Holds one job against its engine's table."""

    source: JobFile
    model: Model
    code: UserCode

    def findings(self) -> Iterator[Finding]:
        yield from self._check_type()
        yield from self._check_attention()
        yield from self._check_layers()
        yield from self._check_packages()
        yield from self._check_trackers()

    def _check_type(self) -> Iterator[Finding]:
        model_type = self.model.model_type
        if not model_type or self._support or self._runs_own_code or self._installs("transformers"):
            return
        if model_type in self._engine.models:
            problem = f"is of the type {model_type}, which is not a decoder that can be trained on text"
            yield error(self.source.mistake("model", problem, "name a causal language model"))
            return
        if engine_support("trl").models.get(model_type):
            fix = "write engine: trl"
        elif self.model.has_own_code:
            fix = "if you trust the code that comes with it, set train.args.trust_remote_code: true"
        else:
            fix = "name another model, or a copy of this one that was converted for transformers"
        pinned = f"transformers {self._engine.transformers}"
        problem = f"is of the type {model_type}, which the {self.source.job.engine} engine's {pinned} can't train"
        yield self._unless_elsewhere("model", problem, fix)

    def _check_attention(self) -> Iterator[Finding]:
        given = self._loading.get("attn_implementation")
        # A model with towers may be given one for each of its parts.
        for attention in given.values() if isinstance(given, dict) else [given]:
            if attention not in (None, "eager"):
                yield from self._check_one_attention(str(attention), None if isinstance(given, dict) else self._support)

    def _check_one_attention(self, attention: str, support: ModelSupport | None) -> Iterator[Finding]:
        names = ["eager", "sdpa", "flex_attention", *self._engine.hub_kernels]
        is_from_hub = bool(re.fullmatch(r"[\w.-]+/[\w.@:-]+", attention))
        kind = next((kind for kind in ("sdpa", "flash", "flex") if kind in attention), None)
        if attention not in names and not is_from_hub:
            if not self._runs_own_code:
                yield error(self.source.mistake(_ATTENTION, f"can't be {quoted(attention)}", _choose(attention, names)))
        elif kind and support and kind not in support.can:
            problem = f"{self.model.model_type} models don't have {attention}"
            yield error(self.source.mistake(_ATTENTION, problem, "remove it, for the model's default"))
        elif is_from_hub and not self._has("kernels"):
            yield self._missing(_ATTENTION, "kernels")
        elif is_from_hub:
            problem = "is downloaded on the machine, and the Hub may have no build for its GPU and the pinned PyTorch"
            yield warning(self.source.mistake(_ATTENTION, problem, "remove it, unless you have tried it"), "stops")
        elif attention in _FLASH_PACKAGES and not self._has(_FLASH_PACKAGES[attention]):
            fix = "remove it, since PyTorch's default attention has flash kernels of its own"
            if self._has("kernels"):
                fix += f", or write {self._engine.hub_kernels[attention]} to download one"
            yield self._missing(_ATTENTION, _FLASH_PACKAGES[attention], fix)

    def _check_layers(self) -> Iterator[Finding]:
        job = self.source.job
        if not self._support:
            return
        models = f"{self.model.model_type} models"
        if job.train.activation_checkpointing is True and "checkpointing" not in self._support.can:
            problem = f"{models} can't recompute their activations"
            yield error(self.source.mistake("train.activation_checkpointing", problem, "write auto"))
        compiled = [name.replace("_", "-") for name in self._support.kernels if name != "fla"]
        lacking = [package for package in compiled if not self._has(package)]
        if not lacking or job.method != "sft":
            return
        problem = f"{models} can't keep joined rows apart without {listed(lacking, 'and')}"
        if job.is_on("padding_free"):
            yield self._unless_elsewhere((*_ARGS, "padding_free"), problem, "remove it")
        elif job.is_on("packing") and job.train.args.get("packing_strategy") != "wrapped":
            yield self._unless_elsewhere((*_ARGS, "packing"), problem, "remove it")

    def _check_packages(self) -> Iterator[Finding]:
        job = self.source.job
        needs = [
            (job.is_on("use_liger_kernel"), (*_ARGS, "use_liger_kernel"), "liger-kernel"),
            (job.train.args.get("deepspeed"), (*_ARGS, "deepspeed"), "deepspeed"),
            (
                job.train.args.get("cache_implementation") == "quantized",
                (*_ARGS, "cache_implementation"),
                "optimum-quanto",
            ),
            (self._loading.get("use_kernels") is True, (*_LOADING, "use_kernels"), "kernels"),
        ]
        for is_asked, key, package in needs:
            if is_asked and not self._has(package):
                yield self._missing(key, package)

    def _check_trackers(self) -> Iterator[Finding]:
        key = (*_ARGS, "report_to")
        trackers = named_trackers(self.source.job)
        if trackers in (["none"], ["all"]):
            return
        for tracker in trackers:
            if tracker not in self._engine.trackers:
                fix = _choose(tracker, ["none", *self._engine.trackers])
                yield error(self.source.mistake(key, f"can't be {quoted(tracker)}", fix))
            elif tracker in _TRACKER_PACKAGES and not self._has(_TRACKER_PACKAGES[tracker]):
                yield self._missing(key, _TRACKER_PACKAGES[tracker])

    def _missing(self, key: Key, package: str, fix: str = "remove it") -> Finding:
        problem = f"needs {package}, which the {self.source.job.engine} engine does not have"
        return self._unless_elsewhere(key, problem, f"{fix}, or write setup: pip install {package}")

    def _unless_elsewhere(self, key: Key | str, problem: str, fix: str) -> Finding:
        """Make an error, or a warning if the job runs among packages that we can't see."""
        job = self.source.job
        mistake = self.source.mistake(key, problem, fix)
        return warning(mistake, "stops") if job.image or job.resources.providers == ("local",) else error(mistake)

    def _has(self, package: str) -> bool:
        return package in self._engine.packages or self._installs(package)

    def _installs(self, package: str) -> bool:
        name = package.replace("-", "[-_.]")
        return bool(re.search(rf"(?<![\w-]){name}(?![a-z_])", self._setup_text, re.IGNORECASE))

    @cached_property
    def _setup_text(self) -> str:
        """The job's `setup` with the files that it may install from, less their comments."""
        setup = self.source.job.setup
        if not setup:
            return ""
        texts = [setup]
        for name, path in self.code.files.items():
            file_name = PurePosixPath(name).name
            if _REQUIREMENTS_FILE.fullmatch(file_name) or (file_name in setup and path.suffix in {".sh", ".txt"}):
                texts.append(path.read_text("utf-8", "replace"))
        return re.sub(r"(?m)(^|\s)#.*", "", "\n".join(texts))

    @property
    def _engine(self) -> EngineSupport:
        return engine_support(self.source.job.engine)

    @property
    def _support(self) -> ModelSupport | None:
        """The table's entry, if that is what the model will be built by."""
        if self._runs_own_code or self._installs("transformers"):
            return None
        return self._engine.models.get(self.model.model_type)

    @property
    def _runs_own_code(self) -> bool:
        is_trusted = self._loading.get("trust_remote_code", self.source.job.is_on("trust_remote_code"))
        return self.model.has_own_code and bool(is_trusted)

    @property
    def _loading(self) -> dict[str, Any]:
        options = self.source.job.train.args.get("model_init_kwargs")
        return options if isinstance(options, dict) else {}


def _choose(typed: str, choices: list[str]) -> str:
    guess = closest(typed, choices)
    return f"did you mean {guess}?" if guess else f"choose from {listed(choices)}"
