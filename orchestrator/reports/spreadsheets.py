"""Reports and plans as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from functools import lru_cache

from orchestrator.base.wording import printable
from orchestrator.planning.placement.plan import Plan
from orchestrator.reports.summary import Report
from orchestrator.run.costs import DIGITS, PARTS

_OF_AN_ATTEMPT = (
    *("provider", "instance", "gpu", "gpu_count", "region", "market", "usd_per_hour", "started_at", "billed_until"),
    *("resumed_from", "last_step", "kept_steps", "end_reason", "usd", *PARTS),
)
_OF_AN_OFFER = (
    *("id", "provider", "instance", "gpu", "gpu_count", "region", "zone", "tier", "market", "usd_per_hour"),
    *("price_source", "price_as_of"),
)
_OF_A_CANDIDATE = (
    "micro_batch",
    "hours",
    "hours_low",
    "hours_high",
    "usd_to_finish",
    "usd_low",
    "usd_high",
    "estimate",
)


def report_csv(report: Report) -> str:
    """One row for each attempt, and none for a total, so that a column can be summed."""
    tags = sorted({key for run in report.runs for key in run.tags})
    places = [each.where for each in report.elsewhere]
    header = ["run", "name", "state", "attempt", *_OF_AN_ATTEMPT, "basis"]
    header += [*(f"usd_if_{each}" for each in places), *(f"tag:{key}" for key in tags)]
    rows = (
        (
            *(run.id, run.name, run.state, attempt.number),
            *map(vars(attempt).get, _OF_AN_ATTEMPT),
            "rehearsal" if run.rehearsal else "confirmed" if attempt.confirmed else "estimated",
            *map(attempt.elsewhere_usd.get, places),
            *map(run.tags.get, tags),
        )
        for run in report.runs
        for attempt in run.attempts
    )
    return _csv(header, rows)


def plan_csv(plan: Plan) -> str:
    """The candidates, best first, and then the offers that were rejected."""
    keys = (*_OF_AN_OFFER, *_OF_A_CANDIDATE)
    fitting = [(rank, *(getattr(each, key) for key in keys), None) for rank, each in enumerate(plan.candidates, 1)]
    blanks = [None] * len(_OF_A_CANDIDATE)
    rejected = [(None, *(getattr(each, key) for key in _OF_AN_OFFER), *blanks, each.reason) for each in plan.rejected]
    return _csv(("rank", *keys, "rejected_because"), [*fitting, *rejected])


def _csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """All text is quoted, or a spreadsheet that splits at semicolons could find a formula inside a name."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue()


@lru_cache(maxsize=4096, typed=True)
def _cell(value: object) -> object:
    if isinstance(value, float):
        return Decimal(f"{value:.{DIGITS}f}")
    if isinstance(value, datetime):
        return value.astimezone().isoformat(timespec="seconds")
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts like this, also in quotes. An apostrophe before it makes it text.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", *"\uff1d\uff0b\uff0d\uff20")) else text
