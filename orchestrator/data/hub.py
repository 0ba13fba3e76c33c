"""Data files in a Hugging Face dataset: hf://datasets/NAMESPACE/NAME[@REVISION][/FOLDER or /FILE or /GLOB]."""

import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from orchestrator.base.errors import quoted
from orchestrator.base.home import offline
from orchestrator.base.wording import first_line, listed
from orchestrator.job.values import InvalidValue

_URL = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.*))?", re.ASCII)
_DATA = re.compile(r"\.(parquet|jsonl?|[ct]sv)(\.gz|\.zst)?$")
_SPLITS = ("train", "validation", "test")
_NOT_DATA = {"dataset_info.json", "dataset_infos.json"}


class Unreachable(InvalidValue):
    """The data may well exist, but can't be fetched now."""


def hub_files(typed: str, splits: tuple[str, ...]) -> list[Path]:
    """Download the files that an address names, and return their paths.

    If it names no file, they are those of the first of `splits` that the dataset has.
    """
    from huggingface_hub import HfApi, snapshot_download
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    from orchestrator.base.hub_timeout import give_hub_calls_a_timeout

    give_hub_calls_a_timeout()
    match = _URL.fullmatch(typed)
    if not match or ".." in typed:
        fix = "give a file, or write it like hf://datasets/openai/gsm8k/main"
        raise InvalidValue(f"{quoted(typed)} does not name a Hugging Face dataset", fix)
    name, revision, pattern = match.groups()
    pattern = (pattern or "").strip("/")
    try:
        if offline():
            cached = snapshot_download(
                name, repo_type="dataset", revision=revision, local_files_only=True, allow_patterns=[]
            )
            folder = Path(cached)
            available = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            return [folder / file for file in _choose_files(available, pattern, splits, name)]
        available = HfApi().list_repo_files(name, repo_type="dataset", revision=revision)
        files = _choose_files(available, pattern, splits, name)
        folder = Path(snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=files))
        return [folder / file for file in files]
    except InvalidValue:
        raise
    except (RepositoryNotFoundError, RevisionNotFoundError):
        fix = "check the spelling; for a private or gated one, export HF_TOKEN"
        raise InvalidValue(f"the Hub did not give the dataset {name}", fix) from None
    except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
        why = "ORCHESTRATE_OFFLINE is set" if offline() else first_line(str(error))
        raise Unreachable(f"{name} has not been downloaded: {why}", "go online, or give a copy as a file") from None


def _choose_files(available: list[str], pattern: str, splits: tuple[str, ...], name: str) -> list[str]:
    named = sorted(file for file in available if fnmatchcase(file, pattern))
    if named:
        return named
    prefix = f"{pattern}/" if pattern else ""
    inside = sorted(file for file in available if _DATA.search(file) and file.startswith(prefix))
    inside = [file for file in inside if PurePosixPath(file).name not in _NOT_DATA]
    by_split = {split: [file for file in inside if split in re.split(r"[^a-z]+", file.lower())] for split in _SPLITS}
    if splits == ("train",) and not any(by_split.values()):
        files = inside
    else:
        files = next(filter(None, map(by_split.get, splits)), [])
    if not files:
        raise InvalidValue(
            f"no file of {name} matches {quoted(pattern or splits[0])}", "name one of its files on the Hub"
        )
    folders = sorted({str(PurePosixPath(file).parent) for file in files})
    if len(folders) > 1:
        raise InvalidValue(f"{name} has several parts", f"add one to the address: {listed(folders[:10])}")
    return files
