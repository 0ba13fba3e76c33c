"""Notifications. They wait in the database, apart from the runs, so that no failure to send one touches a run."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta

from orchestrator.run.month import NEARLY_SPENT
from orchestrator.state.database import Alert, Database

RETRY_AFTER = (timedelta(seconds=10), timedelta(minutes=1), timedelta(minutes=5))
TIME_LIMIT_S = 30

_VARIABLE = re.compile(r"\$\{(\w+)}")
_TYPES = {"succeeded": "success", "failed": "failure", "moved": "info", "test": "info"}

log = logging.getLogger(__name__)


def send_alerts(
    database: Database, targets: Sequence[str], environment: Mapping[str, str], clock: Callable[[], datetime]
) -> None:
    for alert in database.due_alerts(clock()):
        tried = {n: deliver(alert, target, environment) for n, target in enumerate(targets) if n not in alert.reached}
        failures = {number: why for number, why in tried.items() if why}
        for number, why in failures.items():
            log.warning("notify[%d] did not get %r: %s", number, alert.title, why)
        again = clock() + RETRY_AFTER[alert.tries] if failures and alert.tries < len(RETRY_AFTER) else None
        reached = tuple(number for number in range(len(targets)) if number not in failures)
        database.update_alert(alert.but(tries=alert.tries + 1, reached=reached), again)


def variables_in(targets: Sequence[str]) -> set[str]:
    return {name for target in targets for name in _VARIABLE.findall(target)}


def deliver(alert: Alert | None, target: str, environment: Mapping[str, str]) -> str | None:
    """What went wrong, in words that never hold the URL, which is a secret. With no alert, only the URL is checked."""
    if unset := [name for name in _VARIABLE.findall(target) if not environment.get(name)]:
        return f"{unset[0]} is not set"
    try:
        from apprise import Apprise, AppriseAsset

        logging.getLogger("apprise").disabled = True
        services = Apprise(asset=AppriseAsset(app_id="orchestrate", app_desc="orchestrate"))
        if not services.add(_VARIABLE.sub(lambda match: environment[match[1]], target)):
            return "it is not a URL that Apprise knows"
        if alert is None:
            return None
        sent = services.notify(alert.body, alert.title, _TYPES.get(alert.kind, "warning"), "text", timeout=TIME_LIMIT_S)
    except Exception as error:  # Each service has a plug-in of its own.
        return type(error).__name__
    return None if sent else "the service did not take it"


def warn_of_the_month(database: Database, budget: float, now: datetime) -> None:
    if (month := database.month(budget, now)).spent >= NEARLY_SPENT * budget:
        alert = Alert(
            key=f"month {now:%Y-%m} {budget}", kind="budget", title="The month nears its budget", body=f"{month}."
        )
        database.add_alert(alert)
