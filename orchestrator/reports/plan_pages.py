"""The page of a plan: the offers that fit a job, by cost and time, and the job's memory."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from orchestrator.base.masking import Masker
from orchestrator.base.wording import counted, dollars, span
from orchestrator.planning.memory.ledger import Ledger
from orchestrator.planning.placement.fit import room_gib
from orchestrator.planning.placement.plan import Plan
from orchestrator.planning.placement.rank import Candidate
from orchestrator.reports.offers import (
    OBJECTIVES,
    OFFER_HEADER,
    best_of_each_kind,
    describe_micro_batch,
    describe_saving,
    footnotes,
    is_over_a_limit,
    offer_cells,
    offers_over_a_limit,
    price_source_column,
    rejection_rows,
    token_price,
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
from orchestrator.reports.wording import SMALLEST_TERM_GIB, format_time


def plan_page(plan: Plan, now: datetime, *, everything: bool = False) -> Page:
    """Lay out a plan, with the best offer of each kind or with `everything`."""
    subject = Masker(os.environ).setting("model", plan.model)
    if plan.ledger:
        steps = f"{counted(plan.total_steps, 'step')} of {plan.batch_size}"
        subject = f"{plan.method.upper()} of {plan.model}, tuning {plan.tuning}, {steps}"
    page = Page(f"Plan for {plan.name}", f"{subject}. Predicted on {format_time(now)}.")
    chosen = next((candidate for candidate in plan.candidates if candidate.id == plan.chosen), None)
    if chosen:
        page.blocks.extend(_candidate_blocks(plan, chosen, everything))
    else:
        page.blocks.append(Text("No offer fits this job.", "bad"))
    page.blocks.extend(_limit_blocks(plan, everything))
    if plan.relaxations:
        page.blocks.extend(_relaxation_blocks(plan))
    page.blocks.extend(_memory_blocks(plan, chosen))
    others = [offer for offer in plan.rejected if not is_over_a_limit(offer)]
    if not everything:
        # The reason of a GPU's other offers, such as their region, would hide that a limit is all that stops it.
        over = {offer.gpu for offer in plan.rejected if is_over_a_limit(offer)}
        others = [offer for offer in others if offer.gpu not in over]
    rejections = rejection_rows(plan.but(rejected=tuple(others)), everything=everything)
    if rejections:
        page.blocks.extend((Heading("Rejected"), Table(("offers", "reason"), rejections)))
    page.blocks.extend(
        Text(note, "dim")
        for note in (*footnotes((*plan.candidates, *filter(is_over_a_limit, plan.rejected))), *plan.notes)
    )
    return page


def _pareto_frontier(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Find the candidates for which no other is both faster and cheaper, fastest first."""
    frontier = []
    least_usd = math.inf
    for candidate in sorted(candidates, key=lambda candidate: (candidate.hours, candidate.usd_to_finish)):
        if candidate.usd_to_finish < least_usd:
            frontier.append(candidate)
            least_usd = candidate.usd_to_finish
    return frontier


def _candidate_blocks(plan: Plan, chosen: Candidate, everything: bool) -> Iterator[Block]:
    frontier = _pareto_frontier(plan.candidates)
    frontier_ids = {candidate.id for candidate in frontier}
    kept_ids = {chosen.id} | frontier_ids | {candidate.id for candidate in best_of_each_kind(plan.candidates)}
    shown = [candidate for candidate in plan.candidates if everything or candidate.id in kept_ids]
    yield _figures(plan, chosen, fastest=frontier[0])

    yield Heading("Cost against time")
    series: dict[str, list[Point]] = defaultdict(list)
    for candidate in shown:
        label = candidate.hardware if candidate.id in frontier_ids and candidate is not chosen else ""
        series[candidate.provider].append(_point(candidate, label))
    frontier_points = [_point(candidate) for candidate in frontier]
    yield TradeOff(
        "Each offer's cost to finish against its time",
        dict(series),
        frontier_points,
        _point(chosen, f"{chosen.hardware}, chosen"),
    )

    sources = price_source_column(shown)
    rows = [
        _candidate_row(candidate, source, is_chosen=candidate is chosen)
        for candidate, source in zip(shown, sources.cells, strict=True)
    ]
    header = ("GPU", "cost", "time", "provider", "market", "where", "price", "cost range", sources.title)
    yield Table(header, rows, right=(1, 2, 6, 7), marked=shown.index(chosen))
    which = "All offers that fit" if everything else "The best offer of each provider, GPU and market"
    yield Text(f"{which}, {OBJECTIVES[plan.objective]} first. {len(plan.candidates):,} fit in all.", "dim")
    if chosen is not plan.candidates[0]:
        yield Text("The chosen one is the first whose provider is set up.", "dim")


