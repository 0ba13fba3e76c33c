"""`try`, `chat`, `eval` and `fetch --best`, with the real command, controller, agent and trainer on a tiny model."""

import json

import pytest

import orchestrator
from orchestrator.market.settings import save_settings
from tests.support.harness import needs_harness, use_harness, write_tasks
from tests.support.jobs import ROWS, write_job, write_rows
from tests.support.processes import orchestrate, orchestrate_json

pytestmark = pytest.mark.training

JOB = """\
name: tiny
train: {steps: 24, batch_size: 4, max_length: 32, learning_rate: 1e-2}
evaluation: {every: 4, scorers: [scorers.py:starts_right]}
checkpoint: {every: 4 steps}
resources: {providers: local}
output: {dir: out}
"""
SCORERS = """\
def starts_right(completions, answer):
    return [float(text.split()[:2] == right.split()[:2]) for text, right in zip(completions, answer)]

same_again = lambda completions, answer: starts_right(completions, answer)
"""


@pytest.fixture
def job(tmp_path, tiny_model):
    (tmp_path / "scorers.py").write_text(SCORERS)
    return write_job(tmp_path, JOB, model=tiny_model)


@needs_harness
def test_a_run_is_shown_tried_scored_and_fetched_at_its_best(job, tmp_path, monkeypatch):
    write_rows(
        tmp_path / "held.jsonl", [{"prompt": f"what follows {n} then ?", "completion": "it is ? ?"} for n in (2, 3)]
    )
    settings = ["--set", "data.eval=held.jsonl", "--set", "data.decontaminate=no"]
    run = orchestrate_json("launch", job, *settings, "--preempt-at", 14)
    assert (run["scores"]["starts_right"]["base"], run["scores"]["starts_right"]["tuned"]) == (0, 1)
    shown = orchestrate("status", "tiny").stdout
    assert "Held-out starts right" in shown
    assert "95% intervals: 0 to 0.658, 0.342 to 1" in shown
    assert f"{run['best_step']}, and not the last" in shown
    for text in (shown, orchestrate("report", "tiny", "--format", "html").stdout):
        assert all(answer["prompt"] in text and answer["tuned"] in text for answer in run["answers"])
    assert len(run["answers"]) == 2
    assert "what follows" not in (tmp_path / "out" / "README.md").read_text()

    # This computer gives the answers that the machine gave, for a typed prompt as for a row.
    first = run["answers"][0]
    tried = orchestrate_json("try", "tiny", first["prompt"], "--file", tmp_path / "held.jsonl", "--max-tokens", 32)
    assert tried["answers"][0] == first | {"expected": None}
    assert sorted(tried["answers"][1:], key=str) == sorted(run["answers"], key=str)

    best = orchestrate_json("fetch", "tiny", "--best")
    assert (best["step"], best["dir"]) == (run["best_step"], str(tmp_path / f"out-step-{run['best_step']}"))
    orchestrate("fetch", "tiny", "--step", 20, "--to", tmp_path / "late")
    weights = {(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("out", best["dir"], "late")}
    assert len(weights) == 3

    use_harness(monkeypatch, tmp_path)
    write_tasks(tmp_path / "tasks")
    asked = ["--scorer", "scorers.py:same_again", "--task", "tasks/next.yaml"]
    scores = orchestrate_json("eval", "tiny", *asked, cwd=tmp_path)["scores"]
    assert scores["same_again"] == scores["starts_right"]
    assert (scores["next"]["base"], scores["next"]["tuned"]) == (0, 1)
    assert orchestrate_json("eval", "tiny") == {"id": run["id"], "scores": scores, "measured_by": None}
    assert [(row.id, row.score) for row in orchestrator.compare(metric="next").runs] == [(run["id"], 1)]


def test_a_fully_tuned_model_holds_a_conversation_with_the_system_prompt_of_its_rows(job, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    system = {"role": "system", "content": "then then"}
    write_rows(tmp_path / "rows.jsonl", [row | {"system": system["content"]} for row in ROWS])
    orchestrate("launch", job, "--set", "tuning=full", "--set", "evaluation={}")
    with orchestrator.chat("tiny", max_tokens=6) as model:
        replies = [model.say(text) for text in ("what follows 3 ?", "then ?")]
        turns = [system, *model.turns]
    tuned, tokenizer = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    for reply, end in zip(replies, (2, 4), strict=True):
        ids = tokenizer.apply_chat_template(turns[:end], add_generation_prompt=True, return_tensors="pt").input_ids
        written = tuned.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert reply == tokenizer.decode(written, skip_special_tokens=True)
    assert json.loads(orchestrate("eval", "tiny", "--scorer", "exact_match", "--rehearse", "--json").stdout)[
        "measured_by"
    ]

    # It is asked in the same way once its rows have expired.
    save_settings({"keep_for": "1s"})
    orchestrate("gc", "--yes")
    assert orchestrator.status("tiny").expired_at
    with orchestrator.chat("tiny", max_tokens=6) as model:
        assert [model.say(text) for text in ("what follows 3 ?", "then ?")] == replies
