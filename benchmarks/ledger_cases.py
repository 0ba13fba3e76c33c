"""The jobs that the ledger is compared on, and the file that keeps their traced peaks."""

import csv
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.job.spec import Job
from orchestrator.model.lookup import known_configs, known_shape
from orchestrator.model.shape import Shape
from orchestrator.model.weights import EMBEDDINGS, HEADS, PER_LAYER_EMBEDDINGS, Weights, group_layers
from orchestrator.planning.memory.ledger import required_gib
from orchestrator.planning.memory.parameters import GIB
from orchestrator.planning.memory.step import StepMemory

TRACED = Path(__file__).with_name("ledger_traces.csv")
PHASES = ("training", "generation", "evaluation")
_FOR_EACH_LAYER = ("hybrid_override_pattern", "layer_types", "mlp_layer_types")


class Case(NamedTuple):
    group: str
    model: str
    """A bundled model's id, or a model type of transformers, which stands for its default config."""
    method: str = "sft"
    tuning: str = "lora"
    rank: int = 16
    targets: str = "all-linear"
    micro_batch: int = 1
    batch_size: int = 1
    max_length: int = 1024
    completion: int = 0
    beta: float = 0
    checkpointing: bool = True
    padded: bool = False
    layers: int = 0
    """The model is cut to so many; 0 for all."""
    flat: str = ""
    """For flattened batches on a GPU's kernels, the number of layers that are recomputed, or `all`."""
    vocab: int = 0
    """The vocabulary is cut to so many; 0 for all."""
    passes: str = ""
    """For pairs whose sides go apart, the rows and the width of each pass, as in `3x1024 1x64`."""
    dora: bool = False
    train_fully: str = ""

    @property
    def pass_sizes(self) -> list[tuple[int, ...]]:
        return [tuple(map(int, size.split("x"))) for size in self.passes.split()]

    @property
    def recomputed_layers(self) -> int | None:
        if not self.flat:
            return None
        return self.shape().layers if self.flat == "all" else int(self.flat)

    def __str__(self) -> str:
        words = [self.model.rpartition("/")[2], self.method, self.tuning]
        words += [f"r{self.rank}"] * (self.tuning != "full") + [self.targets] * (self.targets != "all-linear")
        words.append(f"{self.micro_batch}/{self.batch_size}x{self.max_length}")
        words += [f"+{self.completion}"] * bool(self.completion) + ["beta"] * bool(self.beta)
        words += ["no-checkpointing"] * (not self.checkpointing) + ["padded"] * self.padded
        words += [f"flat-{self.flat}-recomputed"] * bool(self.flat)
        words += [f"vocab-{self.vocab}"] * bool(self.vocab) + [f"in {self.passes}"] * bool(self.passes)
        words += ["dora"] * self.dora + [f"whole {self.train_fully}"] * bool(self.train_fully)
        return " ".join(words + [f"{self.layers}-layers"] * bool(self.layers))

    def config(self) -> dict[str, Any]:
        config = known_configs().get(self.model) or default_config(self.model)
        text = config.get("text_config", config)
        if self.vocab:
            text["vocab_size"] = self.vocab
        if self.layers:
            if text.get("num_kv_shared_layers"):
                text["num_kv_shared_layers"] = self.layers // 2
            text["num_hidden_layers"] = self.layers
            text |= {name: text[name][: self.layers] for name in _FOR_EACH_LAYER if text.get(name)}
        return config

    @cache  # noqa: B019 - the cases live as long as the program
    def shape(self) -> Shape:
        shape = Shape.from_config(self.config())
        if shape.plain:
            return shape
        if self.model not in known_configs():
            from tests.support.meta_models import shape_with_tensors

            return shape_with_tensors(self.config())
        return shape.with_weights(cut_weights(known_shape(self.model), shape))

    def job(self) -> Job:
        train = {
            "batch_size": self.batch_size,
            "micro_batch": self.micro_batch,
            "max_length": self.max_length,
            "activation_checkpointing": self.checkpointing,
            "args": {"beta": self.beta} if self.beta else {},
        }
        lora = {"rank": self.rank, "targets": self.targets.split(), "dora": self.dora}
        lora["train_fully"] = self.train_fully.split() or None
        grpo = {"max_completion_length": self.completion} if self.completion else {}
        defaults = 2 if self.flat or self.passes or not self.shape().plain else 1
        keys = {"defaults": defaults, "name": "trace", "method": self.method, "tuning": self.tuning}
        # A trace generates no sample answers.
        return Job.model_validate(keys | {"lora": lora, "train": train, "grpo": grpo, "evaluation": {"samples": 0}})

    def step(self) -> StepMemory:
        layout = {"flattened": bool(self.flat), "recomputed_layers": self.recomputed_layers, "on_cpu": not self.flat}
        layout["token_budget"] = sum(rows * width for rows, width in self.pass_sizes)
        return StepMemory(self.job(), self.shape(), self.micro_batch, "bf16", padded=self.padded, **layout)

    def predicted_gib(self) -> tuple[float, float]:
        """The ledger's peak for such batches, and what it requires."""
        return self.step().peak() / GIB, required_gib(self.step())


def cut_weights(whole: Shape, cut: Shape) -> Weights:
    """Keep a model's first layers. Where its last ones share keys, those are the second half."""
    weights = whole.tensors
    layers = {position: kind.tensors for kind in weights.kinds for position in kind.positions}
    kept = list(range(cut.layers))
    if PER_LAYER_EMBEDDINGS in weights.outside and cut.layers < whole.layers:
        kept[cut.layers // 2 :] = range(whole.layers - cut.layers // 2, whole.layers)
    outside = dict(weights.outside)
    for name in outside:
        if name in HEADS + EMBEDDINGS:
            outside[name] = cut.embedding_parameters
        elif name in {PER_LAYER_EMBEDDINGS, "per_layer_model_projection"}:
            outside[name] = outside[name] * cut.layers // whole.layers
    kinds = group_layers({position: layers[source] for position, source in enumerate(kept)})
    return Weights(kinds=kinds, outside=outside, towers=weights.towers)


def default_config(model_type: str) -> dict[str, Any]:
    from transformers import AutoConfig

    return dict(AutoConfig.for_model(model_type).to_dict())


def read_traces() -> dict[Case, dict[str, float]]:
    """GiB in each phase. It is empty for a case that has not been traced."""

    def parsed(name: str, text: str) -> Any:
        kind = Case.__annotations__[name]
        return text == "True" if kind is bool else kind(text)

    traces = {}
    for row in csv.DictReader(TRACED.read_text().splitlines()):
        case = Case(**{name: parsed(name, row[name]) for name in Case._fields})
        traces[case] = {phase: float(gib) for phase in PHASES if (gib := row[f"{phase}_gib"])}
    return traces


def write_traces(traces: dict[Case, dict[str, float]]) -> None:
    with TRACED.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Case._fields, *(f"{phase}_gib" for phase in PHASES)])
        writer.writerows([*case, *map(peaks.get, PHASES)] for case, peaks in traces.items())
