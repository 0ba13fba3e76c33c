"""Whether an attempt has kept its GPUs mostly idle while it trained, and the likely cause. No I/O."""

from statistics import fmean
from typing import Literal

from orchestrator.base.frozen import Frozen
from orchestrator.job.spec import Job
from orchestrator.store.readings import Activity, Readings
from orchestrator.store.records import Assignment

LEAST_S = 600.0
"""Less training than this says nothing, since one save or one evaluation can fill it."""
IDLE_BELOW_PERCENT = 40.0
UNUSED_BELOW_PERCENT = 2.0
EMPTY_BELOW_GIB = 1.0
"""A GPU on which nothing runs shows up to about this much."""
LEAST_SHARE_OF_IDLE_TIME = 1 / 3
"""What a kind of work must account for to be named as the cause."""
BUSY_CORES = 0.7

IdleCause = Literal[
    "not_on_gpu",
    "unused_gpus",
    "saving",
    "evaluating",
    "rewards",
    "data_loading",
    "between_steps",
    "generation",
    "communication",
    "small_micro_batch",
    "cpu_bound",
    "waiting",
]


class IdleGpu(Frozen):
    """A finding that the GPUs were mostly idle."""

    cause: IdleCause
    """The likely one."""
    gpu_percent: float
    over_s: float
    text: str


def find_idle_gpu(readings: Readings | None, job: Job, assignment: Assignment) -> IdleGpu | None:
    """Judge the latest minutes of an attempt's training. Returns None if its GPUs were busy, or too little is known."""
    activity = readings.activity if readings else None
    if not (readings and activity and activity.gpu_percents) or activity.seconds < LEAST_S:
        return None
    percent = fmean(activity.gpu_percents)
    if percent >= IDLE_BELOW_PERCENT and not _count_unused(activity):
        return None
    if _is_empty(activity) and not job.command:
        # Our trainer has stepped on a GPU, so nvidia-smi is speaking of another.
        return None
    cause = _find_cause(activity, readings.gpu_total_gib, job, assignment)
    subject = "The GPU was" if len(activity.gpu_percents) == 1 else "The GPUs were"
    finding = f"{subject} busy for only {percent:.0f}% of the last {activity.seconds / 60:.0f} minutes of training."
    text = f"{finding} Likely cause: {_explain(cause, activity, job)}"
    return IdleGpu(cause=cause, gpu_percent=round(percent, 1), over_s=activity.seconds, text=text)


def _is_empty(activity: Activity) -> bool:
    holds_nothing = activity.gpu_gib is not None and activity.gpu_gib < EMPTY_BELOW_GIB
    return holds_nothing and max(activity.gpu_percents) < UNUSED_BELOW_PERCENT


def _count_unused(activity: Activity) -> int:
    """Count the GPUs that do nothing while another works."""
    if max(activity.gpu_percents) < 5 * UNUSED_BELOW_PERCENT:
        return 0
    return sum(percent < UNUSED_BELOW_PERCENT for percent in activity.gpu_percents)


def _find_cause(activity: Activity, gpu_total_gib: float | None, job: Job, assignment: Assignment) -> IdleCause:
    if _is_empty(activity):
        return "not_on_gpu"
    if _count_unused(activity):
        return "unused_gpus"

    timed = _timed_causes(activity, job)
    longest = max(timed, key=timed.__getitem__)
    idle_s = activity.seconds * (1 - fmean(activity.gpu_percents) / 100)
    if timed[longest] >= LEAST_SHARE_OF_IDLE_TIME * idle_s:
        return longest

    # The time is lost within the steps, or nothing tells where.
    if activity.busy_cores < BUSY_CORES:
        return "waiting"
    if not job.command and job.method == "grpo" and not assignment.vllm:
        return "generation"
    if assignment.sharded or assignment.nodes > 1:
        return "communication"
    has_room = activity.gpu_gib is not None and gpu_total_gib is not None and activity.gpu_gib < gpu_total_gib / 2
    return "small_micro_batch" if has_room and activity.between_steps_s is not None else "cpu_bound"


def _timed_causes(activity: Activity, job: Job) -> dict[IdleCause, float]:
    """Give the seconds of each kind of work that has been timed."""
    timed: dict[IdleCause, float] = {
        "saving": activity.saving_s,
        "evaluating": activity.evaluating_s,
        "rewards": activity.rewards_s,
    }
    if activity.between_steps_s:
        # A command does not say when it saves or evaluates.
        timed["between_steps" if job.command else "data_loading"] = activity.between_steps_s
    return timed


def _explain(cause: IdleCause, activity: Activity, job: Job) -> str:
    share = f"{min(_timed_causes(activity, job).get(cause, 0) / activity.seconds, 1):.0%} of that time"
    cores = f"{activity.busy_cores:.1f} CPU cores"
    batch = "its batch size for each device" if job.command else "train.batch_size"
    if not job.command and job.train.micro_batch != "auto":
        batch = "train.micro_batch"
    texts: dict[IdleCause, str] = {
        "not_on_gpu": "the command has put nothing on the GPU. Check that it trains there, with a CUDA build.",
        "unused_gpus": (
            f"{_count_unused(activity)} of the {len(activity.gpu_percents)} GPUs did nothing. "
            "Start one process for each, as torchrun does, or lower resources.gpu_count."
        ),
        "saving": f"saving checkpoints took {share}. Raise checkpoint.every.",
        "evaluating": f"evaluation took {share}. Raise evaluation.every, or score fewer rows.",
        "rewards": f"the reward functions took {share}. Make them faster, or let them score completions in parallel.",
        "data_loading": f"loading rows between steps took {share}, on {cores}. A machine with faster cores would help.",
        "between_steps": (
            f"{share} passed between steps, on {cores}, where the command loads data, evaluates and saves. "
            "Give its data loader more workers, or do the rest less often."
        ),
        "generation": "completions are generated token by token without vLLM. Try grpo.vllm=true.",
        "communication": "the GPUs wait for each other. Fewer and larger ones would exchange less.",
        "small_micro_batch": f"micro-batches are too small for this GPU. Raise {batch}, or take a cheaper GPU.",
        "cpu_bound": f"the work is bound by {cores}, as when data is loaded or tokenized during training.",
        "waiting": f"the work waits for a disk, the network or a lock, since it kept only {cores} busy.",
    }
    return texts[cause]
