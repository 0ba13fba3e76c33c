"""Scores of generated answers, sample answers, the best step, and the tasks of lm-evaluation-harness."""

import json
import random
import traceback
from contextlib import chdir

import pytest

from orchestrator_training.trainer.intervals import mean_of, ratio_of
from orchestrator_training.trainer.rewards import tool_call
from tests.support.chat_models import chat_model
from tests.support.harness import TASKS, needs_harness, use_harness, write_tasks
from tests.support.jobs import write_rows
from tests.support.training import Bench, Listener

SCORERS = """\
import random

def starts_right(completions, answer, prompts):
    random.random()
    assert all(prompt.startswith("what follows") for prompt in prompts)
    return [float(text.split()[:2] == right.split()[:2]) for text, right in zip(completions, answer)]
"""
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
FSDP = {"gpus": 2, "micro_batch": 1, "sharded": True}


def summary_of(attempt):
    return attempt.of_kind("finished")[0].summary


def scored_bench(folder, model, method="sft", *settings, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "scorers.py").write_text(SCORERS)
    return Bench(folder, model, method, None, "evaluation.scorers=scorers.py:starts_right", *settings, **keys)


def greedy(model, tokenizer, prompt, tokens):
    inputs = tokenizer(f"<user> {prompt} </s> <assistant>", return_tensors="pt")
    ids = model.generate(input_ids=inputs.input_ids, max_new_tokens=tokens, do_sample=False, eos_token_id=2)
    return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def test_the_samples_are_what_transformers_generates_from_the_base_and_from_the_result(tmp_path, tiny_model):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    attempt = Bench(tmp_path, tiny_model, "sft", None, "train.steps=24").train()
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    tuned = AutoPeftModelForCausalLM.from_pretrained(attempt.order.result)
    held_out = {row["prompt"]: row["completion"] for row in map(json.loads, attempt.order.split("eval").open())}
    answers = summary_of(attempt).answers
    assert {answer.prompt: answer.expected for answer in answers} == held_out
    for answer in answers:
        assert answer.base.removesuffix("…") == greedy(base, tokenizer, answer.prompt, 32)
        assert answer.tuned == greedy(tuned, tokenizer, answer.prompt, 32)
        assert answer.tuned.startswith("it is")
    assert not any(b"what follows" in path.read_bytes() for path in attempt.order.result.glob("*.*"))


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_scoring_answers_changes_neither_the_training_nor_its_resume(tmp_path, tiny_model, method):
    lora = {"dropout": 0.1}
    plain = Bench(tmp_path / "plain", tiny_model, method, None, "evaluation.samples=0", lora=lora).train()
    bench = scored_bench(tmp_path / "scored", tiny_model, method, "evaluation.every=2", lora=lora)
    whole = bench.train()
    resumed = bench.train(bench.train(stop_at=4))
    assert (whole.distance(plain), resumed.distance(plain)) == (0, 0)
    assert (resumed.scores, summary_of(resumed)) == (whole.scores, summary_of(whole))
    assert all("starts_right" in event.scores for event in whole.of_kind("evaluated"))
    assert summary_of(plain).answers == ()


def test_a_scorer_shows_what_training_has_gained_with_its_interval(tmp_path, tiny_model):
    attempt = scored_bench(tmp_path, tiny_model, "sft", "train.steps=24", "data.holdout=0.3").train()
    before, after = attempt.scores
    assert (before["starts_right"], after["starts_right"]) == (0, 1)
    summary = summary_of(attempt)
    # Wilson's interval for 0 and for 8 of 8.
    assert summary.intervals_before["starts_right"] == pytest.approx((0, 0.3244), abs=1e-4)
    assert summary.intervals_after["starts_right"] == pytest.approx((0.6756, 1), abs=1e-4)
    assert summary.intervals_after["loss"][0] < after["loss"] < summary.intervals_after["loss"][1]


def test_answers_that_are_cut_off_are_counted(tmp_path, tiny_model):
    attempt = scored_bench(tmp_path, tiny_model, "sft", "evaluation.max_answer_tokens=1").train()
    assert "3 of 3 answers were cut off at 1 tokens" in attempt.of_kind("noted")[-1].text


