"""The report of what was spent."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta

from orchestrator.base.wording import counted, dollars
from orchestrator.reports.page import (
    Bars,
    Block,
    Cell,
    Figure,
    Figures,
    Heading,
    Page,
    Table,
    Text,
    run_cell,
    state_cell,
)
from orchestrator.reports.summary import Elsewhere, Group, Report
from orchestrator.run.attempt import ON_DEMAND
from orchestrator.run.costs import PARTS, RunCosts, Split, total_of

PART_NAMES = dict(zip(PARTS, ("training", "start-up", "redone", "failed", "storage"), strict=True))
MOST_BARS = 62
MOST_GROUPS = 400

_MEANINGS = ("Useful training", "Start-up and shutdown", "Redone work", "Failed attempts", "Storage and transfer")


def cost_page(report: Report, most_runs: int) -> Page:
    page = Page("Cost report", f"{_period(report)}. Made on {_time(report.made_at)}.")
    page.blocks.extend(Text(warning, "bad") for warning in report.undeleted)
    if any(run.rehearsal for run in report.runs):
        said = f"REHEARSAL: {dollars(report.rehearsed_usd)} of this was not spent. It is local time at cloud prices."
        page.blocks.append(Text(said, "warning"))
    if report.runs:
        page.blocks.extend((_figures(report), *_spending(report), *_elsewhere(report), *_groups(report)))
        page.blocks.extend(_runs(report.runs, most_runs))
    else:
        page.blocks.append(Text("There are no runs in this period."))
    page.blocks.extend(Text(note, "dim") for note in report.notes)
    return page


def split_table(split: Split) -> Table:
    parts = [getattr(split, part) for part in PARTS]
    shown = zip(_MEANINGS, _shared_out(parts, split.usd, _digits(split.usd)), parts, strict=True)
    return Table(
        ("", "cost", "share"), [(name, text, _share(usd, split.usd)) for name, text, usd in shown], right=(1, 2)
    )


def _digits(total_usd: float) -> int:
    """All amounts of a page have as many as its total."""
    return len(dollars(total_usd).rpartition(".")[2])


def _amount(usd: float, digits: int) -> str:
    return f"${usd:,.{digits}f}"


def _shared_out(parts: Sequence[float], total: float, digits: int) -> list[str]:
    return [_amount(each, digits) for each in _rounded(parts, total, digits)]


def _rounded(parts: Sequence[float], total: float, digits: int) -> list[float]:
    """So that they add up to the total as it is shown. Those that lose most by being cut get the rest."""
    exact = [each * 10**digits for each in parts]
    missing = round(round(total, digits) * 10**digits) - sum(map(math.floor, exact))
    raised = set(sorted(range(len(exact)), key=lambda number: -(exact[number] % 1))[: max(missing, 0)])
    return [(math.floor(each) + (number in raised)) / 10**digits for number, each in enumerate(exact)]


def _period(report: Report) -> str:
    if report.since and report.until:
        return f"From {_time(report.since)} until {_time(report.until)}"
    if report.since:
        return f"Since {_time(report.since)}"
    return f"Until {_time(report.until)}" if report.until else "All runs"


def _time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def _share(usd: float, of: float) -> str:
    return f"{usd / of:.0%}" if of else ""


def _figures(report: Report) -> Figures:
    attempts, split, digits = sum(len(run.attempts) for run in report.runs), report.split, _digits(report.total_usd)
    confirmed, estimated = _shared_out((report.confirmed_usd, report.estimated_usd), split.usd, digits)
    figures = [
        Figure("Total", dollars(split.usd), f"{counted(len(report.runs), 'run')}, {counted(attempts, 'attempt')}"),
        Figure("Confirmed by bills", confirmed, f"{estimated} is estimated"),
    ]
    if split.usd:
        training, *_ = _shared_out([getattr(split, part) for part in PARTS], split.usd, digits)
        figures.append(Figure("Useful training", _share(split.training_usd, split.usd), training))
    for each in (each for each in report.elsewhere if each.where == ON_DEMAND and each.usd):
        said, hint = _difference(each, digits), f"it would be {_amount(each.usd, digits)}"
        figures.append(Figure("Against on-demand", said.text.partition(" (")[0], hint, said.tone))
    return Figures(figures)


def _spending(report: Report) -> Iterator[Block]:
    yield Heading("Where it went")
    if report.total_usd:
        unit, bars = _buckets(report.days)
        totals = [total_of(days) for days in bars.values()]
        series: dict[str, Sequence[float]] = {
            name: [each[part] for each in totals] for part, name in PART_NAMES.items()
        }
        yield Bars(f"Dollars for each {unit}", list(bars), series, over_time=True)
    yield split_table(report.split)


def _buckets(days: Sequence[Group]) -> tuple[str, dict[str, list[Group]]]:
    """Days without spending keep their place."""
    known = {date.fromisoformat(each.key): each for each in days}
    first, count = min(known), (max(known) - min(known)).days + 1
    unit = "day" if count <= MOST_BARS else "week" if count <= 50 * 7 else "month"
    bars: dict[str, list[Group]] = defaultdict(list)
    for day in (first + timedelta(days=number) for number in range(count)):
        start = day - timedelta(days=day.weekday() * (unit == "week"))
        bars[f"{day:%b %Y}" if unit == "month" else f"{start.day} {start:%b}"] += filter(None, [known.get(day)])
    return unit, bars


def _elsewhere(report: Report) -> Iterator[Block]:
    if not (priced := [each for each in report.elsewhere if each.usd or each.paid_usd]):
        return
    names = ["on demand" if each.where == ON_DEMAND else each.where for each in priced]
    yield Heading("The same work elsewhere")
    series = {"we paid": [each.paid_usd for each in priced], "it would have cost": [each.usd for each in priced]}
    yield Bars("What we paid, and what the same work would have cost", names, dict(series))
    digits = _digits(report.total_usd)
    rows = [
        (
            name,
            _difference(each, digits),
            _amount(each.paid_usd, digits),
            _amount(each.usd, digits),
            _share(each.paid_usd, report.total_usd),
            _prices(each),
        )
        for name, each in zip(names, priced, strict=True)
    ]
    yield Table(("against", "we paid", "here", "there", "of the total", "prices"), rows, right=(1, 2, 3, 4))
    yield Text(
        "These are predictions. A provider's row covers the work that ran elsewhere, and that it could have run.", "dim"
    )


def _difference(elsewhere: Elsewhere, digits: int) -> Cell:
    saved = round(elsewhere.usd, digits) - round(elsewhere.paid_usd, digits)
    if not saved:
        return Cell("the same")
    share = f" ({_share(abs(elsewhere.saved_usd), elsewhere.usd)})" if elsewhere.usd else ""
    words = "less" if saved > 0 else "more"
    return Cell(f"{_amount(abs(saved), digits)} {words}{share}", "good" if saved > 0 else "bad")


def _prices(elsewhere: Elsewhere) -> str:
    if not elsewhere.bundled_usd:
        return "of that time"
    return (
        "snapshot"
        if elsewhere.bundled_usd == elsewhere.usd
        else f"{_share(elsewhere.bundled_usd, elsewhere.usd)} snapshot"
    )


def _groups(report: Report) -> Iterator[Block]:
    what = "GPU" if report.by == "gpu" else report.by.replace("tag:", "tag ", 1)
    digits = _digits(report.total_usd)
    totals = _rounded([each.usd for each in report.groups], report.total_usd, digits)
    rows = [
        (
            each.key,
            _amount(total, digits),
            *_shared_out([getattr(each, part) for part in PARTS], total, digits),
            f"{each.runs:,}",
        )
        for each, total in zip(report.groups, totals, strict=True)
    ]
    if rows:
        yield Heading(f"By {what}")
        shown = rows[-MOST_GROUPS:] if report.by == "day" else rows[:MOST_GROUPS]
        yield Table((what, "total", *PART_NAMES.values(), "runs"), shown, right=range(1, 8))
    if len(rows) > MOST_GROUPS:
        yield Text(f"{len(rows) - MOST_GROUPS:,} more are in the JSON.", "dim")


def _runs(runs: Sequence[RunCosts], most: int) -> Iterator[Block]:
    yield Heading("Runs" if len(runs) <= most else f"The newest {most} of {len(runs):,} runs")
    rows = [
        (
            run_cell(run.id),
            run.name,
            state_cell(run.state),
            _time(run.created_at),
            f"{len(run.attempts):,}",
            dollars(run.usd),
            _basis(run),
            ", ".join(f"{key}={value}" for key, value in run.tags.items()),
        )
        for run in reversed(runs[-most:])
    ]
    yield Table(("run", "name", "state", "started", "attempts", "cost", "basis", "tags"), rows, right=(4, 5))


def _basis(run: RunCosts) -> str:
    confirmed = {each.confirmed for each in run.attempts if each.usd}
    if run.rehearsal or True not in confirmed:
        return "rehearsal" if run.rehearsal else "estimated"
    return "partly confirmed" if False in confirmed else "confirmed"
