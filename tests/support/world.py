"""The real controller and database, with a provider that is only a dictionary and a clock that is only a number."""

from datetime import UTC, datetime, timedelta

from orchestrator.catalog.offer import Offers
from orchestrator.control.process.clock import Clock
from orchestrator.control.process.controller import Controller
from orchestrator.control.process.credentials import Credentials
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Fault, Machine, Provider, ProviderError
from orchestrator.run.run import Run
from orchestrator.state.database import Database
from orchestrator.store.folder import FolderStore
from orchestrator.store.manifests import upload_folder
from orchestrator.store.records import CheckpointRef, EndReason, Heartbeat, Outcome
from orchestrator.store.run_store import RunStore, result_prefix
from tests.support.jobs import offer_of, workload_of

OFFERS = (
    offer_of("T4", 0.20, region="north"),
    offer_of("T4", 0.21, region="north", instance="large"),
    offer_of("T4", 0.30, region="south"),
    offer_of("T4", 0.40, region="east"),
    offer_of("T4", 0.45, region="west"),
    offer_of("T4", 0.90, region="north", market="on_demand"),
)


class Crash(BaseException):
    """The controller is killed."""


class FakeCloud(Provider):
    poll_s = 0

    def __init__(self, world):
        self.world, self.on_sale = world, OFFERS
        self.running = {}
        self.requests, self.asked = [], []
        self.reachable = self.visible = True
        self.state, self.console = "running", ""
        self.deletes_work = True
        self.refusals = {}
        self.after_launch = self.usd_per_hour = self.list_fault = None

    def offers(self):
        return Offers(offers=self.on_sale)

    def launch(self, request):
        self.asked.append(request.name)
        if fault := self.refusals.get(request.offer.id):
            raise ProviderError(fault, f"refused: {fault}")
        self.requests.append(request)
        self.running[request.name] = request
        if error := self.after_launch:
            self.after_launch = None
            raise error

    def machines(self):
        if self.list_fault or not self.reachable:
            raise ProviderError(self.list_fault or Fault.TRANSIENT, "no list")
        return [Machine(name, self.state, usd_per_hour=self.usd_per_hour) for name in self.running if self.visible]

    def inspect(self, name):
        return Machine(name, self.state, log=self.console)

    def clock_skew_s(self):
        return -self.world.skew.total_seconds()

    def reaches(self, store_url):
        return True

    def bundled_offers(self):
        return self.offers()

    def terminate(self, name):
        if not self.deletes_work:
            raise ProviderError(Fault.TRANSIENT, "internal error")
        self.running.pop(name, None)


class World:
    def __init__(self, folder, environment=None, **job_keys):
        self.folder = folder
        self.now = datetime(2026, 1, 1, tzinfo=UTC)
        self.skew = timedelta(0)
        self.cloud = FakeCloud(self)
        self.database = Database(folder / "state.db")
        self.store = RunStore(FolderStore(folder / "store"))
        self.store.store.create()
        self.database.add(
            Run(
                id="run",
                workload=workload_of(**job_keys),
                job_file="job.yaml",
                store_url=self.store.store.url,
                output_dir=str(folder / "out"),
                fingerprint="job",
                providers=("cloud",),
                created_at=self.now,
                takes_renewals="hold_on_failure" in job_keys.get("limits", {}),
            )
        )
        self.restart(environment)

    def restart(self, environment=None):
        self.credentials = Credentials()
        self.credentials.hear(environment or {})
        clock = Clock(lambda: self.now + self.skew, lambda: self.now.timestamp())
        self.controller = Controller(self.database, self.credentials, clock, accounts=self._accounts)

    def _accounts(self, *arguments):
        accounts = Accounts(*arguments)
        accounts.provider = lambda name, owner=None: self.cloud
        return accounts

    @property
    def run(self):
        return self.database.get("run")

    def look(self):
        self.controller.hear_command()
        for _ in range(50):
            if not self.controller.look():
                return self.run
        raise AssertionError("the controller never came to a stop")

    def live(self, minutes, *, beating=False):
        """Let time pass with the controller looking twice a minute."""
        for _ in range(round(minutes * 2)):
            self.now += timedelta(seconds=30)
            if beating:
                self.beat()
            self.look()
        return self.run

    def beat(self, **fields):
        attempt = self.run.attempts[-1]
        step = attempt.resumed_from
        before = self.store.heartbeat(attempt.number) or Heartbeat(at=self.now, resumed_from=step, step=step)
        self.store.write_heartbeat(attempt.number, heartbeat := before.but(at=self.now, **fields))
        return heartbeat

    def save(self, step):
        self._upload(CheckpointRef(attempt=self.run.attempts[-1].number, step=step).prefix, step)
        self.beat(step=step, saved_step=step)

    def end(self, reason, evidence="evidence"):
        """The agent writes its outcome, and its machine deletes itself."""
        number = self.run.attempts[-1].number
        if reason is EndReason.SUCCEEDED:
            self._upload(result_prefix(number), 100)
        self.store.write_outcome(
            number, Outcome(at=self.now, reason=reason, evidence=evidence, heartbeat=self.beat(is_last=True))
        )
        if self.cloud.deletes_work:
            del self.cloud.running[self.run.attempts[-1].rental.name]

    def vanish(self):
        self.look()
        self.cloud.running.pop(self.run.attempts[-1].rental.name, None)
        self.now += timedelta(seconds=2)

    def _upload(self, prefix, step):
        (self.folder / "saved").mkdir(exist_ok=True)
        (self.folder / "saved" / "adapter_model.safetensors").write_text(f"step {step}")
        (self.folder / "saved" / "optimizer.pt").write_text("moments")
        upload_folder(self.store.store, prefix, self.folder / "saved", step, "job")
