"""Opens a job's model, data and code, and resolves every default."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.wording import listed
from orchestrator.job.defaults import with_defaults, with_steps
from orchestrator.job.evaluations import metrics_of
from orchestrator.job.harness_tasks import size_tasks
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.spec import Job
from orchestrator.job.user_code import UserCode, find_user_code
from orchestrator.model.lookup import Model, find_model
from orchestrator.model.quantization import BITSANDBYTES
from orchestrator.planning.placement.workload import ROWS_VERSION, Workload

if TYPE_CHECKING:
    from orchestrator.data.dataset import Dataset
    from orchestrator.rendering.token_sample import TokenSample

_RECIPE_KEYS = (
    "train.learning_rate",
    "train.warmup",
    "train.epochs",
    "train.batch_size",
    "train.max_length",
    "train.truncate",
    "train.loss_on",
    "lora.train_fully",
)
"""The keys whose values we choose, unless the job gives them."""


class ExaminedJob(NamedTuple):
    """A job with its defaults resolved, and its model, data and code opened.

    `source` and `workload` hold the same job.
    """

    source: JobFile
    workload: Workload
    dataset: "Dataset | None"
    code: UserCode
    token_sample: "TokenSample | None" = None
    """The training rows, or a sample of them, as tokens."""
    why_no_token_sample: str = ""
    """Why the rows could not be rendered on this computer."""


def examine(
    source: JobFile, *, needs_data: bool = True, cache: dict[str, Any] | None = None, model: Model | None = None
) -> ExaminedJob:
    """Open the model's config, the data and the user's code, report the mistakes of all at once, and resolve defaults.

    Without `needs_data`, a job that gives its steps can do without a dataset that is still on the Hub. Jobs that are
    given the same `cache` read and render their data once. `model` is the job's, if that is a run's result.
    """
    # The imports within functions bring numpy and jinja, which the commands that only follow a run can do without.
    from orchestrator.rendering.sources import borrowed_templates

    refuse_stages(source)
    if source.job.command:
        code = find_user_code(source)
        workload = Workload(job=source.job, model=None, code_fingerprint=code.fingerprint, sent=code.summary)
        return ExaminedJob(source, workload, None, code)
    if cache is None:
        cache = {}
    defaulted = _defaulted_keys(source.job)
    mistakes: list[Mistake] = []
    dataset = None
    row_kind = None
    with _collecting(mistakes):
        model = model or find_model(source)
        source = _with_merge(with_adapter(_with_stored_quantization(source, model), model), model)
        mistakes += _unknown_targets(source, model)
    with _collecting(mistakes):
        dataset = _load_dataset(source, cache, may_be_missing=not needs_data and bool(source.job.train.steps))
        if dataset:
            row_kind = dataset.kind
        source = with_method(source, row_kind)
        code = find_user_code(source)
        task_sizes = size_tasks(source)
        if source.job.evaluation.patience and dataset and not dataset.eval:
            fix = "raise data.holdout, or give data.eval"
            mistakes.append(source.mistake("evaluation.patience", "no row is held out to stop early by", fix))
        metric = source.job.evaluation.metric
        if metric and metric not in metrics_of(source.job):
            fix = f"choose from {listed(metrics_of(source.job))}"
            mistakes.append(source.mistake("evaluation.metric", f"is not measured in {source.job.method.upper()}", fix))
    source = replace(source, job=with_defaults(source.job, row_kind))
    with _collecting(mistakes):
        borrowed = borrowed_templates(source)
    refuse(mistakes)
    assert model, "a model that was not found is among the mistakes"
    workload = Workload(
        job=source.job,
        model=model,
        code_fingerprint=code.fingerprint,
        sent=code.summary,
        rows_version=ROWS_VERSION,
        defaulted=defaulted,
        task_sizes=task_sizes,
    )
    if borrowed:
        digest = hashlib.sha256(repr(borrowed).encode()).hexdigest()
        workload = workload.but(template_digest=digest, chat_template=borrowed["default"])
    examined = _with_census(ExaminedJob(source, workload, dataset, code), model, borrowed, cache)
    return _resolve_from_data(examined, model)


def refuse_stages(source: JobFile) -> None:
    """Raise `BadInput` for a pipeline, where one run's job is needed."""
    if source.stages:
        fix = f"choose one with --set stage={source.stages[0].stage}; in Python, `pipeline` launches them all"
        raise BadInput(source.mistake("stages", "makes several runs, and this is for one", fix))


def _with_merge(source: JobFile, model: Model) -> JobFile:
    """Have an adapter merged if its base is a run's result, which no other program could find."""
    job = source.job
    if model.source == "run" and job.tuning != "full" and "merge" not in job.output.model_fields_set:
        return source.with_job(job.changed("output.merge", True))
    return source


def _defaulted_keys(job: Job) -> tuple[str, ...]:
    given = {f"train.{name}" for name in job.train.model_fields_set} | {"lora.train_fully"}
    return tuple(key for key in _RECIPE_KEYS if key not in given or job.get(key) in (None, "auto"))


def _load_dataset(source: JobFile, cache: dict[str, Any], *, may_be_missing: bool) -> "Dataset | None":
    from orchestrator.data.dataset import dataset_cache_key, load_dataset
    from orchestrator.data.sets import NotDownloaded

    try:
        key = dataset_cache_key(source)
        dataset: Dataset = cache.get(key) or load_dataset(source)
    except NotDownloaded:
        if may_be_missing:
            return None
        raise
    cache[key] = dataset
    return dataset


