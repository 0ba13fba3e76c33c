"""The credentials with which a machine reaches its own run in the bucket that `setup` made."""

import json

from orchestrator_providers.aws.client import NAME, RUN_TAG, Clients

SESSION_VARIABLE = "ORCHESTRATE_RUN_SESSION"
"""The boot program takes it from the machine's secrets, and renews the session from then on."""


def run_session(clients: Clients, region: str, folder: str) -> str:
    """Start a session of the run role for one run's folder, and return it as JSON.

    It lasts an hour, which is the most that a temporary login can give.
    """
    role = clients.settings.run_role
    reply = clients("sts", region).assume_role(
        RoleArn=role, RoleSessionName=NAME, Tags=[{"Key": RUN_TAG, "Value": folder}], TransitiveTagKeys=[RUN_TAG]
    )
    keys = reply["Credentials"]
    return json.dumps({**keys, "Expiration": keys["Expiration"].timestamp(), "role": role, "region": region})
