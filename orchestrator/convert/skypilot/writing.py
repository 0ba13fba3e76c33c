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
from orchestrator.catalog.gpus import gpu_table, is_gpu
from orchestrator.catalog.offer import Offer
from orchestrator.convert.skypilot.names import (
    CLOUDS,
    FOR_A_LAUNCHER,
    FROM_THEIRS,
    NATIVE_CLOUDS,
    NODE_IPS,
    SKYPILOT_IMAGE_GIB,
    exports,
    their_gpu,
)
from orchestrator.job.load import JobFile
from orchestrator.job.paths import resolve
from orchestrator.job.spec import Job
from orchestrator.planning.memory.host import disk_gib
from orchestrator.planning.placement.fit import fit
from orchestrator.planning.placement.workload import Workload

SOURCE = "ORCHESTRATE_SOURCE"
COUNTS = (1, 2, 4, 8)

_VENV = "$HOME/orchestrate-venv"
# Or the next task on the cluster would take up a run that `sky cancel` has cut off.
_OWN_STATE = 'export ORCHESTRATE_HOME="$HOME/orchestrate-state/$SKYPILOT_TASK_ID"'
_S3_KEYS = ("ORCHESTRATE_S3_ACCESS_KEY_ID", "ORCHESTRATE_S3_SECRET_ACCESS_KEY")
_S3_VARIABLES = {"endpoint": "AWS_ENDPOINT_URL_S3", "region": "AWS_REGION"}
_ONLY_OURS = {
    "limits.budget": "nothing ends the task when it is spent",
    "limits.deadline": "SkyPilot keeps no deadline",
    "limits.max_wait": "SkyPilot does not wait for spot",
    "resources.objective": "SkyPilot takes the lowest hourly price",
    "resources.community": "SkyPilot chooses RunPod's tier",
    "sweep": "the task is one run",
}


