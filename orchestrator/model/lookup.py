"""Finds a job's base model: in a folder, on the Hub, in the Hub's cache, or among the shapes that we ship."""

import json
import os
import re
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import Field

from orchestrator.base.errors import BadInput, quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.home import offline
from orchestrator.base.wording import closest
from orchestrator.job.load import JobFile
from orchestrator.job.paths import resolve
from orchestrator.job.spec import Lora, TokenTable
from orchestrator.job.values import Wrong
from orchestrator.model.folder import folder_digest
from orchestrator.model.provenance import Provenance, base_of, provenance_of
from orchestrator.model.shape import Shape

_HUB_ID = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/|hf://)?((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})/?", re.ASCII
)
_CONFIGS = ("config.json", "adapter_config.json")
_FORMAT_FIX = "give a causal language model in the transformers format"

Found = tuple["Origin", dict[str, Any]]


class Origin(Frozen):
    name: str
    """A Hub id, or the absolute path of a folder."""
    revision: str | None = None
    source: Literal["folder", "hub", "cache", "bundled"]
    needs_token: bool = False
    digest: str = ""
    """Of a folder's files. It does for a folder what the revision does on the Hub."""
    provenance: Provenance | None = Field(None, exclude_if=lambda provenance: provenance is None)


class Adapter(Origin):
    """One that training starts from, such as an earlier run's."""

    lora: Lora


class Model(Origin):
    shape: Shape
    adapter: Adapter | None = None
    quantized: bool = False
    """Whether its weights are stored so."""


def find_model(source: JobFile) -> Model:
    try:
        origin, config = _find(source.job.model or "", None, source.folder)
        if "peft_type" not in config:
            return _build_model(origin, config)
        adapter = Adapter(**dict(origin), lora=_read_lora(origin, config))
        try:
            base, config = _find(str(config.get("base_model_name_or_path")), config.get("revision"), source.folder)
            trained_on = base_of(Path(adapter.name)) if adapter.source == base.source == "folder" else None
            if trained_on and trained_on.differs_from(base.digest, base.provenance):
                problem = f"{base.name} has changed since the adapter was trained on it"
                raise Wrong(problem, f"train the adapter again, or {trained_on.way_back(base.name)}")
            return _build_model(base, config).but(adapter=adapter)
        except Wrong as wrong:
            raise Wrong(f"the base of this adapter can't be used: {wrong.problem}", wrong.fix) from None
    except Wrong as wrong:
        raise BadInput(source.mistake("model", wrong.problem, wrong.fix)) from None


def has_weights(origin: Origin) -> bool:
    """False for a folder that can be sized, but not loaded."""
    weights = (path.suffix in {".safetensors", ".bin"} for path in Path(origin.name).iterdir())
    return origin.source != "folder" or any(weights)


def _find(typed: str, revision: str | None, job_folder: Path) -> Found:
    if os.path.isdir(folder := resolve(typed, job_folder)):  # noqa: PTH112 - Path.is_dir raises on long names
        config = next((path for name in _CONFIGS[::-1] if (path := folder / name).exists()), folder / _CONFIGS[0])
        settings = _read_config(config)
        try:
            origin = Origin(name=str(folder), source="folder", digest=folder_digest(folder))
            return origin.but(provenance=provenance_of(folder)), settings
        except OSError as error:
            raise Wrong(f"{error.filename} can't be read: {error.strerror}", "check its permissions") from None
    if not (hub_id := _HUB_ID.fullmatch(typed)) or ".." in typed or "--" in typed:
        fix = "give a folder with a config.json, relative to the job file, or an id such as Qwen/Qwen2.5-3B"
        raise Wrong(f"{quoted(typed)} is neither a folder nor a Hugging Face id", fix)
    return _from_hub(hub_id[1], revision)


