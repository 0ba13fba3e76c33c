"""Chooses a chat template, and runs one as transformers does."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from orchestrator.data.rows import Row
from orchestrator.job.spec import Job
from orchestrator.rendering.vocabulary import Vocabulary

PLAIN = "plain"

JOINED_TEMPLATE = """\
{% for message in messages %}
{{ message.content -}}
{% if message.role == 'system' %}{{ '\\n\\n' -}}
{% elif message.role == 'assistant' %}{{ eos_token -}}
{% elif not message.content[-1:].isspace() %}{{ '\\n' -}}
{% endif %}
{% endfor %}"""
"""For a base model and rows of a prompt and its completion, which need no names for the speakers."""

SPEAKERS_TEMPLATE = """\
{% if tools %}
Tools:
{% for tool in tools %}
{{ (tool.function or tool) | tojson }}
{% endfor %}

{% endif %}
{% for message in messages %}
{{ message.role | capitalize }}:
{% if message.role == 'assistant' %}
{% if message.reasoning_content %}
Thinking: {{ message.reasoning_content }}
Answer:
{% endif %}
{{ message.content or '' -}}
{% for call in message.tool_calls or [] %}
{{ '\\n' if message.content or not loop.first }}Call: {{ (call.function or call) | tojson -}}
{% endfor %}
{{ eos_token }}
{% else %}
{{ message.content }}
{% endif %}

{% endfor %}
{% if add_generation_prompt %}
Assistant:
{% endif %}"""
"""For a base model and conversations. It has only ordinary words, and the end token that the model knows."""


def choose_template(job: Job, templates: Mapping[str, str], vocabulary: Vocabulary, rows: Iterable[Row]) -> str:
    """Choose the one of `templates` that suits the rows, or a plain one if there is none."""
    if job.chat_template == PLAIN:
        return _with_start_token(SPEAKERS_TEMPLATE, vocabulary)
    has_tools = has_turns = False
    for row in rows:
        has_tools |= "tools" in row
        has_turns |= "text" in row or any(isinstance(value, list) for value in row.values())
    if has_tools and "tool_use" in templates:
        return templates["tool_use"]
    return templates.get("default") or _with_start_token(
        SPEAKERS_TEMPLATE if has_turns else JOINED_TEMPLATE, vocabulary
    )


def _with_start_token(body: str, vocabulary: Vocabulary) -> str:
    if not vocabulary.start:
        return body
    return "{{ " + json.dumps(vocabulary.start, ensure_ascii=False) + " -}}\n" + body


@lru_cache(8)
def compile_template(template: str) -> Template:
    """Compile a template with the filters and functions that transformers gives it. Raises `TemplateError`."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    # The generation tag only marks text, and a block of this kind renders the same.
    template = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1with", template)
    return environment.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endwith", template))


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