def task_of(
    source: JobFile, workload: Workload, overrides: Sequence[str], origin: str | Path | None, store: str | None = None
) -> dict[str, Any]:
    """`origin` is where pip gets orchestrate from: an address, or a wheel or checkout that is sent along.

    `store` is where the nodes of the built-in trainer meet, if there are several.
    """
    job = workload.job
    installs = not (job.command and job.image)
    envs: dict[str, str | None] = dict(job.env) if job.command else {}
    mounts, setup = {}, []
    if installs and isinstance(origin, Path):
        name = origin.name if origin.is_file() else "checkout"
        mounts[f"~/orchestrate-source/{name}"] = str(origin)
        setup = _install(f"file://$HOME/orchestrate-source/{name}")
    elif installs:
        envs[SOURCE], setup = str(origin) if origin else None, _install(f"${SOURCE}")
    activate = [f'. "{_VENV}/bin/activate"'] * installs
    if job.command:
        setup += [*activate, job.setup] if job.setup else []
        run = [*activate, *_own_command(job)]
    elif store:
        envs |= {_S3_VARIABLES[key]: value for key, value in parse_qsl(store.partition("?")[2])}
        run = [*activate, _OWN_STATE, *_launch_or_join(source, overrides, store)]
    else:
        run = [*activate, _OWN_STATE, _launch(source, overrides)]
    task = {
        "name": re.sub(r"[^a-z0-9]+", "-", (job.name or "").lower()).strip("-"),
        "workdir": str(resolve(job.workdir or ".", source.folder) if job.command else source.folder),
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
    pushes = job.output.hub_repo and not job.command
    on_the_hub = not job.command and (shared_store or job.checkpoint.store or "").startswith("hf:")
    keys = _S3_KEYS * (shared_store or "").startswith("s3:")
    return list(dict.fromkeys([*job.secrets, *["HF_TOKEN"] * bool(pushes or on_the_hub), *keys]))


def left_out(job: Job) -> Iterator[str]:
    reasons = dict(_ONLY_OURS)
    if job.command:
        reasons |= dict.fromkeys(("checkpoint", "output"), "its folder stays on the cluster")
        reasons |= dict.fromkeys(("limits.stall", "limits.max_attempts"), "nothing watches the command")
    yield from (f"{key}: {why}" for key, why in reasons.items() if job.get(key) != Job().get(key))
    if unreached := set(job.resources.providers) - {*NATIVE_CLOUDS, "skypilot"}:
        yield f"resources.providers: SkyPilot has no {' or '.join(sorted(unreached))}"
    if job.resources.market == "any":
        yield "resources.market: it asks for on-demand, since a task that loses its machine starts from the beginning"


def _install(origin: str) -> list[str]:
    return [
        "python3 -m pip install --quiet uv",
        f'python3 -m uv venv --quiet --seed --allow-existing --python 3.11 "{_VENV}"',
        f'python3 -m uv pip install --quiet --python "{_VENV}" "spot-orchestrator[train] @ {origin}"',
    ]


def _launch(source: JobFile, overrides: Sequence[str]) -> str:
    settings = [word for each in (*overrides, "resources.providers=local") for word in ("--set", each)]
    return shlex.join(["orchestrate", "launch", os.path.join(os.curdir, source.path.name), *settings, "--yes"])  # noqa: PTH118


def _launch_or_join(source: JobFile, overrides: Sequence[str], store: str) -> list[str]:
    """Each start of the task has a folder of its own in the store, so that its nodes find no other's run."""
    location, mark, query = store.partition("?")
    address = '"$store"' + shlex.quote(mark + query) * bool(query)
    places = f'--node "$SKYPILOT_NODE_RANK" --first-node "{FOR_A_LAUNCHER["MASTER_ADDR"]}"'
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
    variables = {**FROM_THEIRS, "ORCHESTRATE_GPU_COUNT": str(job.resources.least_gpus // job.resources.nodes)}
    if job.resources.nodes > 1:
        variables |= FOR_A_LAUNCHER | {f"PET_{name}": f"${name}" for name in FOR_A_LAUNCHER}
    return [*exports(variables), 'mkdir -p "$ORCHESTRATE_CHECKPOINT_DIR" "$ORCHESTRATE_OUTPUT_DIR"', job.command or ""]


def _script(lines: list[str]) -> str:
    return "\n".join(["set -eo pipefail", *lines]).rstrip("\n") + "\n" if lines else ""


def _resources(workload: Workload) -> dict[str, Any]:
    job, wanted = workload.job, workload.job.resources
    resources: dict[str, Any] = {
        "cpus": wanted.cpus and f"{wanted.cpus}+",
        "memory": wanted.ram and f"{wanted.ram:g}+",
        "disk_size": math.ceil(disk_gib(job, workload.shape)) + SKYPILOT_IMAGE_GIB,
        "use_spot": wanted.market == "spot",
        "max_hourly_cost": job.limits.max_hourly and job.limits.max_hourly / wanted.nodes,
        "image_id": job.image and f"docker:{job.image}",
    }
    choices = [
        {"accelerators": accelerators, **({"infra": infra} if infra else {})}
        for accelerators, infra in product(_accelerators(workload), _places(job))
    ]
    resources = {key: value for key, value in resources.items() if value is not None}
    return choices[0] | resources if len(choices) == 1 else resources | {"any_of": choices}


def _accelerators(workload: Workload) -> list[str]:
    """The fewest GPUs of each kind on which the ledger says that the job fits."""
    wanted, found, reason = workload.job.resources, {}, "no GPU has what resources.vram asks for"
    for gpu in gpu_table().values():
        is_named = not wanted.gpus or any(is_gpu(name, gpu.variant) for name in wanted.gpus)
        if not is_named or gpu.vram_gib < (wanted.vram or 0):
            continue
        for count in COUNTS if wanted.gpu_count == "auto" else (wanted.gpu_count,):
            terms = {"provider": "", "instance": "", "market": "on_demand", "usd_per_hour": 0, "price_source": "free"}
            if not isinstance(way := fit(workload.job, workload.shape, Offer.of(gpu, gpu_count=count, **terms)), str):
                found[gpu.name] = f"{their_gpu(gpu.name)}:{count}"
                break
            reason = f"on {count}x {gpu.name}, {way}"
    if not found:
        raise NoOffer(f"No GPU fits the job: {reason}. `orchestrate plan` shows what would help.")
    return list(found.values())


def _places(job: Job) -> list[str]:
    """As `CLOUD/REGION/ZONE`. An empty one is anywhere."""
    wanted = job.resources
    named = [each.lower() for each in wanted.regions if each.lower() in CLOUDS]
    clouds = [] if "skypilot" in wanted.providers else [each for each in wanted.providers if each in NATIVE_CLOUDS]
    regions = [each for each in wanted.regions if each.lower() not in CLOUDS]
    return [*named, *(_infra(region, clouds) for region in regions)] or clouds or [""]


def _infra(region: str, clouds: list[str]) -> str:
    """SkyPilot refuses a task that names a region in the wrong cloud. To it, RunPod's data centres are zones."""
    if re.fullmatch(r"(?i)[a-z]{2,3}-[a-z]{2,3}-\d+", region) and clouds != ["aws"]:
        return f"runpod/*/{region.upper()}"
    cloud = "aws" if "aws" in clouds else next(iter(clouds), "*")
    return f"{cloud}/*/{region}" if re.search(r"\d-?[a-z]$", region) else f"{cloud}/{region}"
