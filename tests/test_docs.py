import re
import runpy
import shlex
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import orchestrator
from orchestrator.control import client
from orchestrator.market.provider import Account
from orchestrator.market.settings import Settings, settings_path
from orchestrator_providers.local import Local
from tests.support.command import parse, run
from tests.support.office import Cloud
from tests.support.processes import needs_actionlint

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PATHS = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md")))}
PAGES = {name: page.read_text("utf-8") for name, page in PATHS.items()}

ACCOUNTS = {"aws.md": ["aws"], "runpod.md": ["runpod", "hub"], "machine-dev.md": ["github", "hub"]}
ONLY_PARSED = {
    "controller": "it stays, or installs a service",
    "dashboard": "it stays",
    "setup skypilot": "it installs half a gigabyte",
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("orchestrate ")]


@pytest.fixture
def desk(office, monkeypatch):
    """A job in the current folder, and simulated clouds whose clock moves whenever a command waits."""
    monkeypatch.chdir(office.folder)
    monkeypatch.setattr("typer.confirm", lambda *_, **__: True)
    monkeypatch.setattr(
        "orchestrator.cli.views.review.sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True))
    )
    clock = SimpleNamespace(sleep=lambda _: office.pass_time(minutes=1), monotonic=time.monotonic)
    monkeypatch.setattr(client, "time", clock)
    office.clouds["local"] = Cloud(office, Local(Account(Settings(), {}, "owner")).offers().offers)
    settings_path().write_text(f"store: {office.folder / 'store'}")
    return office


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_of_a_page_run_in_their_order(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for fixture in ACCOUNTS.get(page, ["desk"]):
        request.getfixturevalue(fixture)
    if page in ACCOUNTS:
        request.getfixturevalue("online")
    for words in commands(page):
        parse(words)
        if words[:2] == ["init", "--model"]:
            Path("job.yaml").unlink()
        if not " ".join(words).startswith(tuple(ONLY_PARSED)):
            run(*words)


def test_the_python_example_runs_and_every_function_is_listed(desk, capsys):
    exec(blocks("python.md", "python")[0], {})
    assert capsys.readouterr().out.split()[-1] == "succeeded"
    assert [name for name in orchestrator.__all__ if name.islower() and f"`{name}`" not in PAGES["python.md"]] == []


def test_the_table_of_job_keys_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "job_reference.py"))
    assert PAGES["job-file.md"] == generator["page_with_table"](), "run make docs"


def test_every_link_leads_to_a_file_and_a_heading():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
            path = PATHS[page].parent / (file or page)
            assert path.exists(), f"{page}: {file}"
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8")) if anchor else [""]
            assert anchor in {re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings}, page


@needs_actionlint
def test_the_repositorys_workflows_pass_actionlint():
    done = subprocess.run(["actionlint", *ROOT.glob(".github/workflows/*.yml")], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
