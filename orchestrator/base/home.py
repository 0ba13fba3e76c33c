"""Where state lives, and the switches that come from the environment."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from platformdirs import user_state_path

from orchestrator.base.errors import BadInput, Mistake

SERVING = "ORCHESTRATE_SERVING"


def home() -> Path:
    """Return the state folder, which is created on first use and private to the user."""
    chosen = os.environ.get("ORCHESTRATE_HOME")
    folder = Path(chosen).expanduser().resolve() if chosen else user_state_path("orchestrate")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        problem = f"can't be used as the state folder: {error.strerror}"
        raise BadInput(Mistake(problem, "set ORCHESTRATE_HOME to a writable folder", str(folder))) from None
    return folder


def random_text(name: str, size_bytes: int) -> str:
    """Read a random text from a private file of the state folder, which is made the first time."""
    path = home() / name
    if not path.exists():
        from filelock import FileLock

        with FileLock(f"{path}.lock"):
            if not path.exists():
                partial = path.with_suffix(".partial")
                partial.touch(0o600)
                partial.write_text(secrets.token_hex(size_bytes))
                partial.replace(path)
    return path.read_text().strip()


def offline(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether prices and model look-ups must come from local and bundled data."""
    return environment.get("ORCHESTRATE_OFFLINE", "").lower() in {"1", "true", "yes", "on"}


def is_serving() -> bool:
    """Whether this process is a remote controller, or one that it has started for a night."""
    return os.environ.get(SERVING) == str(home())
