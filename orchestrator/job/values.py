"""The kinds of value in a job file, each read the way that people type it.

The file's scalars arrive here as text, so the field decides what `no`, `007` or `5e-6` means.
"""

import codecs
import math
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, PlainValidator, TypeAdapter, ValidationError, WithJsonSchema

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.wording import closest, listed
from orchestrator.catalog.gpus import canonical_gpu, gpu_names

T = TypeVar("T")

SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class InvalidValue(ValueError):
    """A value that its field can't take."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem = problem
        self.fix = fix


def option(flag: str, read: Callable[[Any], T], value: Any) -> T:
    """Read a value from the command line as the job file would. Raises `BadInput` that names the flag."""
    try:
        return read(value)
    except InvalidValue as wrong:
        raise BadInput(Mistake(wrong.problem, wrong.fix, flag)) from None


def read_scalar(value: Any, example: str) -> str:
    """Return a single value as text. `example` goes into the fix for a list, a section or nothing."""
    if value is None:
        raise InvalidValue("is empty", f"write it like {example}")
    if isinstance(value, dict | list | tuple):
        raise InvalidValue("takes a single value", f"write it like {example}")
    return str(value).strip()


def _schema(*types: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types)})


def read_number(value: Any, example: str = "0.5 or 2e-4") -> float:
    """Read a finite number, which may have commas between its thousands."""
    text = read_scalar(value, example)
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
        text = text.replace(",", "")
    elif re.fullmatch(r"\d+,\d+([eE]-?\d+)?", text):
        raise InvalidValue(f"{quoted(text)} has a decimal comma", f"write {text.replace(',', '.')}")
    try:
        result = float(text.replace("\u2212", "-"))
    except ValueError:
        result = math.nan
    if not math.isfinite(result):
        raise InvalidValue(f"{quoted(value)} is not a number", f"write it like {example}")
    return result


def read_whole(value: Any) -> int:
    """Read a whole number. One like 1.000 is refused, since it may mean a thousand."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value):
        raise InvalidValue(f"{quoted(value)} is ambiguous", f"write {value.replace('.', '')} or {float(value):.0f}")
    result = read_number(value, "16")
    if not result.is_integer():
        raise InvalidValue(f"{quoted(value)} is not a whole number", f"write {math.ceil(result)}")
    return int(result)


def _read_count_or_auto(value: Any) -> int | Literal["auto"]:
    if str(value).casefold() == "auto":
        return "auto"
    count = read_whole(value)
    if count < 1:
        raise InvalidValue(f"{count} is too small", "write auto, or a whole number from 1")
    return count


def _read_length_or_auto(value: Any) -> int | Literal["auto"]:
    length = _read_count_or_auto(value)
    if length != "auto" and not 2 <= length <= 2**24:
        raise InvalidValue(
            f"{length} is too {'small' if length < 2 else 'large'}", f"write auto, or 2 to {2**24:,} tokens"
        )
    return length


def _read_epochs_or_auto(value: Any) -> float | Literal["auto"]:
    if str(value).casefold() == "auto":
        return "auto"
    epochs = _above_zero(read_number(value, "3 or auto"))
    if epochs > 10**6:
        raise InvalidValue(f"{epochs:g} is too large", "write auto, or a number such as 3")
    return epochs


def _read_switch_or_auto(value: Any) -> bool | Literal["auto"]:
    if str(value).casefold() == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise InvalidValue("is neither true, false nor auto", "write auto") from None


def _read_share_or_steps(value: Any) -> float:
    text = read_scalar(value, "5% or 20 steps")
    if text.endswith("%") or re.fullmatch(r"0?\.\d+|[\d.]+[eE]-\d+", text):
        return read_share(text)
    steps = _read_steps(text)
    if steps < 0:
        raise InvalidValue(f"{steps} is negative", "write it like 5% or 20 steps")
    return steps


def _read_rows_or_share(value: Any) -> float:
    text = read_scalar(value, "1000 or 20%")
    if text == "100%":
        raise InvalidValue("100% is every row", "remove the key")
    if text.endswith("%") or re.fullmatch(r"0?\.\d+|[\d.]+[eE]-\d+", text):
        return _above_zero(read_share(text))
    return _above_zero(read_whole(text))


def _read_encoding(value: Any) -> str:
    name = read_line(value)
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise InvalidValue(
            f"{quoted(name)} is not a known encoding", "write it like cp1250, cp1252 or shift_jis"
        ) from None
    return codecs.lookup(name).name


