"""The agent stops when it must: on a notice, a cancel or a move, and at its allowance."""

import shlex
import signal
from datetime import timedelta

import pytest

from orchestrator.store.manifests import checkpoints
from orchestrator.store.records import Allowance, Control, Drill, utc_now
from orchestrator.store.saving import SaveTerms
from tests.support.agent_rig import ENDLESS
from tests.support.processes import until


def test_a_notice_saves_the_last_finished_step(rig):
    agent = rig.start(ENDLESS, every="1000 steps")
    until(lambda: (beat := rig.run.heartbeat(1)) and beat.step)
    agent.send_signal(signal.SIGTERM)
    outcome = rig.finish()
    assert (outcome.reason, outcome.heartbeat.step) == ("preempted", rig.steps()[0])


def test_a_rebalance_hint_saves_and_goes_on_and_the_notice_stops(rig, aws):
    rig.start(ENDLESS, {"METADATA": aws.url}, every="100000 steps")
    until(lambda: (beat := rig.run.heartbeat(1)) and beat.step)
    aws.metadata["events/recommendations/rebalance"] = {"noticeTime": "2026-01-01T00:00:00Z"}
    saved_step = rig.training()
    until(lambda: rig.run.heartbeat(1).step > saved_step)
    aws.metadata["spot/instance-action"] = {"action": "terminate", "time": "2026-01-01T00:02:00Z"}
    outcome = rig.finish()
    assert (outcome.reason, rig.steps()) == ("preempted", [outcome.heartbeat.step, saved_step])


@pytest.mark.parametrize(("minutes_old", "is_left_to_aws"), [(50, True), (70, False)])
def test_only_in_its_first_hour_is_an_instance_left_for_aws_to_end(rig, aws, minutes_old, is_left_to_aws):
    aws.metadata["spot/instance-action"] = {"action": "terminate", "time": "2026-01-01T00:02:00Z"}
    rig.start(ENDLESS, {"METADATA": aws.url}, started_at=utc_now() - timedelta(minutes=minutes_old))
    heartbeat = rig.finish().heartbeat
    assert [bool(heartbeat.reclaimed_by), (rig.folder / "reclaimed").exists()] == [is_left_to_aws] * 2


@pytest.mark.parametrize(("usd", "uploads"), [(235, 2), (150, 1)])
def test_saves_that_cost_money_stop_in_time_for_the_last_step_to_be_stored(rig, usd, uploads):
    """A save costs $40, and the machine $1 a second."""
    allowance = Allowance(usd=usd, usd_per_hour=3600, ends_at=utc_now() + timedelta(seconds=usd - 60))
    terms = SaveTerms(transfer_usd_per_gib=40 * 1024)
    rig.start(
        ENDLESS,
        {"CHECKPOINT_BYTES": str(2**20)},
        every="20 steps",
        allowance=allowance,
        terms=terms,
        started_at=utc_now(),
    )
    outcome = rig.finish()
    assert (outcome.reason, outcome.heartbeat.step) == ("budget", rig.steps()[0])
    assert rig.assignment.traffic_usd(outcome.heartbeat) // 40 == uploads


def test_an_allowance_that_is_renewed_keeps_the_attempt_going(rig):
    rig.start(ENDLESS, allowance=Allowance(ends_at=(ends_at := utc_now() + timedelta(seconds=20))))
    rig.training()
    renewed = rig.assignment.but(allowance=Allowance(ends_at=ends_at + timedelta(hours=1)))
    rig.run.announce(Control(current=renewed))
    until(lambda: rig.run.outcome(1) or rig.run.heartbeat(1).at > ends_at)
    assert rig.run.outcome(1) is None


def test_an_agent_that_is_stuck_ends_at_its_allowance_without_waiting_for_the_machines_timer(rig):
    rig.start(drills=[Drill(step=7, notice=True)])
    rig.finish()
    (gate := rig.folder / "gate").touch()
    rig.start(environment={"GATE": str(gate), "SHORTER_LEASE": "1"}, checks_speed=False)
    until(gate.read_text)
    overdue = Allowance(ends_at=utc_now() - timedelta(minutes=2))
    rig.run.announce(Control(current=rig.assignment.but(allowance=overdue)))
    assert (rig.finish(), rig.agents[-1].returncode) == (None, 0)


