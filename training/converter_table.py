"""python training/converter_table.py TOOLS

Prints the architectures and the tokenizers that the pinned llama.cpp converts, for planning/checks/converter.json.
"""

import ast
import inspect
import json
import re
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from orchestrator.planning.checks.gguf import HASH_DIGITS
from orchestrator_training.export.llama_cpp import LlamaCpp


def goes_by_hash(kind: Any, usual: Any) -> bool:
    """Whether a converter's class surely asks the usual table of hashes for a tokenizer that is not SentencePiece's."""
    methods = ("get_vocab_base", "get_vocab_base_pre", "_set_vocab_gpt2")
    if any(getattr(kind, name, None) is not getattr(usual, name) for name in methods):
        return False
    source = inspect.getsource(kind.set_vocab)
    return "self._set_vocab_gpt2()" in source


def table(tools: Path) -> dict[str, Any]:
    source = LlamaCpp(tools).source
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import conversion

    classes = {}
    for name in sorted(conversion.TEXT_MODEL_MAP):
        with suppress(KeyError):  # It lists a few for which it has no class.
            classes[name] = conversion.get_model_class(name)
    recognizer = textwrap.dedent(inspect.getsource(conversion.TextModel.get_vocab_base_pre))
    assignments = (node for node in ast.walk(ast.parse(recognizer)) if isinstance(node, ast.Assign))
    probe = next(ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "chktxt")
    return {
        "architectures": list(classes),
        "families": {family: name for family, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in classes},
        "by_tokenizer_hash": [name for name, kind in classes.items() if goes_by_hash(kind, conversion.TextModel)],
        "probe": probe,
        "tokenizer_hashes": sorted({digest[:HASH_DIGITS] for digest in re.findall(r'"([0-9a-f]{64})"', recognizer)}),
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table(Path(sys.argv[1]).resolve()).items()]
    print("{\n" + ",\n".join(lines) + "\n}")
