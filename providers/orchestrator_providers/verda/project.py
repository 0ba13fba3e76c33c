"""What a Verda project holds, and how each thing is deleted for good.

A machine's instance, volume and startup script all carry one name, by which they are found again.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from orchestrator.market.provider import Fault, ProviderError
from orchestrator_providers.http import error_text
from orchestrator_providers.verda.catalog import as_price
from orchestrator_providers.verda.client import LARGEST_PAGE, Client, Row, json_of, rows_in

LOG_SUFFIX = ".log"
"""Verda shows no console, so a machine whose boot fails leaves the end of its own as a script with this suffix."""
PRICE_LABEL = "usd_per_hour="
"""A description holds the price at the launch. An instance's own figure names no currency, and may be for one GPU."""
GONE = ("discontinued", "notfound")
GOING = (*GONE, "deleting")

_MADE_BY_ORCHESTRATE = re.compile(r"orchestrate-\w{8}-")
_REFUSALS = {400, 403, 404, 409}
_OTHER_PRODUCTS = {
    "/clusters": "cluster",
    "/container-deployments": "container deployment",
    "/job-deployments": "job deployment",
}


class Instance(NamedTuple):
    """The little that is kept of a listed instance."""

    id: str
    name: str
    status: str
    is_spot: bool
    os_volume_id: str | None = None
    usd_per_hour: float | None = None


class Item(NamedTuple):
    """A volume or a script. A listed script may come with its text, which is not kept."""

    id: str
    name: str
    status: str | None


class Project:
    """Lists and deletes the things in one project, whoever made them."""

    def __init__(self, client: Client) -> None:
        self.client = client

    def instances(self) -> list[Instance]:
        """List the instances. An evicted one is left out, or is soon."""
        return [_read_instance(row) for row in self.client.rows("/instances")]

    def look_up(self, instance_id: str) -> Instance | None:
        """Fetch one instance. This also finds one that was evicted minutes ago."""
        reply = self.client.call("GET", f"/instances/{instance_id}", also={400, 404})
        return _read_instance(json_of(reply)) if reply.is_success else None

    def volumes(self) -> list[Item]:
        """List the volumes that are billed."""
        return [_read_item(row) for row in self.client.rows("/volumes") if row.get("status") != "deleted"]

    def trash(self) -> list[Item]:
        """List the deleted volumes that can still be restored."""
        return [_read_item(row) for row in self.client.rows("/volumes/trash") if not row.get("is_permanently_deleted")]

    def scripts(self) -> list[Item]:
        """List the startup scripts."""
        return [_read_item(row) for row in self.client.rows("/scripts", pageSize=LARGEST_PAGE)]

    def read_script(self, name: str) -> str:
        """Fetch the text of the script with this name, if there is one."""
        for script in self.scripts():
            if script.name == name:
                found = json_of(self.client.call("GET", f"/scripts/{script.id}", also={404}))
                # Verda's SDKs expect a list of one.
                row = found[0] if isinstance(found, list) and found else found
                return str(row.get("script") or "") if isinstance(row, dict) else ""
        return ""

    def delete_instance(self, instance: Instance) -> None:
        """Delete an instance with its system's volume. Unless that is named, it only goes to the trash."""
        body: Row = {"action": "delete", "id": [instance.id]}
        if instance.os_volume_id:
            body |= {"volume_ids": [instance.os_volume_id], "delete_permanently": True}
        reply = self.client.call("PUT", "/instances", json=body, also=_REFUSALS)
        if reply.is_success:
            results = rows_in(reply) if reply.content else []
            problems = [str(result.get("error")) for result in results if result.get("status") != "success"]
        else:
            problems = [error_text(reply, "message")]
        if not problems:
            return
        latest = self.look_up(instance.id)
        if latest is None or latest.status in GOING:
            return
        if instance.os_volume_id and "volume" in problems[0].lower():
            # The instance is what costs most, and a volume that stays is found by its name.
            self.delete_instance(instance._replace(os_volume_id=None))
            return
        raise ProviderError(Fault.TRANSIENT, f"Verda has not deleted {instance.name} yet: {problems[0]}")

    def delete_scripts(self, name: str) -> None:
        """Delete a machine's startup script and its boot log."""
        for script in self.scripts():
            if script.name.removesuffix(LOG_SUFFIX) == name:
                self.client.call("DELETE", f"/scripts/{script.id}", also={404})

    def delete_volumes(self, name: str) -> None:
        """Delete a machine's volumes for good. One that is still attached goes with its instance, or at a later try."""
        for volume in (*self.volumes(), *self.trash()):
            if volume.name != name or volume.status in {"attached", "deleting"}:
                continue
            reply = self.client.call("DELETE", f"/volumes/{volume.id}", json={"is_permanent": True}, also=_REFUSALS)
            # The trash empties itself.
            if not reply.is_success and reply.status_code != 404 and volume.status != "deleted":
                problem = f"Verda has not deleted the volume {name} yet: {error_text(reply, 'message')}"
                raise ProviderError(Fault.TRANSIENT, problem)

    def billed_names(self) -> set[str]:
        """Name orchestrate's machines whose instance or volume is billed."""
        live = [instance for instance in self.instances() if instance.status not in GONE]
        things: list[Instance | Item] = [*live, *self.volumes()]
        return {thing.name for thing in things if _MADE_BY_ORCHESTRATE.match(thing.name)}

    def others_things(self) -> list[str]:
        """Name all that a machine's credentials could read or delete, and that orchestrate did not make."""
        things = others_machines(self.instances(), self.volumes())
        things += _not_ours("deleted volume", self.trash())
        things += _not_ours("startup script", self.scripts())
        for path, noun in _OTHER_PRODUCTS.items():
            # What the credentials may not list is out of a machine's reach too.
            reply = self.client.call("GET", path, also={403, 404})
            rows = rows_in(reply) if reply.is_success else []
            live = [row for row in rows if row.get("status") not in GONE]
            things += [f"the {noun} {row.get('name') or row.get('hostname')}" for row in live]
        return things


def others_machines(instances: Iterable[Instance], volumes: Iterable[Item]) -> list[str]:
    """Name the instances and the volumes that orchestrate did not make, on any computer."""
    live = [instance for instance in instances if instance.status not in GONE]
    return [*_not_ours("machine", live), *_not_ours("volume", volumes)]


def _not_ours(noun: str, things: Iterable[Instance | Item]) -> list[str]:
    return [f"the {noun} {thing.name}" for thing in things if not _MADE_BY_ORCHESTRATE.match(thing.name)]


def _read_item(row: Row) -> Item:
    return Item(row["id"], str(row.get("name")), row.get("status"))


def _read_instance(row: Row) -> Instance:
    return Instance(
        id=row["id"],
        name=str(row.get("hostname")),
        status=str(row.get("status")).lower(),
        is_spot=bool(row.get("is_spot")),
        os_volume_id=row.get("os_volume_id"),
        usd_per_hour=as_price(str(row.get("description")).partition(PRICE_LABEL)[2]),
    )
