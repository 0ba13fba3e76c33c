"""The files that `init` and `export` have written, and what to do next."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cli.output import print_json, print_line

if TYPE_CHECKING:
    from orchestrator import Converted


def show_new_job(files: Sequence[Path], as_json: bool) -> None:
    """Name the files that were written, of which the job file is the first, and the commands to try on it."""
    names = [str(file) for file in files]
    if as_json:
        print_json({"files": names})
        return
    job = shlex.quote(names[0])
    print(f"Wrote {', '.join(names)}. Next:\n  orchestrate plan {job}\n  orchestrate launch {job} --rehearse")


def show_converted(converted: "Converted", as_json: bool) -> None:
    """Name the files that a conversion wrote, what it left out, and what is left to do."""
    if as_json:
        print_json(converted)
        return
    lines = [f"Wrote {', '.join(converted.files)}."]
    if converted.left_out:
        lines.append("Left out:")
        lines += [f"  {setting}" for setting in converted.left_out]
    print_line("\n".join((*lines, *converted.todo)))
