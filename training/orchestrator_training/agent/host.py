"""Checks that the machine itself is sound, so that a bad one is found before minutes are spent on it."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from orchestrator.base.wording import span
from orchestrator.store.records import Assignment, Task

IDLE_GPU_GIB = 2.0
"""More than this in use means another process. An idle GPU shows up to about 1 GiB."""
MIN_BYTES_PER_S = 5e6
MAX_DOWNLOAD_S = 1200
PROBE_BYTES = 2**26
PROBE_S = 10.0

# The container's own count comes first, because the kernel's includes other tenants'.
OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")


def visible_devices(assignment: Assignment, environment: Mapping[str, str]) -> str:
    """List the GPUs that the attempt uses, as CUDA_VISIBLE_DEVICES takes them."""
    visible = environment.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(assignment.gpus)))
    return ",".join(visible.split(",")[: assignment.gpus])


def find_gpu_fault(assignment: Assignment, environment: Mapping[str, str]) -> str | None:
    """Say what is wrong with the driver or the free memory. Without nvidia-smi, the trainer's own check must do."""
    devices = visible_devices(assignment, environment)
    query = ["nvidia-smi", f"--id={devices}", "--query-gpu=memory.used,memory.free", "--format=csv,noheader,nounits"]
    try:
        reply = subprocess.run(query, capture_output=True, text=True, timeout=60, env=environment, check=False)
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return "the GPU's driver does not answer"
    # Status 2 is for an argument that this version does not take, such as a MIG device's id.
    if reply.returncode not in {0, 2}:
        output = " ".join((reply.stdout + reply.stderr).split())
        return f"the GPU's driver does not work: {output[:300]}"
    for taken_mib, free_mib in re.findall(r"^(\d+), (\d+)$", reply.stdout, re.MULTILINE):
        taken_gib = int(taken_mib) / 1024
        free_gib = int(free_mib) / 1024
        if taken_gib > IDLE_GPU_GIB and free_gib < assignment.required_gib:
            return f"another process holds {taken_gib:.1f} GiB of the GPU, which leaves {free_gib:.1f} GiB"
    return None


def find_network_fault(task: Task) -> str | None:
    """Download the start of the model, and say so if the whole would take too long.

    An error is left to the real download, which can say more of it.
    """
    from huggingface_hub import HfApi, hf_hub_url

    with suppress(Exception):
        files = HfApi().model_info(task.model, revision=task.revision, files_metadata=True, timeout=30).siblings or ()
        sizes = {file.rfilename: file.size or 0 for file in files if file.rfilename.endswith(".safetensors")}
        largest = max(sizes, key=sizes.__getitem__)
        bytes_per_s = _measure_download(hf_hub_url(task.model, largest, revision=task.revision))
        needed_s = sum(sizes.values()) / bytes_per_s
        if bytes_per_s < MIN_BYTES_PER_S and needed_s > MAX_DOWNLOAD_S:
            return f"it downloads at {bytes_per_s / 1e6:.1f} MB/s, so the model would take {span(needed_s)}"
    return None


def _measure_download(url: str) -> float:
    """Download the start of a file of the Hub, and return the speed in bytes per second."""
    from huggingface_hub import get_session
    from huggingface_hub.utils._headers import build_hf_headers

    with get_session().stream("GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=30) as reply:
        reply.raise_for_status()
        began_at = time.monotonic()
        received_bytes = 0
        for chunk in reply.iter_bytes():
            received_bytes += len(chunk)
            if received_bytes >= PROBE_BYTES or time.monotonic() - began_at > PROBE_S:
                break
        return received_bytes / (time.monotonic() - began_at)


def count_usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Count the cores that this process may use.

    A container sees all the host's cores, and is throttled if it runs more threads than its share.
    """
    counts = [os.cpu_count() or 1]
    if sys.platform == "linux":
        counts.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            if quota > 0:
                counts.append(max(quota // period, 1))
    return min(counts)


def count_oom_kills() -> int:
    """Count the processes that the kernel has killed for lack of memory."""
    for path in map(Path, OOM_COUNTERS):
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", path.read_text(), re.MULTILINE):
                return int(found[1])
    return 0
