"""Sets what PyTorch measured when a GPU ran out of memory beside what the ledger had predicted. No I/O."""

import re
from dataclasses import replace
from typing import Literal, NamedTuple

from orchestrator.base.frozen import Frozen
from orchestrator.planning.memory.ledger import CUDA_OVERHEAD_GIB, MARGIN, MIN_SAVING_GIB, required_gib
from orchestrator.planning.memory.parameters import GIB
from orchestrator.planning.memory.remedies import memory_savers, setting
from orchestrator.planning.memory.step import StepMemory, total_bytes
from orchestrator.planning.placement.fit import Fit
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.store.records import EndReason

USUAL_OUTSIDE_GIB = 2.0
"""More than this outside PyTorch is not CUDA's context alone. It is what a new machine's check lets pass."""
NEARLY_FULL = 0.9
SAVERS_SHOWN = 3

# The wording is that of c10/cuda/CUDACachingAllocator.cpp, of which some releases write "capacty". The units are those
# of `format_size` in c10/core/Allocator.h.
_SIZE = r"(\d+(?:\.\d+)?) (bytes|KiB|MiB|GiB)"
_MESSAGE = re.compile(
    rf"Tried to allocate {_SIZE}\. GPU \S* ?has a total capaci?ty of {_SIZE} of which {_SIZE} is free\."
    rf".*?Of the allocated memory {_SIZE} is allocated by PyTorch,.*?and {_SIZE} is reserved by PyTorch but unallocated"
)
_UNIT_BYTES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}

Gap = Literal[
    "one_tensor", "outside_pytorch", "fragmentation", "smaller_gpu", "above_ledger", "full", "sudden", "unmeasured"
]


class MeasuredMemory(Frozen):
    """PyTorch's own figures for one GPU, at the moment when it could not allocate a tensor."""

    requested_gib: float
    total_gib: float
    free_gib: float
    allocated_gib: float
    """In tensors."""
    reserved_gib: float
    """All that PyTorch holds, with `allocated_gib`."""

    @property
    def needed_gib(self) -> float:
        """The least that tensors would have taken."""
        return self.allocated_gib + self.requested_gib

    @property
    def unused_gib(self) -> float:
        return self.reserved_gib - self.allocated_gib

    @property
    def outside_gib(self) -> float:
        """What CUDA's context, other libraries and other processes hold."""
        return max(self.total_gib - self.free_gib - self.reserved_gib, 0)


class SampledMemory(Frozen):
    """The driver's figures for the fullest GPU, at the highest of the readings that the agent took."""

    peak_gib: float
    """Of all processes, with what PyTorch holds unused. A peak between two readings is missed."""
    total_gib: float


class PredictedMemory(Frozen):
    """The ledger for one GPU, at the settings of an attempt."""

    terms_gib: dict[str, float]
    tensor_peak_gib: float
    """The sum of the terms, for batches of unequal rows."""
    overhead_gib: float
    """CUDA's, the margin, and vLLM's share if there is one."""
    room_gib: float
    """What the GPU was taken to have."""


class OutOfMemory(Frozen):
    """An attempt that ran out of GPU memory: the prediction, the measurement, and what follows from their gap."""

    attempt: int
    gpu: str
    predicted: PredictedMemory | None
    """Null for your own command."""
    measured: MeasuredMemory | None
    """Null if the error was not that of PyTorch's allocator, and has no figures."""
    sampled: SampledMemory | None
    """Null if the machine took no reading of a GPU."""
    earlier_peak_gib: float | None
    """The most that tensors took in the steps that it finished."""
    gap: Gap
    finding: str
    advice: str
    savings_gib: dict[str, float]
    """By setting, as `--set` takes it, how much less the ledger gives for this attempt."""


class _Diagnosis(NamedTuple):
    gap: Gap
    finding: str
    advice: str


def read_torch_error(text: str) -> MeasuredMemory | None:
    """Read the figures from the first of PyTorch's "CUDA out of memory" errors in a text, if it has one."""
    found = _MESSAGE.search(" ".join(text.split()))
    if found is None:
        return None
    sizes = zip(found.groups()[::2], found.groups()[1::2], strict=True)
    requested, total, free, allocated, unused = (float(number) * _UNIT_BYTES[unit] / GIB for number, unit in sizes)
    return MeasuredMemory(
        requested_gib=requested,
        total_gib=total,
        free_gib=free,
        allocated_gib=allocated,
        reserved_gib=allocated + unused,
    )


