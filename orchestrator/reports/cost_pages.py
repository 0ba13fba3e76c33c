"""The page of the cost report: what was spent, on what, and what it would have cost elsewhere."""

import math
import os
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from typing import Literal

from orchestrator.base.masking import Masker
from orchestrator.base.wording import counted, dollars
from orchestrator.reports.job_settings import format_tags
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
from orchestrator.reports.wording import format_time
from orchestrator.run.attempt import ON_DEMAND
from orchestrator.run.costs import PARTS, RunCosts, Split, total_of

MOST_DAILY_BARS = 62
MOST_WEEKLY_BARS = 50
MOST_GROUPS = 400

_SHORT_PART_NAMES = dict(zip(PARTS, ("training", "start-up", "redone", "failed", "storage"), strict=True))
_LONG_PART_NAMES = (
    "Useful training",
    "Start-up and shutdown",
    "Redone work",
    "Failed attempts",
    "Storage and transfer",
)
_ALL_LISTS_THEM = Text("`orchestrate report --all` lists them all.", "dim")

BarUnit = Literal["day", "week", "month"]


def cost_page(report: Report, most_runs: int, to_the_others: Block = _ALL_LISTS_THEM) -> Page:
    """Lay out a report, with a table of the newest `most_runs` of its runs, and the way to any others."""
    page = Page("Cost report", f"{_describe_period(report)}. Made on {format_time(report.made_at)}.")
    page.blocks.extend(Text(warning, "bad") for warning in report.undeleted)
    if any(run.rehearsal for run in report.runs):
        notice = f"REHEARSAL: {dollars(report.rehearsed_usd)} of this was not spent. It is local time at cloud prices."
        page.blocks.append(Text(notice, "warning"))
    if report.runs:
        page.blocks.append(_figures(report))
        page.blocks.extend(_spending_blocks(report))
        page.blocks.extend(_elsewhere_blocks(report))
        page.blocks.extend(_group_blocks(report))
        page.blocks.extend(_run_list_blocks(report.runs, most_runs))
        if len(report.runs) > most_runs:
            page.blocks.append(to_the_others)
    else:
        page.blocks.append(Text("There are no runs in this period."))
    page.blocks.extend(Text(note, "dim") for note in report.notes)
    return page


def split_table(split: Split) -> Table:
    """Make the table of what an amount paid for."""
    parts = _parts(split)
    amounts = _format_parts(parts, split.usd, _digits(split.usd))
    rows = [
        (name, amount, _percent(usd, split.usd))
        for name, amount, usd in zip(_LONG_PART_NAMES, amounts, parts, strict=True)
    ]
    return Table(("spent on", "cost", "share"), rows, right=(1, 2))


def _parts(split: Split) -> list[float]:
    return [getattr(split, part) for part in PARTS]


def _digits(total_usd: float) -> int:
    """Count the decimals that a total is shown with. All amounts of its page have as many."""
    return len(dollars(total_usd).rpartition(".")[2])


def _format_usd(usd: float, digits: int) -> str:
    return f"${usd:,.{digits}f}"


def _format_parts(parts: Sequence[float], total: float, digits: int) -> list[str]:
    return [_format_usd(usd, digits) for usd in _round_to_total(parts, total, digits)]


def _round_to_total(parts: Sequence[float], total: float, digits: int) -> list[float]:
    """Round the parts so that they add up to the total as it is shown, by the largest remainder method."""
    scale = 10**digits
    exact = [usd * scale for usd in parts]
    units = [math.floor(amount) for amount in exact]
    missing = round(round(total, digits) * scale) - sum(units)
    by_remainder = sorted(range(len(exact)), key=lambda index: -(exact[index] % 1))
    for index in by_remainder[: max(missing, 0)]:
        units[index] += 1
    return [amount / scale for amount in units]


def _percent(usd: float, total_usd: float) -> str:
    return f"{usd / total_usd:.0%}" if total_usd else ""


def _describe_period(report: Report) -> str:
    if report.since and report.until:
        return f"From {format_time(report.since)} until {format_time(report.until)}"
    if report.since:
        return f"Since {format_time(report.since)}"
    if report.until:
        return f"Until {format_time(report.until)}"
    return "All runs"


def _figures(report: Report) -> Figures:
    split = report.split
    digits = _digits(report.total_usd)
    attempts = sum(len(run.attempts) for run in report.runs)
    confirmed, estimated = _format_parts((report.confirmed_usd, report.estimated_usd), split.usd, digits)
    figures = [
        Figure("Total", dollars(split.usd), f"{counted(len(report.runs), 'run')}, {counted(attempts, 'attempt')}"),
        Figure("Confirmed by bills", confirmed, f"{estimated} is estimated"),
    ]
    if split.usd:
        training, *_ = _format_parts(_parts(split), split.usd, digits)
        figures.append(Figure("Useful training", _percent(split.training_usd, split.usd), training))
    for elsewhere in report.elsewhere:
        if elsewhere.where == ON_DEMAND and elsewhere.usd:
            difference = _difference(elsewhere, digits, with_percent=False)
            hint = f"it would be {_format_usd(elsewhere.usd, digits)}"
            figures.append(Figure("Against on-demand", difference.text, hint, difference.tone))
    return Figures(figures)


def _spending_blocks(report: Report) -> Iterator[Block]:
    yield Heading("Where it went")
    if report.total_usd:
        yield _spending_chart(report.days)
    yield split_table(report.split)


