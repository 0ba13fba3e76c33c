"""The steps that bring a stored run from each format to the next. A released step never changes.

They work on plain fields, and spell out the names and sentences of their time, because the models move on.
"""

from orchestrator.base.formats import Fields

_RENTAL_FIELDS_OF_FORMAT_1 = (
    "host",
    "owner",
    "offer",
    "disk_usd_per_hour",
    "fees_usd_per_hour",
    "started_at",
    "visible_within_s",
    "launch_sent_at",
    "launches",
    "accepted",
    "listed",
    "boot_log",
    "alive_at",
    "quoted_timer_at",
    "cleanup",
    "delete_sent_at",
    "delete_accepted",
    "billed_until",
    "held_until",
    "disk_kept_until",
    "provider_id",
    "confirmed_usd",
)


def from_format_1(stored: Fields) -> Fields:
    """Part each rental from its attempt, give events and waits their kinds, and name the run's parent."""
    run = dict(stored)
    run["attempts"] = [_attempt_with_its_rental(attempt) for attempt in stored.get("attempts", ())]
    run["events"] = [_typed_event(event) for event in stored.get("events", ())]

    model = run["workload"].get("model")
    if model and model.get("quantized"):
        run["workload"] = run["workload"] | {"model": model | {"quantization": {"method": "an unknown format"}}}

    message = run.pop("message", "")
    if run.get("state", "pending") not in {"pending", "running"}:
        run["verdict"] = message
    elif message:
        kind = "spot_capacity" if message.startswith("Waiting for spot capacity") else "error"
        run["waiting"] = {"kind": kind, "text": message}

    schedule = run["workload"]["job"].get("tags", {}).get("schedule")
    if sweep := run.pop("sweep", None):
        run["parent"] = {"kind": "sweep", "name": sweep}
    elif schedule and run.get("held_back"):
        run["parent"] = {"kind": "night", "name": schedule}
    return run


def _attempt_with_its_rental(stored: Fields) -> Fields:
    attempt = dict(stored)
    rental = {name: attempt.pop(name) for name in _RENTAL_FIELDS_OF_FORMAT_1 if name in attempt}
    attempt["rental"] = {"name": attempt.pop("machine"), **rental}
    if attempt.get("end_reason") == "diverged" and attempt.get("heartbeat") and "reward" in attempt["evidence"]:
        attempt["heartbeat"] = attempt["heartbeat"] | {"had_nothing_to_learn": True}
    return attempt


def _typed_event(event: Fields) -> Fields:
    if event["text"] == "The run was resumed.":
        return {"kind": "resumed", "at": event["at"]}
    return {"kind": "noted", "at": event["at"], "note": event["text"], "alerted": event.get("alert")}
