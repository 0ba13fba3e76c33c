import re
import shlex
import subprocess
import sys

import pytest
import typer

from orchestrator.cli.app import build_app
from tests.support.command import parse, run
from tests.support.processes import orchestrate


def paths(command, path=()):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from paths(subcommand, (*path, name))


@pytest.mark.parametrize("path", list(paths(typer.main.get_command(build_app()))), ids=" ".join)
def test_every_help_has_an_example_of_its_own_command(path):
    example = " ".join(run(*path, "--help").stdout.partition("Example: ")[2].partition("\n\n")[0].split())
    # A line may have been broken after a hyphen.
    first, *words = shlex.split(re.sub(r"(?<=\w)- ", "-", example).split(" && ")[0].split(" > ")[0])
    assert (first, tuple(words[: len(path)])) == ("orchestrate", path)
    parse(words)


def test_the_shell_completes_options(monkeypatch):
    for name, value in {"_ORCHESTRATE_COMPLETE": "complete_bash", "COMP_CWORD": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("COMP_WORDS", "orchestrate launch --reh")
    assert orchestrate().stdout.split() == ["--rehearse"]


def test_help_loads_no_view_and_no_slow_library():
    program = "import sys; from orchestrator.cli.app import build_app; "
    program += "build_app()(['--help'], standalone_mode=False); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "Example: " in done.stdout
    assert not {"orchestrator.cli.views", "pydantic", "rich"} & set(done.stderr.split())
