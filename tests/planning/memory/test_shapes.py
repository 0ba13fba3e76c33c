import json

import pytest

import orchestrator
from orchestrator.model.shape import Shape
from tests.support.jobs import shape_of, write_job

# As Gemma 3 4B's is saved: without the values that are transformers' defaults.
GEMMA_3 = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}


def ledger_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return orchestrator.ledger(write_job(folder, model="."))


@pytest.mark.parametrize(
    ("hub_id", "count"),
    [
        ("meta-llama/Llama-2-13b-hf", 13_015_864_320),
        ("meta-llama/Llama-2-70b-hf", 68_976_648_192),
        ("meta-llama/Llama-3.1-8B", 8_030_261_248),
        ("meta-llama/Llama-3.2-3B", 3_212_749_824),
        ("mistralai/Mistral-7B-v0.1", 7_241_732_096),
        ("Qwen/Qwen2.5-0.5B", 494_032_768),
        ("Qwen/Qwen2.5-7B", 7_615_616_512),
        ("Qwen/Qwen3-8B", 8_190_735_360),
    ],
)
def test_the_other_bundled_models_are_counted_exactly_too(hub_id, count):
    assert (shape_of(hub_id).parameters, shape_of(hub_id).exact) == (count, True)


def test_a_nested_text_config_is_counted_as_transformers_builds_it(tmp_path):
    ledger = ledger_of(tmp_path, {"model_type": "gemma3", "text_config": GEMMA_3})
    assert (ledger.parameters, ledger.exact) == (3_880_263_168, True)


def test_a_vision_tower_makes_it_an_estimate(tmp_path):
    ledger = ledger_of(tmp_path, {"model_type": "gemma3", "text_config": GEMMA_3, "vision_config": {"patch_size": 14}})
    assert (ledger.parameters, ledger.exact) == (3_880_263_168, False)
    assert "estimates" in ledger.notes[0]


def test_an_unknown_architecture_is_sized_and_labelled(tmp_path):
    ledger = ledger_of(tmp_path, {**GEMMA_3, "model_type": "novel", "num_attention_heads": 20, "vocab_size": 50000})
    assert not ledger.exact
    assert ledger.required_gib > 2 * ledger.parameters / 2**30
    assert "novel is not one that the ledger knows" in ledger.notes[0]


def test_a_window_counts_only_where_it_is_used():
    config = {**GEMMA_3, "num_attention_heads": 8, "vocab_size": 100, "sliding_window": 1024}
    assert Shape.from_config(config).window_layers == 29
    assert Shape.from_config(config | {"model_type": "qwen2", "use_sliding_window": False}).window_layers == 0