def read_share(value: Any) -> float:
    """Read a share from 0 to below 1, such as `0.1` or `10%`."""
    text = read_scalar(value, "0.1 or 10%")
    share = read_number(text[:-1]) / 100 if text.endswith("%") else read_number(text, "0.1 or 10%")
    if not 0 <= share < 1:
        raise InvalidValue(f"{quoted(text)} is not a share below 1", "write it like 0.1 or 10%")
    return share


def read_dollars(value: Any) -> float:
    """Read an amount above 0, such as `5`, `$5` or `5 USD`."""
    text = read_scalar(value, "5 or $5")
    bare = re.sub(r"^(US)?\$|^USD|(\$|USD|dollars?)$", "", text, flags=re.IGNORECASE).strip()
    if not re.fullmatch(r"[-+\d.,_eE]+", bare):
        raise InvalidValue(f"{quoted(text)} is not an amount in US dollars", "write it like 5 or $5")
    usd = read_number(bare, "5 or $5")
    if usd <= 0:
        raise InvalidValue(f"{quoted(text)} leaves nothing to spend", "give an amount above 0, or remove the key")
    return usd


def _read_dollars_per_hour(value: Any) -> float:
    return read_dollars(re.sub(r"(/|per) ?(h|hr|hour)$", "", read_scalar(value, "2 or $2/h"), flags=re.IGNORECASE))


def _read_gibibytes(value: Any) -> float:
    text = read_scalar(value, "24GiB")
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([MGT])(?:i?B)?)?", text, flags=re.IGNORECASE)
    if not match or not float(match[1]):
        raise InvalidValue(f"{quoted(text)} is not a size", "write it like 24GiB")
    return float(match[1]) * {"M": 1 / 1024, "G": 1, "T": 1024}[(match[2] or "G").upper()]


def _read_steps(value: Any) -> int:
    return read_whole(re.sub(r" ?steps?$", "", read_scalar(value, "50 steps"), flags=re.IGNORECASE))


def read_line(value: Any) -> str:
    """Read one line of text that is not empty."""
    text = read_scalar(value, "a word or a path")
    if not text:
        raise InvalidValue("is empty", "give a value, or remove the key")
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text):
        fix = "keep it on one line; inside double quotes a backslash starts an escape, so use single quotes"
        raise InvalidValue(f"{quoted(text)} holds a control character", fix)
    return text


def _read_variable_name(value: Any) -> str:
    # The value is not repeated in the message, because it may be the secret itself.
    if not isinstance(value, str) or not re.fullmatch(r"(?!hf_\w{20})[A-Za-z_]\w*", value, flags=re.ASCII):
        fix = "list names only, such as HF_TOKEN, and export their values in your shell"
        raise InvalidValue("this is not the name of an environment variable", fix)
    return value


def _read_url(value: Any) -> str:
    text = read_line(value)
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~-]*)?", text, flags=re.ASCII):
        raise InvalidValue(
            "this is not a plain http or https address", "write it like https://host/path, without a login"
        )
    return text.rstrip("/")


def read_store(value: Any) -> str:
    """Read where a store is: a folder, or an s3:// or hf:// address."""
    text = read_line(value)
    scheme, separator, rest = text.partition("://")
    if not separator or scheme == "file":
        return text
    path = r"(/(?!\.\.?(/|$))[\w.=-]+)*/?"
    patterns = {"s3": rf"[a-z0-9][a-z0-9.-]{{1,62}}{path}", "hf": rf"buckets/\w[\w.-]*/\w[\w.-]*{path}"}
    if not re.fullmatch(patterns.get(scheme.lower(), "(?!)"), rest, flags=re.ASCII):
        fix = "give a folder, s3://BUCKET/PATH or hf://buckets/NAMESPACE/NAME, in letters, digits and . _ -"
        raise InvalidValue("this is not the address of a store", fix)
    return f"{scheme.lower()}://{rest.rstrip('/')}"


def _read_image(value: Any) -> str:
    text = read_line(value)
    if not re.fullmatch(r"[a-z0-9][\w.:/@-]{0,400}", text, flags=re.ASCII):
        raise InvalidValue(f"{quoted(text)} is not the name of an image", "write it like REGISTRY/NAME:TAG")
    return text


def _read_hub_repo(value: Any) -> str:
    text = re.sub(r"^(https?://)?(huggingface\.co|hf\.co)/|^hf://", "", read_line(value)).rstrip("/")
    part = r"\w([\w.-]{0,94}\w)?"
    if not re.fullmatch(f"({part}/)?{part}", text, flags=re.ASCII) or ".." in text or "--" in text:
        raise InvalidValue(f"{quoted(text)} is not the name of a Hugging Face repository", "write it like acme/support")
    return text


