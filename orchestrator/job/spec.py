"""The keys of job.yaml. The descriptions here are the editor's hints and the reference in docs/."""

from datetime import datetime, timedelta
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, TypeAdapter, ValidationInfo, WithJsonSchema

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.gpus import is_gpu
from orchestrator.job.document import with_yaml_types
from orchestrator.job.gguf import GgufType
from orchestrator.job.rewards import Reward
from orchestrator.job.source_names import read_source_name, source_names
from orchestrator.job.times import Deadline, Duration, Every, Interval
from orchestrator.job.values import (
    LIST_SCHEMA,
    SWITCH_WORDS,
    CountOrAuto,
    Dollars,
    DollarsPerHour,
    Encoding,
    EpochsOrAuto,
    Gibibytes,
    GpuName,
    HubRepo,
    ImageName,
    InvalidValue,
    LengthOrAuto,
    Line,
    Number,
    Positive,
    Region,
    RowsOrShare,
    Share,
    ShareOrSteps,
    Steps,
    StoreLocation,
    SwitchOrAuto,
    Text,
    VariableName,
    Whole,
    one_of,
    pick,
    read_line,
    several,
)
from orchestrator.job.variations import MOST_TRIALS, Draws, Grid

Method = Literal["auto", "sft", "dpo", "grpo"]
Tuning = Literal["lora", "qlora", "full"]
Quantization = Literal["nf4", "int8"]
Engine = Literal["trl", "unsloth"]
Optimizer = Literal["adamw", "adamw_8bit", "paged_adamw_8bit"]
Precision = Literal["bf16", "fp16", "fp32"]
PrecisionChoice = Literal["auto", Precision]
MarketChoice = Literal["any", "spot", "on_demand"]
Objective = Literal["cost", "hourly", "time"]
Parallel = Literal["auto", "ddp", "fsdp"]
Dedupe = Literal["near", "exact", "none"]
LossOn = Literal["answers", "all"]
Column = Literal[
    "text", "prompt", "input", "history", "completion", "reasoning", "messages", "system", "tools", "chosen", "rejected"
]

USUAL_LENGTH = 1024
"""Tokens in a window of plain text, and in a row of data that is not at hand."""
_ARGS = "train.args."

Lines = Annotated[tuple[Line, ...], several(), LIST_SCHEMA]
Columns = Annotated[
    dict[Annotated[Column, one_of(Column)], Line],
    WithJsonSchema({"type": "object", "additionalProperties": {"type": "string"}}),
]


def _provider(value: Any, info: ValidationInfo) -> Any:
    # Only a file that is being read is held against what is installed. A stored job must always open.
    return pick(value, info.context["providers"]) if info.context else value


def _version(value: Any) -> int:
    if str(value) not in {"1", "1.0"}:
        raise InvalidValue("this release reads version 1 only", "upgrade orchestrate, or write version: 1")
    return 1


def _stages(value: Any) -> Any:
    if not (isinstance(value, list | tuple) and all(isinstance(stage, dict) for stage in value)):
        raise InvalidValue("takes a list of stages", "start each like - {name: sft, data: {train: chats.jsonl}}")
    return value


Stages = Annotated[tuple[dict[str, Any], ...], BeforeValidator(_stages)]


class Section(Frozen):
    """A group of keys that refuses any key it does not know."""

    model_config = ConfigDict(extra="forbid")


class Lora(Section):
    """The settings of the adapter."""

    rank: Whole = Field(16, ge=1, le=4096)
    """Rank of the adapter's matrices."""
    alpha: Positive | None = None
    """Scale of the adapter. Default: twice the rank, or 8 with rslora."""
    dropout: Share = 0
    """Dropout on the adapter's input. Above 0, a change of micro-batch changes the result."""
    targets: Lines = Field(("all-linear",), min_length=1)
    """Layers to adapt: all-linear, or names such as q_proj and v_proj. Add experts for the routed experts."""
    train_fully: Lines | None = None
    """Layers to train whole, such as lm_head, embed_tokens or norm. Default: lm_head, for tokens not yet learnt."""
    dora: bool = False
    """Use DoRA, which also trains the length of each row of a matrix. It is slower, and needs more memory."""
    rslora: bool = False
    """Use rsLoRA, which scales by alpha over the rank's square root, in place of alpha over the rank."""

    @property
    def resolved_alpha(self) -> float:
        """`alpha` with its default. rsLoRA's is the same for every rank, and gives LoRA's scale at rank 16."""
        return self.alpha or (8 if self.rslora else 2 * self.rank)

    @property
    def whole_tables(self) -> set[str]:
        """Which of `embed_tokens` and `lm_head` are trained whole."""
        return {name.rpartition(".")[2] for name in self.train_fully or ()} & {"embed_tokens", "lm_head"}