def test_a_slow_machine_cuts_samples_short_and_never_the_answers_that_are_scored(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("orchestrator_training.trainer.judging.SAMPLE_LIMIT_S", 1e-9)
    shown = summary_of(Bench(tmp_path / "shown", tiny_model, "sft", None, "train.steps=24").train())
    scored = summary_of(scored_bench(tmp_path / "scored", tiny_model, "sft", "train.steps=24").train())
    assert {answer.tuned for answer in shown.answers} == {"it…"}
    assert all(answer.tuned.startswith("it is") for answer in scored.answers)


def test_a_notice_in_the_middle_of_an_answer_ends_it_and_the_resume_scores_that_step(tmp_path, tiny_model, monkeypatch):
    bench = scored_bench(tmp_path, tiny_model, "sft", "evaluation.every=2", "train.steps=4")
    whole = bench.train()
    send = Listener.send

    def give_notice_after_a_token(listener, event):
        send(listener, event)
        is_at_step_2 = [event.step for event in listener.events if event.kind == "stepped"] == [1, 2]
        callers = {frame.name for frame in traceback.extract_stack()}
        listener.stop_asked |= is_at_step_2 and "generate" in callers

    with monkeypatch.context() as patch:
        patch.setattr(Listener, "send", give_notice_after_a_token)
        stopped = bench.train()
    assert (stopped.saved, [event.step for event in stopped.of_kind("evaluated")]) == ([2], [0])
    assert bench.train(stopped).of_kind("evaluated")[1:] == whole.of_kind("evaluated")[1:]


def test_a_model_that_cannot_generate_still_trains(tmp_path, tiny_model, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("no cache for this family")

    monkeypatch.setattr("transformers.GenerationMixin.generate", refuse)
    attempt = Bench(tmp_path, tiny_model).train()
    assert (attempt.steps[-1], summary_of(attempt).answers) == (10, ())
    assert "no sample answers" in attempt.of_kind("noted")[0].text


@pytest.mark.parametrize("count", [3, 10, 60])
def test_an_interval_holds_the_true_mean_95_times_in_100(count):
    draws = random.Random(0)
    hits = {"normal": 0, "share": 0, "ratio": 0}
    for _ in range(2000):
        tokens = [draws.randint(20, 30) for _ in range(count)]
        estimates = {
            "normal": (mean_of([draws.gauss(5, 2) for _ in range(count)]), 5),
            "share": (mean_of([float(draws.random() < 0.3) for _ in range(count)]), 0.3),
            "ratio": (ratio_of([length * draws.gauss(2, 0.2) for length in tokens], tokens), 2),
        }
        for name, (estimate, truth) in estimates.items():
            hits[name] += estimate.interval[0] <= truth <= estimate.interval[1]
    assert all(0.915 <= hit / 2000 <= 0.98 for hit in hits.values()), hits


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ('<tool_call>\n{"arguments": {"days": 2.0, "city": "Oslo"}, "name": "weather"}\n</tool_call>', 1),
        ('{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}', 1),
        ('[{"id": "1", "function": {"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\", \\"days\\": 2}"}}]', 1),
        (f"<think>{json.dumps(CALL)}?</think>Call: {json.dumps(CALL)}", 1),
        (json.dumps(CALL) * 2, 0),
        (json.dumps(CALL).replace("Oslo", "Rome"), 0),
        (json.dumps(CALL).replace("2", '"2"'), 0),
        (json.dumps(CALL)[:-1], 0),
        ("It will rain in Oslo. {", 0),
    ],
)
def test_a_tool_call_matches_by_its_name_and_arguments(completion, score):
    assert tool_call(completion, {"answer": json.dumps(CALL)}) == score


def test_parallel_calls_match_in_any_order_and_a_plain_answer_wants_no_call():
    other = {"name": "clock", "arguments": {}}
    assert tool_call(json.dumps(other) + json.dumps(CALL), {"answer": json.dumps([CALL, other])}) == 1
    assert tool_call(json.dumps(other) * 2, {"answer": json.dumps([CALL, other])}) == 0
    plain = {"answer": "You are welcome.", "tools": [WEATHER]}
    replies = ("Enjoy the weather!", json.dumps(CALL), "<function=weather>", '{"name": "weather", "argu')
    assert [tool_call(reply, plain) for reply in replies] == [1, 0, 0, 0]


def test_a_call_in_tags_matches_with_its_arguments_in_any_order():
    city, days = "<parameter=city>\nOslo\n</parameter>\n", "<parameter=days>\n2\n</parameter>\n"
    calls = [f"<tool_call>\n<function=weather>\n{body}</function>" for body in (city + days, days + city, city)]
    for row in ({"answer": json.dumps(CALL)}, {"answer": json.dumps(CALL), "written": calls[0]}):
        assert [tool_call(call, row) for call in calls] == [1, 1, 0]


