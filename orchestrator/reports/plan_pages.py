"""The comparison of offers before a run."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from orchestrator.base.wording import counted, dollars, span
from orchestrator.planning.memory.ledger import Ledger
from orchestrator.planning.placement.plan import Plan
from orchestrator.planning.placement.rank import Candidate
from orchestrator.reports.offers import (
    OBJECTIVES,
    best_of_each_kind,
    footnotes,
    provenance,
    rejections_by_gpu,
    saving_of,
    terms_of,
)
from orchestrator.reports.page import (
    Bars,
    Block,
    Cell,
    Figure,
    Figures,
    Heading,
    Page,
    Point,
    Row,
    Table,
    Text,
    TradeOff,
)


def plan_page(plan: Plan, now: datetime, *, everything: bool = False) -> Page:
    what = f"{plan.method.upper()} of {plan.model}, tuning {plan.tuning}" if plan.ledger else plan.model
    steps = f", {counted(plan.total_steps, 'step')} of {plan.batch_size}" if plan.ledger else ""
    page = Page(f"Plan for {plan.name}", f"{what}{steps}. Predicted on {now.astimezone():%Y-%m-%d %H:%M}.")
    page.blocks.extend(_candidates(plan, everything) if plan.candidates else [Text("No offer fits this job.", "bad")])
    if plan.relaxations:
        rows = [(each.flags, saving_of(each) if plan.candidates else each.offer.label) for each in plan.relaxations]
        page.blocks.extend(
            (Heading("To pay less" if plan.candidates else "To make it fit"), Table(("setting", "effect"), rows))
        )
    if plan.ledger:
        page.blocks.extend(_ledger(plan.ledger))
    if rejections := [(each.label, each.reason) for each in plan.rejected] if everything else rejections_by_gpu(plan):
        page.blocks.extend((Heading("Rejected"), Table(("offers", "reason"), rejections)))
    page.blocks.extend(Text(note, "dim") for note in (*footnotes(plan.candidates), *plan.notes))
    return page


def frontier_of(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those for which no other is both faster and cheaper, fastest first."""
    frontier, least = [], math.inf
    for each in sorted(candidates, key=lambda each: (each.hours, each.usd_to_finish)):
        if each.usd_to_finish < least:
            frontier.append(each)
            least = each.usd_to_finish
    return frontier


def _candidates(plan: Plan, everything: bool) -> Iterator[Block]:
    frontier, best = frontier_of(plan.candidates), plan.candidates[0]
    on_it = {each.id for each in frontier}
    kept = on_it | {each.id for each in best_of_each_kind(plan.candidates)}
    shown = [each for each in plan.candidates if everything or each.id in kept]
    steady = min((each for each in shown if each.market == "on_demand"), key=lambda c: c.usd_to_finish, default=None)
    figures = [
        Figure("First choice", dollars(best.usd_to_finish), f"in {span(best.hours * 3600)}, on {best.label}"),
        Figure(
            "Fastest", span((fast := frontier[0]).hours * 3600), f"for {dollars(fast.usd_to_finish)}, on {fast.label}"
        ),
    ]
    if steady and steady.rented:
        where = f"in {span(steady.hours * 3600)}, on {steady.label}"
        figures.append(Figure("Cheapest on demand", dollars(steady.usd_to_finish), where))
    if ledger := plan.ledger:
        figures.append(Figure("GPU memory", f"{ledger.required_gib:.1f} GiB", f"at micro-batch {ledger.micro_batch}"))
    yield Figures(figures)
    yield Heading("Cost against time")
    series: dict[str, list[Point]] = defaultdict(list)
    for each in shown:
        series[each.provider].append(_point(each, each.hardware * (each.id in on_it)))
    yield TradeOff(
        "Each offer's cost to finish against its time", dict(series), [_point(each, "") for each in frontier]
    )
    title, *ages = provenance(shown)
    rows: list[Row] = [
        (
            gpu,
            Cell(dollars(each.usd_to_finish), "good" if each.id in on_it else ""),
            span(each.hours * 3600),
            *(provider, market, where, price),
            f"{dollars(each.usd_low)} to {dollars(each.usd_high)}",
            age,
        )
        for each, age in zip(shown, ages, strict=True)
        for provider, gpu, where, market, price in [terms_of(each)]
    ]
    yield Table(
        ("GPU", "cost", "time", "provider", "market", "where", "price", "range", title), rows, right=(1, 2, 6, 7)
    )
    which = "All offers that fit" if everything else "The best offer of each provider, GPU and market"
    yield Text(f"{which}, {OBJECTIVES[plan.objective]} first. {len(plan.candidates):,} fit in all.", "dim")


def _point(offer: Candidate, label: str) -> Point:
    about = f"{offer.label}: {dollars(offer.usd_to_finish)} in {span(offer.hours * 3600)}"
    return Point(offer.hours, offer.usd_to_finish, about, label)


def _ledger(ledger: Ledger) -> Iterator[Block]:
    terms = {name.replace("_", " "): gib for name, gib in ledger.terms_gib.items()}
    terms |= {"padding": ledger.padded_peak_gib - ledger.tensor_peak_gib, "CUDA and margin": ledger.overhead_gib}
    terms = {name: gib for name, gib in (terms | {"vLLM": ledger.vllm_gib}).items() if gib >= 0.005}
    yield Heading(f"Memory at micro-batch {ledger.micro_batch}, {ledger.max_length:,} tokens, {ledger.precision}")
    yield Bars("The terms of the ledger", list(terms), {"GiB": list(terms.values())}, unit="gib")
    rows = [(name, f"{gib:.2f} GiB") for name, gib in (terms | {"required": ledger.required_gib}).items()]
    yield Table(("term", "on each GPU"), rows, right=(1,))
