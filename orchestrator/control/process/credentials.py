"""The environments that commands have brought, and the one that each run and schedule works with.

They hold credentials, so they live in the controller's memory only. After a restart, commands supply them again.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from orchestrator.base.masking import looks_secret
from orchestrator.market.binding import Binding, Environment
from orchestrator.run.run import Run

KEPT_S = 120.0
"""How long a command's environment is kept if nothing uses it. A command speaks before its run is stored."""


class _Command(NamedTuple):
    heard_s: float
    environment: Environment
    launched: tuple[str, ...]


def schedule_key(name: str) -> str:
    """Give a schedule's name among the ids of runs."""
    return f"schedule {name}"


class Credentials:
    """Keeps environments in memory, and chooses the one for each run and schedule."""

    def __init__(
        self,
        standing: Environment | None = None,
        configured: Environment | None = None,
        *,
        is_only_source: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`standing` is the environment of a controller that was started for its own sake, and `configured` the
        part of it that is from `controller.env`. If it `is_only_source`, it serves everything, bound or not.
        """
        self._standing, self._configured = standing, configured or {}
        self._is_only_source, self._clock = is_only_source, clock
        self._lock = threading.Lock()
        self._recent: list[_Command] = []
        self._kept: dict[str, Environment] = {}
        self._for_alerts: dict[str, str] | None = None if standing is None else {}

    def hear(self, environment: Environment, launched: Iterable[str] = ()) -> None:
        """Take a command's environment. `launched` are the runs and schedules that it has created or resumed."""
        keys = tuple(launched)
        with self._lock:
            self._recent.append(_Command(self._clock(), environment, keys))
            self._kept |= dict.fromkeys(keys, environment)
            self._for_alerts = {**(self._for_alerts or {}), **environment}

    @property
    def for_alerts(self) -> Environment | None:
        """The environment that notifications are sent with. None until there is any."""
        return None if self._for_alerts is None else {**self._for_alerts, **(self._standing or {})}

    def of_run(self, run: Run) -> Environment | None:
        """Give the environment that a run works with, or None until there is any."""
        schedule = schedule_key(run.job.tags.get("schedule", ""))
        return self._environment((run.id, schedule), run.binding, run.job.secrets)

    def of_workflow(self, key: str, binding: Binding | None, run: Run) -> Environment | None:
        """Give the environment of a workflow that has its own. `run` is one of its runs."""
        return self._environment((key, schedule_key(run.job.tags.get("schedule", ""))), binding, ())

    def of_schedule(self, name: str, binding: Binding | None) -> Environment | None:
        return self._environment((schedule_key(name),), binding, ())

    def lacking(self, key: str, binding: Binding | None, environment: Environment) -> tuple[str, ...]:
        """Name the credentials of a run or a schedule that no command has brought yet."""
        return binding.lacking(environment) if binding and not self._is_only_source else ()

    def forget_all_but(self, keys: Collection[str], alert_variables: Collection[str]) -> None:
        """Drop all environments but those of these runs and schedules, and of the latest commands."""
        with self._lock:
            self._recent = [command for command in self._recent if self._clock() - command.heard_s < KEPT_S]
            wanted = {*keys, *(key for command in self._recent for key in command.launched)}
            self._kept = {key: environment for key, environment in self._kept.items() if key in wanted}
            if self._for_alerts and not self._recent:
                self._for_alerts = {name: value for name, value in self._for_alerts.items() if name in alert_variables}

    def _environment(
        self, keys: tuple[str, ...], binding: Binding | None, secrets: Iterable[str]
    ) -> Environment | None:
        """The first of `keys` is its own, and the others are those whose environment it may start from."""
        if self._is_only_source:
            return self._standing
        with self._lock:
            own = [self._kept[key] for key in keys if key in self._kept]
            standing = [] if self._standing is None else [self._standing]
            recent = [command.environment for command in self._recent]
            sources = [*own, *standing, *recent]
            if binding:
                sources += self._kept.values()
            if not sources:
                return None
            if binding:
                environment = binding.applied(sources[0], sources, self._configured)
            else:
                # Its accounts are unknown, so it keeps to the first keys that it gets. AWS has a login without any.
                keys_of_others = (name for source in recent for name in source if looks_secret(name))
                gaps = {*secrets, *(name for name in keys_of_others if not standing and not name.startswith("AWS_"))}
                found = {name: source[name] for source in reversed(sources) for name in gaps if source.get(name)}
                environment = {**sources[0], **found}
            self._kept[keys[0]] = environment
            return environment
