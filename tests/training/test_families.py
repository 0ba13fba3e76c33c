"""Each family trains in its published class, and its result loads there. docs/reference/families.md lists these."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import product

import pytest

from orchestrator.results.card import as_merged, model_card
from orchestrator.store.records import Heartbeat, utc_now
from tests.support.families import (
    FAMILIES,
    PROCESSOR_FILES,
    QUANTIZED,
    build_family,
    logits_of,
    published_class,
    store_quantized,
    stored_tensors,
)
from tests.support.jobs import ROWS
from tests.support.training import Bench

TOWER = re.compile(r"vision|visual|audio|multi_modal")
ROUTER = re.compile(r"\.(gate|router)\.")
ROUTED = re.compile(r"\.experts\.|block_sparse_moe")
SHORT = ("train.steps=4", "train.warmup=0", "data.holdout=0")
UNBALANCED = "train.args.router_aux_loss_coef=0"
"""The routers' balancing loss is a statistic of each batch."""
UNEVEN = [row | {"prompt": row["prompt"] + 3 * (number % 5) * " is"} for number, row in enumerate(ROWS)]
CASES = [
    pytest.param(name, recipe, id="-".join([name, *recipe]))
    for name, family in FAMILIES.items()
    for recipe in family.recipes
]


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda name: build_family(name, tmp_path_factory.mktemp(name)))


def train_through_a_preemption(bench, *, with_notice=True, **terms):
    whole = bench.train(every="2 steps", **terms)
    # Without a notice, the machine is lost before its last checkpoint, which saves training the first steps twice.
    preempted = bench.train(stop_at=2, **terms) if with_notice else replace(whole, events=whole.of_kind("saved")[:1])
    resumed = bench.train(preempted, **terms)
    assert (resumed.steps, resumed.distance(whole)) == ([3, 4], 0)
    return resumed.order.result


def load_whole(name, folder, **options):
    model, report = published_class(name).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def load_with_adapter(model, adapter):
    """Load an adapter with PEFT, and make sure that it fills exactly the layers that its config names."""
    from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

    adapted = PeftModel.from_pretrained(model, adapter)
    assert (
        get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() == load_peft_weights(str(adapter)).keys()
    )
    return adapted


def merged_into(base, adapter, folder):
    from orchestrator_training.trainer.merge import merge

    merge(str(base), None, adapter, folder, {})
    return folder


def changed_tensors(name, base, result):
    """Check that a whole model is stored as its base is, and name the tensors that differ."""
    before, after = stored_tensors(base), stored_tensors(result)
    assert {key: tensor.shape for key, tensor in after.items()} == {key: tensor.shape for key, tensor in before.items()}
    configs = [json.loads((folder / "config.json").read_text()) for folder in (base, result)]
    assert len({(config["model_type"], *config["architectures"]) for config in configs}) == 1
    assert configs[1].get("text_config", configs[1])["use_cache"]
    if FAMILIES[name].has_towers:
        assert all((result / file).read_bytes() == (base / file).read_bytes() for file in PROCESSOR_FILES)
    return {key for key in before if not before[key].equal(after[key])}


def matrices_of_all_linear(name, base, *, experts):
    """What the docs say, worked out from the stored names alone."""
    matrices = {
        key
        for key, tensor in stored_tensors(base).items()
        if "layers." in key and tensor.dim() > 1 and not re.search("conv1d|bias", key)
    }
    left_out = {key for key in matrices if TOWER.search(key) or ROUTER.search(key)}
    left_out |= {key for key in matrices if ROUTED.search(key) and not experts}
    left_out |= {key for key in matrices if name == "nemotron_h" and "out_proj" in key}
    return matrices - left_out - set(FAMILIES[name].ignored_weights)


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_a_family_resumes_exactly_and_its_result_loads_in_the_published_class(tmp_path, base_of, name, recipe):
    base = base_of(name)
    bench = Bench(tmp_path, base, recipe.method, None, *SHORT, f"lora.targets={recipe.targets}", tuning=recipe.tuning)
    precision = "bf16" if recipe.tuning == "qlora" else "fp32"
    result = train_through_a_preemption(bench, with_notice=recipe.method == "sft", precision=precision)
    untrained = logits_of(load_whole(name, base))
    if recipe.tuning == "full":
        changed = changed_tensors(name, base, result)
        assert changed >= matrices_of_all_linear(name, base, experts=False)
        assert not any(TOWER.search(key) or key in FAMILIES[name].ignored_weights for key in changed)
        assert (logits_of(load_whole(name, result)) - untrained).abs().max() > 0.05
        return
    adapted = logits_of(load_with_adapter(load_whole(name, base), result))
    merged = merged_into(base, result, tmp_path / "merged")
    assert (logits_of(load_whole(name, merged)) - adapted).abs().max() < 1e-4
    assert (adapted - untrained).abs().max() > 0.05
    expected = matrices_of_all_linear(name, base, experts="experts" in recipe.targets)
    changed = changed_tensors(name, base, merged)
    # An expert that no token was sent to stays as it was.
    assert {re.sub(r"experts\.\d+", "", key) for key in changed} == {
        re.sub(r"experts\.\d+", "", key) for key in expected
    }
    assert (merged / "model-00001.safetensors").exists(), "it was merged a shard at a time"


