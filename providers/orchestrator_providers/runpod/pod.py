"""The request that creates a pod.

RunPod's own timer is new and only stops a pod, and it starts a container again when its command ends. So the
command itself keeps the time limit and deletes the pod, with nothing but a shell and curl or Python, and it
never ends.
"""

import base64
import gzip
import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from orchestrator.market.provider import BOOT_FAILED, LaunchRequest
from orchestrator.planning.placement.fees import GB_IN_GIB
from orchestrator_providers.booting import BASE_IMAGE, SECRETS, boot_program, boot_spec, ends_at, packed_secrets
from orchestrator_providers.http import USER_AGENT

SOONEST_STOP_S = 300

# How RunPod splits `args` is not documented beyond the form sh -c '...'. The command therefore has no single quote,
# backslash or line break in it, and whatever would need one is in the environment.
_COMMAND = " ".join(
    [
        'call() {{ echo "Authorization: Bearer $RUNPOD_API_KEY" | curl -fsS -m 30 -o /dev/null -A {agent} -X "$1"',
        '-H @- -H "Content-Type: application/json" ${{3:+-d "$3"}} "$ORCHESTRATE_API/pods/$RUNPOD_POD_ID$2"',
        '|| python3 -c "$ORCHESTRATE_CALL" "$@"; }};',
        "left=$(({ends_at} - $(date +%s)));",
        'if [ "$left" -gt 0 ]; then folder=$(mktemp -d);',
        'echo "$ORCHESTRATE_BOOT" | base64 -d | gzip -d > "$folder/boot.py";',
        'timeout --kill-after 20 "$left" python3 "$folder/boot.py" "$folder" "$ORCHESTRATE_SPEC"; status=$?;',
        'if [ "$status" -ne 0 ] && [ "$(date +%s)" -lt {ends_at} ];',
        'then echo "{failed} with status $status"; sleep {linger_s}; fi; fi;',
        # A stopped pod without a volume costs nothing. One that can do neither idles until the controller deletes it.
        'while true; do call DELETE "" || call POST /action "$ORCHESTRATE_STOP"; sleep 60; done',
    ]
)

_CALL_WITHOUT_CURL = f"""\
import os, sys, urllib.request as web
method, path, *body = sys.argv[1:]
headers = {{"Content-Type": "application/json", "User-Agent": "{USER_AGENT}"}}
headers["Authorization"] = "Bearer " + os.environ["RUNPOD_API_KEY"]
url = os.environ["ORCHESTRATE_API"] + "/pods/" + os.environ["RUNPOD_POD_ID"] + path
web.urlopen(web.Request(url, body[0].encode() if body else None, headers, method=method), timeout=30)
"""


def pod_request(request: LaunchRequest, name: str, endpoint: str, min_cuda: str, linger_s: int) -> dict[str, Any]:
    offer, call = request.offer, base64.b64encode(_CALL_WITHOUT_CURL.encode())
    command = _COMMAND.format(agent=USER_AGENT, ends_at=ends_at(request), failed=BOOT_FAILED, linger_s=linger_s)
    least = {
        "minVcpuCountPerGpu": request.least_cpus,
        "minRamPerGpu": request.least_ram_gib and GB_IN_GIB * request.least_ram_gib,
    }
    host = {key: math.ceil(total / offer.gpu_count) for key, total in least.items() if total}
    # A time that has passed is refused.
    stop_at = datetime.fromtimestamp(max(ends_at(request), int(time.time()) + SOONEST_STOP_S), UTC)
    return {
        "name": name,
        "stopAt": stop_at.isoformat(),
        "image": request.image or BASE_IMAGE,
        "cloud": "COMMUNITY" if offer.tier == "community" else "SECURE",
        "gpu": {"id": offer.instance, "count": offer.gpu_count, "minCudaVersion": min_cuda, **host},
        "disk": request.disk_gib,
        "entrypoint": ["/bin/sh"],
        "cmd": ["-c", command],
        "env": {
            "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
            "ORCHESTRATE_API": endpoint,
            "ORCHESTRATE_BOOT": base64.b64encode(gzip.compress(boot_program().encode(), mtime=0)).decode(),
            "ORCHESTRATE_CALL": f"import base64; exec(base64.b64decode({call!r}))",
            "ORCHESTRATE_SPEC": boot_spec(request),
            "ORCHESTRATE_STOP": '{"action":"stop"}',
            SECRETS: packed_secrets(request.secrets),
        },
        **({"dataCenterIds": [offer.region]} if offer.region else {}),
    }


def for_ever_older_apis(body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The request, and then the same without the fields that came last. Unknown ones are refused with a 422."""
    yield body
    yield (body := {key: value for key, value in body.items() if key != "stopAt"})
    if len(gpu := {key: body["gpu"][key] for key in ("id", "count", "minCudaVersion")}) < len(body["gpu"]):
        yield (body := body | {"gpu": gpu})
    # This works if the image has no entrypoint.
    rest = {key: value for key, value in body.items() if key not in {"entrypoint", "cmd"}}
    yield {**rest, "args": f"sh -c '{body['cmd'][1]}'"}
