"""Many runs under one real controller, on the real clock, with providers that are dictionaries."""

import time

from orchestrator.catalog.offer import Offers
from orchestrator.control.process.controller import Controller
from orchestrator.control.process.credentials import Credentials
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Machine, Provider
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.folder import FolderStore
from orchestrator.store.records import Heartbeat, Outcome, utc_now
from orchestrator.store.run_store import RunStore
from tests.support.jobs import offer_of, workload_of


class Cloud(Provider):
    poll_s = 0

    def __init__(self, name):
        self.name, self.states, self.launched, self.calls, self.gate = name, {}, {}, [], None

    def offers(self):
        return Offers(offers=tuple(offer_of("T4", 0.2, provider=self.name, region=each) for each in ("north", "south")))

    bundled_offers = offers

    def launch(self, request):
        self._call("launch")
        self.launched[request.name], self.states[request.name] = time.monotonic(), "running"

    def machines(self):
        self._call("list")
        return [Machine(name, state) for name, state in self.states.copy().items()]

    def terminate(self, name):
        self._call("terminate")
        self.states.pop(name, None)

    def reaches(self, store_url):
        return True

    def _call(self, name):
        self.calls.append(name)
        if self.gate:
            self.gate.wait()


class Fleet:
    def __init__(self, folder, pools, runs_on):
        self.folder, self.database = folder, Database(folder / "state.db")
        self.clouds = {name: Cloud(name) for name in runs_on}
        workload = workload_of(limits={"max_attempts": 1000})
        for name, run_id in ((name, f"{name}{n}") for name, count in runs_on.items() for n in range(count)):
            (store := FolderStore(folder / "stores" / run_id)).create()
            places = {"job_file": "job.yaml", "store_url": store.url, "output_dir": str(folder / run_id)}
            self.database.add(
                Run(id=run_id, workload=workload, fingerprint="job", providers=(name,), created_at=utc_now(), **places)
            )
        (credentials := Credentials()).hear({"ORCHESTRATE_OFFLINE": "1"})
        self.controller = Controller(self.database, credentials, pools=pools, accounts=self._accounts)

    def _accounts(self, *arguments):
        accounts = Accounts(*arguments)
        accounts.provider = lambda name, owner=None: self.clouds[name]
        return accounts

    def look(self):
        self.controller.look()
        return True

    def store_of(self, run):
        return RunStore(FolderStore(self.folder / "stores" / run.id))

    def beat(self, runs=None):
        for run in runs or self.database.unsettled():
            step = run.attempts[-1].resumed_from
            self.store_of(run).write_heartbeat(
                len(run.attempts), Heartbeat(at=utc_now(), resumed_from=step, saved_step=step + 1)
            )

    def end(self, run, reason):
        outcome = Outcome(at=utc_now(), reason=reason, heartbeat=Heartbeat(at=utc_now()))
        self.store_of(run).write_outcome(len(run.attempts), outcome)
