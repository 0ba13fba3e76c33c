"""Records from a data file, each with the line that it starts on."""

import csv
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, cast

from orchestrator.base.decoding import SAVE_AS_UTF8, text_chunks
from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.progress import report
from orchestrator.data.columns import is_column
from orchestrator.data.fields import Number

NumberedRecord = tuple[int, Any]
"""The line that a record starts on, and the record."""

MAX_ROW_CHARACTERS = 2**21
"""About half a million tokens. It bounds what one row, or one unclosed quote, can take of memory."""
ENOUGH_MISTAKES = 1000
TITLE_LINES = 10
"""How far down a table's header may stand."""

_WRAPPERS = frozenset(("data", "examples", "items", "records", "rows"))
_NAME_THE_ENCODING = f"{SAVE_AS_UTF8}, or name its encoding, such as data.encoding: cp1252"
_TOO_LONG = f"the row that starts here is longer than {MAX_ROW_CHARACTERS:,} characters"


# pandas gives NaN for an empty cell.
_CONSTANTS = {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}
_JSON = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=_CONSTANTS.get, strict=False)
# Between rows there may also be comments, and the fence of a Markdown block that was pasted.
_GAP = re.compile(r"(?:[\s,\ufeff\x1a]|(?:```|#|//)[^\n]*)++")
_STARTS_AS_JSON = re.compile(r'\s*(```\w*\s*)?\[?\s*\{\s*"')
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+")|,(?=\s*[}\]])', re.DOTALL)


def read_records(
    path: Path, mistakes: list[Mistake], known: Iterable[str] = (), encoding: str = "utf-8"
) -> Iterator[NumberedRecord]:
    """Yield the records that can be read from a file, and add what can't be read to `mistakes`.

    `known` names further columns by which the header of a table can be recognised.
    """
    file = str(path)
    try:
        with path.open("rb") as raw:
            start = raw.peek(8)
            size = path.stat().st_size
            if start.startswith((b"PK\x03\x04", b"ARROW1", b"\xd0\xcf\x11\xe0")):
                raise BadInput(Mistake("this format can't be read", "export it as JSONL, CSV or Parquet", file))
            if start.startswith(b"PAR1"):
                yield from _read_parquet(path)
                return
            stream: BinaryIO = raw
            if start.startswith(b"\x1f\x8b"):
                stream = cast(BinaryIO, gzip.GzipFile(fileobj=raw))
            elif start.startswith(b"\x28\xb5\x2f\xfd"):
                stream = io.BufferedReader(_import_pyarrow("zstd", path).CompressedInputStream(raw, "zstd"))

            def chunks() -> Iterator[str]:
                for chunk in text_chunks(stream, file, encoding, _NAME_THE_ENCODING):
                    yield chunk
                    report(f"Reading {path.name}", raw.tell() / max(size, 1))

            suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
            if suffixes & {".csv", ".tsv"}:
                yield from _read_table(chunks(), file, mistakes, known)
            elif suffixes & {".txt", ".md", ".markdown"} and not suffixes & {".json", ".jsonl"}:
                yield from _read_text_file(chunks(), file, mistakes, known)
            else:
                yield from _read_json(chunks(), file, mistakes)
    except BadInput as error:
        mistakes += error.mistakes
    except (OSError, EOFError, zlib.error) as error:
        mistakes.append(Mistake(f"can't be read: {error}", "check that the file is whole", file))


def _read_text_file(
    chunks: Iterator[str], file: str, mistakes: list[Mistake], known: Iterable[str]
) -> Iterator[NumberedRecord]:
    """Read a .txt or .md file: as one document, unless it holds JSON or a table, as some programs save them."""
    start = next(chunks, "")
    chunks = chain([start], chunks)
    header = start.partition("\n")[0].split("\t")
    # A document may open with a block of JSON, and then goes on.
    if _STARTS_AS_JSON.match(start) and not re.search(r"\n```\s*\n\s*[^\s`]", start):
        yield from _read_json(chunks, file, mistakes)
    elif len(header) > 1 and any(is_column(cell) or cell in known for cell in header):
        yield from _read_table(chunks, file, mistakes, known)
    else:
        yield from _read_document(chunks)


def _read_document(chunks: Iterator[str]) -> Iterator[NumberedRecord]:
    """Yield a text as one row, or as several that are divided at line ends if it is too long for one."""
    text = ""
    line = 1
    for chunk in chunks:
        text += chunk
        while len(text) > MAX_ROW_CHARACTERS:
            end = text.rfind("\n", 0, MAX_ROW_CHARACTERS) + 1 or MAX_ROW_CHARACTERS
            if text[:end].strip():
                yield line, {"text": text[:end]}
            line += text.count("\n", 0, end)
            text = text[end:]
    if text.strip():
        yield line, {"text": text}