@pytest.fixture
def passes():
    """The inputs and the outputs of each pass with gradients through TRL's loss head."""
    import torch

    seen = []

    def record(_module, _arguments, inputs, outputs):
        if inputs.get("fused_lm_head") and torch.is_grad_enabled():
            seen.append((inputs, outputs))

    with torch.nn.modules.module.register_module_forward_hook(record, with_kwargs=True):
        yield seen


def rows_alone(model, passes):
    """For each row that was trained, give its log-probabilities in the batch, and alone in `model`."""
    assert any(not inputs["attention_mask"].all() for inputs, _ in passes), "some rows were padded"
    for inputs, outputs in list(passes):
        for row, is_token in enumerate(inputs["attention_mask"].bool()):
            ids = inputs["input_ids"][row, is_token]
            log_probs = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            is_trained = inputs["labels"][row] != -100
            yield outputs.log_probs[row, (is_trained & is_token)[1:]], log_probs[is_trained[is_token][1:]]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_batch_has_the_gradient_of_its_rows_alone_in_the_published_class(tmp_path, base_of, passes, name):
    import torch

    settings = ("train.steps=1", "train.batch_size=8", "data.dedupe=none", UNBALANCED)
    bench = Bench(tmp_path, base_of(name), "sft", UNEVEN, *SHORT, *settings, tuning="full")
    trained = bench.train(micro_batch=8, micro_batch_tokens=0, flattened=False, activation_checkpointing=True)
    model = load_whole(name, base_of(name))
    in_batch, alone = map(torch.cat, zip(*rows_alone(model, passes), strict=True))
    alone.mean().backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]).norm()
    assert (in_batch - alone).abs().max() < 1e-4
    assert trained.history("grad_norm")[1] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_padding_before_a_prompt_does_not_reach_its_completion(tmp_path, base_of, passes, name):
    settings = ("train.steps=1", "train.batch_size=8", "data.dedupe=none")
    Bench(tmp_path, base_of(name), "grpo", UNEVEN, *SHORT, *settings).train(micro_batch=8)
    assert any(not inputs["attention_mask"][:, 0].all() for inputs, _ in passes)
    for in_batch, alone in rows_alone(load_whole(name, base_of(name)), passes):
        assert (in_batch - alone).abs().max() < 1e-4


@pytest.mark.parametrize(("name", "tuning", "sharded"), [("llama4", "lora", True), ("qwen3_5_moe", "full", False)])
@pytest.mark.training
def test_a_model_with_towers_trains_on_two_gpus_as_on_one(tmp_path, base_of, name, tuning, sharded):
    settings = ("train.learning_rate=1e-4", UNBALANCED)
    bench = Bench(tmp_path, base_of(name), "sft", None, *SHORT, *settings, tuning=tuning)
    on_two = bench.train_as_ranks(gpus=2, micro_batch=1, sharded=sharded)
    on_one = bench.train()
    assert on_two.history("loss") == pytest.approx(on_one.history("loss"), rel=1e-4)
    assert on_two.distance(on_one) < 1e-4


