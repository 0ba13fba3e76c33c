"""Carries out one call in SkyPilot's own Python: a JSON request on stdin, and a JSON reply on stdout.

It calls the functions that SkyPilot's API server runs for its cluster API, so no server is started or spoken to. It
imports nothing of ours, and suits Python 3.9.
"""

from __future__ import annotations

import gc
import json
import os
import shlex
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

SERIES = "0.14."
IDLE_MINUTES = 1
AWS_PROFILE = "orchestrate-node"
PROFILE_REACHES_EC2_S = 15
SECRETS_FILE = "~/.orchestrate-secrets"
NAME_HASH_LENGTH = 10
"""SkyPilot shortens a name for the cloud and adds a hash. With its own 2 letters, two runs could share machines."""


def check(clouds: list[str]) -> list[str]:
    """List the clouds whose credentials work for machines."""
    from sky import check as checking

    found = checking.check(clouds=clouds or None).values()
    return sorted({name.lower() for workspace in found for name, uses in workspace.items() if "compute" in uses})


def catalog(clouds: list[str]) -> dict[str, dict[str, Any]]:
    """Read the clouds' catalogs, with a reply for each, so that one which can't be read does not hide the others."""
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
    rows = [row._asdict() for listing in _listings(name) for gpu_rows in listing.values() for row in gpu_rows]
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


def launch(
    task: dict[str, Any], name: str, node_key: str | None = None, scratch: str | None = None, dry_run: bool = False
) -> None:
    """Launch a cluster that ends itself. `scratch` is a folder that goes with it, even if this process is killed."""
    import sky
    from sky import execution
    from sky.utils import command_runner, common_utils

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        cloud_name = task["resources"]["infra"].partition("/")[0]
        if cloud_name == "slurm":
            task = _with_secrets_in_a_file(task, Path(folder))
        parsed = sky.Task.from_yaml_config(task)
        _keep_credentials_home(next(iter(parsed.resources)).cloud, node_key)
        if cloud_name == "azure" and not node_key:
            _sign_in_as_the_machine()
        if cloud_name == "azure" and task["resources"].get("use_spot"):
            _delete_on_eviction()
        if cloud_name == "aws":
            from sky.provision.aws import config

            _replace(config, "_configure_iam_role", _narrow_profile)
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


def _with_secrets_in_a_file(task: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Move a task's secrets to a file. SkyPilot would put them in srun's arguments, which other users can list.

    The file lies in the cluster's own home folder, which goes with the cluster.
    """
    file = folder.resolve() / "secrets"
    file.touch(0o600)
    file.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in task["secrets"].items()))
    mounts = {**task.get("file_mounts", {}), SECRETS_FILE: str(file)}
    return {**task, "secrets": {}, "file_mounts": mounts, "run": f". {SECRETS_FILE}\n{task['run']}"}


def _replace(owner: Any, name: str, value: Any) -> None:
    """Patch one of SkyPilot's attributes, which must exist."""
    if not hasattr(owner, name):
        raise RuntimeError(f"this SkyPilot has no {name}, so it can't be used safely")
    setattr(owner, name, value)


def _keep_credentials_home(cloud: Any, node_key: str | None) -> None:
    """Keep SkyPilot from sending a node the keys of every cloud and the Hub's token, which no setting holds back.

    A node gets only `node_key`, a file or a folder of files that the user has made for it, in place of the cloud's own.
    """
    from sky import check as checking

    mounts = _node_key_mounts(cloud, node_key) if node_key else {}
    _replace(checking, "get_cloud_credential_file_mounts", lambda *_: dict(mounts))


def _node_key_mounts(cloud: Any, node_key: str) -> dict[str, str]:
    """Map each of the cloud's credential paths on a node to the user's file for it. The account's key is refused."""
    mounts = {}
    has_another_key = False
    for remote_path, local_path in cloud.get_credential_file_mounts().items():
        account_key = Path(local_path).expanduser()
        key = Path(node_key)
        if key.is_dir():
            key = key / account_key.name
        if key.is_file():
            mounts[remote_path] = str(key)
            if not account_key.is_file() or account_key.read_bytes() != key.read_bytes():
                has_another_key = True
    if not has_another_key:
        raise ValueError(f"{node_key} is missing, or is the account's own key; give the nodes one of their own")
    return mounts


def _narrow_profile(iam: Any) -> dict[str, str]:
    """Make an instance profile that can end our clusters, and no more. SkyPilot's has full access to EC2 and S3."""
    client = iam.meta.client
    name = AWS_PROFILE
    trust = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}
    ours = {"StringLike": {"aws:ResourceTag/ray-cluster-name": "orchestrate-*"}}
    rights = [
        {"Effect": "Allow", "Action": "ec2:Describe*", "Resource": "*"},
        {"Effect": "Allow", "Action": "ec2:TerminateInstances", "Resource": "*", "Condition": ours},
    ]
    trust_policy = json.dumps({"Version": "2012-10-17", "Statement": [trust]})
    policy = json.dumps({"Version": "2012-10-17", "Statement": rights})
    with suppress(client.exceptions.NoSuchEntityException):
        profile = client.get_instance_profile(InstanceProfileName=name)["InstanceProfile"]
        if profile["Roles"]:
            return {"Arn": profile["Arn"]}
    # Another launch may be making the same.
    with suppress(client.exceptions.EntityAlreadyExistsException):
        client.create_role(RoleName=name, AssumeRolePolicyDocument=trust_policy)
    client.put_role_policy(RoleName=name, PolicyName=name, PolicyDocument=policy)
    with suppress(client.exceptions.EntityAlreadyExistsException):
        client.create_instance_profile(InstanceProfileName=name)
    with suppress(client.exceptions.LimitExceededException):
        client.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)
    time.sleep(PROFILE_REACHES_EC2_S)
    return {"Arn": client.get_instance_profile(InstanceProfileName=name)["InstanceProfile"]["Arn"]}


