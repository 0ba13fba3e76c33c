"""python training/model_table.py ENGINE

Prints what the installed transformers has, for orchestrator/model/support_ENGINE.json. Each type of model is built
from its default config, on the meta device. `make model-tables` runs it with each engine's version.
"""

import inspect
import json
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.modeling_flash_attention_utils import FLASH_ATTN_KERNEL_FALLBACK
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

CLASS_NAMES = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
_ABILITIES = {
    "sdpa": "_supports_sdpa",
    "flash": "_supports_flash_attn",
    "flex": "_supports_flex_attn",
    "checkpointing": "supports_gradient_checkpointing",
}


def describe_model(model_type: str) -> dict[str, list[str]] | None:
    """Say what a type of model can do, needs, and is faster with. None if TRL can't train it on text."""
    # BERT and its kin have a causal class, which still sees the tokens that it is to predict.
    if model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return None
    model_class = getattr(transformers, CLASS_NAMES[model_type])
    parts = [model_class]
    needs = []
    try:
        config = CONFIG_MAPPING[model_type]()
        if config.is_encoder_decoder:
            return None
        with torch.device("meta"):
            model = model_class._from_config(config, attn_implementation="eager")
    except ImportError as error:
        needs = re.findall(r"requires the (\w+) library", str(error))
    except Exception as error:
        # Some defaults don't make a model. The class alone is then gone by.
        print(f"{model_type} was not built: {error!r:.100}", file=sys.stderr)
    else:
        if not _takes_text(model):
            return None
        parts += {type(part) for part in model.modules() if isinstance(part, transformers.PreTrainedModel)}
    sources = "".join(inspect.getsource(inspect.getmodule(part) or part) for part in parts)
    described = {
        "can": [ability for ability, flag in _ABILITIES.items() if getattr(model_class, flag)],
        "needs": needs,
        "kernels": sorted(set(re.findall(r'from_hub_with_fallback\("\w+", "(\w+)"', sources))),
    }
    return {key: names for key, names in described.items() if names}


def _takes_text(model: Any) -> bool:
    """Whether TRL's loss can be had from it: that runs the backbone on token ids, and multiplies by the head."""
    has_head = isinstance(model.get_output_embeddings(), torch.nn.Linear)
    return has_head and "input_ids" in inspect.signature(model.forward).parameters


def describe_libraries(engine: str) -> dict[str, Any]:
    lock = Path(__file__).parent / "orchestrator_training" / "requirements" / f"{engine}.txt"
    return {
        "transformers": version("transformers"),
        "packages": [pin.partition("==")[0] for pin in lock.read_text().split()],
        "hub_kernels": dict(FLASH_ATTN_KERNEL_FALLBACK),
        "trackers": sorted(INTEGRATION_TO_CALLBACK),
    }


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    fields = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in describe_libraries(sys.argv[1]).items()]
    models = [f"{json.dumps(name)}: {json.dumps(describe_model(name))}" for name in sorted(CLASS_NAMES)]
    print("{\n" + ",\n".join(fields) + ',\n"models": {\n' + ",\n".join(models) + "\n}}")
