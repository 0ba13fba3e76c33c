"""Why a run is where it is, and what would mend it. No I/O."""

import math
import shlex
from datetime import datetime, timedelta
from functools import partial

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import LOCAL
from orchestrator.job.defaults import learning_rate
from orchestrator.market.provider import Fault
from orchestrator.planning.memory.host import disk_gib
from orchestrator.planning.memory.remedies import memory_savers, setting
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import WAITING_FOR_SPOT, Cause, Run, State
from orchestrator.run.status import AttemptStatus, status_of
from orchestrator.store.records import EndReason

_SUMMARIES: dict[Cause, str] = {
    EndReason.SUCCEEDED: "It finished.",
    EndReason.CUDA_OUT_OF_MEMORY: "The GPU ran out of memory, and no leaner setting or larger GPU is left to try.",
    EndReason.HOST_OUT_OF_MEMORY: "The host ran out of memory, and no machine with more is left to try.",
    EndReason.DISK_FULL: "The machine's disk filled up.",
    EndReason.HUNG: "It stopped making progress, twice in a row.",
    EndReason.DIVERGED: "Training had stopped learning.",
    EndReason.USER_ERROR: "The job raised an error on a machine that worked.",
    EndReason.BUDGET: "Its budget does not cover the rest.",
    EndReason.DEADLINE: "Its deadline does not leave time for the rest.",
    EndReason.TIME_LIMIT: "Its machine reached the time limit.",
    EndReason.CANCELLED: "It was cancelled.",
    "monthly_budget": "The monthly budget does not cover the rest.",
    "max_attempts": "It used up its attempts.",
    "no_progress": "It kept losing machines before they had saved anything.",
    "no_offer": "No offer can finish it.",
    "refused": "The providers refused every offer that fits.",
    "max_wait": "No spot machine came within its limits.max_wait.",
    "adopted": "Another computer has taken it over.",
}


class Explanation(Frozen):
    id: str
    state: State
    cause: Cause | None
    """Null while the run is going."""
    summary: str
    evidence: str
    usd: float
    lost_usd: float
    """The part of `usd` that went to ended attempts which saved nothing."""
    overrun_usd: float
    rehearsal: bool
    saved_step: int
    """Where a resume would start."""
    advice: str
    command: str | None
    """What to type next."""
    attempts: tuple[AttemptStatus, ...]
    undeleted: tuple[str, ...] = ()
    """A warning for each machine that should be gone, and may still be billed."""


def explain(run: Run, now: datetime) -> Explanation:
    status, (advice, command) = status_of(run, now), _remedy(run, now)
    if status.undeleted:
        advice = "The controller keeps trying to delete it. End it in the provider's console, or see what is refused:"
        command = "orchestrate gc --yes"
    wasted = (each for each in run.attempts if each.end_reason not in {None, EndReason.SUCCEEDED})
    return Explanation(
        id=run.id,
        state=run.state,
        cause=run.cause,
        summary=_SUMMARIES[run.cause] if run.cause else "It is held up." if run.message else f"It is {status.phase}.",
        evidence=run.message,
        usd=status.usd,
        lost_usd=sum(each.usd(now) for each in wasted if each.saved_step == each.resumed_from),
        overrun_usd=status.overrun_usd,
        rehearsal=run.rehearsal,
        saved_step=run.latest.saved_step if run.latest else 0,
        advice=advice,
        command=command,
        attempts=status.attempts,
        undeleted=status.undeleted,
    )


def relaunch(run: Run, *more: str) -> str:
    settings = [part for each in (*(run.overrides or ()), *more) for part in ("--set", each)]
    return shlex.join(["orchestrate", "launch", run.job_file, *settings, *["--rehearse"] * run.rehearsal])


