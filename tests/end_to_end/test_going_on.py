"""Pipelines, and runs that go on from others, with the real command, controller, agent and trainer."""

import json

import pytest

import orchestrator
from orchestrator.state.database import Database
from tests.support.jobs import ROWS, write_job, write_rows, write_script
from tests.support.processes import orchestrate, orchestrate_json
from tests.support.training import PAIRS, REWARDS, Bench

pytestmark = pytest.mark.training

PIPELINE = """\
name: tiny
lora: {rank: 4}
train: {steps: 6, batch_size: 4, micro_batch: 2, max_length: 32, learning_rate: 1e-2}
limits: {budget: 5, deadline: 6h}
output: {dir: out}
gate: {metrics: [loss]}
stages:
  - {name: sft}
  - {name: dpo, data: {train: pairs.jsonl}, train: {steps: 5}}
"""
LOCAL = """\
name: tiny
lora: {rank: 4}
train: {steps: 4, batch_size: 4, micro_batch: 2, max_length: 32, learning_rate: 1e-2, warmup: 0}
resources: {providers: local}
output: {dir: out}
"""


def history(run):
    return [(attempt["resumed_from"], attempt["last_step"], attempt["end_reason"]) for attempt in run["attempts"]]


def weights_in(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


def test_sft_then_dpo_go_through_preemptions_under_one_budget(tmp_path, tiny_model):
    job = write_job(tmp_path, PIPELINE, model=tiny_model)
    write_rows(tmp_path / "pairs.jsonl", PAIRS)
    pipeline = orchestrate_json("launch", job, "--rehearse", "--preempt-at", 3)
    sft, dpo = pipeline["stages"]
    assert (pipeline["state"], sft["name"], dpo["name"], dpo["starts_from"]) == ("succeeded", "sft", "dpo", sft["id"])
    assert history(sft) == [(0, 3, "preempted"), (3, 6, "succeeded")]
    assert history(dpo) == [(0, 3, "preempted"), (3, 5, "succeeded")]
    assert 0 < pipeline["usd"] == pytest.approx(sft["usd"] + dpo["usd"])
    assert dpo["scores_after"]["loss"] < dpo["scores_before"]["loss"]
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tiny_model
    )

    # The same as by hand: DPO without a preemption, on the first stage's folder.
    orchestrator.fetch(sft["id"], tmp_path / "sft")
    settings = ["stage=dpo", "model=sft", "output.dir=by-hand", "resources.providers=local"]
    orchestrate("launch", job, *(word for setting in settings for word in ("--set", setting)))
    assert weights_in(tmp_path / "by-hand") == weights_in(tmp_path / "out") != weights_in(tmp_path / "sft")


def test_an_adapter_on_a_fully_tuned_run_is_delivered_with_those_weights(tmp_path, tiny_model):
    from safetensors.torch import load_file

    job = write_job(tmp_path, LOCAL, model=tiny_model)
    full = orchestrate_json("launch", job, "--set", "tuning=full", "--set", "output.dir=full")
    adapted = orchestrate_json("launch", job, "--set", f"model={full['id']}")
    assert adapted["eval_loss_before"] == pytest.approx(full["eval_loss_after"], rel=1e-5)
    (merged,) = (tmp_path / "out").glob("model*.safetensors")
    tuned = load_file(tmp_path / "full" / "model.safetensors")
    assert load_file(merged)["model.norm.weight"].equal(tuned["model.norm.weight"])
    refusal = orchestrate("resume", full["id"], "--set", "train.steps=8", expect=2).stderr
    assert "checkpoint.keep_optimizer: true" in refusal


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_run_that_is_trained_further_ends_like_one_that_was_longer_from_the_start(tmp_path, tiny_model, method):
    from safetensors.torch import load_file

    job = write_job(tmp_path, LOCAL, model=tiny_model, rows=ROWS if method == "sft" else PAIRS)
    constant = "train.args.lr_scheduler_type=constant"
    first = orchestrate_json("launch", job, "--set", constant)
    (tmp_path / "rows.jsonl").unlink()
    further = orchestrate_json("resume", first["id"], "--set", "train.epochs=1.5")
    assert (further["starts_from"], history(further)) == (first["id"], [(4, 9, "succeeded")])
    assert further["scores_before"] == first["scores_before"]
    assert orchestrator.status(first["id"]).state == "succeeded"

    settings = (constant, "train.steps=9", "train.warmup=0", "lora.rank=4", "train.micro_batch=2")
    bench = Bench(tmp_path / "longer", tiny_model, method, None, *settings)
    terms = Database().get(further["id"]).latest.assignment.model_dump(exclude={"attempt", "resume", "every"})
    longer = bench.train(**terms).weights
    ours = load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert all(ours[name].equal(longer[name]) for name in longer)


def test_further_steps_follow_the_longer_schedule_and_not_the_rate_of_zero_at_which_the_run_ended(tmp_path, tiny_model):
    first = orchestrate_json("launch", write_job(tmp_path, LOCAL, model=tiny_model))
    further = orchestrate_json("resume", first["id"], "--set", "train.steps=8")
    rates = [entry["learning_rate"] for entry in orchestrator.metrics(further["id"]) if "learning_rate" in entry]
    assert rates == pytest.approx([0.005, 0.00375, 0.0025, 0.00125])


def test_a_reward_that_crashed_is_named_by_its_line_and_mended_without_losing_steps(tmp_path, tiny_model):
    broken = REWARDS.replace("    return", "    1 / (4 - trainer_state.global_step)\n    return")
    broken = broken.replace("completions, **_", "completions, trainer_state, **_")
    (tmp_path / "rewards.py").write_text(broken)
    grpo = (
        "grpo: {rewards: [rewards.py:says_is], generations: 2, max_completion_length: 4}\ncheckpoint: {every: 2 steps}"
    )
    text = LOCAL.replace("steps: 4", "steps: 6, args: {mask_truncated_completions: false}") + grpo
    run = orchestrate_json("launch", write_job(tmp_path, text, model=tiny_model), expect=1)
    why = orchestrate_json("why", run["id"])
    assert (why["file"], why["line"], why["saved_step"]) == ("rewards.py", 2, 4)
    assert why["command"] == f"orchestrate resume {run['id']} --new-code"

    (tmp_path / "rewards.py").write_text(REWARDS)
    assert "--new-code" in orchestrate("resume", run["id"], expect=2).stderr
    resumed = orchestrate_json("resume", run["id"], "--new-code")
    assert history(resumed) == [(0, 4, "user_error"), (4, 6, "succeeded")]
    (recorded,) = (event["text"] for event in resumed["events"] if event["kind"] == "code_replaced")
    assert recorded == "After step 4 the run has new code, with changes to rewards.py."


def test_a_script_can_be_given_the_module_that_it_lacked(tmp_path):
    job = write_script(tmp_path, "import os\nimport helper\nhelper.save(os.environ['ORCHESTRATE_OUTPUT_DIR'])\n")
    run = orchestrate_json("launch", job, expect=1)
    assert "It was raised at train.py:2" in orchestrate("why", run["id"]).stdout
    (tmp_path / "helper.py").write_text("def save(folder):\n    open(f'{folder}/result', 'w').write('mended')\n")
    orchestrate("resume", run["id"], "--new-code")
    assert (tmp_path / "out" / "result").read_text() == "mended"
