"""What a conversion reports, and the YAML that it writes."""

import io
from collections.abc import Iterable
from typing import Any

from pydantic import computed_field
from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter

from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import printable
from orchestrator.job.document import PlainScalar, with_yaml_types


class NotCarried(Frozen):
    """A setting that the written file does not keep, and why."""

    key: str
    reason: str

    def __str__(self) -> str:
        return f"{self.key}: {self.reason}"


class Converted(Frozen):
    """The files that a conversion wrote, what it left out, and what the user has to do next."""

    files: tuple[str, ...]
    not_carried: tuple[NotCarried, ...]
    todo: tuple[str, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def left_out(self) -> tuple[str, ...]:
        """`not_carried`, each as `key: reason`."""
        return tuple(map(str, self.not_carried))


class _Representer(RoundTripRepresenter):
    def represent_text(self, value: str) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:str", value, style="|" if "\n" in value else None)

    def represent_plain_scalar(self, value: PlainScalar) -> Any:
        """A number stays one only if it is written back as it was typed: 1.10 and 007 are not."""
        converted = with_yaml_types(value)
        return self.represent_data(converted if str(converted) == value else str(value))


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_representer(PlainScalar, _Representer.represent_plain_scalar)


def as_yaml(data: dict[str, Any], title: str, not_carried: Iterable[NotCarried]) -> str:
    """Write the keys below a comment that lists what was left out."""
    yaml = YAML()
    yaml.Representer = _Representer
    # SkyPilot reads YAML 1.1, where a bare no or 1:30 is not text.
    yaml.version = (1, 1)
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(data, text)
    comments = [title, *(f"Left out: {' '.join(printable(str(setting)).split())}" for setting in not_carried)]
    return "".join(f"# {comment}\n" for comment in comments) + text.getvalue().partition("---\n")[2]
