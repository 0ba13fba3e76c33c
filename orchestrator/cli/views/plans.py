"""Ledgers, offers, plans and simulations."""

from collections.abc import Sequence

from rich.console import Console

from orchestrator.base.wording import counted, dollars, rate, span
from orchestrator.catalog.offer import Offer, Offers
from orchestrator.cli.views.tables import print_heading, print_notes, print_table, print_text, print_warnings
from orchestrator.job.defaults import learning_rate
from orchestrator.job.spec import Job
from orchestrator.job.user_code import UserCodeSummary
from orchestrator.planning.memory.ledger import Ledger
from orchestrator.planning.memory.remedies import Remedy
from orchestrator.planning.placement.plan import Plan
from orchestrator.planning.placement.rank import Candidate
from orchestrator.planning.replay.simulation import SimulatedRun, Simulation
from orchestrator.reports.offers import (
    CHANGES_RESULT,
    OBJECTIVES,
    OFFER_HEADER,
    best_of_each_kind,
    describe_micro_batch,
    describe_saving,
    footnotes,
    limit_rows,
    offer_cells,
    price_source_column,
    rejection_rows,
    token_price,
)
from orchestrator.reports.wording import SMALLEST_TERM_GIB

CANDIDATES_SHOWN = 6
NAMES_SHOWN = 8
_WHY_LEFT_OUT = {"credentials": "credentials", "secret": "holds a secret", "link": "a link out of the folder"}


def show_ledger(screen: Console, ledger: Ledger) -> None:
    """Show a job's memory term by term, the cheapest offer that holds it, and the settings that would lower it."""
    print_text(screen, f"{ledger.parameters:,} parameters, of which {ledger.trainable_parameters:,} are trained")
    setup = f"micro-batch {ledger.micro_batch}, {ledger.max_length:,} tokens, {ledger.precision}"
    print_heading(screen, f"Predicted memory at {setup}{_on_each_gpu(ledger)}")
    print_table(screen, _ledger_rows(ledger), right=[1])
    screen.print()
    phases = ", ".join(f"{phase} {gib:.1f} GiB" for phase, gib in ledger.phases_gib.items())
    print_text(screen, f"Tensor peaks: {phases}.")
    host = f"About {ledger.host_ram_gib:.0f} GiB of host memory and {ledger.disk_gib} GiB of disk"
    print_text(screen, f"{host}; a checkpoint is {ledger.checkpoint_gib:.2f} GiB.")
    if ledger.nodes > 1:
        traffic = f"sends {ledger.network_gib:.2f} GiB in a step"
        print_text(screen, f"Each of {ledger.nodes} nodes needs that, and {traffic}.")
    if ledger.cheapest:
        print_text(screen, f"Cheapest by the hour: {_label_with_price(ledger.cheapest)}.")
    else:
        print_text(screen, "No known offer fits.")

    for_dominant = [remedy for remedy in ledger.remedies if remedy.moves_dominant]
    for_others = [remedy for remedy in ledger.remedies if not remedy.moves_dominant]
    _show_remedies(screen, f"To lower the {ledger.dominant.replace('_', ' ')}", for_dominant)
    _show_remedies(screen, "To need less elsewhere", for_others)

    notes = list(ledger.notes)
    offers = [ledger.cheapest, *(remedy.unlocks for remedy in ledger.remedies)]
    if any(offer.price_source in {"snapshot", "cached"} for offer in offers if offer):
        notes.append("Prices are bundled or cached ones. `orchestrate plan` ranks offers by the cost to finish.")
    print_notes(screen, notes)


def _ledger_rows(ledger: Ledger) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for name, gib in ledger.terms_gib.items():
        remark = "largest" if name == ledger.dominant else ""
        rows.append((name.replace("_", " "), f"{gib:.2f} GiB", remark))
    rows.append(("tensor peak", f"{ledger.tensor_peak_gib:.2f} GiB", f"in {ledger.peak_phase}"))
    extras = (
        ("padding", ledger.padded_peak_gib - ledger.tensor_peak_gib, "for batches of unequal rows"),
        ("overhead", ledger.overhead_gib, "CUDA's, and a margin"),
        ("vLLM", ledger.vllm_gib, "its share of the GPU"),
    )
    rows += [(name, f"{gib:.2f} GiB", remark) for name, gib, remark in extras if gib >= SMALLEST_TERM_GIB]
    rows.append(("required", f"{ledger.required_gib:.2f} GiB", ""))
    return rows


