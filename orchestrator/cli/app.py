"""The commands, in the order in which a user meets them."""

import gc
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperGroup

from orchestrator.cli.output import handle_errors


class _Group(NamedTuple):
    module: str
    commands: str
    help: str | None = None
    """Without one, the group is a command too: the function of its name."""


# Each is a function in the module that is named. A process builds only the command that it runs.
COMMANDS: dict[str, str | _Group] = {
    "init": "jobs",
    "schema": "jobs",
    "check": "checks",
    "data": _Group("checks", "preview dropped overlap", "Look at training data."),
    "ledger": "plans",
    "offers": "plans",
    "plan": "plans",
    "launch": "runs",
    "status": "runs",
    "logs": "runs",
    "cancel": "runs",
    "resume": "runs",
    "why": "runs",
    "fetch": "results",
    "metrics": "results",
    "publish": "results",
    "report": "reports",
    "dashboard": "reports",
    "sweep": "sweeps",
    "compare": "sweeps",
    "schedule": _Group(
        "schedules", "add list_ next_ pause resume remove run history export visit", "Run jobs at set times."
    ),
    "export": _Group("jobs", "skypilot", "Write a job for another tool."),
    "setup": "upkeep",
    "doctor": "upkeep",
    "gc": "upkeep",
    "recover": "upkeep",
    "controller": _Group("controller", "install uninstall"),
    "simulate": "plans",
}


class _InOrder(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        """Typer would put the groups last."""
        return [name for name in COMMANDS if name in self.commands]


def build_app(only: str | None = None) -> typer.Typer:
    app = typer.Typer(
        cls=_InOrder,
        help="Fine-tune language models on the cheapest GPU that fits, and survive losing it.\n\n"
        "Example: orchestrate init && orchestrate launch job.yaml --rehearse",
        no_args_is_help=True,
        add_completion=only is None,
        # A traceback with local variables could show a secret.
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name, entry in {only: COMMANDS[only]}.items() if only else COMMANDS.items():
        if isinstance(entry, str):
            _add(app, name, _function(entry, name))
            continue
        functions = {each.rstrip("_"): _function(entry.module, each) for each in entry.commands.split()}
        group = typer.Typer(no_args_is_help=bool(entry.help), rich_markup_mode=None)
        for command, function in functions.items():
            _add(group, command, function)
        if entry.help:
            text = f"{entry.help}\n\n{_paragraphs(next(iter(functions.values())))[-1]}"
        else:
            group.callback(invoke_without_command=True)(own := _function(entry.module, name))
            text = "\n\n".join(_paragraphs(own))
        app.add_typer(group, name=name, help=text, short_help=text.partition("\n")[0])
    return app


def _add(app: typer.Typer, name: str, function: Callable[..., None]) -> None:
    app.command(name, short_help=_paragraphs(function)[0])(function)


def _paragraphs(function: Callable[..., None]) -> list[str]:
    """The first is the summary, and the last the example."""
    return [" ".join(each.split()) for each in (function.__doc__ or "").split("\n\n")]


def _function(module: str, name: str) -> Callable[..., None]:
    return handle_errors(getattr(import_module(f"orchestrator.cli.commands.{module}"), name))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"orchestrate {version('spot-orchestrator')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # A name that the terminal can't show is no reason to fail.
        stream.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    # Most of a short command is imports, which leave no garbage to look for, then or at the exit.
    gc.set_threshold(200_000)
    try:
        build_app(next((word for word in sys.argv[1:2] if word in COMMANDS), None))(prog_name="orchestrate")
    finally:
        gc.freeze()
