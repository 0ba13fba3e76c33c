"""The real API, controller, sweeper and scheduler on a virtual clock, with clouds whose machines train alone."""

import json
import math
from datetime import UTC, datetime, timedelta

from orchestrator.catalog.offer import Offers
from orchestrator.catalog.registry import cloud_names
from orchestrator.control.local_client import LocalClient
from orchestrator.control.process.clock import Clock
from orchestrator.control.process.controller import Controller
from orchestrator.control.process.credentials import Credentials
from orchestrator.control.process.worker_pools import WorkerPools
from orchestrator.job.evaluations import task_name
from orchestrator.job.rewards import score_name
from orchestrator.market.accounts import Accounts
from orchestrator.market.provider import Fault, Machine, Provider, ProviderError
from orchestrator.retention.expiry import Expiry
from orchestrator.state.database import Database
from orchestrator.store.manifests import delete_folder, upload_folder
from orchestrator.store.opening import open_store
from orchestrator.store.orders import MachineKey
from orchestrator.store.records import KEEP_LIMIT, CheckpointRef, EndReason, Heartbeat, Outcome, Summary
from orchestrator.store.run_store import RunStore, result_prefix
from orchestrator.store.streams import StreamWriter
from orchestrator.workflows.pipelines.runner import PipelineRunner
from orchestrator.workflows.schedules import nights
from orchestrator.workflows.schedules.scheduler import Scheduler
from orchestrator.workflows.sweeps.runner import SweepRunner
from orchestrator_training.agent.hold import choose_hold, end_of
from tests.support.jobs import offer_of, write_job

BOOT = timedelta(minutes=5)
STEPS, STEPS_A_MINUTE, SAVE_EVERY = 100, 5, 20
BASE_LOSS = 2.0
JOB = f"""\
name: support
train: {{steps: {STEPS}, batch_size: 4, max_length: 64}}
resources: {{remember: false}}
checkpoint: {{store: store}}
"""
OFFERS = {
    "aws": (
        offer_of("L4", 0.36, provider="aws", region="north"),
        offer_of("L4", 0.37, provider="aws", region="south"),
        offer_of("L4", 0.90, provider="aws", region="north", market="on_demand"),
    ),
    "runpod": (offer_of("L4", 0.60, provider="runpod", region=None, tier="secure", market="on_demand"),),
    "machine.dev": (offer_of("L4", 0.48, provider="machine.dev", region="any"),),
}


class Cloud(Provider):
    poll_s = 0

    def __init__(self, office, on_sale):
        self.office, self.on_sale, self.running, self.sold_out = office, on_sale, {}, False

    def offers(self):
        return Offers(offers=self.on_sale)

    bundled_offers = offers

    def launch(self, request):
        if self.sold_out:
            raise ProviderError(Fault.NO_CAPACITY, "sold out")
        self.office.launched.append(request.name)
        self.running[request.name] = Trainee(self.office, request.store_url, request.attempt, BOOT)

    def machines(self):
        return [Machine(name, "running") for name in self.running]

    def terminate(self, name):
        self.running.pop(name, None)

    def reaches(self, store_url):
        return True


