"""TRL's real GRPO trainer, with a fake of vLLM."""

import os
import sys
from unittest.mock import patch

import pytest

from tests.support.training import Bench


@pytest.fixture
def engines(monkeypatch):
    """The engines that have been started."""
    from trl.generation import vllm_generation

    from tests.fakes import vllm

    started = []
    start = vllm.LLM

    def start_and_remember(**settings):
        started.append(start(**settings))
        return started[-1]

    monkeypatch.setattr(vllm, "LLM", start_and_remember)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    for name in ("LLM", "SamplingParams"):
        monkeypatch.setattr(vllm_generation, name, getattr(vllm, name), raising=False)
    with patch.dict(os.environ):  # TRL sets the variables of a rank.
        yield started


def test_vllm_gets_the_pinned_revision_and_the_attempts_precision(tmp_path, tiny_model, engines):
    from accelerate.state import AcceleratorState

    from orchestrator_training.trainer.building import build_trainer

    spec = Bench(tmp_path, tiny_model, "grpo").prepared(vllm=True, precision="bf16").spec
    AcceleratorState._reset_state(reset_partial_state=True)
    _, scorer = build_trainer(spec.but(task=spec.task.but(revision="a" * 40)), print)
    (engine,) = engines
    assert (engine.revision, engine.dtype) == ("a" * 40, "bfloat16")
    assert "reward" in scorer.measure(0, (), with_samples=True).scored.scores


@pytest.mark.parametrize("settings", [(), ("tuning=full",), ("train.args.top_k=20",)])
def test_vllm_scores_the_trained_weights_as_transformers_does(tmp_path, tiny_model, engines, settings):
    from transformers import GenerationMixin

    bench = Bench(tmp_path, tiny_model, "grpo", None, "train.steps=8", "data.holdout=0.4", *settings)
    with patch.object(GenerationMixin, "generate", side_effect=AssertionError("vLLM should have generated")):
        trained = bench.train(vllm=True)
    before, after = trained.scores
    assert before != after
    # A checkpoint of the last step leaves only the evaluation to do.
    assert bench.train(trained).scores[1] == after
    assert bench.train(stop_at=1).of_kind("evaluated")[0].scores == before


def test_training_goes_on_sampling_after_an_evaluation_and_both_stop_at_our_end_token(tmp_path, tiny_model, engines):
    from transformers import AutoTokenizer

    Bench(tmp_path, tiny_model, "grpo", None, "train.steps=2", "evaluation.every=1").train(vllm=True)
    (engine,) = engines
    assert [request.temperature for request in engine.requests] == [0, 1, 0, 1, 0]
    end = AutoTokenizer.from_pretrained(tiny_model).eos_token_id
    assert all(end in request.stop_token_ids for request in engine.requests)


def test_a_resumed_attempt_gives_vllm_the_checkpoints_weights(tmp_path, tiny_model, engines):
    bench = Bench(tmp_path, tiny_model, "grpo", None, "train.steps=6")
    whole = bench.train(vllm=True)
    resumed = bench.train(bench.train(stop_at=3, vllm=True), vllm=True)
    assert (resumed.steps, resumed.distance(whole)) == ([4, 5, 6], 0)


@pytest.mark.parametrize("lora", ["{dora: true}", "{rslora: true, rank: 4}", "{train_fully: [lm_head, norm]}"])
def test_vllm_holds_all_that_an_adapter_has_trained(tmp_path, tiny_model, engines, lora):
    import torch
    from peft import AutoPeftModelForCausalLM

    adapter = Bench(tmp_path, tiny_model, "grpo", None, "train.steps=3", f"lora={lora}").train(vllm=True).order.result
    ids = torch.tensor([[4, 7, 9]])
    trained = AutoPeftModelForCausalLM.from_pretrained(adapter)
    logits = trained(ids).logits
    with trained.disable_adapter():
        assert (engines[0].copy(ids).logits - logits).abs().max() < 1e-4 < (trained(ids).logits - logits).abs().max()
