"""Which controller a command speaks to. One computer may have runs with its own, and others with a remote one."""

import logging
import os
from functools import cache, cached_property

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError, quoted
from orchestrator.base.home import home, is_serving
from orchestrator.base.masking import Masker
from orchestrator.control.client import ControllerClient, Doubt, Oversight
from orchestrator.control.local_client import LocalClient
from orchestrator.market.settings import load_settings
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.state.replica import JoinedDatabase, replica_path

log = logging.getLogger(__name__)


class Clients:
    """The controllers that this computer knows of."""

    def __init__(self) -> None:
        self.here = LocalClient()

    def choose(self, remote: bool | None = None, *, trains_here: bool = False) -> ControllerClient:
        """Choose the controller for new work. `remote` is the user's choice, which goes before config.yaml's."""
        if remote is None:
            remote = load_settings().controller == "remote" and not trains_here
        return self._remote if remote and not is_serving() else self.here

    @cached_property
    def all(self) -> list[ControllerClient]:
        """This computer's controller, and the remote one if config.yaml names it or this computer has used it."""
        if is_serving():
            return [self.here]
        has_used_one = (home() / "remote").exists()
        try:
            settings = load_settings()
        except BadInput:
            # A file that is being edited must not keep anyone from a run on this computer.
            if has_used_one or not self.here.has_database:
                raise
            return [self.here]
        has_used_this = has_used_one and settings.store and replica_path(self._remote.team_store or "").exists()
        if settings.controller == "remote" or has_used_this:
            return [self.here, self._remote]
        return [self.here]

    def readable(self) -> list[ControllerClient]:
        """List those that have stored something, or else this computer's.

        Trouble with the team's state must not keep anyone from a run on this computer, so it is then only a warning.
        """
        try:
            return [client for client in self.all if client.has_database] or [self.here]
        except OrchestrateError as error:
            if not self.here.has_database:
                raise
            _warn_once(f"The team's runs are left out: {error}")
            return [self.here]

    def oversight(self) -> Oversight:
        """Catch up with all controllers, and say how far `view` can be relied on. One that it leaves out is a doubt."""
        own = self.here.oversight()
        try:
            remote = self.all[1].oversight() if self.all[1:] else Oversight()
        except OrchestrateError as error:
            problem = f"The team's runs are left out, or out of date: {Masker(os.environ)(str(error))}"
            remote = Oversight((Doubt.unreadable(problem),))
        return remote._replace(doubts=own.doubts + remote.doubts)

    def view(self, *, refreshed: bool = True) -> Database:
        """Give the runs, sweeps and schedules of all controllers as one database, to read."""
        databases = [client.refreshed() if refreshed else client.database for client in self.readable()]
        if len(databases) == 1:
            return databases[0]
        own, replica = databases
        return JoinedDatabase(replica.path, own.path)

    def find(self, reference: str, *, for_a_result: bool = False) -> tuple[ControllerClient, Run]:
        """Find a run as `Database.find` does, with its controller."""
        run = self.view().find(reference, for_a_result=for_a_result)
        return self.choose(run.remote), run

    def find_to_change(
        self, reference: str, *, refreshed: bool = True, only_one_active: bool = False
    ) -> tuple[ControllerClient, Run]:
        """Find a run to cancel or to resume. A colleague's must be named by its id."""
        database = self.view(refreshed=refreshed)
        run = database.find(reference, only_one_active=only_one_active)
        if not run.id.startswith(reference.lower()) and not database.is_own(run):
            problem = f"you have no run called {quoted(reference)}, and {run.launched_by} has"
            raise BadInput(Mistake(problem, f"if you mean theirs, name it by its id: {run.id}"))
        return self.choose(run.remote), run

    @cached_property
    def _remote(self) -> ControllerClient:
        from orchestrator.control.remote.client import RemoteClient

        return RemoteClient()


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)