class Trainee:
    """An agent and a trainer in one. The held-out loss falls in a straight line to the office's `loss_of` the job."""

    def __init__(self, office, store_url, attempt, boot):
        self.office, self.number, self.ready_at = office, attempt, office.now + boot
        self.run, self.key = RunStore(open_store(store_url)), None
        self.task, self.beat = self.run.task(), None
        self.streams = {name: StreamWriter(self.run.store, self.number, name) for name in ("logs", "metrics")}

    def work(self):
        """For one minute. True once the machine has ended itself."""
        control, now = self.run.control(), self.office.now
        if now < self.ready_at:
            return False
        if self.key:
            return self._wait_for_an_order()
        if self.beat and self.beat.hold:
            return now >= (end_of(self.beat.hold, self.number, control, ()) or now)
        if not (assignment := control.current_assignment(self.number)):
            self.run.write_heartbeat(self.number, Heartbeat(at=now, phase="waiting"))
            return not control.assignment_for(self.number)
        if self.beat is None:
            first, scores = assignment.resume[0].step if assignment.resume else 0, self._scores(BASE_LOSS, 0.0)
            steps = {"resumed_from": first, "step": first, "saved_step": first}
            self.beat = Heartbeat(at=now, phase="training", began_at=now, scores_before=scores, **steps)
        else:
            for _ in range(min(self.office.steps_a_minute, self.task.total_steps - self.beat.step)):
                self._step()
        reason, ends_at = self.office.fate_of(self.task.job), assignment.allowance.ends_at
        if self.beat.step == self.task.total_steps and not (reason and self.task.job.command):
            reason, scores = EndReason.SUCCEEDED, self._scores(self._loss(), self.office.score_of(self.task.job))
            self._upload(result_prefix(self.number))
            self.beat = self.beat.but(scores_after=scores, summary=Summary(step=self.beat.step, versions={}))
        elif control.cancel or (ends_at and now + timedelta(minutes=1) > ends_at):
            reason = EndReason.CANCELLED if control.cancel else assignment.allowance.reason
            self._save()
        is_over = reason in {EndReason.SUCCEEDED, EndReason.CANCELLED}
        if is_over and assignment.awaits_next_trial and self.office.machines_wait:
            self.key = MachineKey()
        self.beat = self.beat.but(at=now, is_last=bool(reason), machine_key=self.key.public if self.key else "")
        if reason:
            hold = choose_hold(reason, self.number, self.task.job, control, self.beat, math.inf, now)
            self.beat = self.beat.but(hold=hold)
        with self.streams["logs"].unsent() as logs, self.streams["metrics"].unsent() as metrics:
            self.run.write_heartbeat(self.number, self.beat, logs | metrics)
        if reason:
            evidence = self.office.evidence.get(reason, reason)
            self.run.write_outcome(self.number, Outcome(at=now, reason=reason, evidence=evidence, heartbeat=self.beat))
        return bool(reason) and not (self.key or self.beat.hold)

    def _wait_for_an_order(self):
        if not (sealed := self.run.next_order(self.number)):
            return self.office.now >= self.beat.at + KEEP_LIMIT
        order = self.key.open(sealed)
        self.__init__(self.office, order.store_url, order.attempt, timedelta(0))
        return False

    def _step(self):
        self.beat = self.beat.but(step=(step := self.beat.step + 1), seconds_per_step=60 / self.office.steps_a_minute)
        entry = {"step": step, "loss": self._loss() * (0.9 + 0.04 * (step * 7 % 5))}
        if self.office.tokens_a_step:
            entry |= {"tokens": self.office.tokens_a_step, "padding_tokens": 0, "step_s": self.beat.seconds_per_step}
            self.beat = self.beat.but(tokens=(self.beat.tokens or 0) + self.office.tokens_a_step)
        if step % (self.task.job.evaluation.every or self.task.total_steps) == 0:
            self.beat = self.beat.but(evaluations=self.beat.evaluations | {step: {"loss": self._loss()}})
            entry["eval_loss"] = self._loss()
        self.streams["metrics"].add(json.dumps(entry))
        self.streams["logs"].add(f"step {step} {self.office.says}")
        if step % SAVE_EVERY == 0:
            self._save()

    def _scores(self, loss, score):
        evaluation = self.task.job.evaluation
        scores = dict.fromkeys([*map(score_name, evaluation.scorers), *map(task_name, evaluation.tasks)], score)
        if evaluation.regression:
            scores["regression_loss"] = BASE_LOSS if loss == BASE_LOSS else self.office.regression_of(self.task.job)
        return scores if self.task.evaluates else {"loss": loss} | scores

    def _loss(self):
        share = self.beat.step / max(self.task.total_steps, 1)
        return BASE_LOSS + (self.office.loss_of(self.task.job) - BASE_LOSS) * share

    def _save(self):
        earlier = CheckpointRef(attempt=self.number, step=self.beat.saved_step)
        if earlier.step < self.beat.step:
            self._upload(earlier.but(step=self.beat.step).prefix)
            delete_folder(self.run.store, earlier.prefix)
            self.beat = self.beat.but(saved_step=self.beat.step)

    def _upload(self, prefix):
        (folder := self.office.folder / ".scratch").mkdir(exist_ok=True)
        (folder / "adapter_model.safetensors").write_text(self.task.run_id)
        upload_folder(self.run.store, prefix, folder, self.beat.step, self.task.fingerprint)