def test_a_merge_that_loads_the_whole_model_keeps_what_is_not_trained(tmp_path, base_of):
    base = base_of("qwen3_5")
    adapter = Bench(tmp_path, base, "sft", None, *SHORT, "lora.targets=up_proj,embed_tokens").train().order.result
    merged = merged_into(base, adapter, tmp_path / "merged")
    expected = {key for key in stored_tensors(base) if re.search("up_proj|embed_tokens", key)}
    assert changed_tensors("qwen3_5", base, merged) == expected
    adapted = load_with_adapter(load_whole("qwen3_5", base), adapter)
    assert (logits_of(load_whole("qwen3_5", merged)) - logits_of(adapted)).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "llama4"])
def test_an_adapter_is_refused_on_the_text_only_class_where_it_would_do_nothing(tmp_path, base_of, name):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForImageTextToText

    adapter = Bench(tmp_path, base_of(name), "sft", None, *SHORT, "train.steps=1").train().order.result
    with pytest.raises(ValueError, match=r"(?i)exclude"):
        AutoPeftModelForCausalLM.from_pretrained(adapter)
    adapted = load_with_adapter(load_whole(name, base_of(name)), adapter)
    assert (logits_of(AutoModelForImageTextToText.from_pretrained(adapter)) - logits_of(adapted)).abs().max() < 1e-4


@pytest.mark.parametrize("merged", [False, True])
def test_the_card_of_a_multimodal_result_loads_it_in_the_published_class(tmp_path, base_of, monkeypatch, merged):
    order = Bench(tmp_path, base_of("qwen3_5"), "sft", None, *SHORT, "train.steps=1").train().order
    card = model_card(order.task, Heartbeat(at=utc_now()), 0, 1)
    expected = logits_of(load_with_adapter(load_whole("qwen3_5", base_of("qwen3_5")), order.result))
    monkeypatch.chdir(merged_into(base_of("qwen3_5"), order.result, tmp_path / "merged") if merged else order.result)
    code = re.search(r"```python\n(.*?)messages =", as_merged(card) if merged else card, re.DOTALL)[1]
    names = {}
    exec(code, names)
    assert type(names["model"]) is published_class("qwen3_5")
    assert (logits_of(names["model"]) - expected).abs().max() < 1e-4


def test_targets_by_name_leave_the_towers_layers_of_that_name_alone(tmp_path, base_of):
    trained = Bench(tmp_path, base_of("gemma4"), "sft", None, *SHORT, "lora.targets=q_proj").train()
    assert len(trained.weights) == 2 * 4
    assert all("language_model" in key for key in trained.weights)


@pytest.mark.parametrize(
    ("name", "targets"),
    [("qwen3_5", "all-linear"), ("llama4", ["q_proj"]), ("gemma3", "all-linear"), ("glm4_moe", "all-linear")],
)
def test_an_adapter_made_with_automodel_and_pefts_targets_merges_and_trains_further(tmp_path, base_of, name, targets):
    """Earlier releases made theirs so: on a text-only class, or with adapters on a tower, a router and the experts."""
    import torch
    from peft import LoraConfig, get_peft_model, load_peft_weights
    from transformers import AutoModelForCausalLM

    base, adapter = base_of(name), tmp_path / "adapter"
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    earlier = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    earlier.save_pretrained(adapter)
    merged = merged_into(base, adapter, tmp_path / "merged")
    assert changed_tensors(name, base, merged)
    assert (logits_of(load_whole(name, merged)) - logits_of(earlier)).abs().max() < 1e-4
    further = Bench(tmp_path, adapter, "dpo", None, *SHORT, "train.learning_rate=1e-9", UNBALANCED).train()
    assert len(further.weights) == len(load_peft_weights(str(adapter)))
    assert further.history("loss")[1] == pytest.approx(0.6931, abs=1e-4), "the adapter is its own reference"
    adapted = load_with_adapter(load_whole(name, base), further.order.result)
    assert (logits_of(adapted) - logits_of(earlier)).abs().max() < 1e-3


def test_dpo_goes_on_from_an_adapter_on_shared_and_routed_experts(tmp_path, base_of):
    first = Bench(tmp_path / "sft", base_of("glm4_moe"), "sft", None, *SHORT, "lora.targets=all-linear,experts").train()
    bench = Bench(tmp_path / "dpo", first.order.result, "dpo", None, *SHORT, UNBALANCED)
    second = bench.train()
    assert "experts" in bench.workload.job.lora.targets
    assert second.history("loss")[1] == pytest.approx(0.6931, abs=1e-4), "the adapter is its own reference"
    assert second.distance(first) > 0
    load_with_adapter(load_whole("glm4_moe", base_of("glm4_moe")), second.order.result)


