"""What must hold in every history. It goes by what really happened, which the controller does not know."""

from collections import defaultdict
from itertools import pairwise

from orchestrator.store.records import EndReason
from tests.simulation.machine import STEPS


class Violation(BaseException):
    """Not an Exception, or the controller would take it for one more fault."""


def require(condition, rule, details=""):
    if not condition:
        raise Violation(f"{rule}: {details}")


class Referee:
    def __init__(self, history):
        self.history = history
        self._intact = defaultdict(set)
        self._owed = {}
        self.secrets_of = {}
        self._refused = defaultdict(list)

    def stored(self, laptop, run):
        """After every write to a database."""
        live = [each for each in run.attempts if each.ended_at is None]
        require(live == [each for each in (run.current, run.standby) if each], "two live attempts", run.id)
        for attempt in run.attempts:
            if not attempt.is_standby:
                self._owed.setdefault(
                    (attempt.rental.owner, attempt.rental.name, run.id), set(self._intact[run.store_url])
                )
            if attempt.rental.cleanup == "confirmed" and (machine := self._machine_of(attempt)):
                require(
                    machine.ended_s is not None and not machine.is_stopped,
                    "leaked machine",
                    f"{machine.name} is confirmed as deleted",
                )

    def launched(self, laptop, machine):
        twins = [each for each in self.history.machines if each.name == machine.name]
        require(len(twins) == 1, "two live attempts", f"{machine.name} was launched twice")
        run = laptop.stored(machine.run_id)
        wanted = run.standby or run.current
        require(wanted and wanted.rental.name == machine.name, "leaked machine", f"{machine.name} has no record")
        for earlier in self.history.machines:
            if earlier.url == machine.url and earlier.is_holding and len(self.history.laptops) == 1:
                is_kept = run.attempt(earlier.number).is_on_hold(self.history.time())
                require(not is_kept, "held for nothing", f"{earlier.name} is kept beside {machine.name}")

    def asked_for(self, request):
        secrets = {name: value for name, value in request.secrets.items() if name == "WHOSE"}
        wanted = self.secrets_of.get(request.store_url, {})
        require(secrets == wanted, "a stranger's secrets", f"{request.name} got {secrets}")

    def passed_on(self, machine, heir):
        trials = self.history.trial_ids
        require({machine.run_id, heir.run_id} <= set(trials), "machine of a stranger", heir.run_id)
        self.history.counts["warm starts"] += 1

    def committed(self, machine, ref):
        self._intact[machine.url].add(ref)

    def damaged(self, machine, ref):
        self._intact[machine.url].discard(ref)

    def restored(self, machine, step):
        known = self._owed[machine.owner, machine.name, machine.run_id]
        owed = max((ref.step for ref in known & self._intact[machine.url]), default=0)
        require(step >= owed, "progress lost", f"{machine.name} resumed at {step}, and {owed} was committed")

    def given_a_token(self, machine):
        if machine.token_until_s < machine.due_s and not machine.renewal_key:
            # An inherited machine's timer is its first trial's, and the next may be allowed less.
            ends_at = self.history.holder.stored(machine.run_id).attempt(machine.number).last_timer_at
            require(self.history.seconds(ends_at) < machine.token_until_s, "token lost", f"{machine.name} has no key")

    def renewed(self, machine, orders):
        require(orders, "token lost", f"{machine.name} can't open its renewal")
        self.history.counts["tokens renewed"] = 1

    def locked_out(self, machine):
        """Only an outage keeps a machine from saving and stopping before its token expires."""
        was_cut_off = machine.token_until_s - machine.wrote_s > 300
        require(was_cut_off, "token lost", f"{machine.name} was still at work when its token expired")

    def refused(self, machine):
        if machine.ended_s is None and machine.started_s <= self.history.now_s:
            self._refused[machine].append(self.history.now_s)

    def state_restored(self):
        """A delete never waits for the store, so a remote controller's successor may not know of one that failed."""
        self._refused.clear()

    def deleting(self, laptop, machine):
        """A machine that has trained and reported all along is given up only at a limit, a cancel or a price."""
        attempt = laptop.stored(machine.run_id).attempts[machine.number - 1]
        if machine.is_working and attempt.rental.inherited and len(self.history.laptops) == 1:
            is_asked_for = attempt.rental.delete_sent_at is not None
            require(is_asked_for, "wrong verdict", f"{machine.name} was deleted for its earlier holder")
        if machine.is_holding and self._is_plain(machine) and machine.run_id not in self.history.given_up_holds:
            run = laptop.stored(machine.run_id)
            is_owed = attempt.end_reason is EndReason.USER_ERROR and attempt is run.latest and not run.cancel
            left_s = machine.holds_until_s - self.history.now_s
            was_needed = run.sweep and self.history.sweep_budget and attempt.rental.hold == "released"
            require(not is_owed or was_needed or left_s <= 60, "hold cut short", f"{machine.name}, by {left_s:.0f} s")
        if machine.waits_for_aws and machine.ended_s is None and attempt.heartbeat and attempt.heartbeat.is_last:
            is_overdue = self.history.now_s > machine.due_s - 60
            require(is_overdue, "free hour forfeited", f"{machine.name} was deleted after its notice")
        if machine.is_working and attempt.end_reason in {EndReason.PREEMPTED, EndReason.HOST_FAULT}:
            was_unheard = machine.cut_off[0] < self.history.now_s or attempt.refusal
            require(was_unheard, "wrong verdict", f"{machine.name} was healthy, and {attempt.evidence}")

    def _is_plain(self, machine):
        """Whether one controller with a true clock has the machine, and its price is the quote."""
        history = self.history
        return len(history.laptops) == 1 and "clock jump" not in history.faults and machine.rate == machine.quote

    def passing(self, seconds):
        """Money is excused only while a machine that can't stop itself can't be deleted either."""
        history = self.history
        for machine in history.machines:
            if machine.is_stopped and not history.can_delete(machine):
                machine.excused_usd += machine.bill.disk_per_hour * seconds / 3600
            if machine.ended_s is not None or machine.started_s > history.now_s:
                continue
            # A price above the quote is known only to a controller, and the machine must hear of it.
            rate, later_s = machine.rate - machine.quote, history.now_s + seconds
            is_cut_off = machine.cut_off[0] <= later_s and history.now_s < machine.cut_off[1]
            if not history.can_delete(machine):
                is_dead = machine.is_done or later_s > machine.frozen_s
                # One whose agent never starts can't hear of it.
                paid_for_s = machine.started_s + (machine.due_s - machine.started_s) * machine.quote / machine.rate
                is_dead |= paid_for_s < later_s < machine.agent_s
                # A hold is the machine's own doing, so only one that was ended early may cost more than is counted.
                is_given_up = history.is_given_up(machine) and not self._is_owed_its_hold(machine)
                if is_dead or later_s > machine.due_s or is_given_up:
                    rate = machine.whole_rate
                machine.excused_usd += rate * seconds / 3600
            elif is_cut_off:
                machine.excused_usd += rate * seconds / 3600

    def _is_owed_its_hold(self, machine):
        attempt = self.history.holder.stored(machine.run_id).attempt(machine.number)
        return machine.is_holding and attempt.is_on_hold(self.history.time())

    def finish(self, runs):
        history = self.history
        alive = [each.name for each in history.machines if each.ended_s is None or each.is_stopped]
        require(all(run.settled for run in runs), "a run never ended", [(run.id, run.message) for run in runs])
        require(not alive, "leaked machine", alive)
        for run in runs:
            machines = [each for each in history.machines if each.url == run.store_url]
            if run.id not in history.trial_ids:
                self._within(run.job.limits.budget, machines, run.id)
            self._judge(run)
        if history.trial_ids and len(history.laptops) == 1:
            machines = [each for each in history.machines if each.run_id in history.trial_ids]
            self._within(history.sweep_budget, machines, "the sweep")
            self._account_for_each_second(runs)
        if history.monthly_budget and len(history.laptops) == 1:
            self._within(history.monthly_budget, history.machines, "the month")

    def _account_for_each_second(self, runs):
        """A machine's holders follow each other without a gap or an overlap, and budgets count all of its life."""
        holders = defaultdict(list)
        for attempt in (attempt for run in runs for attempt in run.attempts):
            holders[attempt.rental.name].append(attempt)
        for name, attempts in holders.items():
            attempts.sort(key=lambda attempt: (attempt.rental.cleanup != "passed_on", attempt.started_at))
            for earlier, later in pairwise(attempts):
                is_seamless = earlier.rental.billed_until == earlier.rental.held_until == later.started_at
                require(is_seamless, "seconds miscounted", name)
            require(attempts[-1].rental.cleanup == "confirmed", "leaked machine", f"{name} has no last holder")
            machine = self._machine_of(attempts[-1])
            is_orderly = machine and machine.ends_itself and machine.frozen_s > self.history.now_s
            if is_orderly and attempts[-1].waits_until and "clock jump" not in self.history.faults:
                unbilled_s = machine.ended_s - self.history.seconds(attempts[-1].rental.billed_until)
                require(unbilled_s < 60, "seconds miscounted", f"{name} idled for {unbilled_s:.0f} s at nobody's cost")

    def _within(self, budget, machines, whose):
        spent, excused = sum(each.usd() for each in machines), sum(each.excused_usd for each in machines)
        unit = max((each.whole_rate for each in machines), default=0) / 60
        require(
            not budget or spent <= budget + unit + excused, "budget passed", f"{whose}: {spent=} {budget=} {excused=}"
        )
        self.history.counts["budgets reached"] += bool(budget and spent > 0.9 * budget)

    def _judge(self, run):
        finished = any(each.last_step == STEPS and each.end_reason is EndReason.SUCCEEDED for each in run.attempts)
        require((run.state == "succeeded") == finished, "wrong verdict", (run.state, run.message))
        require(run.delivered == (finished and not run.remote), "wrong verdict", "the result is in the wrong place")
        require(run.cause and all(each.end_reason and each.evidence for each in run.attempts), "no reason", run.id)
        errors = [each.number for each in run.recent_attempts if each.end_reason is EndReason.USER_ERROR]
        require(not errors or errors == [run.latest.number], "wrong verdict", "an error was relaunched")
        for attempt in run.attempts:
            machine = self._machine_of(attempt)
            if machine and attempt.hold and machine.ends_itself and machine.frozen_s > self.history.now_s:
                unbilled_s = machine.ended_s - self.history.seconds(attempt.rental.billed_until)
                is_counted = unbilled_s < 60 or not self._is_plain(machine)
                require(is_counted, "hold miscounted", f"{machine.name} stayed {unbilled_s:.0f} s at nobody's cost")
            is_last_holder = attempt.rental.cleanup != "passed_on"
            if (times := self._refused.get(machine)) and is_last_holder and len(self.history.laptops) == 1:
                least = attempt.offer.usd_per_hour * (times[-1] - times[0] - 60) / 3600
                reported = attempt.overrun_usd(self.history.time())
                require(reported >= least, "overrun not reported", f"{machine.name}: {reported=} {least=}")
                self.history.counts["overruns reported"] += reported > 0

    def _machine_of(self, attempt):
        return next(
            (
                each
                for each in reversed(self.history.machines)
                if (each.owner, each.name) == (attempt.rental.owner, attempt.rental.name)
            ),
            None,
        )