def last_out_of_memory(run: Run) -> OutOfMemory | None:
    """Examine the run's latest attempt that did not succeed, if that ran out of GPU memory."""
    ended = [attempt for attempt in run.served_attempts if attempt.end_reason not in {None, EndReason.SUCCEEDED}]
    if not ended or ended[-1].end_reason is not EndReason.CUDA_OUT_OF_MEMORY:
        return None
    attempt = ended[-1]
    step = _step_of(run, attempt)
    predicted = _predict(step, attempt) if step else None
    measured = read_torch_error(attempt.evidence)
    sampled = _sampled(attempt)
    if measured:
        diagnosis = _diagnose(run, attempt, predicted, measured)
    else:
        diagnosis = _diagnose_from_readings(run, predicted, sampled)
    return OutOfMemory(
        attempt=attempt.number,
        gpu=attempt.offer.gpu_variant,
        predicted=predicted,
        measured=measured,
        sampled=sampled,
        earlier_peak_gib=attempt.heartbeat.peak_gib if attempt.heartbeat else None,
        savings_gib=_savings_gib(step) if step else {},
        **diagnosis._asdict(),
    )


def _sampled(attempt: Attempt) -> SampledMemory | None:
    readings = attempt.readings
    if not (readings and readings.gpu_peak_gib and readings.gpu_total_gib):
        return None
    return SampledMemory(peak_gib=readings.gpu_peak_gib, total_gib=readings.gpu_total_gib)


def _step_of(run: Run, attempt: Attempt) -> StepMemory | None:
    shape = run.workload.shape
    if shape is None:
        return None
    assignment = attempt.assignment
    shared = {name: getattr(assignment, name) for name in Fit._fields if name != "gpus_used"}
    step = Fit(**shared, gpus_used=assignment.processes).as_step(run.workload.sized_job, shape)
    if not assignment.flattened:
        # The first release's assignments count no layers.
        recomputes = assignment.activation_checkpointing or step.job.train.activation_checkpointing is True
        step = replace(step, recomputed_layers=shape.layers if recomputes else assignment.recomputed_layers)
    return replace(step, padded=True)


def _predict(step: StepMemory, attempt: Attempt) -> PredictedMemory:
    peak = max(step.moments(), key=total_bytes)
    peak_gib = total_bytes(peak) / GIB
    return PredictedMemory(
        terms_gib={name: round(size / GIB, 3) for name, size in peak.items() if size},
        tensor_peak_gib=round(peak_gib, 3),
        overhead_gib=round(required_gib(step) - peak_gib, 3),
        room_gib=attempt.footprint.room_gib if attempt.footprint else attempt.offer.vram_gib,
    )


def _savings_gib(step: StepMemory) -> dict[str, float]:
    """Price the settings that change the result. The controller tries the others by itself."""
    savings = {}
    for key, value, changes_result in memory_savers(step.job):
        if changes_result:
            job = step.job.changed(key, value)
            token_budget = step.token_budget * job.max_length // step.job.max_length
            changed = replace(step, job=job, token_budget=token_budget)
            savings[setting(key, value)] = round(required_gib(step) - required_gib(changed), 2)
    largest = sorted(savings.items(), key=lambda saving: -saving[1])[:SAVERS_SHOWN]
    return {name: gib for name, gib in largest if gib >= MIN_SAVING_GIB}


def _diagnose_from_readings(run: Run, predicted: PredictedMemory | None, sampled: SampledMemory | None) -> _Diagnosis:
    """Say what the driver's readings suggest. They can't tell tensors from the rest, so they never blame the ledger."""
    advice = "Leave more memory free, with a smaller job or a larger GPU."
    if sampled is None:
        return _Diagnosis("unmeasured", "The error has no figures, and the machine took no reading of its GPU.", advice)
    finding = (
        f"The error has no figures. Readings showed up to {sampled.peak_gib:.1f} of {sampled.total_gib:.1f} GiB in use"
    )
    if predicted and sampled.total_gib < predicted.room_gib - CUDA_OVERHEAD_GIB:
        finding += f", on a GPU that was taken to have {predicted.room_gib:.1f} GiB."
        return _Diagnosis("smaller_gpu", finding, advice)
    if sampled.peak_gib >= NEARLY_FULL * sampled.total_gib:
        return _Diagnosis("full", f"{finding}, so the GPU was nearly full.", advice)
    advice = f"Look for one large batch, evaluation or load. The traceback in `orchestrate logs {run.id}` shows where."
    return _Diagnosis("sudden", f"{finding}, so the rest was asked for between two of them.", advice)


