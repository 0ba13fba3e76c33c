import io
import json

import pytest
from rich.console import Console

import orchestrator
from orchestrator.cli.views.plans import show_ledger
from orchestrator.market.accounts import Accounts
from tests.support.jobs import write_job


@pytest.fixture
def job(tmp_path):
    path = write_job(tmp_path, "train: {steps: 10}", model="meta-llama/Llama-3.1-8B")
    return str(path)


@pytest.mark.parametrize(
    "settings",
    [
        ["train.activation_checkpointing=false", "train.max_length=8192", "train.micro_batch=2"],
        ["tuning=full"],
        ["tuning=full", "resources.gpu_count=2", "resources.parallel=fsdp"],
        ["tuning=full", "resources.gpu_count=2", "resources.parallel=ddp"],
        ["method=grpo", "train.batch_size=64", "grpo.max_completion_length=2048"],
        ["method=grpo", "grpo.vllm=true", "tuning=qlora"],
    ],
)
def test_each_remedy_saves_what_it_says_and_unlocks_what_the_plan_then_finds(job, settings):
    ledger = orchestrator.ledger(job, settings)
    assert ledger.remedies
    for remedy in ledger.remedies:
        after = orchestrator.ledger(job, [*settings, remedy.setting])
        assert after.required_gib == remedy.required_gib
        assert remedy.saves_gib == pytest.approx(ledger.required_gib - after.required_gib, abs=0.02)
        if remedy.unlocks:
            best = orchestrator.plan(job, [*settings, remedy.setting, "resources.objective=hourly"]).candidates[0]
            assert best.usd_per_hour == remedy.unlocks.usd_per_hour
            assert ledger.cheapest is None or best.usd_per_hour < ledger.cheapest.usd_per_hour
        elif after.cheapest:
            assert after.cheapest.usd_per_hour >= ledger.cheapest.usd_per_hour


def test_remedies_for_the_dominant_term_lead_and_of_those_the_ones_that_keep_the_result(job):
    ledger = orchestrator.ledger(job, ["train.activation_checkpointing=false", "train.max_length=8192"])
    assert ledger.dominant == "activations"
    first = ledger.remedies[0]
    assert (first.setting, first.changes_result) == ("train.activation_checkpointing=true", False)
    moves = [remedy.moves_dominant for remedy in ledger.remedies]
    assert moves == sorted(moves, reverse=True) != [True] * len(moves)


def test_the_unlocked_offer_is_named_without_data_and_without_asking_a_provider(job, monkeypatch):
    asked = []
    monkeypatch.delenv("ORCHESTRATE_OFFLINE")
    monkeypatch.setattr("orchestrator.model.lookup.offline", lambda: True)
    for provider in Accounts().providers(["aws", "runpod", "machine.dev"]).values():
        monkeypatch.setattr(type(provider), "offers", lambda self: asked.append(self))
    ledger = orchestrator.ledger(job, ["data.train=later.jsonl"])
    first = json.loads(ledger.model_dump_json())["remedies"][0]
    assert (first["setting"], first["unlocks"]["gpu"], asked) == ("tuning=qlora", "T4", [])
    text = io.StringIO()
    show_ledger(Console(file=text, width=200), ledger)
    assert f"unlocks {ledger.remedies[0].unlocks.label}" in text.getvalue()