class Source(Section):
    """One of several files or datasets that are mixed."""

    path: Line
    """A file, a glob or hf://datasets/NAMESPACE/NAME/FILE."""
    name: Annotated[str, BeforeValidator(read_source_name)] | None = None
    """What its scores and `--set` call it. Default: the name of the file or dataset."""
    weight: Positive | None = None
    """Its share of the rows that are drawn, against the other weights. Without any weight, all rows are taken."""
    rows: RowsOrShare | None = None
    """The most different rows to draw from it, as a number or a share such as 20%."""
    repeat: Whole = Field(1, ge=1, le=1000)
    """How often each of its rows may be drawn."""
    columns: Columns | None = None
    """Its column for each of ours. Default: data.columns."""
    group: Line | None = None
    """Its column whose rows stay together on one side of the holdout. Default: data.group."""


def _read_sources(value: Any) -> Any:
    """Read a path or a list of sources here, so that a mistake is not reported once for each form."""
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list | tuple):
        return read_line(value)
    if not value:
        raise InvalidValue("is an empty list", "name a file, or write it like [{path: a.jsonl}, {path: b.jsonl}]")
    entries = [entry if isinstance(entry, dict | Source) else {"path": entry} for entry in value]
    return TypeAdapter(tuple[Source, ...]).validate_python(entries)


Sources = Annotated[
    str | tuple[Source, ...], BeforeValidator(_read_sources, json_schema_input_type=Line | Source | list[Line | Source])
]


class Data(Section):
    """The data to train and evaluate on, and how it is read and cleaned."""

    train: Sources | None = None
    """Training data: a file, a glob, hf://datasets/NAMESPACE/NAME/FILE, or a list of sources to mix. Required."""
    holdout: Share | None = None
    """Share of the rows kept out of training to evaluate on; 0 for none. Default: 0.1."""
    eval: Sources | None = None
    """A file to evaluate on, in place of a holdout, or a list of sources that each get their scores."""
    benchmarks: Lines = ()
    """Files whose questions must not be trained on. Training rows that overlap one are dropped."""
    decontaminate: bool = True
    """Drop the training rows that overlap a benchmark or an evaluation file. If false, they are only counted."""
    dedupe: Annotated[Dedupe, one_of(Dedupe)] = "near"
    """Which duplicates to drop: exact and near ones, exact ones only, or none."""
    group: Line | None = None
    """A column whose rows stay together on one side of the holdout, such as a customer or a document."""
    columns: Columns = Field(default_factory=dict)
    """Your column for each of ours, such as {prompt: question, completion: answer}. a.b is a nested one."""
    ignore: Lines = ()
    """Columns to leave unread, such as a label that does not bear on what is trained."""
    encoding: Encoding = "utf-8"
    """Of the data files that have no byte-order mark, such as cp1250."""

    @property
    def sources(self) -> tuple[Source, ...]:
        """`train` as sources, each with its name, columns and group filled in."""
        return tuple(source.but(group=source.group or self.group) for source in self._filled_in(self.train))

    @property
    def eval_sources(self) -> tuple[Source, ...]:
        """`eval` as sources, each with its name and columns filled in."""
        return self._filled_in(self.eval)

    @property
    def scored_sources(self) -> tuple[str, ...]:
        """The names of the sources that get held-out scores of their own. One alone does not."""
        sources = self.eval_sources or self.sources
        return tuple(str(source.name) for source in sources) if len(sources) > 1 else ()

    def _filled_in(self, typed: str | tuple[Source, ...] | None) -> tuple[Source, ...]:
        sources = (Source(path=typed),) if isinstance(typed, str) else typed or ()
        names = source_names((source.name, source.path) for source in sources)
        return tuple(
            source.but(name=name, columns=self.columns if source.columns is None else source.columns)
            for source, name in zip(sources, names, strict=True)
        )


