"""A job together with what was found out about its model and data."""

import hashlib
import math
from collections.abc import Iterable
from datetime import UTC, datetime

from pydantic import Field

from orchestrator.base.frozen import Frozen
from orchestrator.data.contamination import Contamination
from orchestrator.job.harness_tasks import TaskSize
from orchestrator.job.spec import Job, StoredJob
from orchestrator.job.user_code import UserCodeSummary
from orchestrator.model.lookup import Model
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.step import generated_tokens
from orchestrator.planning.placement.calibration import Calibration, Measurement
from orchestrator.planning.placement.lengths import Lengths
from orchestrator.planning.placement.shortfall import Shortfall

ROWS_VERSION = 2
"""It rises whenever the same files give other rows or tokens, whose fingerprints and scores are then not comparable."""

_MEMORY_KEYS = (
    "method",
    "tuning",
    "quantization",
    "engine",
    "lora.rank",
    "lora.targets",
    "max_length",
    "train.optimizer",
    "train.precision",
    "grpo.generations",
    "grpo.max_completion_length",
    "uses_vllm",
    "grpo.gpu_memory_utilization",
)
"""The job keys that decide how much memory it needs."""


class Workload(Frozen):
    """A job with all that placing it takes: its model, the size of its data, and what earlier runs have shown."""

    job: StoredJob
    """With its defaults resolved, and with the settings of an adapter that it goes on from."""
    model: Model | None
    """Null for a user's own command, like the figures that are 0."""
    train_rows: int = 0
    eval_rows: int = 0
    train_sources: dict[str, int] = Field(default_factory=dict)
    """The rows of each source, in their order. Empty unless there are several."""
    eval_sources: dict[str, int] = Field(default_factory=dict)
    regression_rows: int = 0
    ignored_columns: tuple[str, ...] = ()
    data_fingerprint: str = ""
    eval_fingerprint: str = ""
    code_fingerprint: str = ""
    sent: UserCodeSummary | None = None
    tokens_per_example: float = 0
    lengths: Lengths | None = None
    """Null if the rows were not tokenized."""
    total_steps: int = 0
    examples: int = 0
    """What the training rows make in one epoch, at `train.max_length`."""
    dropped_rows: int = 0
    left_out_rows: int = 0
    """Of `train_rows`, those that are longer than `train.max_length`."""
    rows_version: int = 1
    defaulted: tuple[str, ...] = ()
    """The keys of the recipe that the job has left to us."""
    unlearnt_tokens: tuple[str, ...] = ()
    template_digest: str = ""
    """Of a template that is not the model's."""
    chat_template: str | None = Field(None, exclude=True)
    """The text of the template, which is stored in the bundle alone."""
    contamination: tuple[Contamination, ...] = ()
    shortfalls: tuple[Shortfall, ...] = ()
    """The times that this job has run out of memory."""
    vllm_failed: bool = False
    """Whether an attempt has failed with a vLLM that `grpo.vllm: auto` chose."""
    checkpoint_gib: float = 0
    """The size of a checkpoint of a user's own command, once it has saved."""
    evaluates: str | None = Field(None, exclude_if=lambda run: run is None)
    """Set if nothing is trained: the run whose result is scored."""
    task_sizes: tuple[TaskSize, ...] = Field((), exclude_if=lambda sizes: not sizes)
    """For each of `evaluation.tasks`."""
    store_url: str | None = None
    """The store that transfers are priced for."""
    calibration: Calibration = Field(default_factory=Calibration, exclude=True)
    """Not stored, since each placement looks it up afresh."""

    @property
    def shape(self) -> Shape | None:
        return self.model.shape if self.model else None

    @property
    def known_lengths(self) -> Lengths:
        """`lengths`, or else the little that a guess at their mean says."""
        return self.lengths or Lengths(mean=self.tokens_per_example)

    @property
    def sized_job(self) -> Job:
        """The job as the ledger is to see it: with a `train.max_length` that is no more than its longest row."""
        if self.lengths and 0 < self.lengths.longest < self.job.max_length:
            return self.job.changed("train.max_length", self.lengths.longest)
        return self.job

    @property
    def tokens_per_step(self) -> float:
        """The tokens that a step trains on, prompts included and padding not. GRPO's completions count as full."""
        return self.job.train.batch_size * (self.tokens_per_example + generated_tokens(self.job))

    @property
    def memory_key(self) -> str:
        """A hash that is equal for jobs that need the same memory at the same micro-batch."""
        job = self.job
        trained = self.model.name if self.model else job.command
        facts = [trained, *map(job.get, _MEMORY_KEYS), self.code_fingerprint]
        facts += job.lora.train_fully or ()
        if job.lora.dora:
            facts.append("dora")
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    @property
    def speed_key(self) -> str:
        """A hash that is equal for jobs whose steps take the same time.

        Their rows may differ, if they are about as long.
        """
        length_bucket = round(10 * math.log(max(self.tokens_per_example, 1)))
        facts = [self.memory_key, self.job.train.batch_size, self.job.train.args, length_bucket]
        if self.job.resources.nodes > 1:
            facts.append(self.job.resources.nodes)
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    @property
    def recipe(self) -> str:
        """The kind of training, such as `sft lora trl`. Jobs of one kind share what was measured of their speed."""
        recipe = f"{self.job.method} {self.job.tuning} {self.job.engine}"
        if self.job.resources.nodes > 1:
            recipe += " cluster"
        return recipe

    def calibrated_by(self, measurements: Iterable[Measurement], now: datetime | None = None) -> "Workload":
        """Copy the workload with its priors corrected by these measurements, which come oldest first."""
        now = now or datetime.now(UTC)
        return self.but(calibration=Calibration.of(measurements, self.speed_key, self.recipe, now))

    @property
    def subject(self) -> str:
        """What is trained, in the user's words: the adapter, the model or the command."""
        if self.model is None:
            return self.job.command or ""
        return (self.model.adapter or self.model).name
