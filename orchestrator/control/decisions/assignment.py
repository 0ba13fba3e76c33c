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
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.parameters import GIB
from orchestrator.planning.memory.terms import Step
from orchestrator.planning.placement.duration import Forecaster, save_terms, tariff_for
from orchestrator.planning.placement.fit import Fit, fit
from orchestrator.planning.placement.rank import Candidate
from orchestrator.planning.placement.workload import Workload
from orchestrator.run.attempt import Attempt
from orchestrator.run.month import Month
from orchestrator.run.run import Run
from orchestrator.store.records import Allowance, Assignment, CheckpointRef
from orchestrator.store.tariff import Tariff


@dataclass(frozen=True)
class MarketView:
    offers: Offers
    resume: tuple[CheckpointRef, ...] = ()
    stand_in: Offer | None = None
    """What a rehearsal really runs on."""
    longest_s: Mapping[str, float] = field(default_factory=dict)
    """By provider, how long a machine and its access to the store can last."""
    month: Month | None = None


def as_rehearsed(job: Job, stand_in: Offer) -> Job:
    """The job, less what this computer can't do. On a CPU, two processes play several GPUs or nodes."""
    if stand_in.gpu == CPU:
        job = job.but(engine="trl").changed("grpo.vllm", False)
        job = job.changed("train.precision", "auto") if job.train.precision == "fp16" else job
    if job.resources.nodes > 1:
        nodes = 2 if stand_in.gpu == CPU and job.resources.nodes % 2 == 0 else 1
        return job.changed("resources.nodes", nodes).changed("resources.gpu_count", 1)
    if (wanted := job.resources.gpu_count) == "auto":
        return job
    most = 2 if stand_in.gpu == CPU else stand_in.gpu_count
    return job.changed("resources.gpu_count", max(count for count in range(1, most + 1) if wanted % count == 0))


def fit_stand_in(workload: Workload, stand_in: Offer) -> Fit:
    """How a rehearsal runs here. It is the same whichever offer is being played, so resumes stay exact."""
    fitted = fit(as_rehearsed(workload.job, stand_in), workload.shape, stand_in, workload.shortfalls)
    if isinstance(fitted, str):
        raise NoOffer(
            f"A rehearsal trains on {stand_in.label}, which can't run this job: {fitted}.\n"
            "Rehearse with a smaller model: --set model=HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    return fitted


def _predicted_peak_gib(job: Job, shape: Shape, fitted: Fit) -> float:
    job = job.changed("train.activation_checkpointing", fitted.activation_checkpointing)
    return round(
        Step(job, shape, fitted.micro_batch, fitted.precision, fitted.gpus_used, fitted.sharded).peak() / GIB, 3
    )


def attempt_on(
    run: Run, offer: Candidate, choices: MarketView, now: datetime, allowance: Allowance | None = None
) -> Attempt:
    job, number, host, stand_in = run.job, len(run.attempts) + 1, run.host_of(offer), choices.stand_in
    fitted, shape = fit_stand_in(run.workload, stand_in) if stand_in else offer.fit, run.workload.shape
    job = as_rehearsed(job, stand_in) if stand_in else job
    terms = save_terms(run.workload, offer)
    spent_drills = Counter(each.heartbeat.drill for each in run.attempts if each.heartbeat and each.heartbeat.drill)
    assignment = Assignment(
        attempt=number,
        micro_batch=fitted.micro_batch,
        precision=fitted.precision,
        on_cpu=(stand_in or offer).gpu == CPU or job.env.get("CUDA_VISIBLE_DEVICES") == "",
        resume=choices.resume,
        every=job.checkpoint.every,
        keep=job.checkpoint.keep,
        allowance=allowance or allowance_for(run, offer, choices.month, now, choices.longest_s.get(host, math.inf)),
        drills=tuple((Counter(run.drills) - spent_drills).elements()),
        gpus=fitted.gpus_used // job.resources.nodes,
        nodes=job.resources.nodes,
        sharded=fitted.sharded,
        engine=job.engine,
        vllm=job.uses_vllm,
        terms=terms.but(transfer_usd_per_gib=0) if host == LOCAL else terms,
        tariff=Tariff() if host == LOCAL else tariff_for(run.workload, offer),
        started_at=now,
        usd_before=run.usd(now),
        predicted_peak_gib=_predicted_peak_gib(job, shape, fitted) if shape else None,
        required_gib=fitted.required_gib,
        activation_checkpointing=fitted.activation_checkpointing,
        checks_speed=len(fruitless(run)) < FRUITLESS_LIMIT - 1,
    )
    priors = Forecaster.of(run.workload)
    attempt = Attempt(
        machine=f"{run.id}-{number}",
        host=host,
        offer=Offer(**offer.offer_keys()),
        disk_usd_per_hour=offer.disk_usd / offer.hours,
        fees_usd_per_hour=offer.fees_usd / offer.hours,
        assignment=assignment,
        footprint=(fitted if shape else fitted._replace(required_gib=0)).footprint(stand_in or offer),
        prior_step_s=priors.prior_step_s(shape, offer, fitted) if shape else None,
        prior_startup_s=priors.prior_startup_s(shape, offer, restores=bool(choices.resume)) if shape else None,
        started_at=now,
    )
    return with_a_slice(run, attempt, offer, choices.month)