def _read_region(value: Any) -> str:
    text = read_line(value)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]{0,40}", text):
        raise InvalidValue(f"{quoted(text)} is not the code of a region", "write it like us-east-1")
    return text


def _read_gpu(value: Any) -> str:
    text = read_scalar(value, "T4")
    name = canonical_gpu(text)
    if name:
        return name
    raise InvalidValue(f"{quoted(text)} is not a known GPU", _suggest_choice(text, gpu_names()))


def _suggest_choice(typed: str, options: list[str]) -> str:
    guess = closest(typed, options)
    choices = f"choose from {listed(options)}"
    return f"did you mean {guess}? {choices}" if guess else choices


def pick(value: Any, options: Iterable[str]) -> str:
    """Return the option that `value` spells, in any letter case and with any punctuation."""
    options = list(options)
    text = read_scalar(value, options[0])
    for option in options:
        if re.sub(r"[\W_]", "", text).casefold() == re.sub(r"[\W_]", "", option).casefold():
            return option
    raise InvalidValue(f"{quoted(text)} is not one of the choices", _suggest_choice(text, options))


def one_of(literal: Any) -> BeforeValidator:
    """Make a validator that picks one of a `Literal`'s values."""
    return BeforeValidator(lambda value: pick(value, get_args(literal)))


def several(everything: str | None = None) -> BeforeValidator:
    """Make a validator for a list that may also be typed as `a` or `a, b`.

    The word `everything` stands for no restriction, and gives an empty list.
    """

    def split(value: Any) -> Any:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",") if part.strip()]
        if isinstance(value, list) and [str(entry).casefold() for entry in value] == [everything]:
            return []
        return value

    return BeforeValidator(split)


def read_with(parse: Callable[[Any], Any]) -> PlainValidator:
    """Make a validator that leaves all the reading of a value to `parse`."""
    return PlainValidator(lambda value: parse(value))


LIST_SCHEMA = WithJsonSchema({"type": ["array", "string", "integer"], "items": {"type": ["string", "integer"]}})

Line = Annotated[str, BeforeValidator(read_line), _schema("string", "number")]
Text = Annotated[str, _schema("string", "number", "boolean")]
Whole = Annotated[int, BeforeValidator(read_whole)]
Steps = Annotated[int, BeforeValidator(_read_steps), _schema("integer", "string")]
Number = Annotated[float, read_with(read_number), _schema("number", "string")]
CountOrAuto = Annotated[
    int | Literal["auto"],
    read_with(_read_count_or_auto),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"const": "auto"}]}),
]
LengthOrAuto = Annotated[
    int | Literal["auto"],
    read_with(_read_length_or_auto),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 2}, {"const": "auto"}]}),
]
EpochsOrAuto = Annotated[float | Literal["auto"], read_with(_read_epochs_or_auto), _schema("number", "string")]
SwitchOrAuto = Annotated[
    bool | Literal["auto"],
    read_with(_read_switch_or_auto),
    WithJsonSchema({"anyOf": [{"type": "boolean"}, {"const": "auto"}]}),
]
ShareOrSteps = Annotated[int | float, read_with(_read_share_or_steps), _schema("number", "string")]
RowsOrShare = Annotated[int | float, read_with(_read_rows_or_share), _schema("number", "string")]
Encoding = Annotated[str, read_with(_read_encoding), WithJsonSchema({"type": "string"})]
Share = Annotated[float, read_with(read_share), _schema("number", "string")]
Dollars = Annotated[float, read_with(read_dollars), _schema("number", "string")]
DollarsPerHour = Annotated[float, read_with(_read_dollars_per_hour), _schema("number", "string")]
Gibibytes = Annotated[float, read_with(_read_gibibytes), _schema("number", "string")]
GpuName = Annotated[str, read_with(_read_gpu)]
Url = Annotated[str, read_with(_read_url)]
StoreLocation = Annotated[str, read_with(read_store), WithJsonSchema({"type": "string"})]
ImageName = Annotated[str, read_with(_read_image), WithJsonSchema({"type": "string"})]
HubRepo = Annotated[str, read_with(_read_hub_repo), WithJsonSchema({"type": "string"})]
Region = Annotated[str, read_with(_read_region)]
VariableName = Annotated[str, read_with(_read_variable_name)]


def _above_zero(value: float) -> float:
    if value <= 0:
        raise InvalidValue(f"{value:g} is too small", "give a number above 0")
    return value


Positive = Annotated[Number, AfterValidator(_above_zero)]
