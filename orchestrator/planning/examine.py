"""Opens a job's model, data and code, and resolves every default."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.wording import listed
from orchestrator.job.defaults import with_defaults, with_steps
from orchestrator.job.load import JobFile, refuse
from orchestrator.job.spec import Job
from orchestrator.job.user_code import UserCode, find_user_code
from orchestrator.model.lookup import Model, find_model
from orchestrator.planning.placement.workload import ROWS_VERSION, Workload

if TYPE_CHECKING:
    from orchestrator.data.dataset import Dataset
    from orchestrator.rendering.census import Census

_RESOLVED = (
    *("train.learning_rate", "train.warmup", "train.epochs", "train.batch_size", "train.max_length", "train.truncate"),
    *("train.loss_on", "lora.train_fully"),
)


class Examined(NamedTuple):
    """All that was found out about a job. The job of `source` is that of `workload`."""

    source: JobFile
    workload: Workload
    dataset: "Dataset | None"
    code: UserCode
    census: "Census | None" = None
    no_census: str = ""
    """Why the rows could not be rendered on this computer."""


def examine(source: JobFile, *, needs_data: bool = True, cache: dict[str, Any] | None = None) -> Examined:
    """Open the model's config, the data and the user's code, report the mistakes of all at once, and resolve defaults.

    Without `needs_data`, a job that gives its steps can do without a dataset that is still on the Hub. Jobs that are
    given the same `cache` read and render their data once.
    """
    # They bring numpy and jinja, which the commands that only follow a run can do without.
    from orchestrator.data.dataset import NotDownloaded, deciding_keys, load_dataset
    from orchestrator.rendering.sources import borrowed_templates

    if source.job.command:
        code = find_user_code(source)
        workload = Workload(job=source.job, model=None, code_fingerprint=code.fingerprint, sent=code.summary)
        return Examined(source, workload, None, code)
    mistakes: list[Mistake] = []
    dataset, cache = None, {} if cache is None else cache
    defaulted = _defaulted(source.job)
    with _collecting(mistakes):
        model = find_model(source)
        source = with_adapter(source, model)
        mistakes += _unknown_targets(source, model)
    with _collecting(mistakes):
        with suppress(*(() if needs_data or not source.job.train.steps else (NotDownloaded,))):
            key = deciding_keys(source)
            dataset = cache[key] = cache.get(key) or load_dataset(source)
        source = with_method(source, dataset.kind if dataset else None)
        code = find_user_code(source)
        if source.job.evaluation.patience and dataset and not dataset.eval:
            fix = "raise data.holdout, or give data.eval"
            mistakes.append(source.mistake("evaluation.patience", "no row is held out to stop early by", fix))
    source = replace(source, job=with_defaults(source.job, dataset.kind if dataset else None))
    with _collecting(mistakes):
        borrowed = borrowed_templates(source)
    refuse(mistakes)
    workload = Workload(
        job=source.job,
        model=model,
        code_fingerprint=code.fingerprint,
        sent=code.summary,
        rows_version=ROWS_VERSION,
        defaulted=defaulted,
        template_digest=hashlib.sha256(repr(borrowed).encode()).hexdigest() if borrowed else "",
        chat_template=borrowed["default"] if borrowed else None,
    )
    return _measured(_with_census(Examined(source, workload, dataset, code), model, borrowed, cache), model)


def _defaulted(job: Job) -> tuple[str, ...]:
    typed = {f"train.{name}" for name in job.train.model_fields_set} | {"lora.train_fully"}
    return tuple(key for key in _RESOLVED if key not in typed or job.get(key) in (None, "auto"))


def _with_census(examined: Examined, model: Model, borrowed: dict[str, str] | None, cache: dict[str, Any]) -> Examined:
    from orchestrator.data.dataset import deciding_keys
    from orchestrator.rendering.census import take_census
    from orchestrator.rendering.vocabulary import NoTokenizer

    source, job = examined.source, examined.source.job
    if examined.dataset is None:
        return examined
    options = [job.train.args.get(name) for name in ("chat_template_kwargs", "eos_token")]
    key = repr((deciding_keys(source), model, job.chat_template, job.train.loss_on, job.grpo.system_prompt, options))
    try:
        cache[key] = cache.get(key) or take_census(source, model, examined.dataset, borrowed)
    except NoTokenizer as why:
        return examined._replace(no_census=str(why))
    return examined._replace(census=cache[key])


def _measured(examined: Examined, model: Model) -> Examined:
    """With the figures of the data, and the settings that follow from them."""
    from orchestrator.planning.resolve import Size, size_of, unlearnt_tokens, with_length

    source, workload, dataset, _, census, _ = examined
    job = source.job
    unlearnt = unlearnt_tokens(job, model, census) if census and job.tuning != "full" else []
    if job.lora.train_fully is None:
        is_needed = unlearnt and job.defaults > 1 and "lm_head" not in job.lora.targets
        job = job.changed("lora.train_fully", ("lm_head",) if is_needed else ())
    job = with_length(job, model.shape, dataset, census)
    size = size_of(job, dataset, census) if dataset else Size(0, job.max_length)
    job, steps = with_steps(job, size.examples)
    workload = workload.but(
        job=job,
        total_steps=steps,
        tokens_per_example=size.tokens_per_example,
        left_out_rows=size.left_out_rows,
        unlearnt_tokens=tuple(unlearnt),
        chat_template=census.renderer.chat.template if census else workload.chat_template,
    )
    if dataset:
        workload = workload.but(
            train_rows=len(dataset.train),
            eval_rows=len(dataset.eval),
            ignored_columns=dataset.ignored_columns[:10],
            data_fingerprint=dataset.fingerprint,
            eval_fingerprint=dataset.eval_fingerprint,
            dropped_rows=sum(dataset.dropped.values()),
            contamination=dataset.contamination,
        )
    return examined._replace(source=replace(source, job=job), workload=workload)


def with_adapter(source: JobFile, model: Model) -> JobFile:
    """An adapter that is trained further keeps its own settings. Under full tuning it is merged first."""
    job = source.job
    if model.adapter is None or job.tuning == "full":
        return source
    theirs = model.adapter.lora
    refuse(
        source.mistake(
            f"lora.{name}",
            f"is not that of the adapter in {model.adapter.name}, which training goes on from",
            "remove it, or start from a merged model (output.merge) to train a new adapter",
        )
        for name in ("rank", "alpha", "train_fully")
        if name in job.lora.model_fields_set and getattr(job.lora, name) not in {None, getattr(theirs, name)}
    )
    return replace(source, job=job.but(lora=theirs.but(dropout=job.lora.dropout)))


def with_method(source: JobFile, kind: str | None) -> JobFile:
    """Resolve `method: auto`. Without the `kind` of the rows, it is SFT unless the job names rewards."""
    job, pairs = source.job, kind == "chosen"
    if job.method == "auto":
        return replace(source, job=job.but(method="dpo" if pairs else "grpo" if job.grpo.rewards else "sft"))
    if kind is not None and pairs != (job.method == "dpo"):
        problem = f"is {job.method}, but the data {'holds' if pairs else 'does not hold'} chosen and rejected answers"
        raise BadInput(source.mistake("method", problem, "write auto, or say what to learn under data.columns"))
    return source


def _unknown_targets(source: JobFile, model: Model) -> list[Mistake]:
    """PEFT passes over a misspelt target in silence, as long as another one matches."""
    if not model.shape.exact or model.shape.experts or model.adapter or source.job.tuning == "full":
        return []
    names = [linear.name for linear in model.shape.linears()]
    return [
        source.mistake("lora.targets", f"{target} is not a layer that can be adapted", f"choose from {listed(names)}")
        for target in source.job.lora.targets
        if target.rpartition(".")[2] not in {*names, "all-linear", "embed_tokens"}
    ]


@contextmanager
def _collecting(mistakes: list[Mistake]) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        mistakes += error.mistakes
