"""A world whose machines train by themselves, at the predicted speed or a multiple of it."""

from datetime import timedelta

from orchestrator.market.provider import Fault
from orchestrator.store.records import CheckpointRef, EndReason, Heartbeat, Outcome
from orchestrator.store.run_store import result_prefix
from tests.support.world import World


class Market(World):
    BOOT_S, SAVE_EVERY_S = 420, 180

    def __init__(self, folder, workload, offers, slowdown):
        super().__init__(folder)
        self.database.update("run", lambda run: run.but(workload=workload))
        self.cloud.on_sale, self.slowdown, self.stuck, self._began = offers, slowdown, set(), {}

    def sell_out(self, offer):
        """Its machines vanish without notice."""
        self.cloud.refusals[offer.id] = Fault.NO_CAPACITY
        self.cloud.running = {name: each for name, each in self.cloud.running.items() if each.offer.id != offer.id}

    def restock(self):
        self.cloud.refusals.clear()

    def live(self, minutes):
        for _ in range(minutes):
            while self.controller.look():
                pass
            self.now += timedelta(minutes=1)
            for attempt in self.run.attempts:
                if attempt.rental.name in self.cloud.running.keys() - self.stuck:
                    self._work(attempt)
        return self.run

    def finish(self):
        assert any(self.live(1).settled for _ in range(24 * 60)), self.run.message
        return self.run

    def _work(self, attempt):
        control, number, ready_at = (
            self.store.control(),
            attempt.number,
            attempt.started_at + timedelta(seconds=self.BOOT_S),
        )
        if self.now < ready_at:
            return None
        if not (assignment := control.current_assignment(number)):
            return self.store.write_heartbeat(number, Heartbeat(at=self.now, phase="waiting"))
        first = assignment.resume[0].step if assignment.resume else 0
        began = self._began.setdefault(number, max(ready_at, self.now - timedelta(minutes=1)))
        step_s, total = attempt.prior_step_s * self.slowdown, self.run.workload.total_steps
        step = min(first + int((self.now - began).total_seconds() / step_s), total)
        saved = max(first, attempt.heartbeat.saved_step if attempt.heartbeat else 0)
        reason = EndReason.SUCCEEDED if step == total else EndReason.CANCELLED if control.cancel else None
        if reason or (step - saved) * step_s >= self.SAVE_EVERY_S:
            self.store.store.delete_many([key for key in self.store.store.list("attempts/") if "checkpoints" in key])
            self._upload(CheckpointRef(attempt=number, step=(saved := step)).prefix, step)
        steps = {"resumed_from": first, "step": step, "saved_step": saved, "seconds_per_step": step_s}
        self.store.write_heartbeat(
            number, beat := Heartbeat(at=self.now, phase="training", is_last=bool(reason), **steps)
        )
        if reason is EndReason.SUCCEEDED:
            self._upload(result_prefix(number), step)
        if reason:
            self.store.write_outcome(number, Outcome(at=self.now, reason=reason, evidence=reason, heartbeat=beat))
            del self.cloud.running[attempt.rental.name]
        return None
