"""The tensors that are read from a checkpoint's headers, against the models that transformers and PEFT build."""

import copy
from types import SimpleNamespace

import pytest
from peft import get_peft_model

from orchestrator.model.checkpoint import read_weights
from orchestrator.model.lookup import known_configs, known_shape
from orchestrator.model.packing import StoredTensor
from orchestrator.model.shape import Shape
from orchestrator.planning.memory.parameters import quantized_parameters, trainable_parameters
from orchestrator_training.trainer.models import new_adapter_config
from tests.support.jobs import job_with
from tests.support.meta_models import header_of, meta_model, shape_with_tensors

MODELS = [
    "Qwen/Qwen3.5-4B",
    "Qwen/Qwen3.5-35B-A3B",
    "google/gemma-3-4b-it",
    "google/gemma-3n-E2B-it",
    "google/gemma-4-E2B-it",
    "google/gemma-4-26B-A4B-it",
    "openai/gpt-oss-20b",
    "mistralai/Mistral-Small-3.1-24B-Instruct-2503",
    "meta-llama/Llama-4-Scout-17B-16E-Instruct",
    "zai-org/GLM-4.5-Air",
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
]
MIXTURES = [name for name in MODELS if known_shape(name).experts] + ["Qwen/Qwen3-30B-A3B"]
LLAMA = "meta-llama/Llama-3.2-1B"
MLP = ["gate_proj", "up_proj", "down_proj"]


def config_of(hub_id, layers=0):
    config = known_configs()[hub_id]
    if config["model_type"] == "gemma3n":
        config = config["text_config"]  # Its vision tower needs timm.
    text = config.get("text_config", config)
    if layers:
        text["num_hidden_layers"] = layers
        if "hybrid_override_pattern" in text:
            text["hybrid_override_pattern"] = "ME*-"[:layers]
    return config


def trained_by_peft(config, job):
    model = meta_model(config)
    settings = new_adapter_config(SimpleNamespace(task=SimpleNamespace(job=job)), model)
    # On the meta device it spares the drawing of large adapters, and unties what is trained whole.
    adapted = get_peft_model(model, settings, low_cpu_mem_usage=not (job.lora.dora or job.lora.train_fully))
    return adapted.get_nb_trainable_parameters()[0]


def read(header, config):
    return read_weights(header, config, Shape.from_config(config))


@pytest.mark.parametrize("hub_id", MODELS)
def test_a_bundled_model_has_the_parameters_and_the_adapter_of_the_real_class(hub_id):
    config = config_of(hub_id)
    shape = known_shape(hub_id)
    towers_left_out = shape.tensors.towers if config["model_type"] == "gemma3n_text" else 0
    assert shape.exact
    assert shape.parameters - towers_left_out == meta_model(config).num_parameters()
    assert trainable_parameters(job_with(), shape) == trained_by_peft(config, job_with())


@pytest.mark.parametrize("targets", [["all-linear", "experts"], ["q_proj", *MLP]], ids=" ".join)
@pytest.mark.parametrize("hub_id", MIXTURES)
def test_adapters_on_routed_experts_are_counted_as_peft_makes_them(hub_id, targets):
    config = config_of(hub_id, layers=3)
    job = job_with(lora={"targets": targets})
    assert trainable_parameters(job, shape_with_tensors(config)) == trained_by_peft(config, job)


