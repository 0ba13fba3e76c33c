"""A run's log, printed line by line, since it may not fit into memory."""

import json
from collections.abc import Iterable, Iterator

from orchestrator.cli.output import print_line
from orchestrator.results.logs import LogLine


def print_log(lines: Iterable[LogLine], only_attempt: int | None) -> None:
    """Print the lines under a heading for each attempt. An attempt that was asked for by number needs none."""
    attempt = only_attempt
    for line in lines:
        if line.attempt != attempt:
            attempt = line.attempt
            print(f"--- attempt {attempt} ---")
        print_line(line.text)


def print_log_as_json(lines: Iterator[LogLine]) -> None:
    # The first line is read before anything is printed, so that an error is the only document on stdout.
    first = next(lines, None)
    print('{"lines": [', end="")
    if first:
        print(json.dumps(first._asdict()), end="")
    for line in lines:
        print(",\n" + json.dumps(line._asdict()), end="")
    print("]}")
