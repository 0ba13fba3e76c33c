import json

import httpx2
import huggingface_hub
import pytest

import orchestrator
from orchestrator.job.load import load_job
from orchestrator.model.lookup import find_model, known_configs
from tests.support.jobs import SMALL_MODEL, mistakes_of, shape_of, write_job


@pytest.mark.parametrize(
    ("hub_id", "published"),
    [
        ("meta-llama/Llama-2-7b-hf", 6_738_415_616),
        ("meta-llama/Llama-3.1-70B", 70_553_706_496),
        ("meta-llama/Llama-3.2-1B", 1_235_814_400),
        ("mistralai/Mistral-7B-v0.3", 7_248_023_552),
        ("mistralai/Mixtral-8x7B-v0.1", 46_702_792_704),
        ("Qwen/Qwen2.5-3B", 3_085_938_688),
        ("Qwen/Qwen3-0.6B", 596_049_920),
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624),
        ("google/gemma-2-9b", 9_241_705_984),
        ("microsoft/Phi-3-mini-4k-instruct", 3_821_079_552),
        (SMALL_MODEL, 134_515_008),
    ],
)
def test_parameter_counts_equal_the_published_ones(hub_id, published):
    assert shape_of(hub_id).parameters == published


def find(folder, model):
    return find_model(load_job(write_job(folder, model=model)))


def test_an_unknown_architecture_is_a_labelled_estimate(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shape = find(tmp_path, ".").shape
    assert not shape.exact
    assert shape.parameters == pytest.approx(124e6, rel=0.02)


def test_a_model_from_the_hub_is_pinned_to_its_commit(tmp_path, monkeypatch):
    config = tmp_path / "snapshots" / ("c0ffee" * 6) / "config.json"
    config.parent.mkdir(parents=True)
    config.write_text(json.dumps(known_configs()[SMALL_MODEL]))
    monkeypatch.delenv("ORCHESTRATE_OFFLINE")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo_id, filename, revision: str(config))
    model = find(tmp_path, "https://huggingface.co/acme/small")
    assert (model.name, model.revision, model.source, model.needs_token) == ("acme/small", "c0ffee" * 6, "hub", False)


def test_an_adapter_stands_for_its_base_at_the_revision_that_it_was_trained_on(tmp_path):
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": SMALL_MODEL,
        "revision": "c0ffee",
        "r": 8,
        "lora_alpha": 8,
    }
    (tmp_path / "sft").mkdir()
    (tmp_path / "sft" / "adapter_config.json").write_text(json.dumps(config))
    job = write_job(tmp_path, model="sft")
    plan = orchestrator.plan(job)
    assert (plan.model, plan.revision, find(tmp_path, "sft").name) == (str(tmp_path / "sft"), "c0ffee", SMALL_MODEL)
    assert plan.ledger == orchestrator.plan(job, [f"model={SMALL_MODEL}", "lora.rank=8"]).ledger
    assert mistakes_of(orchestrator.plan, job, ["lora.rank=16"])[0].key == "lora.rank"


def test_with_the_hub_down_a_popular_model_is_still_sized(tmp_path, monkeypatch):
    def down(repo_id, filename, revision):
        raise httpx2.ConnectError("no route")

    monkeypatch.delenv("ORCHESTRATE_OFFLINE")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", down)
    assert find(tmp_path, "qwen/qwen2.5-7b").source == "bundled"
    assert "no route" in mistakes_of(find, tmp_path, "acme/other")[0].problem


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ("Qwen/Qwen2.5-3B-Instrct", "did you mean Qwen/Qwen2.5-3B-Instruct?"),
        ("./a/b/c", "neither"),
        (".", "config.json"),
    ],
)
def test_a_model_that_is_not_found_is_blamed_on_its_line(tmp_path, model, said):
    (mistake,) = mistakes_of(find, tmp_path, model)
    assert mistake.line == 1
    assert said in str(mistake)