def test_an_attempt_that_was_replaced_stops_and_deletes_nothing(rig):
    rig.start(ENDLESS, every="20 steps", keep=1)
    rig.training()
    rig.run.announce(Control(current=rig.assignment.but(attempt=2)))
    assert "given this attempt up" in rig.finish().evidence
    assert len(rig.steps()) >= 2


def test_a_cancel_saves_first(rig):
    rig.start(ENDLESS)
    rig.training()
    rig.run.announce(Control(current=rig.assignment, cancel=True))
    outcome = rig.finish()
    assert (outcome.reason, outcome.heartbeat.step) == ("cancelled", rig.steps()[0])


@pytest.mark.parametrize("script", ["", "deaf"])
def test_the_budget_holds_without_a_controller(rig, script):
    rig.start(ENDLESS, {"SCRIPT": script}, allowance=Allowance(ends_at=utc_now() + timedelta(seconds=8)))
    assert rig.finish().reason == "budget"


def test_a_command_has_time_to_save_before_its_allowance_ends(rig):
    command = "trap 'sleep 6; echo saved > $ORCHESTRATE_CHECKPOINT_DIR/state; exit 0' TERM; sleep 600 & wait"
    rig.start(0, job={"command": command}, allowance=Allowance(ends_at=utc_now() + timedelta(seconds=24)))
    assert rig.finish().reason == "budget"
    assert rig.store.get(checkpoints(rig.store)[0].prefix + "files/state") == b"saved\n"


def test_a_script_behind_a_tee_can_print_while_it_saves(rig):
    saving = "sleep 1; echo saving; echo saved > $ORCHESTRATE_CHECKPOINT_DIR/state; exit 0"
    script = f"trap '{saving}' TERM; echo up; sleep 600 & wait"
    agent = rig.start(0, job={"command": f"bash -c {shlex.quote(script)} | tee log.txt"})
    until(lambda: "up" in rig.log())
    agent.send_signal(signal.SIGTERM)
    assert rig.finish().reason == "preempted"
    assert rig.store.get(checkpoints(rig.store)[0].prefix + "files/state") == b"saved\n"


def test_an_allowance_that_the_controller_shortens_holds(rig):
    rig.start(ENDLESS, allowance=Allowance(ends_at=utc_now() + timedelta(hours=1)))
    rig.training()
    rig.run.announce(Control(current=rig.assignment.but(allowance=Allowance(ends_at=utc_now() + timedelta(seconds=5)))))
    assert rig.finish().reason == "budget"


def test_a_rented_machine_that_is_cut_off_from_the_store_ends_itself(rig):
    agent = rig.start(ENDLESS, {"SHORTER_LEASE": "400"}, checks_speed=False)
    rig.training()
    (rig.folder / "store").rename(rig.folder / "away")
    assert agent.wait(120) == 0


def standing_by(rig, waited=timedelta(0)):
    rig.start(ENDLESS)
    rig.training()
    standby = rig.assignment.but(attempt=2, started_at=utc_now() - waited)
    rig.attempt = 2
    # Its machine is up before the controller has announced it.
    rig.boot()
    rig.run.announce(Control(current=rig.assignment, standby=standby))
    return standby


def test_a_standby_waits_without_training_and_ends_if_the_move_is_off(rig):
    standing_by(rig)
    until(lambda: (beat := rig.run.heartbeat(2)) and beat.phase == "waiting")
    rig.run.announce(Control(current=rig.assignment))
    outcome = rig.finish()
    assert (outcome.reason, outcome.heartbeat.step, rig.run.outcome(1)) == ("cancelled", 0, None)


def test_a_standby_that_is_never_told_to_take_over_ends_by_itself(rig):
    standing_by(rig, waited=timedelta(minutes=31))
    assert (rig.finish().evidence, rig.run.outcome(1)) == ("it was never told to take over", None)
