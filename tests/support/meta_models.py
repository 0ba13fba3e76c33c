"""Models of the published classes with no data in them, and the headers that their checkpoints would have.

python -m tests.support.meta_models    writes the tensors of the bundled configs into known.jsonl. It needs timm.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from orchestrator.model.checkpoint import read_weights
from orchestrator.model.packing import StoredTensor
from orchestrator.model.shape import Shape

BUNDLED = Path(__file__).parents[2] / "orchestrator" / "model" / "known.jsonl"


def meta_model(config: dict[str, Any], dtype: torch.dtype = torch.bfloat16) -> Any:
    """Build a config's model, with its towers, on the meta device."""
    made = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    loader = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return loader.from_config(made, dtype=dtype)


def header_of(model: Any, *, as_published: bool = False) -> dict[str, StoredTensor]:
    """List a model's parameters. As published, they have their makers' names, and most experts are apart."""
    tensors = dict(model.named_parameters())
    if as_published:
        tensors = revert_weight_conversion(model, tensors)
    return {name: StoredTensor("BF16", tuple(tensor.shape)) for name, tensor in tensors.items()}


def shape_with_tensors(config: dict[str, Any]) -> Shape:
    """Give the shape that is read from a checkpoint with this config."""
    shape = Shape.from_config(config)
    return shape.with_weights(read_weights(header_of(meta_model(config)), config, shape))


def main() -> None:
    entries = [json.loads(line) for line in BUNDLED.read_text().splitlines()]
    for entry in entries:
        if not Shape.from_config(entry["config"]).plain:
            shape = shape_with_tensors(entry["config"])
            entry["weights"] = shape.tensors.model_dump(mode="json", exclude_defaults=True)
            print(f"{entry['ids'][0]:50} {shape.parameters:18,} {len(shape.model_dump_json()):6,} bytes")
    BUNDLED.write_text("".join(json.dumps(entry) + "\n" for entry in entries))


if __name__ == "__main__":
    main()
