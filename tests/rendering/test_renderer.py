"""What `data preview` shows, and so what is trained. Trained text stands in braces."""

import pytest

import orchestrator
from tests.support.chat_models import TOOLS, assistant, call, chat_model, job_of, shown, template_text, trained, user
from tests.support.jobs import mistakes_of

OSLO, NORWAY = user("Oslo?"), assistant("Norway.")
THOUGHT = "<think>\nA capital.\n</think>\n\nNorway."
CALL = '<tool_call>\n{"name": "find_country", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
R1_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
ASKED = "<|im_start|>user\nOslo?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def model(tmp_path):
    def make(name, **options):
        eos = "<|im_end|>" if name and name.startswith(("qwen", "smol")) else "</s>"
        return chat_model(tmp_path / f"model-{name}", name, **{"eos": eos} | options)

    return make


def test_only_the_answers_are_trained_unless_the_job_says_all(tmp_path, model):
    row, qwen = {"messages": [{"role": "system", "content": "Brief."}, OSLO, NORWAY, OSLO, NORWAY]}, model("qwen2_5")
    system, answer = "system\nBrief.<|im_end|>\n", "Norway.<|im_end|>"
    assert shown(tmp_path, qwen, row) == [f"<|im_start|>{system}{ASKED}{{{answer}}}\n{ASKED}{{{answer}}}"]
    for setting in ("train.loss_on=all", "train.args.assistant_only_loss=false", "defaults=1"):
        assert shown(tmp_path, qwen, row, setting) == [f"<|im_start|>{{{system}{ASKED}{answer}\n{ASKED}{answer}}}"]
    assert trained(tmp_path, qwen, row, "defaults=1", "train.args.assistant_only_loss=true") == [answer] * 2


@pytest.mark.parametrize("setting", ["train.loss_on=answers", "train.loss_on=all"])
def test_a_turn_of_weight_0_is_context(tmp_path, model, setting):
    row = {"messages": [OSLO, assistant("The Moon.", weight=0), user("No."), assistant("Norway.", weight=1)]}
    assert trained(tmp_path, model("qwen2_5"), row, setting) == ["Norway.<|im_end|>"]
    assert "The Moon." in shown(tmp_path, model("qwen2_5"), row, setting)[0]


def test_arguments_that_are_given_as_text_are_not_quoted_twice(tmp_path, model):
    turn = {"role": "assistant", "function_call": {"name": "find_country", "arguments": '{"city": "Oslo"}'}}
    assert trained(tmp_path, model("qwen2_5"), {"messages": [OSLO, turn], "functions": [TOOLS[0]["function"]]}) == [
        CALL
    ]


def test_each_thought_is_trained_in_the_context_that_its_turn_will_have(tmp_path, model):
    row = {"messages": [OSLO, assistant("Yes.", reasoning_content="ONE"), OSLO, assistant("Sure.", reasoning="TWO")]}
    assert shown(tmp_path, model("qwen3"), row) == [
        ASKED + "{<think>\nONE\n</think>\n\nYes.<|im_end|>}",
        ASKED + "Yes.<|im_end|>\n" + ASKED + "{<think>\nTWO\n</think>\n\nSure.<|im_end|>}",
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Oslo?", "completion": THOUGHT},
        {"messages": [OSLO, assistant(THOUGHT)]},
        {"messages": [OSLO, assistant(THOUGHT.removeprefix("<think>\n"))]},
        {"prompt": "Oslo?", "reasoning": "A capital.", "completion": "Norway."},
    ],
)
def test_a_thought_that_the_template_would_strip_follows_the_tag_that_its_prompt_opens(tmp_path, model, row):
    (text,) = shown(tmp_path, model("deepseek_r1_distill"), row)
    assert text.endswith(f"<think>\n{{A capital.\n</think>\n\nNorway.{R1_END}}}")


def test_turns_after_the_last_answer_are_context(tmp_path, model):
    (text,) = shown(tmp_path, model("qwen3"), {"messages": [OSLO, NORWAY, user("Thanks.")]})
    assert text.endswith("Norway.<|im_end|>}\n<|im_start|>user\nThanks.<|im_end|>\n")


