"""Verda's API v1, as its OpenAPI document, its release notes and its SDKs of 2026-08 have it."""

import base64
import json
import re
import time
import uuid

from werkzeug import Response

from tests.fakes.service import FakeService

CLIENT_ID, CLIENT_SECRET = "client-of-the-empty-project", "planted-verda-secret"
IMAGES = ["24.04.cuda12.9.docker", "24.04.cuda13.2.docker", "26.04.cuda13.2.docker", "24.04.cuda13.4", "jupyter"]
LOCATIONS = ("FIN-01", "FIN-02")
FIELDS = {
    "instance_type": str,
    "image": str,
    "hostname": str,
    "description": str,
    "location_code": str,
    "is_spot": bool,
    "os_volume": dict,
    "ssh_key_ids": list,
    "startup_script_id": str,
}
CODES = {
    400: "invalid_request",
    401: "unauthorized_request",
    402: "insufficient_funds",
    404: "not_found",
    429: "rate_limit_exceeded",
    503: "service_unavailable",
}
# It starts an enabled unit's command in the background, and has no other unit.
SYSTEMCTL = """\
[ "$1" = enable ] || exit 1
cp "${@: -1}" "$HOME/enabled.service"
setsid -f $(sed -n 's/^ExecStart=//p' "$HOME/enabled.service")"""


def instance_type(name, card, count, usd_per_hour, images=IMAGES):
    """Prices are text, and both they and the GPUs' memory are for the whole machine. FIN-02 is a tenth dearer."""

    def prices(factor):
        return {"price_per_hour": f"{factor * usd_per_hour:.4f}", "spot_price": f"{factor * usd_per_hour / 2:.4f}"}

    return {
        "instance_type": name,
        "gpu": {"description": f"{count}x {card}" if count else "", "number_of_gpus": count},
        "cpu": {"number_of_cores": 22 * max(count, 1)},
        "memory": {"size_in_gigabytes": 120 * max(count, 1)},
        "currency": "usd",
        "supported_os": images,
        "location_prices": [{"location_code": "FIN-02", **prices(1.1)}],
        **prices(1),
    }


def reply(body, status=200, **headers):
    return Response(json.dumps(body), status, headers, content_type="application/json")


def problem(status, message, **headers):
    return reply({"code": CODES[status], "message": message}, status, **headers)


def new_id():
    return str(uuid.uuid4())


EMPTY_PROJECT = "client-of-an-empty-project"


