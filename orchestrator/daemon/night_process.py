"""Starts or publishes a night in a process of its own, which is this module run with SCHEDULE and DUE."""

import hashlib
import subprocess
import sys
from collections.abc import Mapping
from datetime import datetime

from filelock import FileLock, Timeout

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.home import home
from orchestrator.workflows.schedules.record import Night

TIME_LIMIT_S = 6 * 3600


def advance_night_in_subprocess(night: Night, environment: Mapping[str, str]) -> None:
    """Reading the data, or merging, can take minutes and gigabytes, and must not cost the machines their watchdog."""
    command = [
        sys.executable,
        "-P",
        "-m",
        __name__,
        night.schedule,
        night.due.isoformat(),
    ]
    try:
        done = subprocess.run(
            command,
            env={**environment, "ORCHESTRATE_HOME": str(home())},
            cwd=home(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIME_LIMIT_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OrchestrateError(str(error)) from None
    last_words = done.stderr.strip().rpartition("\n")[2] or f"its process ended with status {done.returncode}"
    if done.returncode:
        raise OrchestrateError(done.stdout.strip() or last_words)


def main(name: str, due: str) -> int:
    """The lock keeps a new controller from repeating the work of one that was killed, while that goes on."""
    # The controller imports this module, and does without all that reading data needs.
    from orchestrator.workflows.schedules.nights import advance_night

    try:
        with FileLock(home() / f"night-{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock", timeout=0):
            advance_night(name, datetime.fromisoformat(due))
    except Timeout:
        pass
    except OrchestrateError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
