"""Carries out one call in SkyPilot's own Python: a JSON request on stdin, and a JSON reply on stdout.

It calls the functions that SkyPilot's API server runs for its cluster API, so no server is started or spoken to. It
imports nothing of ours, and suits Python 3.9.
"""

from __future__ import annotations

import gc
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

SERIES = "0.14."
IDLE_MINUTES = 1
NAME_HASH_LENGTH = 10
"""SkyPilot shortens a name for the cloud and adds a hash. With its own 2 letters, two runs could share machines."""


def check(clouds: list[str]) -> list[str]:
    """Those whose credentials work for machines."""
    from sky import check as checking

    found = checking.check(clouds=clouds or None).values()
    return sorted({name.lower() for workspace in found for name, uses in workspace.items() if "compute" in uses})


def catalog(clouds: list[str]) -> dict[str, dict[str, Any]]:
    """A reply for each cloud, so that one whose catalog can't be read does not hide the others."""
    return {name: _reply(partial(_catalog, name)) for name in clouds}


def _catalog(name: str) -> dict[str, Any]:
    import sky
    from sky.catalog import common
    from sky.clouds import CloudImplementationFeatures as Feature

    def has(cloud: Any, *features: Any) -> bool:
        with suppress(sky.exceptions.NotSupportedError):
            cloud.check_features_are_supported(sky.Resources(cloud=cloud), set(features))
            return True
        return False

    cloud = sky.CLOUD_REGISTRY.from_str(name)
    rows = [row._asdict() for listing in _listings(name) for each in listing.values() for row in each]
    file = Path(common.get_catalog_path(f"{name}/vms.csv"))
    return {
        "rows": rows,
        "fetched_at": file.stat().st_mtime if file.exists() else None,
        "ends_itself": has(cloud, Feature.AUTODOWN, Feature.AUTO_TERMINATE),
        "has_clusters": has(cloud, Feature.MULTI_NODE),
        "has_spot": has(cloud, Feature.SPOT_INSTANCE),
    }


def _listings(cloud: str) -> Iterator[dict[str, list[Any]]]:
    from sky.catalog import list_accelerators

    if cloud != "gcp":
        yield list_accelerators(clouds=cloud, all_regions=True)
        return
    from sky.catalog import gcp_catalog

    # It searches its whole table for the host of each GPU, which takes longer than a plan waits for prices.
    for _, rows in gcp_catalog._df.groupby("Region"):
        _replace(gcp_catalog, "_df", rows)
        yield list_accelerators(clouds=cloud, all_regions=True)


def launch(task: dict[str, Any], name: str, dry_run: bool = False) -> None:
    import sky
    from sky import execution
    from sky.utils import command_runner, common_utils

    parsed = sky.Task.from_yaml_config(task)
    _keep_credentials_home(next(iter(parsed.resources)).cloud)
    _replace(common_utils, "CLUSTER_NAME_HASH_LENGTH", NAME_HASH_LENGTH)
    # A short script would travel in ssh's arguments, with the secrets in it. A long one is sent as a file.
    _replace(command_runner.CommandRunner, "is_command_length_over_limit", lambda *_: True)
    try:
        execution.launch(parsed, name, idle_minutes_to_autostop=IDLE_MINUTES, down=True, dryrun=dry_run)
    except Exception:
        # Autodown is set last, and there may be no controller to delete what has been started.
        with suppress(Exception):
            down(name)
        raise


def _replace(owner: Any, name: str, value: Any) -> None:
    if not hasattr(owner, name):
        raise RuntimeError(f"this SkyPilot has no {name}, so it can't be used safely")
    setattr(owner, name, value)


def _keep_credentials_home(cloud: Any) -> None:
    """SkyPilot would send a node the keys of every cloud, and the Hub's token, which no setting holds back.

    A node gets only what it needs to end itself: nothing where it has an identity, and otherwise its own cloud's key.
    On Azure it has an identity, but SkyPilot signs in only with the login of the `az` command.
    """
    from sky import check as checking

    def own_files(excluded: Any) -> dict[str, str]:
        has_identity = cloud.supports_service_account_on_remote() and str(cloud).lower() != "azure"
        if has_identity or any(map(cloud.is_same_cloud, excluded or ())):
            return {}
        files = {there: Path(here).expanduser() for there, here in cloud.get_credential_file_mounts().items()}
        return {there: str(here.resolve()) for there, here in files.items() if here.exists()}

    _replace(checking, "get_cloud_credential_file_mounts", own_files)


def status(names: list[str]) -> dict[str, str | None]:
    """Without a forced refresh, a cluster that has gone would still read UP.

    `sky.core.status` is no use here: it leaves out a cluster whose record it dislikes, just like one that has gone.
    """
    import sky
    from sky.backends.backend_utils import refresh_cluster_status_handle

    def state(name: str) -> str | None:
        found, _ = refresh_cluster_status_handle(name, force_refresh_statuses=set(sky.ClusterStatus))
        return str(found.name) if found else None

    with ThreadPoolExecutor(8) as pool:
        asked = {name: pool.submit(state, name) for name in names}
    # One cloud that does not answer must not hide the clusters of the others.
    if all(each.exception() for each in asked.values()):
        return {name: each.result() for name, each in asked.items()}
    return {name: "UNKNOWN" if each.exception() else each.result() for name, each in asked.items()}


def print_log(name: str, lines: int) -> None:
    from sky import core

    core.tail_logs(name, None, follow=False, tail=lines)


def down(name: str) -> None:
    import sky
    from sky import core

    with suppress(sky.exceptions.ClusterDoesNotExist):
        core.down(name)


def version() -> str:
    import sky

    if not sky.__version__.startswith(SERIES):
        raise ImportError(f"this is SkyPilot {sky.__version__}, and {SERIES}x is needed")
    return str(sky.__version__)


def _carry_out(call: str, **arguments: Any) -> Any:
    version()
    calls = {each.__name__: each for each in (check, catalog, launch, status, print_log, down, version)}
    return calls[call](**arguments)


def _reply(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"result": work()}
    except Exception as error:
        traceback.print_exc()
        causes = [str(each) for each in getattr(error, "failover_history", None) or ()]
        return {"error": type(error).__name__, "message": "\n".join([*causes, str(error)])}


def main() -> None:
    # Our modules beside this one must not stand in for any of SkyPilot's imports.
    del sys.path[0]
    # Most of a call is imports, which leave no garbage to look for.
    gc.set_threshold(200_000)
    request = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        json.dump(_reply(partial(_carry_out, **request)), replies, default=str)


if __name__ == "__main__":
    main()
