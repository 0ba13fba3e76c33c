"""A published model's files: its tensors under their stored names, read one at a time, and what lies beside them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.integrations.mxfp4 import FP4_VALUES
from transformers.utils import cached_file

from orchestrator.model.quantization import DEQUANTIZED, method_of
from orchestrator_training.trainer.tokenizers import CONFIG, read_config

SHARD_BYTES = 2 * 2**30
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

# chat_template.json is left out. A processor would prefer it to the template that was trained.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


class StoredWeights(Mapping[str, Tensor]):
    """The tensors of a model's safetensors files, if it has any, with MXFP4 and FP8 ones dequantized."""

    def __init__(self, source: str, revision: str | None) -> None:
        self.config = read_config(CONFIG, source, revision)
        """The config that describes the tensors as they are given here."""
        self._method = method_of(self.config)
        self._block: list[int] | None = None
        self._files = {name: file for file in _weight_files(source, revision) for name in _open(file).keys()}  # noqa: SIM118
        self._scales: dict[str, str] = {}
        """For each tensor that is stored quantized, the name of its scales."""
        self._names = dict.fromkeys(self._files)
        if self._method in DEQUANTIZED:
            for part in filter(None, (self.config.get("text_config"), self.config)):
                self._block = (part.pop("quantization_config", None) or {}).get("weight_block_size", self._block)
            self._pair_scales()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._scales:
            return self._read(name)
        scales = self._read(self._scales[name])
        if self._method == "mxfp4":
            return _dequantize_mxfp4(self._read(f"{name}_blocks"), scales, self.dtype)
        return _dequantize_fp8(self._read(name), scales, self._block).to(self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        """The type that a quantized tensor is given in."""
        dtype: torch.dtype = getattr(torch, self.config.get("dtype") or self.config.get("torch_dtype") or "bfloat16")
        return dtype

    def _read(self, name: str) -> Tensor:
        tensor: Tensor = _open(self._files[name]).get_tensor(name)
        return tensor

    def _pair_scales(self) -> None:
        for name, file in self._files.items():
            if self._method == "mxfp4" and name.endswith("_blocks"):
                plain = name.removesuffix("_blocks")
                self._scales[plain] = f"{plain}_scales"
                self._names[plain] = self._names.pop(name)
            elif self._method == "fp8" and _open(file).get_slice(name).get_dtype() in {"F8_E4M3", "F8_E5M2", "I8"}:
                self._scales[name] = self._find_fp8_scales(name)
        for name in self._files:
            if name.endswith(("activation_scale", ".input_scale", ".qscale_act")):
                del self._names[name]
        for scales in self._scales.values():
            del self._names[scales]

    def _find_fp8_scales(self, name: str) -> str:
        layer = name.removesuffix(".weight")
        for scales in (f"{name}_scale_inv", f"{name}_scale", f"{layer}.scale", f"{layer}.qscale_weight"):
            if scales in self._files:
                return scales
        raise ValueError(f"{name} is stored in FP8 without scales that we know; name the unquantized model")


def find_file(name: str, source: str, revision: str | None) -> Path | None:
    """Find one of a model's files in its folder, or fetch it from the Hub. None if it has none of that name."""
    found = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def find_processor_files(source: str, revision: str | None) -> list[Path]:
    """Find the files that say how a model's images and sound are prepared."""
    if not {"vision_config", "audio_config"} & read_config(CONFIG, source, revision).keys():
        return []
    return [path for name in _PROCESSOR_FILES if (path := find_file(name, source, revision))]


def add_tensors(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Add tensors to the model in `folder`, or begin one there. One shard of them is in memory at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    files = _weight_files(str(folder), None)
    if files == [folder / WEIGHTS]:
        # transformers would read this file alone, and not the index.
        files = [files[0].rename(folder / _shard_name(1))]
    for shard in _in_shards(tensors):
        files.append(folder / _shard_name(len(files) + 1))
        save_file(shard, files[-1], {"format": "pt"})
        # Otherwise it would stay in memory while the next is made.
        shard.clear()
    weight_map = {name: file.name for file in files for name in _open(file).keys()}  # noqa: SIM118
    index = {"metadata": {"total_size": sum(file.stat().st_size for file in files)}, "weight_map": weight_map}
    # The index that is there may be a link to a checkpoint's.
    (folder / INDEX).unlink(missing_ok=True)
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    shard_bytes = 0
    for name, tensor in tensors:
        shard[name] = tensor.contiguous()
        shard_bytes += tensor.nbytes
        if shard_bytes >= SHARD_BYTES:
            yield shard
            shard = {}
            shard_bytes = 0
    if shard:
        yield shard


def _shard_name(number: int) -> str:
    return f"model-{number:05d}.safetensors"


def _weight_files(source: str, revision: str | None) -> list[Path]:
    """List the safetensors files that transformers would load a model from."""
    single = find_file(WEIGHTS, source, revision)
    if single:
        return [single]
    names = sorted(set(read_config(INDEX, source, revision).get("weight_map", {}).values()))
    return [Path(cached_file(source, name, revision=revision)) for name in names]


def _open(file: Path) -> Any:
    return safe_open(str(file), "pt")


def _dequantize_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Unpack a stack of experts. On a CPU, transformers' function takes five times as long, and holds two copies."""
    values = torch.tensor(FP4_VALUES, dtype=dtype)
    byte = torch.arange(256)
    values_of_byte = torch.stack([values[byte & 15], values[byte >> 4]], dim=1)
    experts, outputs, groups, group_bytes = blocks.shape
    stack = torch.empty(experts, 2 * groups * group_bytes, outputs, dtype=dtype)
    for expert in range(experts):
        matrix = torch.nn.functional.embedding(blocks[expert].int(), values_of_byte).flatten(2)
        matrix *= _powers_of_two(scales[expert]).to(dtype).unsqueeze(-1)
        stack[expert] = matrix.flatten(1).T
    return stack


def _powers_of_two(scales: Tensor) -> Tensor:
    """Decode scales that are stored as bytes, which are biased exponents."""
    return (scales.float() - 127).exp2()


def _dequantize_fp8(weight: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """Multiply a matrix, or each of a stack, by its scales: one for all of it, for each row or for each block."""
    if not weight.is_floating_point():
        raise ValueError("the model has 4-bit weights among its FP8 ones; name the unquantized model")
    scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
    while scales.dim() < weight.dim():
        scales = scales.unsqueeze(-1)
    if block and scales.numel() > 1:
        rows, columns = weight.shape[-2:]
        # The last block of a row or a column may be a part of one.
        scales = scales.repeat_interleave(block[0], -2)[..., :rows, :].repeat_interleave(block[1], -1)[..., :columns]
    return weight.float().mul_(scales)
