import re

import pytest

from orchestrator.results.card import as_merged, model_card
from orchestrator.store.records import Heartbeat, utc_now
from tests.support.training import Bench


def follow(card, folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", card)), {})


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_the_cards_code_loads_the_result_and_gives_vllm_a_whole_model(
    tmp_path, tiny_model, tuning, monkeypatch, capsys
):
    order = Bench(tmp_path, tiny_model, "sft", None, "train.steps=1", tuning=tuning).train().order
    card = model_card(order.task, Heartbeat(at=utc_now()), 0, 1)
    follow(card, order.result, monkeypatch)
    assert "<assistant>" in capsys.readouterr().out
    served = order.result / re.findall(r"vllm serve (\S+)", card)[0]
    assert {"config.json", "chat_template.jinja", "generation_config.json"} <= {path.name for path in served.iterdir()}
    assert "orchestrate export gguf r --to gguf\nllama-server --jinja --model gguf/model-q4_k_m.gguf" in card
    assert ("Peft" in card, "Peft" in as_merged(card)) == (tuning == "lora", False)


def test_the_card_does_not_claim_that_a_tasks_questions_were_held_out(tmp_path, tiny_model):
    task = Bench(tmp_path, tiny_model).prepared().spec.task
    heartbeat = Heartbeat(at=utc_now(), scores_before={"gsm8k": 0.1}, scores_after={"gsm8k": 0.2})
    card = model_card(task.but(job=task.job.changed("evaluation.tasks", ("gsm8k",))), heartbeat, 0, 1)
    assert "may be in the training data. Each was scored on at most its first 200." in card