class FakeVerda(FakeService):
    name = "verda"

    def __init__(self, folder):
        super().__init__(folder)
        self.types = [
            instance_type("1A100.22V", "A100 SXM4 80GB", 1, 2.0),
            instance_type("2A100.44V", "A100 SXM4 80GB", 2, 4.0),
            instance_type("1H100.80S.30V", "H100 SXM5 80GB", 1, 5.0),
            instance_type("1B200.30V", "B200 SXM6 180GB", 1, 0.1, images=IMAGES[-2:]),
            instance_type("1B300.30V", "B300 SXM6 262GB", 1, 0.1),
            instance_type("1H200.44V.CC", "H200 SXM5 141GB", 1, 0.1),
            instance_type("CPU.4V.16G", "", 0, 0.05),
        ]
        self.stock = {is_spot: {place: ["1A100.22V", "2A100.44V"] for place in LOCATIONS} for is_spot in (True, False)}
        self.stock[True]["FIN-02"].append("1H100.80S.30V")
        self.instances, self.volumes, self.scripts, self.keys, self.tokens = {}, {}, {}, {}, {}
        self.other_products = {"clusters": [], "container-deployments": [], "job-deployments": []}
        self.balance, self.token_s, self.largest_page, self.most_instances = 50.0, 600, 100, 100
        self.first_status = "running"
        self.ignores_the_volume_policy = self.refuses_named_volumes = self.gateway_fails_next_create = False
        self.throttles_next_script_delete = False
        self.environment = {"VERDA_CLIENT_ID": CLIENT_ID, "VERDA_CLIENT_SECRET": CLIENT_SECRET}
        self.settings = {"endpoint": f"{self.url}/v1", "poll_s": 0.3, "linger_s": 8}
        self.stand_ins["systemctl"] = SYSTEMCTL

    def alive(self):
        """One that is shut down counts, since it is billed."""
        with self.lock:
            return [instance["hostname"] for instance in self._billed()]

    def secrets(self):
        with self.lock:
            return [script for script in self.scripts.values() if CLIENT_SECRET in script["script"]]

    def disks(self):
        """The status of each volume that still has its data, which is `deleted` in the trash."""
        with self.lock:
            return [volume["status"] for volume in self.volumes.values()]

    def add_foreign(self, name):
        self._add_instance({"hostname": name, "is_spot": False, "os_volume": {"name": name, "size": 50}}, is_new=False)

    def add_volume(self, name, status="detached"):
        volume = {"id": new_id(), "name": name, "status": status}
        self.volumes[volume["id"]] = volume
        return volume

    def add_script(self, name, text="true"):
        script = {"id": new_id(), "name": name, "script": text}
        self.scripts[script["id"]] = script
        return script

    def take_away(self):
        """Evict the newest instance, with no warning."""
        with self.lock:
            instance = self._billed()[-1]
            self._stop(instance, "discontinued")
            policy = instance["os_volume"].get("on_spot_discontinue")
            if self.ignores_the_volume_policy:
                policy = None
            self._release_volume(instance, policy or "keep_detached")

    def set_status(self, status):
        with self.lock:
            instance = self._billed()[-1]
            instance["status"] = status
            if status == "offline":
                self._stop(instance, status)

    def answer(self, request):
        self.calls.append(f"{request.method} {request.path}")
        if not request.user_agent.string:
            return problem(400, "a user-agent is required")
        if (request.method, request.path) == ("POST", "/v1/oauth2/token"):
            return self._grant(request.get_json())
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token == EMPTY_PROJECT:
            return self._route(request) if request.path == "/v1/balance" else reply([])
        if self.revoked or self.tokens.get(token, 0) < time.monotonic():
            return problem(401, "Access token is missing or invalid")
        if self.is_throttled():
            return problem(429, "Rate limit exceeded", **{"Retry-After": "1"})
        return self._route(request)

    def _grant(self, body):
        if body["client_id"] == EMPTY_PROJECT:
            return reply({"access_token": EMPTY_PROJECT, "token_type": "Bearer", "expires_in": self.token_s})
        wanted = {"grant_type": "client_credentials", "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
        if self.revoked or body != wanted:
            return problem(401, f"Invalid client id or client secret: {body.get('client_secret')}")
        token = f"planted-token-{new_id()}"
        self.tokens[token] = time.monotonic() + self.token_s
        return reply({"access_token": token, "token_type": "Bearer", "expires_in": self.token_s, "refresh_token": "r"})

    def _route(self, request):
        match request.method, request.path.split("/")[2:]:
            case "GET", ["instance-types"]:
                return reply(self.types)
            case "GET", ["instance-availability"]:
                stock = self.stock[request.args.get("is_spot") == "true"]
                return reply([{"location_code": place, "availabilities": kinds} for place, kinds in stock.items()])
            case "GET", ["images"]:
                return reply([{"image_type": image} for image in self._images_of(request.args["instance_type"])])
            case "GET", ["balance"]:
                return reply({"amount": self.balance, "currency": "usd"})
            case "GET", [product] if product in self.other_products:
                return reply(self.other_products[product])
            case "GET", ["instances"]:
                return reply([self._shown(instance) for instance in self._billed() if self._is_visible(instance)])
            case "GET", ["instances", wanted] if wanted in self.instances and self._is_visible(self.instances[wanted]):
                return reply(self._shown(self.instances[wanted]))
            case "POST", ["instances"]:
                return self._create(request)
            case "PUT", ["instances"]:
                return self._delete(request.get_json())
            case "GET", ["volumes", *trash] if trash in ([], ["trash"]):
                volumes = filter(self._is_visible, self.volumes.values())
                return reply([volume for volume in volumes if (volume["status"] == "deleted") == bool(trash)])
            case "DELETE", ["volumes", wanted] if wanted in self.volumes:
                return self._delete_volume(self.volumes[wanted], request.get_json())
            case "GET", ["ssh-keys"]:
                return reply(list(self.keys.values()))
            case "POST", ["ssh-keys"]:
                return self._add_key(request.get_json())
            case "GET", ["scripts"]:
                return self._page_of_scripts(request.args)
            case "GET", ["scripts", wanted] if wanted in self.scripts:
                return reply([self.scripts[wanted]])
            case "POST", ["scripts"]:
                body = request.get_json()
                return Response(self.add_script(body["name"], body["script"])["id"], 201)
            case "DELETE", ["scripts", _] if self.throttles_next_script_delete:
                self.throttles_next_script_delete = False
                return problem(429, "Rate limit exceeded", **{"Retry-After": "1"})
            case "DELETE", ["scripts", wanted] if wanted in self.scripts:
                del self.scripts[wanted]
                return Response(status=200)
        return problem(404, "Not found")

    def _page_of_scripts(self, query):
        size = min(int(query.get("pageSize", 10)), self.largest_page)
        start = (int(query.get("page", 1)) - 1) * size
        listed = [{"id": script["id"], "name": script["name"]} for script in self.scripts.values()]
        return reply(listed[start : start + size], **{"X-Total-Count": str(len(listed))})

    def _add_key(self, body):
        kind, blob, *_ = body["key"].split()
        if kind != "ssh-ed25519" or len(base64.b64decode(blob)) != 51:
            return problem(400, "Invalid SSH key")
        key = {"id": new_id(), **body}
        self.keys[key["id"]] = key
        return reply(key["id"], 201)

    def _images_of(self, name):
        return next((kind["supported_os"] for kind in self.types if kind["instance_type"] == name), [])

    def _find_fault(self, body):
        if set(body) != set(FIELDS) or any(not isinstance(body[key], kind) for key, kind in FIELDS.items()):
            return "the body does not match the contract"
        volume = body["os_volume"]
        faults = {
            "Invalid hostname": not re.fullmatch(r"[a-z0-9-]{1,60}", body["hostname"]),
            "Operating system is not valid for this instance type": (
                body["image"] not in self._images_of(body["instance_type"])
            ),
            "Specified storage size is too low": not isinstance(volume["size"], int) or volume["size"] < 50,
            "on_spot_discontinue is for spot instances": "on_spot_discontinue" in volume and not body["is_spot"],
            "An SSH key is required": not body["ssh_key_ids"] or not set(body["ssh_key_ids"]) <= set(self.keys),
            "Invalid startup script": body["startup_script_id"] not in self.scripts,
            "GPU quota exceeded": len(self._billed()) >= self.most_instances,
        }
        return next((message for message, applies in faults.items() if applies), None)

    def _create(self, request):
        body = request.get_json()
        fault = self._find_fault(body)
        if fault:
            return problem(400, fault)
        if self.balance <= 0:
            return problem(402, "Insufficient funds")
        if self.sold_out or body["instance_type"] not in self.stock[body["is_spot"]].get(body["location_code"], ()):
            return problem(503, "No capacity available")
        instance = self._add_instance(body, is_new=True)
        instance["status"] = self.first_status
        script = self.folder / f"{instance['id']}.sh"
        script.write_text(self.scripts[body["startup_script_id"]]["script"])
        instance["computer"] = self.boot(["bash", script], {})
        if self.gateway_fails_next_create:
            self.gateway_fails_next_create = False
            return Response("<html>Service Unavailable</html>", 503)
        return self.created(request, Response(instance["id"], 202))

    def _add_instance(self, body, *, is_new):
        volume = self.add_volume(body["os_volume"]["name"], "attached")
        volume["is_new"] = is_new
        instance = {**body, "id": new_id(), "status": "running", "os_volume_id": volume["id"], "is_new": is_new}
        self.instances[instance["id"]] = instance
        return instance

    def _delete(self, body):
        if body["action"] != "delete" or not isinstance(body["id"], list):
            return problem(400, "this fake only deletes")
        results = []
        for instance_id in body["id"]:
            error = self._delete_one(self.instances.get(instance_id), body)
            outcome = {"status": "error", "error": error, "statusCode": 400} if error else {"status": "success"}
            results.append({"instanceId": instance_id, "action": "delete", **outcome})
        return reply(results, 207 if any("error" in result for result in results) else 202)

    def _delete_one(self, instance, body):
        if instance is None:
            return "Invalid instance id"
        if instance["status"] in {"provisioning", "discontinued"}:
            return f"Can't discontinue a {instance['status']} instance"
        named = body.get("volume_ids")
        if named and (self.refuses_named_volumes or named != [instance["os_volume_id"]]):
            return "Invalid volume id"
        self._stop(instance, "discontinued")
        if named and body.get("delete_permanently"):
            self._release_volume(instance, "delete_permanently")
        else:
            self._release_volume(instance, "keep_detached" if named == [] else "move_to_trash")
        return None

    def _release_volume(self, instance, policy):
        volume = self.volumes[instance["os_volume_id"]]
        volume["status"] = "deleted" if policy == "move_to_trash" else "detached"
        if policy == "delete_permanently":
            del self.volumes[volume["id"]]

    def _delete_volume(self, volume, body):
        if volume["status"] not in {"detached", "deleted"}:
            return problem(400, f"Can't delete a volume that is {volume['status']}")
        volume["status"] = "deleted"
        if body["is_permanent"]:
            del self.volumes[volume["id"]]
        return Response(status=202)

    def _stop(self, instance, status):
        instance["status"] = status
        if instance.get("computer"):
            instance["computer"].power_off()

    def _billed(self):
        return [instance for instance in self.instances.values() if instance["status"] != "discontinued"]

    def _is_visible(self, thing):
        return not (thing.get("is_new") and self.hides_new_machines)

    def _shown(self, instance):
        """With what a careless reader would trip over: other ids, a null, and a price in no stated currency."""
        shown = {key: value for key, value in instance.items() if key not in {"computer", "is_new", "os_volume"}}
        tags = [{"id": new_id(), "key": "note", "value": 'a "quoted" {brace'}]
        return {"ip": None, **shown, "tags": tags, "price_per_hour": 0.01, "aFieldFromTheFuture": 1}
