"""Runs on the controller's instance: python -m orchestrator_providers.aws.controller.supervisor REGION STORE_URL.

It starts the controller, starts it again after a crash, and turns the group off once the controller has left.
"""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.control.local_client import LOG
from orchestrator.control.process.alerts import Undelivered, deliver
from orchestrator.market.settings import load_settings, settings_path
from orchestrator.state.alerts import Alert
from orchestrator.store.opening import open_store
from orchestrator.store.records import utc_now
from orchestrator_providers.aws.client import AwsSettings, Clients, aws_errors
from orchestrator_providers.aws.controller.group import Group
from orchestrator_providers.aws.controller.names import FAILURE_LOG, Names
from orchestrator_providers.aws.controller.payload import unpack_settings

CONTROLLER = (sys.executable, "-P", "-m", "orchestrator", "controller", "--serve", "--until-idle")
HEALTHY_AFTER_S = 120.0
"""Each time that the controller has run for this long, the group's time limit is put off."""
LONGEST_PAUSE_S = 60
CRASHES_TO_NOTIFY = 3
LOG_LINES = 20

log = logging.getLogger(__name__)


class Supervisor:
    """Keeps the controller running on this instance for as long as it is needed."""

    def __init__(self, region: str, store_url: str) -> None:
        self._names = Names(store_url)
        self._clients = Clients(AwsSettings(regions=(region,)), os.environ)
        self._group = Group(self._clients, region, self._names.group)
        self._store = open_store(store_url)
        self._crashes_in_a_row = 0

    def run(self) -> None:
        environment = self._fetch_settings()
        while True:
            status = self._run_controller(environment)
            if status == 0:
                break
            self._crashes_in_a_row += 1
            self._report_crash(status, environment)
            time.sleep(min(2 ** (self._crashes_in_a_row - 1), LONGEST_PAUSE_S))
        self._forget_failures()
        with aws_errors():
            self._group.turn_off()

    def _fetch_settings(self) -> dict[str, str]:
        """Write config.yaml, and return the controller's environment."""
        with aws_errors():
            key = self._fetch_parameter(self._names.key_parameter)
            settings = unpack_settings(self._fetch_parameter(self._names.settings_parameter))
        settings_path().write_text(settings.config, "utf-8")
        return {**settings.environment, **os.environ, "ORCHESTRATE_CONTROLLER_KEY": key}

    def _fetch_parameter(self, name: str) -> str:
        return str(self._clients("ssm").get_parameter(Name=name, WithDecryption=True)["Parameter"]["Value"])

    def _run_controller(self, environment: Mapping[str, str]) -> int:
        """Run the controller until it ends, and return its exit status."""
        with (home() / LOG).open("wb") as output:
            process = subprocess.Popen(CONTROLLER, env=environment, stdout=output, stderr=output)
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(HEALTHY_AFTER_S)
            with _logging_errors(), aws_errors():
                self._group.extend_time_limit()
            self._forget_failures()

    def _forget_failures(self) -> None:
        self._crashes_in_a_row = 0
        with _logging_errors():
            self._store.delete(FAILURE_LOG)

    def _report_crash(self, status: int, environment: Mapping[str, str]) -> None:
        """Leave the end of the controller's log for `doctor`, and notify if it keeps crashing."""
        lines = (home() / LOG).read_text("utf-8", "replace").splitlines()[-LOG_LINES:]
        heading = f"The controller crashed on {utc_now():%F at %R} UTC, with status {status}:"
        report = Masker(environment)("\n".join((heading, *lines)))
        log.warning("%s", heading)
        with _logging_errors():
            self._store.put(FAILURE_LOG, report.encode())
        if self._crashes_in_a_row != CRASHES_TO_NOTIFY:
            return
        body = "It is tried for up to an hour, and then turned off. `orchestrate doctor` shows its log."
        alert = Alert(key="controller", kind="failed", title="The controller keeps crashing", body=body)
        with _logging_errors():
            for target in load_settings().notify:
                with _logging_errors():
                    deliver(alert, target, environment)


@contextmanager
def _logging_errors() -> Iterator[None]:
    """Go on after a failure of something that the controller can do without."""
    try:
        yield
    except (OrchestrateError, Undelivered) as error:
        log.warning("%s", error)


if __name__ == "__main__":
    Supervisor(*sys.argv[1:]).run()
