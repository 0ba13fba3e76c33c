"""Notifications. They wait in the database, apart from the runs, so that no failure to send one touches a run."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta

from orchestrator.run.month import NEARLY_SPENT
from orchestrator.state.alerts import Alert
from orchestrator.state.database import Database

RETRY_AFTER = (timedelta(seconds=10), timedelta(minutes=1), timedelta(minutes=5))
TIME_LIMIT_S = 30

_VARIABLE = re.compile(r"\$\{(\w+)}")
_TYPES = {"succeeded": "success", "failed": "failure", "moved": "info", "test": "info"}

log = logging.getLogger(__name__)


class Undelivered(Exception):
    """A target did not get a notification. The message never holds its URL, which is a secret."""


def send_alerts(
    database: Database, targets: Sequence[str], environment: Mapping[str, str], clock: Callable[[], datetime]
) -> None:
    """Send each alert that is due to the targets that it has not reached, and put off those that failed."""
    for alert in database.due_alerts(clock()):
        reached = []
        for number, target in enumerate(targets):
            try:
                if number not in alert.reached:
                    deliver(alert, target, environment)
                reached.append(number)
            except Undelivered as why:
                log.warning("notify[%d] did not get %r: %s", number, alert.title, why)
        tries_again = len(reached) < len(targets) and alert.tries < len(RETRY_AFTER)
        due = clock() + RETRY_AFTER[alert.tries] if tries_again else None
        database.update_alert(alert.but(tries=alert.tries + 1, reached=tuple(reached)), due)


def variables_in(targets: Sequence[str]) -> set[str]:
    """Name the environment variables that these targets' URLs use."""
    return {name for target in targets for name in _VARIABLE.findall(target)}


def deliver(alert: Alert | None, target: str, environment: Mapping[str, str]) -> None:
    """Send an alert to one target, or with None only check its URL. Raises `Undelivered`."""
    for name in _VARIABLE.findall(target):
        if not environment.get(name):
            raise Undelivered(f"{name} is not set")
    try:
        from apprise import Apprise, AppriseAsset

        logging.getLogger("apprise").disabled = True
        services = Apprise(asset=AppriseAsset(app_id="orchestrate", app_desc="orchestrate"))
        is_known = services.add(_VARIABLE.sub(lambda match: environment[match[1]], target))
        is_refused = False
        if is_known and alert:
            kind = _TYPES.get(alert.kind, "warning")
            is_refused = not services.notify(alert.body, alert.title, kind, "text", timeout=TIME_LIMIT_S)
    except Exception as error:  # Each service has a plug-in of its own.
        raise Undelivered(type(error).__name__) from None
    if not is_known:
        raise Undelivered("it is not a URL that Apprise knows")
    if is_refused:
        raise Undelivered("the service did not take it")


def warn_of_the_month(database: Database, budget: float, now: datetime) -> None:
    """Add an alert, once for each month and budget, when most of the monthly budget is spent."""
    month = database.month(budget, now)
    if month.spent >= NEARLY_SPENT * budget:
        key = f"month {now:%Y-%m} {budget}"
        database.add_alert(Alert(key=key, kind="budget", title="The month nears its budget", body=f"{month}."))
