"""Ledgers, offers and plans as text."""

from collections.abc import Sequence

from rich.console import Console

from orchestrator.base.wording import counted, dollars, rate, span
from orchestrator.catalog.offer import Offer, Offers
from orchestrator.cli.views.tables import print_heading, print_table, print_text
from orchestrator.job.defaults import learning_rate
from orchestrator.job.spec import Job
from orchestrator.job.user_code import Sent
from orchestrator.planning.memory.ledger import Ledger
from orchestrator.planning.placement.plan import Plan
from orchestrator.planning.placement.rank import Candidate
from orchestrator.planning.replay.player import SimulatedRun, Simulation
from orchestrator.reports.offers import (
    CHANGES_RESULT,
    OBJECTIVES,
    TERMS,
    best_of_each_kind,
    footnotes,
    provenance,
    rejections_by_gpu,
    saving_of,
    terms_of,
)

CANDIDATES_SHOWN = 6
NAMES_SHOWN = 8
_WHY_NOT = {"credentials": "credentials", "secret": "holds a secret", "link": "a link out of the folder"}


def show_ledger(screen: Console, ledger: Ledger) -> None:
    print_text(screen, f"{ledger.parameters:,} parameters, of which {ledger.trainable_parameters:,} are trained")
    print_heading(
        screen,
        f"Predicted memory at micro-batch {ledger.micro_batch}, {ledger.max_length:,} tokens, {ledger.precision}"
        + _on_each(ledger),
    )
    rows = [
        (name.replace("_", " "), f"{gib:.2f} GiB", "largest" if name == ledger.dominant else "")
        for name, gib in ledger.terms_gib.items()
    ]
    rows.append(("tensor peak", f"{ledger.tensor_peak_gib:.2f} GiB", f"in {ledger.peak_phase}"))
    extras = (
        ("padding", ledger.padded_peak_gib - ledger.tensor_peak_gib, "for batches of unequal rows"),
        ("overhead", ledger.overhead_gib, "CUDA's, and a margin"),
        ("vLLM", ledger.vllm_gib, "its share of the GPU"),
    )
    rows += [(name, f"{gib:.2f} GiB", why) for name, gib, why in extras if gib >= 0.005]
    rows.append(("required", f"{ledger.required_gib:.2f} GiB", ""))
    print_table(screen, rows, right=[1])
    screen.print()
    phases = ", ".join(f"{phase} {gib:.1f} GiB" for phase, gib in ledger.phases_gib.items())
    print_text(screen, f"Tensor peaks: {phases}.")
    host = f"About {ledger.host_ram_gib:.0f} GiB of host memory and {ledger.disk_gib} GiB of disk"
    print_text(screen, f"{host}; a checkpoint is {ledger.checkpoint_gib:.2f} GiB.")

    def priced(offer: Offer) -> str:
        return f"{offer.label} at {rate(offer.usd_per_hour)}"

    if ledger.nodes > 1:
        print_text(
            screen, f"Each of {ledger.nodes} nodes needs that, and sends {ledger.network_gib:.2f} GiB in a step."
        )
    cheapest = ledger.cheapest
    print_text(screen, f"Cheapest by the hour: {priced(cheapest)}." if cheapest else "No known offer fits.")
    for moves, title in (
        (True, f"To lower the {ledger.dominant.replace('_', ' ')}"),
        (False, "To need less elsewhere"),
    ):
        lines = []
        for each in (each for each in ledger.remedies if each.moves_dominant == moves):
            effects = [f"unlocks {priced(each.unlocks)}"] if each.unlocks else []
            effects += [CHANGES_RESULT] * each.changes_result
            lines.append((f"--set {each.setting}", f"saves {each.saves_gib:.1f} GiB", "; ".join(effects)))
        if lines:
            print_heading(screen, title)
            print_table(screen, lines)
    source = {each.price_source for each in (cheapest, *(remedy.unlocks for remedy in ledger.remedies)) if each}
    stale = ["Prices are bundled or cached ones. `orchestrate plan` ranks offers by the cost to finish."]
    show_notes(screen, [*ledger.notes, *(stale if source & {"snapshot", "cached"} else [])])