@pytest.mark.parametrize(
    ("name", "row", "settings", "field"),
    [
        ("smollm2", {"messages": [OSLO, call()]}, [], "messages[1].tool_calls"),
        ("smollm2", {"messages": [OSLO, call(weight=0), OSLO, NORWAY]}, [], "messages[1].tool_calls"),
        ("smollm2", {"messages": [OSLO, NORWAY], "tools": TOOLS}, [], "tools"),
        ("smollm2", {"prompt": "a", "chosen": "b", "rejected": "c", "tools": TOOLS}, [], "tools"),
        ("smollm2", {"prompt": [OSLO], "chosen": [NORWAY], "rejected": [call()]}, [], "rejected[0].tool_calls"),
        ("smollm2", {"prompt": "a", "tools": TOOLS}, ["grpo.rewards=json"], "tools"),
        ("qwen2_5", {"messages": [OSLO, assistant("a", thinking="a")]}, [], "messages[1].reasoning_content"),
        (
            "qwen3",
            {"messages": [OSLO, assistant(THOUGHT)], "chat_template_kwargs": {"enable_thinking": False}},
            [],
            "messages[1].reasoning_content",
        ),
        ("deepseek_r1_distill", {"messages": [OSLO, assistant(f"{THOUGHT} </think> b")]}, [], "messages[1].content"),
        ("phi3", {"messages": [OSLO, {"role": "tool", "content": "a"}, NORWAY]}, [], "messages[1].content"),
        ("gemma", {"system": "Brief.", "prompt": "a", "completion": "b"}, [], None),
    ],
)
def test_what_a_template_cannot_show_is_an_error_that_names_the_row_and_the_field(
    tmp_path, model, name, row, settings, field
):
    (finding,) = orchestrator.check(job_of(tmp_path, model(name), [row]), settings).findings
    assert (finding.severity, finding.file, finding.line) == ("error", str(tmp_path / "rows.jsonl"), 1)
    assert (finding.key, "chat_template" in finding.fix) == (field, True)


def test_one_such_row_among_more_than_are_sampled_is_found(tmp_path, model, monkeypatch):
    monkeypatch.setattr("orchestrator.rendering.token_sample.SAMPLE_ROWS", 10)
    monkeypatch.setattr("orchestrator.rendering.token_sample.LONGEST_ROWS", 1)
    rows = [{"messages": [user(f"{n} " * 60), NORWAY]} for n in range(200)]
    rows[137] = {"messages": [OSLO, call()]}
    (mistake,) = mistakes_of(orchestrator.plan, job_of(tmp_path, model("smollm2"), rows))
    assert mistake.line == 138


def test_tools_reach_the_prompts_of_dpo_and_grpo(tmp_path, model):
    pair = {"prompt": [OSLO], "chosen": [call()], "rejected": [NORWAY], "tools": TOOLS}
    assert trained(tmp_path, model("qwen2_5"), pair) == [CALL, "Norway.<|im_end|>"]
    for row, settings in ((pair, []), ({"prompt": "Oslo?", "tools": TOOLS}, ["grpo.rewards=json"])):
        assert all("Country of a city" in text for text in shown(tmp_path, model("qwen2_5"), row, *settings))


@pytest.mark.parametrize("start", ["<s>", ""])
@pytest.mark.parametrize("end", ["", "\n"])
def test_text_that_is_templated_already_has_one_start_and_one_end_and_trains_its_answers(tmp_path, model, start, end):
    qwen, answer = model("qwen2_5", adds_start=True), "Norway.<|im_end|>"
    turn = f"{ASKED}{{{answer}}}"
    assert shown(tmp_path, qwen, {"text": f"{start}{ASKED}{answer}\n{ASKED}{answer}{end}"}) == [f"<s>{turn}\n{turn}"]
    for completion in ("Norway.", answer + end):
        assert shown(tmp_path, qwen, {"prompt": start + ASKED, "completion": completion}) == [f"<s>{turn}"]
    assert shown(tmp_path, qwen, {"text": f"{start}A text.<|im_end|>{end}"}) == ["<s>{A text.<|im_end|>}"]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"text": f"{ASKED}Norway."}, f"{ASKED}{{Norway.<|im_end|>}}"),
        ({"text": f"{ASKED}Norway.<|im_end|>\n{ASKED}"}, f"{ASKED}{{Norway.<|im_end|>}}\n{ASKED}"),
        ({"prompt": f"{ASKED}Well, ", "completion": "Norway."}, f"{ASKED}Well, {{Norway.<|im_end|>}}"),
        ({"prompt": ASKED[:-22], "completion": f"{ASKED[-22:]}Norway."}, f"{ASKED}{{Norway.<|im_end|>}}"),
        ({"text": f"It looks so: {ASKED}Hi."}, f"I{{t looks so: {ASKED}Hi.<|im_end|>}}"),
    ],
    ids=["no end", "asks again", "prefill", "opened by the answer", "a text that quotes it"],
)
def test_text_that_is_templated_in_part_is_not_templated_again(tmp_path, model, row, text):
    assert shown(tmp_path, model("qwen3"), row) == [text]


