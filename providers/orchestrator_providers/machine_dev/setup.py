"""`orchestrate setup machine.dev`, and the checks of what it has left."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake, install_extra, quoted
from orchestrator.market.provider import Account, Check, ProviderError, SetupOptions
from orchestrator.market.settings import save_provider_settings
from orchestrator_providers.machine_dev.github import (
    GET_A_TOKEN,
    SECRET_PREFIX,
    WORKFLOW_PATH,
    Repository,
    github_token,
    workflow_text,
    workflow_version,
)
from orchestrator_providers.machine_dev.runners import REPOSITORY, MachineDevSettings

PUBLIC = "is public: anyone can read its runs' inputs and logs, and a pull request could start paid runners"
GO_PRIVATE = "use a private repository that holds nothing else"
NO_EXTRA = "machine.dev needs the machine-dev extra, to encrypt secrets for GitHub"
PUSH = "run `orchestrate setup machine.dev --push`"


def missing_extra() -> str | None:
    return None if find_spec("nacl") else install_extra("machine-dev")


def set_up(account: Account, settings: MachineDevSettings, options: SetupOptions) -> Iterator[str]:
    if fix := missing_extra():
        raise BadInput(Mistake(NO_EXTRA, fix))
    name = re.sub(r"^.*github\.com[:/]|(\.git)?/?$", "", options.repository or settings.repository or _origin())
    if not re.fullmatch(REPOSITORY, name, flags=re.ASCII):
        problem = f"{quoted(name)} is not a GitHub repository" if name else "no GitHub repository is named"
        raise BadInput(Mistake(problem, "pass --repo OWNER/NAME"))
    token = github_token(account.environment)
    if token is None and options.push:
        raise BadInput(
            Mistake("--push needs a GitHub token", f"{GET_A_TOKEN}; for --push also write Contents and Workflows")
        )
    repository = Repository(settings.endpoint, name, token) if token else None
    about = repository.about() if repository else {}
    if not about:
        yield f"Warning: {name} should be private, which can't be checked yet. Next, {GET_A_TOKEN}."
    for problem, fix in exposures(repository, settings) if repository else ():
        yield f"Warning: {problem}. Nothing is launched until you {fix}."
    if repository and options.push:
        ref = settings.ref or about["default_branch"]
        text, sha = repository.workflow(ref) or ("", None)
        _refuse_foreign(text, f"{name}/{WORKFLOW_PATH}")
        if text != workflow_text():
            repository.commit_workflow(ref, sha)
        yield f"{WORKFLOW_PATH} is on the branch {ref} of {name}."
    else:
        path = Path(WORKFLOW_PATH)
        try:
            _refuse_foreign(path.read_text("utf-8", "replace") if path.exists() else "", str(path))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(workflow_text(), "utf-8")
        except OSError as error:
            raise BadInput(Mistake(f"can't be written: {error.strerror}", "pass --push instead", str(path))) from None
        yield f"Wrote {path}. Commit it to the default branch of {name}, or run this again with --push."
    save_provider_settings("machine.dev", {"repository": name})
    yield f"Install machine.dev's GitHub App on {name}, allow self-hosted runners, then run `orchestrate doctor`."


def workflow_problem(repository: Repository, ref: str) -> str | None:
    found = repository.workflow(ref)
    if found is None:
        return f"{repository.name} has no {WORKFLOW_PATH} on {ref}"
    if workflow_version(found[0]) != workflow_version(workflow_text()):
        return f"the workflow in {repository.name} is from another release"
    return None


def checks(repository: Repository, settings: MachineDevSettings) -> Iterator[Check]:
    if fix := missing_extra():
        yield Check(subject="packages", result="failed", detail=NO_EXTRA, fix=fix)
    about = repository.about()
    exposed = list(exposures(repository, settings))
    yield from (Check(subject="repository", result="failed", detail=problem, fix=fix) for problem, fix in exposed)
    if not exposed:
        yield Check(
            subject="repository", result="ok", detail=f"{repository.name} shows nothing that you have not allowed"
        )
    if problem := workflow_problem(repository, settings.ref or about["default_branch"]):
        yield Check(subject="workflow", result="failed", detail=problem, fix=PUSH)
    else:
        next(repository.runs(), None)
        yield Check(
            subject="workflow",
            result="ok",
            detail="it is current; whether machine.dev's app is installed shows only in a run",
        )
    repository.public_key()
    yield Check(subject="token", result="ok", detail="it can reach the repository's secrets")


def exposures(repository: Repository, settings: MachineDevSettings) -> Iterator[tuple[str, str]]:
    """What a launch would show to others, each with its fix."""
    if not (settings.public or repository.about()["private"]):
        yield f"{repository.name} {PUBLIC}", f"{GO_PRIVATE}, or set providers.machine.dev.public in config.yaml"
    # A workflow that picks a secret by a name from its inputs is sent all of them.
    names = repository.secret_names()
    with suppress(ProviderError):  # A personal repository has no organization.
        names += repository.secret_names("organization-secrets")
    if others := [name for name in names if not name.startswith(SECRET_PREFIX) and name not in settings.shared_secrets]:
        fix = f"{GO_PRIVATE}, or list them under providers.machine.dev.shared_secrets in config.yaml"
        yield f"GitHub will also send these secrets to the runners: {', '.join(others)}", fix


def _refuse_foreign(text: str, where: str) -> None:
    if text and workflow_version(text) is None:
        raise BadInput(Mistake("exists, and was not written by orchestrate", "rename it", where))


def _origin() -> str:
    with suppress(OSError, subprocess.SubprocessError):
        url = subprocess.check_output(
            ["git", "remote", "get-url", "origin"], text=True, stderr=subprocess.DEVNULL
        ).strip()
        return url if "github.com" in url else ""
    return ""
