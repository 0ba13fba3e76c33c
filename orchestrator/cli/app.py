"""The entry point: it builds the Typer app from the table of commands, and runs it."""

import gc
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperGroup

from orchestrator.cli.output import handle_errors
from orchestrator.cli.setup_options import SetupCommand


class _Group(NamedTuple):
    """A command that has subcommands."""

    module: str
    functions: tuple[str, ...]
    """A trailing underscore is not part of the subcommand's name. One of another module is MODULE.FUNCTION."""
    help: str | None = None
    """Without one, the group is a command too: the function of its name."""


# In the order in which a user meets them. Each is the function of its name, in the module of commands/ that is named.
# A name that Python has taken is that of a function with a trailing underscore.
COMMANDS: dict[str, str | _Group] = {
    "init": "jobs",
    "schema": "jobs",
    "check": "checks",
    "data": _Group("checks", ("preview", "dropped", "overlap"), "Look at training data."),
    "ledger": "plans",
    "offers": "plans",
    "plan": "plans",
    "launch": "runs",
    "status": "runs",
    "logs": "runs",
    "cancel": "runs",
    "resume": "runs",
    "why": "runs",
    "exec": "machines",
    "try": "judging",
    "chat": "judging",
    "eval": "judging",
    "fetch": "results",
    "metrics": "results",
    "publish": "results",
    "serve": "shipping",
    "report": "reports",
    "dashboard": "reports",
    "sweep": "sweeps",
    "compare": "sweeps",
    "schedule": _Group(
        "schedules",
        ("add", "list_", "next_", "pause", "resume", "remove", "run", "history", "export", "visit"),
        "Run jobs at set times.",
    ),
    "export": _Group("jobs", ("skypilot", "shipping.gguf"), "Write a job or a result for another tool."),
    "setup": "upkeep",
    "doctor": "upkeep",
    "rm": "upkeep",
    "gc": "upkeep",
    "recover": "upkeep",
    "controller": _Group("controller", ("install", "uninstall", "hosting.up", "hosting.down")),
    "simulate": "plans",
}


class _InOrder(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        """List the commands in the order of `COMMANDS`. Typer would put the groups last."""
        return [name for name in COMMANDS if name in self.commands]


def build_app(only: str | None = None) -> typer.Typer:
    """Build the app with every command, or with `only` the one that is about to run, which is faster."""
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
    for name in [only] if only else COMMANDS:
        entry = COMMANDS[name]
        if isinstance(entry, _Group):
            _add_group(app, name, entry)
        else:
            _add_command(app, name, _load_command(entry, name))
    return app


def _add_group(app: typer.Typer, name: str, group: _Group) -> None:
    subcommands = typer.Typer(no_args_is_help=bool(group.help), rich_markup_mode=None)
    commands = [_load_command(group.module, function) for function in group.functions]
    for command in commands:
        _add_command(subcommands, command.__name__.rstrip("_"), command)
    if group.help:
        first_example = _help_paragraphs(commands[0])[-1]
        paragraphs = [group.help, first_example]
    else:
        own_command = _load_command(group.module, name)
        subcommands.callback(invoke_without_command=True)(own_command)
        paragraphs = _help_paragraphs(own_command)
    app.add_typer(subcommands, name=name, help="\n\n".join(paragraphs), short_help=paragraphs[0])


def _add_command(app: typer.Typer, name: str, command: Callable[..., None]) -> None:
    kind = SetupCommand if name == "setup" else None
    app.command(name, cls=kind, short_help=_help_paragraphs(command)[0])(command)


def _help_paragraphs(command: Callable[..., None]) -> list[str]:
    """Split a command's docstring into paragraphs. The first is the summary, and the last the example."""
    return [" ".join(paragraph.split()) for paragraph in (command.__doc__ or "").split("\n\n")]


def _load_command(module: str, function: str) -> Callable[..., None]:
    other_module, _, name = function.rpartition(".")
    functions = import_module(f"orchestrator.cli.commands.{other_module or module}")
    return handle_errors(getattr(functions, name, None) or getattr(functions, f"{name}_"))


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
    """Run the command that `sys.argv` names."""
    for stream in (sys.stdout, sys.stderr):
        # A name that the terminal can't show is no reason to fail.
        stream.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    # Most of a short command is imports, which leave no garbage to look for, then or at the exit.
    gc.set_threshold(200_000)
    named = None
    if len(sys.argv) > 1 and sys.argv[1] in COMMANDS:
        named = sys.argv[1]
    try:
        app = build_app(only=named)
        app(prog_name="orchestrate")
    finally:
        gc.freeze()