def _remedy(run: Run, now: datetime) -> tuple[str, str | None]:
    job, last = run.job, run.latest
    resume = partial(_resume, run)
    match run.cause:
        case None if last and last.heartbeat and last.heartbeat.unsaved:
            return "If the machine goes now, all since the last checkpoint is lost. Mend what is named above.", None
        case None if run.message and not run.message.startswith(WAITING_FOR_SPOT):
            return "It goes on by itself once that has passed. This gives it your shell's credentials:", resume()
        case None if run.queued:
            return "It starts when its sweep has room for it.", None
        case None:
            return "Nothing needs mending.", None
        case EndReason.SUCCEEDED:
            return _after_success(run, last)
        case EndReason.BUDGET:
            usd = run.held_usd(now) + max(job.limits.budget or 0, _rest_usd(run, now))
            budget = math.ceil(round(100 * usd, 6)) / 100
            return "Raise the budget, which counts what is spent.", resume(setting("limits.budget", budget))
        case EndReason.DEADLINE:
            allowed = max((job.limits.due(run.created_at) or now) - run.created_at, timedelta(0))
            minutes = math.ceil((now - run.created_at + allowed).total_seconds() / 60)
            return "Move the deadline, which counts from the first launch.", resume(f"limits.deadline={minutes}m")
        case "monthly_budget":
            return "Raise monthly_budget in config.yaml, or wait for the next month. Then:", resume()
        case EndReason.DISK_FULL if last and last.host != LOCAL:
            return "Ask for a larger disk.", resume(f"resources.disk={2 * disk_gib(job, run.workload.shape)}GiB")
        case EndReason.DISK_FULL:
            return "Make room on this computer's disk. Then:", resume()
        case EndReason.CUDA_OUT_OF_MEMORY | EndReason.HOST_OUT_OF_MEMORY:
            return _after_out_of_memory(run, now)
        case EndReason.HUNG:
            return "The stack shows where. If that work is only slow, allow it longer.", resume("limits.stall=6h")
        case EndReason.DIVERGED if "reward" not in run.message:
            return "Start again at a lower rate.", relaunch(run, f"train.learning_rate={learning_rate(job) / 4:.3g}")
        case EndReason.DIVERGED | EndReason.USER_ERROR:
            advice = f"Mend the job, and launch it again. `orchestrate logs {run.id}` has the whole error."
            return f"{advice} If the cause lay elsewhere, `{resume()}` continues this run.", relaunch(run)
        case "no_progress" if last and last.end_reason is EndReason.PREEMPTED and job.resources.market == "spot":
            return "Allow on-demand machines.", resume("resources.market=any")
        case "max_wait":
            return "Allow on-demand machines, or resume as it is to wait once more.", resume("resources.market=any")
        case "no_progress" | "max_attempts":
            return f"`orchestrate logs {run.id}` shows what the machines said. A resume counts afresh.", resume()
        case "refused":
            is_capacity = last and last.refusal is Fault.NO_CAPACITY
            return (
                ("Try again later.", resume())
                if is_capacity
                else ("Mend the account, then resume.", "orchestrate doctor")
            )
        case "no_offer":
            return "This shows which settings would make an offer fit.", resume()
        case "adopted":
            return "Follow it there, or take it back.", shlex.join(["orchestrate", "resume", run.store_url])
    return "It can go on from its checkpoint.", resume()


def _after_success(run: Run, last: Attempt | None) -> tuple[str, str | None]:
    publication = run.publication or (last and last.heartbeat and last.heartbeat.publication)
    if run.replaced_by or not run.delivered:
        return "The result is in the store.", f"orchestrate fetch {run.id} --to {run.id}"
    if publication and publication.error:
        return "The merge or the push can be repeated without training.", f"orchestrate publish {run.id}"
    return "Nothing needs mending.", None


def _after_out_of_memory(run: Run, now: datetime) -> tuple[str, str | None]:
    job, resume = run.job, partial(_resume, run)
    if "limits.budget" in run.message:
        budget = math.ceil(run.held_usd(now) + _rest_usd(run, now))
        return "Set a budget, within which a larger machine is tried.", resume(setting("limits.budget", budget))
    limited = [f"resources.{name}=any" for name in ("gpus", "regions") if getattr(job.resources, name)]
    limited += ["limits.max_hourly=null"] * bool(job.limits.max_hourly)
    if limited and any(each.host != LOCAL for each in run.attempts):
        return "Allow larger machines.", resume(*limited)
    if savers := [setting(key, value) for key, value, changes in memory_savers(job) if changes and not job.command]:
        return "Start again with a job that needs less. `orchestrate ledger` lists more ways.", relaunch(run, savers[0])
    return "Make it need less memory, and launch it again.", relaunch(run)


def _rest_usd(run: Run, now: datetime) -> float:
    """Half as much again as the rest is predicted to cost, or would cost at the price of the steps so far."""
    done = run.latest.saved_step if run.latest else 0
    at_this_pace = run.usd(now) * max(run.workload.total_steps - done, 0) / done if done else 0
    return 1.5 * max(at_this_pace, run.usd_to_finish)


def _resume(run: Run, *settings: str) -> str:
    return shlex.join(["orchestrate", "resume", run.id, *(part for each in settings for part in ("--set", each))])
