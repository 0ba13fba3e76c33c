"""Runs the bridge in SkyPilot's environment, on state that the user's own SkyPilot never sees."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.base.wording import printable
from orchestrator.market.provider import Fault, ProviderError

BRIDGE = Path(__file__).with_name("bridge.py")
TIME_LIMIT_S = 600

_FAULTS = {
    "ResourcesUnavailableError": Fault.NO_CAPACITY,
    **dict.fromkeys(("NotSupportedError", "ResourcesMismatchError", "ValueError"), Fault.UNSUPPORTED),
    **dict.fromkeys(("NoCloudAccessError", "CloudUserIdentityError", "InvalidCloudConfigs"), Fault.CREDENTIALS),
    **dict.fromkeys(("ImportError", "ModuleNotFoundError"), Fault.CREDENTIALS),
}
_PRIVATE = {
    "SKYPILOT_DISABLE_LOCAL_API_SERVER": "1",
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
}
_SPINNER = re.compile(r"<sky-payload.*?</sky-payload>\n?")
_OF_THE_USERS_SERVER = ("SKYPILOT_API_SERVER_", "SKYPILOT_DB_", "IS_SKYPILOT_SERVER")


class Reply(NamedTuple):
    """What a call of the bridge returned, and what it printed."""

    result: Any
    output: str


def state_folder() -> Path:
    """Give the folder for our SkyPilot's state, and make it if need be."""
    folder = home() / "skypilot"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


class Engine:
    """Calls the bridge, each time as a new process of SkyPilot's Python."""

    def __init__(self, python: Path, environment: Mapping[str, str]) -> None:
        self.python = python
        self._environment = environment

    def call(self, call: str, **arguments: Any) -> Reply:
        """Call one of the bridge's functions, and wait for its reply."""
        process = self.start(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            reply, output = process.communicate(json.dumps({"call": call, **arguments}).encode(), TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            with process, suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise ProviderError(Fault.TRANSIENT, f"SkyPilot did not answer `{call}` in time") from None
        printed = self.readable(output)
        return Reply(self.result_of(reply, printed), printed)

    def start(self, stdout: int | IO[bytes], stderr: int | IO[bytes], *inherited_fds: int) -> "subprocess.Popen[bytes]":
        """Start the bridge in a session of its own, so that it outlives this process."""
        environment = {
            name: value for name, value in self._environment.items() if not name.startswith(_OF_THE_USERS_SERVER)
        }
        environment |= {**_PRIVATE, "SKY_RUNTIME_DIR": str(state_folder())}
        # SkyPilot calls the clouds' own commands, which its environment has installed.
        environment["PATH"] = f"{self.python.parent}:{environment.get('PATH', '')}"
        try:
            return subprocess.Popen(
                [self.python, BRIDGE],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                cwd=state_folder(),
                env=environment,
                pass_fds=inherited_fds,
                start_new_session=True,
            )
        except OSError as error:
            fix = "run `orchestrate setup skypilot`"
            raise ProviderError(Fault.CREDENTIALS, f"{self.python} can't be run: {error.strerror}", fix) from None

    def result_of(self, reply: bytes, output: str) -> Any:
        """Read the result from the bridge's reply, or raise the error that it holds."""
        try:
            fields = json.loads(reply)
        except ValueError:
            raise ProviderError(Fault.TRANSIENT, f"SkyPilot ended without an answer: {output[-300:].strip()}") from None
        error = self.error_in(fields)
        if error:
            raise error
        return fields["result"]

    def error_in(self, reply: Mapping[str, Any]) -> ProviderError | None:
        """Find the error that a reply reports, if it reports one."""
        if "error" not in reply:
            return None
        message = self.readable(reply["message"].encode(errors="replace"))
        one_line = " ".join(message.split())[:600]
        return ProviderError(_FAULTS.get(reply["error"], Fault.TRANSIENT), f"SkyPilot says: {one_line}")

    def readable(self, output: bytes) -> str:
        """Clear SkyPilot's output of spinners, control characters and secrets."""
        text = _SPINNER.sub("", output.decode(errors="replace"))
        return Masker(self._environment)(printable(text))
