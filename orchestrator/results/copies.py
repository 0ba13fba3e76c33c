"""Checks whether a run's result exists outside its store: in the folder that it was delivered to, or on the Hub."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from orchestrator.results.delivery import read_receipt
from orchestrator.run.missing_files import published_url
from orchestrator.run.run import Run
from orchestrator.store.manifests import describe


class Copy(NamedTuple):
    """A place where a run's result should be."""

    place: str
    fault: str | None = None
    """Why it can't stand in for the store's. None if it can."""


def check_copies(run: Run, environment: Mapping[str, str]) -> list[Copy]:
    """Look at each place that the run's record names, until one has the result."""
    copies = [Copy(run.output_dir, _find_fault_of_folder(run))]
    url = published_url(run)
    if url and copies[0].fault:
        copies.append(Copy(url, _find_fault_of_repository(run, url, environment)))
    return copies


def _find_fault_of_folder(run: Run) -> str | None:
    """Compare every byte with the receipt, which was written from what the store held."""
    folder = Path(run.output_dir)
    receipt = read_receipt(folder)
    if receipt is None:
        return "no longer holds it" if run.delivered else "has not got it"
    if receipt.run != run.id:
        return f"holds the result of run {receipt.run}"
    if not receipt.finished:
        return f"holds only step {receipt.step}"
    store = Path(unquote(urlsplit(run.store_url).path)).resolve() if run.store_url.startswith("file:") else None
    for name, entry in receipt.files.items():
        path = folder / name
        try:
            if store and path.resolve().is_relative_to(store):
                return f"has {name} only in the store"
            if describe(path) != entry:
                return f"has a changed {name}"
        except OSError:
            return f"lacks {name}"
    return None


def _find_fault_of_repository(run: Run, url: str, environment: Mapping[str, str]) -> str | None:
    """Look for the run's commit. A later push leaves it in the history, and a squash or a new repository does not."""
    from orchestrator.store.hub import hub_api

    heartbeat = run.latest.heartbeat if run.latest else None
    if any(pushed and pushed.withheld for pushed in (run.publication, heartbeat and heartbeat.publication)):
        return "lacks the files that held a secret"
    repo = "/".join(url.rstrip("/").split("/")[-2:])
    try:
        commits = hub_api(environment).list_repo_commits(repo)
    except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
        return f"could not be read ({type(error).__name__})"
    is_there = any(commit.title.split()[:2] == ["Run", run.id] for commit in commits)
    return None if is_there else "has no commit of this run"
