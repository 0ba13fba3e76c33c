import json

import pytest

from tests.support.chat_models import chat_model
from tests.support.jobs import write_rows
from tests.support.training import Bench


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(folder)).Reload()
    return {tag: {each.step: each.value for each in board.Scalars(tag)} for tag in board.Tags()["scalars"]}


@pytest.mark.parametrize(
    ("method", "score", "sign"), [("sft", "loss", -1), ("dpo", "preference_accuracy", 1), ("grpo", "reward", 1)]
)
def test_each_method_improves_its_score_over_the_base_model(tmp_path, tiny_model, method, score, sign):
    before, after = Bench(tmp_path, tiny_model, method, None, "train.steps=24", "train.batch_size=8").train().scores
    assert sign * (after[score] - before[score]) > 0.5


def test_the_held_out_loss_is_that_of_the_answer_tokens_whatever_the_micro_batch(tmp_path, tiny_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    row = {"prompt": "what follows 1 ?", "completion": "it is 2"}
    write_rows(tmp_path / "held.jsonl", [row, row | {"completion": "then"}, row | {"prompt": "then"}])
    settings = ["train.steps=1", "data.eval=held.jsonl", "evaluation.regression=held.jsonl"]
    bench = Bench(tmp_path, tiny_model, "sft", None, *settings)
    tokenizer, model = AutoTokenizer.from_pretrained(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)
    total = tokens = 0
    for each in map(json.loads, (tmp_path / "held.jsonl").read_text().splitlines()):
        ids = tokenizer(f"<user> {each['prompt']} </s> <assistant> {each['completion']} </s>", return_tensors="pt")
        labels, count = ids.input_ids.clone(), len(each["completion"].split()) + 1
        labels[0, :-count] = -100
        total, tokens = total + count * model(ids.input_ids, labels=labels).loss.item(), tokens + count
    for micro_batch in (1, 2):
        expected = dict.fromkeys(("loss", "regression_loss"), total / tokens)
        assert bench.train(micro_batch=micro_batch).scores[0] == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def overfitting(tmp_path, tiny_model):
    """The held-out answers share their first words with the training answers, and then contradict them."""
    write_rows(tmp_path / "held.jsonl", [{"prompt": "what follows 1 ?", "completion": "it is then then"}])
    settings = ["train.steps=60", "data.eval=held.jsonl", "evaluation={every: 2, patience: 2}", "data.decontaminate=no"]
    return Bench(tmp_path, tiny_model, "sft", None, *settings)


def test_early_stopping_returns_the_best_weights_also_across_resumes(overfitting):
    from safetensors.torch import load_file

    whole = overfitting.train(every="2 steps")
    losses = {event.step: event.scores["loss"] for event in whole.of_kind("evaluated") if event.step}
    best, (finished,) = min(losses, key=losses.get), whole.of_kind("finished")
    assert (whole.steps[-1], finished.summary.step, finished.scores["loss"]) == (best + 4, best, losses[best])
    saved = load_file(whole.order.checkpoint(best) / "adapter_model.safetensors")
    assert all(tensor.equal(saved[name]) for name, tensor in whole.weights.items())
    assert f"Stopped early at step {best + 4}" in whole.of_kind("noted")[-1].text

    # Each notice comes at a step whose evaluation is then still to be done.
    attempt = None
    for step in (best, best + 2, best + 4, None):
        attempt = overfitting.train(attempt, stop_at=step)
    assert (attempt.steps, attempt.distance(whole), attempt.scores) == ([], 0, whole.scores)
    assert overfitting.train(whole).distance(whole) == 0


def test_the_result_has_every_step_for_tensorboard_and_report_to_passes_through(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "theirs"))
    bench = Bench(tmp_path, tiny_model, "sft", None, "train.args={report_to: tensorboard, eval_strategy: epoch}")
    last = bench.train(bench.train(kill_at=7))
    ours = scalars(last.order.result / "tensorboard")
    assert (list(ours["train/loss"]), list(ours["eval/loss"])) == (list(range(1, 11)), [0, 6, 10])
    theirs = scalars(tmp_path / "theirs")
    assert (theirs["train/loss"], theirs["eval/loss"][6]) == (ours["train/loss"], ours["eval/loss"][6])


def test_a_fully_tuned_model_generates_with_its_cache(tmp_path, tiny_model):
    result = Bench(tmp_path, tiny_model, "sft", None, "train.steps=1", tuning="full").train().order.result
    assert json.loads((result / "config.json").read_text())["use_cache"]


def test_a_run_that_gains_nothing_says_so(tmp_path, tiny_model):
    attempt = Bench(tmp_path, tiny_model, "sft", None, "train.learning_rate=5", tuning="full").train()
    assert "no better" in attempt.of_kind("noted")[-1].text


def test_rewards_without_any_spread_end_the_run(tmp_path, tiny_model):
    from orchestrator_training.trainer.errors import Diverged

    (tmp_path / "rewards.py").write_text("def says_is(completions): return [1] * len(completions)")
    short = Bench(tmp_path, tiny_model, "grpo", None, "train.steps=2").train()
    assert "nothing to learn from" in short.of_kind("noted")[-1].text
    with pytest.raises(Diverged, match="for 50 steps all completions of each prompt have had the same reward"):
        Bench(
            tmp_path / "long", tiny_model, "grpo", None, "train.steps=99", "grpo.rewards=../rewards.py:says_is"
        ).train()


def test_completions_that_are_cut_off_are_not_trained_on_and_the_run_says_so(tmp_path):
    model = chat_model(tmp_path / "model", None, weights=True)
    attempt = Bench(
        tmp_path, model, "grpo", None, "train={steps: 2, batch_size: 2}", "grpo.max_completion_length=2"
    ).train()
    assert not any(weights.any() for name, weights in attempt.weights.items() if "lora_B" in name)
    assert "raise grpo.max_completion_length" in attempt.of_kind("noted")[-1].text


def test_the_rate_rises_over_the_warm_up(tmp_path, tiny_model):
    rates = Bench(tmp_path, tiny_model, "sft", None, "train.warmup=40%").train().history("learning_rate")
    assert [rates[step] for step in (1, 3, 5)] == pytest.approx([0, 0.005, 0.01])


def test_fp16_may_skip_some_steps_but_not_all():
    from orchestrator_training.trainer.errors import Diverged
    from orchestrator_training.trainer.health import check_health

    history = [{"step": step, "loss": 1.0, "grad_norm": float("nan")} for step in range(1, 31)]
    check_health(history[:29], fp16=True)
    for entries, fp16 in ((history, True), (history[:1], False)):
        with pytest.raises(Diverged, match="grad_norm is nan"):
            check_health(entries, fp16=fp16)
