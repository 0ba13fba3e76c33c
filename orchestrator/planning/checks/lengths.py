"""How the rows fare with the real tokenizer and `train.max_length`."""

from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.base.frozen import Frozen
from orchestrator.job.load import JobFile
from orchestrator.job.spec import Job
from orchestrator.planning.checks.finding import Finding, error, warning
from orchestrator.planning.placement.workload import Workload
from orchestrator.planning.resolve import longest_row_tokens, round_up_length
from orchestrator.rendering.examples import Example, Rendered, within_length
from orchestrator.rendering.token_sample import TokenSample

MAX_LOST_SHARE = 0.1
"""A `train.max_length` that the job gives is refused if it loses more of the rows, or of the tokens to be learnt."""
MAX_UNENDED_SHARE = 0.5
"""It is also refused if it cuts the end token off more of the rows."""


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


def measure_lengths(job: Job, token_sample: TokenSample) -> Lengths:
    """Measure the rows in tokens, and count what the job's `train.max_length` cuts or leaves out."""
    keeps_end = job.train.args.get("truncation_mode") == "keep_end"
    truncated = untrained = missing_end = 0
    all_tokens = kept_tokens = 0
    for row in token_sample.rendered:
        kept = within_length(row, job)
        row_tokens = _tokens_to_learn(row, row.examples)
        kept_row_tokens = _tokens_to_learn(row, kept)
        all_tokens += row_tokens
        kept_tokens += kept_row_tokens
        if not kept:
            untrained += 1
        elif kept is not row.examples and job.train.truncate:
            truncated += 1
            if kept_row_tokens < row_tokens and not keeps_end:
                missing_end += 1
    lengths = [row.length for row in token_sample.rendered]
    shares = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    percentiles = {name: int(np.percentile(lengths, share, method="higher")) for name, share in shares.items()}
    return Lengths(
        rows=len(lengths),
        max_length=job.max_length,
        percentiles=percentiles,
        truncated=truncated,
        untrained=untrained,
        missing_end=missing_end,
        lost_share=1 - kept_tokens / all_tokens if all_tokens else 0,
        fitting_length=round_up_length(percentiles["p99"]),
    )


def check_lengths(
    source: JobFile, workload: Workload, token_sample: TokenSample, lengths: Lengths
) -> Iterator[Finding]:
    """Report the rows that `train.max_length` leaves out, and those that it cuts before their end."""
    if lengths.untrained:
        yield _report_left_out_rows(source, workload, token_sample, lengths)
    if lengths.missing_end:
        yield _report_cut_rows(source, workload, token_sample, lengths)


def _report_left_out_rows(source: JobFile, workload: Workload, token_sample: TokenSample, lengths: Lengths) -> Finding:
    job = source.job
    first = next(index for index, row in enumerate(token_sample.rendered) if not within_length(row, job))
    file, line = token_sample.rows.row_file.place(token_sample.rows.indexes[first])
    rows = f"{_share_of_rows(lengths.untrained, lengths)}, such as {file}:{line},"
    is_defaulted = "train.max_length" in workload.defaulted
    is_refused = lengths.untrained == lengths.rows
    fix = _suggest_longer(workload, lengths)
    if (
        is_defaulted
        and workload.shape
        and token_sample.rendered[first].length > longest_row_tokens(job, workload.shape)
    ):
        problem = f"{rows} are beyond the model's context of {workload.shape.context:,} tokens, and are left out"
        fix = "shorten them, or choose a model with a longer one"
    elif is_defaulted and not job.train.truncate:
        problem = f"{rows} are over {job.max_length:,} tokens and would call for a larger GPU, so they are left out"
        fix = f"to train on them, {fix}"
    else:
        cause = "have no answer within" if job.train.truncate and job.method != "grpo" else "are over"
        problem = f"{rows} {cause} {job.max_length:,} tokens, and would be left out"
        is_refused = lengths.untrained > MAX_LOST_SHARE * lengths.rows
        if _loses_too_much(job, lengths):
            problem += f", with {lengths.lost_share:.0%} of what is to be learnt"
            is_refused = True
    mistake = source.mistake("train.max_length", problem, fix)
    if is_refused:
        return error(mistake, "wastes")
    return warning(mistake, "degrades")


def _report_cut_rows(source: JobFile, workload: Workload, token_sample: TokenSample, lengths: Lengths) -> Finding:
    problem = (
        f"{_share_of_rows(lengths.missing_end, lengths)} are cut at {source.job.max_length:,} tokens "
        f"and lose their end token, and {lengths.lost_share:.0%} of what is to be learnt is never trained on"
    )
    mistake = source.mistake("train.max_length", problem, _suggest_longer(workload, lengths))
    is_text = all(row.form == "text" for row in token_sample.rendered)
    most_lack_an_end = lengths.missing_end > MAX_UNENDED_SHARE * lengths.rows
    if (most_lack_an_end and not is_text) or _loses_too_much(source.job, lengths):
        return error(mistake, "degrades")
    return warning(mistake, "degrades")


def _tokens_to_learn(row: Rendered, examples: Sequence[Example]) -> int:
    """Count the trained tokens in these examples of a row. Of a pair, only the chosen side counts."""
    if row.form == "pair":
        examples = examples[:1]
    return sum(example.trained_count for example in examples)


def _loses_too_much(job: Job, lengths: Lengths) -> bool:
    return lengths.lost_share > MAX_LOST_SHARE and job.defaults > 1


def _suggest_longer(workload: Workload, lengths: Lengths) -> str:
    longer = lengths.fitting_length
    if longer <= lengths.max_length:
        longer = round_up_length(lengths.percentiles["max"])
    if "train.max_length" in workload.defaulted:
        return f"set train.max_length: {longer}"
    return f"set train.max_length: {longer}, or auto"


def _share_of_rows(count: int, lengths: Lengths) -> str:
    return f"{count:,} of {lengths.rows:,} rows ({count / lengths.rows:.1%})"
