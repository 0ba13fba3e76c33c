import os
import re
import runpy
import shlex
import subprocess
import time
import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

import orchestrator
from orchestrator.control import local_client
from orchestrator.market.provider import BOOT_FAILED, Account, Fault, LaunchRequest, ProviderError
from orchestrator.market.settings import Settings, settings_path
from orchestrator_providers.local import Local
from tests.fakes.fixtures import faked_providers, folder_of
from tests.support.chat_models import chat_model
from tests.support.command import parse, run
from tests.support.jobs import SMALL_MODEL
from tests.support.office import BASE_LOSS, Cloud
from tests.support.processes import needs_actionlint, orchestrate
from tests.support.team import Team

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PATHS = (ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")))
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in PATHS}
GUIDES = [page for page in PAGES if page.startswith("docs/guides/")]
PROVIDER_GUIDE = "docs/guides/adding-a-provider.md"

ACCOUNTS = {
    f"docs/reference/{folder.replace('_', '-')}.md": [folder, "hub"] for folder in map(folder_of, faked_providers())
}
ONLY_PARSED = {
    "controller": "it stays, or installs a service",
    "dashboard": "it stays",
    "exec": "a simulated machine runs no command",
    "try": "a simulated machine leaves no weights",
    "chat": "the same",
    "export gguf": "it needs a trained model",
    "serve": "it stays",
    "setup skypilot": "it installs half a gigabyte",
}
# A simulated machine does not train, so it is told how an attempt ends if its command has one of these words.
PROVOKED = {"--kill-at": "preempted", "train.learning_rate=1e30": "diverged", "script.yaml": "user_error"}

