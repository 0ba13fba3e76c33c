"""Shapes of data, and what the user is told of rows that can't be trained on."""

import json
import shutil
from datetime import timedelta
from itertools import groupby

import pytest

import orchestrator
from tests.support.chat_models import TOOLS, assistant, call, chat_model, user
from tests.support.jobs import ROWS, write_rows
from tests.support.training import PAIRS, Bench

CHAT = [{"role": "user", "content": "what follows 1 ?"}, {"role": "assistant", "content": "it is 2"}]
OTHER = {"role": "assistant", "content": "then"}


def train(folder, model, rows, *settings, method="sft", precision="fp32"):
    folder.mkdir(exist_ok=True)
    write_rows(folder / "held.jsonl", rows)
    bench = Bench(
        folder, model, method, rows, "train.steps=2", "data.eval=held.jsonl", "data.decontaminate=false", *settings
    )
    return bench.train(precision=precision)


@pytest.fixture
def base_model(tiny_model, tmp_path):
    """A model without a chat template."""
    return shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.jinja"))


@pytest.mark.parametrize(
    ("method", "rows"),
    [
        ("sft", [{"text": "it is 1"}, {"text": "it is 2"}]),
        ("sft", [{"messages": CHAT}, {"messages": CHAT * 2}]),
        ("sft", [ROWS[0], {"prompt": [{"role": "system", "content": "then"}, CHAT[0]], "completion": CHAT[1:]}]),
        ("dpo", [PAIRS[0], {"prompt": "what follows 1 ?", "chosen": CHAT, "rejected": [CHAT[0], OTHER]}]),
        ("dpo", [{"chosen": "what follows 1 ? it is 2", "rejected": "what follows 1 ? then"}]),
        ("grpo", [{"prompt": "what follows 1 ?", "level": 1}, {"question": "then ?", "level": ["a"]}]),
    ],
    ids=["text", "conversations", "mixed prompts", "mixed pairs", "transcripts", "prompts alone"],
)
def test_each_shape_of_data_trains_and_is_scored(tmp_path, tiny_model, method, rows):
    attempt = train(tmp_path, tiny_model, rows, method=method)
    assert (attempt.steps, all(attempt.scores)) == ([1, 2], True)


@pytest.mark.parametrize(("method", "rows"), [("sft", ROWS[:2]), ("dpo", PAIRS[:2]), ("grpo", ROWS[:2])])
def test_a_model_without_a_chat_template_takes_prompts(tmp_path, base_model, method, rows):
    assert train(tmp_path, base_model, rows, method=method, precision="bf16").steps == [1, 2]


def built(bench, **task):
    from accelerate.state import AcceleratorState

    from orchestrator_training.trainer.building import build_trainer

    AcceleratorState._reset_state(reset_partial_state=True)
    order = bench.prepared().spec
    return build_trainer(order.but(task=order.task.but(**task)), print)[0]


def spans_of(trainer, ids, mask):
    runs = groupby(zip(ids, mask, strict=True), lambda token: bool(token[1]))
    decode = trainer.processing_class.decode
    return [("trained" if is_trained else "context", decode([token for token, _ in run])) for is_trained, run in runs]


RESULT = {"role": "tool", "content": "NO"}
AGENT = [user("a"), assistant("x", weight=0), user("b"), call(reasoning="t"), RESULT, assistant("c", reasoning="u")]
LOOKS_UP = {"prompt": "a", "chosen": [call(), RESULT, assistant("c")], "rejected": "d", "tools": TOOLS}


