"""The quantizations that a GGUF file can be asked for in."""

from typing import Literal

# llama.cpp has more, which are of use only with an importance matrix or for a few models.
GgufType = Literal[
    "q2_k",
    "q3_k_s",
    "q3_k_m",
    "q3_k_l",
    "iq4_xs",
    "iq4_nl",
    "q4_0",
    "q4_1",
    "q4_k_s",
    "q4_k_m",
    "q5_0",
    "q5_1",
    "q5_k_s",
    "q5_k_m",
    "q6_k",
    "q8_0",
    "f16",
    "bf16",
    "f32",
]

USUAL_GGUF: GgufType = "q4_k_m"
WRITTEN_BY_CONVERTER = ("q8_0", "f16", "bf16", "f32")
"""These need no quantizer, and no file in 16 bits on the way."""


def gguf_bytes(parameters: int, quantization: GgufType) -> float:
    """Estimate a file's size, on the high side. Scales and the tensors that are kept finer add about 1.5 bits."""
    bits = int("".join(filter(str.isdigit, quantization.partition("_")[0])))
    return parameters * (bits + 1.5 if bits < 16 else bits) / 8


def export_bytes(parameters: int, quantization: GgufType) -> float:
    """Estimate the disk that an export needs beside the whole model."""
    on_the_way = 0 if quantization in WRITTEN_BY_CONVERTER else gguf_bytes(parameters, "f16")
    return on_the_way + gguf_bytes(parameters, quantization)