def _import_pyarrow(format_name: str, path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise BadInput(Mistake(f"reading {format_name} needs pyarrow", "run pip install pyarrow", str(path))) from None
    return pyarrow


def _read_parquet(path: Path) -> Iterator[NumberedRecord]:
    pyarrow = _import_pyarrow("Parquet", path)
    try:
        table = pyarrow.parquet.ParquetFile(path)
        records = (record for batch in table.iter_batches(256) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            # By way of JSON, so that numbers and dates arrive as they would from any other file.
            text = json.dumps(record, default=_as_text, ensure_ascii=False)
            if len(text) > MAX_ROW_CHARACTERS:
                raise BadInput(Mistake(_TOO_LONG, "split it into several", str(path), number))
            if number % 4096 == 0:
                report(f"Reading {path.name}", number / table.metadata.num_rows)
            # A sheet's empty rows become rows of nulls.
            if any(value is not None for value in record.values()):
                yield number, _JSON.decode(text)
    except pyarrow.ArrowException as error:
        raise BadInput(Mistake(f"can't be read: {error}", "check that the file is whole", str(path))) from None


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _read_json(chunks: Iterator[str], file: str, mistakes: list[Mistake]) -> Iterator[NumberedRecord]:
    """Read objects one after another, on any number of lines, with or without an array around them."""
    text = ""
    position = 0
    line = 1
    in_array = False
    has_more = True

    def advance(to: int) -> None:
        nonlocal line, position
        line += text.count("\n", position, to)
        position = to

    while has_more or position < len(text):
        if has_more and len(text) - position <= MAX_ROW_CHARACTERS:
            chunk = next(chunks, "")
            text = text[position:] + chunk
            position = 0
            has_more = bool(chunk)
            continue
        gap = _GAP.match(text, position)
        if gap:
            advance(gap.end())
            continue
        if text[position] == ("]" if in_array else "["):
            in_array = not in_array
            position += 1
            continue
        try:
            record, end = _decode_value(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply")
            reached = len(text) if reason.startswith("Unterminated") else getattr(error, "pos", 0)
            if has_more and reached - position > MAX_ROW_CHARACTERS:
                fix = "split it, close its quotes, or if it holds all the rows, save them as JSONL"
                raise BadInput(Mistake(_TOO_LONG, fix, file, line)) from None
            problem = f"the row that starts here is not valid JSON: {reason}"
            mistakes.append(Mistake(problem, "write one JSON object for each row, in double quotes", file, line))
            # Pick up again at the next line that starts an object.
            end = text.find("\n{", position)
            if end < 0 or len(mistakes) >= ENOUGH_MISTAKES:
                return
            advance(end)
            continue
        if end - position > MAX_ROW_CHARACTERS:
            fix = "split it, or if it holds all the rows, save them as JSONL"
            raise BadInput(Mistake(_TOO_LONG, fix, file, line))
        if isinstance(record, dict) and not _WRAPPERS.isdisjoint(record):
            for row in _unwrap_rows(record):
                yield line, row
        else:
            yield line, record
        if text.startswith("\n", end):
            end += 1
        advance(end)
    if in_array:
        mistakes.append(Mistake("the array is never closed", "check that the file is whole", file, line))


def _decode_value(text: str, start: int) -> tuple[Any, int]:
    """Decode the value that begins at `start`, and return it with its end. A comma may follow the last item."""
    try:
        return _JSON.raw_decode(text, start)
    except json.JSONDecodeError as error:
        if not re.match(r",?\s*[}\]]", text[error.pos : error.pos + 200]):
            raise
    end = text.find("\n{", start)
    if end <= 0:
        end = start + MAX_ROW_CHARACTERS
    row = text[start:end]
    value, length = _JSON.raw_decode(_LAST_COMMA.sub(lambda found: found[1] or " ", row))
    return value, start + length


def _unwrap_rows(record: dict[str, Any]) -> list[Any]:
    """Return the rows that an export has put under one key, or else the record as the only row."""
    for key in sorted(_WRAPPERS):
        rows = record.get(key)
        if rows and isinstance(rows, list) and isinstance(rows[0], dict):
            return [record] if any(map(is_column, record)) else rows
    return [record]


def _split_lines(chunks: Iterator[str], file: str) -> Iterator[str]:
    rest = ""
    count = 1
    for chunk in chunks:
        *whole, rest = (rest + chunk).split("\n")
        yield from (f"{line}\n" for line in whole)
        count += len(whole)
        if len(rest) > MAX_ROW_CHARACTERS:
            raise BadInput(Mistake(_TOO_LONG, "split it into several", file, count))
    yield rest


def _read_table(
    chunks: Iterator[str], file: str, mistakes: list[Mistake], known: Iterable[str]
) -> Iterator[NumberedRecord]:
    lines = _split_lines(chunks, file)
    top = list(islice(lines, TITLE_LINES))
    skipped, delimiter = _find_header(top, file, {name.casefold() for name in known})
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    spaced = f"{delimiter} " in top[skipped]
    lines = chain(top[skipped:], lines)
    if delimiter == "\t":
        lines = _with_quotes_as_text(lines, top[skipped].count("\t"))
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells) or (cells == ["```"] and top[0].startswith("```")):
                pass
            elif not header:
                header = [cell.strip() for cell in cells]
                repeated = [name for name in header if name and header.count(name) > 1]
                if repeated:
                    mistakes.append(Mistake("this column is repeated", "rename one", file, line, repeated[0]))
            elif any(cell.strip() for cell in cells[len(header) :]):
                problem = f"the row has {len(cells)} cells, and the header has {len(header)}"
                mistakes.append(Mistake(problem, f"put quotes around text with {delimiter!r} in it", file, line))
            elif cells[0].lstrip("\ufeff ") != header[0] or [cell.strip() for cell in cells[1:]] != header[1:]:
                # The header comes again where files were joined.
                yield line, dict(zip(header, cells, strict=False))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        problem = f"the row that starts here is not valid CSV: {error}"
        if "field limit" in str(error):
            problem = _TOO_LONG
        fix = 'put quotes around the whole cell, and write a quote inside it as ""'
        mistakes.append(Mistake(problem, fix, file, line))


def _with_quotes_as_text(lines: Iterator[str], tabs: int) -> Iterator[str]:
    """Escape the quotes in whole lines of TSV that open no quoted cell. Many programs write TSV without quoting."""
    inside_quotes = False
    for line in lines:
        cells = line.removesuffix("\n").split("\t")
        # Only the last cell can be one that goes on in the next line.
        stray_quotes = [cell.startswith('"') and not _is_quoted(cell, may_go_on=cell is cells[-1]) for cell in cells]
        if not inside_quotes and len(cells) == tabs + 1 and any(stray_quotes):
            escaped = (_quote(cell) if is_stray else cell for cell, is_stray in zip(cells, stray_quotes, strict=True))
            yield "\t".join(escaped) + "\n"
        else:
            quotes = sum(cell.count('"') for cell in cells if inside_quotes or cell.startswith('"'))
            if quotes % 2:
                inside_quotes = not inside_quotes
            yield line


def _is_quoted(cell: str, *, may_go_on: bool) -> bool:
    if may_go_on and cell.count('"') % 2:
        cell += '"'
    return bool(_QUOTED.fullmatch(cell))


def _quote(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _find_header(top: list[str], file: str, known: set[str]) -> tuple[int, str]:
    """Return how many lines stand above the header, such as a title or a spreadsheet's `sep=`, and the delimiter."""
    lines = [(number, line) for number, line in enumerate(top) if line.strip()]
    hint = re.fullmatch(r"sep=(.)\n", top[0])
    if hint:
        delimiters = hint[1]
        lines = lines[1:]
    elif file.lower().endswith(".tsv"):
        delimiters = "\t;|,"
    else:
        delimiters = ",\t;|"
    if not lines:
        return 0, delimiters[0]
    for number, line in lines:
        delimiter = max(delimiters, key=line.count)
        cells = [cell.strip().strip('"').strip() for cell in line.split(delimiter)]
        if not any(is_column(cell) or cell.casefold() in known for cell in cells):
            continue
        # A line above with as many cells is the header, and this one is a row that happens to hold such a word.
        filled_above = [_count_filled_cells(above, delimiter) for place, above in lines if place < number]
        if all(count < max(len(cells), 2) for count in filled_above):
            return number, delimiter
    number, line = lines[0]
    return number, max(delimiters, key=line.count)


def _count_filled_cells(line: str, delimiter: str) -> int:
    return sum(1 for cell in line.split(delimiter) if cell.strip())
