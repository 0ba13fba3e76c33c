"""config.yaml in the state folder: what belongs to the user, and not to a job."""

import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import time, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_core import ErrorDetails

from orchestrator.base.decoding import decode
from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.home import home
from orchestrator.base.wording import closest, listed
from orchestrator.job.document import Key, dotted, parse
from orchestrator.job.spec import Section
from orchestrator.job.times import TimeOfDay, read_duration
from orchestrator.job.values import Dollars, Gibibytes, InvalidValue, Line, StoreLocation, Url, one_of

HUB_FREE_GIB = 100e9 / 2**30
SHORTEST_TEAM_KEY = 24
KEEP_FOR = timedelta(days=30)
CONFIG_NAME = "config.yaml"

ControllerPlace = Literal["here", "remote"]
S = TypeVar("S", bound=Section)


class S3Settings(Section):
    """Where the service behind an s3:// store is."""

    endpoint: Url | None = None
    region: Line | None = None


def _one_or_several(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _read_team_key(value: Any) -> str:
    if not isinstance(value, str) or len(value) < SHORTEST_TEAM_KEY:
        fix = "use what `openssl rand -base64 32` prints"
        raise InvalidValue(f"is not a text of at least {SHORTEST_TEAM_KEY} characters", fix)
    return value


def _read_keep_for(value: Any) -> timedelta | None:
    if value is None:
        # Without a value, monthly_budget means no limit. Whoever means that here must not lose files.
        raise InvalidValue("has no value", "write it in days, like 30d, or write never")
    text = str(value).strip().lower()
    if text in {"never", "forever"}:
        return None
    if re.fullmatch(r"[\d.]+ ?m?", text):
        # Whoever means months must not lose files after minutes.
        raise InvalidValue(f"{text} is ambiguous", "write it in days, like 90d, or write never")
    return read_duration(value, "90d, 12h or never")


class _File(Section):
    store: StoreLocation | None = None
    controller: Annotated[ControllerPlace, one_of(ControllerPlace)] = "here"
    team_key: Annotated[str, BeforeValidator(_read_team_key)] | None = None
    s3: S3Settings = Field(default_factory=S3Settings)
    providers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    hub_storage: Gibibytes = HUB_FREE_GIB
    monthly_budget: Dollars | None = None
    notify: Annotated[tuple[str, ...], BeforeValidator(_one_or_several)] = ()
    digest_at: TimeOfDay = time(8)
    keep_for: Annotated[timedelta | None, BeforeValidator(_read_keep_for)] = KEEP_FOR


@dataclass(frozen=True)
class Settings:
    """The contents of config.yaml. A provider's section is checked only when that provider reads it."""

    store: str | None = None
    controller: ControllerPlace = "here"
    team_key: str | None = field(default=None, repr=False)
    """Locks what commands and a remote controller write for each other."""
    s3: S3Settings = field(default_factory=S3Settings)
    providers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    lines: Mapping[Key, int] = field(default_factory=dict)
    """The line on which each key stands, for messages."""
    hub_storage: float = HUB_FREE_GIB
    monthly_budget: float | None = None
    notify: tuple[str, ...] = field(default=(), repr=False)
    """Apprise's URLs, in which ${NAME} stands for a variable."""
    digest_at: time = time(8)
    keep_for: timedelta | None = KEEP_FOR
    """How long a run that has succeeded keeps its checkpoints and data. None is for ever."""

    def of(self, provider: str, model: type[S]) -> S:
        """Read a provider's section, and check it against that provider's own model."""
        return _validate(model, self.providers.get(provider, {}), ("providers", provider), self.lines)


def settings_path() -> Path:
    return Path(named_config() or home() / CONFIG_NAME)


def named_config() -> str | None:
    """Give the absolute path of the config.yaml that the environment names, if it names one."""
    chosen = os.environ.get("ORCHESTRATE_CONFIG")
    return str(Path(chosen).expanduser().absolute()) if chosen else None


def controller_variables() -> dict[str, str]:
    """Give the variables with which a controller, in whatever folder, has this command's state and config.yaml."""
    config = named_config()
    return {"ORCHESTRATE_HOME": str(home())} | ({"ORCHESTRATE_CONFIG": config} if config else {})


def load_settings(path: Path | None = None) -> Settings:
    """Read config.yaml, which need not exist. Raises `BadInput` for mistakes in it."""
    path = path or settings_path()
    return _parse_settings(_read_text(path), str(path))


def read_settings_text() -> str:
    return _read_text(settings_path())


@lru_cache(maxsize=1)
def _parse_settings(text: str, path: str) -> Settings:
    """Parse the text once, since a controller reads the file again and again to see an edit."""
    document = parse(text, path)
    if document.mistakes:
        raise BadInput(document.mistakes)
    file = _validate(_File, _without_blanks(document.data or {}), (), document.lines)
    return Settings(**dict(file), lines=document.lines)


def save_provider_settings(provider: str, values: Mapping[str, Any]) -> None:
    """Change some keys of one provider."""
    save_settings(values, ("providers", provider))


def save_settings(values: Mapping[str, Any], section: tuple[str, ...] = ()) -> None:
    """Change some keys of config.yaml or of a section of it, and keep the user's other keys and comments."""
    from ruamel.yaml import YAML

    yaml = YAML()
    data = keys = yaml.load(_read_text(settings_path())) or {}
    for name in section:
        keys[name] = keys.get(name) or {}
        keys = keys[name]
    keys.update(values)
    text = io.StringIO()
    yaml.dump(data, text)
    partial = settings_path().with_suffix(".partial")
    partial.touch(0o600)
    partial.write_text(text.getvalue(), "utf-8")
    partial.replace(settings_path())


def _read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise BadInput(Mistake(f"can't be read: {error.strerror}", "mend or remove it", str(path))) from None


def _without_blanks(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return {key: _without_blanks(value) for key, value in data.items() if value is not None or key == "keep_for"}


def _validate(model: type[S], data: Any, section: Key, lines: Mapping[Key, int]) -> S:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise BadInput([_mistake(detail, model, section, lines) for detail in error.errors()]) from None


def _mistake(detail: ErrorDetails, model: type[Section], section: Key, lines: Mapping[Key, int]) -> Mistake:
    key = (*section, *detail["loc"])
    problem = detail["msg"].lower()
    fix = "see docs/reference/providers.md"
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, InvalidValue):
        problem = cause.problem
        fix = cause.fix
    elif detail["type"] == "extra_forbidden":
        problem = "is not a known key"
        if len(detail["loc"]) == 1:
            guess = closest(str(key[-1]), model.model_fields)
            fix = f"did you mean {guess}?" if guess else f"use one of {listed(model.model_fields)}"
    return Mistake(problem, fix, str(settings_path()), _nearest_line(key, lines), dotted(key))


def _nearest_line(key: Key, lines: Mapping[Key, int]) -> int | None:
    """Find the line of a key, or else of the innermost section around it."""
    for end in range(len(key), 0, -1):
        if key[:end] in lines:
            return lines[key[:end]]
    return None
