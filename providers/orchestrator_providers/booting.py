"""What every rented machine is started with: the boot program, its arguments, and its secrets."""

import base64
import gzip
import json
import shlex
from collections.abc import Mapping
from typing import Any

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

_ON_HOST = """\
export HOME="${{HOME:-/root}}"
folder=$(mktemp -d "${{RUNNER_TEMP:-${{TMPDIR:-/var/tmp}}}}/orchestrate.XXXXXX")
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


def boot_program() -> str:
    """Read the source of the program that installs and starts the agent."""
    return (package_folder("orchestrator_training") / "boot.py").read_text("utf-8")


def boot_spec(request: LaunchRequest, **more: Any) -> str:
    """Make the boot program's argument. It holds no secret."""
    pins = (package_folder("orchestrator_training") / "requirements" / "agent.txt").read_text().split()
    return packed({"store": request.store_url, "attempt": request.attempt, "pins": pins, **more})


def compressed(text: str) -> str:
    """Encode a text for `base64 -d | gzip -d`, the same way each time."""
    return base64.b64encode(gzip.compress(text.encode(), mtime=0)).decode()


def ends_at(request: LaunchRequest) -> int:
    """Give the machine's time limit as a Unix time. A restart would extend a duration."""
    assert request.ends_at, "a rented machine always has a time limit"
    return int(request.ends_at.timestamp())


def host_script(request: LaunchRequest, **more: Any) -> str:
    """Write the shell lines that run the agent on a virtual machine, in a container if they can, and set `$status`."""
    return _ON_HOST.format(
        program=boot_program(),
        image=shlex.quote(request.image or BASE_IMAGE),
        spec=boot_spec(request, **more),
        ends_at=ends_at(request),
        pull_s=PULL_S,
        secrets=SECRETS,
        failed=BOOT_FAILED,
    )
