"""Everything that is known about a job before anything is rented."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime

from orchestrator.base.errors import NoOffer
from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import dollars, listed, span
from orchestrator.catalog.offer import Offers
from orchestrator.job.spec import Job
from orchestrator.job.user_code import UserCodeSummary
from orchestrator.market.facts import cluster_advice, provider_class
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.host import disk_gib, host_ram_gib
from orchestrator.planning.memory.ledger import Ledger, ledger_of_step
from orchestrator.planning.placement.duration import losses_per_hour
from orchestrator.planning.placement.options import rank_for_launch
from orchestrator.planning.placement.rank import NODES, Candidate, Progress, Rejected
from orchestrator.planning.placement.relax import Relaxation, find_relaxations, priced_ledger
from orchestrator.planning.placement.speed import ASSUMED_GBIT_S, network_seconds
from orchestrator.planning.placement.workload import Workload


class Plan(Frozen):
    """A job's memory, the offers that fit it with their costs, and why the others don't."""

    name: str
    model: str
    revision: str | None
    method: str
    tuning: str
    objective: str
    train_rows: int
    eval_rows: int
    data_fingerprint: str
    total_steps: int
    batch_size: int
    ledger: Ledger | None
    """For the least memory that the job can run in. Null for your own command."""
    chosen: str | None = None
    """The id of the candidate that a launch takes: the best whose provider is set up, or with none the best of all."""
    chosen_ledger: Ledger | None = None
    """For the settings with which the job runs on that one."""
    candidates: tuple[Candidate, ...]
    rejected: tuple[Rejected, ...]
    relaxations: tuple[Relaxation, ...]
    notes: tuple[str, ...]
    disk_gib: int = 0
    """What a rented machine is asked for."""
    dropped_rows: int = 0
    left_out_rows: int = 0
    """Of `train_rows`, those that are longer than `train.max_length`."""
    sent: UserCodeSummary | None = None
    settings: Job
    """The job, with every default and `auto` that bears on the result resolved."""
    warnings: tuple[str, ...] = ()
    """Those of `check`, in the plan of a launch."""
    rehearsal: bool = False
    time_limit_s: float | None = None
    """For the first offer's machine, if the job has neither a budget nor a deadline."""
    deadline: datetime | None = None
    """If it is launched now."""

    def require_candidate(self) -> Candidate:
        """Return the best offer. Raises `NoOffer`, which says what to change, if there is none."""
        if self.candidates:
            return self.candidates[0]
        lines = ["No offer fits this job."]
        nearest = nearest_miss(self.rejected)
        wanted = self.settings.resources
        is_on_offer = any(wanted.allows_gpu(offer.gpu_variant) for offer in self.rejected)
        if nearest and nearest.key == "resources.gpus" and not is_on_offer:
            lines[0] += f" No provider that was asked has a price for the {listed(wanted.gpus)}."
        elif nearest:
            which = "fastest" if nearest.hours else "nearest"
            lines[0] += f" The {which} is {nearest.label}: {nearest.reason}."

        if nearest and nearest.key == NODES:
            lines += cluster_advice()
        if self.relaxations:
            lines.append("Any one of these would make it fit:")
            for relaxation in self.relaxations:
                offer = relaxation.offer
                lines.append(f"  {relaxation.flags}  ({offer.label}, about {dollars(offer.usd_to_finish)})")
        elif self.ledger:
            lines.append("No setting makes it fit. Choose a smaller model, or a much lower train.max_length.")
        keys = [setting.partition("=")[0] for relaxation in self.relaxations for setting in relaxation.settings]
        if nearest and nearest.key:
            keys.append(nearest.key)
        raise NoOffer(lines[0], "\n".join(lines[1:]), keys)


def make_plan(workload: Workload, offers: Offers, done: Progress | None = None) -> Plan:
    """Rank the offers for a job, or for what is left of its run, and gather all that the user should know."""
    job = workload.job
    model = workload.model
    done = done or Progress()
    ranking = rank_for_launch(workload, offers.offers, done)
    ledger = None
    notes: list[str] = []
    if model:
        ledger = priced_ledger(workload.sized_job, model, offers.offers)
        notes += ledger.notes
    launchable = (candidate for candidate in ranking.candidates if not candidate.needs)
    chosen = next(launchable, ranking.candidates[0] if ranking.candidates else None)
    chosen_ledger = ledger_of_step(chosen.fit.as_step(workload.sized_job, model.shape)) if chosen and model else None
    notes += ranking.notes
    notes += _notes_on_offers(workload, ranking.candidates)
    notes += _notes_on_holds(job, ranking.candidates)
    notes += _notes_on_lifetimes(workload, ranking.candidates, ranking.rejected)
    notes += _notes_on_job(workload)
    notes += offers.notes
    return Plan(
        name=job.name or "",
        model=workload.subject,
        revision=model.revision if model else None,
        method="command" if job.command else job.method,
        tuning=job.tuning,
        objective=job.resources.objective,
        train_rows=workload.train_rows,
        dropped_rows=workload.dropped_rows,
        left_out_rows=workload.left_out_rows,
        sent=workload.sent,
        settings=_resolved_settings(job),
        eval_rows=workload.eval_rows,
        data_fingerprint=workload.data_fingerprint,
        total_steps=workload.total_steps,
        batch_size=job.train.batch_size,
        ledger=ledger,
        chosen=chosen.id if chosen else None,
        chosen_ledger=chosen_ledger,
        candidates=tuple(ranking.candidates),
        rejected=tuple(ranking.rejected),
        relaxations=tuple(find_relaxations(workload, offers.offers, done)),
        notes=tuple(notes),
        deadline=done.due(job.limits),
        disk_gib=disk_gib(job, workload.shape),
    )


