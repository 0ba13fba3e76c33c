"""The warnings that a machine is about to be taken away: signals, and EC2's metadata service."""

import os
import signal
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

POLL_S = 2.0
LINK_LOCAL = "http://169.254."


class Notices:
    """Watches for a notice. It takes over SIGTERM and SIGINT, and polls `metadata_url` if one is given."""

    def __init__(self, metadata_url: str | None = None) -> None:
        self.notice: str | None = None
        """What the notice was, once one has come."""
        self.aws_noticed_at: datetime | None = None
        self.at_risk = False
        """A rebalance hint has come. It often precedes a notice, but the machine may also stay."""
        # GitHub's runner sends SIGINT first.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        is_switched_off = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        if metadata_url and not (is_switched_off and metadata_url.startswith(LINK_LOCAL)):
            threading.Thread(target=self._watch_metadata, args=(metadata_url,), daemon=True).start()

    def _on_signal(self, *_: object) -> None:
        self.notice = self.notice or "the machine was given notice"

    def _watch_metadata(self, url: str) -> None:
        opener = build_opener(ProxyHandler({}))

        def call(method: str, path: str, header: str, value: str) -> str:
            request = Request(f"{url}/latest/{path}", method=method, headers={header: value})
            with opener.open(request, timeout=2) as reply:
                return str(reply.read().decode())

        def exists(path: str, token: str) -> bool:
            try:
                return bool(call("GET", f"meta-data/{path}", "X-aws-ec2-metadata-token", token))
            except HTTPError as error:
                if error.code == 404:
                    return False
                raise

        while self.notice is None:
            # After any error, such as the 401 of an expired token, a new token is fetched.
            with suppress(OSError, HTTPException, ValueError):
                token = call("PUT", "api/token", "X-aws-ec2-metadata-token-ttl-seconds", "21600")
                while not exists("spot/instance-action", token):
                    self.at_risk = self.at_risk or exists("events/recommendations/rebalance", token)
                    time.sleep(POLL_S)
                self.aws_noticed_at = datetime.now(UTC)
                self.notice = "AWS gave its two-minute notice"
            time.sleep(POLL_S)
