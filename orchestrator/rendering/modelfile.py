"""Writes Ollama's Modelfile, with a Go template that renders a chat as the Jinja template of the training does.

No template is known by name: the texts between the turns are read off made-up conversations, and then tried on others.
The Go template has no tools and no thoughts. For a model with either, Ollama 0.30 prefers the Jinja in the GGUF file.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from orchestrator.data.fields import BadRow
from orchestrator.data.messages import Messages
from orchestrator.rendering.chat import ChatTemplate, Variables

OLLAMA_CONTEXT = 4096
"""The tokens that Ollama gives a model on a small GPU. It drops the start of a longer conversation."""
NO_TEMPLATE = "This chat template has no equal in Go. Ollama 0.30 or newer takes the one in the GGUF file."

_SAMPLING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "repeat_penalty"}
_SYSTEM = "Zq0told"
_MADE_UP = re.compile(r"Zq\d[a-z]+")

_GO_TEMPLATE = """\
{{{{- if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}
{{{{- $last := "none" }}}}
{{{{- range .Messages }}}}
{{{{- if eq .Role "user" }}}}
{{{{- if ne $last "none" }}}}{before_question}{{{{ end }}}}{{{{ .Content }}}}{{{{ $last = .Role }}}}
{{{{- else if eq .Role "assistant" }}}}{before_answer}{{{{ .Content }}}}{{{{ $last = .Role }}}}
{{{{- end }}}}
{{{{- end }}}}
{{{{- if eq $last "user" }}}}{ending}{{{{ end }}}}"""


class _Joints(NamedTuple):
    """What a template writes around the words of a conversation."""

    opening: str
    """Before the first question, if there is no system prompt."""
    before_system: str
    after_system: str
    before_answer: str
    before_question: str
    ending: str

    def render(self, messages: Messages) -> str:
        """Do what the Go template does with a conversation that ends in a question."""
        first, *others = messages
        text = self.opening
        if first["role"] == "system":
            text = self.before_system + first["content"] + self.after_system
            first, *others = others
        text += first["content"]
        for message in others:
            text += (self.before_question if message["role"] == "user" else self.before_answer) + message["content"]
        return f"{text}{self.ending}"


def go_template(chat: ChatTemplate, variables: Variables, start: str) -> str | None:
    """Translate a chat template, or return None if that would change a prompt.

    `start` is the token that Ollama itself puts in front.
    """
    try:
        opening, before_answer, before_question, ending = _MADE_UP.split(chat.prompt(_turns(3), variables))
        with_system = _system_joints(chat, variables)
        before_system, after_system = with_system or (opening, "\n\n")
        joints = _Joints(opening, before_system, after_system, before_answer, before_question, ending)
        trials = [_turns(count) for count in (1, 3, 7)]
        if with_system:
            trials += [_turns(count, system=True) for count in (1, 3, 7)]
        if any(joints.render(trial) != chat.prompt(trial, variables) for trial in trials):
            return None
    except (BadRow, ValueError):
        return None
    joints = joints._replace(opening=opening.removeprefix(start), before_system=before_system.removeprefix(start))
    return _GO_TEMPLATE.format_map({name: _go_text(text) for name, text in joints._asdict().items()})


def _system_joints(chat: ChatTemplate, variables: Variables) -> tuple[str, str] | None:
    """Find what stands before and after a system prompt. None if the template has no place for one."""
    try:
        prompt = chat.prompt(_turns(1, system=True), variables)
    except BadRow:
        return None
    if _SYSTEM not in prompt:
        return None
    before, after, _ = _MADE_UP.split(prompt)
    return before, after


def _turns(count: int, *, system: bool = False) -> Messages:
    turns = [{"role": ("user", "assistant")[number % 2], "content": f"Zq{number + 1}said"} for number in range(count)]
    return [{"role": "system", "content": _SYSTEM}, *turns] if system else turns


def _go_text(text: str) -> str:
    """Write text as a string in an action, where neither Go nor the Modelfile reads anything into it."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def write_modelfile(
    gguf_name: str,
    template: str | None,
    stops: Sequence[str],
    *,
    system: str | None,
    max_length: int,
    generation_config: Mapping[str, Any],
) -> str:
    """Write the Modelfile for a GGUF file beside it."""
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""' if template else f"# {NO_TEMPLATE}"]
    if system:
        # The format has no escapes, and three quotes before a space would end the text.
        lines.append('SYSTEM """' + re.sub(r'"""(?=\s)', "'''", system) + '"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    if max_length > OLLAMA_CONTEXT:
        lines.append(f"PARAMETER num_ctx {max_length}")
    # Ollama's own penalty would steer a model away from the repeated keys and brackets that it was taught.
    sampling = {"repetition_penalty": 1, **generation_config}
    lines += [f"PARAMETER {theirs} {sampling[name]}" for name, theirs in _SAMPLING.items() if sampling.get(name)]
    return "\n".join(lines) + "\n"
