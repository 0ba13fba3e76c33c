"""All checks of a job whose model and data could be read."""

from collections.abc import Iterator

from orchestrator.base.errors import Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.data.columns import ALIASES, LABELS, folded
from orchestrator.data.contamination import Contamination
from orchestrator.data.dataset import Dataset
from orchestrator.job.load import JobFile
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.planning.checks.lengths import Lengths, check_lengths, measure_lengths
from orchestrator.planning.checks.rewards import check_rewards
from orchestrator.planning.checks.settings import check_command, check_settings
from orchestrator.planning.examine import Examined

MANY_DROPPED, MUCH_OVERLAP = 0.25, 0.05


class DataReport(Frozen):
    rows: int
    """All that were read from `data.train`."""
    fingerprint: str
    train_rows: int
    eval_rows: int
    dropped: dict[str, int]
    lengths: Lengths | None
    """Null if the tokenizer could not be had."""


class Check(Frozen):
    findings: tuple[Finding, ...]
    data: DataReport | None = None
    benchmarks: tuple[Contamination, ...] = ()
    held_out: tuple[Contamination, ...] = ()
    fixed: tuple[Finding, ...] = ()
    """What `--fix` has mended in a script."""
    fixable: int = 0
    notes: tuple[str, ...] = ()
    """What could not be checked."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def check_job(examined: Examined) -> Check:
    source, workload, dataset, code, census, no_census = examined
    if source.job.command:
        return Check(findings=tuple(check_command(source, code)))
    findings, notes, lengths = list(check_settings(source, workload)), [], None
    if dataset is None:
        return Check(findings=tuple(findings), notes=("The data was not checked: it has not been downloaded.",))
    findings += _check_rows(source, dataset)
    if census:
        lengths = measure_lengths(source.job, census)
        findings += check_lengths(source, workload, census, lengths)
    else:
        notes.append(f"Lengths were not checked, nor was the chat template: {no_census}.")
    if source.job.method == "grpo":
        findings += check_rewards(source, dataset, census, notes)
    data = DataReport(
        rows=len(dataset.train.spool),
        fingerprint=dataset.fingerprint,
        train_rows=len(dataset.train),
        eval_rows=len(dataset.eval),
        dropped=dataset.dropped,
        lengths=lengths,
    )
    return Check(
        findings=tuple(findings),
        data=data,
        benchmarks=tuple(each for each in dataset.contamination if each.kind == "benchmark"),
        held_out=tuple(each for each in dataset.contamination if each.kind != "benchmark"),
        notes=tuple(notes),
    )


def _check_rows(source: JobFile, dataset: Dataset) -> Iterator[Finding]:
    rows, dropped = len(dataset.train.spool), dataset.dropped
    first = list(dataset.train[:1000])
    labels = [name for name in dataset.ignored_columns if folded(name) in LABELS and name != source.job.data.group]
    if labels and dataset.kind == "text":
        fix = f"set data.columns.completion: {labels[0]} to learn it, or data.ignore: [{labels[0]}] for the text alone"
        place = dataset.train.spool.place(dataset.train.indexes[0])
        yield error(Mistake("would not be trained on, only the text beside it", fix, *place, labels[0]), "degrades")
    if same := sum("chosen" in row and row["chosen"] == row["rejected"] for row in first):
        problem = f"in {same:,} of the first {len(first):,} pairs, chosen and rejected are the same"
        yield warning(source.mistake("data.train", problem, "remove them; they teach nothing"), "wastes")
    if answers := [name for name in dataset.ignored_columns if folded(name) in ALIASES["completion"]]:
        problem = f"the column {answers[0]} is not trained on, because the rows have another that may be the answer"
        fix = f"say which is meant, such as data: {{columns: {{completion: {answers[0]}}}}}"
        if "completion" in first[0] and "completion" not in source.job.data.columns:
            yield warning(source.mistake("data.train", problem, fix), "degrades")
    listing = "`orchestrate data dropped` lists them"
    if (repeats := dropped["duplicate"] + dropped["near_duplicate"]) > MANY_DROPPED * rows:
        problem = f"{repeats:,} of {rows:,} rows are dropped as duplicates"
        fix = f"{listing}; if they are meant to repeat, set data.dedupe: none"
        yield warning(source.mistake("data.train", problem, fix), "degrades")
    if dropped["contaminated"] > MANY_DROPPED * rows:
        problem = f"{dropped['contaminated']:,} of {rows:,} rows are dropped because they overlap what is evaluated on"
        fix = f"{listing}; data.decontaminate: false keeps them"
        yield warning(source.mistake("data.train", problem, fix), "degrades")
    for each in dataset.contamination:
        if each.kind == "holdout" and each.contaminated > MUCH_OVERLAP * each.rows:
            problem = f"of the held-out rows, {each}, so their score will look too good"
            yield warning(
                source.mistake("data.holdout", problem, "keep related rows together with data.group"), "degrades"
            )
        elif each.kind != "holdout" and each.contaminated and not each.removed:
            problem = f"of the questions in {each.name}, {each}, so scores on it will look too good"
            yield warning(source.mistake("data.decontaminate", problem, "remove the setting"), "degrades")