def _show_remedies(screen: Console, title: str, remedies: Sequence[Remedy]) -> None:
    rows = []
    for remedy in remedies:
        effects = []
        if remedy.unlocks:
            effects.append(f"unlocks {_label_with_price(remedy.unlocks)}")
        if remedy.changes_result:
            effects.append(CHANGES_RESULT)
        rows.append((f"--set {remedy.setting}", f"saves {remedy.saves_gib:.1f} GiB", "; ".join(effects)))
    if rows:
        print_heading(screen, title)
        print_table(screen, rows)


def _label_with_price(offer: Offer) -> str:
    return f"{offer.label} at {rate(offer.usd_per_hour)}"


def _on_each_gpu(ledger: Ledger) -> str:
    return f" on each of {ledger.gpu_count} GPUs" if ledger.gpu_count > 1 else ""


def show_offers(screen: Console, found: Offers, *, everything: bool) -> None:
    """List the cheapest offer of each kind, or with `everything` all offers and their instance types."""
    shown = found.offers if everything else best_of_each_kind(found.offers)
    if shown:
        sources = price_source_column(shown)
        header = [*OFFER_HEADER, "usable memory", sources.title]
        if everything:
            header.append("instance")
        rows = []
        for offer, source in zip(shown, sources.cells, strict=True):
            row = [*offer_cells(offer), f"{offer.vram_gib:.1f} GiB", source]
            if everything:
                row.append(offer.instance)
            rows.append(row)
        print_table(screen, rows, header, right=[4, 5])
    notes = []
    hidden = len(found.offers) - len(shown)
    if hidden:
        notes.append(f"--all shows {hidden} more, in dearer regions and sizes.")
    print_notes(screen, [*notes, *footnotes(shown), *found.notes])


def show_plan(screen: Console, plan: Plan, *, everything: bool = False) -> None:
    """Show what a job trains, the offers that fit it, why the others don't, and how to pay less."""
    if plan.ledger and not plan.total_steps:
        evaluation = plan.settings.evaluation
        print_text(screen, f"{plan.name}: {', '.join((*evaluation.scorers, *evaluation.tasks))}", "bold")
        print_text(screen, f"Trains nothing, and needs {plan.ledger.required_gib:.1f} GiB")
    elif plan.ledger:
        print_text(screen, f"{plan.name}: {plan.method.upper()} of {plan.model}, tuning {plan.tuning}", "bold")
        print_text(screen, _describe_steps(plan))
        print_text(screen, _describe_recipe(plan.settings))
        print_text(screen, _describe_needs(plan.ledger, plan.disk_gib))
    else:
        print_text(screen, f"{plan.name}: {plan.model}", "bold")
    if plan.sent:
        _show_sent(screen, plan.sent)
    if plan.candidates:
        shown = plan.candidates if everything else _shortlist(plan.candidates)
        _show_candidates(screen, plan, shown)
    rejections = rejection_rows(plan, everything=everything)
    if not everything:
        rejections += limit_rows(plan)
    if rejections:
        print_heading(screen, "Rejected")
        print_table(screen, rejections)
    if plan.candidates and plan.relaxations:
        print_heading(screen, "To pay less")
        print_table(screen, [(relaxation.flags, describe_saving(relaxation)) for relaxation in plan.relaxations])
    print_notes(screen, [*footnotes(plan.candidates), *plan.notes])
    print_warnings(screen, plan.warnings)


def _describe_steps(plan: Plan) -> str:
    text = f"{counted(plan.total_steps, 'step')} of {plan.batch_size}"
    if not plan.train_rows:
        return text
    text += f" on {counted(plan.train_rows - plan.left_out_rows, 'row')}"
    if plan.eval_rows:
        text += f", {plan.eval_rows:,} more held out"
    if plan.dropped_rows:
        text += f", {plan.dropped_rows:,} dropped (see `orchestrate data dropped`)"
    if plan.left_out_rows:
        text += f", {plan.left_out_rows:,} left out as too long"
    return text


def _describe_recipe(job: Job) -> str:
    """List the settings that decide what is learnt, whether they were given or chosen."""
    train = job.train
    parts = [f"Learning rate {learning_rate(job):g}", f"warm-up of {counted(int(train.warmup or 0), 'step')}"]
    if train.epochs:
        parts.append("1 epoch" if train.epochs == 1 else f"{train.epochs:g} epochs")
    parts.append(f"max_length {job.max_length:,}")
    if job.method == "sft":
        parts.append("loss on all tokens" if train.loss_on == "all" else "loss on answers")
    if job.method == "grpo":
        parts.append(f"{train.batch_size / job.grpo.generations:g} prompts a step")
        treatment = "masked" if job.is_on("mask_truncated_completions") else "trained"
        parts.append(f"cut-off completions {treatment}")
    if job.tuning != "full":
        parts.append(f"rank {job.lora.rank}")
    return ", ".join(parts)


