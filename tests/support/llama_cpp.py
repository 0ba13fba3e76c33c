"""The real llama.cpp, and tiny models that it can convert. `make llama-cpp` fetches what these need."""

import io
import os
import shutil
import sys
from pathlib import Path

import pytest

from orchestrator.results.programs import QUANTIZER, SERVER
from orchestrator_training.export.llama_cpp import LlamaCpp
from tests.support.jobs import ROWS

CACHE = Path(__file__).parents[2] / ".cache"
TOOLS, SMOLLM2 = CACHE / "llama", CACHE / "smollm2"
TURNS = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }} {{ message.content }}<done>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{% endif %}"
)

_HAS_ALL = LlamaCpp(TOOLS).source.exists() and SMOLLM2.exists() and shutil.which(QUANTIZER) and shutil.which(SERVER)
needs_llama_cpp = pytest.mark.skipif(
    not _HAS_ALL and not os.environ.get("CI"), reason="install llama.cpp, and run make llama-cpp"
)


def build_tiny_gemma(folder):
    """The converter takes this family's tokens from SentencePiece's own file, which transformers does not save."""
    import torch
    from transformers import Gemma2Config, Gemma2ForCausalLM, GemmaTokenizer

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(LlamaCpp(TOOLS).environment["PYTHONPATH"].partition(os.pathsep)[0])
        import sentencepiece

        trained = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text for row in ROWS for text in row.values()),
            model_writer=trained,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            add_dummy_prefix=False,
            pad_id=0,
            eos_id=1,
            bos_id=2,
            unk_id=3,
            bos_piece="<bos>",
            eos_piece="<eos>",
            minloglevel=2,
        )
        pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
        del sys.modules["sentencepiece"]
    vocabulary = {pieces.id_to_piece(number): number for number in range(len(pieces))}
    splits = ((piece[:at], piece[at:]) for piece in vocabulary for at in range(1, len(piece)))
    merges = [pair for pair in splits if set(pair) <= vocabulary.keys()]
    tokenizer = GemmaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>", "<done>"]})
    tokenizer.chat_template = TURNS
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    config = Gemma2Config(vocab_size=len(tokenizer), num_attention_heads=2, num_key_value_heads=2, **sizes)
    Gemma2ForCausalLM(config).save_pretrained(folder)
    return folder
