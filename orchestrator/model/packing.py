"""The sizes that a checkpoint's quantized tensors had before they were packed."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.model.weights import Dimensions

_BITS = {"U8": 8, "I8": 8, "F16": 16, "BF16": 16, "I32": 32, "F32": 32}
# What bitsandbytes, AWQ, GPTQ, MXFP4, FP8, compressed-tensors and ModelOpt keep beside a matrix.
_SCALES = re.compile(
    r"(\.weight\..+|\.(SCB|scales|qzeros|g_idx|weight_(format|shape|zero_point|g_idx))|proj_scales?(_inv)?"
    r"|\.(weight|input|activation|k|v)_(global_)?scale(_inv|_2)?)$"
)
_GIVES_HIDDEN = re.compile(
    r"\b(o_proj|out_proj|down_proj|dense|dense_4h_to_h|fc2|w2|per_layer_projection|linear_right)\."
)


class StoredTensor(NamedTuple):
    """A tensor as a safetensors header describes it."""

    dtype: str
    shape: Dimensions


def unpack(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any], hidden: int) -> dict[str, Dimensions]:
    """Give each tensor the name and the dimensions that it has unquantized, and leave out the scales."""
    bits = _bits(config.get("quantization_config") or {})
    unpacked: dict[str, Dimensions] = {}
    for name, (dtype, shape) in tensors.items():
        if _SCALES.search(name):
            continue
        module, _, last = name.rpartition(".")
        stored_bits = math.prod(shape) * _BITS.get(dtype, 0)
        if last.endswith("_blocks") and len(shape) == 4:
            # MXFP4: for each expert and output, blocks of 16 bytes with two inputs each.
            unpacked[name.removesuffix("_blocks")] = (*shape[:2], 2 * shape[2] * shape[3])
        elif last == "qweight":
            # AWQ packs along the outputs and GPTQ along the inputs. Both have a column of scales for each output.
            outputs = tensors[f"{module}.scales"].shape[-1]
            unpacked[f"{module}.weight"] = (outputs, stored_bits // bits // outputs)
        elif last == "weight_packed" or (f"{name}_scale_2" in tensors and dtype == "U8"):
            unpacked[f"{module}.weight"] = (shape[0], stored_bits // (4 if dtype == "U8" else bits) // shape[0])
        elif f"{name}.absmax" in tensors:
            unpacked[name] = _matrix_of(name, stored_bits // 4, hidden)
        else:
            unpacked[name] = shape
    return unpacked


def is_from_bitsandbytes(name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether bitsandbytes has stored the matrix of this name, in 4 bits or in 8."""
    return f"{name}.absmax" in tensors or (name.endswith(".weight") and f"{name.removesuffix('weight')}SCB" in tensors)


def _bits(quantization: Mapping[str, Any]) -> int:
    groups = (quantization.get("config_groups") or {}).values()
    widths = [quantization.get("bits"), *((group.get("weights") or {}).get("num_bits") for group in groups)]
    return int(min(filter(None, widths), default=4))


def _matrix_of(name: str, size: int, hidden: int) -> Dimensions:
    """bitsandbytes stores a matrix as one column. One of its sides is nearly always the model's width."""
    if size % hidden:
        return (size,)
    return (hidden, size // hidden) if _GIVES_HIDDEN.search(name) else (size // hidden, hidden)
