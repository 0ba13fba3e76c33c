"""python benchmarks/gguf_export.py TOOLS [--build]

Measures the CPU seconds and the memory of each step of `output.gguf`, on random Llamas of two sizes.
TOOLS is where llama.cpp is kept, such as .cache/llama. With --build, the quantizer is built even if one is on PATH.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from orchestrator.results.programs import QUANTIZER, find_program
from orchestrator_training.export.llama_cpp import LlamaCpp

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = ({"num_hidden_layers": 1, "vocab_size": 49152}, {"num_hidden_layers": 16, "vocab_size": 262144})


def measure(step: str, command: list[str | Path], environment: dict[str, str] | None = None) -> None:
    """Print a command's CPU time, and the most memory that it holds apart from mapped files."""
    before = sum(os.times()[2:4])
    peak_bytes = 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = psutil.Process(process.pid).memory_info()
                peak_bytes = max(peak_bytes, memory.rss - memory.shared)
            time.sleep(0.02)
    assert process.returncode == 0, command
    print(f"  {step:<10} {sum(os.times()[2:4]) - before:6.1f} CPU s  {peak_bytes / 2**30:5.2f} GiB")


def write_model_and_adapter(folder: Path, size: dict[str, int]) -> None:
    config = LlamaConfig(hidden_size=1024, intermediate_size=4096, num_attention_heads=16, **size)
    config.tie_word_embeddings = True
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    print(f"{model.num_parameters() / 1e6:.0f}M parameters, {config.vocab_size * 1024 / 1e6:.0f}M in the embeddings")
    model.save_pretrained(folder / "base")
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / "base")
    get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).save_pretrained(folder / "adapter")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=lambda text: Path(text).resolve())
    parser.add_argument("--build", action="store_true")
    options = parser.parse_args()
    llama_cpp = LlamaCpp(options.tools)
    llama_cpp.fetch()
    if options.build:
        measure("build", [sys.executable, "-m", "orchestrator_training.export.llama_cpp", options.tools, QUANTIZER])
    quantizer = find_program(options.tools, QUANTIZER) or llama_cpp.build(QUANTIZER)
    for size in SIZES:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_model_and_adapter(folder, size)
            merged, converted = folder / "merged", folder / "converted.gguf"
            merge = [sys.executable, "-m", "orchestrator_training.trainer.merge"]
            measure("merge", [*merge, folder / "base", "", folder / "adapter", merged, "{}"])
            convert = [sys.executable, llama_cpp.source / "convert_hf_to_gguf.py"]
            measure("convert", [*convert, merged, "--outfile", converted], llama_cpp.environment)
            measure("q4_k_m", [quantizer, converted, folder / "quantized.gguf", "Q4_K_M", "1"])


if __name__ == "__main__":
    main()
