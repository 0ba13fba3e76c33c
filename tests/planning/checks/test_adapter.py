import pytest

import orchestrator
from tests.support.jobs import write_job

TIED = "Qwen/Qwen2.5-0.5B-Instruct"
UNTIED = "Qwen/Qwen2.5-7B-Instruct"
EXPERTS = "Qwen/Qwen3-30B-A3B"
VLLM = "grpo={rewards: json, vllm: true, max_completion_length: 512}"


def errors(folder, model, *settings):
    return orchestrator.check(write_job(folder, model=model), settings).errors


@pytest.mark.parametrize(
    ("model", "settings", "key", "fix"),
    [
        (TIED, ["lora.train_fully=input_layer_norm"], "lora.train_fully", "did you mean input_layernorm?"),
        (TIED, ["lora.train_fully=layers.24"], "lora.train_fully", "choose from"),
        (TIED, ["lora.train_fully=layers.23", "tuning=qlora"], "lora.train_fully", "tuning: lora"),
        (TIED, ["lora.train_fully=mlp", "engine=unsloth"], "lora.train_fully", "engine: trl"),
        (TIED, ["lora.dora=true", "tuning=full"], "lora.dora", "remove it"),
        (TIED, ["lora.dora=true", "tuning=qlora", "quantization=int8"], "lora.dora", "nf4"),
        (TIED, ["lora.dora=true", "engine=unsloth", VLLM], "grpo.vllm", "auto"),
        (TIED, ["lora.train_fully=norm", "engine=unsloth", VLLM], "grpo.vllm", "auto"),
        (TIED, ["lora.train_fully=lm_head", VLLM], "grpo.vllm", "auto"),
        (TIED, ["lora.targets=embed_tokens", VLLM], "grpo.vllm", "auto"),
        (EXPERTS, ["lora={dora: true, targets: [experts]}"], "lora.dora", "all-linear"),
        (EXPERTS, ["lora={dropout: 0.1, targets: [down_proj]}"], "lora.dropout", "all-linear"),
        (EXPERTS, ["lora.targets=q_proj,up_proj"], "lora.targets", "both"),
        (EXPERTS, ["lora.targets=q_proj,lm_head"], "lora.targets", "lora.train_fully"),
    ],
)
def test_an_adapter_that_cannot_be_trained_is_an_error_with_a_fix(tmp_path, model, settings, key, fix):
    (finding,) = errors(tmp_path, model, *settings)
    assert (finding.key, fix in finding.fix) == (key, True), finding


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (TIED, ["lora.train_fully=model.norm,layers.23,self_attn.o_proj"]),
        (TIED, ["lora={dora: true, train_fully: [lm_head, input_layernorm]}", "tuning=qlora", "engine=unsloth"]),
        (TIED, ["lora={dora: true, rslora: true, train_fully: [lm_head, embed_tokens]}", VLLM]),
        (UNTIED, ["lora.train_fully=lm_head", VLLM]),
        (EXPERTS, ["lora={dora: true, dropout: 0.1, train_fully: [gate]}", "tuning=qlora"]),
    ],
)
def test_one_that_can_passes(tmp_path, model, settings):
    assert errors(tmp_path, model, *settings) == []
