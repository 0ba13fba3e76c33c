"""A history in which two people work through a remote controller, with the real client and the real protocol.

The controller is stopped, replaced and doubled, and letters are lost, late and repeated, beside all the other faults.
"""

import gzip
from functools import cached_property

from nacl.public import PrivateKey

from orchestrator.base.errors import OrchestrateError
from orchestrator.control.client import Needs
from orchestrator.control.process.worker_pools import WorkerPools
from orchestrator.control.remote.client import NoAnswer, RemoteClient, Unconfirmed
from orchestrator.control.requests import AddRun, CancelRun
from orchestrator.daemon.remote import RemoteController
from orchestrator.market.accounts import Accounts
from orchestrator.market.settings import Settings
from orchestrator.state.replica import Replica
from orchestrator.store.base import StoreUnavailable
from orchestrator.workflows.sweeps.requests import AddSweep, TrialToRun
from tests.simulation.history import FAULTS_FOR_S, History, Laptop
from tests.simulation.referee import require
from tests.simulation.services import MemoryStore
from tests.support.world import Crash

TEAM_FAULTS = {"lost letter": 0.15, "late letter": 0.15, "repeated letter": 0.3, "replaced": 0.005, "doubled": 0.003}
STORE, MAILBOX = "memory://runs", "memory://runs/controller"
KEY = PrivateKey(bytes(range(32)))


class Server(Laptop):
    """A computer with a disk of its own, on which a remote controller is restarted until it is overtaken."""

    def __init__(self, history):
        history.servers_made += 1
        super().__init__(history, f"server{history.servers_made}")
        self.owner = "team"

    def look(self):
        super().look()
        if self.controller and self.controller.publisher.is_overtaken and self in self.history.servers:
            self.history.servers.remove(self)
            self.history.counts["overtaken"] += 1

    def _start(self):
        database, accounts, clock = self._parts()
        settings = Settings(store=STORE, monthly_budget=self.history.monthly_budget)
        own = accounts({"ORCHESTRATE_OFFLINE": "1"}, settings)
        controller = RemoteController(database, own, KEY, clock, WorkerPools(), None, accounts, lambda: settings)
        try:
            controller.take_over("team")
        except StoreUnavailable:
            raise Crash from None
        finally:
            self.database.forget_parsed_runs()
            self.history.referee.state_restored()
            if controller.publisher.is_restored and controller.publisher.term > self.history.term:
                self.history.term, self.history.laptops = controller.publisher.term, [self]
        return controller

    def _take_steps(self):
        return self.controller.look()


class Person(RemoteClient):
    """The commands of one person's computer. While one waits, the world goes on."""

    def __init__(self, history, name):
        self.history, self.name, self.is_busy = history, name, False
        self.secrets = {"WHOSE": f"the secret of {name}"}
        person = self

        class TheirAccounts(Accounts):
            def store(self, url):
                return PostedStore(history, person._call)

        accounts = TheirAccounts(self.secrets, Settings(store=STORE))
        super().__init__(accounts, elapsed_s=lambda: history.now_s, sleep=history.go_on)

    @cached_property
    def _replica(self):
        (self.history.folder / self.name).mkdir()
        return Replica(self.history.folder / self.name / "state.db")

    def _call(self, name, effect):
        if self.history.is_down("store") or self.history.happens("throttling"):
            raise StoreUnavailable("no answer")
        return effect()


class PostedStore(MemoryStore):
    """The controller's part of the store, as a person reaches it."""

    def __init__(self, history, call):
        super().__init__(MAILBOX, history.stores[MAILBOX], call)
        self._history = history

    def put_many(self, values):
        history = self._history
        later_s = history.now_s + history.chance.choice((3, 20, 39, 60, 600))
        if history.happens("lost letter"):
            raise StoreUnavailable("no answer")
        if history.happens("late letter"):
            history.in_the_post.append((later_s, values))
            raise StoreUnavailable("no answer")
        super().put_many(values)
        if history.happens("repeated letter"):
            history.in_the_post.append((later_s, values))