def test_an_earlier_answer_in_templated_text_ends_before_the_next_question(tmp_path, model):
    turn = "<|start|>user<|message|>Oslo?<|end|><|start|>assistant<|channel|>final<|message|>Norway."
    answers = trained(tmp_path, model("gptoss", eos="<|return|>"), {"text": f"{turn}<|end|>{turn}<|return|>"})
    assert answers == [f"<|channel|>final<|message|>Norway.{end}" for end in ("<|end|>", "<|return|>")]


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"system": "Brief.", "prompt": ASKED, "completion": "Norway."}, "prompt"),
        ({"messages": [{"role": "system", "content": "a", "functions": "b"}, OSLO, NORWAY]}, "messages[0].functions"),
        ({"messages": [OSLO, assistant("Use <think> and </think> tags.")]}, "messages[1].content"),
    ],
)
def test_what_would_be_rewritten_or_passed_over_is_refused(tmp_path, model, row, field):
    assert [mistake.key for mistake in mistakes_of(shown, tmp_path, model("qwen3"), row)] == [field]


def test_a_model_without_a_template_gets_a_plain_one_that_needs_no_new_tokens(tmp_path, model):
    base = model(None, adds_start=True)
    assert shown(tmp_path, base, {"prompt": "Oslo?", "completion": "Norway."}) == ["<s>Oslo?\n{Norway.</s>}"]
    assert shown(tmp_path, base, {"prompt": "2+2=", "completion": " 4"}) == ["<s>2+2={ 4</s>}"]
    row = {"messages": [OSLO, call(reasoning="Look."), {"role": "tool", "content": "NO"}, NORWAY], "tools": TOOLS}
    (text,) = shown(tmp_path, base, row)
    assert text.endswith(
        'User:\nOslo?\n\nAssistant:\n{Thinking: Look.\nAnswer:\nCall: {"name": "find_country", "arguments": '
        '{"city": "Oslo"}}</s>}\n\nTool:\nNO\n\nAssistant:\n{Norway.</s>}'
    )


@pytest.mark.parametrize("key", ["chat_template", "train.args.chat_template_path"])
@pytest.mark.parametrize("source", ["qwen.jinja", "model-qwen2_5"])
def test_a_borrowed_template_ends_in_a_token_that_the_model_has(tmp_path, model, key, source):
    model("qwen2_5")
    (tmp_path / "qwen.jinja").write_bytes(template_text("qwen2_5").replace("\n", "\r\n").encode("utf-8-sig"))
    answers = trained(tmp_path, model(None), {"messages": [OSLO, call()], "tools": TOOLS}, f"{key}={source}")
    assert answers == [CALL.replace("<|im_end|>", "</s>")]


@pytest.mark.parametrize("source", ["none.jinja", "broken.jinja", "mute.jinja", "model-None", "acme/none"])
def test_a_template_that_cannot_be_used_is_a_mistake(tmp_path, model, source):
    (tmp_path / "broken.jinja").write_text("{% for %}")
    (tmp_path / "mute.jinja").write_text("{{ messages[0].role }}")
    job = job_of(tmp_path, model(None), [{"messages": [OSLO, NORWAY]}])
    (finding,) = orchestrator.check(job, [f"chat_template={source}"]).findings
    assert "chat_template" in finding.key if finding.key else finding.file.endswith(source)


def test_a_template_that_ends_no_turn_gets_the_end_token(tmp_path, model):
    (tmp_path / "open.jinja").write_text("{% for turn in messages %}{{ turn.content }} {% endfor %}")
    row = {"messages": [OSLO, assistant("It is Norway.")]}
    assert shown(tmp_path, model(None), row, "chat_template=open.jinja") == ["Oslo? {It is Norway. </s>}"]