def show_offers(screen: Console, found: Offers, *, everything: bool) -> None:
    shown = found.offers if everything else best_of_each_kind(found.offers)
    if shown:
        title, *ages = provenance(shown)
        rows = [
            [*terms_of(each), f"{each.vram_gib:.1f} GiB", age, each.instance]
            for each, age in zip(shown, ages, strict=True)
        ]
        header = [*TERMS, "usable", title, "instance"]
        columns = slice(None if everything else -1)
        print_table(screen, [row[columns] for row in rows], header[columns], right=[4, 5])
    hidden = len(found.offers) - len(shown)
    show_notes(
        screen,
        [
            *([f"--all shows {hidden} more, in dearer regions and sizes."] if hidden else []),
            *footnotes(shown),
            *found.notes,
        ],
    )


def show_plan(screen: Console, plan: Plan, *, everything: bool = False) -> None:
    if ledger := plan.ledger:
        print_text(screen, f"{plan.name}: {plan.method.upper()} of {plan.model}, tuning {plan.tuning}", "bold")
        held_out = f", {plan.eval_rows:,} more held out" if plan.eval_rows else ""
        held_out += f", {plan.dropped_rows:,} dropped (see `orchestrate data dropped`)" if plan.dropped_rows else ""
        held_out += f", {plan.left_out_rows:,} left out as too long" if plan.left_out_rows else ""
        rows = f" on {counted(plan.train_rows - plan.left_out_rows, 'row')}{held_out}" if plan.train_rows else ""
        print_text(screen, f"{counted(plan.total_steps, 'step')} of {plan.batch_size}{rows}")
        print_text(screen, _recipe(plan.settings))
        needs = f"Needs {ledger.required_gib:.1f} GiB{_on_each(ledger)} at micro-batch {ledger.micro_batch}"
        print_text(
            screen, f"{needs}, and {plan.disk_gib} GiB of disk; the largest part is {ledger.dominant.replace('_', ' ')}"
        )
    else:
        print_text(screen, f"{plan.name}: {plan.model}", "bold")
    if plan.sent:
        _show_sent(screen, plan.sent)
    if plan.candidates:
        _candidates(screen, plan, plan.candidates if everything else _sample(plan.candidates))
    if rejections := [(each.label, each.reason) for each in plan.rejected] if everything else rejections_by_gpu(plan):
        print_heading(screen, "Rejected")
        print_table(screen, rejections)
    if plan.candidates and plan.relaxations:
        print_heading(screen, "To pay less")
        print_table(screen, [(each.flags, saving_of(each)) for each in plan.relaxations])
    show_notes(screen, [*footnotes(plan.candidates), *plan.notes])
    for warning in plan.warnings:
        print_text(screen, f"\n{warning}", "yellow")


def _show_sent(screen: Console, sent: Sent) -> None:
    names = ", ".join(sent.names[:NAMES_SHOWN]) + " and more" * (len(sent.names) > NAMES_SHOWN)
    print_text(screen, f"Sends {counted(sent.files, 'file')} of yours, {sent.size_mib:g} MiB: {names}")
    if sent.left_out:
        left_out = ", ".join(f"{name} ({_WHY_NOT[why]})" for name, why in sent.left_out.items())
        print_text(screen, f"Leaves out {left_out}. `include` names one that is needed.", "yellow")


