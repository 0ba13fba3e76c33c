"""DoRA, rsLoRA and layers that are trained whole beside an adapter."""

import json
import math
from unittest.mock import patch

import pytest

from orchestrator.base.errors import BadInput
from tests.support.families import build_family, published_class
from tests.support.training import Bench

BOTH_TABLES = "{train_fully: [lm_head, embed_tokens]}"


@pytest.fixture(scope="module")
def tied_model(tmp_path_factory, tiny_model):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

    folder = tmp_path_factory.mktemp("tied")
    set_seed(0)
    config = AutoConfig.from_pretrained(tiny_model, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("method", "precision", "settings"),
    [
        ("sft", "fp32", ["lora={dora: true, rslora: true, dropout: 0.1}"]),
        ("dpo", "bf16", ["lora.dora=true", "tuning=qlora"]),
        ("sft", "fp32", ["lora.rslora=true", "tuning=qlora", "quantization=int8"]),
        ("grpo", "fp32", ["lora.dora=true", "train.args.beta=0.1"]),
        ("grpo", "bf16", ["lora={rslora: true, train_fully: [norm]}", "tuning=qlora"]),
        ("dpo", "bf16", [f"lora={BOTH_TABLES}", "tuning=qlora"]),
    ],
)
def test_each_resumes_bit_for_bit(tmp_path, tied_model, method, precision, settings):
    bench = Bench(tmp_path, tied_model, method, None, "train.steps=4", *settings)
    whole = bench.train(precision=precision)
    resumed = bench.train(bench.train(stop_at=2, precision=precision), precision=precision)
    assert (resumed.steps, resumed.distance(whole), resumed.scores) == ([3, 4], 0, whole.scores)
    assert any(whole.history("grad_norm").values())


@pytest.mark.parametrize(
    ("lora", "trained", "stays_tied"),
    [
        ("{dora: true}", "q_proj.lora_magnitude_vector", True),
        ("{rslora: true, rank: 4}", "q_proj.lora_B", True),
        ("{train_fully: [lm_head]}", "lm_head.weight", False),
        ("{train_fully: [embed_tokens]}", "embed_tokens.weight", False),
        (BOTH_TABLES, "embed_tokens.weight", True),
        ("{train_fully: [norm, layers.1.mlp]}", "layers.1.mlp.up_proj.weight", True),
        ("{targets: [embed_tokens, q_proj]}", "embed_tokens.lora_embedding_A", False),
    ],
)
def test_each_merges_and_is_trained_further_against_itself(tmp_path, tied_model, lora, trained, stays_tied):
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    from orchestrator_training.trainer import merge

    first = Bench(tmp_path, tied_model, "sft", None, "train.steps=3", f"lora={lora}").train()
    adapter = first.order.result
    assert any(trained in name for name in first.weights)

    # The job that made the adapter may stay as it is, but for its model.
    further = Bench(tmp_path / "further", adapter, "dpo", None, "train.steps=1", f"lora={lora}").train()
    assert further.history("loss")[1] == pytest.approx(math.log(2), abs=1e-5), "the reference is the adapter"
    assert further.weights.keys() == first.weights.keys()

    with patch.object(merge, "load_published", wraps=merge.load_published) as loaded_whole:
        merge.merge(str(tied_model), None, adapter, tmp_path / "merged", {})
    base, merged = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tied_model, tmp_path / "merged"))
    ids = torch.tensor([[4, 7, 9]])
    logits = AutoPeftModelForCausalLM.from_pretrained(adapter)(ids).logits
    assert (merged(ids).logits - logits).abs().max() < 1e-4 < (base(ids).logits - logits).abs().max()
    assert merged.config.tie_word_embeddings == stays_tied
    assert loaded_whole.called == ("targets" in lora), "the host of a cheap GPU can't hold the model"


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gemma3", "{dora: true, train_fully: [lm_head]}"),
        ("gemma4", "{train_fully: [embed_tokens, lm_head, layers.1]}"),
        ("glm4_moe", "{dora: true, train_fully: [gate, experts]}"),
        ("qwen3_5", "{dora: true, rslora: true, train_fully: [norm, embed_tokens]}"),
    ],
)
def test_the_merge_of_a_family_that_is_stored_under_other_names_loads_on_its_class(tmp_path, family, lora):
    import torch
    from peft import PeftModel

    from orchestrator_training.trainer.merge import merge

    base = build_family(family, tmp_path / "model")
    adapter = Bench(tmp_path, base, "sft", None, "train.steps=2", f"lora={lora}").train().order.result
    merge(str(base), None, adapter, tmp_path / "merged", {})
    merged, report = published_class(family).from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not {*report["missing_keys"], *report["unexpected_keys"]}
    ids = torch.tensor([[4, 7, 9]])
    logits = PeftModel.from_pretrained(published_class(family).from_pretrained(base), adapter)(ids).logits
    assert (merged(ids).logits - logits).abs().max() < 1e-4