def _diagnose(run: Run, attempt: Attempt, predicted: PredictedMemory | None, measured: MeasuredMemory) -> _Diagnosis:
    """Name the likeliest cause. The first rule that applies decides."""
    if measured.requested_gib > measured.total_gib:
        finding = f"One tensor of {measured.requested_gib:.1f} GiB is larger than the whole GPU."
        advice = (
            f"Shorten the rows or the batch. The traceback in `orchestrate logs {run.id}` shows which tensor it is."
        )
        return _Diagnosis("one_tensor", finding, advice)

    missing_gib = measured.requested_gib - measured.free_gib
    if measured.outside_gib > USUAL_OUTSIDE_GIB and measured.outside_gib - CUDA_OVERHEAD_GIB >= missing_gib:
        finding = (
            f"{measured.outside_gib:.1f} GiB were held outside this PyTorch, and the tensor would have fitted there."
        )
        advice = "Look for another process or library on the GPU, such as a reward model, a second rank or vLLM."
        return _Diagnosis("outside_pytorch", finding, advice)
    if measured.unused_gib >= missing_gib and measured.unused_gib > MARGIN * measured.allocated_gib:
        finding = f"The memory is fragmented: PyTorch held {measured.unused_gib:.1f} GiB unused, in pieces too small."
        return _Diagnosis("fragmentation", finding, _against_fragmentation(run, attempt))

    short_gib = max(missing_gib - measured.unused_gib, 0)
    if predicted is None:
        finding = f"Tensors fill the GPU: they needed at least {measured.needed_gib:.1f} GiB."
        advice = "Use smaller batches or gradient checkpointing in your script, or ask for more with resources.vram."
        return _Diagnosis("full", finding, advice)
    if measured.needed_gib > (1 + MARGIN) * predicted.tensor_peak_gib:
        return _above_the_ledger(attempt, predicted, measured)
    advice = f"Free at least {short_gib:.2f} GiB, or allow a larger GPU."
    if measured.total_gib < predicted.room_gib - CUDA_OVERHEAD_GIB:
        finding = f"The GPU has {measured.total_gib:.1f} GiB, and was taken to have {predicted.room_gib:.1f} GiB."
        return _Diagnosis("smaller_gpu", finding, advice)
    return _Diagnosis("full", "Tensors kept to the ledger, and its overhead was too small for the rest.", advice)


def _above_the_ledger(attempt: Attempt, predicted: PredictedMemory, measured: MeasuredMemory) -> _Diagnosis:
    finding = f"Tensors needed at least {measured.needed_gib - predicted.tensor_peak_gib:.1f} GiB more than predicted."
    earlier_gib = attempt.heartbeat.peak_gib if attempt.heartbeat else None
    if earlier_gib and earlier_gib <= (1 + MARGIN) * predicted.tensor_peak_gib:
        finding += f" Up to step {attempt.last_step} they kept to the ledger, so something later took more."
        advice = "Look at what came next: an evaluation, a longer batch, or code of yours that keeps tensors."
    else:
        finding += " The ledger misses something of this model or of its settings."
        advice = "Check train.args and any code of yours that uses the GPU. Otherwise need less, or allow a larger GPU."
    return _Diagnosis("above_ledger", finding, advice)


def _against_fragmentation(run: Run, attempt: Attempt) -> str:
    overridden = [name for name in run.job.env if name.endswith("ALLOC_CONF")]
    if overridden:
        return (
            f"Take {overridden[0]} out of env. It is otherwise expandable_segments:True, which prevents most of this."
        )
    if attempt.assignment.vllm:
        return "vLLM rules out the expandable segments that prevent this. Try grpo.vllm=false, or a larger GPU."
    return "Expandable segments are on already, so use smaller batches or a larger GPU."