def test_an_adapter_of_another_model_is_not_merged_in_part(tmp_path, base_of):
    adapter = Bench(tmp_path, base_of("qwen3_5"), "sft", None, *SHORT).train().order.result
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"target_modules": ["up_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="does not fit Qwen3VLForConditionalGeneration, which has no place for"):
        merged_into(base_of("qwen3_vl"), adapter, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize(("name", "tuning"), [("granitemoehybrid", "lora"), ("nemotron_h", "qlora")])
def test_mambas_fused_kernel_is_kept_from_an_adapted_or_quantized_projection(
    tmp_path, base_of, monkeypatch, name, tuning
):
    calls = []
    # Without a GPU this function returns None, on which the mixer goes on step by step.
    kernel = f"transformers.models.{name}.modeling_{name}.mamba2_split_conv1d_scan_combined"
    monkeypatch.setattr(kernel, lambda *_, **__: calls.append(1))
    Bench(tmp_path / "adapter", base_of(name), "sft", None, "train.steps=1", tuning=tuning).train()
    assert not calls
    Bench(tmp_path / "full", base_of(name), "sft", None, "train.steps=1", tuning="full").train()
    assert calls


@pytest.mark.parametrize(
    ("stored_as", "tuning"), [*product(QUANTIZED, ["lora", "qlora"]), ("MXFP4", "full"), ("FP8 in blocks", "full")]
)
def test_mxfp4_and_fp8_train_as_their_dequantized_weights_do(tmp_path, base_of, stored_as, tuning):
    from transformers import FineGrainedFP8Config, Mxfp4Config

    name, method, block = QUANTIZED[stored_as]
    base = store_quantized(build_family(name, tmp_path / "base"), method, block)
    dequantizing = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}[method](dequantize=True)
    dequantized = published_class(name).from_pretrained(base, quantization_config=dequantizing)
    plain = build_family(name, tmp_path / "plain")
    dequantized.save_pretrained(plain)
    trained, on_plain = (
        Bench(tmp_path / f"on-{model.name}", model, "sft", None, *SHORT, tuning=tuning).train()
        for model in (base, plain)
    )
    assert trained.history("loss") == on_plain.history("loss")
    result = trained.order.result
    if tuning != "full":
        adapted = logits_of(load_with_adapter(dequantized, result))
        result = merged_into(base, result, tmp_path / "merged")
        assert (logits_of(load_whole(name, result)) - adapted).abs().max() < 1e-4
    assert changed_tensors(name, base_of(name), result)
    assert "quantization_config" not in (result / "config.json").read_text()


def test_fp8_is_dequantized_where_a_matrix_ends_within_a_block(tmp_path):
    from orchestrator_training.trainer.stored import StoredWeights

    base = store_quantized(build_family("glm4_moe", tmp_path), "fp8", [48, 48])
    name, stored = "model.layers.0.self_attn.q_proj.weight", stored_tensors(base)
    weight = StoredWeights(str(base), None)[name]
    for row, column in ((47, 47), (47, 48), (63, 0), (63, 63)):
        scale = stored[f"{name}_scale_inv"][row // 48, column // 48]
        assert weight[row, column] == stored[name][row, column].float() * scale


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_from_bitsandbytes_trains_as_it_is_and_is_merged_unquantized(tmp_path, tiny_model, bits):
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    base = tmp_path / "base"
    quantizing = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=quantizing).save_pretrained(base)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(base)
    bench = Bench(tmp_path, base, "sft", None, *SHORT, tuning="qlora")
    assert bench.workload.job.quantization == {4: "nf4", 8: "int8"}[bits]
    adapter = train_through_a_preemption(bench)
    merged = merged_into(base, adapter, tmp_path / "merged")
    assert stored_tensors(merged).keys() == stored_tensors(tiny_model).keys()
    adapted = load_with_adapter(AutoModelForCausalLM.from_pretrained(base).dequantize(), adapter)
    assert (logits_of(AutoModelForCausalLM.from_pretrained(merged)) - logits_of(adapted)).abs().max() < 1e-4
