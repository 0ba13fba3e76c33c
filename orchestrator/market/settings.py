"""config.yaml in the state folder: what belongs to the user, and not to a job."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import time
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, ValidationError

from orchestrator.base.decoding import decode
from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.home import home
from orchestrator.base.wording import closest, listed
from orchestrator.job.document import Key, dotted, parse
from orchestrator.job.spec import Section
from orchestrator.job.times import TimeOfDay
from orchestrator.job.values import Dollars, Gibibytes, Line, StoreLocation, Url, Wrong

HUB_FREE_GIB = 100e9 / 2**30

S = TypeVar("S", bound=Section)


class S3Settings(Section):
    endpoint: Url | None = None
    region: Line | None = None


class _File(Section):
    store: StoreLocation | None = None
    s3: S3Settings = Field(default_factory=S3Settings)
    providers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    hub_storage: Gibibytes = HUB_FREE_GIB
    monthly_budget: Dollars | None = None
    notify: Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = ()
    digest_at: TimeOfDay = time(8)


@dataclass(frozen=True)
class Settings:
    store: str | None = None
    s3: S3Settings = field(default_factory=S3Settings)
    providers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    lines: Mapping[Key, int] = field(default_factory=dict)
    hub_storage: float = HUB_FREE_GIB
    monthly_budget: float | None = None
    notify: tuple[str, ...] = field(default=(), repr=False)
    """Apprise's URLs, in which ${NAME} stands for a variable."""
    digest_at: time = time(8)

    def of(self, provider: str, model: type[S]) -> S:
        """A provider's section, checked against that provider's own model."""
        return _validate(model, self.providers.get(provider, {}), ("providers", provider), self.lines)


def settings_path() -> Path:
    return home() / "config.yaml"


def load_settings() -> Settings:
    document = parse(_text(), str(settings_path()))
    if document.mistakes:
        raise BadInput(document.mistakes)
    file = _validate(_File, _without_blanks(document.data or {}), (), document.lines)
    return Settings(**dict(file), lines=document.lines)


def save_provider_settings(provider: str, values: Mapping[str, Any]) -> None:
    """Change some keys of one provider, and keep the user's other keys and comments."""
    from ruamel.yaml import YAML

    yaml, text = YAML(), io.StringIO()
    data = yaml.load(_text()) or {}
    data["providers"] = data.get("providers") or {}
    data["providers"][provider] = data["providers"].get(provider) or {}
    data["providers"][provider].update(values)
    yaml.dump(data, text)
    partial = settings_path().with_suffix(".partial")
    partial.write_text(text.getvalue(), "utf-8")
    partial.replace(settings_path())


def _text() -> str:
    try:
        return decode(settings_path().read_bytes(), str(settings_path()))
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise BadInput(Mistake(f"can't be read: {error.strerror}", "mend or remove it", str(settings_path()))) from None


def _without_blanks(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return {key: _without_blanks(value) for key, value in data.items() if value is not None}


def _validate(model: type[S], data: Any, section: Key, lines: Mapping[Key, int]) -> S:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        mistakes = []
        for detail in error.errors():
            key = (*section, *detail["loc"])
            problem, fix = detail["msg"].lower(), "see docs/reference/providers.md"
            if isinstance(wrong := detail.get("ctx", {}).get("error"), Wrong):
                problem, fix = wrong.problem, wrong.fix
            elif detail["type"] == "extra_forbidden":
                problem, guess = "is not a known key", closest(str(key[-1]), model.model_fields)
                if len(detail["loc"]) == 1:
                    fix = f"did you mean {guess}?" if guess else f"use one of {listed(model.model_fields)}"
            line = next((lines[key[:end]] for end in range(len(key), 0, -1) if key[:end] in lines), None)
            mistakes.append(Mistake(problem, fix, str(settings_path()), line, dotted(key)))
        raise BadInput(mistakes) from None