# A container is a file that holds its state. It runs its command at once, with a Python that can't boot.
DOCKER = """\
#!/bin/bash
[ "$1" = --host=unix://up.sock ] || { echo "no route to the server" >&2; exit 1; }
cd "$(dirname "$0")/.."
case $2 in
  ps) cd containers; for name in $(ls); do echo "$name $(cat "$name")"; done ;;
  logs) cat console ;;
  rm) rm "containers/${@: -1}" ;;
  run)
    echo "$*" > arguments
    echo "$ORCHESTRATE_SECRETS" > secrets
    until [ "$1" = -c ]; do [[ $1 != --name=* ]] || name=${1#--name=}; shift; done
    set -o noclobber
    echo running > "containers/$name" && sh "$@" >| console ;;
esac
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


def commands_in(block):
    """The words of each `orchestrate` command, with the exit code that its comment gives, or else 0."""
    for line in block.replace("\\\n", "").splitlines():
        if line.startswith("orchestrate "):
            exit_code = re.search(r"# exits with (\d+)$", line)
            yield shlex.split(line, comments=True)[1:], int(exit_code[1]) if exit_code else 0


def commands(page):
    return [command for block in blocks(page, "sh") for command in commands_in(block)]


def is_only_parsed(words):
    return " ".join(words).startswith(tuple(ONLY_PARSED))


def follow(guide):
    """Go through a guide from the top: write each file that it says to save, and yield each command."""
    for name, language, block in re.findall(r"(?ms)(?:as\s`([^`\n]+)`:\n\n)?^```(\w+)\n(.*?)^```", PAGES[guide]):
        if name:
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(block, "utf-8")
        elif language == "sh":
            yield from commands_in(block)
        else:
            assert language == "text", f"{guide} has a {language} block that the reader is not told to save"


@pytest.fixture
def desk(office, monkeypatch):
    """A job in the current folder, and simulated clouds whose clock moves whenever a command waits."""
    monkeypatch.chdir(office.folder)
    monkeypatch.setattr("typer.confirm", lambda *_, **__: True)
    monkeypatch.setattr(
        "orchestrator.cli.views.review.sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True))
    )
    clock = SimpleNamespace(sleep=lambda _: office.pass_time(minutes=1), monotonic=time.monotonic)
    monkeypatch.setattr(local_client, "time", clock)
    office.clouds["local"] = Cloud(office, Local(Account(Settings(), {}, "owner")).offers().offers)
    settings_path().write_text(f"store: {office.folder / 'store'}")
    return office


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page not in GUIDES])
def test_the_commands_of_a_page_run_in_their_order(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for fixture in ACCOUNTS.get(page, ["desk"]):
        request.getfixturevalue(fixture)
    if page in ACCOUNTS:
        request.getfixturevalue("online")
    for words, exit_code in commands(page):
        parse(words)
        if not is_only_parsed(words):
            run(*words, expect=exit_code)


@pytest.mark.parametrize("guide", [guide for guide in GUIDES if guide != PROVIDER_GUIDE])
def test_a_guide_can_be_followed_from_top_to_bottom(guide, desk, monkeypatch):
    folder = desk.folder / "reader"
    folder.mkdir()
    if "controller --serve" in PAGES[guide]:
        team = Team(desk, monkeypatch)
        team.serve()
        team.be("reader")
    monkeypatch.chdir(folder)
    if "orchestrate data preview" in PAGES[guide]:
        # Tests download nothing, so a folder with the model's name provides the tokenizer.
        chat_model(folder / SMALL_MODEL, "qwen2_5", eos="<|im_end|>")
    # A shorter run learns less, which gives the gate a night to hold.
    desk.loss_of = lambda job: 1 + 1 / (job.train.steps or 100)
    # A longer one forgets more, which gives a pipeline's gate a stage to stop at.
    desk.regression_of = lambda job: BASE_LOSS * (1 + (job.train.steps or 0) / 100)
    for words, exit_code in follow(guide):
        parse(words)
        fate = next((PROVOKED[word] for word in words if word in PROVOKED), None)
        desk.fate_of = lambda job, fate=fate: fate
        if not is_only_parsed(words):
            run(*words, expect=exit_code)
    assert list(folder.glob("out/*/adapter_model.safetensors")), "each guide ends with a result"
    assert desk.machines == {}


def test_the_provider_of_the_guide_is_found_through_its_entry_point(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide_commands = list(follow(PROVIDER_GUIDE))
    # This is all of `pip install` that finding an entry point needs.
    package = tmp_path / "orchestrate-lab"
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    metadata = package / "orchestrate_lab-0.1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\n")
    for group, entries in project["entry-points"].items():
        lines = [f"{name} = {target}" for name, target in entries.items()]
        (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
    monkeypatch.setenv("PYTHONPATH", str(package), prepend=os.pathsep)

    printed = "".join(orchestrate(*words, expect=exit_code).stdout for words, exit_code in guide_commands)
    assert blocks(PROVIDER_GUIDE, "text")[0] in printed, "the offer is listed as the guide shows it"
    assert "1 offer fits" in printed


def test_the_provider_of_the_guide_launches_lists_and_deletes_its_own_machines(tmp_path, monkeypatch):
    for folder in ("bin", "containers"):
        (tmp_path / folder).mkdir()
    for name, script in {"docker": DOCKER, "python3": '#!/bin/sh\necho "cannot run $1"; exit 3'}.items():
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    someone_elses = tmp_path / "containers" / "orchestrate-other-run-1"
    someone_elses.write_text("running")
    module = {}
    exec(blocks(PROVIDER_GUIDE, "python")[0], module)
    lab = module["Lab"](Account(Settings(), {"LAB_DOCKER_URL": "unix://up.sock"}, "owner"))
    terms = {"offer": lab.offers().offers[0], "store_url": "s3://bucket/run", "attempt": 1, "secrets": {"KEY": "value"}}
    terms["ends_at"] = datetime.now(UTC) + timedelta(hours=1)

    for _ in range(2):
        lab.launch(LaunchRequest("run-1", **terms))
    assert [(machine.name, machine.state) for machine in lab.machines()] == [("run-1", "running")]
    assert lab.inspect("run-1").log == f"cannot run boot.py\n{BOOT_FAILED} with status 3\n"
    compile((tmp_path / "boot.py").read_text(), "boot.py", "exec")
    packed_secrets = (tmp_path / "secrets").read_text().strip()
    assert packed_secrets
    assert packed_secrets not in (tmp_path / "arguments").read_text()
    with pytest.raises(ProviderError) as busy:
        lab.launch(LaunchRequest("run-2", **terms))
    assert busy.value.fault is Fault.BUSY

    for _ in range(2):
        lab.terminate("run-1")
    assert list((tmp_path / "containers").iterdir()) == [someone_elses]
    with pytest.raises(ProviderError, match="no route"):
        module["Lab"](Account(Settings(), {"LAB_DOCKER_URL": "unix://down.sock"}, "owner")).machines()


def test_the_python_example_runs_and_every_function_is_listed(desk, capsys):
    page = "docs/reference/python.md"
    exec(blocks(page, "python")[0], {})
    assert capsys.readouterr().out.split()[-1] == "succeeded"
    assert [name for name in orchestrator.__all__ if name.islower() and f"`{name}`" not in PAGES[page]] == []


def test_the_table_of_job_keys_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "job_reference.py"))
    assert PAGES["docs/reference/job-file.md"] == generator["page_with_table"](), "run make docs"


def test_the_table_of_providers_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "provider_table.py"))
    assert PAGES["docs/reference/providers.md"] == generator["page_with_table"](), "run make docs"


def test_the_table_of_families_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "family_table.py"))
    assert PAGES["docs/reference/families.md"] == generator["page_with_table"](), "run make docs"


def test_every_link_leads_to_a_file_and_a_heading():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
            path = (ROOT / page).parent / file if file else ROOT / page
            assert path.exists(), f"{page}: {file}"
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8")) if anchor else [""]
            anchors = {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}
            assert anchor in anchors, f"{page}: {file}#{anchor}"


def test_the_index_lists_every_page():
    pages = [page.removeprefix("docs/") for page in PAGES if page.startswith("docs/") and page != "docs/README.md"]
    indexes = PAGES["docs/README.md"] + PAGES["docs/reference/providers.md"].partition("\n## ")[0].replace(
        "](", "](reference/"
    )
    assert [page for page in pages if f"]({page})" not in indexes] == []


@needs_actionlint
def test_the_repositorys_workflows_pass_actionlint():
    done = subprocess.run(["actionlint", *ROOT.glob(".github/workflows/*.yml")], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
