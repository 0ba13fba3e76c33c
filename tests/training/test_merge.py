import pytest

from tests.support.training import Bench


@pytest.mark.parametrize(("targets", "by_shards"), [("all-linear", True), ("embed_tokens,q_proj", False)])
def test_a_merged_model_answers_as_the_adapter_does(tmp_path, tiny_model, monkeypatch, targets, by_shards):
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    from orchestrator_training.trainer import merge, stored

    adapter = Bench(tmp_path, tiny_model, "sft", None, f"lora.targets={targets}").train().order.result
    monkeypatch.setattr(stored, "SHARD_BYTES", 30_000)
    merge.merge(str(tiny_model), None, adapter, tmp_path / "merged", {})
    assert (tmp_path / "merged" / "model-00002.safetensors").exists() == by_shards
    models = (AutoModelForCausalLM.from_pretrained(each) for each in (tiny_model, tmp_path / "merged"))
    base, merged, adapted = (
        model(torch.tensor([[4, 7, 9]])).logits
        for model in (*models, AutoPeftModelForCausalLM.from_pretrained(adapter))
    )
    assert (merged - adapted).abs().max() < 1e-4 < (merged - base).abs().max()