class Train(Section):
    """The settings of the training loop."""

    steps: Whole | None = Field(None, ge=1, le=10**9)
    """Optimizer steps to train for. Give this or epochs."""
    epochs: EpochsOrAuto | None = None
    """Passes over the training data. Default: auto, which is one, or for a small set enough for 30 steps."""
    batch_size: Whole = Field(16, ge=1, le=65536)
    """Examples, DPO pairs or GRPO completions in one step, over all GPUs. GRPO's default is that of 8 prompts."""
    micro_batch: CountOrAuto = "auto"
    """Examples in one forward pass on one GPU; it must divide batch_size. auto fills each pass up to a token budget."""
    max_length: LengthOrAuto = "auto"
    """Tokens in one example, or for GRPO in one prompt. auto follows the data, and cuts no answer."""
    truncate: bool | None = None
    """Cut longer rows, in place of leaving them out or splitting text. Default: if max_length is given, except text."""
    loss_on: Annotated[LossOn, one_of(LossOn)] | None = None
    """Which tokens SFT trains: the assistant's answers, or all. Default: answers."""
    learning_rate: Positive | None = None
    """Peak learning rate. Default for SFT, DPO and GRPO: 2e-4, 5e-6 and 1e-5, or in full tuning 2e-5, 1e-6, 1e-6."""
    warmup: ShareOrSteps | None = None
    """The share or the number of steps over which the rate rises to its peak. Default: 5%."""
    optimizer: Annotated[Optimizer, one_of(Optimizer)] = "adamw"
    """The 8-bit optimizers keep a quarter of the state."""
    precision: Annotated[PrecisionChoice, one_of(PrecisionChoice)] = "auto"
    """auto is bf16 on GPUs that have it, fp16 on older ones and fp32 on a CPU."""
    activation_checkpointing: SwitchOrAuto = "auto"
    """Recompute activations in the backward pass: slower, and far less memory. auto recomputes only what pays."""
    seed: Whole = Field(0, ge=0, lt=2**32)
    """Seeds the holdout, the order of the data and the adapter's first weights."""
    args: Annotated[dict[str, JsonValue], BeforeValidator(with_yaml_types), WithJsonSchema({"type": "object"})] = Field(
        default_factory=dict
    )
    """Further TRL settings, under TRL's names."""


class Grpo(Section):
    """The rewards of GRPO, and how it samples completions."""

    rewards: Annotated[tuple[Reward, ...], several(), LIST_SCHEMA] = ()
    """Any of math_answer, exact_match, reasoning_format, answer_format, json and tool_call, or file.py:function."""
    generations: Whole = Field(8, ge=2)
    """Completions sampled for each prompt."""
    max_completion_length: Whole = Field(256, ge=1)
    """Tokens in one completion."""
    system_prompt: str | None = None
    """For prompts that have none. Default: one that asks for the format, if a format reward is used."""
    vllm: SwitchOrAuto = "auto"
    """Generate with vLLM, on the GPUs that train. auto does so on each offer where that fits and is cheaper."""
    gpu_memory_utilization: Share = 0.4
    """Share of each GPU's memory that vLLM takes."""


class Evaluation(Section):
    """What is measured and when, and when to stop early."""

    scorers: Annotated[tuple[Reward, ...], several(), LIST_SCHEMA] = ()
    """What scores the answers to held-out prompts, for any method: any that grpo.rewards takes, such as tool_call."""
    max_answer_tokens: Whole | None = Field(None, ge=1)
    """Tokens in one such answer. Default: half more than the longest held-out one. GRPO's is max_completion_length."""
    samples: Whole = Field(3, ge=0, le=20)
    """Held-out prompts that are kept with the base's and the result's answers, for `status` to show."""
    tasks: Lines = ()
    """Tasks of lm-evaluation-harness, such as gsm8k, or .yaml files of your own. Run for the base and the result."""
    task_rows: Whole = Field(200, ge=1)
    """Most questions of each task, or of each task in a group."""
    task_length: Whole = Field(2048, ge=16)
    """Tokens in a task's prompt and answer together. A longer prompt loses its start."""
    tasks_as_chat: bool = False
    """Put the tasks' prompts into the chat template. The harness by itself does not."""
    metric: Line | None = None
    """The score that decides which step is the best, such as a scorer. Default: loss, and for GRPO reward."""
    every: Steps | None = Field(None, ge=1)
    """Steps between evaluations. Default: only before and after training, or ten times with patience."""
    patience: Whole | None = Field(None, ge=1)
    """Stop after this many evaluations without a gain, and keep the best weights."""
    min_delta: Number = 0
    """The least change of that score that counts as a gain."""
    regression: Line | None = None
    """A file of examples that the model should not get worse at. Its loss is measured too."""
    max_rows: Whole | None = Field(None, ge=1)
    """Most rows of each set to evaluate on. Default: all, or 128 of the prompts that are answered."""


