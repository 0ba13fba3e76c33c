"""From where pip can install this copy of orchestrate on another computer."""

import json
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from orchestrator.base.errors import BadInput, Mistake, quoted


def check_source_url(source: str) -> str:
    """Return the value of `--source` if it is a plain https address. Otherwise raise `BadInput`."""
    if not re.fullmatch(r"(git\+)?https://[\w.-]+(:\d+)?/[\w./@#=+~%-]+", source, flags=re.ASCII):
        fix = "write it like git+https://HOST/OWNER/REPOSITORY@TAG, without a login"
        problem = f"{quoted(source.rpartition('@')[2])} does not end a plain https address"
        raise BadInput(Mistake(problem, fix, "--source"))
    return source


def installed_from_url() -> str | None:
    """Return the address of the git commit that pip installed this copy from, if there is one."""
    with suppress(BadInput, LookupError):
        origin = _install_record()
        return check_source_url(f"git+{origin['url']}@{origin['vcs_info']['commit_id']}")
    return None


def installed_from_path() -> Path | None:
    """The wheel or checkout that pip installed this copy from, if it is still there."""
    url = urlsplit(_install_record().get("url", ""))
    path = Path(unquote(url.path))
    return path if url.scheme == "file" and path.exists() else None


def _install_record() -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(metadata.distribution("spot-orchestrator").read_text("direct_url.json") or ""))
    return {}
