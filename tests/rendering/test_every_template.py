"""The renderer against transformers, with each chat template that the pinned TRL ships."""

import json
import re
from dataclasses import replace
from datetime import datetime

import pytest

from orchestrator.data.fields import BadRow
from orchestrator.data.rows import normalise
from orchestrator.rendering.renderer import Renderer
from orchestrator.rendering.vocabulary import read_vocabulary
from tests.support.chat_models import TEMPLATES, TOOLS, assistant, call, save_tokenizer, template_text, user
from tests.support.jobs import job_with

pytestmark = pytest.mark.slow

RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "find_country", "content": "RESULT"}
ROWS = {
    "turns": {"messages": [user("ASKED 1"), assistant("It is SAID 1"), user("ASKED 2"), assistant("SAID 2")]},
    "system": {"messages": [{"role": "system", "content": "RULES"}, user("ASKED 1"), assistant("SAID 1")]},
    "weights": {"messages": [user("ASKED 1"), assistant("WRONG", weight=0), user("ASKED 2"), assistant("SAID 2")]},
    "calls": {"messages": [user("ASKED 1"), call("CITY"), RESULT, assistant("SAID 2")], "tools": TOOLS},
    "thoughts": {
        "messages": [
            *(user("ASKED 1"), assistant("SAID 1", reasoning_content="MUSED 1")),
            *(user("ASKED 2"), assistant("SAID 2", reasoning_content="MUSED 2")),
        ]
    },
    "think tags": {"messages": [user("ASKED 1"), assistant("<think>\nMUSED 1\n</think>\n\nSAID 1")]},
}


def in_use(tokenizer, renderer, messages, options):
    """The prompt that transformers makes, or None if the template refuses the messages."""
    message_format = renderer.chat.message_format
    try:
        shown = [message_format.for_template(message) for message in message_format.prepare(messages, ())]
        return tokenizer.apply_chat_template(shown, add_generation_prompt=True, **options)["input_ids"]
    except Exception:
        return None


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_is_trained_after_the_prompt_of_apply_chat_template_or_the_row_is_refused(tmp_path, name):
    from transformers import PreTrainedTokenizerFast

    template = template_text(name)
    save_tokenizer(tmp_path, template, adds_start=True)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    vocabulary = read_vocabulary({path.name: path for path in tmp_path.iterdir()})
    if "[gMASK]" in template:  # GLM's generation config has these.
        vocabulary = replace(vocabulary, stops=("</s>", "<|user|>", "<|observation|>"))
    renderer = Renderer(vocabulary, template, job_with(), datetime.now().astimezone())
    for case, record in ROWS.items():
        messages, options = record["messages"], {"tools": record.get("tools")}
        try:
            examples = renderer.render(normalise(record, {})[0]).examples
        except BadRow:
            assert case in {"system", "calls", "thoughts"}
            whole = in_use(tokenizer, renderer, messages, options | {"enable_thinking": True})
            needed = re.findall(r"RULES|CITY|RESULT|Country of a city|MUSED 2", json.dumps(record))
            assert whole is None or not all(text in tokenizer.decode(whole) for text in needed), case
            continue
        spans = [(example, span) for example in examples for span in re.finditer(b"\1+", example.trained)]
        turns = [n for n, turn in enumerate(messages) if turn["role"] == "assistant" and "weight" not in turn]
        for number, (example, span) in zip(turns, spans, strict=True):
            modes = [{}, {"enable_thinking": True, "thinking": True}] if "MUSED" in str(record) else [{}]
            prompts = [in_use(tokenizer, renderer, messages[:number], options | mode) for mode in modes]
            assert list(example.ids[: span.start()]) in prompts, case
            answer = tokenizer.decode(list(example.ids[span.start() : span.end()]))
            wanted = re.findall(r"(?:SAID|MUSED) \d|CITY", json.dumps(messages[number]))
            assert sorted(re.findall(r"(?:SAID|MUSED|ASKED) \d|CITY|RULES|RESULT|WRONG", answer)) == sorted(wanted), (
                case
            )
            stops = renderer.stops([example.ids[span.end() - 1]])
            assert [stop for stop in stops if stop in answer for _ in range(answer.count(stop))] == [
                tokenizer.decode(example.ids[span.end() - 1])
            ], case
            last_turn = tokenizer.decode(list(example.ids[: span.end()])).rpartition("ASKED")[2].rpartition("RESULT")[2]
            assert max(last_turn.count("<think>"), last_turn.count("</think>")) <= 1, case
            assert last_turn.count("<think>") <= last_turn.count("</think>"), case
        context = tokenizer.decode(list(examples[-1].ids))
        assert all(text in context for text in re.findall(r"ASKED \d|RULES|RESULT|WRONG", json.dumps(record))), case