def test_a_call_in_a_form_that_is_not_known_must_be_the_templates_very_text():
    written = "call:weather{city:Oslo,days:2}"
    row = {"answer": json.dumps(CALL), "written": written}
    assert [tool_call(text, row) for text in (written + "\n", written.replace("Oslo", "Rome"))] == [1, 0]


def test_a_conversation_is_asked_for_its_first_call_in_the_tokens_of_training(tmp_path):
    from orchestrator_training.trainer.building import build_trainer

    def conversation(number):
        call = {"type": "function", "function": CALL}
        turns = [
            {"role": "user", "content": f"hello {number}"},
            {"role": "assistant", "content": "hello"},
            {"role": "user", "content": f"weather {number}"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "rain"},
            {"role": "assistant", "content": "It rains."},
        ]
        return {"messages": turns, "tools": [WEATHER]}

    model = chat_model(tmp_path / "model", "qwen2_5", eos="<|im_end|>", weights=True)
    settings = ["train.max_length=auto", "data.dedupe=none", "evaluation.scorers=tool_call"]
    bench = Bench(tmp_path, model, "sft", [conversation(number) for number in range(10)], *settings)
    trainer, scorer = build_trainer(bench.prepared().spec, print)
    (question,) = scorer.judge.questions
    (trained,) = trainer.renderer.render(conversation(question.shown.split()[-1])).examples
    assert list(trained.ids[: len(question.ids)]) == question.ids
    assert trainer.processing_class.decode(question.ids).endswith(
        f"{question.shown}<|im_end|>\n<|im_start|>assistant\n"
    )
    assert scorer.judge.score([list(question.answer_ids)], None)["tool_call"].value == 1


@pytest.fixture
def overfitting(tmp_path):
    write_rows(tmp_path / "held.jsonl", [{"prompt": "what follows 1 ?", "completion": "it is then then"}])
    return ["train.steps=20", "data.eval=held.jsonl", "evaluation.every=2", "data.decontaminate=no"]


def test_without_patience_the_result_is_the_last_step_and_the_best_is_kept(tmp_path, tiny_model, overfitting):
    from safetensors.torch import load_file

    bench = Bench(tmp_path, tiny_model, "sft", None, *overfitting)
    whole = bench.train(every="2 steps")
    losses = {event.step: event.scores["loss"] for event in whole.of_kind("evaluated") if event.step}
    best = min(losses, key=losses.get)
    resumed = bench.train(bench.train(stop_at=best + 3))
    saved = load_file(whole.order.checkpoint(best) / "adapter_model.safetensors")
    for attempt in (whole, resumed):
        assert (summary_of(attempt).step, summary_of(attempt).best_step) == (20, best)
        kept = load_file(attempt.order.best / "adapter_model.safetensors")
        assert all(tensor.equal(saved[name]) for name, tensor in kept.items())
        assert f"Step {best} scored better than the last" in attempt.of_kind("noted")[-1].text


def test_a_scorer_can_decide_which_step_is_the_best(tmp_path, tiny_model):
    settings = ["train.steps=40", "evaluation.every=2", "evaluation.patience=6", "evaluation.metric=starts_right"]
    attempt = scored_bench(tmp_path, tiny_model, "sft", *settings).train()
    first_right = next(event.step for event in attempt.of_kind("evaluated") if event.scores["starts_right"] == 1)
    assert (summary_of(attempt).step, attempt.steps[-1]) == (first_right, first_right + 12)


def scores_by_the_harness_itself(model, folder, name, adapter=None):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    theirs = HFLM(str(model), peft=adapter and str(adapter), device="cpu", max_length=16)
    with chdir(folder):
        manager = TaskManager(include_defaults=False)
        results = simple_evaluate(theirs, tasks=[f"{name}.yaml"], task_manager=manager, limit=10, bootstrap_iters=0)
    return {key.partition(",")[0]: value for key, value in results["results"][f"own_{name}"].items()}