def _resolved_settings(job: Job) -> Job:
    """Fill in the defaults that the code otherwise applies only where it uses them."""
    if job.command:
        return job
    job = job.changed("lora.alpha", float(job.lora.resolved_alpha))
    return job.changed("data.holdout", job.holdout)


def nearest_miss(rejected: Sequence[Rejected]) -> Rejected | None:
    """Pick the rejected offer that came closest to fitting, since its reason says the most."""
    return min(rejected, key=_distance_from_fitting, default=None)


def _distance_from_fitting(offer: Rejected) -> tuple[int, float]:
    """Order rejections by their kind. Within one, the fastest, the largest GPU or the cheapest comes first."""
    if offer.hours:  # It is only too slow for the deadline.
        return 0, offer.hours
    if offer.key is None:  # The job can't run on that hardware.
        return 3, -offer.vram_gib
    if offer.key == "resources.providers":
        return 4, offer.usd_per_hour
    if offer.key == "resources.gpus":
        return 5, offer.usd_per_hour
    if offer.key == NODES:
        return 6, offer.usd_per_hour
    if offer.key.startswith("resources."):
        return 2, offer.usd_per_hour
    return 1, offer.usd_per_hour  # It would pass a limit, or is sold out.


def _notes_on_offers(workload: Workload, candidates: Sequence[Candidate]) -> Iterator[str]:
    if not workload.job.resources.community and any(candidate.tier == "unstated" for candidate in candidates):
        yield "These prices name no tier. Without resources.community the secure tier is used, and it may cost more."
    if not (workload.shape and candidates and candidates[0].rented):
        return
    best = candidates[0]
    step = best.fit.as_step(workload.sized_job, workload.shape)
    if best.ram_gib:
        ram_gib = math.ceil(host_ram_gib(step))
        if ram_gib > best.ram_gib:
            yield (
                f"The job may need {ram_gib} GiB of host memory, and the first offer has {best.ram_gib:g} GiB. "
                f"To be safe, --set resources.ram={ram_gib}GiB."
            )
    if best.vllm and not workload.job.uses_vllm:
        yield "The first offer generates with vLLM, which should cost less. If that fails, the run goes on without."
    if best.nodes > 1:
        yield _note_on_network(workload, step.shape, best)


def _notes_on_holds(job: Job, candidates: Sequence[Candidate]) -> Iterator[str]:
    if job.limits.hold_s and candidates and candidates[0].rented:
        most = f"up to {span(job.limits.hold_s)}, which adds up to {dollars(candidates[0].hold_usd)} on the first offer"
        yield f"If the run fails, its machine is held for {most}. A budget or a deadline cuts that short."


def _notes_on_lifetimes(
    workload: Workload, candidates: Sequence[Candidate], rejected: Sequence[Rejected]
) -> Iterator[str]:
    """Say why an offer that is cheap by the hour is priced so high, if that comes from the user's own losses."""
    calibration = workload.calibration
    if not (workload.shape and calibration.lives):
        return
    over_a_limit = (offer for offer in rejected if offer.key in {"limits.budget", "limits.deadline"})
    brief = [
        offer
        for offer in (*candidates, *over_a_limit)
        if calibration.lives_on(offer).endings and losses_per_hour(workload, offer) > 1
    ]
    if brief:
        offer = min(brief, key=lambda offer: offer.usd_per_hour)
        yield (
            f"Going by your recent runs, a machine on {offer.label} lasts about "
            f"{span(3600 / losses_per_hour(workload, offer))}. Its time and cost allow for the start-ups that this "
            "wastes. --set resources.remember=false ignores that."
        )


def _notes_on_job(workload: Workload) -> Iterator[str]:
    if workload.shortfalls:
        yield f"The plan allows for this: {workload.shortfalls[-1]}. --set resources.remember=false ignores that."
    if workload.unlearnt_tokens:
        tokens = listed(workload.unlearnt_tokens[:4], "and")
        if "lm_head" in (workload.job.lora.train_fully or ()):
            yield f"The model has probably never learnt {tokens}, so lm_head is trained whole."
        else:
            yield f"The model has probably never learnt {tokens}. With lora.train_fully: [lm_head] it could."
    if workload.train_sources:
        shares = [
            f"{rows:,} of {name} ({rows / workload.train_rows:.0%})" for name, rows in workload.train_sources.items()
        ]
        yield f"The rows are a mix: {listed(shares, 'and')}."
    if workload.ignored_columns:
        yield f"These columns are not trained on: {', '.join(workload.ignored_columns)}. data.columns can name them."
    if workload.model is None:
        yield "How long your command takes is unknown, so times and costs are for one hour."
        if not (workload.job.resources.vram or workload.job.resources.gpus):
            yield "Any GPU counts as fitting. Say what the command needs with resources.vram."
    elif not workload.train_rows:
        yield "The data has not been downloaded, so every example is taken to be as long as train.max_length."
    if workload.model and workload.model.source == "bundled":
        yield f"{workload.model.name} was sized from bundled data, so its revision is not pinned."


def _note_on_network(workload: Workload, shape: Shape, best: Candidate) -> str:
    sending_s = network_seconds(workload.sized_job, shape, workload.known_lengths, best, best.fit)
    speed = f"{best.network_gbit_s or ASSUMED_GBIT_S:g} Gbit/s"
    if not best.network_gbit_s:
        speed = f"an assumed {speed}"
        if setting := provider_class(best.provider).network_setting:
            speed += f" ({setting} in config.yaml gives the real one)"
    return (
        f"At {speed}, the first offer's nodes spend {sending_s:.2g} s of each {best.step_s:.3g} s step on the network."
    )