def _sign_in_as_the_machine() -> None:
    """Log an Azure node's `az` command in as the cluster's own identity, since SkyPilot ends the node with it.

    It is part of the provisioning, so a node that could not end itself fails its launch, and is deleted.
    """
    from sky.skylet import constants

    login = f"({constants.ACTIVATE_SKY_REMOTE_PYTHON_ENV} && az login --identity --output none)"
    # A new identity's role takes some minutes to arrive.
    tries = f"for try in $(seq 20); do {login} && break; [ $try -lt 20 ] || exit 1; sleep 15; done;"
    _replace(constants, "COPY_SKYPILOT_TEMPLATES_COMMANDS", f"{constants.COPY_SKYPILOT_TEMPLATES_COMMANDS} {tries}")


def _delete_on_eviction() -> None:
    """Have Azure delete an evicted machine. SkyPilot names no policy, and the default keeps it with its disk."""
    from sky.adaptors import azure

    class Models:
        def __init__(self, models: Any) -> None:
            self._models = models

        def __getattr__(self, name: str) -> Any:
            model = getattr(self._models, name)
            return partial(model, eviction_policy="Delete") if name == "VirtualMachine" else model

    models_of = azure.azure_mgmt_models
    _replace(azure, "azure_mgmt_models", lambda name: Models(models_of(name)))


def status(names: list[str]) -> dict[str, str | None]:
    """Ask the clouds for each cluster's state. Without a forced refresh, one that has gone would still read UP.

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
    if all(future.exception() for future in asked.values()):
        return {name: future.result() for name, future in asked.items()}  # This raises the first error.
    return {name: "UNKNOWN" if future.exception() else future.result() for name, future in asked.items()}


def print_log(name: str, lines: int) -> None:
    """Print the last lines of the log of a cluster's job."""
    from sky import core

    core.tail_logs(name, None, follow=False, tail=lines)


def down(name: str) -> None:
    """Delete a cluster. One that is gone is no error."""
    import sky
    from sky import core

    with suppress(sky.exceptions.ClusterDoesNotExist):
        core.down(name)


def version() -> str:
    """Give SkyPilot's version. Raises `ImportError` unless it is of the series that this file is written for."""
    import sky

    if not sky.__version__.startswith(SERIES):
        raise ImportError(f"this is SkyPilot {sky.__version__}, and {SERIES}x is needed")
    return str(sky.__version__)


def _carry_out(call: str, **arguments: Any) -> Any:
    version()
    calls = {function.__name__: function for function in (check, catalog, launch, status, print_log, down, version)}
    return calls[call](**arguments)


def _reply(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"result": work()}
    except Exception as error:
        traceback.print_exc()
        causes = [str(cause) for cause in getattr(error, "failover_history", None) or ()]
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
