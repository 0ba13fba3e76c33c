"""GitHub's API for one repository, with machine.dev's runners behind it. It runs the workflow that was committed."""

import base64
import hashlib
import re
import time

from nacl.public import PrivateKey, SealedBox
from ruamel.yaml import YAML
from werkzeug import Response

from orchestrator.store.records import utc_now
from tests.fakes.runpod import reply
from tests.fakes.service import FakeService

TOKEN = "github_pat_planted_token"
REPOSITORY = "acme/training"
SHUTDOWN = "The runner has received a shutdown signal. This can happen when the runner service is stopped."
LABEL_PARTS = {
    "id": r"[\w-]+",
    "gpu": "t4g|t4|l4|a10g|l40s",
    "cpu": "4|8|16",
    "ram": "16|32|64|128",
    "architecture": "x64|arm64",
    "tenancy": "spot|on_demand",
    "regions": r"[a-z]{2}-[a-z]+-\d(,[a-z]{2}-[a-z]+-\d)*",
    "disk_size": r"[1-9]\d{0,3}",
}


def error(status, message, **headers):
    return reply({"message": message}, status, **headers)


def shown(run):
    run.setdefault("created_at", utc_now().isoformat())
    return {key: run[key] for key in ("id", "display_title", "status", "conclusion", "created_at")}


def gets_a_runner(label):
    first, *parts = label.split("/")
    return first == "machine" and all(
        re.fullmatch(LABEL_PARTS.get(key, "(?!)"), value) for key, _, value in (part.partition("=") for part in parts)
    )