class TeamHistory(History):
    def __init__(self, seed, folder, *, with_a_sweep=False, guest="runpod", with_holds=False):
        self.servers_made, self.term = 0, ""
        self.to_launch, self.in_the_post, self.told, self.cancelled = [], [], {}, {}
        self._trials, self.was_at_work = [], {}
        super().__init__(seed, folder, with_a_sweep=with_a_sweep, guest=guest, with_holds=with_holds)
        self.faults |= {name: share for name, share in TEAM_FAULTS.items() if self.chance.random() < 0.6}
        self.stores[MAILBOX] = {}
        self.people = [Person(self, "ada"), Person(self, "bo")]

    def _first_computer(self):
        self.servers = [Server(self)]
        return self.servers[0]

    def _hand_over(self, run):
        job = run.job.but(secrets=("WHOSE",))
        run = run.but(remote=True, workload=run.workload.but(job=job))
        if run.queued:
            self._trials.append(TrialToRun(key=run.id, run=run, earlier=None, resumes=False))
        else:
            self.to_launch.append((self.now_s + self.chance.choice((0, 0, 30, 600)), AddRun(run=run)))

    def _hand_over_the_sweep(self, sweep):
        self.to_launch.append((0, AddSweep(sweep=sweep.but(remote=True), trials=tuple(self._trials))))

    def controllers_look(self):
        for letter in [letter for letter in self.in_the_post if letter[0] <= self.now_s]:
            self.in_the_post.remove(letter)
            self.stores[MAILBOX].update(letter[1])
        # Whoever runs it starts it again if none is left.
        self.servers = self.servers or [Server(self)]
        for server in self.servers.copy():
            server.look()

    def go_on(self, seconds):
        self.let_pass(max(seconds, self.chance.uniform(1, 6)))
        self.controllers_look()
        self.users_act(None)

    def users_act(self, during):
        if len(self.servers) == 1 and self.happens("doubled", "launch" * bool(during)):
            # The first may be in the middle of a launch, and may wake up long after.
            self.servers.append(second := Server(self))
            second.look()
        if during:
            return
        if self.happens("replaced"):
            self.servers = [Server(self)]
        person = self.chance.choice(self.people)
        if person.is_busy:
            return
        person.is_busy = True
        due = [launch for launch in self.to_launch if launch[0] <= self.now_s]
        if due:
            self.to_launch.remove(due[0])
            self.counts["two at once"] += all(each.is_busy for each in self.people)
            self._launch(person, due[0][1])
        elif self.happens("cancel", "launch"):
            self._cancel(person)
        person.is_busy = False

    def _launch(self, person, request):
        for run_id in request.keys:
            self.referee.secrets_of[f"{STORE}/{run_id}"] = person.secrets
        try:
            person.submit(request, Needs(secrets=("WHOSE",)))
            told = "taken"
        except Unconfirmed as error:
            told = "taken back" if "a cancel" in str(error) else "unknown"
        except (NoAnswer, StoreUnavailable):
            told = "not taken"
        self.told |= dict.fromkeys(request.keys, told)
        # A controller that is cut off from the store goes on with what it has taken, until it reads the cancel.
        self.was_at_work |= {
            run_id: any(server.database.has(run_id) for server in self.laptops) for run_id in request.keys
        }
        self.counts[f"launch {told}"] += 1
        if told == "not taken" and isinstance(request, AddRun) and len(request.run.id) < 10:
            self.run_ids.append(again := f"{request.run.id}+")
            self._add_run(again, request.run.workload)

    def _cancel(self, person):
        run_id = self.chance.choice(self.run_ids)
        try:
            if person.latest().has(run_id):
                self.given_up_holds.add(run_id)
                person.submit(CancelRun.of(person.database.get(run_id), now=self.chance.random() < 0.5))
                self.cancelled[run_id] = self.now_s
        except OrchestrateError:
            self.counts["cancel unanswered"] += 1

    def _give_holds_up(self):
        """The cancels of its people end holds too."""

    def can_delete(self, machine):
        return self.holder in self.servers and not self._has_a_rival() and super().can_delete(machine)

    def _has_a_rival(self):
        return any(key.startswith("live/terms/") and key.split("/")[2] > self.term for key in self.stores[MAILBOX])

    def _is_settled(self):
        if self.to_launch or self.in_the_post or len(self.servers) != 1 or self.servers != self.laptops:
            return False
        controller = self.holder.controller
        if not controller or controller.publisher.has_news or self.holder.database.needs_controller():
            return False
        return not self._has_a_rival() and not any(key.startswith("live/letters/") for key in self.stores[MAILBOX])

    def _check_the_end(self):
        database = self.holder.database
        self.now_s = max(self.now_s, FAULTS_FOR_S)
        self.outages = {}
        for run_id, told in self.told.items():
            machines = [each.name for each in self.machines if each.run_id == run_id]
            if not database.has(run_id):
                require(told != "taken", "launch lost", run_id)
                require(not machines, "leaked machine", machines)
                continue
            run = database.get(run_id)
            require(told != "not taken", "launch by surprise", run_id)
            if run_id in self.cancelled:
                # It may have come to rest before the cancel was read.
                is_heeded = (
                    run.cancel or self.seconds(run.ended_at) <= self.cancelled[run_id] or "clock jump" in self.faults
                )
                require(is_heeded, "cancel lost", run_id)
            if told == "taken back":
                require(run.cancel or self.was_at_work[run_id], "launch by surprise", run_id)
        self.run_ids = [run_id for run_id in self.run_ids if database.has(run_id)]
        self.trial_ids = [run_id for run_id in self.trial_ids if database.has(run_id)]
        for person in self.people:
            seen = [(run.id, run.state, run.attempts) for run in person.latest().all()]
            require(seen == [(run.id, run.state, run.attempts) for run in database.all()], "stale view", person.name)
        for table in ("charges", "costs", "measurements", "alerts", "sweeps", "trials", "answers", "secrets"):
            rows = f"SELECT rowid, * FROM {table} ORDER BY rowid"
            require(self.people[0].latest().query(rows) == database.query(rows), "stale view", table)
        for key, value in self.stores[MAILBOX].items():
            require(key.endswith("claim") or b"secret of" not in gzip.decompress(value[1:]), "secret in the clear", key)