def _limit_blocks(plan: Plan, everything: bool) -> Iterator[Block]:
    offers = offers_over_a_limit(plan, everything=everything)
    if offers:
        yield Heading("Ruled out by your limits")
        yield Table((*OFFER_HEADER, "reason"), [(*offer_cells(offer), offer.reason) for offer in offers], right=(4,))


def _figures(plan: Plan, chosen: Candidate, fastest: Candidate) -> Figures:
    figures = [
        _cost_figure("Chosen", chosen),
        Figure("Fastest", span(fastest.hours * 3600), f"for {dollars(fastest.usd_to_finish)}, on {fastest.label}"),
    ]
    on_demand = [candidate for candidate in plan.candidates if candidate.market == "on_demand"]
    cheapest = min(on_demand, key=lambda candidate: candidate.usd_to_finish, default=None)
    if cheapest and cheapest.rented:
        figures.append(_cost_figure("Cheapest on demand", cheapest))
    if chosen.rented and chosen.tokens:
        price = token_price(plan, chosen)
        figures.append(Figure("A million trained tokens", price.usd, f"on the chosen offer, for {price.tokens}"))
    if plan.chosen_ledger:
        room = f"of the chosen offer's {room_gib(chosen, chosen.gpus_used):.1f} GiB"
        figures.append(Figure("Memory" if chosen.on_cpu else "GPU memory", f"{chosen.required_gib:.1f} GiB", room))
    return Figures(figures)


def _cost_figure(label: str, candidate: Candidate) -> Figure:
    return Figure(label, dollars(candidate.usd_to_finish), f"in {span(candidate.hours * 3600)}, on {candidate.label}")


def _point(candidate: Candidate, label: str = "") -> Point:
    description = f"{candidate.label}: {dollars(candidate.usd_to_finish)} in {span(candidate.hours * 3600)}"
    return Point(candidate.hours, candidate.usd_to_finish, description, label)


def _candidate_row(candidate: Candidate, price_source: str, *, is_chosen: bool) -> Row:
    cells = offer_cells(candidate)
    return (
        Cell(f"{cells.gpu} (chosen)", "good") if is_chosen else cells.gpu,
        dollars(candidate.usd_to_finish),
        span(candidate.hours * 3600),
        cells.provider,
        cells.market,
        cells.where,
        cells.price,
        f"{dollars(candidate.usd_low)} to {dollars(candidate.usd_high)}",
        price_source,
    )


def _relaxation_blocks(plan: Plan) -> Iterator[Block]:
    if plan.candidates:
        yield Heading("To pay less")
        rows = [(relaxation.flags, describe_saving(relaxation)) for relaxation in plan.relaxations]
    else:
        yield Heading("To make it fit")
        rows = [(relaxation.flags, relaxation.offer.label) for relaxation in plan.relaxations]
    yield Table(("setting", "effect" if plan.candidates else "then it fits on"), rows)


def _memory_blocks(plan: Plan, chosen: Candidate | None) -> Iterator[Block]:
    """Give the ledger of the chosen offer or, if there is none, that of the least memory."""
    least = plan.ledger
    if least is None:
        return
    if chosen is None or plan.chosen_ledger is None:
        yield Heading("The least memory that it needs")
        yield Text(f"At micro-batch {least.micro_batch}, {least.max_length:,} tokens, {least.precision}.", "dim")
        yield from _ledger_blocks(least)
        return
    yield Heading(f"Memory on {chosen.label}")
    smallest = f"On a smaller GPU it could run in {least.required_gib:.1f} GiB."
    yield Text(f"{describe_micro_batch(chosen)} {smallest if least.required_gib < chosen.required_gib else ''}", "dim")
    yield from _ledger_blocks(plan.chosen_ledger)


def _ledger_blocks(ledger: Ledger) -> Iterator[Block]:
    terms = {name.replace("_", " "): gib for name, gib in ledger.terms_gib.items()}
    terms["padding"] = ledger.padded_peak_gib - ledger.tensor_peak_gib
    terms["CUDA and margin"] = ledger.overhead_gib
    terms["vLLM"] = ledger.vllm_gib
    shown = {name: gib for name, gib in terms.items() if gib >= SMALLEST_TERM_GIB}
    yield Bars("The terms of the ledger", list(shown), {"GiB": list(shown.values())}, unit="gib")
    rows = [(name, f"{gib:.2f} GiB") for name, gib in shown.items()]
    rows.append(("required", f"{ledger.required_gib:.2f} GiB"))
    yield Table(("term", "on each GPU"), rows, right=(1,))
