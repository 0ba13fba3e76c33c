"""A rented machine with a model of the agent. It reads, writes and prunes through the real store code."""

import copy
import hashlib
import math
from datetime import datetime

from orchestrator.market.provider import Machine
from orchestrator.store.base import TOKEN_EXPIRES_AT
from orchestrator.store.manifests import MANIFEST, prune
from orchestrator.store.orders import RENEWAL_KEY, MachineKey
from orchestrator.store.records import (
    KEEP_LIMIT,
    LEASE,
    OUTCOME_GRACE,
    RECLAIMED_WITHIN,
    STANDBY_LIMIT,
    TOKEN_MARGIN,
    CheckpointRef,
    EndReason,
    FileEntry,
    Heartbeat,
    Manifest,
    Outcome,
)
from orchestrator.store.run_store import RunStore, result_prefix, write_record
from orchestrator_training.agent.hold import choose_hold, end_of
from tests.simulation.bill import AWS, Bill, Fees
from tests.support.jobs import job_with

STEPS, SAVE_EVERY = 60, 10
LONGEST_BOOT_S = 3500
WEIGHTS = b"weights"
FILES = {"weights": FileEntry(size=len(WEIGHTS), sha256=hashlib.sha256(WEIGHTS).hexdigest())}


class SimulatedMachine:
    """A machine for as long as it serves one attempt. One that goes on to a next trial is a new one of these.

    A provider with other fees or other traps has a subclass in tests/fakes/simulated.
    """

    refuses_deletes = False

    def __init__(self, history, request, host, owner):
        self.history, self.name, self.host, self.owner = history, request.name, host, owner
        self.number, self.url, self.quote = request.attempt, request.store_url, request.offer.usd_per_hour
        self.store = RunStore(history.plain_store(self.url))
        self.offer, self.bill = request.offer, Bill(request, history.priced_store, self.fees(request))
        now_s, chance, happens = history.now_s, history.chance, history.happens

        def sometime(fault):
            return now_s + chance.uniform(0, 1500) if happens(fault) else math.inf

        self.rate = self.quote * (chance.choice((1.3, 2)) if happens("dearer") else 1)
        self.visible_s = now_s + (chance.uniform(0, 55) if happens("delayed visibility") else 0)
        self.started_s = math.inf if happens("stuck queue") else now_s
        self.agent_s = math.inf if happens("hung boot") else self.started_s + chance.uniform(30, 200)
        self.due_s = history.seconds(request.ends_at)
        self.timer_s = math.inf if happens("ignored timer") else self.due_s
        self.taken_s = sometime("preemption") if request.offer.market == "spot" else math.inf
        self.frozen_s, self.hangs_s, cut_off_s = sometime("zombie"), sometime("hang"), sometime("cut off")
        self.cut_off = cut_off_s, cut_off_s + chance.choice((100, 600, 4000))
        self.has_notice, self.boot_fails = chance.random() < 0.5, happens("failed boot")
        self.ends_itself, self.is_shown_ended = not happens("refused self-delete"), chance.random() < 0.5
        self.notice_s = self.taken_s - 120 if self.has_notice and host == "aws" else self.taken_s
        self.quota_lingers = host == "aws" and happens("lingering quota")
        self.keeps_its_disk = host != "aws" and happens("stopped with its disk")
        self.disk_kept_until_s, self.waits_for_aws = 0, False
        self.rented_s, self.was_passed_on = self.started_s, False
        self._forget_the_work()
        self._take_secrets(request.secrets)

    def fees(self, request):
        return AWS if request.offer.provider == "aws" else Fees(disk_gib_month=0.10)

    def _take_secrets(self, secrets):
        self.renewal_key = MachineKey(secrets[RENEWAL_KEY]) if RENEWAL_KEY in secrets else None
        self.token_until_s = self._end_of(secrets) if TOKEN_EXPIRES_AT in secrets else math.inf
        self.history.referee.given_a_token(self)

    def _end_of(self, grant):
        return self.history.seconds(datetime.fromisoformat(grant[TOKEN_EXPIRES_AT]))

    def _token_stop_s(self):
        """Take the newest renewal, and say when the agent stops for want of another."""
        if not self.renewal_key:
            return math.inf
        renewal = self.store.renewal(self.number)
        if renewal:
            orders = list(filter(None, map(self.renewal_key.open, renewal.boxes)))
            self.history.referee.renewed(self, orders)
            self.token_until_s = max(self.token_until_s, self._end_of(orders[0].secrets))
        return self.token_until_s - TOKEN_MARGIN.total_seconds()

    def _forget_the_work(self):
        self.key, self.waits_until_s = None, math.inf
        self.hold, self.holds_until_s = None, 0
        self.sent_gib = self.received_gib = self.delivered_gib = 0.0
        self.ended_s = self.restored_s = self.assignment = self.heartbeat = self.saved = None
        self.is_done = self.boot_failed = self.was_taken = False
        self.damaged, self.wrote_s, self.excused_usd = set(), self.agent_s, 0.0

    @property
    def run_id(self):
        return self.url.rpartition("/")[2]

    @property
    def is_listed(self):
        return self.history.now_s >= self.visible_s and (self.ended_s is None or self.is_shown_ended or self.is_stopped)

    @property
    def is_stopped(self):
        return self.history.now_s < self.disk_kept_until_s

    @property
    def was_free(self):
        return self.host == "aws" and self.was_taken and self.ended_s - self.rented_s < 3600

    def holds_the_quota_of(self, offer):
        is_alike = (offer.region, offer.market) == (self.offer.region, "spot") and self.offer.market == "spot"
        return self.quota_lingers and is_alike and self.ended_s is not None and self.history.now_s < self.ended_s + 240

    @property
    def is_working(self):
        """Whether its agent is alive, and so would keep to its limits."""
        return (
            self.ended_s is None
            and self.heartbeat
            and not (self.is_done or self.key or self.hold)
            and self.history.now_s < self.frozen_s
        )

    @property
    def is_holding(self):
        return bool(self.hold) and self.ended_s is None and not self.is_done and self.history.now_s < self.frozen_s

    def as_listed(self):
        if self.is_stopped:
            return Machine(self.name, "ended", interrupted=True, keeps_its_disk=True)
        if self.ended_s is not None:
            return Machine(self.name, "deleted", interrupted=self.was_taken)
        if self.started_s == math.inf:
            return Machine(self.name, "queued")
        return Machine(self.name, "running", usd_per_hour=self.rate)

    @property
    def whole_rate(self):
        return self.rate + self.bill.per_hour

    def usd(self):
        """Every billed item, with time by the started minute. A free first hour is not counted on."""
        until_s, bill = self.history.now_s if self.ended_s is None else self.ended_s, self.bill
        minutes = max(until_s - self.rented_s, 0) / 60
        if not self.was_passed_on:
            minutes = math.ceil(minutes - 1e-6)
        if self.started_s > self.rented_s:
            minutes -= (self.started_s - self.rented_s) / 60
        usd = self.whole_rate * minutes / 60
        usd += bill.disk_per_hour * max(min(self.disk_kept_until_s, self.history.now_s) - until_s, 0) / 3600
        usd += self.sent_gib * bill.send_per_gib + self.received_gib * bill.receive_per_gib
        return usd + self.delivered_gib * bill.deliver_per_gib

    def end(self, at_s):
        if self.ended_s is None:
            self.ended_s = at_s

    def delete(self, at_s):
        self.end(at_s)
        self.disk_kept_until_s = min(self.disk_kept_until_s, at_s)

    def live_until(self, now_s):
        if self.ended_s is not None or self.started_s == math.inf:
            return
        until_s = min(now_s, self.timer_s, self.taken_s)
        if self.agent_s <= min(until_s, self.due_s) < self.frozen_s and not self.is_done:
            self._work(min(until_s, self.due_s))
        # The boot script runs everything under `timeout`, whatever the provider's own timer does.
        if self.due_s <= min(until_s, self.frozen_s) and not self.is_done:
            self._leave(self.due_s)
        if self.agent_s > until_s > self.started_s + LONGEST_BOOT_S and until_s < self.frozen_s and not self.is_done:
            self._leave(self.started_s + LONGEST_BOOT_S)
        if until_s == self.taken_s and self.ended_s is None:
            self.was_taken, self.disk_kept_until_s = True, math.inf if self.keeps_its_disk else 0
            self._tear()
        if until_s in (self.taken_s, self.timer_s):
            self.end(until_s)

    def _work(self, now_s):
        if self.key:
            return self._wait_for_an_order(now_s)
        if self.hold:
            return self._wait_out_the_hold(now_s)
        if self.boot_fails:
            self.boot_failed = True
            return self._leave(now_s) if now_s > self.agent_s + 120 else None
        if self.cut_off[0] <= now_s < self.cut_off[1] or self.history.is_down("store"):
            lease_s = self.wrote_s + (LEASE.total_seconds() if self.heartbeat else 600)
            if self.assignment:
                lease_s = min(lease_s, self.history.seconds(self._allowance(now_s).ends_at + OUTCOME_GRACE))
            return self._leave(max(lease_s, self.wrote_s)) if now_s > lease_s else None
        if now_s >= self.token_until_s:
            self.history.referee.locked_out(self)
            return self._leave(now_s)
        control = self.store.control()
        named = control and control.current_assignment(self.number)
        if self.restored_s is None:
            if not named:
                return self._stand_by(control, now_s)
            self._restore(named, now_s)
        self.assignment = named or self.assignment
        allowance = self._allowance(now_s)
        stop_s = self.history.seconds(allowance.ends_at) - 10
        if self.assignment.micro_batch > self.history.largest_micro_batch:
            return self._report(EndReason.CUDA_OUT_OF_MEMORY, now_s)
        trained_s = min(now_s, self.hangs_s, stop_s) - self.restored_s
        step = min(self.heartbeat.resumed_from + max(int(trained_s // self.history.step_s), 0), STEPS)
        self.heartbeat = self.heartbeat.but(step=step, seconds_per_step=self.history.step_s)
        if not named or control.cancel:
            return self._report(EndReason.CANCELLED, now_s, saving=True)
        if step == STEPS:
            self.delivered_gib = self.history.checkpoint_gib / 3
            self._commit(result_prefix(self.number), step, self.delivered_gib)
            return self._report(EndReason.SUCCEEDED, now_s)
        if step >= self.history.error_at_step:
            return self._report(EndReason.USER_ERROR, now_s)
        if now_s >= stop_s:
            return self._report(allowance.reason, now_s, saving=True)
        if now_s >= self._token_stop_s():
            return self._report(EndReason.TOKEN_EXPIRED, now_s, saving=True)
        if now_s >= self.notice_s and self.has_notice:
            if (
                self.host == "aws"
                and now_s - self.history.seconds(self.assignment.rented_at or self.assignment.started_at) < 3600
            ):
                self.waits_for_aws = True
                self.heartbeat = self.heartbeat.but(reclaimed_by=self.history.time(now_s) + RECLAIMED_WITHIN)
            return self._report(EndReason.PREEMPTED, now_s, saving=True)
        if now_s > self.hangs_s + 900:
            return self._report(EndReason.HUNG, now_s)
        if step - self.heartbeat.saved_step >= SAVE_EVERY:
            self.heartbeat = self.heartbeat.but(checkpoint_gib=self.history.checkpoint_gib)
            after_it = self._allowance(now_s, self.assignment.save_usd(self.heartbeat))
            if self.history.seconds(after_it.ends_at) > now_s:
                self._save()
        return self._beat(now_s)

    def _traffic(self, now_s):
        """As the agent counts it, by the tariff that it was given."""
        if not self.assignment:
            return {}
        tariff, hours = self.assignment.tariff, max(now_s - self.agent_s, 0) / 3600
        usd = self.received_gib * tariff.receive_usd_per_gib + self.delivered_gib * tariff.deliver_usd_per_gib
        usd += self.received_gib * tariff.ingress_usd_per_gib
        usd += hours * ((120 * 3 + 60) * tariff.write_usd + 1200 * tariff.read_usd)
        return {"sent_gib": self.sent_gib, "traffic_usd": usd}

    def _allowance(self, now_s, more_usd=0):
        assignment = self.assignment
        reserve_usd = assignment.reserve_usd(self.heartbeat) + more_usd
        return assignment.allowance_after(
            assignment.traffic_usd(self.heartbeat.but(**self._traffic(now_s))) + reserve_usd
        )

    def _stand_by(self, control, now_s):
        if not (expected := control and control.assignment_for(self.number)):
            is_early = control and control.current and control.current.attempt < self.number
            return None if is_early and not self.heartbeat and now_s < self.agent_s + 120 else self._leave(now_s)
        self.heartbeat = Heartbeat(at=self.history.time(now_s), phase="waiting")
        if now_s >= self.history.seconds(expected.allowance.ends_at) - 10:
            return self._report(expected.allowance.reason, now_s)
        if now_s > self.history.seconds(expected.started_at + STANDBY_LIMIT):
            return self._report(EndReason.CANCELLED, now_s)
        return self._beat(now_s)

    def _restore(self, assignment, now_s):
        values, step = self.store.store.values, 0
        for ref in assignment.resume:
            self.received_gib += self.history.checkpoint_gib
            if ref.prefix + MANIFEST in values and values.get(f"{ref.prefix}files/weights") == WEIGHTS:
                step = ref.step
                break
            self.damaged.add(ref)
        self.history.referee.restored(self, step)
        self.restored_s = now_s
        self.heartbeat = Heartbeat(at=self.history.time(now_s), resumed_from=step, step=step, saved_step=step)

    def _beat(self, now_s):
        self.heartbeat, self.wrote_s = self.heartbeat.but(at=self.history.time(now_s), **self._traffic(now_s)), now_s
        self.store.write_heartbeat(self.number, self.heartbeat)

    def _commit(self, prefix, step, size_gib):
        self.sent_gib += size_gib
        self.store.store.put(f"{prefix}files/weights", WEIGHTS)
        write_record(self.store.store, prefix + MANIFEST, Manifest(step=step, fingerprint="job", files=FILES))

    def _save(self):
        if (step := self.heartbeat.step) > self.heartbeat.saved_step:
            self.saved = CheckpointRef(attempt=self.number, step=step)
            self._commit(self.saved.prefix, step, self.history.checkpoint_gib)
            self.heartbeat = self.heartbeat.but(saved_step=step)
            self.history.referee.committed(self, self.saved)
            prune(self.store, self.saved, self.damaged)

    def _tear(self):
        """The machine goes halfway through an upload, or its newest checkpoint turns out damaged."""
        if self.is_working and self.history.happens("torn checkpoint"):
            if self.saved and self.history.chance.random() < 0.5:
                self.store.store.put(f"{self.saved.prefix}files/weights", b"torn")
                self.history.referee.damaged(self, self.saved)
            else:
                torn = CheckpointRef(attempt=self.number, step=self.heartbeat.step + 1)
                self.store.store.put(f"{torn.prefix}files/weights", b"wei")

    def _report(self, reason, now_s, *, saving=False):
        if saving:
            self._save()
        if now_s < self.notice_s:
            job, heartbeat = job_with(), self.heartbeat.but(**self._traffic(now_s))
            token_left_s, now = self._token_stop_s() - now_s, self.history.time(now_s)
            self.hold = choose_hold(reason, self.number, job, self.store.control(), heartbeat, token_left_s, now)
        if self.hold:
            self.heartbeat = self.heartbeat.but(hold=self.hold)
            self.holds_until_s = self.history.seconds(self.hold.unconfirmed_until)
        elif self._is_worth_keeping(reason, now_s):
            self.key, self.waits_until_s = MachineKey(), now_s + KEEP_LIMIT.total_seconds()
        self.heartbeat = self.heartbeat.but(is_last=True, machine_key=self.key.public if self.key else "")
        self._beat(now_s)
        outcome = Outcome(at=self.heartbeat.at, reason=reason, evidence=str(reason), heartbeat=self.heartbeat)
        self.store.write_outcome(self.number, outcome)
        if not (self.key or self.hold):
            self._leave(now_s)

    def _wait_out_the_hold(self, now_s):
        is_cut_off = self.cut_off[0] <= now_s < self.cut_off[1] or self.history.is_down("store")
        if now_s < self.holds_until_s and not is_cut_off:
            until = end_of(self.hold, self.number, self.store.control(), self.store.list_control())
            self.holds_until_s = self.history.seconds(until) if until else now_s
        if now_s >= min(self.holds_until_s, self.notice_s):
            self.history.counts["holds that the machine ended"] += 1
            self._leave(min(self.holds_until_s, now_s))

    def _is_worth_keeping(self, reason, now_s):
        if not (self.assignment and self.assignment.awaits_next_trial) or now_s >= self.notice_s:
            return False
        control = self.store.control()
        is_over = reason is EndReason.SUCCEEDED or (reason is EndReason.CANCELLED and control.cancel)
        has_time = self._allowance(now_s).ends_at > self.history.time(now_s) + KEEP_LIMIT
        return is_over and has_time and control.current_assignment(self.number) and not control.moving

    def _wait_for_an_order(self, now_s):
        if now_s >= min(self.waits_until_s, self.notice_s):
            self.history.counts["waited in vain"] += 1
            return self._leave(min(self.waits_until_s, now_s))
        is_cut_off = self.cut_off[0] <= now_s < self.cut_off[1] or self.history.is_down("store")
        if is_cut_off or not (sealed := self.store.next_order(self.number)):
            return None
        order, heir = self.key.open(sealed), copy.copy(self)
        heir.url, heir.number = order.store_url, order.attempt
        heir.store, heir.started_s = RunStore(self.history.plain_store(heir.url)), now_s
        heir.agent_s, heir.boot_fails = now_s + self.history.chance.uniform(2, 20), self.history.happens("failed boot")
        heir._forget_the_work()
        heir._take_secrets(order.secrets)
        self.was_passed_on, self.is_done, self.ended_s = True, True, now_s
        self.history.machines.append(heir)
        return self.history.referee.passed_on(self, heir)

    def _leave(self, now_s):
        self.is_done = True
        if self.ends_itself and not self.waits_for_aws:
            self.end(now_s)
