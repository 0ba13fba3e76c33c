"""Finds the precision, micro-batch, recomputation and GPUs with which a job runs fastest on a machine."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.catalog.builds import ARM_GPUS, OLDEST_CAPABILITY
from orchestrator.catalog.offer import CPU, Offer
from orchestrator.job.batching import Batching, sides
from orchestrator.job.spec import Job, Precision
from orchestrator.model.quantization import DEQUANTIZED
from orchestrator.model.shape import Shape
from orchestrator.model.support import engine_support
from orchestrator.planning.memory.host import sharded_ram_gib
from orchestrator.planning.memory.layout import attention_kernel, can_flatten, fills_by_tokens
from orchestrator.planning.memory.ledger import required_gib
from orchestrator.planning.memory.step import StepMemory
from orchestrator.planning.placement.adapters import beyond_vllm
from orchestrator.planning.placement.fit import Fit, NoFit, room_gib
from orchestrator.planning.placement.lengths import Lengths
from orchestrator.planning.placement.shortfall import LARGER_MEMORY_RATIO, Footprint, Shortfall
from orchestrator.planning.placement.speed import step_seconds
from orchestrator.planning.placement.workload import Workload

BF16_CAPABILITY = 8.0  # Older GPUs emulate bf16, several times slower.
MOST_TOKENS_ON_GPU = 16384
MOST_TOKENS_ON_CPU = 512
"""A larger micro-batch is no faster. One example may be longer."""
BUDGET_STEP = 64
SPARE_SHARE = 0.9
"""Flattened batches take up to this share of a GPU for speed. The rest gains little, and running out costs a start."""


def fit(
    job: Job,
    shape: Shape | None,
    offer: Offer,
    shortfalls: Sequence[Shortfall] = (),
    known_gib: dict[object, float] | None = None,
    lengths: Lengths | None = None,
) -> Fit | NoFit:
    """Find the fastest settings with which a job fits on an offer, or say why none do.

    A user's own command has no `shape`. `shortfalls` are the times that the job has run out of memory. `known_gib`
    caches the ledger's answers between calls for one job. vLLM is used only if the job insists on it.
    Without `lengths`, every row is taken to be the longest.
    """
    unbuilt = _check_builds(job, offer)
    if unbuilt:
        return unbuilt
    wanted_gpus = job.resources.gpu_count
    if wanted_gpus != "auto" and offer.gpu != CPU and wanted_gpus > offer.gpu_count:
        return NoFit(f"it has {offer.gpu_count} of the {wanted_gpus} GPUs that resources.gpu_count asks for")
    shortfalls = [shortfall for shortfall in shortfalls if shortfall.concerns(offer)]
    if shape is None:
        return _fit_command(job, offer, shortfalls)
    if known_gib is None:
        known_gib = {}
    lengths = lengths or Lengths(mean=sides(job) * job.max_length)
    return _check_hardware(job, shape, offer) or _Search(job, shape, offer, shortfalls, known_gib, lengths).fastest()


def fit_choices(workload: Workload, offer: Offer, known_gib: dict[object, float]) -> list[Fit] | NoFit:
    """List the fits among which the cost to finish decides, or say why there is none."""
    jobs = [workload.sized_job]
    if offer.rented and _may_choose_vllm(workload):
        jobs.append(workload.sized_job.changed("grpo.vllm", True))
    outcomes = [fit(job, workload.shape, offer, workload.shortfalls, known_gib, workload.known_lengths) for job in jobs]
    fits = [outcome for outcome in outcomes if isinstance(outcome, Fit)]
    if not fits and isinstance(outcomes[0], NoFit):
        return outcomes[0]
    return fits


def _may_choose_vllm(workload: Workload) -> bool:
    """Whether the job leaves vLLM to us, and nothing is known that vLLM would refuse or get wrong."""
    job = workload.job
    if job.method != "grpo" or job.grpo.vllm != "auto" or workload.vllm_failed:
        return False
    obstacles = (
        not (workload.shape and workload.shape.plain),  # TRL sends weights under the trainer's names for them.
        job.tuning == "qlora" and job.quantization == "int8",
        workload.model and workload.model.quantization and workload.model.quantization.method in DEQUANTIZED,
        workload.shape and beyond_vllm(job, workload.shape),
        job.engine == "unsloth" and (job.tuning == "full" or job.is_on("trust_remote_code")),
        "generation_kwargs" in job.train.args,  # They are written for one of the two.
        job.train.args.keys() & {"top_p", "min_p"} and "top_k" not in job.train.args,  # vLLM 0.30 refuses that.
    )
    return not any(obstacles)


def _fit_command(job: Job, offer: Offer, shortfalls: Sequence[Shortfall]) -> Fit | NoFit:
    """A command's memory is unknown, so it fits wherever it has not run out of memory before."""
    precision = _choose_precision(job, offer)
    fitted = Fit(1, precision, required_gib=0, gpus_used=job.resources.least_gpus, on_cpu=offer.gpu == CPU)
    return _check_shortfalls(fitted, offer, shortfalls) or fitted._replace(required_gib=job.resources.vram or 0)


