"""How the rows fare with the real tokenizer and `train.max_length`."""

import math
from collections.abc import Iterator

import numpy as np

from orchestrator.base.frozen import Frozen
from orchestrator.job.load import JobFile
from orchestrator.job.spec import Job
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.planning.placement.workload import Workload
from orchestrator.planning.resolve import LENGTH_STEP, context_of
from orchestrator.rendering.census import Census
from orchestrator.rendering.examples import within_length

MOST_LOST, MOST_UNENDED = 0.1, 0.5
"""Above these shares, a `train.max_length` that the job gives is refused."""


class Lengths(Frozen):
    """The training rows in tokens."""

    rows: int
    """Those that were measured: all training rows, or an even sample of them."""
    max_length: int
    percentiles: dict[str, int]
    """Tokens in a whole row. Of a pair it is the longer side, and for GRPO the prompt."""
    truncated: int
    """Rows that are trained on in part."""
    untrained: int
    """Rows that are left out."""
    missing_end: int
    """Rows that are cut before their end token."""
    lost_share: float
    """Of the tokens to be learnt, those that are cut or left out. Of a pair, the chosen side counts."""
    fitting_length: int
    """A `train.max_length` that holds 99% of the rows."""


def measure_lengths(job: Job, census: Census) -> Lengths:
    truncated = untrained = missing_end = wanted = trained = 0
    for row in census.rendered:
        kept, sides = within_length(row, job), slice(1 if row.form == "pair" else None)
        row_wanted = sum(example.trained_count for example in row.examples[sides])
        row_trained = sum(example.trained_count for example in kept[sides])
        wanted, trained = wanted + row_wanted, trained + row_trained
        untrained += not kept
        if kept and kept is not row.examples and job.train.truncate:
            truncated += 1
            missing_end += row_trained < row_wanted and job.train.args.get("truncation_mode") != "keep_end"
    lengths = [row.length for row in census.rendered]
    shares = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    percentiles = {name: int(np.percentile(lengths, share, method="higher")) for name, share in shares.items()}
    return Lengths(
        rows=len(lengths),
        max_length=job.max_length,
        percentiles=percentiles,
        truncated=truncated,
        untrained=untrained,
        missing_end=missing_end,
        lost_share=1 - trained / wanted if wanted else 0,
        fitting_length=_rounded(percentiles["p99"]),
    )


def check_lengths(source: JobFile, workload: Workload, census: Census, lengths: Lengths) -> Iterator[Finding]:
    job, limit = source.job, source.job.max_length
    is_ours = "train.max_length" in workload.defaulted
    loses_much = lengths.lost_share > MOST_LOST and job.defaults > 1
    longer = lengths.fitting_length if lengths.fitting_length > limit else _rounded(lengths.percentiles["max"])
    raise_it = f"set train.max_length: {longer}" + ", or auto" * (not is_ours)
    if lengths.untrained:
        first = next(number for number, row in enumerate(census.rendered) if not within_length(row, job))
        file, line = census.rows.spool.place(census.rows.indexes[first])
        which = f"{_of_rows(lengths.untrained, lengths)}, such as {file}:{line},"
        is_refused = lengths.untrained == lengths.rows
        if workload.shape and census.rendered[first].length > context_of(job, workload.shape) and is_ours:
            problem = f"{which} are beyond the model's context of {workload.shape.context:,} tokens, and are left out"
            mistake = source.mistake("train.max_length", problem, "shorten them, or choose a model with a longer one")
        elif is_ours and not job.train.truncate:
            problem = f"{which} are over {limit:,} tokens and would call for a larger GPU, so they are left out"
            mistake = source.mistake("train.max_length", problem, f"to train on them, {raise_it}")
        else:
            lack = "have no answer within" if job.train.truncate and job.method != "grpo" else "are over"
            problem = f"{which} {lack} {limit:,} tokens, and would be left out"
            problem += f", with {lengths.lost_share:.0%} of what is to be learnt" * loses_much
            mistake = source.mistake("train.max_length", problem, raise_it)
            is_refused = loses_much or lengths.untrained > MOST_LOST * lengths.rows
        yield error(mistake, "wastes") if is_refused else warning(mistake, "degrades")
    if lengths.missing_end:
        is_text = census.rendered[0].form == "text"
        problem = f"{_of_rows(lengths.missing_end, lengths)} are cut at {limit:,} tokens and lose their end token"
        problem += f", and {lengths.lost_share:.0%} of what is to be learnt is never trained on"
        mistake = source.mistake("train.max_length", problem, raise_it)
        is_refused = lengths.missing_end > MOST_UNENDED * lengths.rows and not is_text
        is_refused |= loses_much
        yield error(mistake, "degrades") if is_refused else warning(mistake, "degrades")


def _of_rows(count: int, lengths: Lengths) -> str:
    return f"{count:,} of {lengths.rows:,} rows ({count / lengths.rows:.1%})"


def _rounded(length: int) -> int:
    return math.ceil(length / LENGTH_STEP) * LENGTH_STEP
