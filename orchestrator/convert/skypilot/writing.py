"""A job as a SkyPilot task."""

import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from orchestrator.base.errors import NoOffer
from orchestrator.catalog.gpus import gpu_table
from orchestrator.catalog.offer import Offer
from orchestrator.convert.converted import NotCarried
from orchestrator.convert.skypilot.names import (
    CLOUDS,
    NATIVE_CLOUDS,
    NODE_IPS,
    ORCHESTRATE_VARIABLES,
    SKYPILOT_IMAGE_GIB,
    TORCHRUN_VARIABLES,
    export_lines,
    skypilot_gpu,
)
from orchestrator.job.load import JobFile
from orchestrator.job.paths import resolve
from orchestrator.job.spec import Job
from orchestrator.planning.memory.host import disk_gib
from orchestrator.planning.placement.fit import Fit
from orchestrator.planning.placement.fitting import fit
from orchestrator.planning.placement.workload import Workload

SOURCE_VARIABLE = "ORCHESTRATE_SOURCE"
GPU_COUNTS = (1, 2, 4, 8)

_VENV = "$HOME/orchestrate-venv"
# Or the next task on the cluster would take up a run that `sky cancel` has cut off.
_OWN_STATE = 'export ORCHESTRATE_HOME="$HOME/orchestrate-state/$SKYPILOT_TASK_ID"'
_S3_KEYS = ("ORCHESTRATE_S3_ACCESS_KEY_ID", "ORCHESTRATE_S3_SECRET_ACCESS_KEY")
_S3_VARIABLES = {"endpoint": "AWS_ENDPOINT_URL_S3", "region": "AWS_REGION"}
_WHY_LEFT_OUT = {
    "limits.budget": "nothing ends the task when it is spent",
    "limits.deadline": "SkyPilot keeps no deadline",
    "limits.hold_on_failure": "SkyPilot decides when its machine ends",
    "limits.max_wait": "SkyPilot does not wait for spot",
    "resources.objective": "SkyPilot takes the lowest hourly price",
    "resources.community": "SkyPilot chooses RunPod's tier",
    "sweep": "the task is one run",
}


def build_task(
    source: JobFile, workload: Workload, overrides: Sequence[str], origin: str | Path | None, store: str | None = None
) -> dict[str, Any]:
    """Build the keys of the SkyPilot task that runs a job.

    `origin` is where pip gets orchestrate from: an address, or a wheel or checkout that is sent along.
    `store` is where the nodes of the built-in trainer meet, if there are several.
    """
    job = workload.job
    installs = not (job.command and job.image)
    envs: dict[str, str | None] = dict(job.env) if job.command else {}
    mounts = {}
    setup = []
    if installs and isinstance(origin, Path):
        name = origin.name if origin.is_file() else "checkout"
        mounts[f"~/orchestrate-source/{name}"] = str(origin)
        setup = _install(f"file://$HOME/orchestrate-source/{name}")
    elif installs:
        envs[SOURCE_VARIABLE] = str(origin) if origin else None
        setup = _install(f"${SOURCE_VARIABLE}")
    activate = [f'. "{_VENV}/bin/activate"'] if installs else []
    workdir = source.folder
    if job.command:
        workdir = resolve(job.workdir or ".", source.folder)
        if job.setup:
            setup += [*activate, job.setup]
        run = [*activate, *_own_command(job)]
    elif store:
        envs |= {_S3_VARIABLES[key]: value for key, value in parse_qsl(store.partition("?")[2])}
        run = [*activate, _OWN_STATE, *_launch_or_join(source, overrides, store)]
    else:
        run = [*activate, _OWN_STATE, _launch(source, overrides)]
    task = {
        "name": re.sub(r"[^a-z0-9]+", "-", (job.name or "").lower()).strip("-"),
        "workdir": str(workdir),
        "num_nodes": job.resources.nodes,
        "resources": _resources(workload),
        "file_mounts": mounts,
        "envs": envs,
        "secrets": dict.fromkeys(secret_names(job, store)),
        "setup": _script(setup),
        "run": _script(run),
    }
    return {key: value for key, value in task.items() if value}


def secret_names(job: Job, shared_store: str | None) -> list[str]:
    """List the variables that the task needs: the job's own secrets, and the keys to its store and to the Hub."""
    names = list(job.secrets)
    store = shared_store or job.checkpoint.store or ""
    if not job.command and (job.output.hub_repo or store.startswith("hf:")):
        names.append("HF_TOKEN")
    if shared_store and shared_store.startswith("s3:"):
        names += _S3_KEYS
    return list(dict.fromkeys(names))


def left_out(job: Job) -> Iterator[NotCarried]:
    """Yield each of the job's settings that a task can't keep."""
    reasons = dict(_WHY_LEFT_OUT)
    if job.command:
        reasons |= dict.fromkeys(("checkpoint", "output"), "its folder stays on the cluster")
        reasons |= dict.fromkeys(("limits.stall", "limits.max_attempts"), "nothing watches the command")
    yield from (NotCarried(key=key, reason=why) for key, why in reasons.items() if job.get(key) != Job().get(key))
    unreached = set(job.resources.providers) - {*NATIVE_CLOUDS, "skypilot"}
    if unreached:
        yield NotCarried(
            key="resources.providers", reason=f"the task can't be held to {' or '.join(sorted(unreached))}"
        )
    if job.resources.market == "any":
        reason = "it asks for on-demand, since a task that loses its machine starts from the beginning"
        yield NotCarried(key="resources.market", reason=reason)


