"""A check's findings, and previewed, dropped and overlapping rows."""

import shlex
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from orchestrator.base.wording import counted, printable
from orchestrator.cli.output import print_line
from orchestrator.cli.views.tables import Fact, print_heading, print_table, print_text

if TYPE_CHECKING:
    from orchestrator.planning.checks.data import DroppedRow, Overlap, PreviewedRow
    from orchestrator.planning.checks.job import Check, DataReport

PAIRS_SHOWN = 20
_TOKEN_STYLES = {"trained": "green", "context": "dim", "cut": "red"}


def show_check(screen: Console, check: "Check", path: str) -> None:
    """Show what the check of the job or script at `path` has found and mended."""
    _show_data(screen, check)
    for name, stage in check.stages.items():
        print_text(screen, f"Stage {name}", "bold")
        _show_data(screen, stage)
    for finding in check.fixed:
        print_text(screen, f"mended: {finding.file}:{finding.line}: {finding.key}", "green")
    for finding in check.findings:
        print_text(screen, str(finding), "red" if finding.severity == "error" else "yellow")
    for note in check.notes:
        print_text(screen, note, "dim")
    errors = len(check.errors)
    warnings = len(check.findings) - errors
    print_text(screen, f"{counted(errors, 'error')}, {counted(warnings, 'warning')}.", "bold")
    if check.fixable:
        print_line(f"`orchestrate check {shlex.quote(path)} --fix` mends {check.fixable} of them.")


def _show_data(screen: Console, check: "Check") -> None:
    if check.data:
        facts = _data_facts(check.data)
        facts += [
            Fact(f"Overlap with {overlap.name}", str(overlap)) for overlap in (*check.benchmarks, *check.held_out)
        ]
        print_table(screen, facts)
        screen.print()
        if len(check.data.sources) > 1:
            _show_sources(screen, check.data)


def _show_sources(screen: Console, data: "DataReport") -> None:
    header = ("Source", "Read", "Dropped", "Trained on", "Of rows", "Of tokens", "Held out", "Shape")
    rows = [
        (
            source.name,
            f"{source.rows:,}",
            f"{sum(source.dropped.values()):,}",
            f"{source.train_rows:,}",
            f"{source.share:.0%}",
            "" if source.token_share is None else f"{source.token_share:.0%}",
            f"{source.eval_rows:,}",
            source.shape,
        )
        for source in data.sources
    ]
    print_table(screen, rows, header, right=range(1, 7))
    screen.print()


def _data_facts(data: "DataReport") -> list[Fact]:
    dropped = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in data.dropped.items())
    facts = [
        Fact("Rows", f"{data.rows:,} read, {data.train_rows:,} trained on, {data.eval_rows:,} held out"),
        Fact("Dropped", dropped),
        Fact("Fingerprint", data.fingerprint),
    ]
    lengths = data.lengths
    if lengths:
        tokens = ", ".join(f"{name} {count:,}" for name, count in lengths.percentiles.items())
        if lengths.rows < data.train_rows:
            tokens += f", in a sample of {lengths.rows:,}"
        cut = f"{lengths.truncated:,} cut, {lengths.untrained:,} left out"
        facts.append(Fact("Tokens", tokens))
        facts.append(Fact(f"At {lengths.max_length:,} tokens", f"{cut}, {lengths.missing_end:,} without an end token"))
    return facts


def show_preview(screen: Console, rows: "Sequence[PreviewedRow]") -> None:
    """Show each row's text in spans, coloured by whether they are trained, context or cut."""
    for row in rows:
        for index, spans in enumerate(row.sequences):
            print_heading(screen, _sequence_title(row, index))
            for span in spans:
                text = printable(span.text.replace("\n", "\\n"))
                screen.print(f"  {span.use:<7} {span.tokens:>5}  {text}", style=_TOKEN_STYLES[span.use], soft_wrap=True)


def _sequence_title(row: "PreviewedRow", index: int) -> str:
    place = f"{row.file}:{row.line}"
    if row.is_pair:
        side = ("chosen", "rejected")[index]
        return f"{place}, {side}"
    if len(row.sequences) > 1:
        return f"{place}, example {index + 1} of {len(row.sequences)}"
    return place


def show_dropped_rows(rows: "Iterable[DroppedRow]") -> None:
    """List each dropped row with the row that it repeats or overlaps."""
    count = 0
    for row in rows:
        count += 1
        relation = "overlaps" if row.reason == "contaminated" else f"{row.reason.replace('_', ' ')} of"
        other = row.because_of
        print_line(f"{row.file}:{row.line}: {relation} {other.file}:{other.line}: {row.text[:60]!r}")
    print_line(f"{counted(count, 'row')} dropped.")


def show_overlap(screen: Console, overlap: "Overlap") -> None:
    """Show how many questions overlap a row, and the first pairs of them."""
    rows = overlap.a
    questions = overlap.b
    share = questions.overlapping / questions.rows
    subject = f"{questions.overlapping:,} of the {questions.rows:,} questions of {questions.name} ({share:.2%})"
    print_text(screen, f"{subject} overlap {rows.overlapping:,} of the {rows.rows:,} rows of {rows.name}.")
    for row, question in overlap.pairs[:PAIRS_SHOWN]:
        screen.print()
        for place in (question, row):
            print_text(screen, f"  {place.file}:{place.line}: {place.text!r}")
    hidden = len(overlap.pairs) - PAIRS_SHOWN
    if hidden > 0:
        print_text(screen, f"\n--json lists {hidden:,} more.", "dim")
