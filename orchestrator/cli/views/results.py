"""What a run has produced: its metrics, and where its result is."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from orchestrator.base.wording import printable
from orchestrator.cli.output import print_line
from orchestrator.cli.views.tables import print_table
from orchestrator.reports.wording import format_score
from orchestrator.results.delivery import Fetched
from orchestrator.store.records import Publication

if TYPE_CHECKING:
    from orchestrator.results.exporting import Exported

STEPS_SHOWN = 20
_TRAINING_METRICS = ("loss", "reward", "learning_rate", "tokens", "padding_tokens", "step_s")
_COUNTS = ("tokens", "padding_tokens")
_HELD_OUT_SCORE = re.compile(r"eval_[^/]*(?<!runtime)(?<!per_second)")


def show_fetched(fetched: Fetched, *, is_chosen: bool) -> None:
    if is_chosen:
        print_line(f"The weights of step {fetched.step} are in {fetched.dir}")
    elif fetched.finished:
        print_line(f"The result is in {fetched.dir}")
    else:
        print_line(f"The run is unfinished. What it saved at step {fetched.step} is in {fetched.dir}")


def show_publication(publication: Publication) -> None:
    if publication.url:
        print_line(f"The result is at {publication.url}")
    elif publication.gguf:
        print_line("The result has its GGUF file.")
    else:
        print_line("The result is merged.")


def show_exported(exported: "Exported") -> None:
    """Name the files, and the commands that run them."""
    model, modelfile = exported.files
    print_line(f"Wrote {model} and its Modelfile. To run it:")
    print_line(f"  llama-server --jinja --model {shlex.quote(model)}")
    print_line(f"  ollama create {exported.id} --file {shlex.quote(modelfile)} && ollama run {exported.id}")


def show_metrics(screen: Console, entries: Sequence[Mapping[str, float]]) -> None:
    """Show a table of about `STEPS_SHOWN` evenly spaced steps, the last step, and every step that has a score."""
    if not entries:
        print_line("The run has reported no metrics.")
        return
    names = dict.fromkeys(name for entry in entries for name in entry)
    scores = [name for name in names if _HELD_OUT_SCORE.fullmatch(name)]
    columns = [name for name in _TRAINING_METRICS if name in names] + scores
    stride = max(1, len(entries) // STEPS_SHOWN)
    rows = [
        [f"{entry['step']:.0f}", *(_format_metric(name, entry.get(name)) for name in columns)]
        for entry in entries
        if entry["step"] % stride == 0 or entry is entries[-1] or entry.keys() & scores
    ]
    print_table(screen, rows, ["step", *columns], right=range(len(columns) + 1))


def _format_metric(name: str, value: float | None) -> str:
    if name in _COUNTS and value is not None:
        return f"{value:,.0f}"
    return format_score(value)


def show_tensorboard_command(screen: Console, run_folder: Path) -> None:
    """Show the command that opens a run's metrics, beside those of the other runs in the same place."""
    screen.print(printable(f"tensorboard --logdir {shlex.quote(str(run_folder.parent))}"), soft_wrap=True)
