"""The controller as a service of the user's: under systemd on Linux, and launchd on macOS."""

import io
import os
import plistlib
import shlex
import subprocess
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from dotenv.parser import parse_stream

from orchestrator.base.decoding import decode
from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.base.home import home
from orchestrator.control.local_client import LOG
from orchestrator.market.settings import controller_variables
from orchestrator.store.aws_session import LOGIN_VARIABLES

NAME = "orchestrate"
ENVIRONMENT_FILE = "controller.env"

_UNIT = """\
[Unit]
Description=Watches the machines that orchestrate has rented

[Service]
ExecStart={command}
Environment={environment}
Restart=always
RestartSec=5
# Training on this computer outlives the controller.
KillMode=process

[Install]
WantedBy=default.target
"""


class Service(Frozen):
    """The state of the service after it has been installed or removed."""

    file: str
    installed: bool
    running: bool
    todo: tuple[str, ...] = ()
    """What is left for the user to do."""


def install(*, start: bool) -> Service:
    """Write the service's file, and start it or say how to."""
    path = service_file()
    command = [sys.executable, "-P", "-m", "orchestrator", "controller"]
    environment = controller_variables() | {"PATH": os.environ.get("PATH", os.defpath)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((_plist if _is_mac() else _unit)(command, environment))
    except OSError as error:
        raise BadInput(Mistake(f"can't be written: {error.strerror}", "check its folder", str(path))) from None
    if _is_mac() and start:
        _try_to_run(_launchctl("bootout"))
    steps = _launchctl("bootstrap") if _is_mac() else _systemctl("daemon-reload", f"enable {NAME}", f"restart {NAME}")
    left = _try_to_run(steps) if start else [f"Run `{shlex.join(step)}`." for step in steps]
    keys = f"It does not see your shell's variables. Put those that runs need in {home() / ENVIRONMENT_FILE}."
    linger = [] if _is_mac() else ["To keep it running while you are logged out, run `loginctl enable-linger`."]
    return Service(file=str(path), installed=True, running=not left, todo=(*left, keys, *linger))


def uninstall() -> Service:
    """Stop the service, and remove its file."""
    path = service_file()
    left = []
    if path.exists():
        left = _try_to_run(_launchctl("bootout") if _is_mac() else _systemctl(f"disable --now {NAME}"))
        path.unlink()
    return Service(file=str(path), installed=False, running=False, todo=tuple(left))


def is_installed() -> bool:
    """Whether a service is installed for this state folder."""
    try:
        stored = service_file().read_bytes()
        if _is_mac():
            return bool(plistlib.loads(stored)["EnvironmentVariables"]["ORCHESTRATE_HOME"] == str(home()))
    except (OSError, ValueError, LookupError):
        return False
    return os.fsencode(_quoted(f"ORCHESTRATE_HOME={home()}")) in stored


def service_file() -> Path:
    if _is_mac():
        return Path.home() / "Library" / "LaunchAgents" / f"{NAME}.plist"
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd" / "user" / f"{NAME}.service"


def own_environment() -> dict[str, str]:
    """Give this process's environment with `configured_environment`, whose AWS login replaces its own whole."""
    configured = configured_environment()
    replaced = LOGIN_VARIABLES if configured.keys() & set(LOGIN_VARIABLES) else ()
    return {name: value for name, value in os.environ.items() if name not in replaced} | configured


def configured_environment() -> dict[str, str]:
    """Read the NAME=VALUE lines of controller.env, which only the user writes."""
    path = home() / ENVIRONMENT_FILE
    environment: dict[str, str] = {}
    try:
        text = decode(path.read_bytes(), str(path))
    except FileNotFoundError:
        return environment
    except OSError as error:
        raise BadInput(Mistake(f"can't be read: {error.strerror}", "mend or remove it", str(path))) from None
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or (binding.key and (binding.value is None or not binding.key.isidentifier())):
            # A binding begins with the empty lines before it.
            typed = binding.original.string
            line = binding.original.line + typed.count("\n", 0, len(typed) - len(typed.lstrip()))
            raise BadInput(Mistake("this line sets no variable", "write it like NAME=VALUE", str(path), line))
        if binding.key:
            environment[binding.key] = binding.value or ""
    return environment


def _is_mac() -> bool:
    return sys.platform == "darwin"


def _unit(command: Sequence[str], environment: dict[str, str]) -> bytes:
    settings = " ".join(_quoted(f"{name}={value}") for name, value in environment.items())
    return os.fsencode(_UNIT.format(command=" ".join(map(_quoted, command)), environment=settings))


def _quoted(text: str) -> str:
    """Quote a text as systemd reads it, where % starts a specifier."""
    return '"' + text.translate(str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "%": "%%"})) + '"'


def _plist(command: Sequence[str], environment: dict[str, str]) -> bytes:
    return plistlib.dumps(
        {
            "Label": NAME,
            "ProgramArguments": list(command),
            "EnvironmentVariables": environment,
            "RunAtLoad": True,
            "KeepAlive": True,
            "AbandonProcessGroup": True,
            "StandardErrorPath": str(home() / LOG),
        }
    )


def _systemctl(*verbs: str) -> list[list[str]]:
    return [["systemctl", "--user", *verb.split()] for verb in verbs]


def _launchctl(verb: str) -> list[list[str]]:
    return [["launchctl", verb, f"gui/{os.getuid()}", str(service_file())]]


def _try_to_run(steps: Sequence[Sequence[str]]) -> list[str]:
    """Run the steps, and return what the user must do instead, from the first that fails."""
    for number, step in enumerate(steps):
        try:
            done = subprocess.run(step, capture_output=True, text=True, errors="replace", timeout=60, check=False)
            failure = done.returncode and (done.stderr.strip() or f"status {done.returncode}")
        except (OSError, subprocess.TimeoutExpired) as error:
            failure = str(error)
        if failure:
            return [f"{step[0]} failed: {failure}", *(f"Run `{shlex.join(left)}`." for left in steps[number:])]
    return []


def note_presence(stay: str) -> None:
    """Record how the controller that holds the lock was started, which tells whether one will fire a schedule."""
    (home() / "controller.forever").unlink(missing_ok=True)
    if stay in {"once", "forever"}:
        (home() / f"controller.{stay}").touch()


def presence(stay: str) -> datetime | None:
    """Tell when the last controller of that kind started. One that stays forever counts until another starts."""
    try:
        return datetime.fromtimestamp((home() / f"controller.{stay}").stat().st_mtime, UTC)
    except FileNotFoundError:
        return None
