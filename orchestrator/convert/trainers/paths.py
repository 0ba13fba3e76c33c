"""Where a config's model and data are, as a job names them."""

import os
import re
from pathlib import Path
from typing import Any

from orchestrator.base.errors import quoted
from orchestrator.base.hub_ids import REPO_ID
from orchestrator.convert.trainers.conversion import Config, Conversion
from orchestrator.data.messages import ROLES

Source = dict[str, Any]
"""An entry of `data.train`."""

_ENDINGS = ("parquet", "jsonl", "json", "csv", "tsv", "txt")
_DATA_FILE = re.compile(rf"\.({'|'.join(_ENDINGS)})(\.gz|\.zst)?$", re.IGNORECASE)
_UNREADABLE = re.compile(r"\.(arrow|bz2|xz|zip|py)$", re.IGNORECASE)
_AS_A_FILE = "save the rows as JSONL, CSV or Parquet on this computer, and name that file"


def find_local(conversion: Conversion, typed: str) -> Path | None:
    """Find a file or folder. Both trainers look from where they are started, which is mostly above the config."""
    for folder in (Path.cwd(), *conversion.file.absolute().parents):
        path = folder / os.path.expanduser(typed)  # noqa: PTH111
        if os.path.exists(path):  # noqa: PTH110 - Path.exists raises on long names
            return path
    return None


def from_the_job(conversion: Conversion, typed: str) -> str:
    """Name a local path relative to the job file, unless the config has it absolute."""
    if typed.startswith(("/", "~")):
        return typed
    return os.path.relpath(find_local(conversion, typed) or typed, conversion.job_file.absolute().parent)


def model_path(conversion: Conversion, typed: str, revision: str = "main") -> str:
    """Name a model: a folder from the job file, or a Hub id at its revision."""
    found = find_local(conversion, typed)
    if (found and found.is_dir()) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", typed):
        return from_the_job(conversion, typed)
    return typed if revision == "main" else f"{typed}@{revision}"


def carry_model(config: Config, key: str, revision_key: str) -> None:
    typed = config.text(key)
    if typed:
        config.put(key, "model", model_path(config.conversion, typed, config.text(revision_key, "main")))
    else:
        config.refuse(key, "names no model", "give a Hugging Face id or a folder")


def is_on_the_hub(conversion: Conversion, typed: str) -> bool:
    """Whether a dataset's path is a Hub id."""
    return bool(REPO_ID.fullmatch(typed)) and not (_DATA_FILE.search(typed) or find_local(conversion, typed))


def local_source(config: Config, key: str, typed: str) -> Source:
    """Make the source for a file, or for the data files of a folder."""
    conversion = config.conversion
    found = find_local(conversion, typed)
    if "://" in typed or _UNREADABLE.search(typed):
        # An address may hold a signature, so it is not repeated.
        config.refuse(key, "names data in a place or a format that can't be read", _AS_A_FILE)
    elif found is None:
        if not re.search(r"[*?]", typed):
            conversion.todo.append(f"{typed} was not found. Correct its path, which is relative to the job file.")
    elif found.is_dir():
        ending = next((ending for ending in _ENDINGS if any(found.glob(f"*.{ending}"))), None)
        if ending and not any(found.glob("**/*.arrow")):
            return {"path": f"{from_the_job(conversion, typed).rstrip('/')}/*.{ending}"}
        config.refuse(key, f"{quoted(typed)} is a folder without data files that can be read", _AS_A_FILE)
    return {"path": from_the_job(conversion, typed)}


def hub_source(
    config: Config, key: str, name: str, *, revision: str = "", part: str = "", split: str = "", file: str = ""
) -> Source:
    """Make the source for a dataset on the Hub: a `file` of it, or a `split` in the folder `part`.

    Without a split, the job's key decides which is meant.
    """
    if not REPO_ID.fullmatch(name):
        config.refuse(key, f"{quoted(name)} is not a dataset on the Hub", "write it like NAMESPACE/NAME")
    if _UNREADABLE.search(file):
        config.refuse(key, f"{quoted(file)} is in a format that can't be read", _AS_A_FILE)
    address = f"hf://datasets/{name}@{revision}" if revision else f"hf://datasets/{name}"
    inside = [file] if file else ["" if part == "default" else part, f"*{split}[-./]*" if split else ""]
    return {"path": "/".join(filter(None, (address, *inside)))}


def put_sources(config: Config, key: str, job_key: str, sources: list[Source]) -> None:
    """Write the sources in their shortest form."""
    sources = [{name: value for name, value in source.items() if value} for source in sources]
    if job_key == "data.train" and not (sources or config.conversion.is_refused):
        config.refuse(key, "names no data to train on", "give a config that trains")
    entries = [source["path"] if source.keys() == {"path"} else source for source in sources]
    is_one_path = len(entries) == 1 and isinstance(entries[0], str)
    config.put(key, job_key, entries[0] if is_one_path else entries or None)


def carry_holdout(config: Config, key: str) -> None:
    """Carry over the size of the validation set, which is a share or a count."""
    size = config.number(key)
    if config.conversion.get("data.eval"):
        return
    if size >= 1:
        config.leave(key, "data.holdout is a share and no count, so its default of 10% is held out")
        return
    config.put(key, "data.holdout", size or 0)
    if not size:
        config.conversion.todo.append(
            "No rows are held out, so the run will have no scores. data.holdout: 5% gives it some."
        )


def check_message_keys(config: Config, key: str, role: str, content: str) -> None:
    """Refuse messages whose role or text is under a name that rows are not searched for."""
    if role.casefold() not in {"role", "from"} or content.casefold() not in {"content", "value"}:
        problem = f"messages with the keys {quoted(role)} and {quoted(content)} can't be read"
        config.refuse(key, problem, "rename them to role and content in the data")


def check_role(config: Config, key: str, role: str, named: str) -> None:
    """Refuse a name for a role that would be read as another, or not at all."""
    if ROLES.get(named.casefold()) != role:
        config.refuse(key, f"{quoted(named)} would not be read as the {role}", "use the usual roles in the data")