class Resources(Section):
    """The machines that a job may run on."""

    providers: Annotated[tuple[Annotated[str, BeforeValidator(_provider)], ...], several("any"), LIST_SCHEMA] = ()
    """Any of those that `orchestrate doctor` lists, and local for this computer. Default: all but local."""
    gpus: Annotated[tuple[GpuName, ...], several("any"), LIST_SCHEMA] = ()
    """GPUs to consider, such as T4, L4, RTX4090, A100 or H100. Default: any that fits."""
    gpu_count: CountOrAuto = "auto"
    """GPUs to train on, in one machine. auto uses those of each offer, and one for your own command."""
    parallel: Annotated[Parallel, one_of(Parallel)] = "auto"
    """How several GPUs share the work. auto shards the model with FSDP only if DDP does not fit."""
    nodes: Whole = Field(1, ge=1)
    """Machines to train on together. Several are rented as one cluster, from a provider that has clusters."""
    cpus: Whole | None = Field(None, ge=1)
    """Fewest vCPUs that the machine may have."""
    ram: Gibibytes | None = None
    """Least host memory, such as 32GiB."""
    disk: Gibibytes | None = None
    """Disk to ask for on a rented machine, such as 200GiB. Default: what the model and packages need."""
    vram: Gibibytes | None = None
    """Least usable memory of one GPU, such as 20GiB. The ledger's figure applies as well."""
    regions: Annotated[tuple[Region, ...], several("any"), LIST_SCHEMA] = ()
    """Regions or zones to stay within. Default: any."""
    community: bool = False
    """Allow a provider's third-party hosts, which could read the job's data and secrets."""
    market: Annotated[MarketChoice, one_of(MarketChoice)] = "any"
    """Spot machines cost less, and can be taken away."""
    objective: Annotated[Objective, one_of(Objective)] = "cost"
    """What to minimise: the cost to finish, the hourly price or the time."""
    remember: bool = True
    """Plan with the last 30 days of your runs: their times, their losses, and where this job has run out of memory."""

    def allows_gpu(self, variant: str) -> bool:
        """Whether `gpus` names this GPU, or leaves the choice open."""
        return not self.gpus or any(is_gpu(name, variant) for name in self.gpus)

    @property
    def least_gpus(self) -> int:
        """The fewest GPUs that the job trains on, over all nodes."""
        return self.nodes * (1 if self.gpu_count == "auto" else self.gpu_count)


class Limits(Section):
    """The money, time and attempts that a run may take."""

    budget: Dollars | None = None
    """Dollars for the whole run, over all attempts. The run saves and stops before passing it."""
    max_hourly: DollarsPerHour | None = None
    """Highest price for the whole machine or cluster, in dollars an hour."""
    deadline: Deadline | None = None
    """When to be done: a time from the first launch, such as 8h, or a local time, such as 07:30 or 2027-01-15 07:30."""
    max_wait: Duration | None = None
    """Without a deadline, how long to wait for spot before paying for on-demand. Default: no wait."""
    max_attempts: Whole | None = Field(None, ge=1)
    """Machines to go through before the run stops. Default: 10, not counting those that saved a new checkpoint."""
    stall: Duration | None = None
    """Time without progress after which an attempt counts as hung. Default: 15m to 2h, by what it is doing."""
    hold_on_failure: Duration | None = Field(None, exclude_if=lambda duration: duration is None)
    """How long a failed run's machine is kept for `orchestrate exec`, within the budget. Default: not at all."""

    @property
    def hold_s(self) -> float:
        return self.hold_on_failure.total_seconds() if self.hold_on_failure else 0

    def due(self, launched_at: datetime) -> datetime | None:
        """Return the deadline as a point in time, for a run that was first launched at `launched_at`."""
        return launched_at + self.deadline if isinstance(self.deadline, timedelta) else self.deadline