@needs_harness
@pytest.mark.slow
def test_tasks_score_as_they_do_with_the_harness_own_model(tmp_path, tiny_model, monkeypatch):
    use_harness(monkeypatch, tmp_path)
    # A forked worker can outlast the signal that is to end it, and the harness then waits for ever.
    monkeypatch.delattr("multiprocessing.Pool")
    folder = write_tasks(tmp_path / "tasks")
    evaluation = {"tasks": [f"tasks/{name}.yaml" for name in TASKS], "task_rows": 10, "task_length": 16}
    bench = Bench(tmp_path, tiny_model, "sft", None, "train.steps=24", evaluation=evaluation)
    attempt = bench.train(bench.train(stop_at=8))
    assert attempt.distance(Bench(tmp_path / "plain", tiny_model, "sft", None, "train.steps=24").train()) == 0
    for ours, adapter in zip(attempt.scores, (None, attempt.order.result), strict=True):
        theirs = {name: scores_by_the_harness_itself(tiny_model, folder, name, adapter) for name in TASKS}
        expected = {
            "next": theirs["next"]["same_start"],
            "next/words_error": theirs["next"]["words"],
            "choice": theirs["choice"]["acc"],
            "choice/acc_norm": theirs["choice"]["acc_norm"],
            "text/bits_per_byte": theirs["text"]["bits_per_byte"],
            "last": theirs["last"]["acc"],
            "last/perplexity": theirs["last"]["perplexity"],
        }
        assert ours == pytest.approx(expected | {"loss": ours["loss"]}, rel=1e-4)
    assert (attempt.scores[0]["next"], attempt.scores[1]["next"]) == (0, 1)
    assert {"next", "choice", "last/perplexity"} <= summary_of(attempt).intervals_after.keys()


@needs_harness
@pytest.mark.slow
@pytest.mark.training
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_after_an_early_stop_the_tasks_are_run_on_the_best_weights_also_when_sharded(
    tmp_path, tiny_model, monkeypatch, overfitting, tuning
):
    use_harness(monkeypatch, tmp_path)
    folder = write_tasks(tmp_path / "tasks")
    settings = ["evaluation.patience=2", "evaluation.tasks=tasks/text.yaml", "evaluation.task_length=16"]
    bench = Bench(tmp_path, tiny_model, "sft", None, *overfitting, *settings, "evaluation.task_rows=10", tuning=tuning)
    attempt = bench.train_as_ranks(**FSDP)
    assert summary_of(attempt).step < attempt.steps[-1]
    model, adapter = (tiny_model, attempt.order.result) if tuning == "lora" else (attempt.order.result, None)
    expected = scores_by_the_harness_itself(model, folder, "text", adapter)["bits_per_byte"]
    assert attempt.scores[1]["text/bits_per_byte"] == pytest.approx(expected, rel=1e-4)
    assert len(summary_of(attempt).answers) == 1


@needs_harness
@pytest.mark.slow
def test_a_task_that_fails_on_the_result_does_not_cost_the_result(tmp_path, tiny_model, monkeypatch):
    use_harness(monkeypatch, tmp_path)
    folder = write_tasks(tmp_path / "tasks")
    with (folder / "marks.py").open("a") as file:
        file.write(
            "right = first_words\nfirst_words = lambda *given: right(*given)['same_start'] and 1 / 0 or right(*given)"
        )
    attempt = Bench(tmp_path, tiny_model, "sft", None, "train.steps=24", "evaluation.tasks=tasks/next.yaml").train()
    assert (attempt.events[-1].reason, list(attempt.scores[1])) == ("succeeded", ["loss"])
    assert "The tasks failed on the result: division by zero" in attempt.of_kind("noted")[-1].text


@needs_harness
@pytest.mark.slow
def test_a_group_is_given_by_its_own_score_and_a_tag_by_those_of_its_tasks(tmp_path, tiny_model, monkeypatch):
    use_harness(monkeypatch, tmp_path)
    from lm_eval.tasks import TaskManager

    # Local tasks stand in for those that the harness knows by these names, and would download.
    folder = write_tasks(tmp_path / "tasks")
    (folder / "common.yaml").write_text(
        (folder / "common.yaml").read_text().replace("questions", f"{folder}/questions")
    )
    for name in ("easy", "hard"):
        (folder / f"{name}.yaml").write_text(f"include: choice.yaml\ntask: {name}\ntag: ai2_arc")
    group = {"group": "mmlu", "task": ["easy", "hard"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "group.yaml").write_text(json.dumps(group))
    known = TaskManager(include_path=folder, include_defaults=False)
    monkeypatch.setattr("orchestrator_training.trainer.harness._known_tasks", lambda: known)
    evaluation = {"tasks": ["mmlu", "ai2_arc"], "tasks_as_chat": True}
    attempt = Bench(tmp_path, tiny_model, "sft", None, "train.steps=2", evaluation=evaluation).train()
    _, scores = attempt.scores
    members = [f"ai2_arc/{task}/{metric}" for task in ("easy", "hard") for metric in ("acc", "acc_norm")]
    assert sorted(scores) == [*members, "loss", "mmlu"]
    assert scores["mmlu"] == pytest.approx(scores["ai2_arc/easy/acc"])
    assert "mmlu" in summary_of(attempt).intervals_after
