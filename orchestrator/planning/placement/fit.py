"""Whether a job runs on a machine, and with which precision, micro-batch and GPUs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.catalog.offer import CPU, Offer
from orchestrator.job.batching import Batching
from orchestrator.job.spec import Job, Precision
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.host import sharded_ram_gib
from orchestrator.planning.memory.ledger import required_gib
from orchestrator.planning.memory.terms import Step
from orchestrator.planning.placement.shortfall import Footprint, Shortfall

BF16_CAPABILITY = 8.0  # Older GPUs emulate bf16, several times slower.


class Fit(NamedTuple):
    micro_batch: int
    precision: Precision
    required_gib: float
    gpus_used: int = 1
    """On all nodes. On a CPU, the number of processes."""
    sharded: bool = False
    activation_checkpointing: bool = False

    def footprint(self, offer: Offer) -> Footprint:
        return Footprint(
            gpu=offer.gpu,
            room_gib=_room_gib(offer, self.gpus_used),
            required_gib=self.required_gib,
            micro_batch=self.micro_batch,
            activation_checkpointing=self.activation_checkpointing,
            sharded=self.sharded,
            instance=f"{offer.provider} {offer.instance}",
            ram_gib=offer.ram_gib,
        )


def fit(
    job: Job,
    shape: Shape | None,
    offer: Offer,
    shortfalls: Sequence[Shortfall] = (),
    known_gib: dict[object, float] | None = None,
) -> Fit | str:
    """The fastest way in which the job fits, or the reason why none does. A command has no shape.

    `known_gib` keeps the ledger's answers between calls for one job.
    """
    wanted, nodes = job.resources.gpu_count, job.resources.nodes
    if wanted != "auto" and offer.gpu != CPU and wanted > offer.gpu_count:
        return f"it has {offer.gpu_count} of the {wanted} GPUs that resources.gpu_count asks for"
    precision = _precision(job, offer)
    shortfalls = [each for each in shortfalls if each.concerns(offer)]

    def disproved(way: Fit) -> str | None:
        return next((str(each) for each in reversed(shortfalls) if each.rules_out(way.footprint(offer))), None)

    if shape is None:
        way = Fit(1, precision, 0, job.resources.least_gpus)
        return disproved(way) or way._replace(required_gib=job.resources.vram or 0)
    if obstacle := _obstacle(job, shape, offer, precision):
        return obstacle
    divisible = Batching.of(job).divisible
    least = divisible if job.train.micro_batch == "auto" else divisible // job.train.micro_batch
    most = 1 if job.engine == "unsloth" else nodes * max(offer.gpu_count, 1)
    shares = (count for count in range(nodes, most + 1, nodes) if least % count == 0)
    gpus = max(shares, default=nodes) if wanted == "auto" else nodes * wanted
    room_gib = _room_gib(offer, gpus)
    reason, known_gib = "", {} if known_gib is None else known_gib
    for step in _ways(job, shape, precision, gpus, [each.footprint for each in shortfalls if each.memory == "device"]):
        settings = step.micro_batch, precision, gpus, step.sharded, step.job is job
        if settings not in known_gib:
            known_gib[settings] = required_gib(step)
        if (required := known_gib[settings]) > room_gib:
            sharded = f" on each of {gpus} GPUs" if step.sharded else ""
            reason = f"the job needs {required:.1f} GiB{sharded}, and it has {room_gib:.1f} GiB"
        elif step.sharded and offer.ram_gib and (ram_gib := sharded_ram_gib(step)) > offer.ram_gib:
            return f"sharding needs {ram_gib:.0f} GiB of host memory, and it has {offer.ram_gib:g} GiB"
        else:
            recomputes = step.job.train.activation_checkpointing
            way = Fit(step.micro_batch, precision, round(required, 2), gpus, step.sharded, recomputes)
            if not (reason := disproved(way) or ""):
                return way
    if gpus < most and wanted == "auto":
        reason += f"; a batch of {job.train.batch_size}, which never changes, can't be shared by all {most} GPUs"
    return reason


def _room_gib(offer: Offer, gpus: int) -> float:
    return offer.vram_gib / (gpus if offer.gpu == CPU else 1)


def _ways(job: Job, shape: Shape, precision: Precision, gpus: int, failed: Sequence[Footprint]) -> Iterator[Step]:
    """From the fastest to the leanest. The job's own settings give way only once they have run out of memory."""
    share, chosen, parallel = Batching.of(job).divisible // gpus, job.train.micro_batch, job.resources.parallel
    sizes = [size for size in range(share if chosen == "auto" else chosen, 0, -1) if share % size == 0]
    can_shard = gpus > 1 and not job.cannot_shard and parallel != "ddp"
    jobs = [job]
    if not job.train.activation_checkpointing and any(each.micro_batch == 1 for each in failed):
        jobs.append(job.changed("train.activation_checkpointing", True))
    for each in jobs:
        for sharded in (False, True) if can_shard and parallel == "auto" else (can_shard,):
            for size in sizes if chosen == "auto" or failed else [chosen]:
                yield Step(each, shape, size, precision, gpus, sharded)


def _precision(job: Job, offer: Offer) -> Precision:
    if job.train.precision != "auto":
        return job.train.precision
    return "fp32" if offer.gpu == CPU else "bf16" if offer.compute_capability >= BF16_CAPABILITY else "fp16"


def _obstacle(job: Job, shape: Shape, offer: Offer, precision: Precision) -> str | None:
    if offer.gpu == CPU:
        if job.engine == "unsloth" and (job.method != "sft" or job.tuning == "qlora"):
            return "on a CPU, Unsloth does SFT without quantization only"
        if job.uses_vllm:
            return "grpo.vllm needs a GPU"
        return "a CPU can't train in fp16" if precision == "fp16" else None
    if precision == "bf16" and offer.compute_capability < BF16_CAPABILITY:
        return "it has no bf16, which train.precision asks for"
    if precision == "fp16" and job.train.precision == "auto" and shape.overflows_in_fp16:
        return f"it has no bf16, and {shape.family} models overflow in fp16"
    return None
