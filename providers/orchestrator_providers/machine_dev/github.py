"""The calls to GitHub that drive one repository's workflow."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from importlib.resources import files
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.market.provider import Fault, ProviderError
from orchestrator.store.records import utc_now
from orchestrator_providers.http import Service, error_text

if TYPE_CHECKING:
    import httpx2

WORKFLOW_FILE = "orchestrate.yml"
WORKFLOW_PATH = f".github/workflows/{WORKFLOW_FILE}"
SECRET_PREFIX = "ORCHESTRATE_"
"""The workflow can name no secret without it."""
GET_A_TOKEN = (
    "export GITHUB_TOKEN with a token that may write the repository's Actions and Secrets, and read its Contents"
)

OLDEST_LIVE_RUN = timedelta(days=7)
"""A job may queue for one day, and run for five."""


class WorkflowFile(NamedTuple):
    """The workflow as it stands in the repository."""

    text: str
    sha: str
    """The hash that a change must name."""


class JobOutput(NamedTuple):
    """What a finished job has left. Either part may be missing, or closed to the token."""

    annotations: str
    log: str


def workflow_text() -> str:
    """Read the workflow that this release installs."""
    return files(__package__).joinpath("workflow.yml").read_text("utf-8")


def workflow_version(text: str) -> str | None:
    """Read the version from a workflow's header. Returns None if the workflow is not ours."""
    match = re.search(r"orchestrate workflow, version (\d+)", text)
    return match[1] if match else None


def github_token(environment: Mapping[str, str]) -> str | None:
    return environment.get("GITHUB_TOKEN", "").strip() or environment.get("GH_TOKEN", "").strip() or None


