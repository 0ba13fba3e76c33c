"""Finds a job's tokenizer and chat template on this computer."""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from jinja2 import TemplateError

from orchestrator.base.errors import BadInput, quoted
from orchestrator.base.home import offline
from orchestrator.data.fields import BadRow
from orchestrator.data.rows import Row
from orchestrator.job.load import JobFile, read_text
from orchestrator.job.paths import resolve
from orchestrator.model.lookup import Model, Origin
from orchestrator.model.tokenizer_files import tokenizer_files
from orchestrator.rendering.renderer import Renderer
from orchestrator.rendering.templates import PLAIN, choose_template, compile_template
from orchestrator.rendering.vocabulary import NoTokenizer, read_templates, read_vocabulary

_WHAT_IT_TAKES = "give auto, plain, a .jinja file, or the folder or the Hub id of a model that has one"


def borrowed_templates(source: JobFile) -> dict[str, str] | None:
    """Read the templates that `chat_template` names. None if it leaves the choice to us. Raises `BadInput`."""
    typed = source.job.chat_template
    if typed in {"auto", PLAIN}:
        return None
    path = resolve(typed, source.folder)
    try:
        if path.suffix.lower() in {".jinja", ".jinja2", ".j2"} or path.is_file():
            templates = {"default": read_text(path, "correct chat_template; it is relative to the job file")}
        elif path.is_dir():
            templates = read_templates(tokenizer_files(Origin(name=str(path), source="folder")))
        else:
            templates = read_templates(tokenizer_files(Origin(name=typed, source="hub")))
        compile_template(templates["default"])
    except KeyError:
        problem = f"no chat template was found in {quoted(typed)}"
        if offline() and not path.exists():
            problem += " while offline"
        raise BadInput(source.mistake("chat_template", problem, _WHAT_IT_TAKES)) from None
    except (TemplateError, OSError, ValueError) as error:
        raise BadInput(source.mistake("chat_template", f"can't be read: {error}", _WHAT_IT_TAKES)) from None
    return templates


def load_renderer(source: JobFile, model: Model, borrowed: dict[str, str] | None, rows: Iterable[Row]) -> Renderer:
    """Load the model's tokenizer, choose the template that suits `rows`, and make their renderer.

    Raises `NoTokenizer`, and `BadInput` for a template that can show no answer.
    """
    vocabulary = read_vocabulary(_files(model))
    inherited = model.earlier_run.chat_template if model.earlier_run else None
    templates = borrowed or ({"default": inherited} if inherited else vocabulary.templates)
    template = choose_template(source.job, templates, vocabulary, rows)
    try:
        return Renderer(vocabulary, template, source.job, datetime.now(UTC))
    except BadRow as bad:
        key = "chat_template" if borrowed else "model"
        raise BadInput(source.mistake(key, bad.problem, bad.fix)) from None


def _files(model: Model) -> dict[str, Path]:
    """Gather the tokenizer's files. An adapter's own come first, because its run may have given it a template."""
    files = tokenizer_files(model.tokenizer or model)
    own = tokenizer_files(model.adapter) if model.adapter else {}
    if "tokenizer_config.json" in own:
        files = {name: path for name, path in files.items() if name in {"config.json", "generation_config.json"}} | own
    if "tokenizer.json" not in files:
        raise NoTokenizer(f"there is no tokenizer.json of {model.name} on this computer")
    return files
