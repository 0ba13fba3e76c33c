"""Whether the machine itself is sound. A bad one is found before minutes are spent on it."""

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

OTHERS_GIB = 2.0
"""An idle GPU shows up to about 1 GiB as used."""
SLOWEST_BYTES_PER_S = 5e6
LONGEST_DOWNLOAD_S = 1200
PROBE_BYTES, PROBE_S = 2**26, 10.0

# The container's own count comes first, because the kernel's includes other tenants'.
OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")


def gpus_to_use(assignment: Assignment, environment: Mapping[str, str]) -> str:
    """As CUDA_VISIBLE_DEVICES takes them."""
    visible = environment.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(assignment.gpus)))
    return ",".join(visible.split(",")[: assignment.gpus])


def find_gpu_fault(assignment: Assignment, environment: Mapping[str, str]) -> str | None:
    """What is wrong with the driver or the free memory. Without nvidia-smi, the trainer's own check must do."""
    used = gpus_to_use(assignment, environment)
    query = ["nvidia-smi", f"--id={used}", "--query-gpu=memory.used,memory.free", "--format=csv,noheader,nounits"]
    try:
        reply = subprocess.run(query, capture_output=True, text=True, timeout=60, env=environment, check=False)
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return "the GPU's driver does not answer"
    # Status 2 is for an argument that this version does not take, such as a MIG device's id.
    if reply.returncode not in {0, 2}:
        return f"the GPU's driver does not work: {' '.join((reply.stdout + reply.stderr).split())[:300]}"
    for taken_mib, free_mib in re.findall(r"^(\d+), (\d+)$", reply.stdout, re.MULTILINE):
        taken_gib, free_gib = int(taken_mib) / 1024, int(free_mib) / 1024
        if taken_gib > OTHERS_GIB and free_gib < assignment.required_gib:
            return f"another process holds {taken_gib:.1f} GiB of the GPU, which leaves {free_gib:.1f} GiB"
    return None


def find_network_fault(task: Task) -> str | None:
    """Downloads the start of the model. An error is left to the real download, which can say more of it."""
    from huggingface_hub import HfApi, get_session, hf_hub_url
    from huggingface_hub.utils._headers import build_hf_headers

    with suppress(Exception):
        listed = HfApi().model_info(task.model, revision=task.revision, files_metadata=True, timeout=30).siblings or ()
        sizes = {each.rfilename: each.size or 0 for each in listed if each.rfilename.endswith(".safetensors")}
        url = hf_hub_url(task.model, max(sizes, key=sizes.__getitem__), revision=task.revision)
        with get_session().stream("GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=30) as reply:
            reply.raise_for_status()
            started, received = time.monotonic(), 0
            for chunk in reply.iter_bytes():
                received += len(chunk)
                if received >= PROBE_BYTES or time.monotonic() - started > PROBE_S:
                    break
            speed = received / (time.monotonic() - started)
        if speed < SLOWEST_BYTES_PER_S and (needed_s := sum(sizes.values()) / speed) > LONGEST_DOWNLOAD_S:
            return f"it downloads at {speed / 1e6:.1f} MB/s, so the model would take {span(needed_s)}"
    return None


def count_usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all the host's cores, and is throttled if it runs more threads than its share."""
    counts = [os.cpu_count() or 1]
    if sys.platform == "linux":
        counts.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            counts += [max(quota // period, 1)] if quota > 0 else []
    return min(counts)


def count_oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory."""
    for path in map(Path, OOM_COUNTERS):
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", path.read_text(), re.MULTILINE):
                return int(found[1])
    return 0