class Repository:
    """One repository on GitHub, with our workflow, its runs and its secrets."""

    def __init__(self, endpoint: str, name: str, token: str) -> None:
        headers = {
            "Authorization": f"Bearer {token}",
            "Accept": "application/vnd.github+json",
            "X-GitHub-Api-Version": "2026-03-10",
        }
        self.name = name
        self._path = f"/repos/{name}"
        self._api = Service("GitHub", endpoint, headers, self._error_for)
        self._known_pages: dict[str, httpx2.Response] = {}

    @property
    def skew_s(self) -> float | None:
        return self._api.skew_s

    def details(self) -> dict[str, Any]:
        """Fetch GitHub's record of the repository, with `private` and `default_branch`."""
        return dict(self._api.json("GET", self._path))

    def workflow(self, ref: str) -> WorkflowFile | None:
        """Fetch the workflow from a branch, if it is there."""
        reply = self._api.call("GET", f"{self._path}/contents/{WORKFLOW_PATH}", params={"ref": ref}, also={404})
        if reply.status_code == 404:
            return None
        file = reply.json()
        return WorkflowFile(base64.b64decode(file["content"]).decode(errors="replace"), file["sha"])

    def commit_workflow(self, ref: str, replaces: str | None) -> None:
        """Commit this release's workflow to a branch, in place of the file with the hash `replaces`."""
        content = base64.b64encode(workflow_text().encode()).decode()
        body = {"message": "Add the orchestrate workflow", "content": content, "branch": ref}
        if replaces:
            body["sha"] = replaces
        self._api.call("PUT", f"{self._path}/contents/{WORKFLOW_PATH}", json=body)

    def public_key(self) -> dict[str, str]:
        """Fetch the key with which secrets must be encrypted."""
        return dict(self._api.json("GET", f"{self._path}/actions/secrets/public-key"))

    def put_secret(self, name: str, value: str) -> None:
        from nacl.public import PublicKey, SealedBox

        key = self.public_key()
        sealed = SealedBox(PublicKey(base64.b64decode(key["key"]))).encrypt(value.encode())
        body = {"encrypted_value": base64.b64encode(sealed).decode(), "key_id": key["key_id"]}
        self._api.call("PUT", f"{self._path}/actions/secrets/{name}", json=body)

    def delete_secret(self, name: str) -> None:
        self._api.call("DELETE", f"{self._path}/actions/secrets/{name}", also={404})

    def secret_names(self, kind: str = "secrets") -> list[str]:
        """List the repository's secrets, or with `organization-secrets` those that it inherits."""
        return [secret["name"] for secret in self._pages(f"{self._path}/actions/{kind}", "secrets")]

    def dispatch(self, body: dict[str, Any]) -> int | None:
        """Start a run of the workflow. Returns its id, which older versions of the API don't give."""
        reply = self._api.call("POST", f"{self._path}/actions/workflows/{WORKFLOW_FILE}/dispatches", json=body)
        with suppress(ValueError, LookupError):
            return int(reply.json()["workflow_run_id"])
        return None

    def run(self, run_id: int) -> dict[str, Any] | None:
        """Fetch one run of the workflow, if it exists."""
        reply = self._api.call("GET", f"{self._path}/actions/runs/{run_id}", also={404})
        return dict(reply.json()) if reply.is_success else None

    def runs(self) -> Iterator[dict[str, Any]]:
        """List the workflow's runs that could still be alive, and the recent ones that are not. Newest first."""
        # With any filter, the list would come from a search index that can lag or be empty.
        runs = self._pages(f"{self._path}/actions/workflows/{WORKFLOW_FILE}/runs", "workflow_runs")
        return takewhile(lambda run: utc_now() - datetime.fromisoformat(run["created_at"]) < OLDEST_LIVE_RUN, runs)

    def _pages(self, path: str, key: str) -> Iterator[dict[str, Any]]:
        reply = self._page(f"{path}?per_page=100")
        yield from reply.json()[key]
        while "next" in reply.links:
            reply = self._page(reply.links["next"]["url"])
            yield from reply.json()[key]

    def _page(self, url: str) -> "httpx2.Response":
        """Fetch a page unless it is as it was, which does not count against the rate limit."""
        known = self._known_pages.get(url)
        headers = {"If-None-Match": known.headers["ETag"]} if known else {}
        reply = self._api.call("GET", url, headers=headers, also={304})
        if known and reply.status_code == 304:
            return known
        if "ETag" in reply.headers:
            self._known_pages[url] = reply
        return reply

    def cancel(self, run_id: int, *, force: bool) -> None:
        """Cancel a run. One that is gone (404) or has finished (409) is no error."""
        action = "force-cancel" if force else "cancel"
        self._api.call("POST", f"{self._path}/actions/runs/{run_id}/{action}", also={404, 409})

    def job_output(self, run_id: int) -> JobOutput:
        """Fetch the annotations and the log of a finished run's job."""
        jobs = self._api.json("GET", f"{self._path}/actions/runs/{run_id}/jobs")["jobs"]
        if not jobs:
            return JobOutput("", "")
        job_id = jobs[0]["id"]
        notes = []
        with suppress(ProviderError):
            for annotation in self._api.json("GET", f"{self._path}/check-runs/{job_id}/annotations"):
                notes.append(f"{annotation.get('title') or ''} {annotation.get('message') or ''}".strip())
        log = ""
        with suppress(ProviderError):
            log = self._api.call("GET", f"{self._path}/actions/jobs/{job_id}/logs").text
        without_times = re.sub(r"^\ufeff?\d{4}-\S+Z ", "", log, flags=re.MULTILINE)
        return JobOutput("\n".join(notes), without_times)

    def _error_for(self, reply: "httpx2.Response") -> ProviderError:
        message = error_text(reply, "message")
        if reply.status_code in {401, 403}:
            return ProviderError(Fault.CREDENTIALS, f"GitHub refused the token: {message}", GET_A_TOKEN)
        if reply.status_code == 404:
            fix = "check that the token covers that repository, and run `orchestrate setup machine.dev --push`"
            return ProviderError(Fault.CREDENTIALS, f"GitHub does not show {self.name} or its workflow", fix)
        return ProviderError(Fault.OUR_BUG, f"GitHub rejected our request: {message}")