class Checkpointing(Section):
    """Where and how often checkpoints are saved."""

    store: StoreLocation | None = None
    """Where checkpoints and logs go: s3://BUCKET/PATH, hf://buckets/NAMESPACE/NAME or a folder. Default: yours."""
    every: Every = Interval()
    """How often to save: auto, a duration such as 10m, or a count such as 50 steps."""
    keep: Whole = Field(2, ge=1)
    """Checkpoints to keep. With 2 or more, a damaged one has a fallback."""
    keep_optimizer: SwitchOrAuto = "auto"
    """Keep the last step's optimizer state, with which the run can be trained further. auto does for an adapter."""


class Output(Section):
    """Where the result goes, and in which form."""

    dir: Line | None = None
    """Folder that receives the result, ready for PEFT or transformers to load. Default: out/NAME."""
    hub_repo: HubRepo | None = None
    """Hugging Face repository to push the result to. A name alone is in your account."""
    private: bool = True
    """Create that repository as private, and refuse to push to a public one."""
    merge: bool = False
    """Also merge the adapter into the base model."""
    gguf: Annotated[GgufType, one_of(GgufType)] | None = None
    """Also write the model in this quantization for llama.cpp and Ollama, to gguf/ in the result."""


class Sweeping(Section):
    """The settings that a sweep varies, and its limits."""

    grid: Grid = Field(default_factory=dict)
    """Keys with the values to try, such as {lora.rank: [8, 16]}. Every combination is a trial."""
    random: Draws = Field(default_factory=dict)
    """Keys to draw for: a list, or a range such as {min: 1e-5, max: 1e-3, log: true}."""
    samples: Whole = Field(8, ge=1, le=MOST_TRIALS)
    """Draws from sweep.random. More of them keep the earlier ones."""
    seeds: Annotated[tuple[Whole, ...], several(), LIST_SCHEMA] = ()
    """Values of train.seed with which each setting is repeated."""
    budget: Dollars | None = None
    """Dollars for all trials together; limits.budget then caps each. Default: limits.budget, for all together."""
    parallel: Whole | None = Field(None, ge=1)
    """Trials at a time. Default: 4, or 1 on this computer."""
    metric: Line | None = None
    """The held-out score to rank by. Default: loss, for DPO preference_accuracy, and for GRPO reward."""
    early_stop: bool = True
    """Stop the trials that are clearly losing."""

    @property
    def varies(self) -> bool:
        """Whether the job gives a sweep anything to vary."""
        return bool(self.grid or self.random or self.seeds)


class Gate(Section):
    """The scores that no stage of a pipeline may make worse."""

    metrics: Lines = ()
    """Held-out scores, such as regression_loss. A stage that makes one of them worse stops the pipeline."""
    tolerance: Share | None = None
    """By what share a score may get worse. Default: 2% for a loss, and for other scores their 95% interval."""