class Office:
    def __init__(self, folder, monkeypatch, traveller):
        self.folder, self._traveller, self.now = folder, traveller, datetime.now(UTC)
        self.job = write_job(folder, JOB)
        self.clouds = {name: Cloud(self, OFFERS.get(name, ())) for name in cloud_names()}
        self.launched, self.says, self.steps_a_minute = [], "", STEPS_A_MINUTE
        self.tokens_a_step = None
        self.evidence = {}
        """What a machine says of each way to end."""
        self.machines_wait = False
        """Whether they wait for a next trial, which the agent of an earlier release does not."""
        self.loss_of, self.fate_of = lambda job: 1.0, lambda job: None
        self.regression_of = lambda job: BASE_LOSS
        self.score_of = lambda job: 0.5
        """What a job's scorers and tasks give its result. They give the base 0."""
        monkeypatch.setattr(Accounts, "provider", lambda _, name, owner=None: self.clouds[name])
        monkeypatch.setattr(LocalClient, "wake", lambda client, keys=(), environment=None: None)
        self.database = Database()
        self.restart()

    def restart(self, database=None):
        """A new controller, which knows only what is in the database."""
        self.credentials = credentials = Credentials()
        credentials.hear({"ORCHESTRATE_OFFLINE": "1"})
        database, clock = database or Database(), Clock(lambda: self.now, lambda: self.now.timestamp())
        self.controller = Controller(database, credentials, clock)
        self.chores = [
            SweepRunner(database, credentials, clock, WorkerPools()),
            PipelineRunner(database, credentials, clock, WorkerPools()),
            Scheduler(database, credentials, clock, WorkerPools(), self.advance_night),
            Expiry(database, credentials, clock, WorkerPools()),
        ]

    def advance_night(self, night, environment):
        nights.advance_night(night.schedule, night.due)

    @property
    def machines(self):
        return {name: each for cloud in self.clouds.values() for name, each in cloud.running.items()}

    def look(self):
        for _ in range(500):
            if not sum(each.look() for each in (*self.chores, self.controller)):
                return
        raise AssertionError("the controller never came to a stop")

    def pass_time(self, *, watched=True, until=None, **duration):
        """While nothing is going on, the clock moves by a quarter of an hour at a time."""
        until = until or self.now + timedelta(**duration)
        while self.now < until:
            if watched:
                self.look()
            is_busy = self.machines or (watched and self.database.needs_controller())
            self.set_clock(min(self.now + timedelta(minutes=1 if is_busy else 15 - self.now.minute % 15), until))
            for cloud in self.clouds.values():
                cloud.running = {name: each for name, each in cloud.running.items() if not each.work()}
        if watched:
            self.look()

    def set_clock(self, now):
        self.now = now.astimezone(UTC)
        self._traveller.move_to(self.now.timestamp())

    def finish(self):
        for _ in range(24 * 60):
            self.pass_time(minutes=1)
            if not self.database.needs_controller():
                return
        raise AssertionError([run.message for run in self.database.unsettled()])

    def preempt(self):
        for cloud in self.clouds.values():
            cloud.running.clear()

    def alerts(self):
        return [json.loads(each) for (each,) in self.database.query("SELECT document FROM alerts ORDER BY rowid")]
