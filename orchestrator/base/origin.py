"""From where pip can install this copy of orchestrate on another computer."""

import json
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from orchestrator.base.errors import BadInput, Mistake, quoted


def checked_address(source: str) -> str:
    if not re.fullmatch(r"(git\+)?https://[\w.-]+(:\d+)?/[\w./@#=+~%-]+", source, flags=re.ASCII):
        fix = "write it like git+https://HOST/OWNER/REPOSITORY@TAG, without a login"
        raise BadInput(
            Mistake(f"{quoted(source.rpartition('@')[2])} does not end a plain https address", fix, "--source")
        )
    return source


def own_address() -> str | None:
    """The commit that pip installed this copy from."""
    with suppress(BadInput, LookupError):
        origin = _install_record()
        return checked_address(f"git+{origin['url']}@{origin['vcs_info']['commit_id']}")
    return None


def installed_from_path() -> Path | None:
    """The wheel or checkout that pip installed this copy from, if it is still there."""
    url = urlsplit(_install_record().get("url", ""))
    return path if url.scheme == "file" and (path := Path(unquote(url.path))).exists() else None


def _install_record() -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(metadata.distribution("spot-orchestrator").read_text("direct_url.json") or ""))
    return {}
