"""Finds a job's base model: in a folder, on the Hub, in the Hub's cache, or among the shapes that we ship."""

import json
import os
import re
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from orchestrator.base.errors import BadInput, quoted
from orchestrator.base.frozen import Frozen
from orchestrator.base.home import offline
from orchestrator.base.wording import closest
from orchestrator.job.load import JobFile
from orchestrator.job.paths import resolve
from orchestrator.job.spec import Lora
from orchestrator.job.values import InvalidValue
from orchestrator.model.earlier_run import EarlierRun
from orchestrator.model.folder import folder_digest
from orchestrator.model.headers import remembered_weights, weights_in_folder, weights_on_hub
from orchestrator.model.provenance import Base, Provenance, base_of, provenance_of
from orchestrator.model.quantization import Quantized, method_of, read_quantized
from orchestrator.model.shape import Shape
from orchestrator.model.weights import Weights

_HUB_ID = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/|hf://)?((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})/?", re.ASCII
)
_MODEL_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_CARD = "README.md"
_MAIN_SIZES = ("family", "layers", "hidden", "intermediate", "heads", "vocab", "experts")
_FORMAT_FIX = "give a causal language model in the transformers format"


class Origin(Frozen):
    """Where a model's or an adapter's files are, and which version of them is meant."""

    name: str
    """A Hub id, the absolute path of a folder, or `run:` and the id of a run."""
    revision: str | None = None
    source: Literal["folder", "hub", "cache", "bundled", "run"]
    needs_token: bool = False
    digest: str = ""
    """The hash of a folder's files. It does for a folder what the revision does on the Hub."""
    provenance: Provenance | None = Field(None, exclude_if=lambda provenance: provenance is None)


class Adapter(Origin):
    """An adapter that training starts from, such as an earlier run's."""

    lora: Lora


class Model(Origin):
    """A job's base model, with its architecture and the adapter that training starts from, if there is one."""

    shape: Shape
    adapter: Adapter | None = None
    earlier_run: EarlierRun | None = Field(None, exclude_if=lambda run: run is None)
    """Set if its adapter, or without one the model itself, is a run's result."""
    tokenizer: Origin | None = Field(None, exclude_if=lambda origin: origin is None)
    """If its weights are a run's, the model whose tokenizer they go with."""
    quantization: Quantized | None = Field(None, exclude_if=lambda quantization: quantization is None)
    """How its weights are stored, if they are quantized."""
    architecture: str = Field("", exclude_if=lambda name: not name)
    """The class that its config names, if it names one."""
    model_type: str = Field("", exclude_if=lambda name: not name)
    """As its config has it. `shape.family` is that of its language model."""
    has_own_code: bool = Field(False, exclude_if=lambda has: not has)
    """Whether it comes with Python files, which trust_remote_code would build it from."""


class _Found(NamedTuple):
    origin: Origin
    config: dict[str, Any]
    folder: Path | None = None
    """Where the config is, with any of the model's other files that are on this computer."""


def find_model(source: JobFile) -> Model:
    """Look up the job's `model`, and its base if it is an adapter. Raises `BadInput` if either can't be used."""
    try:
        found = _find(source.job.model or "", None, source.folder)
        if "peft_type" not in found.config:
            return _build_model(found)
        adapter = Adapter(**dict(found.origin), lora=_read_lora(found.origin, found.config))
        return _find_base(adapter, found.config, source.folder)
    except InvalidValue as wrong:
        raise BadInput(source.mistake("model", wrong.problem, wrong.fix)) from None


def look_up_again(model: Model) -> Model:
    """Describe a stored run's base as it is loaded today. It stays as it was stored if its files are out of reach."""
    try:
        found = _build_model(_find(model.name, model.revision, Path()))
    except InvalidValue:
        return model
    facts = ("shape", "quantization", "architecture", "model_type", "has_own_code")
    return model.but(**{name: getattr(found, name) for name in facts}) if found.digest == model.digest else model


def find_replaced(origin: Origin) -> Base | None:
    """Give what a stored run found in a folder, if the folder no longer holds that model."""
    if origin.source != "folder":
        return None
    folder = Path(origin.name)
    trained_on = Base(digest=origin.digest, provenance=origin.provenance)
    if folder.is_dir() and not trained_on.differs_from(folder_digest(folder), provenance_of(folder)):
        return None
    return trained_on


def has_weights(origin: Origin) -> bool:
    """Whether the model can be loaded. A folder with only a config can be sized, but not loaded."""
    weights = (path.suffix in {".safetensors", ".bin"} for path in Path(origin.name).iterdir())
    return origin.source != "folder" or any(weights)