def _spending_chart(days: Sequence[Group]) -> Bars:
    """Chart the spending by day, week or month. Days without spending keep their place."""
    spending = {date.fromisoformat(day.key): day for day in days}
    first_day = min(spending)
    day_count = (max(spending) - first_day).days + 1
    unit = _bar_unit(day_count)
    bars: dict[str, list[Group]] = {}
    for offset in range(day_count):
        day = first_day + timedelta(days=offset)
        bar = bars.setdefault(_bar_label(day, unit), [])
        if day in spending:
            bar.append(spending[day])
    totals = [total_of(bar) for bar in bars.values()]
    series: dict[str, Sequence[float]] = {
        name: [total[part] for total in totals] for part, name in _SHORT_PART_NAMES.items()
    }
    return Bars(f"Dollars for each {unit}", list(bars), series, over_time=True)


def _bar_unit(day_count: int) -> BarUnit:
    if day_count <= MOST_DAILY_BARS:
        return "day"
    if day_count <= MOST_WEEKLY_BARS * 7:
        return "week"
    return "month"


def _bar_label(day: date, unit: BarUnit) -> str:
    if unit == "month":
        return f"{day:%b %Y}"
    if unit == "week":
        day -= timedelta(days=day.weekday())
    return f"{day.day} {day:%b}"


def _elsewhere_blocks(report: Report) -> Iterator[Block]:
    priced = [elsewhere for elsewhere in report.elsewhere if elsewhere.usd or elsewhere.paid_usd]
    if not priced:
        return
    names = ["on demand" if elsewhere.where == ON_DEMAND else elsewhere.where for elsewhere in priced]
    yield Heading("The same work elsewhere")
    series: dict[str, Sequence[float]] = {
        "we paid": [elsewhere.paid_usd for elsewhere in priced],
        "cost there": [elsewhere.usd for elsewhere in priced],
    }
    yield Bars("What we paid, and what the same work would have cost", names, series)
    digits = _digits(report.total_usd)
    rows = [
        (
            name,
            _format_usd(elsewhere.paid_usd, digits),
            _format_usd(elsewhere.usd, digits),
            _difference(elsewhere, digits, with_percent=True),
            _percent(elsewhere.paid_usd, report.total_usd),
            _price_source(elsewhere),
        )
        for name, elsewhere in zip(names, priced, strict=True)
    ]
    header = ("against", "we paid", "cost there", "difference", "share compared", "prices")
    yield Table(header, rows, right=(1, 2, 3, 4))
    yield Text(
        "These are predictions. A provider's row covers the work that ran elsewhere, and that it could have run.", "dim"
    )


def _difference(elsewhere: Elsewhere, digits: int, *, with_percent: bool) -> Cell:
    """Say how much less or more we paid, going by the amounts as they are shown."""
    saved_usd = round(elsewhere.usd, digits) - round(elsewhere.paid_usd, digits)
    if not saved_usd:
        return Cell("the same")
    amount = _format_usd(abs(saved_usd), digits)
    percent = ""
    if with_percent and elsewhere.usd:
        percent = f" ({_percent(abs(elsewhere.saved_usd), elsewhere.usd)})"
    if saved_usd > 0:
        return Cell(f"{amount} less{percent}", "good")
    return Cell(f"{amount} more{percent}", "bad")


def _price_source(elsewhere: Elsewhere) -> str:
    if not elsewhere.bundled_usd:
        return "of that time"
    if elsewhere.bundled_usd == elsewhere.usd:
        return "snapshot"
    return f"{_percent(elsewhere.bundled_usd, elsewhere.usd)} snapshot"


def _group_blocks(report: Report) -> Iterator[Block]:
    grouping = "GPU" if report.by == "gpu" else report.by.replace("tag:", "tag ", 1)
    digits = _digits(report.total_usd)
    totals = _round_to_total([group.usd for group in report.groups], report.total_usd, digits)
    rows = [
        (group.key, _format_usd(total, digits), *_format_parts(_parts(group), total, digits), f"{group.runs:,}")
        for group, total in zip(report.groups, totals, strict=True)
    ]
    if rows:
        yield Heading(f"By {grouping}")
        # The latest days, or else the dearest groups.
        shown = rows[-MOST_GROUPS:] if report.by == "day" else rows[:MOST_GROUPS]
        yield Table((grouping, "total", *_SHORT_PART_NAMES.values(), "runs"), shown, right=range(1, 8))
    if len(rows) > MOST_GROUPS:
        yield Text(f"{len(rows) - MOST_GROUPS:,} more are in the JSON.", "dim")


def _run_list_blocks(runs: Sequence[RunCosts], most: int) -> Iterator[Block]:
    yield Heading("Runs" if len(runs) <= most else f"The newest {most} of {len(runs):,} runs")
    mask = Masker(os.environ)
    rows = [
        (
            run_cell(run.id),
            run.name,
            state_cell(run.standing or run.state),
            format_time(run.created_at),
            f"{len(run.attempts):,}",
            dollars(run.usd),
            _cost_basis(run),
            _token_price(run),
            format_tags(run.tags, mask),
        )
        for run in reversed(runs[-most:])
    ]
    header = ("run", "name", "state", "started", "attempts", "cost", "cost is", "per 1M tokens", "tags")
    yield Table(header, rows, right=(4, 5))


def _token_price(run: RunCosts) -> str:
    cost = run.token_cost
    return f"{dollars(cost.usd_per_million_tokens)} {cost.estimate}" if cost and cost.usd_per_million_tokens else ""


def _cost_basis(run: RunCosts) -> str:
    if run.rehearsal:
        return "rehearsal"
    confirmed = [attempt.confirmed for attempt in run.attempts if attempt.usd]
    if not any(confirmed):
        return "estimated"
    return "confirmed" if all(confirmed) else "partly confirmed"
