"""Checks, previews and overlaps as text."""

from collections.abc import Sequence

from rich.console import Console

from orchestrator.base.wording import counted, printable
from orchestrator.cli.views.tables import print_heading, print_table, print_text
from orchestrator.planning.checks.data import Overlap, PreviewedRow
from orchestrator.planning.checks.job import Check, DataReport

PAIRS_SHOWN = 20
_STYLES = {"trained": "green", "context": "dim", "cut": "red"}


def show_check(screen: Console, check: Check) -> None:
    if check.data:
        overlaps = [(f"Overlap with {each.name}", str(each)) for each in (*check.benchmarks, *check.held_out)]
        print_table(screen, [*_facts(check.data), *overlaps])
        screen.print()
    for finding in check.fixed:
        print_text(screen, f"mended: {finding.file}:{finding.line}: {finding.key}", "green")
    for finding in check.findings:
        print_text(screen, str(finding), "red" if finding.severity == "error" else "yellow")
    for note in check.notes:
        print_text(screen, note, "dim")
    errors, warnings = len(check.errors), len(check.findings) - len(check.errors)
    print_text(screen, f"{counted(errors, 'error')}, {counted(warnings, 'warning')}.", "bold")


def show_preview(screen: Console, rows: Sequence[PreviewedRow]) -> None:
    for row in rows:
        for number, spans in enumerate(row.sequences):
            print_heading(screen, f"{row.file}:{row.line}{_which(row, number)}")
            for span in spans:
                text = printable(span.text.replace("\n", "\\n"))
                screen.print(f"  {span.use:<7} {span.tokens:>5}  {text}", style=_STYLES[span.use], soft_wrap=True)


def _which(row: PreviewedRow, number: int) -> str:
    if row.is_pair:
        return (", chosen", ", rejected")[number]
    return f", example {number + 1} of {len(row.sequences)}" if len(row.sequences) > 1 else ""


def show_overlap(screen: Console, found: Overlap) -> None:
    a, b = found.a, found.b
    share = f"{b.overlapping:,} of the {b.rows:,} questions of {b.name} ({b.overlapping / b.rows:.2%})"
    print_text(screen, f"{share} overlap {a.overlapping:,} of the {a.rows:,} rows of {a.name}.")
    for row, question in found.pairs[:PAIRS_SHOWN]:
        screen.print()
        for place in (question, row):
            print_text(screen, f"  {place.file}:{place.line}: {place.text!r}")
    if hidden := found.pairs[PAIRS_SHOWN:]:
        print_text(screen, f"\n--json lists {len(hidden):,} more.", "dim")


def _facts(data: DataReport) -> list[tuple[str, str]]:
    dropped = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in data.dropped.items())
    facts = [
        ("Rows", f"{data.rows:,} read, {data.train_rows:,} trained on, {data.eval_rows:,} held out"),
        ("Dropped", dropped),
        ("Fingerprint", data.fingerprint),
    ]
    if lengths := data.lengths:
        sample = f", in a sample of {lengths.rows:,}" if lengths.rows < data.train_rows else ""
        cut = f"{lengths.truncated:,} cut, {lengths.untrained:,} left out"
        facts.append(("Tokens", ", ".join(f"{name} {count:,}" for name, count in lengths.percentiles.items()) + sample))
        facts.append((f"At {lengths.max_length:,} tokens", f"{cut}, {lengths.missing_end:,} without an end token"))
    return facts
