"""The pages of a run's log: its end, the lines that hold a text, and the lines around one of those."""

from collections import deque
from itertools import islice
from urllib.parse import urlencode

from orchestrator.base.errors import BadInput, Mistake, quoted
from orchestrator.base.wording import counted
from orchestrator.reports.page import Block, Cell, Links, Log, LogRow, LogSearch, Page, Text
from orchestrator.results.kept_streams import TAIL_LINES, kept_run
from orchestrator.results.logs import LogLine, log_lines
from orchestrator.run.run import Run

MOST_LINES = TAIL_LINES - 1
MOST_MATCHES = 500
LINES_AROUND = 200


def log_page(run: Run, sought: str = "", line: str = "") -> Page:
    """Show the end of a run's log, or what holds the text `sought`, or the lines around the one with that number.

    The last two read the log from its start, a chunk at a time. A store may bill for that, so they don't refresh.
    """
    path = f"/runs/{run.id}/logs"
    links = [Cell("The run", link=f"/runs/{run.id}")]
    if run.removed:
        return Page(
            f"Logs of {run.id}: {run.name}", f"It was removed {run.removed.when}, with its log.", [Links(links)]
        )
    if line or sought:
        links.append(Cell("The end of the log", link=path))
    if line and sought:
        links.append(Cell("All matches", link=f"{path}?{urlencode({'q': sought})}"))
    if line:
        subtitle, content = _around(run, _read_line_number(line), sought)
    elif sought:
        subtitle, content = _matches(run, sought, path)
    else:
        subtitle, content = _end(run)
    blocks: list[Block] = [Links(links), LogSearch(path, sought), content]
    return Page(f"Logs of {run.id}: {run.name}", subtitle, blocks, refreshes=not (line or sought))


def _end(run: Run) -> tuple[str, Block]:
    lines = kept_run(run).read_log_tail(run)
    if not lines:
        return "", Text("Nothing has been printed yet.")
    subtitle = "The whole log."
    if len(lines) > MOST_LINES:
        subtitle = f"The last {MOST_LINES:,} lines. A search covers them all."
    return subtitle, Log([LogRow(Cell(f"#{line.attempt}", "dim"), line.text) for line in lines[-MOST_LINES:]])


def _matches(run: Run, sought: str, path: str) -> tuple[str, Block]:
    newest: deque[tuple[int, LogLine]] = deque(maxlen=MOST_MATCHES)
    lowered = sought.lower()
    count = total = 0
    for total, line in enumerate(log_lines([run], run.store_url), 1):
        if lowered in line.text.lower():
            count += 1
            newest.append((total, line))
    subtitle = f"Found in {count:,} of {counted(total, 'line')}, in upper or lower case."
    if not count:
        return subtitle, Text("No line holds that text.")
    if count > MOST_MATCHES:
        subtitle += f" These are the last {MOST_MATCHES}."
    rows = [
        LogRow(Cell(_place(number, line), link=f"{path}?{urlencode({'q': sought, 'line': number})}"), line.text)
        for number, line in newest
    ]
    return f"{subtitle} A line's number leads to what is around it.", Log(rows, sought)


def _around(run: Run, wanted: int, sought: str) -> tuple[str, Block]:
    first = max(wanted - LINES_AROUND, 1)
    numbered = list(islice(enumerate(log_lines([run], run.store_url), 1), first - 1, wanted + LINES_AROUND))
    if not numbered or numbered[-1][0] < wanted:
        raise BadInput(Mistake(f"the log of run {run.id} has no line {wanted:,}", "search it again", "line"))
    rows = [LogRow(Cell(_place(number, line), "dim"), line.text) for number, line in numbered]
    return f"Lines {first:,} to {numbered[-1][0]:,}.", Log(rows, sought, marked=wanted - first)


def _place(number: int, line: LogLine) -> str:
    return f"{number} #{line.attempt}"


def _read_line_number(typed: str) -> int:
    if not (typed.isdecimal() and len(typed) < 15 and int(typed)):
        raise BadInput(Mistake(f"{quoted(typed)} is no line's number", "give one such as 100", "line"))
    return int(typed)
