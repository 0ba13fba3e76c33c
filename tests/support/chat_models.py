"""Tiny models with the real chat templates that TRL ships, and a tokenizer that can spell any text."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import orchestrator
from tests.support.jobs import NO_TENSORS, write_job

TEMPLATES = {path.stem: path for path in sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find_country",
            "description": "Country of a city",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name"}},
                "required": ["city"],
            },
        },
    }
]
_MARKUP = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|</?(?:think|tool_call|assistant)>|\[/?[A-Z_]{4,}\]"
)
# These join letters across the end of a prompt.
_MERGES = [("\u010a", "\u010a"), ("\u0120", "I")]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def call(city="Oslo", **keys):
    function = {"name": "find_country", "arguments": {"city": city}}
    return assistant("", tool_calls=[{"id": "call00001", "type": "function", "function": function}], **keys)


def template_text(name):
    return TEMPLATES[name].read_text("utf-8")


def save_tokenizer(folder, template, *, eos="</s>", adds_start=False, markup=None):
    """Each tag in `markup`, which is the template unless it is given, is one token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, _MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    tags = sorted(set(_MARKUP.findall((template or "") if markup is None else markup)))
    core.add_special_tokens(["<pad>", "<s>", "</s>", *(tag for tag in tags if "think" not in tag)])
    core.add_tokens([tag for tag in tags if "think" in tag])
    if adds_start:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    folder.mkdir(parents=True, exist_ok=True)
    core.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "bos_token": "<s>", "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    if template:
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    return core


def chat_model(folder, name, *, weights=False, config=None, **tokenizer):
    """`name` is that of a template, or None for a model without. Checks and previews need no `weights`."""
    core = save_tokenizer(folder, name and template_text(name), **tokenizer)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    ends = {"eos_token_id": core.token_to_id(tokenizer.get("eos", "</s>")), "bos_token_id": None}
    settings = {**sizes, **ends, "vocab_size": core.get_vocab_size(), "max_position_embeddings": 4096, **(config or {})}
    if not weights:
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", **settings}))
        (folder / "model.safetensors").write_bytes(NO_TENSORS)
        return folder
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**settings)).save_pretrained(folder)
    return folder


def job_of(folder, model, rows):
    return write_job(folder, "resources: {remember: false}", model=model, rows=rows)


def shown(folder, model, row, *settings):
    """Each of the row's examples as text, with what is trained in braces."""
    (previewed,) = orchestrator.data_preview(job_of(folder, model, [row]), settings)
    forms = {"trained": "{{{}}}", "context": "{}", "cut": "~{}~"}
    return ["".join(forms[span.use].format(span.text) for span in spans) for spans in previewed.sequences]


def trained(folder, model, row, *settings):
    (previewed,) = orchestrator.data_preview(job_of(folder, model, [row]), settings)
    return [span.text for spans in previewed.sequences for span in spans if span.use == "trained"]