@pytest.mark.parametrize(
    "lora",
    [
        {"rslora": True},
        {"dora": True},
        {"train_fully": ["lm_head"]},
        {"train_fully": ["embed_tokens", "lm_head"]},
        {"train_fully": ["input_layernorm", "norm"]},
        {"train_fully": ["mlp"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("tied", [True, False])
def test_dora_and_layers_that_are_trained_whole_are_counted_as_peft_makes_them(lora, tied):
    config = config_of(LLAMA, layers=2) | {"tie_word_embeddings": tied}
    job = job_with(lora=lora)
    assert trainable_parameters(job, Shape.from_config(config)) == trained_by_peft(config, job)


@pytest.mark.parametrize("hub_id", [*MIXTURES, "mistralai/Mixtral-8x7B-v0.1", "google/gemma-3-4b-it"])
def test_the_makers_names_and_experts_that_are_stored_one_by_one_give_the_same_model(hub_id):
    config = config_of(hub_id, layers=2)
    model = meta_model(config)
    published = read(header_of(model, as_published=True), config)
    loaded = read(header_of(model), config)

    def matrices(weights):
        return [sorted((linear.name, *linear[1:]) for linear in kind.linears) for kind in weights.kinds]

    assert (published.parameters, published.towers) == (model.num_parameters(), loaded.towers)
    assert matrices(published) == matrices(loaded)


@pytest.mark.parametrize("hub_id", [LLAMA, "Qwen/Qwen3-30B-A3B", "microsoft/Phi-3-mini-4k-instruct"])
def test_a_plain_decoder_has_the_matrices_that_its_config_implies(hub_id):
    config = config_of(hub_id, layers=2)
    implied, stored = Shape.from_config(config), shape_with_tensors(config)
    assert (stored.parameters, sorted(stored.linears())) == (implied.parameters, sorted(implied.linears()))


def awq(outputs, inputs):
    groups = inputs // 128
    return {
        "qweight": ("I32", (inputs, outputs // 8)),
        "qzeros": ("I32", (groups, outputs // 8)),
        "scales": ("F16", (groups, outputs)),
    }


def gptq(outputs, inputs, bits=4):
    packed = {"qweight": ("I32", (inputs * bits // 32, outputs)), "g_idx": ("I32", (inputs,))}
    return awq(outputs, inputs) | packed


def nf4(outputs, inputs):
    return {
        "weight": ("U8", (outputs * inputs // 2, 1)),
        "weight.absmax": ("U8", (outputs * inputs // 64,)),
        "weight.nested_absmax": ("F32", (outputs * inputs // 64 // 256,)),
        "weight.quant_map": ("F32", (16,)),
        "weight.quant_state.bitsandbytes__nf4": ("U8", (170,)),
    }


def int8(outputs, inputs):
    return {"weight": ("I8", (outputs, inputs)), "SCB": ("F32", (outputs,)), "weight_format": ("U8", ())}


def fp8(outputs, inputs):
    return {"weight": ("F8_E4M3", (outputs, inputs)), "weight_scale_inv": ("F32", (outputs // 128, inputs // 128))}


def compressed(outputs, inputs):
    return {
        "weight_packed": ("I32", (outputs, inputs // 8)),
        "weight_scale": ("BF16", (outputs, inputs // 128)),
        "weight_shape": ("I64", (2,)),
    }


def nvfp4(outputs, inputs):
    scales = {"weight_scale": ("F8_E4M3", (outputs, inputs // 16)), "weight_scale_2": ("F32", ())}
    return {"weight": ("U8", (outputs, inputs // 2)), "input_scale": ("F32", ())} | scales


def packed(header, pack, names="_proj.weight"):
    result = {}
    for name, tensor in header.items():
        parts = pack(*tensor.shape) if name.endswith(names) else {name.rpartition(".")[2]: tensor}
        result |= {f"{name.rpartition('.')[0]}.{part}": StoredTensor(*stored) for part, stored in parts.items()}
    return result


@pytest.mark.parametrize(
    ("pack", "settings"),
    [
        (awq, {"bits": 4}),
        (gptq, {"bits": 4}),
        (lambda *sides: gptq(*sides, bits=8), {"bits": 8}),
        (nf4, {}),
        (int8, {}),
        (fp8, {}),
        (compressed, {"config_groups": {"group_0": {"weights": {"num_bits": 4}}}}),
        (nvfp4, {}),
    ],
    ids=["awq", "gptq", "gptq-8", "nf4", "int8", "fp8", "compressed-tensors", "nvfp4"],
)
def test_quantized_matrices_are_counted_at_their_own_size(pack, settings):
    config = config_of("zai-org/GLM-4.5-Air", layers=2) | {"n_routed_experts": 8, "intermediate_size": 11008}
    header = header_of(meta_model(config), as_published=True)
    quantized = read(packed(header, pack), config | {"quantization_config": settings})
    assert (quantized.kinds, quantized.outside) == (read(header, config).kinds, read(header, config).outside)


def test_the_mxfp4_blocks_of_gpt_oss_are_counted_as_the_experts_that_they_become():
    config = config_of("openai/gpt-oss-20b", layers=2)
    whole = header_of(meta_model(config))
    header = dict(whole)
    for name in [name for name in whole if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = header.pop(name).shape
        header[f"{name}_blocks"] = StoredTensor("U8", (experts, outputs, inputs // 32, 16))
        header[f"{name}_scales"] = StoredTensor("U8", (experts, outputs, inputs // 32))
    assert read(header, config) == read(whole, config)


def test_the_layers_that_a_4_bit_checkpoint_leaves_whole_are_not_taken_for_quantized():
    config = config_of(LLAMA, layers=2)
    header = packed(header_of(meta_model(config)), nf4, names="down_proj.weight")
    shape = Shape.from_config(config).with_weights(read(header, config))
    assert quantized_parameters(shape) == 2 * shape.hidden * shape.intermediate


@pytest.mark.parametrize(
    ("hub_id", "layers", "unloaded"),
    [
        ("Qwen/Qwen3.5-4B", 4, "mtp.layers.0.mlp.up_proj.weight"),
        ("Qwen/Qwen3.5-4B", 4, "lm_head.weight"),
        ("zai-org/GLM-4.5-Air", 2, "model.layers.2.embed_tokens.weight"),
        ("google/gemma-4-E2B-it", 0, "model.language_model.layers.34.self_attn.k_proj.weight"),
        (LLAMA, 2, "model.layers.0.self_attn.rotary_emb.inv_freq"),
    ],
)
def test_what_is_stored_and_never_loaded_is_not_counted(hub_id, layers, unloaded):
    config = config_of(hub_id, layers)
    header = header_of(meta_model(copy.deepcopy(config)))
    assert read(header | {unloaded: StoredTensor("BF16", (4096, 4096))}, config) == read(header, config)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "falcon_h1", "gpt2", "gpt_neox", "lfm2", "olmo3", "opt"])
def test_an_architecture_that_we_have_no_code_for_is_counted_exactly(model_type):
    from transformers import AutoConfig

    config = AutoConfig.for_model(model_type, num_hidden_layers=4).to_dict()
    shape = shape_with_tensors(config)
    assert shape.parameters == meta_model(config).num_parameters()
    assert trainable_parameters(job_with(), shape) == trained_by_peft(config, job_with())


@pytest.mark.parametrize("hub_id", [name for name in known_configs() if not known_shape(name).plain])
def test_a_bundled_shape_is_small_and_survives_being_stored(hub_id):
    stored = known_shape(hub_id).model_dump_json()
    assert len(stored) < 3000
    assert Shape.model_validate_json(stored) == known_shape(hub_id)