class Job(Section):
    """A fine-tuning job. Paths are relative to the job file."""

    version: Annotated[Literal[1], BeforeValidator(_version)] = 1
    """Version of this file's format."""
    defaults: Whole = Field(2, ge=1, le=2)
    """The edition of the defaults. CHANGELOG.md says how an earlier one differs."""
    name: Line | None = Field(None, max_length=100)
    """A name to find the run by. Default: the file's name."""
    tags: dict[str, Text] = Field(default_factory=dict)
    """Labels of your own, kept with the run."""
    model: Line | None = None
    """A Hugging Face id, whose revision is pinned at launch, a folder, or an earlier run, as run:ID. Required."""
    chat_template: Line = "auto"
    """A Hub id or a folder to take it from, a .jinja file, or plain. auto is the model's own, or else plain."""
    method: Annotated[Method, one_of(Method)] = "auto"
    """How to train. auto follows the shape of the data."""
    tuning: Annotated[Tuning, one_of(Tuning)] = "lora"
    """What to train: an adapter, an adapter on a quantized base, or every weight."""
    quantization: Annotated[Quantization, one_of(Quantization)] = "nf4"
    """How the base model is stored under qlora."""
    engine: Annotated[Engine, one_of(Engine)] = "trl"
    """The library that trains."""
    lora: Lora = Field(default_factory=Lora)
    """The adapter."""
    data: Data = Field(default_factory=Data)
    """What to train on."""
    train: Train = Field(default_factory=Train)
    """How long and how fast to train."""
    grpo: Grpo = Field(default_factory=Grpo)
    """Settings of method grpo."""
    evaluation: Evaluation = Field(default_factory=Evaluation)
    """What is measured and when, and when to stop early."""
    resources: Resources = Field(default_factory=Resources)
    """Which machines may be used."""
    limits: Limits = Field(default_factory=Limits)
    """What the run may take."""
    checkpoint: Checkpointing = Field(default_factory=Checkpointing)
    """Where and how often progress is saved."""
    output: Output = Field(default_factory=Output)
    """Where the result goes."""
    sweep: Sweeping = Field(default_factory=Sweeping)
    """What `orchestrate sweep` varies."""
    stages: Stages = Field((), exclude_if=lambda stages: not stages)
    """A pipeline. Each stage has a name, overrides the job's keys, and starts from the result of the one before."""
    gate: Gate = Field(default_factory=Gate)
    """What stops a pipeline."""
    secrets: Annotated[tuple[VariableName, ...], several(), LIST_SCHEMA] = ()
    """Environment variables that the machine needs. Names only: values are never stored."""
    command: str | None = None
    """Your own training command, in place of model and data."""
    workdir: Line | None = None
    """Folder to send to the machine, less what git ignores and credentials. Default for a command: the job file's."""
    include: Lines = ()
    """Files, folders or globs in workdir to send though they would be left out. They are stored with the run."""
    setup: str | None = None
    """Shell command that runs on each machine before training."""
    env: dict[str, Text] = Field(default_factory=dict)
    """Environment variables for the training process. They are stored, so keep secrets out."""
    image: ImageName | None = None
    """A prebuilt image for a fast start on rented machines. Default: packages are installed at each start."""

    @property
    def max_length(self) -> int:
        """`train.max_length` as a number, also before `auto` has been resolved."""
        return USUAL_LENGTH if self.train.max_length == "auto" else self.train.max_length

    @property
    def holdout(self) -> float:
        """The share of the rows that is held out, with its default filled in."""
        if self.data.eval:
            return 0
        return 0.1 if self.data.holdout is None else self.data.holdout

    @property
    def merges(self) -> bool:
        """Whether the machine merges an adapter: to deliver that model, or to convert it."""
        return self.output.merge or (self.output.gguf is not None and self.tuning != "full")

    @property
    def uses_vllm(self) -> bool:
        """Whether the job insists on vLLM. Under `auto`, each offer's fit decides."""
        return self.method == "grpo" and self.grpo.vllm is True

    @property
    def keeps_optimizer(self) -> bool:
        """Whether the last checkpoint has the optimizer's state, which is two thirds of its size."""
        wanted = self.checkpoint.keep_optimizer
        return self.tuning != "full" if wanted == "auto" else wanted

    @property
    def cannot_shard(self) -> str | None:
        """Name what keeps FSDP from being used, if anything does."""
        if self.tuning == "qlora":
            return "a quantized base"
        if self.train.optimizer != "adamw":
            return "an 8-bit optimizer"
        return "Unsloth's models" if self.engine == "unsloth" else None

    def is_on(self, switch: str) -> bool | None:
        """Read a switch in `train.args`, in any of YAML's words for it. None if it is not set."""
        return SWITCH_WORDS.get(str(self.train.args.get(switch)).lower())

    def get(self, key: str) -> Any:
        """The value under a dotted key such as `train.steps`."""
        value: Any = self
        for name in key.split("."):
            value = getattr(value, name)
        return value

    def changed(self, key: str, value: Any) -> "Job":
        """A copy with `value`, which is not validated, under a dotted key."""
        if key.startswith(_ARGS):
            return self.changed("train.args", self.train.args | {key.removeprefix(_ARGS): value})
        section, _, name = key.rpartition(".")
        if not section:
            return self.but(**{name: value})
        return self.but(**{section: self.get(section).but(**{name: value})})


def _from_the_store(job: Any) -> Any:
    """A job that was stored before defaults had editions has the first."""
    if not isinstance(job, dict) or "defaults" in job:
        return job
    job = job | {"defaults": 1}
    if job.get("command"):
        # A command was stored with that edition's `train`, which means nothing to it.
        job["train"] = {}
    return job


StoredJob = Annotated[Job, BeforeValidator(_from_the_store)]


def job_keys() -> dict[str, Any]:
    """Every dotted key with its pydantic field, sections included."""
    keys: dict[str, Any] = {}
    for name, field in Job.model_fields.items():
        keys[name] = field
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            for inner_name, inner_field in field.annotation.model_fields.items():
                keys[f"{name}.{inner_name}"] = inner_field
    return keys
