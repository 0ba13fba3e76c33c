"""What the receipt in a result's folder says of the model there, and of the base that an adapter needs."""

import hashlib
import json
from pathlib import Path
from typing import Any

from orchestrator.base.frozen import Frozen

RECEIPT = "orchestrate.json"


class Provenance(Frozen):
    """The run that delivered a model, and the hash of its weights."""

    run: str
    weights_sha256: str
    """It covers every byte. A folder's digest reads samples, which can miss what a merge has changed."""


class Base(Frozen):
    """The content of the folder that an adapter was trained on."""

    digest: str
    provenance: Provenance | None = None

    def differs_from(self, digest: str, provenance: Provenance | None) -> bool:
        """Whether a folder with this digest and provenance holds another model."""
        if digest != self.digest:
            return True
        if self.provenance is None or provenance is None:
            return False
        return self.provenance.weights_sha256 != provenance.weights_sha256

    def way_back(self, folder: str) -> str:
        """Say how to get this model back into `folder`."""
        if self.provenance:
            return f"`orchestrate fetch {self.provenance.run} --to {folder}` puts it back"
        return "put the earlier model back"


def provenance_of(folder: Path) -> Provenance | None:
    """Read from a folder's receipt which run delivered the model there. None if it has no usable receipt."""
    receipt = _receipt(folder)
    try:
        weights = sorted(entry["sha256"] for name, entry in receipt["files"].items() if name.endswith(".safetensors"))
        return Provenance(run=receipt["run"], weights_sha256=hashlib.sha256("".join(weights).encode()).hexdigest())
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def base_of(adapter: Path) -> Base | None:
    """Read from an adapter's receipt what it was trained on. None if the receipt does not say."""
    receipt = _receipt(adapter)
    if not receipt and adapter.name == "adapter":
        # A merged result has its adapter one folder below its receipt.
        receipt = _receipt(adapter.parent)
    try:
        return Base.model_validate(receipt.get("base"))
    except ValueError:
        return None


def _receipt(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / RECEIPT).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
