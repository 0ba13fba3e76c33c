"""What an agent measures of its machine. It travels in the heartbeat, so it takes no request of its own."""

from datetime import datetime, timedelta

from orchestrator.base.frozen import Frozen

MOST_POINTS = 120
"""Of a history. It must be even, because a full one is halved."""


class GpuReading(Frozen):
    """One GPU at one moment. What the driver does not tell, as of a GPU that is split by MIG, is null."""

    percent: float | None = None
    """The share of the time in which a kernel ran."""
    used_gib: float | None = None
    total_gib: float | None = None


class MachineReading(Frozen):
    """A machine at one moment. A cluster's has the GPUs of all nodes, and the host whose memory is fullest."""

    gpus: tuple[GpuReading, ...] = ()
    """Those that the attempt was given."""
    host_gib: float | None = None
    """Without the cache of files, which the kernel takes back."""
    host_total_gib: float | None = None
    """The container's limit, if it has one."""

    @property
    def gpu_percent(self) -> float | None:
        """The mean over its GPUs."""
        known = [gpu.percent for gpu in self.gpus if gpu.percent is not None]
        return sum(known) / len(known) if known else None

    @property
    def fullest_gpu(self) -> GpuReading:
        return max(self.gpus, key=lambda gpu: gpu.used_gib or 0, default=GpuReading())


class History(Frozen):
    """An attempt's readings over time, with one point for each `every_s`. A point without a reading is null."""

    began_at: datetime
    every_s: float
    """It doubles whenever there would be more than `MOST_POINTS`."""
    gpu_percent: tuple[int | None, ...] = ()
    """The mean over that time, and over the GPUs."""
    gpu_gib: tuple[float | None, ...] = ()
    """The most in that time, on any one GPU."""
    host_gib: tuple[float | None, ...] = ()
    """The most in that time."""

    @property
    def ends_at(self) -> datetime:
        """The end of its last point, by which the latest reading had been taken."""
        return self.began_at + timedelta(seconds=self.every_s * len(self.host_gib))


class Activity(Frozen):
    """What the latest minutes of training were spent on. Start-up is no part of it."""

    seconds: float
    gpu_percents: tuple[float, ...]
    """The mean of each GPU. It is empty unless each has answered most of the time."""
    gpu_gib: float | None = None
    """The most memory that any of them has held."""
    saving_s: float = 0
    evaluating_s: float = 0
    between_steps_s: float | None = None
    """The rest of the time outside steps, in which their rows are loaded. Null if a command reports no steps."""
    rewards_s: float = 0
    busy_cores: float = 0
    """How many cores the work has kept busy on the first node."""


class Readings(Frozen):
    """All that has been measured of an attempt's machine."""

    latest: MachineReading
    """Its GPUs' use is the mean of the last half minute, since one reading says little."""
    history: History
    gpu_peak_gib: float | None = None
    """The most that any reading has shown on any one GPU. A peak between two readings is missed."""
    gpu_total_gib: float | None = None
    """What that GPU has."""
    activity: Activity | None = None