def _recipe(job: Job) -> str:
    """The settings that decide what is learnt, whether they were given or chosen."""
    train = job.train
    parts = [f"Learning rate {learning_rate(job):g}", f"warm-up of {counted(int(train.warmup or 0), 'step')}"]
    if train.epochs:
        parts.append(f"{train.epochs:g} epoch" + "s" * (train.epochs != 1))
    parts.append(f"max_length {job.max_length:,}")
    if job.method == "sft":
        parts.append(f"loss on {'all tokens' if train.loss_on == 'all' else 'answers'}")
    if job.method == "grpo":
        parts.append(f"{train.batch_size / job.grpo.generations:g} prompts a step")
        parts.append(f"cut-off completions {'masked' if job.is_on('mask_truncated_completions') else 'trained'}")
    if job.tuning != "full":
        parts.append(f"rank {job.lora.rank}")
    return ", ".join(parts)


def _candidates(screen: Console, plan: Plan, shown: Sequence[Candidate]) -> None:
    fit = "1 offer fits" if len(plan.candidates) == 1 else f"{len(plan.candidates):,} offers fit"
    print_heading(screen, f"{fit}, {OBJECTIVES[plan.objective]} first (time and cost are predicted)")
    title, *ages = provenance(shown)
    rows = [
        (*terms_of(each), span(each.hours * 3600), dollars(each.usd_to_finish), age)
        for each, age in zip(shown, ages, strict=True)
    ]
    print_table(screen, rows, (*TERMS, "time", "cost", title), right=[4, 5, 6], first_style="green")
    if plan.ledger:
        print_text(screen, _range(shown[0]))
    if (traffic_usd := shown[0].transfer_usd + shown[0].fees_usd) or shown[0].disk_usd:
        parts = f"{dollars(shown[0].disk_usd)} of disk and {dollars(traffic_usd)} of data transfer and fees"
        print_text(screen, f"The first one's cost includes {parts}.")
    if (best := shown[0]).gpu_count * best.nodes > 1 and plan.ledger:
        how = "" if best.gpus_used == 1 else " with FSDP" if best.sharded else " with DDP"
        print_text(screen, f"The first trains on {counted(best.gpus_used, 'GPU')}{how}.")


def _range(best: Candidate) -> str:
    times = f"{span(best.hours_low * 3600)} to {span(best.hours_high * 3600)}"
    costs = f", for {dollars(best.usd_low)} to {dollars(best.usd_high)}" if best.rented else ""
    source = "by your own runs of this job there" if best.estimate == "measured" else "since its speed is not measured"
    return f"The first may take {times}{costs}, {source}."


def _on_each(ledger: Ledger) -> str:
    return f" on each of {ledger.gpu_count} GPUs" if ledger.gpu_count > 1 else ""


def _sample(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The first choice and its fallback, the next kinds of offer, and the best of every provider."""
    chosen = {each.id for each in (*candidates[:2], *best_of_each_kind(candidates)[: CANDIDATES_SHOWN - 1])}
    chosen |= {each.id for each in {offer.provider: offer for offer in reversed(candidates)}.values()}
    return [each for each in candidates if each.id in chosen]


def show_notes(screen: Console, notes: Sequence[str]) -> None:
    if notes:
        screen.print()
    for note in notes:
        print_text(screen, note, "dim")


def show_simulation(screen: Console, played: Simulation) -> None:
    runs = counted(len(played.runs), "run")
    print_text(
        screen, f"SIMULATION of {played.scenario}: {runs}, each with {span(played.deadline_s)} to finish", "bold"
    )
    screen.print()
    print_table(screen, map(_row, played.runs), ("starts at", "machines", "lost", "took", "cost", ""), right=range(5))
    on_demand = f", against {dollars(played.on_demand_usd)} on demand" if played.on_demand_usd else ""
    print_text(screen, f"\nA run costs {dollars(played.mean_usd)} on average{on_demand}. Late: {played.late}.")
    print_text(
        screen, "Here no progress is lost with a machine, and refusals and moves take no time beyond start-up.", "dim"
    )


def _row(run: SimulatedRun) -> tuple[str, ...]:
    lost = sum(lease.ended == "lost" for lease in run.leases)
    took = "never" if run.finished_s is None else span(run.finished_s)
    return span(run.start_s), str(len(run.leases)), str(lost), took, dollars(run.usd), "late" * run.late
