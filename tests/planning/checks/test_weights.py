import json
import shutil

import pytest

import orchestrator
from orchestrator.job.load import load_job
from orchestrator.model.lookup import find_model
from orchestrator.model.quantization import read_quantized
from tests.support.jobs import write_job

AWQ = {"quant_method": "awq", "bits": 4}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}
CARD = "---\nlicense: mit\nbase_model:\n- acme/whole\n---\n# Card\n"
GRPO = "grpo={rewards: exact_match, generations: 8, vllm: true}"


@pytest.fixture
def stored_as(tmp_path, tiny_model):
    def write(settings):
        folder = shutil.copytree(tiny_model, tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
        (folder / "README.md").write_text(CARD)
        return write_job(tmp_path, model=folder)

    return write


def findings_on_storage(job, *settings):
    return [finding for finding in orchestrator.check(job, settings).findings if "quantized" in finding.message]


@pytest.mark.parametrize("tuning", ["lora", "qlora", "full"])
@pytest.mark.parametrize("method", ["awq", "gptq", "compressed-tensors"])
def test_a_format_that_cannot_be_trained_is_refused_with_the_model_that_its_card_names(stored_as, method, tuning):
    (finding,) = findings_on_storage(stored_as({"quant_method": method}), f"tuning={tuning}")
    assert (finding.severity, finding.key) == ("error", "model")
    assert method in finding.message
    assert "acme/whole" in finding.fix


@pytest.mark.parametrize(
    ("stored", "settings", "found"),
    [
        (NF4, ["tuning=full"], [("error", "model")]),
        (NF4, ["tuning=qlora"], []),
        ({"load_in_8bit": True}, ["tuning=lora"], []),
        ({"quant_method": "fp8"}, ["tuning=full"], []),
        ({"quant_method": "mxfp4"}, ["tuning=qlora"], []),
        ({"quant_method": "fp8"}, [GRPO], [("error", "grpo.vllm")]),
        ({"quant_method": "mxfp4"}, ["engine=unsloth"], [("error", "model")]),
        (AWQ, ["setup=pip install gptqmodel"], [("warning", "model")]),
        (AWQ, ["setup=pip install gptqmodel", "tuning=qlora"], [("error", "model")]),
    ],
)
def test_a_quantized_model_is_refused_only_where_it_would_not_train(stored_as, stored, settings, found):
    findings = findings_on_storage(stored_as(stored), *settings)
    assert [(finding.severity, finding.key) for finding in findings] == found


@pytest.mark.parametrize(
    "card",
    [
        "# No front matter\nbase_model: acme/whole\n",
        "---\nbase_model: [acme/one, acme/two]\n---\n",
        "---\nbase_model: acme/whole\nbase_model_relation: finetune\n---\n",
        "---\nbase_model: /home/someone/model\n---\n",
        "---\nbase_model: [\n---\n",
    ],
)
def test_no_model_is_named_unless_the_card_names_one(tmp_path, card):
    (tmp_path / "README.md").write_text(card)
    assert read_quantized({"quantization_config": AWQ}, tmp_path / "README.md").made_from is None


@pytest.mark.parametrize(("has_card", "made_from"), [(True, "acme/whole"), (False, None)])
def test_the_card_of_a_model_on_the_hub_is_read_at_its_commit(tmp_path, stored_as, monkeypatch, has_card, made_from):
    def download(_repository, name, revision):
        if name == "README.md":
            assert revision == "model"
            return str(card.resolve(strict=True))
        return str(tmp_path / "model" / name)

    job = stored_as(AWQ)
    card = (tmp_path / "model" / "README.md").rename(tmp_path / "on-the-hub.md")
    if not has_card:
        card.unlink()
    monkeypatch.delenv("ORCHESTRATE_OFFLINE")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert find_model(load_job(job, ["model=acme/whole-AWQ"])).quantization.made_from == made_from


def test_experts_are_a_target_only_of_a_model_that_has_them(tmp_path, tiny_model):
    checked = orchestrator.check(write_job(tmp_path, model=tiny_model), ["lora.targets=all-linear,experts"])
    (finding,) = checked.findings
    assert (finding.severity, finding.key, finding.fix) == ("error", "lora.targets", "remove it")
