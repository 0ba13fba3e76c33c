"""Reads the GPUs, the host's memory and the work's CPU time. What can't be read is null, and nothing waits for ever.

To try it on a machine, `python -m orchestrator_training.agent.gauges [CUDA_VISIBLE_DEVICES]` prints ten readings.
"""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from orchestrator.store.readings import GpuReading

QUERY = (
    "nvidia-smi",
    "--query-gpu=index,uuid,mig.mode.current,utilization.gpu,memory.used,memory.total",
    "--format=csv,noheader,nounits",
)
QUERY_TIMEOUT_S = 10.0
PAUSE_AFTER_TIMEOUT_S = 60.0


class GpuGauge:
    """Asks nvidia-smi about some GPUs, which `devices` lists as CUDA_VISIBLE_DEVICES does."""

    def __init__(self, devices: str, environment: Mapping[str, str] = os.environ) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        """The latest query, which leads a process group of its own."""
        self._devices = devices
        self._environment = environment
        self._paused_until = -math.inf

    def read(self) -> tuple[GpuReading, ...]:
        """Give a reading for each of the devices, in their order."""
        return parse_gpus(self._query() if self._devices else "", self._devices)

    def kill(self) -> None:
        """End a query that is under way. It is not waited for, since one that is stuck in the driver never ends."""
        process = self.process
        if process and process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

    def _query(self) -> str:
        is_stuck = self.process is not None and self.process.poll() is None
        if is_stuck or time.monotonic() < self._paused_until:
            return ""
        try:
            self.process = process = subprocess.Popen(
                QUERY,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environment,
                process_group=0,
            )
        except OSError:
            return ""
        try:
            # The status is of no use: with one broken GPU it is an error, and the others' lines are still there.
            output, _ = process.communicate(timeout=QUERY_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.kill()
            assert process.stdout
            process.stdout.close()
            self._paused_until = time.monotonic() + PAUSE_AFTER_TIMEOUT_S
            return ""
        return output.decode(errors="replace")


def parse_gpus(output: str, devices: str) -> tuple[GpuReading, ...]:
    """Pick some devices from the answer to `QUERY`, which lists all GPUs whatever CUDA_VISIBLE_DEVICES says.

    A device is an index, or the start of a UUID. One that is not listed, such as a MIG instance, gets an empty reading.
    """
    by_name = {}
    for line in output.splitlines():
        fields = [field.strip() for field in line.split(",")]
        if len(fields) != 6:
            continue
        index, uuid, mig_mode, percent, used_mib, total_mib = fields
        # Under MIG there is no figure for the use, and the memory is that of the whole card with its other tenants.
        if mig_mode != "Enabled":
            reading = GpuReading(percent=_number(percent), used_gib=_gib(used_mib), total_gib=_gib(total_mib))
            by_name[index] = by_name[uuid] = reading

    def find(device: str) -> GpuReading:
        if device.startswith("GPU-"):
            device = next((name for name in by_name if name.startswith(device)), device)
        return by_name.get(device, GpuReading())

    return tuple(find(device.strip()) for device in devices.split(",") if device.strip())


def _number(field: str) -> int | None:
    """Read a figure. In its place may stand `[N/A]`, `[Not Supported]`, `[Insufficient Permissions]` and the like."""
    return int(field) if field.isdecimal() else None


def _gib(mib_field: str) -> float | None:
    mib = _number(mib_field)
    return None if mib is None else round(mib / 1024, 2)


class HostMemory(NamedTuple):
    """How much memory is in use, without the cache of files, and how much may be."""

    used_bytes: int
    total_bytes: int


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps a group's memory."""

    controller: str
    limit: str
    usage: str
    cache_keys: tuple[str, ...]


_CGROUP_VERSIONS = (
    _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    _CgroupFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
)


def read_host_memory(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> HostMemory:
    """Read the memory under the tightest limit: that of a container or a Slurm job, or else the computer's own."""
    computer = psutil.virtual_memory()
    found = [HostMemory(computer.total - computer.available, computer.total)]
    groups: dict[str, str] = {}
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), path)
    for files in _CGROUP_VERSIONS:
        group = PurePosixPath(groups.get(files.controller, "").lstrip("/"))
        # A container may have its own group mounted at the root, whatever path it is told.
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # Without a limit, the file is absent or says "max".
                found.append(_read_cgroup(root / files.controller / folder, files))
    return min(found, key=lambda memory: memory.total_bytes)


def _read_cgroup(folder: Path, files: _CgroupFiles) -> HostMemory:
    limit = int((folder / files.limit).read_text())
    used = int((folder / files.usage).read_text())
    with suppress(OSError):
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used -= sum(int(counts.get(key, 0)) for key in files.cache_keys)
    return HostMemory(max(used, 0), limit)


class CpuGauge:
    """Counts the CPU time of all that the agent has started."""

    def __init__(self) -> None:
        self._seconds_by_pid: dict[int, float] = {}

    def read(self) -> float:
        """Give the seconds of CPU time since the last call."""
        before = self._seconds_by_pid
        self._seconds_by_pid = {}
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                times = process.cpu_times()
                self._seconds_by_pid[process.pid] = times.user + times.system
        return sum(max(seconds - before.get(pid, 0), 0) for pid, seconds in self._seconds_by_pid.items())


if __name__ == "__main__":
    gauge = GpuGauge(sys.argv[1] if sys.argv[1:] else "0")
    for _ in range(10):
        began_at = time.monotonic()
        print(gauge.read(), read_host_memory(), f"in {time.monotonic() - began_at:.3f} s", flush=True)
        time.sleep(1)
