"""All checks of a job whose model and data could be read."""

from collections.abc import Iterator

from pydantic import Field

from orchestrator.base.errors import Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.data.columns import ALIASES, LABELS, folded
from orchestrator.data.contamination import Contamination
from orchestrator.data.dataset import Dataset, Part
from orchestrator.job.evaluations import ANSWERED_ROWS
from orchestrator.job.load import JobFile
from orchestrator.planning.checks.adapter import check_adapter
from orchestrator.planning.checks.engine import check_engine
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.planning.checks.gguf import check_gguf
from orchestrator.planning.checks.lengths import Lengths, check_lengths, measure_lengths
from orchestrator.planning.checks.rewards import check_rewards
from orchestrator.planning.checks.scorers import check_scorers
from orchestrator.planning.checks.settings import check_command, check_settings
from orchestrator.planning.checks.sources import Contribution, check_sources, measure_sources
from orchestrator.planning.examine import ExaminedJob

MAX_DROPPED_SHARE = 0.25
"""If more of the rows are dropped, as duplicates or as contaminated, the user is warned."""
MAX_OVERLAP_SHARE = 0.05
"""The same, for held-out rows that overlap the training rows."""
SAMPLE_ROWS = 1000


class DataReport(Frozen):
    """How many rows a job reads, trains on and drops, and how long they are."""

    rows: int
    """All that were read from `data.train`."""
    fingerprint: str
    train_rows: int
    eval_rows: int
    dropped: dict[str, int]
    lengths: Lengths | None
    """Null if the tokenizer could not be had."""
    sources: tuple[Contribution, ...] = ()


class Check(Frozen):
    """All that `orchestrate check` has found in a job or a script."""

    findings: tuple[Finding, ...]
    data: DataReport | None = None
    benchmarks: tuple[Contamination, ...] = ()
    held_out: tuple[Contamination, ...] = ()
    fixed: tuple[Finding, ...] = ()
    """What `--fix` has mended in a script."""
    fixable: int = 0
    """How many of the findings `--fix` would mend."""
    notes: tuple[str, ...] = ()
    """What could not be checked."""
    stages: dict[str, "Check"] = Field(default_factory=dict, exclude_if=lambda stages: not stages)
    """Of a pipeline, the data of each stage. Their findings and notes are among the pipeline's."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def check_job(examined: ExaminedJob) -> Check:
    """Check a job's settings, rows, lengths and rewards, or the scripts of its own command."""
    source = examined.source
    dataset = examined.dataset
    if source.job.command:
        return Check(findings=tuple(check_command(source, examined.code)))
    findings = [*check_settings(source, examined.workload), *check_gguf(examined)]
    model = examined.workload.model
    if model:
        findings += check_engine(source, model, examined.code)
        findings += check_adapter(source, model)
    if dataset is None:
        return Check(findings=tuple(findings), notes=("The data was not checked: it has not been downloaded.",))
    for part in dataset.parts:
        findings += _check_rows(source, part)
    contributions = measure_sources(source.job, dataset, examined.token_sample)
    findings += check_sources(source, dataset, contributions)
    findings += _check_dropped_rows(source, dataset)
    findings += _check_contamination(source, dataset)
    notes = []
    lengths = None
    if examined.token_sample:
        lengths = measure_lengths(source.job, examined.token_sample)
        findings += check_lengths(source, examined.workload, examined.token_sample, lengths)
    else:
        notes.append(f"Lengths were not checked, nor was the chat template: {examined.why_no_token_sample}.")
    if source.job.method == "grpo":
        rewards = check_rewards(source, dataset, examined.token_sample)
        findings += rewards.findings
        notes += rewards.notes
    if source.job.evaluation.scorers:
        scorers = check_scorers(source, dataset.eval.spread(ANSWERED_ROWS))
        findings += scorers.findings
        notes += scorers.notes
    data = DataReport(
        rows=len(dataset.train.row_file),
        fingerprint=dataset.fingerprint,
        train_rows=len(dataset.train),
        eval_rows=len(dataset.eval),
        dropped=dataset.dropped,
        lengths=lengths,
        sources=contributions,
    )
    return Check(
        findings=tuple(findings),
        data=data,
        benchmarks=tuple(overlap for overlap in dataset.contamination if overlap.kind == "benchmark"),
        held_out=tuple(overlap for overlap in dataset.contamination if overlap.kind != "benchmark"),
        notes=tuple(notes),
    )


def _check_rows(source: JobFile, part: Part) -> Iterator[Finding]:
    """Find a source's columns that were probably meant to be learnt, and pairs that teach nothing."""
    sample = list(part.train[:SAMPLE_ROWS])
    read = part.read
    ignored = sorted(read.ignored_columns)
    labels = [name for name in ignored if folded(name) in LABELS]
    if labels and read.kind == "text":
        fix = f"set data.columns.completion: {labels[0]} to learn it, or data.ignore: [{labels[0]}] for the text alone"
        file, line = part.train.row_file.place(part.train.indexes[0])
        yield error(Mistake("would not be trained on, only the text beside it", fix, file, line, labels[0]), "degrades")
    equal_pairs = sum("chosen" in row and row["chosen"] == row["rejected"] for row in sample)
    if equal_pairs:
        problem = f"in {equal_pairs:,} of the first {len(sample):,} pairs, chosen and rejected are the same"
        yield warning(source.mistake(read.key, problem, "remove them; they teach nothing"), "wastes")
    answers = [name for name in ignored if folded(name) in ALIASES["completion"]]
    if answers and read.kind == "completion" and "completion" not in (read.source.columns or {}):
        problem = f"the column {answers[0]} is not trained on, because the rows have another that may be the answer"
        fix = f"say which is meant, such as data: {{columns: {{completion: {answers[0]}}}}}"
        yield warning(source.mistake(read.key, problem, fix), "degrades")


def _check_dropped_rows(source: JobFile, dataset: Dataset) -> Iterator[Finding]:
    rows = len(dataset.train.row_file)
    duplicates = dataset.dropped["duplicate"] + dataset.dropped["near_duplicate"]
    contaminated = dataset.dropped["contaminated"]
    listing = "`orchestrate data dropped` lists them"
    if duplicates > MAX_DROPPED_SHARE * rows:
        problem = f"{duplicates:,} of {rows:,} rows are dropped as duplicates"
        fix = f"{listing}; if they are meant to repeat, set data.dedupe: none"
        yield warning(source.mistake("data.train", problem, fix), "degrades")
    if contaminated > MAX_DROPPED_SHARE * rows:
        problem = f"{contaminated:,} of {rows:,} rows are dropped because they overlap what is evaluated on"
        fix = f"{listing}; data.decontaminate: false keeps them"
        yield warning(source.mistake("data.train", problem, fix), "degrades")


def _check_contamination(source: JobFile, dataset: Dataset) -> Iterator[Finding]:
    for overlap in dataset.contamination:
        if overlap.kind == "holdout" and overlap.contaminated > MAX_OVERLAP_SHARE * overlap.rows:
            problem = f"of the held-out rows, {overlap}, so their score will look too good"
            fix = "keep related rows together with data.group"
            yield warning(source.mistake("data.holdout", problem, fix), "degrades")
        elif overlap.kind != "holdout" and overlap.contaminated and not overlap.removed:
            problem = f"of the questions in {overlap.name}, {overlap}, so scores on it will look too good"
            yield warning(source.mistake("data.decontaminate", problem, "remove the setting"), "degrades")