def _with_census(
    examined: ExaminedJob, model: Model, borrowed: dict[str, str] | None, cache: dict[str, Any]
) -> ExaminedJob:
    """Add the rows as tokens, or why this computer can't render them."""
    from orchestrator.data.dataset import dataset_cache_key
    from orchestrator.rendering.token_sample import sample_tokens
    from orchestrator.rendering.vocabulary import NoTokenizer

    if examined.dataset is None:
        return examined
    source = examined.source
    job = source.job
    options = [job.train.args.get(name) for name in ("chat_template_kwargs", "eos_token")]
    key = repr(
        (dataset_cache_key(source), model, job.chat_template, job.train.loss_on, job.grpo.system_prompt, options)
    )
    try:
        cache[key] = cache.get(key) or sample_tokens(source, model, examined.dataset, borrowed)
    except NoTokenizer as error:
        return examined._replace(why_no_token_sample=str(error))
    return examined._replace(token_sample=cache[key])


def _resolve_from_data(examined: ExaminedJob, model: Model) -> ExaminedJob:
    """Add the figures of the data, and resolve the settings that follow from them."""
    from orchestrator.planning.resolve import DataSize, measure_data, unlearnt_tokens, with_max_length

    job = examined.source.job
    dataset = examined.dataset
    token_sample = examined.token_sample
    unlearnt = []
    if token_sample and job.tuning != "full":
        unlearnt = unlearnt_tokens(job, model, token_sample)
    if job.lora.train_fully is None:
        must_train_head = bool(unlearnt) and job.defaults > 1 and "lm_head" not in job.lora.targets
        job = job.changed("lora.train_fully", ("lm_head",) if must_train_head else ())
    job = with_max_length(job, model.shape, dataset, token_sample)
    size = measure_data(job, dataset, token_sample) if dataset else DataSize(0, job.max_length)
    job, steps = with_steps(job, size.examples)
    workload = examined.workload.but(
        job=job,
        total_steps=steps,
        examples=size.examples,
        tokens_per_example=size.tokens_per_example,
        lengths=size.lengths,
        left_out_rows=size.left_out_rows,
        unlearnt_tokens=tuple(unlearnt),
    )
    if token_sample:
        workload = workload.but(chat_template=token_sample.renderer.chat.template)
    if dataset:
        workload = workload.but(
            train_rows=len(dataset.train),
            eval_rows=len(dataset.eval),
            train_sources={part.name: len(part.train) for part in dataset.parts if len(dataset.parts) > 1},
            eval_sources=dataset.eval_sources,
            regression_rows=len(dataset.regression),
            ignored_columns=dataset.ignored_columns[:10],
            data_fingerprint=dataset.fingerprint,
            eval_fingerprint=dataset.eval_fingerprint,
            dropped_rows=sum(dataset.dropped.values()),
            contamination=dataset.contamination,
        )
    return examined._replace(source=replace(examined.source, job=job), workload=workload)


def with_adapter(source: JobFile, model: Model) -> JobFile:
    """Give the job the LoRA settings of the adapter that it trains further, and refuse others that it names.

    Under full tuning the adapter is merged first, so the job stays as it is.
    """
    job = source.job
    if model.adapter is None or job.tuning == "full":
        return source
    adapter_lora = model.adapter.lora
    refuse(
        source.mistake(
            f"lora.{name}",
            f"is not that of the adapter in {model.adapter.name}, which training goes on from",
            "remove it, or start from a merged model (output.merge) to train a new adapter",
        )
        for name in ("rank", "alpha", "train_fully", "dora", "rslora")
        if name in job.lora.model_fields_set and _contradicts(getattr(job.lora, name), getattr(adapter_lora, name))
    )
    return replace(source, job=job.but(lora=adapter_lora.but(dropout=job.lora.dropout)))


def _contradicts(given: Any, of_adapter: Any) -> bool:
    if isinstance(given, tuple):
        return set(given) != set(of_adapter)
    return given not in {None, of_adapter}


def _with_stored_quantization(source: JobFile, model: Model) -> JobFile:
    """QLoRA takes a model that bitsandbytes has stored as it is, whatever the job's `quantization` says."""
    stored = model.quantization
    if source.job.tuning != "qlora" or stored is None or stored.method != BITSANDBYTES:
        return source
    return replace(source, job=source.job.but(quantization="int8" if stored.in_8_bits else "nf4"))


def with_method(source: JobFile, kind: str | None) -> JobFile:
    """Resolve `method: auto`. Without the `kind` of the rows, it is SFT unless the job names rewards."""
    job = source.job
    has_pairs = kind == "chosen"
    if job.method == "auto":
        if has_pairs:
            method = "dpo"
        elif job.grpo.rewards:
            method = "grpo"
        else:
            method = "sft"
        return replace(source, job=job.but(method=method))
    if kind is not None and has_pairs != (job.method == "dpo"):
        holds = "holds" if has_pairs else "does not hold"
        problem = f"is {job.method}, but the data {holds} chosen and rejected answers"
        raise BadInput(source.mistake("method", problem, "write auto, or say what to learn under data.columns"))
    return source


def _unknown_targets(source: JobFile, model: Model) -> list[Mistake]:
    """Find misspelt `lora.targets`. PEFT passes over one in silence, as long as another one matches."""
    if not model.shape.exact or model.shape.experts or model.adapter or source.job.tuning == "full":
        return []
    names = list(dict.fromkeys(linear.name for linear in model.shape.linears()))
    return [
        source.mistake("lora.targets", f"{target} is not a layer that can be adapted", f"choose from {listed(names)}")
        for target in source.job.lora.targets
        if target.rpartition(".")[2] not in {*names, "all-linear", "experts", "embed_tokens"}
    ]


@contextmanager
def _collecting(mistakes: list[Mistake]) -> Iterator[None]:
    """Add the mistakes of bad input within the block to the list, and go on after the block."""
    try:
        yield
    except BadInput as error:
        mistakes += error.mistakes