def _install(origin: str) -> list[str]:
    return [
        "python3 -m pip install --quiet uv",
        f'python3 -m uv venv --quiet --seed --allow-existing --python 3.11 "{_VENV}"',
        f'python3 -m uv pip install --quiet --python "{_VENV}" "spot-orchestrator[train] @ {origin}"',
    ]


def _launch(source: JobFile, overrides: Sequence[str]) -> str:
    settings = []
    for override in (*overrides, "resources.providers=local"):
        settings += ["--set", override]
    return shlex.join(["orchestrate", "launch", os.path.join(os.curdir, source.path.name), *settings, "--yes"])  # noqa: PTH118


def _launch_or_join(source: JobFile, overrides: Sequence[str], store: str) -> list[str]:
    """Write the lines with which the first node launches the run, and the others join it.

    Each start of the task has a folder of its own in the store, so that its nodes find no other's run.
    """
    location, _, query = store.partition("?")
    address = '"$store"'
    if query:
        address += shlex.quote(f"?{query}")
    places = f'--node "$SKYPILOT_NODE_RANK" --first-node "{TORCHRUN_VARIABLES["MASTER_ADDR"]}"'
    return [
        f'store={shlex.quote(location.rstrip("/"))}/"$SKYPILOT_TASK_ID"',
        'if [ "$SKYPILOT_NODE_RANK" = 0 ]; then',
        f'  export {NODE_IPS}="$SKYPILOT_NODE_IPS"',
        f'  {_launch(source, overrides)} --set "checkpoint.store=$store"',
        "else",
        f"  python -P -m orchestrator_training.agent.join {address} {places}",
        "fi",
    ]


def _own_command(job: Job) -> list[str]:
    variables = {**ORCHESTRATE_VARIABLES, "ORCHESTRATE_GPU_COUNT": str(job.resources.least_gpus // job.resources.nodes)}
    if job.resources.nodes > 1:
        variables |= TORCHRUN_VARIABLES | {f"PET_{name}": f"${name}" for name in TORCHRUN_VARIABLES}
    return [
        *export_lines(variables),
        'mkdir -p "$ORCHESTRATE_CHECKPOINT_DIR" "$ORCHESTRATE_OUTPUT_DIR"',
        job.command or "",
    ]


def _script(lines: list[str]) -> str:
    if not lines:
        return ""
    return "\n".join(["set -eo pipefail", *lines]).rstrip("\n") + "\n"


def _resources(workload: Workload) -> dict[str, Any]:
    job = workload.job
    wanted = job.resources
    resources: dict[str, Any] = {}
    if wanted.cpus:
        resources["cpus"] = f"{wanted.cpus}+"
    if wanted.ram:
        resources["memory"] = f"{wanted.ram:g}+"
    resources["disk_size"] = math.ceil(disk_gib(job, workload.shape)) + SKYPILOT_IMAGE_GIB
    resources["use_spot"] = wanted.market == "spot"
    if job.limits.max_hourly:
        resources["max_hourly_cost"] = job.limits.max_hourly / wanted.nodes
    if job.image:
        resources["image_id"] = f"docker:{job.image}"
    choices = []
    for accelerators, infra in product(_accelerators(workload), _places(job)):
        choice = {"accelerators": accelerators}
        if infra:
            choice["infra"] = infra
        choices.append(choice)
    if len(choices) == 1:
        return choices[0] | resources
    return resources | {"any_of": choices}


def _accelerators(workload: Workload) -> list[str]:
    """List the fewest GPUs of each kind on which the ledger says that the job fits, as `NAME:COUNT`."""
    wanted = workload.job.resources
    counts = GPU_COUNTS if wanted.gpu_count == "auto" else (wanted.gpu_count,)
    found = {}
    reason = "no GPU has what resources.vram asks for"
    for gpu in gpu_table().values():
        if not wanted.allows_gpu(gpu.variant) or gpu.vram_gib < (wanted.vram or 0):
            continue
        for count in counts:
            terms = {"provider": "", "instance": "", "market": "on_demand", "usd_per_hour": 0, "price_source": "free"}
            fitted = fit(workload.sized_job, workload.shape, Offer.of(gpu, gpu_count=count, **terms))
            if isinstance(fitted, Fit):
                found[gpu.name] = f"{skypilot_gpu(gpu.name)}:{count}"
                break
            reason = f"on {count}x {gpu.name}, {fitted.reason}"
    if not found:
        raise NoOffer(f"No GPU fits the job: {reason}. `orchestrate plan` shows what would help.")
    return list(found.values())


def _places(job: Job) -> list[str]:
    """List where the task may run, as `CLOUD/REGION/ZONE`. An empty one is anywhere."""
    wanted = job.resources
    clouds = []
    if "skypilot" not in wanted.providers:
        clouds = [provider for provider in wanted.providers if provider in NATIVE_CLOUDS]
    places = [region.lower() for region in wanted.regions if region.lower() in CLOUDS]
    places += [_infra(region, clouds) for region in wanted.regions if region.lower() not in CLOUDS]
    return places or clouds or [""]


def _infra(region: str, clouds: list[str]) -> str:
    """Put a region under its cloud, since SkyPilot refuses one in the wrong cloud.

    To SkyPilot, RunPod's data centres are zones.
    """
    if re.fullmatch(r"(?i)[a-z]{2,3}-[a-z]{2,3}-\d+", region) and clouds != ["aws"]:
        return f"runpod/*/{region.upper()}"
    cloud = "aws" if "aws" in clouds else next(iter(clouds), "*")
    is_zone = re.search(r"\d-?[a-z]$", region)
    return f"{cloud}/*/{region}" if is_zone else f"{cloud}/{region}"
