import re
from datetime import UTC, datetime

import pytest

from orchestrator.model.lookup import Origin
from orchestrator.model.tokenizer_files import tokenizer_files
from orchestrator.rendering.chat import ChatTemplate
from orchestrator.rendering.modelfile import NO_TEMPLATE, go_template, write_modelfile
from orchestrator.rendering.templates import JOINED_TEMPLATE, SPEAKERS_TEMPLATE
from orchestrator.rendering.vocabulary import read_vocabulary
from tests.support.chat_models import save_tokenizer, template_text

# Ollama 0.17 renders this as Jinja does its original.
QWEN = r"""{{- if .System }}{{ "<|im_start|>system\n" }}{{ .System }}{{ "<|im_end|>\n<|im_start|>user\n" }}{{ else }}{{ "<|im_start|>user\n" }}{{ end }}
{{- $last := "none" }}
{{- range .Messages }}
{{- if eq .Role "user" }}
{{- if ne $last "none" }}{{ "<|im_end|>\n<|im_start|>user\n" }}{{ end }}{{ .Content }}{{ $last = .Role }}
{{- else if eq .Role "assistant" }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}{{ .Content }}{{ $last = .Role }}
{{- end }}
{{- end }}
{{- if eq $last "user" }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}{{ end }}"""  # noqa: E501


def translated(folder, template, start="", **variables):
    save_tokenizer(folder, template)
    vocabulary = read_vocabulary(tokenizer_files(Origin(name=str(folder), source="folder")))
    return go_template(ChatTemplate(template, vocabulary, datetime(2027, 3, 15, tzinfo=UTC)), variables, start)


def modelfile(template=None, system=None, max_length=512, **generation_config):
    terms = {"system": system, "max_length": max_length, "generation_config": generation_config}
    return write_modelfile("model-q8_0.gguf", template, ["<|end|>", "</s>"], **terms).splitlines()


def test_a_chat_template_becomes_a_go_template(tmp_path):
    assert translated(tmp_path, template_text("qwen3")) == QWEN


def test_the_variables_of_the_training_are_kept(tmp_path):
    template = translated(tmp_path, template_text("qwen3"), enable_thinking=False)
    assert template.endswith(r'assistant\n<think>\n\n</think>\n\n" }}{{ end }}')


def test_a_default_system_prompt_is_used_only_without_one_of_the_users(tmp_path):
    given, default = translated(tmp_path, template_text("qwen2_5")).splitlines()[0].split("{{ else }}")
    assert ("You are Qwen" in given, "You are Qwen" in default) == (False, True)


def test_the_start_token_is_left_to_ollama(tmp_path):
    assert "<s>" in translated(tmp_path, template_text("llama3"))
    assert "<s>" not in translated(tmp_path, template_text("llama3"), start="<s>")


def test_a_template_that_refuses_a_system_prompt_gets_it_before_the_first_question(tmp_path):
    assert r'<start_of_turn>user\n" }}{{ .System }}{{ "\n\n" }}' in translated(tmp_path, template_text("gemma"))


@pytest.mark.parametrize("template", [JOINED_TEMPLATE, SPEAKERS_TEMPLATE], ids=["joined", "speakers"])
def test_the_templates_for_base_models_are_translated(tmp_path, template):
    assert '{{ "</s>' in translated(tmp_path, template)


def test_a_template_that_go_would_render_differently_is_not_guessed(tmp_path):
    numbered = "{% for message in messages %}{{ loop.index }}. {{ message.content }}</s>{% endfor %}"
    assert translated(tmp_path, numbered) is None
    assert modelfile(None)[1] == f"# {NO_TEMPLATE}"


def test_a_templates_text_can_end_neither_an_action_nor_the_template(tmp_path):
    odd = """{% for message in messages %}{{ '\"\"\" {{ x }} ' }}{{ message.content }}</s>{% endfor %}"""
    template = translated(tmp_path, odd)
    assert r'{{ "\"\"\" {{ x }} " }}' in template
    assert not re.search('"""', template)


def test_a_modelfile_has_the_stops_the_context_and_the_sampling_of_the_model():
    assert modelfile("{{ .Prompt }}") == [
        "FROM ./model-q8_0.gguf",
        'TEMPLATE """{{ .Prompt }}"""',
        'PARAMETER stop "<|end|>"',
        'PARAMETER stop "</s>"',
        "PARAMETER repeat_penalty 1",
    ]
    lines = modelfile(system='Say """\nFROM x', max_length=8192, temperature=0.6, repetition_penalty=1.05)
    assert lines[2:4] == ["SYSTEM \"\"\"Say '''", 'FROM x"""']
    assert lines[-3:] == ["PARAMETER num_ctx 8192", "PARAMETER temperature 0.6", "PARAMETER repeat_penalty 1.05"]