class FakeGitHub(FakeService):
    name = "machine.dev"

    def __init__(self, folder):
        super().__init__(folder)
        self.private = self.shows_annotations = self.obeys_cancel = self.queues_when_sold_out = True
        self.setup_options = {"repository": REPOSITORY, "push": True}
        self.files, self.stored_secrets, self.runs = {}, {}, []
        self.free_calls = 0
        self._key = PrivateKey.generate()
        self.environment = {"GITHUB_TOKEN": TOKEN}
        self.settings = {"endpoint": self.url, "metadata_url": f"{self.url}/no-metadata", "poll_s": 0.3}

    def alive(self):
        self._finish_ended_jobs()
        return [run["display_title"] for run in self.runs if run["status"] != "completed"]

    def secrets(self):
        return list(self.stored_secrets)

    def add_foreign(self, name):
        self.runs.append({"id": len(self.runs) + 1, "display_title": name, "status": "in_progress", "conclusion": None})

    def take_away(self, words=SHUTDOWN):
        with self.lock:
            self._finish(self.runs[-1], "failure", words)

    def answer(self, request):
        self.calls.append(f"{request.method} {request.path}")
        self._finish_ended_jobs()
        if match := re.fullmatch(r"/blob/(\d+)", request.path):
            run = self.runs[int(match[1]) - 1]
            lines = [*(run["computer"].log().splitlines() if run.get("computer") else []), f"##[error]{run['words']}"]
            return Response("".join(f"2026-01-01T00:00:00.0000000Z {line}\n" for line in lines))
        if request.headers.get("Authorization") != f"Bearer {TOKEN}" or self.revoked:
            return error(401, "Bad credentials")
        if request.headers.get("X-GitHub-Api-Version") != "2026-03-10":
            return error(400, "Unsupported API version")
        if self.is_throttled():
            return error(
                403,
                "API rate limit exceeded",
                **{"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(int(time.time()) + 1)},
            )
        path = request.path.strip("/").split("/")
        return (
            self._route(request, path[3:]) if "/".join(path[:3]) == f"repos/{REPOSITORY}" else error(404, "Not Found")
        )

    def _route(self, request, path):
        match request.method, path:
            case "GET", []:
                return reply({"private": self.private, "default_branch": "trunk"})
            case _, ["contents", *file]:
                return self._contents(request, "/".join(file))
            case "GET", ["actions", "secrets", "public-key"]:
                return reply({"key_id": "7", "key": base64.b64encode(bytes(self._key.public_key)).decode()})
            case "GET", ["actions", "secrets"]:
                return reply({"secrets": [{"name": name} for name in self.stored_secrets]})
            case "GET", ["actions", "runs", number]:
                return reply(shown(self.runs[int(number) - 1]))
            case "PUT", ["actions", "secrets", name]:
                if not re.fullmatch(r"(?!GITHUB_)[A-Z_]\w*", name) or request.json["key_id"] != "7":
                    return error(422, "Invalid secret")
                self.stored_secrets[name] = (
                    SealedBox(self._key).decrypt(base64.b64decode(request.json["encrypted_value"])).decode()
                )
                return reply({}, 201)
            case "DELETE", ["actions", "secrets", name]:
                return error(404, "Not Found") if self.stored_secrets.pop(name, None) is None else Response(status=204)
            case _, ["actions", "workflows", file, call] if f".github/workflows/{file}" in self.files:
                workflow = YAML(typ="safe").load(self.files[f".github/workflows/{file}"])
                return (
                    self._dispatch(request, workflow)
                    if (request.method, call) == ("POST", "dispatches")
                    else self._list(request)
                )
            case "POST", ["actions", "runs", number, "cancel" | "force-cancel" as how]:
                if (run := self.runs[int(number) - 1])["status"] == "completed":
                    return error(409, "Cannot cancel a workflow run that is completed.")
                if self.obeys_cancel or how == "force-cancel":
                    self._finish(run, "cancelled", "The operation was canceled.")
                return reply({}, 202)
            case "GET", ["actions", "runs", number, "jobs"]:
                return reply({"total_count": 1, "jobs": [{"id": 1000 + int(number)}]})
            case "GET", ["check-runs", job, "annotations"]:
                if not self.shows_annotations:
                    return error(403, "Resource not accessible by personal access token")
                return reply(
                    [{"annotation_level": "failure", "title": None, "message": self.runs[int(job) - 1001]["words"]}]
                )
            case "GET", ["actions", "jobs", job, "logs"] if self.runs[int(job) - 1001]["status"] == "completed":
                return Response(status=302, headers={"Location": f"{self.url}/blob/{int(job) - 1000}"})
        return error(404, "Not Found")

    def _contents(self, request, file):
        sha = hashlib.sha1(self.files[file]).hexdigest() if file in self.files else None
        if request.method == "GET":
            found = sha and request.args["ref"] == "trunk"
            return (
                reply({"sha": sha, "content": base64.encodebytes(self.files[file]).decode()})
                if found
                else error(404, "Not Found")
            )
        if request.json.get("sha") != sha:
            return error(422, "sha wasn't supplied")
        self.files[file] = base64.b64decode(request.json["content"])
        return reply({}, 201)

    def _list(self, request):
        visible = [run for run in reversed(self.runs) if not ("inputs" in run and self.hides_new_machines)]
        # A filtered list comes from a search index, which here is empty.
        visible = visible if set(request.args) <= {"page", "per_page"} else []
        page = int(request.args.get("page", 1))
        link = {"Link": f'<{request.base_url}?page={page + 1}>; rel="next"'} if 2 * page < len(visible) else {}
        runs = list(map(shown, visible[2 * page - 2 : 2 * page]))
        answer = reply({"total_count": len(visible), "workflow_runs": runs}, **link)
        answer.add_etag()
        self.free_calls += answer.make_conditional(request).status_code == 304
        return answer

    def _dispatch(self, request, workflow):
        body, declared = request.json, workflow["on"]["workflow_dispatch"]["inputs"]
        inputs = body.get("inputs", {})
        if set(body) != {"ref", "inputs"} or body["ref"] != "trunk" or set(inputs) != set(declared):
            return error(422, "Unexpected inputs provided")
        if not all(isinstance(value, str) for value in inputs.values()) or sum(map(len, inputs.values())) > 65535:
            return error(422, "inputs are too large")

        def evaluate(text):
            values = {f"inputs.{name}": value for name, value in inputs.items()}
            values |= {f"fromJSON(inputs.{name})": value for name, value in inputs.items()}
            values |= {
                f"secrets[format('ORCHESTRATE_{{0}}', inputs.{name})]": self.stored_secrets.get(
                    f"ORCHESTRATE_{value}", ""
                )
                for name, value in inputs.items()
            }
            return re.sub(r"\$\{\{ (.*?) }}", lambda match: values[match[1]], text)

        (job,) = workflow["jobs"].values()
        (step,) = job["steps"]
        run = {
            "id": len(self.runs) + 1,
            "display_title": evaluate(workflow["run-name"]),
            "status": "queued",
            "conclusion": None,
        }
        run |= {"inputs": inputs, "label": evaluate(job["runs-on"]), "minutes": int(evaluate(job["timeout-minutes"]))}
        self.runs.append(run)
        if gets_a_runner(run["label"]) and not self.sold_out:
            environment = {name: evaluate(value) for name, value in step["env"].items()}
            command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", evaluate(step["run"])]
            run |= {"status": "in_progress", "computer": self.boot(command, environment)}
        return self.created(request, reply({"workflow_run_id": run["id"], "run_url": "", "html_url": ""}))

    def _finish(self, run, conclusion, words):
        run |= {"status": "completed", "conclusion": conclusion, "words": words}
        if run.get("computer"):
            run["computer"].power_off()

    def _finish_ended_jobs(self):
        for run in self.runs:
            if (
                run["status"] == "in_progress"
                and run.get("computer")
                and (status := run["computer"].process.poll()) is not None
            ):
                self._finish(run, "failure" if status else "success", f"Process completed with exit code {status}.")