def _find_base(adapter: Adapter, adapter_config: dict[str, Any], job_folder: Path) -> Model:
    try:
        name = str(adapter_config.get("base_model_name_or_path"))
        found = _find(name, adapter_config.get("revision"), job_folder)
        base = found.origin
        if adapter.source == base.source == "folder":
            trained_on = base_of(Path(adapter.name))
            if trained_on and trained_on.differs_from(base.digest, base.provenance):
                problem = f"{base.name} has changed since the adapter was trained on it"
                raise InvalidValue(problem, f"train the adapter again, or {trained_on.way_back(base.name)}")
        return _build_model(found).but(adapter=adapter)
    except InvalidValue as wrong:
        raise InvalidValue(f"the base of this adapter can't be used: {wrong.problem}", wrong.fix) from None


def _find(typed: str, revision: str | None, job_folder: Path) -> _Found:
    folder = resolve(typed, job_folder)
    if os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises on long names
        return _from_folder(folder)
    pinned = re.fullmatch(r"(.+)@(\w[\w.-]{0,99})", typed, re.ASCII)
    hub_id = _HUB_ID.fullmatch(pinned[1] if pinned else typed)
    if not hub_id or ".." in typed or "--" in typed:
        fix = "give a folder with a config.json, relative to the job file, or an id such as Qwen/Qwen2.5-3B"
        raise InvalidValue(f"{quoted(typed)} is neither a folder nor a Hugging Face id", fix)
    return _from_hub(hub_id[1], pinned[2] if pinned else revision)


def _from_folder(folder: Path) -> _Found:
    is_adapter = (folder / _ADAPTER_CONFIG).exists()
    config = _read_config(folder / (_ADAPTER_CONFIG if is_adapter else _MODEL_CONFIG))
    try:
        digest = folder_digest(folder)
    except OSError as error:
        raise InvalidValue(f"{error.filename} can't be read: {error.strerror}", "check its permissions") from None
    origin = Origin(name=str(folder), source="folder", digest=digest, provenance=provenance_of(folder))
    return _Found(origin, config, folder)


def _from_hub(name: str, revision: str | None) -> _Found:
    """Ask the Hub, then its cache, and then the configs that we ship."""
    why = "ORCHESTRATE_OFFLINE is set"
    fix = "unset it, or give a folder that holds the model's config.json"
    gated = False
    if not offline():
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError

        try:
            try:
                path = hf_hub_download(name, _MODEL_CONFIG, revision=revision)
            except RemoteEntryNotFoundError:
                path = hf_hub_download(name, _ADAPTER_CONFIG, revision=revision)
            found = _from_snapshot(name, path, "hub")
            return found._replace(origin=found.origin.but(needs_token=_needs_token(name, Path(path).name)))
        except GatedRepoError:
            gated = True
            why = "it is gated"
            fix = f"accept its terms at huggingface.co/{name}, and export HF_TOKEN"
        except (RepositoryNotFoundError, RemoteEntryNotFoundError):
            why = "the Hub has no such model"
            fix = "check the spelling; for a private model, export HF_TOKEN"
        except InvalidValue:
            raise
        except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
            first_line = str(error).splitlines()[0] if str(error) else type(error).__name__
            why = f"the Hub did not give it: {first_line}"
            fix = "check the spelling and your connection, or give a folder that holds the model's config.json"
    cached = _cached_config(name, revision)
    if cached:
        return _from_snapshot(name, cached, "cache")
    known = known_configs()
    for hub_id, config in known.items():
        if hub_id.casefold() == name.casefold():
            return _Found(Origin(name=hub_id, revision=revision, source="bundled", needs_token=gated), config)
    guess = closest(name, known)
    if guess:
        fix = f"did you mean {guess}? otherwise {fix}"
    raise InvalidValue(f"{name} is not a folder, and {why}", fix)


