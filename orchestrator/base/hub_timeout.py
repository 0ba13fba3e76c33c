"""A time limit for every call of the Hub's client in this process."""

from functools import cache

import httpx2
from huggingface_hub import set_client_factory
from huggingface_hub.utils._http import default_client_factory

TIMEOUT_S = 60.0
"""How long the Hub may stay silent. It does not limit a whole transfer."""


@cache
def give_hub_calls_a_timeout() -> None:
    """Make every request to the Hub time out after `TIMEOUT_S` of silence.

    The Hub's client has no timeout, and some of its calls pass None in place of the session's.
    """

    def limit(request: httpx2.Request) -> None:
        timeouts = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {phase: seconds or TIMEOUT_S for phase, seconds in timeouts.items()}

    def make_client() -> httpx2.Client:
        client = default_client_factory()
        client.event_hooks["request"].append(limit)
        return client

    set_client_factory(make_client)
