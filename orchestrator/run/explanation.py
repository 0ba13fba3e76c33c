"""Why a run is where it is, and what would mend it. No I/O."""

import math
import shlex
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from orchestrator.base.frozen import Frozen
from orchestrator.catalog.offer import LOCAL
from orchestrator.job.defaults import learning_rate
from orchestrator.market.provider import Fault
from orchestrator.planning.memory.host import disk_gib
from orchestrator.planning.memory.remedies import memory_savers, setting
from orchestrator.run.out_of_memory import OutOfMemory, last_out_of_memory
from orchestrator.run.run import Cause, Run, State
from orchestrator.run.status import AttemptStatus, HoldStatus, status_of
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
_GIVEN_UP = {"stopped early": "Its sweep gave it up.", "not started": "Its turn never came."}


class Explanation(Frozen):
    """The answer of `orchestrate why`."""

    id: str
    state: State
    standing: str
    """As in a run's status."""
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
    file: str | None = None
    """With `line`, where in the user's own code the error was raised."""
    line: int | None = None
    hold: HoldStatus | None = None
    """Set while limits.hold_on_failure keeps its machine."""
    hold_usd: float = 0
    out_of_memory: OutOfMemory | None = None
    """Set if its latest attempt that did not succeed ran out of GPU memory."""


class _Remedy(NamedTuple):
    advice: str
    command: str | None = None


_NOTHING_TO_MEND = _Remedy("Nothing needs mending.")
_UNDELETED = _Remedy(
    "The controller keeps trying to delete it. End it in the provider's console, or see what is refused:",
    "orchestrate gc --yes",
)


def explain(run: Run, now: datetime) -> Explanation:
    """Say why a run ended or is held up, what it has cost, and which command mends it."""
    status = status_of(run, now)
    if run.cause:
        summary, remedy = _GIVEN_UP.get(status.standing, _SUMMARIES[run.cause]), _at_rest(run, now)
    else:
        summary = "It is held up." if run.waiting else f"It is {status.phase}."
        remedy = _while_going(run)
    if status.undeleted:
        remedy = _UNDELETED
    broken = (attempt for attempt in run.attempts if attempt.end_reason not in {None, EndReason.SUCCEEDED})
    heartbeat = run.latest.heartbeat if run.latest and run.cause is EndReason.USER_ERROR else None
    failed_at = heartbeat.failed_at if heartbeat else None
    return Explanation(
        id=run.id,
        state=run.state,
        standing=status.standing,
        cause=run.cause,
        summary=summary,
        evidence=run.message,
        usd=status.usd,
        lost_usd=sum(attempt.usd(now) for attempt in broken if not attempt.has_saved),
        overrun_usd=status.overrun_usd,
        rehearsal=run.rehearsal,
        saved_step=run.saved_step,
        advice=remedy.advice,
        command=remedy.command,
        attempts=status.attempts,
        undeleted=status.undeleted,
        file=failed_at.file if failed_at else None,
        line=failed_at.line if failed_at else None,
        hold=status.hold,
        hold_usd=status.hold_usd,
        out_of_memory=last_out_of_memory(run),
    )


def relaunch(run: Run, *more: str) -> str:
    """Write the command that launches a run's job anew, with further settings in place of those of the same key."""
    replaced = set(map(_key_of, more))
    kept = [text for text in run.overrides or () if _key_of(text) not in replaced]
    words = ["orchestrate", "launch", run.job_file, *_flags(*kept, *more)]
    if run.workload.evaluates:  # A launch of its job file would train the model again.
        words = ["orchestrate", "eval", run.workload.evaluates, *_evaluation_flags(run), *_flags(*more)]
    if run.rehearsal:
        words.append("--rehearse")
    return shlex.join(words)


def _evaluation_flags(run: Run) -> list[str]:
    evaluation = run.job.evaluation
    flags = [word for scorer in evaluation.scorers for word in ("--scorer", scorer)]
    flags += [word for task in evaluation.tasks for word in ("--task", task)]
    return flags if run.hosts == (LOCAL,) else [*flags, "--rent"]


def _while_going(run: Run) -> _Remedy:
    last = run.latest
    if last and last.heartbeat and last.heartbeat.unsaved:
        return _Remedy("If the machine goes now, all since the last checkpoint is lost. Mend what is named above.")
    if run.waiting and run.waiting.kind != "spot_capacity":
        advice = "It goes on by itself once that has passed. This gives it your shell's credentials:"
        return _Remedy(advice, _resume(run))
    if run.queued:
        when = "the stage before it has succeeded" if run.pipeline else "its sweep has room for it"
        return _Remedy(f"It starts when {when}.")
    return _NOTHING_TO_MEND


