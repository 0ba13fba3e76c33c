"""Commands for what a run has produced."""

import re
import shlex
from typing import Annotated

import typer

import orchestrator
from orchestrator.base.wording import printable
from orchestrator.cli.output import AsJson, RunArgument, console, print_json

ROWS_SHOWN = 20


def fetch(
    run: RunArgument,
    to: Annotated[str | None, typer.Option(metavar="FOLDER", help="Default: the job's output.dir.")] = None,
    as_json: AsJson = False,
) -> None:
    """Copy a run's result from the store.

    Example: orchestrate fetch quickstart --to adapter
    """
    fetched = orchestrator.fetch(run, to)
    if as_json:
        print_json(fetched)
    else:
        what = "The result" if fetched.finished else f"The run is unfinished. What it saved at step {fetched.step}"
        print(printable(f"{what} is in {fetched.dir}"))


def metrics(
    run: RunArgument,
    tensorboard: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write them there for TensorBoard, beside other runs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's loss, reward and scores, step by step.

    Example: orchestrate metrics quickstart --tensorboard boards
    """
    from orchestrator.cli.views.tables import print_table

    entries = orchestrator.metrics(run)
    if tensorboard and entries:
        folder = orchestrator.write_tensorboard(run, tensorboard)
        console(as_json).print(printable(f"tensorboard --logdir {shlex.quote(str(folder.parent))}"), soft_wrap=True)
    if as_json:
        print_json({"metrics": entries})
    elif not entries:
        print("The run has reported no metrics.")
    elif not tensorboard:
        names = dict.fromkeys(name for entry in entries for name in entry)
        scores = [name for name in names if re.fullmatch(r"eval_[^/]*(?<!runtime)(?<!per_second)", name)]
        columns = [*(name for name in ("loss", "reward", "learning_rate") if name in names), *scores]
        stride = max(1, len(entries) // ROWS_SHOWN)
        rows = [
            [f"{entry['step']:.0f}", *(f"{entry[name]:.4g}" if name in entry else "" for name in columns)]
            for entry in entries
            if entry["step"] % stride == 0 or entry is entries[-1] or entry.keys() & scores
        ]
        print_table(console(), rows, ["step", *columns], right=range(len(columns) + 1))


def publish(
    run: RunArgument,
    repo: Annotated[str | None, typer.Option(metavar="NAMESPACE/NAME", help="Default: output.hub_repo.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Allow a repository that anyone can read.")] = False,
    as_json: AsJson = False,
) -> None:
    """Push a run's result to the Hugging Face Hub, without training again.

    Example: orchestrate publish quickstart --repo acme/support
    """
    published = orchestrator.publish(run, repo, public=public)
    if as_json:
        print_json(published)
    else:
        print(printable(f"The result is at {published.url}" if published.url else "The result is merged."))