def _cached_config(name: str, revision: str | None) -> str | None:
    """Find a config in the Hub's cache.

    The Hub's client would do this too, but importing it takes a sixth of an offline plan's time.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    commit = revision or "main"
    with suppress(OSError, ValueError):
        commit = (folder / "refs" / commit).read_text().strip()
    paths = (str(folder / "snapshots" / commit / file) for file in (_MODEL_CONFIG, _ADAPTER_CONFIG))
    return next(filter(os.path.isfile, paths), None)


def _needs_token(name: str, file: str) -> bool:
    """Whether the Hub refuses the file without a token. This computer may be logged in; a rented machine is not."""
    from huggingface_hub import get_hf_file_metadata, get_token, hf_hub_url
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        if get_token():
            get_hf_file_metadata(hf_hub_url(name, file), token=False)
    except RepositoryNotFoundError:  # which a gated repository's error is too
        return True
    return False


def _from_snapshot(name: str, config: str, source: Literal["hub", "cache"]) -> _Found:
    # The cache keeps a file in a folder named after its commit.
    origin = Origin(name=name, revision=Path(config).parent.name, source=source)
    return _Found(origin, _read_config(Path(config)), Path(config).parent)


def known_configs() -> dict[str, dict[str, Any]]:
    """Read the bundled configs of popular models, by Hub id."""
    return {hub_id: entry["config"] for entry in _bundled() for hub_id in entry["ids"]}


def known_shape(hub_id: str) -> Shape:
    """Give the shape of a bundled model."""
    shape = Shape.from_config(known_configs()[hub_id])
    weights = _bundled_weights(hub_id, shape)
    return shape.with_weights(weights) if weights else shape


def _bundled() -> list[dict[str, Any]]:
    return list(map(json.loads, files(__package__).joinpath("known.jsonl").read_text("utf-8").splitlines()))


def _bundled_weights(name: str, shape: Shape) -> Weights | None:
    """Give the tensors that we ship for a model, unless its config has other sizes by now."""
    for entry in _bundled():
        if "weights" in entry and name.casefold() in map(str.casefold, entry["ids"]):
            bundled = Shape.from_config(entry["config"])
            if all(getattr(bundled, size) == getattr(shape, size) for size in _MAIN_SIZES):
                return Weights.model_validate(entry["weights"])
    return None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object")
        return config
    except OSError as error:
        raise InvalidValue(f"{path} can't be read: {error.strerror}", _FORMAT_FIX) from None
    except ValueError as error:
        raise InvalidValue(f"{path} can't be used: {error}", _FORMAT_FIX) from None


def _build_model(found: _Found) -> Model:
    origin, config, _ = found
    try:
        shape = Shape.from_config(config)
    except ValueError as error:
        raise InvalidValue(f"the config of {origin.name} can't be used: {error}", _FORMAT_FIX) from None
    weights = _find_weights(found, shape)
    if weights:
        shape = shape.with_weights(weights)
    classes = config.get("architectures")
    architecture = str(classes[0]) if classes and isinstance(classes, list) else ""
    card = _find_card(found) if method_of(config) else None
    model = Model(**dict(origin), shape=shape, quantization=read_quantized(config, card))
    has_own_code = "AutoModel" in str(config.get("auto_map"))
    return model.but(
        architecture=architecture, model_type=str(config.get("model_type") or ""), has_own_code=has_own_code
    )


def _find_card(found: _Found) -> Path | None:
    if found.origin.source == "hub":
        from huggingface_hub import hf_hub_download

        # The Hub's client lets its HTTP library's own errors through.
        with suppress(Exception):
            return Path(hf_hub_download(found.origin.name, _CARD, revision=found.origin.revision))
    return found.folder and found.folder / _CARD


def _find_weights(found: _Found, shape: Shape) -> Weights | None:
    """Read the model's tensors from the nearest place that has them."""
    origin, config, folder = found
    weights = folder and weights_in_folder(folder, config, shape)
    if origin.source in {"hub", "cache"} and origin.revision:
        weights = weights or remembered_weights(origin.name, origin.revision)
        if origin.source == "hub":
            weights = weights or weights_on_hub(origin.name, origin.revision, config, shape)
    return weights or _bundled_weights(origin.name, shape)


def _read_lora(origin: Origin, config: dict[str, Any]) -> Lora:
    if config["peft_type"] != "LORA":
        raise InvalidValue(f"{origin.name} holds an adapter that is not LoRA", "merge it, and give the merged model")
    settings = {"rank": config.get("r"), "alpha": config.get("lora_alpha"), "dropout": config.get("lora_dropout") or 0}
    settings |= {"dora": bool(config.get("use_dora")), "rslora": bool(config.get("use_rslora"))}
    whole = config.get("modules_to_save") or []
    if config.get("ensure_weight_tying") and "embed_tokens" in str(whole):
        # PEFT saves such a pair as the embeddings alone, under their full name.
        whole = [*(name for name in whole if "embed_tokens" not in str(name)), "embed_tokens", "lm_head"]
    settings["train_fully"] = whole
    try:
        return Lora.model_validate({**settings, "targets": _read_targets(config)})
    except ValueError:
        raise InvalidValue(
            f"the config of {origin.name} gives no usable rank", "give an adapter that PEFT saved"
        ) from None


def _read_targets(config: dict[str, Any]) -> list[str]:
    """Give the `lora.targets` that cover what a saved adapter has. They only size it."""
    modules = config.get("target_modules")
    names = {str(module).rpartition(".")[2] for module in modules} if isinstance(modules, list) else {"all-linear"}
    parameters = str(config.get("target_parameters"))
    if (
        "experts" not in parameters
        and "gate_up_proj" in parameters
        and "gate_up_proj" in str(config.get("rank_pattern"))
    ):
        # PEFT has turned the names of an MLP into the experts' stacked matrices, and doubled the joined one's rank.
        names |= {"gate_proj", "up_proj"} | ({"down_proj"} if "down_proj" in parameters else set())
    elif "experts" in parameters or "_proj" in parameters:
        names.add("experts")
    if "gate.weight" in parameters:
        names.add("gate")
    return sorted(names) or ["all-linear"]