def _from_hub(name: str, revision: str | None) -> Found:
    why, fix = "ORCHESTRATE_OFFLINE is set", "unset it, or give a folder that holds the model's config.json"
    gated = False
    if not offline():
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError

        try:
            try:
                path = hf_hub_download(name, _CONFIGS[0], revision=revision)
            except RemoteEntryNotFoundError:
                path = hf_hub_download(name, _CONFIGS[1], revision=revision)
            origin, config = _from_snapshot(name, path, "hub")
            return origin.but(needs_token=_needs_token(name, Path(path).name)), config
        except GatedRepoError:
            gated = True
            why, fix = "it is gated", f"accept its terms at huggingface.co/{name}, and export HF_TOKEN"
        except (RepositoryNotFoundError, RemoteEntryNotFoundError):
            why, fix = "the Hub has no such model", "check the spelling; for a private model, export HF_TOKEN"
        except Wrong:
            raise
        except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
            why = f"the Hub did not give it: {str(error).splitlines()[0] if str(error) else type(error).__name__}"
            fix = "check the spelling and your connection, or give a folder that holds the model's config.json"
    if cached := _cached_config(name, revision):
        return _from_snapshot(name, cached, "cache")
    known = known_configs()
    for hub_id, config in known.items():
        if hub_id.casefold() == name.casefold():
            return Origin(name=hub_id, revision=revision, source="bundled", needs_token=gated), config
    guess = closest(name, known)
    raise Wrong(f"{name} is not a folder, and {why}", f"did you mean {guess}? otherwise {fix}" if guess else fix)


def _cached_config(name: str, revision: str | None) -> str | None:
    """The Hub's client would do this too, but importing it takes a sixth of an offline plan's time."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder, commit = Path(HF_HUB_CACHE) / f"models--{name.replace('/', '--')}", revision or "main"
    with suppress(OSError, ValueError):
        commit = (folder / "refs" / commit).read_text().strip()
    paths = (str(folder / "snapshots" / commit / file) for file in _CONFIGS)
    return next(filter(os.path.isfile, paths), None)


def _needs_token(name: str, file: str) -> bool:
    """This computer may be logged in, which a rented machine is not."""
    from huggingface_hub import get_hf_file_metadata, get_token, hf_hub_url
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        if get_token():
            get_hf_file_metadata(hf_hub_url(name, file), token=False)
    except RepositoryNotFoundError:  # which a gated repository's error is too
        return True
    return False


def _from_snapshot(name: str, config: str, source: Literal["hub", "cache"]) -> Found:
    # The cache keeps a file in a folder named after its commit.
    return Origin(name=name, revision=Path(config).parent.name, source=source), _read_config(Path(config))


def known_configs() -> dict[str, dict[str, Any]]:
    """The architecture of popular models, by Hub id."""
    entries = map(json.loads, files(__package__).joinpath("known.jsonl").read_text("utf-8").splitlines())
    return {hub_id: entry["config"] for entry in entries for hub_id in entry["ids"]}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object")
        return config
    except OSError as error:
        raise Wrong(f"{path} can't be read: {error.strerror}", _FORMAT_FIX) from None
    except ValueError as error:
        raise Wrong(f"{path} can't be used: {error}", _FORMAT_FIX) from None


def _build_model(origin: Origin, config: dict[str, Any]) -> Model:
    try:
        return Model(**dict(origin), shape=Shape.from_config(config), quantized=bool(config.get("quantization_config")))
    except ValueError as error:
        raise Wrong(f"the config of {origin.name} can't be used: {error}", _FORMAT_FIX) from None


def _read_lora(origin: Origin, config: dict[str, Any]) -> Lora:
    if config["peft_type"] != "LORA":
        raise Wrong(f"{origin.name} holds an adapter that is not LoRA", "merge it, and give the merged model")
    targets = config.get("target_modules")
    names = sorted({str(each).rpartition(".")[2] for each in targets}) if isinstance(targets, list) else []
    settings = {"rank": config.get("r"), "alpha": config.get("lora_alpha"), "dropout": config.get("lora_dropout") or 0}
    tables = [name for name in get_args(TokenTable) if name in (config.get("modules_to_save") or ())]
    try:
        return Lora.model_validate({**settings, "targets": names or ["all-linear"], "train_fully": tables})
    except ValueError:
        raise Wrong(f"the config of {origin.name} gives no usable rank", "give an adapter that PEFT saved") from None