def _describe_needs(ledger: Ledger, disk_gib: int) -> str:
    memory = f"{ledger.required_gib:.1f} GiB{_on_each_gpu(ledger)} at micro-batch {ledger.micro_batch}"
    return f"Needs {memory}, and {disk_gib} GiB of disk; the largest part is {ledger.dominant.replace('_', ' ')}"


def _show_sent(screen: Console, sent: UserCodeSummary) -> None:
    names = ", ".join(sent.names[:NAMES_SHOWN])
    others = max(sent.all_names, len(sent.names)) - NAMES_SHOWN
    if others > 0:
        names += f" and {others:,} more"
    print_text(screen, f"Sends {counted(sent.files, 'file')} of yours, {sent.size_mib:g} MiB: {names}")
    if sent.left_out:
        left_out = ", ".join(f"{name} ({_WHY_LEFT_OUT[reason]})" for name, reason in sent.left_out.items())
        print_text(screen, f"Leaves out {left_out}. `include` names one that is needed.", "yellow")


def _shortlist(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Pick the first choice and its fallback, the next kinds of offer, and the best of every provider."""
    best_by_provider = {candidate.provider: candidate for candidate in reversed(candidates)}
    picked = (*candidates[:2], *best_of_each_kind(candidates)[: CANDIDATES_SHOWN - 1], *best_by_provider.values())
    picked_ids = {candidate.id for candidate in picked}
    return [candidate for candidate in candidates if candidate.id in picked_ids]


def _show_candidates(screen: Console, plan: Plan, shown: Sequence[Candidate]) -> None:
    fit = "1 offer fits" if len(plan.candidates) == 1 else f"{len(plan.candidates):,} offers fit"
    print_heading(screen, f"{fit}, {OBJECTIVES[plan.objective]} first (time and cost are predicted)")
    sources = price_source_column(shown)
    rows = [
        (*offer_cells(candidate), span(candidate.hours * 3600), dollars(candidate.usd_to_finish), source)
        for candidate, source in zip(shown, sources.cells, strict=True)
    ]
    print_table(screen, rows, (*OFFER_HEADER, "time", "cost", sources.title), right=[4, 5, 6], first_row_style="green")

    best = shown[0]
    if plan.ledger:
        print_text(screen, _describe_range(best))
    if plan.ledger and plan.total_steps:
        print_text(screen, describe_micro_batch(best))
    if best.rented and best.tokens:
        price = token_price(plan, best)
        print_text(screen, f"A million trained tokens cost {price.usd} there, for {price.tokens}.")
    traffic_usd = best.transfer_usd + best.fees_usd
    if traffic_usd or best.disk_usd:
        parts = f"{dollars(best.disk_usd)} of disk and {dollars(traffic_usd)} of data transfer and fees"
        print_text(screen, f"The first one's cost includes {parts}.")
    if plan.ledger and best.gpu_count * best.nodes > 1:
        gpus = counted(best.gpus_used, "GPU")
        if best.gpus_used != 1:
            gpus += " with FSDP" if best.sharded else " with DDP"
        print_text(screen, f"The first trains on {gpus}.")


def _describe_range(best: Candidate) -> str:
    text = f"The first may take {span(best.hours_low * 3600)} to {span(best.hours_high * 3600)}"
    if best.rented:
        text += f", for {dollars(best.usd_low)} to {dollars(best.usd_high)}"
    if best.estimate == "measured":
        return f"{text}, by your own runs of this job there."
    return f"{text}, since its speed is not measured."


def show_simulation(screen: Console, simulation: Simulation) -> None:
    """Show each simulated run, and the average cost against on demand."""
    runs = f"{counted(len(simulation.runs), 'run')}, each with {span(simulation.deadline_s)} to finish"
    print_text(screen, f"SIMULATION of {simulation.scenario}: {runs}", "bold")
    screen.print()
    header = ("starts at", "machines", "lost", "took", "cost", "deadline")
    print_table(screen, map(_simulated_row, simulation.runs), header, right=range(5))
    average = f"A run costs {dollars(simulation.mean_usd)} on average"
    if simulation.on_demand_usd:
        average += f", against {dollars(simulation.on_demand_usd)} on demand"
    print_text(screen, f"\n{average}. Late: {simulation.late}.")
    caveat = "Here no progress is lost with a machine, and refusals and moves take no time beyond start-up."
    print_text(screen, caveat, "dim")


def _simulated_row(run: SimulatedRun) -> tuple[str, ...]:
    lost = sum(lease.ended == "lost" for lease in run.leases)
    took = "never" if run.finished_s is None else span(run.finished_s)
    remark = "late" if run.late else "met"
    return span(run.start_s), str(len(run.leases)), str(lost), took, dollars(run.usd), remark