def _at_rest(run: Run, now: datetime) -> _Remedy:
    job, last = run.job, run.latest
    resume = partial(_resume, run)
    if run.removed:
        return _Remedy(f"It was removed {run.removed.when}, so its logs, checkpoints and result have left the store.")
    if run.awaits_weights:
        return _Remedy("It starts from an earlier stage, so launch its pipeline again.", relaunch(run))
    match run.cause:
        case EndReason.SUCCEEDED:
            return _after_success(run)
        case EndReason.BUDGET | EndReason.DEADLINE | EndReason.CANCELLED if run.stage:
            advice = "Launch its pipeline again. No saved step is paid for twice."
            if run.cause is not EndReason.CANCELLED:
                advice += f" Its limits.{run.cause} then counts afresh, and --set can raise it."
            return _Remedy(advice, relaunch(run))
        case EndReason.BUDGET:
            usd = run.held_usd(now) + max(job.limits.budget or 0, _rest_usd(run, now))
            budget = math.ceil(round(100 * usd, 6)) / 100
            return _Remedy("Raise the budget, which counts what is spent.", resume(setting("limits.budget", budget)))
        case EndReason.DEADLINE:
            allowed = max((job.limits.due(run.created_at) or now) - run.created_at, timedelta(0))
            minutes = math.ceil((now - run.created_at + allowed).total_seconds() / 60)
            advice = "Move the deadline, which counts from the first launch."
            return _Remedy(advice, resume(f"limits.deadline={minutes}m"))
        case "monthly_budget":
            return _Remedy("Raise monthly_budget in config.yaml, or wait for the next month. Then:", resume())
        case EndReason.DISK_FULL if last and last.rental.host != LOCAL:
            larger_gib = 2 * disk_gib(job, run.workload.shape)
            return _Remedy("Ask for a larger disk.", resume(f"resources.disk={larger_gib}GiB"))
        case EndReason.DISK_FULL:
            return _Remedy("Make room on this computer's disk. Then:", resume())
        case EndReason.CUDA_OUT_OF_MEMORY | EndReason.HOST_OUT_OF_MEMORY:
            return _after_out_of_memory(run, now)
        case EndReason.HUNG:
            advice = "The stack shows where. If that work is only slow, allow it longer."
            return _Remedy(advice, resume("limits.stall=6h"))
        case EndReason.DIVERGED if not (last and last.heartbeat and last.heartbeat.had_nothing_to_learn):
            default_rate = learning_rate(job.changed("train.learning_rate", None))
            lower_rate = min(learning_rate(job) / 4, default_rate)
            return _Remedy("Start again at a lower rate.", relaunch(run, f"train.learning_rate={lower_rate:.3g}"))
        case EndReason.USER_ERROR if run.workload.code_fingerprint and run.saved_step:
            advice = f"Mend your code, and go on with it from step {run.saved_step}. `orchestrate logs {run.id}` has"
            advice += " the whole error. If the cause lay elsewhere, leave the option out."
            return _Remedy(advice, f"{resume()} --new-code")
        case EndReason.DIVERGED | EndReason.USER_ERROR:
            advice = f"Mend the job, and launch it again. `orchestrate logs {run.id}` has the whole error."
            return _Remedy(f"{advice} If the cause lay elsewhere, `{resume()}` continues this run.", relaunch(run))
        case "no_progress" if last and last.end_reason is EndReason.PREEMPTED and job.resources.market == "spot":
            return _Remedy("Allow on-demand machines.", resume("resources.market=any"))
        case "max_wait":
            advice = "Allow on-demand machines, or resume as it is to wait once more."
            return _Remedy(advice, resume("resources.market=any"))
        case "no_progress" | "max_attempts":
            advice = f"`orchestrate logs {run.id}` shows what the machines said. A resume counts afresh."
            return _Remedy(advice, resume())
        case "refused" if last and last.refusal is Fault.NO_CAPACITY:
            return _Remedy("Try again later.", resume())
        case "refused":
            return _Remedy("Mend the account, then resume.", "orchestrate doctor")
        case "no_offer":
            return _Remedy("This shows which settings would make an offer fit.", resume())
        case "adopted":
            return _Remedy("Follow it there, or take it back.", shlex.join(["orchestrate", "resume", run.store_url]))
    return _Remedy("It can go on from its checkpoint.", resume())


def _after_success(run: Run) -> _Remedy:
    if run.replaced_by or not (run.delivered or run.remote):
        return _Remedy("The result is in the store.", f"orchestrate fetch {run.id} --to {run.id}")
    publication = run.latest_publication
    if publication and publication.error:
        return _Remedy("What is missing can be repeated without training.", f"orchestrate publish {run.id}")
    if not run.delivered:
        return _Remedy("The result is in the store.", f"orchestrate fetch {run.id}")
    return _NOTHING_TO_MEND


def _after_out_of_memory(run: Run, now: datetime) -> _Remedy:
    job = run.job
    if run.usd_to_finish:
        budget = math.ceil(run.held_usd(now) + _rest_usd(run, now))
        advice = "Set a budget, within which a larger machine is tried."
        return _Remedy(advice, _resume(run, setting("limits.budget", budget)))
    loosened = [f"resources.{name}=any" for name in ("gpus", "regions") if getattr(job.resources, name)]
    if job.limits.max_hourly:
        loosened.append("limits.max_hourly=null")
    if loosened and any(attempt.rental.host != LOCAL for attempt in run.attempts):
        return _Remedy("Allow larger machines.", _resume(run, *loosened))
    savers = [setting(key, value) for key, value, changes_result in memory_savers(job) if changes_result]
    if savers and not job.command:
        advice = "Start again with a job that needs less. `orchestrate ledger` lists more ways."
        return _Remedy(advice, relaunch(run, savers[0]))
    return _Remedy("Make it need less memory, and launch it again.", relaunch(run))


def _rest_usd(run: Run, now: datetime) -> float:
    """Half as much again as the rest is predicted to cost, or would cost at the price of the steps so far."""
    done = run.saved_step
    at_this_pace = run.usd(now) * max(run.workload.total_steps - done, 0) / done if done else 0
    return 1.5 * max(at_this_pace, run.usd_to_finish)


def _resume(run: Run, *settings: str) -> str:
    return shlex.join(["orchestrate", "resume", run.id, *_flags(*settings)])


def _key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def _flags(*settings: str) -> list[str]:
    return [word for text in settings for word in ("--set", text)]