@pytest.mark.parametrize(
    ("method", "template", "row"),
    [
        ("sft", "qwen3", {"messages": [*AGENT, user("d"), assistant("e", reasoning="v")], "tools": TOOLS}),
        ("sft", "deepseek_r1_distill", {"prompt": "a", "completion": "<think>\nt\n</think>\n\nb"}),
        ("sft", None, {"text": "a text " * 300}),
        ("dpo", "qwen2_5", LOOKS_UP),
        ("grpo", "llama3", {"prompt": "a"}),
    ],
    ids=["tools and thoughts", "opened thought", "windows", "a result inside an answer", "one start token"],
)
def test_the_model_gets_the_tokens_and_labels_that_the_preview_shows(tmp_path, method, template, row):
    model = chat_model(tmp_path / "model", template, weights=True, adds_start=True)
    trainer = built(Bench(tmp_path, model, method, [row], "train.max_length=auto"))
    got = []
    for example in trainer.train_dataset:
        if method == "grpo":
            (ids,), *_ = trainer._tokenize_prompts([example["prompt"]])
            got.append(spans_of(trainer, ids, [False] * len(ids)))
            continue
        batch = trainer.data_collator([example])
        masks = batch["completion_mask"] if method == "dpo" else batch["labels"] != -100
        for ids, mask, real in zip(batch["input_ids"], masks, batch["attention_mask"].bool(), strict=True):
            got.append(spans_of(trainer, ids[real].tolist(), mask[real].tolist()))
    (previewed,) = orchestrator.data_preview(tmp_path / "job.yaml", ["train.max_length=auto"])
    assert got == [[(span.use, span.text) for span in spans] for spans in previewed.sequences]


def test_a_template_that_writes_the_date_gets_that_of_the_launch_on_every_attempt(tmp_path):
    bench = Bench(
        tmp_path, chat_model(tmp_path / "model", "llama3_2", weights=True), "sft", ROWS, "train.max_length=auto"
    )
    launched_at = bench.prepared().spec.task.launched_at - timedelta(days=3)
    trainer = built(bench, launched_at=launched_at)
    assert f"{launched_at:%d %b %Y}" in trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])


def test_a_machine_chooses_the_template_and_refuses_a_row_if_the_launch_had_no_tokenizer(tmp_path, base_model):
    bench = Bench(tmp_path, base_model, "sft", [{"messages": CHAT}])
    assert "Assistant:" in built(bench, chat_template=None).processing_class.chat_template
    dropping = "{% for turn in messages %}{{ turn.content.replace('is 2', '') }} {% endfor %}"
    with pytest.raises(ValueError, match=r"training row 1: messages\[1\].content: the chat template drops"):
        built(bench, chat_template=dropping)


def test_grpo_knows_that_the_prompt_has_opened_a_thought(tmp_path):
    model = chat_model(tmp_path / "model", "deepseek_r1_distill", weights=True)
    trainer = built(
        Bench(tmp_path, model, "grpo", [{"prompt": "a"}], "train.max_length=auto", "grpo.rewards=reasoning_format")
    )
    (row,), (reward,) = trainer.train_dataset, trainer.reward_funcs
    assert ("between <think> and </think>" in row["prompt"], json.loads(row["problem"])["is_thinking"]) == (True, True)
    assert reward(completions=["So.\n</think>\n<answer>1</answer>"], problem=[row["problem"]]) == [1]


@pytest.mark.parametrize(("method", "rows"), [("sft", ROWS[:2]), ("dpo", PAIRS[:2]), ("grpo", ROWS[:2])])
def test_rows_that_are_cut_off_before_their_answer_are_counted(tmp_path, tiny_model, method, rows):
    long = rows[0] | {"prompt": "then " * 30}
    notes = train(tmp_path / "some", tiny_model, [*rows, long], "train.max_length=16", method=method).of_kind("noted")
    assert [note.text[:23] for note in notes[:2]] == ["Left out 1 training row", "Left out 1 held-out row"]
    with pytest.raises(ValueError, match=r"raise train\.max_length"):
        train(tmp_path / "all", tiny_model, [long], "train.max_length=16", method=method)


def test_no_means_what_trls_setting_needs(tmp_path, tiny_model):
    assert train(tmp_path, tiny_model, ROWS[:2], "train.args={eval_strategy: no, padding_free: no}").steps == [1, 2]
