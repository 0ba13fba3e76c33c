"""What every rented machine is started with: the boot program, its arguments, and its secrets."""

import base64
import gzip
import hashlib
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.catalog.builds import ARM_GPUS
from orchestrator.market.provider import BOOT_FAILED, LaunchRequest
from orchestrator.store.records import RECLAIMED_WITHIN
from orchestrator.submit.bundle import package_folder

BASE_IMAGE = "python:3.11-bookworm"
"""It has the C compiler that Triton needs, which the slim image lacks. CUDA's libraries come with torch."""
SECRETS = "ORCHESTRATE_SECRETS"
METADATA_URL = "http://169.254.169.254"
LINGER_S = 120
"""How long a machine whose boot failed stays, so that the controller can read its console."""
PULL_S = 840
"""For each of two tries. With the boot program's own limits, a boot that hangs ends within the hour."""
LEAVE_IT_TO_AWS = f'[ ! -e "$folder/reclaimed" ] || sleep {RECLAIMED_WITHIN.seconds}'
"""The agent leaves this file after a notice in the first hour, which is free only if AWS ends the instance."""
NVME_WAIT_S = 20

# AWS's Deep Learning AMI mounts the instance's own disks here while it boots. They cost nothing more, whereas a root
# volume writes 125 MiB/s. An image of the user's keeps its own cache, which may hold a model.
_MAKE_FOLDER = """\
nvme="${{NVME_FOLDER:-/opt/dlami/nvme}}"
parent="${{RUNNER_TEMP:-${{TMPDIR:-/var/tmp}}}}"
cache=
if systemctl is-enabled --quiet dlami-nvme.service 2> /dev/null; then
  for _ in $(seq {wait_s}); do mountpoint -q "$nvme" && break; sleep 1; done
fi
if mountpoint -q "$nvme" 2> /dev/null && [ -w "$nvme" ] &&
  [ "$(df -Pk "$nvme" | awk 'NR == 2 {{print $4}}')" -ge {needed_kib} ]; then
  parent="$nvme"
  cache={cache}
fi
folder=$(mktemp -d "$parent/orchestrate.XXXXXX")
[ -z "$cache" ] || export XDG_CACHE_HOME="$folder/$cache"
"""

_ON_HOST = """\
export HOME="${{HOME:-/root}}"
{make_folder}\
cat > "$folder/boot.py" <<'BOOT_PROGRAM'
{program}BOOT_PROGRAM
image={image}
spec={spec}
# Runs a command until the time limit, and passes on a signal, which a shell that waits in the foreground would not.
limited() {{
  left=$(({ends_at} - $(date +%s)))
  [ "$left" -gt 0 ] || return 124
  timeout --foreground --kill-after 20 "$left" "$@" &
  child=$!
  trap 'kill -TERM "$child"' INT TERM
  while wait "$child"; result=$?; kill -0 "$child" 2>/dev/null; do :; done
  trap - INT TERM
  return "$result"
}}
probe() {{
  limited timeout --kill-after 20 {pull_s} docker run --rm --gpus all --network host --entrypoint python3 "$image" \\
    --version > "$folder/probe" 2>&1
}}
if probe || probe; then
  # Unless they are named, the container loses them when systemd reloads. The probe has made the last of them.
  devices=()
  for device in "${{DEVICE_FOLDER:-/dev}}"/nvidia*; do [ ! -c "$device" ] || devices+=(--device "$device"); done
  limited docker run --rm --gpus all "${{devices[@]}}" --network host --ipc host --env {secrets} \\
    ${{cache:+--env "XDG_CACHE_HOME=/orchestrate/$cache"}} \\
    --volume "$folder:/orchestrate" --entrypoint python3 "$image" /orchestrate/boot.py /orchestrate "$spec"
else
  why=$(grep -iE 'error|not found' "$folder/probe" | tail -n 1)
  export ORCHESTRATE_BOOT_NOTE="The image $image could not be started with a GPU, so the agent runs on the host. $why"
  echo "$ORCHESTRATE_BOOT_NOTE"
  limited python3 "$folder/boot.py" "$folder" "$spec"
fi
status=$?
[ "$status" -eq 0 ] || echo "{failed} with status $status"
"""


def packed(value: Any) -> str:
    """Encode a value as JSON in base64, which any shell, template or environment passes on untouched."""
    return base64.b64encode(json.dumps(value).encode()).decode()


def packed_secrets(secrets: Mapping[str, str]) -> str:
    """Encode a machine's secrets as the value of the variable that `SECRETS` names."""
    return packed(dict(secrets))


def image_tag(stack: str) -> str:
    """Name the image of a set of pinned packages, as .github/workflows/images.yml does."""
    pins = (_requirements() / f"{stack}.txt").read_bytes()
    return f"{stack}-{hashlib.sha256(pins).hexdigest()[:12]}"


def image_for(request: LaunchRequest) -> str:
    """Choose the job's own image, or else the published one with exactly the attempt's packages, or else the base."""
    if request.image:
        return request.image
    if request.offer.gpu in ARM_GPUS:
        return BASE_IMAGE
    published = (_requirements() / "images.list").read_text().splitlines()
    wanted = f":{image_tag(request.stack)}@sha256:"
    return next((line for line in published if wanted in line and not line.startswith("#")), BASE_IMAGE)


def _requirements() -> Path:
    return package_folder("orchestrator_training") / "requirements"


def boot_program() -> str:
    """Read the source of the program that installs and starts the agent."""
    return (package_folder("orchestrator_training") / "boot.py").read_text("utf-8")


def boot_spec(request: LaunchRequest, **more: Any) -> str:
    """Make the boot program's argument. It holds no secret."""
    pins = (_requirements() / "agent.txt").read_text().split()
    spec = {"store": request.store_url, "attempt": request.attempt, "pins": pins, "signer": request.exec_signer}
    return packed(spec | more)


def compressed(text: str) -> str:
    """Encode a text for `base64 -d | gzip -d`, the same way each time."""
    return base64.b64encode(gzip.compress(text.encode(), mtime=0)).decode()


def ends_at(request: LaunchRequest) -> int:
    """Give the machine's time limit as a Unix time. A restart would extend a duration."""
    assert request.ends_at, "a rented machine always has a time limit"
    return int(request.ends_at.timestamp())


def make_folder(request: LaunchRequest) -> str:
    """Write the shell lines that make `$folder`, on the instance's NVMe disks if they are there and large enough."""
    cache = "" if request.image else "cache"
    return _MAKE_FOLDER.format(wait_s=NVME_WAIT_S, needed_kib=request.disk_gib * 2**20, cache=cache)


def host_script(request: LaunchRequest, **more: Any) -> str:
    """Write the shell lines that run the agent on a virtual machine, in a container if they can, and set `$status`."""
    return _ON_HOST.format(
        program=boot_program(),
        make_folder=make_folder(request),
        image=shlex.quote(image_for(request)),
        spec=boot_spec(request, **more),
        ends_at=ends_at(request),
        pull_s=PULL_S,
        secrets=SECRETS,
        failed=BOOT_FAILED,
    )