@dataclass(frozen=True)
class _Search:
    """Tries the ways to run a job's step on one offer."""

    job: Job
    shape: Shape
    offer: Offer
    shortfalls: Sequence[Shortfall]
    known_gib: dict[object, float]
    lengths: Lengths

    def fastest(self) -> Fit | NoFit:
        """Take the fastest settings that fit. If none do, the reason is that of those which need the least memory."""
        job = self.job
        gpus = _choose_gpu_count(job, self.offer)
        reason = ""
        for recomputed in self._recomputation_to_try():
            for sharded in _sharding_to_try(job, gpus):
                steps = list(self._steps_to_try(gpus, sharded))
                leanest = self._judge(replace(steps[-1], recomputed_layers=recomputed[-1]))
                if isinstance(leanest, NoFit):
                    reason = leanest.reason
                    continue
                fits = list(self._fits(steps, recomputed, self._spare_room_gib(leanest))) or [leanest]
                return min(fits, key=lambda fitted: step_seconds(job, self.shape, self.lengths, self.offer, fitted))
        usable_gpus = _usable_gpus(job, self.offer)
        if gpus < usable_gpus and job.resources.gpu_count == "auto":
            batch = f"a batch of {job.train.batch_size}, which never changes"
            reason += f"; {batch}, can't be shared by all {usable_gpus} GPUs"
        return NoFit(reason)

    @property
    def _failed(self) -> list[Footprint]:
        return [shortfall.footprint for shortfall in self.shortfalls if shortfall.memory == "device"]

    def _recomputation_to_try(self) -> list[range]:
        """List the numbers of layers that may be recomputed. The job's own choice gives way once it has failed."""
        layers = self.shape.layers
        every_layer = range(layers, layers + 1)
        chosen = self.job.train.activation_checkpointing
        support = engine_support(self.job.engine).models.get(self.shape.family)
        if support and "checkpointing" not in support.can:
            return [range(1)]
        # Memory is traded for speed only where the ledger has been traced.
        if chosen == "auto" and self.shape.plain and can_flatten(self.job, self.shape):
            return [range(layers + 1)]
        if chosen:
            return [every_layer]
        if any(footprint.micro_batch == 1 for footprint in self._failed):
            return [range(1), every_layer]
        return [range(1)]

    def _steps_to_try(self, gpus: int, sharded: bool) -> Iterator[StepMemory]:
        """Yield steps with ever smaller micro-batches."""
        job = self.job
        precision = _choose_precision(job, self.offer)
        flattened = can_flatten(job, self.shape)
        step = StepMemory(job, self.shape, 1, precision, gpus, sharded, flattened=flattened)
        step = replace(step, on_cpu=self.offer.gpu == CPU)
        if not fills_by_tokens(job):
            for micro_batch in _micro_batches_to_try(job, gpus, has_failed=bool(self._failed)):
                yield replace(step, micro_batch=micro_batch)
            return
        rows = job.train.batch_size // gpus
        longest = sides(job) * job.max_length
        most = MOST_TOKENS_ON_CPU if step.on_cpu else MOST_TOKENS_ON_GPU
        budget = min(self.lengths.most_in(rows) if flattened else math.inf, rows * longest, most)
        while budget > longest:
            tokens = min(math.ceil(budget / BUDGET_STEP) * BUDGET_STEP, rows * longest)
            yield replace(step, micro_batch=tokens // longest, token_budget=tokens)
            budget /= 2
        yield replace(step, token_budget=longest)

    def _spare_room_gib(self, leanest: Fit) -> float:
        """Give the memory that may be spent on speed.

        A job that runs out of it gives up half of what it took beyond the least, and the second time on a GPU of that
        size all of it. Smaller steps would cost one machine each.
        """
        room = room_gib(self.offer, leanest.gpus_used)
        if sum(LARGER_MEMORY_RATIO * failed.room_gib > room for failed in self._failed) >= 2:
            return leanest.required_gib
        rooms = [SPARE_SHARE * room if leanest.flattened else room]
        for failed in self._failed:
            halfway_gib = (failed.required_gib + leanest.required_gib) / 2
            rooms.append(halfway_gib * room / failed.room_gib)
        return min(rooms)

    def _fits(self, steps: list[StepMemory], recomputed: range, room: float) -> Iterator[Fit]:
        """Yield each step that fits, with the fewest layers recomputed. Once that is the least, the rest are slower."""
        for step in steps:
            layers = self._fewest_recomputed(step, recomputed, room)
            fitted = None if layers is None else self._judge(replace(step, recomputed_layers=layers))
            if isinstance(fitted, Fit):
                yield fitted
                if layers == recomputed[0]:
                    return

    def _fewest_recomputed(self, step: StepMemory, recomputed: range, room: float) -> int | None:
        most_gib = self._required_gib(replace(step, recomputed_layers=recomputed[0]))
        if most_gib <= room:
            return recomputed[0]
        least_gib = self._required_gib(replace(step, recomputed_layers=recomputed[-1]))
        if least_gib > room:
            return None
        # Each layer saves as much as the next, up to the last few, so the search starts from a straight line.
        guess = int((most_gib - room) / (most_gib - least_gib) * (len(recomputed) - 1) * 0.9)
        counts = recomputed[guess:]
        return next(count for count in counts if self._required_gib(replace(step, recomputed_layers=count)) <= room)

    def _required_gib(self, step: StepMemory) -> float:
        layout = step.micro_batch, step.token_budget, step.recomputed, step.gpus, step.sharded
        settings = *layout, step.precision, step.on_cpu, step.job.uses_vllm
        if settings not in self.known_gib:
            self.known_gib[settings] = required_gib(step)
        return self.known_gib[settings]

    def _judge(self, step: StepMemory) -> Fit | NoFit:
        offer = self.offer
        needed_gib = self._required_gib(step)
        room = room_gib(offer, step.gpus)
        if needed_gib > room:
            where = f" on each of {step.gpus} GPUs" if step.sharded else ""
            return NoFit(f"the job needs {needed_gib:.1f} GiB{where}, and it has {room:.1f} GiB")
        if step.sharded and offer.ram_gib:
            ram_gib = sharded_ram_gib(step)
            if ram_gib > offer.ram_gib:
                return NoFit(f"sharding needs {ram_gib:.0f} GiB of host memory, and it has {offer.ram_gib:g} GiB")
        fitted = Fit(
            micro_batch=step.micro_batch,
            precision=step.precision,
            required_gib=round(needed_gib, 2),
            gpus_used=step.gpus,
            sharded=step.sharded,
            activation_checkpointing=step.recomputed > 0,
            vllm=step.job.uses_vllm,
            flattened=step.flattened,
            micro_batch_tokens=step.token_budget,
            recomputed_layers=step.recomputed,
            on_cpu=step.on_cpu,
        )
        return _check_shortfalls(fitted, offer, self.shortfalls) or fitted


def _micro_batches_to_try(job: Job, gpus: int, *, has_failed: bool) -> list[int]:
    chosen = job.train.micro_batch
    if chosen != "auto" and not has_failed:
        return [chosen]
    rows_per_gpu = Batching.of(job).divisible // gpus
    largest = rows_per_gpu if chosen == "auto" else chosen
    return [size for size in range(largest, 0, -1) if rows_per_gpu % size == 0]


def _sharding_to_try(job: Job, gpus: int) -> list[bool]:
    if gpus <= 1 or job.cannot_shard or job.resources.parallel == "ddp":
        return [False]
    if job.resources.parallel == "auto":
        return [False, True]
    return [True]


def _choose_gpu_count(job: Job, offer: Offer) -> int:
    """Count the GPUs on all nodes. Unless the job says how many, take the most that share its batch evenly."""
    nodes = job.resources.nodes
    if job.resources.gpu_count != "auto":
        return nodes * job.resources.gpu_count
    micro_batches = Batching.of(job).divisible
    if job.train.micro_batch != "auto":
        micro_batches //= job.train.micro_batch
    counts = range(nodes, _usable_gpus(job, offer) + 1, nodes)
    return max((count for count in counts if micro_batches % count == 0), default=nodes)


def _usable_gpus(job: Job, offer: Offer) -> int:
    if job.engine == "unsloth":
        return 1
    return job.resources.nodes * max(offer.gpu_count, 1)


def _choose_precision(job: Job, offer: Offer) -> Precision:
    if job.train.precision != "auto":
        return job.train.precision
    if offer.gpu == CPU:
        return "fp32"
    if offer.compute_capability >= BF16_CAPABILITY:
        return "bf16"
    return "fp16"


def _check_builds(job: Job, offer: Offer) -> NoFit | None:
    """Say why the job's packages are not built for a rented machine.

    We can't tell what a user's own packages are built for, so an unusual GPU is used for them only if the job names it.
    """
    if not offer.rented or offer.gpu == CPU:
        return None
    is_named = bool(job.resources.gpus) and job.resources.allows_gpu(offer.gpu_variant)
    if offer.compute_capability < OLDEST_CAPABILITY:
        if not (job.command and job.image):
            found = offer.compute_capability
            return NoFit(f"the pinned PyTorch needs compute capability {OLDEST_CAPABILITY}, and it has {found}")
        if not is_named:
            return NoFit("CUDA 13 has dropped it; name it in resources.gpus if your image runs on it")
    if offer.gpu in ARM_GPUS and (job.image or job.command or job.setup) and not is_named:
        return NoFit("its processor is ARM; name it in resources.gpus if your image, setup and command run on that")
    return None


def _check_hardware(job: Job, shape: Shape, offer: Offer) -> NoFit | None:
    """Say why the job can't run on this kind of device, however much memory it has."""
    precision = _choose_precision(job, offer)
    if offer.gpu == CPU:
        if job.engine == "unsloth" and (job.method != "sft" or job.tuning == "qlora"):
            return NoFit("on a CPU, Unsloth does SFT without quantization only")
        if job.uses_vllm:
            return NoFit("grpo.vllm needs a GPU")
        if precision == "fp16":
            return NoFit("a CPU can't train in fp16")
        return None
    if precision == "bf16" and offer.compute_capability < BF16_CAPABILITY:
        return NoFit("it has no bf16, which train.precision asks for")
    if offer.compute_capability < BF16_CAPABILITY and ("flash" in attention_kernel(job, shape) or job.is_on("tf32")):
        return NoFit("it is too old for the flash attention or the tf32 that train.args asks for")
    if precision == "fp16" and job.train.precision == "auto" and shape.overflows_in_fp16:
        return NoFit(f"it has no bf16, and {shape.family} models overflow in fp16")
    return None


def _check_shortfalls(fitted: Fit, offer: Offer, shortfalls: Sequence[Shortfall]) -> NoFit | None:
    """Name the latest shortfall which shows that these settings would run out of memory too."""
    for shortfall in reversed(shortfalls):
        if shortfall.rules_out(fitted.footprint(offer)):
            return NoFit(str(shortfall))
    return None
