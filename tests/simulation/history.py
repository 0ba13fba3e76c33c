"""One seeded night: real controllers and databases on a virtual clock, with faults for a while, and then none."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import cache

from orchestrator.control.process.clock import Clock
from orchestrator.control.process.controller import Controller
from orchestrator.control.process.credentials import Credentials
from orchestrator.control.process.worker_pools import WorkerPools
from orchestrator.market.accounts import Accounts
from orchestrator.market.settings import Settings
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.state.database import Database
from orchestrator.workflows.sweeps.record import Sweep, Sweeps, Trial
from orchestrator.workflows.sweeps.runner import SweepRunner
from tests.simulation.machine import STEPS
from tests.simulation.referee import Referee, require
from tests.simulation.services import AWS_OFFERS, GUESTS, MemoryStore, SimulatedCloud, store_of
from tests.support.jobs import workload_of
from tests.support.world import Crash

START = datetime(2026, 1, 10, tzinfo=UTC)
FAULTS_FOR_S, CALM_FOR_S = 3600, 24 * 3600

# Each history has about half of these. The first are chances for each call, the rest for each machine or each look.
FAULTS = {
    "crash before": 0.01,
    "crash after": 0.01,
    "lost reply": 0.04,
    "duplicate": 0.05,
    "throttling": 0.05,
    "slow call": 0.01,
    "preemption": 0.7,
    "zombie": 0.25,
    "hang": 0.1,
    "cut off": 0.2,
    "torn checkpoint": 0.6,
    "dearer": 0.1,
    "delayed visibility": 0.7,
    "stuck queue": 0.1,
    "hung boot": 0.1,
    "failed boot": 0.1,
    "ignored timer": 0.3,
    "refused self-delete": 0.4,
    "lingering quota": 0.5,
    "stopped with its disk": 0.5,
    "sleep": 0.006,
    "clock jump": 0.01,
    "cancel": 0.003,
    "adoption": 0.004,
}
PRICED_STORES = ("s3://runs?region=north", "hf://buckets/acme/runs")


class Laptop:
    def __init__(self, history, owner):
        self.history, self.owner = history, owner
        self.skew_s = self.away_until_s = 0
        self.path, self.controller = history.folder / f"{owner}.db", None
        self.database = Database(self.path)

    def stored(self, run_id):
        return self.database.get(run_id)

    def call(self, name, effect, is_down=False, error=None):
        """With an `error`, it goes over the network."""
        history, writes = self.history, name not in {"store read", "list", "inspect"}
        if error and (is_down or history.is_down("network") or history.happens("throttling")):
            raise error
        if name != "store read" and history.happens("crash before", name):
            raise Crash
        if error and history.happens("slow call"):
            history.let_pass(history.chance.uniform(1, 15))
        if error and writes:
            history.users_act(self)
        result = effect()
        if error and writes and history.happens("duplicate"):
            effect()
        if name != "store read" and history.happens("crash after", name):
            raise Crash
        if error and history.happens("lost reply"):
            raise error
        return result

    def look(self):
        history = self.history
        if history.now_s < self.away_until_s:
            return
        if history.happens("clock jump") or not history.has_faults:
            self.skew_s = history.chance.choice((-8, -1, 0, 1, 8)) * 3600 * history.has_faults
        if history.happens("sleep"):
            self.away_until_s = history.now_s + history.chance.choice((600, 3600, 4 * 3600))
        try:
            self.controller = self.controller or self._start()
            for _ in range(200):
                if not self._take_steps():
                    return
            raise AssertionError("the controller never came to a stop")
        except Crash:
            self.controller = None
            self.away_until_s = history.now_s + history.chance.choice((0, 0, 0, 0, 0, 0, 30, 300, 1800))

    def _start(self):
        (credentials := Credentials()).hear({"ORCHESTRATE_OFFLINE": "1"})
        database, accounts, clock = self._parts()
        settings = Settings(monthly_budget=self.history.monthly_budget)
        self.sweeps = SweepRunner(database, credentials, clock, WorkerPools())
        return Controller(database, credentials, clock, None, accounts, lambda: settings)

    def _take_steps(self):
        return self.sweeps.look() | self.controller.look()

    def _parts(self):
        """The database, the class of accounts and the clock, through which all faults reach a controller."""
        laptop, history, clouds = self, self.history, {}

        class FaultyDatabase(Database):
            def update(self, run_id, change, **options):
                def effect():
                    history.referee.stored(laptop, run := Database.update(self, run_id, change, **options))
                    return run

                return laptop.call("database write", effect)

        class SimulatedAccounts(Accounts):
            owner = laptop.owner

            def provider(self, name, owner=None):
                key = name, owner or laptop.owner
                return clouds.get(key) or clouds.setdefault(key, SimulatedCloud(laptop, *key))

            def store(self, url):
                return store_of(laptop, url)

        clock = Clock(lambda: history.time(history.now_s + self.skew_s), lambda: history.now_s)
        return FaultyDatabase(self.path), SimulatedAccounts, clock


class History:
    def __init__(self, seed, folder, *, with_a_sweep=False, guest="runpod", with_holds=False):
        self.folder, self.chance = folder, (chance := random.Random(seed))
        self.now_s, self.machines, self.stores, self.counts = 0.0, [], {}, Counter()
        self.faults = {name: share for name, share in FAULTS.items() if chance.random() < 0.55}
        self.offers = {"aws": AWS_OFFERS, guest: GUESTS[guest].OFFERS}
        offers = [offer for on_sale in self.offers.values() for offer in on_sale]
        may_fail = ("store", "network", "aws", guest, "deletes on aws", f"deletes on {guest}", "credentials of aws")
        may_fail += tuple(offer.id for offer in offers)
        starts = {name: chance.uniform(0, FAULTS_FOR_S / 2) for name in may_fail if chance.random() < 0.2}
        self.outages = {name: (start, start + chance.choice((60, 400, 1800))) for name, start in starts.items()}
        self.monthly_budget = chance.choice((None, None, None, 0.4, 0.8, 3, 20))
        # Checkpoints can be larger than predicted.
        self.priced_store, self.checkpoint_gib = chance.choice(PRICED_STORES), chance.choice((0.05, 0.1, 0.3))
        self.largest_micro_batch = chance.choice((16, 16, 16, 4))
        self.error_at_step = chance.choice((*[STEPS + 1] * 15, 25))
        # Some runs are long enough for a move to pay, and start while there is no spot capacity.
        self.step_s, budgets, deadlines = 20, (None, None, 0.2, 0.3, 0.5, 2), (*[None] * 5, "50m", "2h")
        if chance.random() < 0.15:
            self.step_s, budgets, deadlines = 120, (None, 2, 2.4, 4), (None, "170m", "4h")
            spot = (offer.id for offer in offers if offer.market == "spot")
            self.outages |= {name: (0, chance.uniform(100, 1500)) for name in spot}
        self.hold, self.given_up_holds = None, set()
        if with_holds:
            self.hold, self.largest_micro_batch = chance.choice(("10m", "40m", "2h")), chance.choice((16, 16, 4, 0))
            self.error_at_step = chance.choice((STEPS + 1, 5, 25))
        self.referee, self.laptops = Referee(self), [self._first_computer()]
        self.run_ids = [f"run{number}" for number in range(chance.choice((1, 1, 1, 2, 3)))]
        for run_id in self.run_ids:
            self._add_run(run_id, _workload(chance.choice(budgets), chance.choice(deadlines), self.hold))
        self.trial_ids, self.sweep_budget = [], None
        if with_a_sweep:
            self._add_sweep()

    def _first_computer(self):
        return Laptop(self, "first")

    def _add_run(self, run_id, workload, **fields):
        self.stores[url := f"memory://runs/{run_id}"] = {}
        fields |= {"job_file": "job.yaml", "store_url": url, "output_dir": str(self.folder / run_id)}
        fields["takes_renewals"] = True
        workload = workload.but(store_url=self.priced_store)
        fields["providers"] = tuple(self.offers)
        run = Run(id=run_id, workload=workload, fingerprint="job", created_at=START, **fields)
        handover.remember(run, self.plain_store(url))
        self._hand_over(run)

    def _hand_over(self, run):
        self.laptops[0].database.add(run)

    def _add_sweep(self):
        """Its trials are short enough for several to end while there are faults."""
        chance = self.chance
        self.step_s, self.sweep_budget = chance.choice((2, 4, 8)), chance.choice((None, 0.7, 1.2, 3))
        self.trial_ids = [f"trial{number}" for number in range(5)]
        sweep = Sweep(
            id="sweep-1",
            name="test",
            trials=tuple(Trial(run=run_id, settings={}, key=run_id, predicted_usd=0.15) for run_id in self.trial_ids),
            metric="loss",
            budget=self.sweep_budget,
            parallel=chance.choice((1, 2)),
            early_stop=False,
            rehearsal=False,
            output_dir=None,
            created_at=START,
        )
        workload = _workload(self.sweep_budget, chance.choice((None, None, None, "2h")), self.hold)
        for run_id in self.trial_ids:
            self._add_run(run_id, workload, parent=sweep.as_parent, queued=True)
        self.run_ids += self.trial_ids
        self._hand_over_the_sweep(sweep)

    def _hand_over_the_sweep(self, sweep):
        Sweeps(self.laptops[0].database).put(sweep)

    def play(self):
        """Raises `Violation`. Returns how often each fault and each ending came up."""
        while not self._is_settled() and self.now_s < FAULTS_FOR_S + CALM_FOR_S:
            self.controllers_look()
            self.users_act(None)
            self._give_holds_up()
            self.let_pass(self.chance.uniform(10, 30))
        self._check_the_end()
        self.referee.finish(runs := [self.holder.stored(run_id) for run_id in self.run_ids])
        self.counts.update(f"run {run.state} ({run.cause})" for run in runs)
        self.counts.update(f"attempt {attempt.end_reason}" for run in runs for attempt in run.attempts)
        self.counts.update("move called off" for run in runs for attempt in run.attempts if attempt.is_standby)
        attempts = [attempt for run in runs for attempt in run.attempts]
        self.counts["orders lost"] += sum(bool(each.rental.inherited and each.refusal) for each in attempts)
        self.counts["slices renewed"] += sum(
            each.assignment.allowance.usd > each.slices.usd for each in attempts if each.slices
        )
        self.counts.update(f"machine on {machine.host}" for machine in self.machines)
        self.counts.update(f"hold after {each.end_reason}" for each in attempts if each.rental.hold)
        self.counts["holds declined"] += sum(bool(each.hold and not each.rental.hold) for each in attempts)
        self.counts["free first hours"] += sum(machine.was_free for machine in self.machines)
        return self.counts

    def controllers_look(self):
        for laptop in self.laptops.copy():
            laptop.look()

    def _check_the_end(self):
        pass

    @property
    def has_faults(self):
        return self.now_s < FAULTS_FOR_S

    def happens(self, fault, where=""):
        if (
            fault in self.faults
            and self.has_faults
            and self.chance.random() < self.faults[fault] * (1 + 4 * (where in {"launch", "terminate"}))
        ):
            self.counts[f"{fault} {where}".strip()] += 1
            return True
        return False

    def is_down(self, what):
        start, end = self.outages.get(what, (0, 0))
        return start <= self.now_s < end

    def let_pass(self, seconds):
        self.referee.passing(seconds)
        self.now_s += seconds
        for machine in self.machines.copy():
            machine.live_until(self.now_s)

    def users_act(self, during):
        """Also in the middle of a controller's work."""
        if self.happens("cancel"):
            run_id, how = self.chance.choice(self.run_ids), self.chance.choice(("now", "after_saving"))
            self.holder.database.update(run_id, lambda run: run if run.at_rest else run.but(cancel=how))
        if len(self.laptops) == 1 and not self.is_down("store") and self.happens("adoption", "launch" * bool(during)):
            self.laptops.append(laptop := Laptop(self, "second"))
            for url in self.stores:
                run = handover.take_over(store := self.plain_store(url), laptop.owner, self.time())
                handover.announce(run, store)
                laptop.database.add(run)

    def _give_holds_up(self):
        """Someone has seen enough of a held machine, and cancels its run or resumes it."""
        for run in self.holder.database.unsettled() if self.hold and self.has_faults else ():
            if run.attempt_on_hold(now := self.time()) and self.chance.random() < 0.01:
                resumes = not run.sweep and self.chance.random() < 0.5
                self.counts["holds resumed" if resumes else "holds cancelled"] += 1
                self.given_up_holds.add(run.id)
                changed = run.resumed(run.workload, run.output_dir, run.providers, now) if resumes else run.cancelling()
                self.holder.database.update(run.id, lambda _, changed=changed: changed)

    @property
    def holder(self):
        return self.laptops[-1]

    def is_given_up(self, machine):
        attempts = self.holder.stored(machine.run_id).attempts
        require(machine.number <= len(attempts), "unrecorded machine", machine.name)
        return attempts[machine.number - 1].ended_at is not None

    def can_delete(self, machine):
        obstacles = ("network", "store", machine.host, f"deletes on {machine.host}", f"credentials of {machine.host}")
        is_awake = self.now_s >= self.laptops[-1].away_until_s
        return is_awake and machine.is_listed and not (machine.refuses_deletes or any(map(self.is_down, obstacles)))

    def plain_store(self, url):
        return MemoryStore(url, self.stores[url])

    def time(self, seconds=None):
        return START + timedelta(seconds=self.now_s if seconds is None else seconds)

    def seconds(self, time):
        return (time - START).total_seconds()

    def _is_settled(self):
        return not any(laptop.database.needs_controller() for laptop in self.laptops)


@cache
def _workload(budget, deadline, hold):
    return workload_of(
        steps=STEPS, limits={"budget": budget, "deadline": deadline, "max_attempts": 20, "hold_on_failure": hold}
    )
