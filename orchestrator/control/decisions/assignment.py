"""The terms of an attempt on an offer that has been chosen. No I/O."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from orchestrator.base.errors import NoOffer
from orchestrator.catalog.offer import CPU, LOCAL, Offer, Offers
from orchestrator.control.decisions.allowances import allowance_for, with_a_slice
from orchestrator.control.decisions.refusals import FRUITLESS_LIMIT, fruitless
from orchestrator.job.spec import Job
from orchestrator.planning.memory.parameters import GIB
from orchestrator.planning.placement.duration import Forecaster, save_terms, tariff_for
from orchestrator.planning.placement.fit import Fit, NoFit
from orchestrator.planning.placement.fitting import fit
from orchestrator.planning.placement.rank import Candidate
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.attempt import Attempt
from orchestrator.run.month import Month
from orchestrator.run.rental import Rental
from orchestrator.run.run import Run
from orchestrator.store.records import Allowance, Assignment, CheckpointRef, Tariff


@dataclass(frozen=True)
class MarketView:
    """All that a placement knows beside the run itself."""

    offers: Offers
    resume: tuple[CheckpointRef, ...] = ()
    stand_in: Offer | None = None
    """What a rehearsal really runs on."""
    longest_s: Mapping[str, float] = field(default_factory=dict)
    """By provider, how long a machine and its access to the store can last."""
    month: Month | None = None


def as_rehearsed(job: Job, stand_in: Offer) -> Job:
    """Take out of a job what this computer can't do. On a CPU, two processes play several GPUs or nodes."""
    on_cpu = stand_in.gpu == CPU
    if on_cpu:
        job = job.but(engine="trl").changed("grpo.vllm", False)
        if job.train.precision == "fp16":
            job = job.changed("train.precision", "auto")
    if job.resources.nodes > 1:
        nodes = 2 if on_cpu and job.resources.nodes % 2 == 0 else 1
        return job.changed("resources.nodes", nodes).changed("resources.gpu_count", 1)
    wanted = job.resources.gpu_count
    if wanted == "auto":
        return job
    most = 2 if on_cpu else stand_in.gpu_count
    return job.changed("resources.gpu_count", max(count for count in range(1, most + 1) if wanted % count == 0))


def fit_stand_in(workload: Workload, stand_in: Offer) -> Fit:
    """Fit a rehearsal to this computer. That is the same whichever offer is being played, so resumes stay exact."""
    job = as_rehearsed(workload.sized_job, stand_in)
    fitted = fit(job, workload.shape, stand_in, workload.shortfalls, lengths=workload.known_lengths)
    if isinstance(fitted, NoFit):
        raise NoOffer(
            f"A rehearsal trains on {stand_in.label}, which can't run this job: {fitted.reason}.",
            "Rehearse with a smaller model: --set model=HuggingFaceTB/SmolLM2-135M-Instruct",
        )
    return fitted


def attempt_on(
    run: Run, offer: Candidate, market: MarketView, now: datetime, allowance: Allowance | None = None
) -> Attempt:
    """Draw up the run's next attempt on an offer. Raises `NoOffer` if this computer can't rehearse it."""
    host = run.host_of(offer)
    shape = run.workload.shape
    hardware = market.stand_in or offer
    fitted = fit_stand_in(run.workload, market.stand_in) if market.stand_in else offer.fit
    allowance = allowance or allowance_for(run, offer, market.month, now, market.longest_s.get(host, math.inf))
    assignment = _assignment(run, offer, fitted, allowance, market, now)
    rental = Rental(
        name=f"{run.id}-{assignment.attempt}",
        host=host,
        offer=Offer(**offer.offer_fields()),
        disk_usd_per_hour=offer.disk_usd / offer.hours,
        fees_usd_per_hour=offer.fees_usd / offer.hours,
        started_at=now,
    )
    attempt = Attempt(rental=rental, assignment=assignment)
    if shape:
        priors = Forecaster.of(run.workload)
        attempt = attempt.but(
            footprint=fitted.footprint(hardware),
            prior_step_s=priors.prior_step_s(shape, offer, fitted),
            prior_startup_s=priors.prior_startup_s(shape, offer, fitted, restores=bool(market.resume)),
        )
    else:
        attempt = attempt.but(footprint=fitted._replace(required_gib=0).footprint(hardware))
    return with_a_slice(run, attempt, offer, market.month)


def _assignment(
    run: Run, offer: Candidate, fitted: Fit, allowance: Allowance, market: MarketView, now: datetime
) -> Assignment:
    job = run.workload.sized_job
    if market.stand_in:
        job = as_rehearsed(job, market.stand_in)
    shape = run.workload.shape
    terms = save_terms(run.workload, offer)
    if run.host_of(offer) == LOCAL:
        terms, tariff = terms.but(transfer_usd_per_gib=0), Tariff()
    else:
        tariff = tariff_for(run.workload, offer)
    beats = (attempt.heartbeat for attempt in run.attempts if attempt.heartbeat)
    spent_drills = Counter(beat.drill for beat in beats if beat.drill)
    return Assignment(
        attempt=len(run.attempts) + 1,
        micro_batch=fitted.micro_batch,
        precision=fitted.precision,
        on_cpu=(market.stand_in or offer).gpu == CPU or job.env.get("CUDA_VISIBLE_DEVICES") == "",
        resume=market.resume,
        every=job.checkpoint.every,
        keep=job.checkpoint.keep,
        allowance=allowance,
        drills=tuple((Counter(run.drills) - spent_drills).elements()),
        gpus=fitted.gpus_used // job.resources.nodes,
        nodes=job.resources.nodes,
        sharded=fitted.sharded,
        engine=job.engine,
        vllm=fitted.vllm,
        terms=terms,
        tariff=tariff,
        started_at=now,
        hold_s=job.limits.hold_s if run.takes_commands else 0,
        usd_before=run.usd(now),
        predicted_peak_gib=round(fitted.as_step(job, shape).peak() / GIB, 3) if shape else None,
        required_gib=fitted.required_gib,
        activation_checkpointing=fitted.activation_checkpointing,
        flattened=fitted.flattened,
        micro_batch_tokens=fitted.micro_batch_tokens,
        recomputed_layers=fitted.recomputed_layers,
        checks_speed=len(fruitless(run)) < FRUITLESS_LIMIT - 1,
    )
