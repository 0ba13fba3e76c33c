"""YAML to plain data that remembers its lines.

Scalars stay text. The tree is built from the parser's events, so that a file which would expand beyond
reason is refused before it has.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from orchestrator.base.errors import BadInput, Mistake, quoted

MAX_VALUES = 10_000
MAX_CHARACTERS = 2**21
MAX_DEPTH = 20

Key = tuple[str | int, ...]


class PlainScalar(str):
    """A scalar without quotes, which may stand for a number or a boolean."""


def with_yaml_types(value: Any) -> Any:
    """Convert plain scalars to YAML 1.2's numbers and booleans, for the places where no field says what is meant."""
    if isinstance(value, dict):
        return {key: with_yaml_types(child) for key, child in value.items()}
    if isinstance(value, list):
        return [with_yaml_types(child) for child in value]
    if not isinstance(value, PlainScalar):
        return value
    if value.lower() in {"true", "false"}:
        return value.lower() == "true"
    if re.fullmatch(r"[-+]?\d{1,18}", value):
        return int(value)
    if re.fullmatch(r"[-+]?(\d{1,18}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", value):
        return float(value)
    return str(value)


def dotted(key: Key) -> str:
    """Spell a key like `train.steps`, without the indexes of lists."""
    return ".".join(part for part in key if isinstance(part, str))


@dataclass
class Document:
    """A YAML file's data, and the line of each key."""

    data: Any = None
    lines: dict[Key, int] = field(default_factory=dict)
    mistakes: list[Mistake] = field(default_factory=list)
    """The mistakes that did not stop the reading, such as a repeated key."""


def parse(text: str, file: str) -> Document:
    """Parse YAML. Raises `BadInput` for a mistake that stops the reading."""
    # Text pasted from a web page is often indented with no-break spaces.
    text = re.sub(r"^[ \xa0]+|(?<=[:-])\xa0", lambda match: " " * len(match[0]), text, flags=re.MULTILINE)
    if "\t" in text:
        text = re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE)
    try:
        return _DocumentBuilder(YAML(typ="safe", pure=True).parse(text), file).document()
    except MarkedYAMLError as error:
        raise BadInput(_syntax_mistake(error, text, file)) from None
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        problem = f"not valid YAML: {str(error).splitlines()[0]}"
        raise BadInput(Mistake(problem, "remove it, or type the line again", file, line)) from None


def _syntax_mistake(error: MarkedYAMLError, text: str, file: str) -> Mistake:
    context = error.context or ""
    problem = error.problem or ""
    mark = error.problem_mark
    if "'`'" in problem:
        fix = "remove the ``` lines that came along when the text was copied"
    elif "'\\t'" in problem:
        fix = "use spaces, not tabs"
    elif "escape" in problem:
        fix = "use single quotes around text with backslashes"
    elif re.search("flow|quoted", context):
        mark = error.context_mark or mark
        fix = "close the bracket or quote that opens on this line"
    elif "simple key" in context:
        mark = error.context_mark
        fix = "write key: value, with a space after the colon"
    else:
        fix = "line the key up with its neighbours, put a space after its colon, and quote a value with ': ' in it"
    line = min(mark.line, text.rstrip().count("\n")) + 1 if mark else 1
    return Mistake(f"not valid YAML: {problem}", fix, file, line)


class _DocumentBuilder:
    """Builds a `Document` from the parser's events, within the limits on its size and depth."""

    def __init__(self, stream: Iterator[Any], file: str) -> None:
        self._stream = stream
        self._file = file
        self._result = Document()
        self._anchors: dict[str, Any] = {}
        self._values = 0
        self._characters = 0

    def document(self) -> Document:
        for event in self._stream:
            if isinstance(event, events.DocumentStartEvent):
                value = self._value(next(self._stream), ())
                if value is not None and self._result.data is not None:
                    self._refuse(event, "a second YAML document starts here", "keep one job in each file")
                if value is not None:
                    self._result.data = value
        return self._result

    def _value(self, event: Any, key: Key) -> Any:
        self._result.lines.setdefault(key, event.start_mark.line + 1)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                fix = "put quotes around a value that starts with *"
                self._refuse(event, f"{quoted('*' + event.anchor)} refers to no earlier anchor", fix)
            return self._copy(self._anchors[event.anchor], event, len(key))
        if event.tag is not None and str(event.tag) not in {"!", "tag:yaml.org,2002:str"}:
            self._refuse(event, f"the tag {quoted(event.tag)} is not supported", "remove it, or quote the value")
        self._count(event, getattr(event, "value", None), len(key))
        value: Any
        if isinstance(event, events.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, events.SequenceStartEvent):
            value = [self._value(child, (*key, index)) for index, child in enumerate(self._children())]
        else:
            value = self._mapping(key)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _scalar(self, event: Any) -> str | None:
        if event.style or event.tag is not None:
            return str(event.value)
        if event.value in {"", "~", "null", "Null", "NULL"}:
            return None
        curly = re.fullmatch("\u201c(.*)\u201d|\u2018(.*)\u2019", event.value)
        if curly:
            return curly[1] or curly[2] or ""
        return PlainScalar(event.value)

    def _mapping(self, key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._children():
            if not isinstance(event, events.ScalarEvent):
                self._refuse(event, "a key must be a word", "put quotes around a value that starts with { or [")
            name = str(self._scalar(event) or event.value)
            line = event.start_mark.line + 1
            if re.search(r"[\ud800-\udfff]", name):
                self._refuse(event, f"the key {quoted(name)} is not text", "type it again")
            inner = (*key, name)
            first = self._result.lines.setdefault(inner, line)
            value = self._value(next(self._stream), inner)
            if name == "<<":
                parts = value if isinstance(value, list) else [value]
                for part in parts:
                    if not isinstance(part, dict):
                        self._refuse(event, "<< merges only mappings", "refer to an anchored mapping")
                    merged = part | merged
            elif name in own:
                problem = f"is repeated; it is first set on line {first}"
                self._result.mistakes.append(Mistake(problem, "keep one of them", self._file, line, dotted(inner)))
            else:
                own[name] = value
        return merged | own

    def _children(self) -> Iterator[Any]:
        for event in self._stream:
            if isinstance(event, events.CollectionEndEvent):
                return
            yield event

    def _copy(self, value: Any, event: Any, depth: int) -> Any:
        self._count(event, value, depth)
        if isinstance(value, dict):
            return {key: self._copy(child, event, depth + 1) for key, child in value.items()}
        if isinstance(value, list):
            return [self._copy(child, event, depth + 1) for child in value]
        return value

    def _count(self, event: Any, value: Any, depth: int) -> None:
        self._values += 1
        if isinstance(value, str):
            self._characters += len(value)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            problem = "with its aliases expanded, the file is too large for a job"
            self._refuse(event, problem, f"keep it under {MAX_VALUES:,} values, with data in files of its own")
        if depth > MAX_DEPTH:
            self._refuse(event, f"values are nested more than {MAX_DEPTH} deep", "flatten them")

    def _refuse(self, event: Any, problem: str, fix: str) -> NoReturn:
        mistake = Mistake(problem, fix, self._file, event.start_mark.line + 1)
        raise BadInput([*self._result.mistakes, mistake])
