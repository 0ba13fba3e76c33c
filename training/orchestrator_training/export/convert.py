"""python -m orchestrator_training.export.convert ORDER

Writes a whole model as a GGUF file, with a Modelfile beside it. It uses no GPU. If it fails, its last line says why.
"""

import json
import sys
import tempfile
from pathlib import Path

from transformers.utils import cached_file

from orchestrator.job.gguf import WRITTEN_BY_CONVERTER
from orchestrator.job.rewards import system_prompt
from orchestrator.model.folder import SENTENCEPIECE, model_files
from orchestrator.rendering.chat import ChatTemplate, opens_a_thought
from orchestrator.rendering.modelfile import NO_TEMPLATE, go_template, write_modelfile
from orchestrator.results.converting import MODELFILE, GgufOrder, gguf_name, template_options
from orchestrator_training.export.llama_cpp import ExportFailed, LlamaCpp, run_step
from orchestrator_training.trainer.tokenizers import (
    CONFIG,
    GENERATION_CONFIG,
    load_tokenizer,
    make_vocabulary,
    read_config,
)

TOKENIZER_CONFIG = "tokenizer_config.json"


def export(order: GgufOrder) -> None:
    """Fill `order.folder`. Its files appear only once they are whole."""
    llama_cpp = LlamaCpp(order.tools)
    llama_cpp.fetch()
    job = order.job
    tokenizer = load_tokenizer(
        str(order.model), None, None, {"trust_remote_code": bool(job.is_on("trust_remote_code"))}
    )
    generation_config = read_config(GENERATION_CONFIG, str(order.model), None)
    vocabulary = make_vocabulary(tokenizer, [generation_config, read_config(CONFIG, str(order.model), None)])
    chat = ChatTemplate(tokenizer.get_chat_template(), vocabulary, order.launched_at)
    prompt = chat.prompt([{"role": "user", "content": "?"}], template_options(job))
    # A tokenizer may have a start token that its template leaves out, and that the training never saw.
    start = vocabulary.start if prompt.startswith(vocabulary.start) else ""
    template = go_template(chat, template_options(job), start)
    if not template:
        print(NO_TEMPLATE)
    name = gguf_name(order.quantization)
    modelfile = write_modelfile(
        name,
        template,
        vocabulary.stops,
        system=system_prompt(job, in_think_tags=opens_a_thought(prompt)) if job.method == "grpo" else None,
        max_length=job.max_length,
        generation_config=generation_config,
    )
    added_tokens = {
        number: {"content": token.content, "special": token.special}
        for number, token in tokenizer.added_tokens_decoder.items()
    }
    order.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=order.folder, prefix=".converting-") as scratch:
        model = Path(scratch, "model")
        _lay_out(order, model, added_tokens)
        draft = _convert(order, llama_cpp, model)
        _set_tokens(llama_cpp, draft, end_id=tokenizer.eos_token_id, adds_start=bool(start))
        draft.replace(order.folder / name)
    (order.folder / MODELFILE).write_text(modelfile, "utf-8")


def _lay_out(order: GgufOrder, folder: Path, added_tokens: dict[int, dict[str, object]]) -> None:
    """Link the model's files, and add two things that the converter reads and transformers no longer saves.

    Without the first it can't convert Gemma or Phi-3. Without the second it takes the marks of a turn for text.
    """
    folder.mkdir()
    files = model_files(order.model)
    sentencepiece = cached_file(
        order.base, SENTENCEPIECE, revision=order.revision, _raise_exceptions_for_missing_entries=False
    )
    if sentencepiece:
        files.setdefault(SENTENCEPIECE, Path(sentencepiece))
    config = json.loads(files.pop(TOKENIZER_CONFIG).read_bytes())
    (folder / TOKENIZER_CONFIG).write_text(json.dumps({"added_tokens_decoder": added_tokens} | config))
    for path in (*files.values(), *order.model.glob("additional_chat_templates")):
        (folder / path.name).symlink_to(path.absolute())


def _convert(order: GgufOrder, llama_cpp: LlamaCpp, model: Path) -> Path:
    """Write the GGUF file beside `model`, and return its path."""
    is_direct = order.quantization in WRITTEN_BY_CONVERTER
    converted = model.with_name("converted.gguf")
    command: list[str | Path] = [sys.executable, llama_cpp.source / "convert_hf_to_gguf.py", model]
    command += ["--outfile", converted, "--outtype", order.quantization if is_direct else "auto"]
    print("Converting the model to GGUF.")
    run_step("llama.cpp's converter", [*command, f"--model-name={order.job.name or 'model'}"], llama_cpp.environment)
    if is_direct:
        return converted
    quantized = model.with_name("quantized.gguf")
    llama_cpp.quantize(converted, quantized, order.quantization)
    return quantized


def _set_tokens(llama_cpp: LlamaCpp, file: Path, *, end_id: int, adds_start: bool) -> None:
    """Have the file begin and end as the training did. For some families the converter goes by the base's habits."""
    sys.path.insert(0, str(llama_cpp.source / "gguf-py"))
    from gguf import GGUFReader

    reader = GGUFReader(file, "r+")
    for key, value in {"tokenizer.ggml.eos_token_id": end_id, "tokenizer.ggml.add_bos_token": adds_start}.items():
        field = reader.get_field(key)
        if field:
            field.parts[field.data[0]][0] = value
    reader.data.flush()


def main(order: str) -> None:
    try:
        export(GgufOrder.model_validate_json(order))
    except (ExportFailed, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