@pytest.mark.parametrize("lora", ["{dora: true}", "{rslora: true, rank: 64}", "{train_fully: [norm, input_layernorm]}"])
def test_our_fused_layers_train_what_peft_does(tmp_path, tiny_model, lora):
    bench = Bench(tmp_path, tiny_model, "sft", None, "train.steps=3", "train.learning_rate=1e-3", f"lora={lora}")
    ours, plain = bench.train(), bench.train(flattened=False)
    assert ours.order.assignment.flattened
    assert ours.history("grad_norm") == pytest.approx(plain.history("grad_norm"), rel=1e-4)
    assert ours.distance(plain) < 1e-4


def test_trained_embeddings_leave_the_layers_in_16_bits(tmp_path, tiny_model):
    bench = Bench(tmp_path, tiny_model, "dpo", None, "train.steps=1", "lora.train_fully=embed_tokens")
    # In fp32 they would round otherwise than the reference does.
    assert bench.train(precision="bf16").history("loss")[1] == pytest.approx(math.log(2), abs=1e-6)


def test_dora_on_a_quantized_base_leaves_the_layers_in_16_bits(tmp_path, tiny_model):
    from torch.nn import SiLU
    from torch.nn.modules.module import register_module_forward_pre_hook
    from transformers.activations import SiLUActivation

    types = set()

    def note_type(module, inputs):
        if isinstance(module, SiLU | SiLUActivation):
            types.add(str(inputs[0].dtype))

    bench = Bench(tmp_path, tiny_model, "sft", None, "train.steps=1", "tuning=qlora", "lora.dora=true")
    with register_module_forward_pre_hook(note_type):
        bench.train(precision="bf16")
    assert types == {"torch.bfloat16"}


def test_rslora_scales_as_lora_does_at_rank_16_and_keeps_its_alpha_at_others(tmp_path, tiny_model):
    plain, stabilized, wide = (
        Bench(tmp_path / str(number), tiny_model, "sft", None, "train.steps=2", f"lora={lora}").train()
        for number, lora in enumerate(("{rank: 16}", "{rslora: true}", "{rslora: true, rank: 64}"))
    )
    config = json.loads((wide.order.result / "adapter_config.json").read_text())
    assert (stabilized.distance(plain), config["use_rslora"], config["lora_alpha"]) == (0, True, 8)
    with pytest.raises(BadInput, match="is not that of the adapter"):
        Bench(tmp_path / "further", plain.order.result, "sft", None, "lora.dora=true")


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["{dora: true, train_fully: [norm]}", BOTH_TABLES])
def test_shards_train_what_one_process_does(tmp_path, tied_model, lora):
    bench = Bench(tmp_path, tied_model, "sft", None, "train.steps=3", "train.learning_rate=1e-3", f"lora={lora}")
    stopped = bench.train_as_ranks(stop_at=1, gpus=2, sharded=True)
    assert bench.train_as_ranks(stopped, gpus=2, sharded=True).distance(bench.train()) < 1e-4
