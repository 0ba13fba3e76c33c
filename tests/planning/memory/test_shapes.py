import json

import pytest

import orchestrator
from orchestrator.model.lookup import known_configs
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.ledger import make_ledger, required_gib, smallest_step
from tests.support.jobs import job_with, shape_of, write_job

# As Gemma 3 4B's is saved: without the values that are transformers' defaults.
GEMMA_3 = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
WITH_TENSORS = {shape_of(name).parameters: name for name in known_configs() if not shape_of(name).plain}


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
    ledger = ledger_of(tmp_path, known_configs()["google/gemma-3-4b-it"])
    assert not ledger.exact
    assert 1 < ledger.parameters / shape_of("google/gemma-3-4b-it").parameters < 1.05
    assert "high estimates" in ledger.notes[0]


def test_an_unknown_architecture_is_sized_high_and_labelled(tmp_path):
    config = {**GEMMA_3, "num_attention_heads": 20, "vocab_size": 50000}
    known = ledger_of(tmp_path, config | {"model_type": "llama"})
    ledger = ledger_of(tmp_path, config | {"model_type": "novel"})
    assert not ledger.exact
    assert ledger.terms_gib["allowance"] > 0.1 * ledger.terms_gib["weights"]
    assert ledger.required_gib > 1.1 * known.required_gib
    assert "novel is not one that the ledger knows" in ledger.notes[0]


@pytest.mark.parametrize("tuning", ["lora", "qlora", "full"])
@pytest.mark.parametrize("hub_id", WITH_TENSORS.values())
def test_a_config_without_its_headers_is_never_sized_below_the_model(hub_id, tuning):
    job = job_with(tuning=tuning, train={"max_length": 4096})
    guessed = Shape.from_config(known_configs()[hub_id])
    assert required_gib(smallest_step(job, guessed)) >= required_gib(smallest_step(job, shape_of(hub_id)))


def test_qlora_leaves_the_per_layer_embeddings_and_the_towers_in_16_bits(tmp_path):
    ledger = orchestrator.ledger(write_job(tmp_path, "tuning: qlora", model="google/gemma-4-E4B-it"))
    weights = shape_of("google/gemma-4-E4B-it").tensors
    assert ledger.exact
    assert ledger.terms_gib["weights"] > 2 * (sum(weights.outside.values()) + weights.towers) / 2**30
    assert any("leaves the per-layer embeddings unquantized" in note for note in ledger.notes)


def test_full_tuning_trains_no_tower():
    shape = shape_of("google/gemma-3-4b-it")
    assert make_ledger(job_with(tuning="full"), shape).trainable_parameters == 3_880_263_168 < shape.parameters


def test_mxfp4_is_merged_by_shards_and_a_model_from_bitsandbytes_whole():
    job = job_with(output={"merge": True})
    shape = shape_of("openai/gpt-oss-20b")
    packed = shape.with_weights(shape.tensors.but(prequantized=10**9))
    assert make_ledger(job, shape).host_ram_gib < 12
    assert make_ledger(job, packed).host_ram_gib > 2 * shape.parameters / 2**30


# As release 80b52b2 stored them, with the parameters, the adapter and the GiB that it gave for 2,048 tokens.
RELEASED = [
    (
        {"family": "gpt_oss", "layers": 24, "hidden": 2880, "intermediate": 2880, "heads": 64, "kv_heads": 8}
        | {"head_dim": 64, "vocab": 201088, "tied_head": False, "attention_bias": True, "experts": 32}
        | {"active_experts": 4, "window": 128, "window_layers": 24},
        (20_908_119_360, 292_196_352, 49.11),
    ),
    (
        {"family": "gemma4_text", "layers": 35, "hidden": 1536, "intermediate": 6144, "heads": 8, "kv_heads": 1}
        | {"head_dim": 256, "vocab": 262144, "tied_head": True, "window": 512, "window_layers": 28}
        | {"capped_logits": True, "irregular": True},
        (1_641_392_640, 18_923_520, 6.81),
    ),
]


@pytest.mark.parametrize(("stored", "figures"), RELEASED, ids=["gpt-oss", "gemma 4"])
def test_the_shape_of_a_released_run_is_sized_as_it_was(stored, figures):
    ledger = make_ledger(job_with(defaults=1, train={"max_length": 2048}), Shape.model_validate(stored))
    assert (ledger.parameters, ledger.trainable_parameters, ledger.required_gib) == figures


def test_a_window_counts_only_where_it_is_used():
    config = {**GEMMA_3, "num_attention_heads": 8, "vocab_size": 100, "sliding_window": 1024}
    assert Shape.from_config(config).window_layers == 29
    assert Shape.from_config(config | {"model_type": "qwen2", "use_sliding_window": False}).window_layers == 0
