"""The agent as a real process, with a scripted trainer."""

import io
import json
import os
import shlex
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

from orchestrator.store.folder import FolderStore
from orchestrator.store.manifests import checkpoints, stored_checkpoints
from orchestrator.store.records import Allowance, Assignment, Control, Drill, Task, utc_now
from orchestrator.store.run_store import TASK, RunStore, split_key, write_record
from orchestrator.store.saving import SaveTerms
from orchestrator.store.streams import StreamReader
from orchestrator_training.agent.processes import log_lines
from tests.support.jobs import job_with
from tests.support.processes import has_ended, until

SCRIPTED = Path(__file__).parents[1] / "support" / "scripted_trainer.py"
AGENT = '''
import contextlib, os, sys; from pathlib import Path
from orchestrator.store import saving
from orchestrator.store.base import StoreUnavailable
from orchestrator_training.agent import retry, stall_watchdog, uploads
from orchestrator_training.agent.notices import Notices
from orchestrator.store.opening import open_store
from orchestrator_training.agent.supervisor import Agent
url, attempt, folder, script = sys.argv[1:]
notices = Notices(os.environ.get("METADATA"))
saving.SHORTEST_S = float(os.environ.get("SHORTEST_S", saving.SHORTEST_S))
stall_watchdog.LEASE /= float(os.environ.get("SHORTER_LEASE", 1))
store, gate = open_store(url), Path(os.environ.get("GATE", "/absent"))

def gated(operation):
    """While the gate's file exists, checkpoints can be neither read nor written."""
    def call(keys, *rest):
        if "/checkpoints/" in str(keys) and "manifest" not in str(keys):
            with contextlib.suppress(FileNotFoundError), gate.open("r+") as file:
                file.write("shut")
                raise StoreUnavailable("the gate is shut")
        return operation(keys, *rest)
    return call

if rented := "SHORTER_LEASE" in os.environ:
    stall_watchdog.CHECK_EVERY_S = 0.2
    sys.modules["orchestrator_training.agent.preparation"].training_pythons = lambda *_, **__: []

def unless_full(operation):
    """While that file exists, the store refuses the keys that contain its text. It still reads and deletes."""
    def call(values):
        with contextlib.suppress(FileNotFoundError):
            if Path(folder).with_name("full").read_text() in str(list(values)):
                raise StoreUnavailable("no space left")
        return operation(values)
    return call

uploads.REPORT_FAILURE_AFTER_S = retry.RETRY_FOR_S = float(os.environ.get("PATIENCE_S", 600))
uploads.MAX_PAUSE_S = 0.5
store.put_many, store.get_file = unless_full(gated(store.put_many)), gated(store.get_file)
Agent(store, int(attempt), Path(folder), notices, [sys.executable, "-u", script], rented=rented).run()
'''
ENDLESS = 10**6


class Rig:
    def __init__(self, folder):
        self.folder, self.store, self.attempt, self.agents = folder, FolderStore(folder / "store"), 0, []
        self.run = RunStore(self.store)
        self.store.create()

    def start(self, steps=12, environment=None, job=None, **terms):
        task = Task(
            run_id="r",
            job=job_with(secrets=["MY_KEY"], **job or {}),
            model="m",
            revision=None,
            total_steps=steps,
            fingerprint="job",
        )
        write_record(self.store, TASK, task)
        for name in ("train", "eval"):
            self.store.put(split_key(name), b"")
        self.attempt += 1
        defaults = {
            "micro_batch": 1,
            "precision": "fp32",
            "on_cpu": True,
            "every": "3 steps",
            "resume": checkpoints(self.store),
        }
        self.assignment = Assignment(attempt=self.attempt, **defaults | terms)
        self.run.announce(Control(current=self.assignment))
        return self.boot(environment)

    def boot(self, environment=None):
        arguments = [self.store.url, str(self.attempt), self.folder / f"machine-{len(self.agents)}", SCRIPTED]
        self.agents.append(
            subprocess.Popen([sys.executable, "-c", AGENT, *arguments], env=os.environ | (environment or {}))
        )
        return self.agents[-1]

    def finish(self):
        self.agents[-1].wait(120)
        return self.run.outcome(self.attempt)

    def training(self):
        return until(lambda: (beat := self.run.heartbeat(self.attempt)) and beat.saved_step)

    def log(self):
        return list(StreamReader(self.store, self.attempt, "logs").new_lines())

    def steps(self):
        return [ref.step for ref in stored_checkpoints(self.store)]


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    for agent in rig.agents:
        agent.kill()
        agent.wait()


def test_a_finished_attempt_leaves_its_result_and_only_the_newest_checkpoints(rig):
    rig.start()
    assert rig.finish().reason == "succeeded"
    assert rig.store.get("attempts/0001/result/files/adapter") == b"done"
    assert (len(rig.steps()), rig.steps()[0]) == (2, 12)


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


def test_a_machine_that_was_restarted_resumes_from_its_own_checkpoint(rig):
    agent = rig.start(100)
    rig.training()
    agent.kill()
    agent.wait()
    saved_step = checkpoints(rig.store)[0].step
    rig.boot()
    assert rig.finish().heartbeat.resumed_from == saved_step


def test_a_kill_leaves_no_outcome_and_keeps_the_logs(rig):
    rig.start(drills=[Drill(step=8, notice=False)])
    assert (rig.finish(), rig.run.heartbeat(1).step, rig.steps()[0]) == (None, 8, 6)
    assert any(line.startswith("step 8/12") for line in rig.log())


@pytest.mark.parametrize("damage", [None, b"", b"x"], ids=["missing", "short", "changed"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before_and_is_reported(rig, damage):
    rig.start(drills=[Drill(step=7, notice=True)])
    rig.finish()
    newest, earlier = checkpoints(rig.store)
    rig.store.delete(key := newest.prefix + "files/weights")
    if damage is not None:
        rig.store.put(key, damage)
    rig.start(keep=1)
    heartbeat = rig.finish().heartbeat
    assert heartbeat.resumed_from == earlier.step
    assert "step 7 is damaged" in heartbeat.notes[0]
    assert rig.steps() == [12, 7], "the one that the control record names is never deleted"


def test_a_checkpoint_whose_upload_was_cut_short_is_no_checkpoint(rig):
    rig.start(drills=[Drill(step=7, notice=True)])
    rig.finish()
    rig.store.delete(checkpoints(rig.store)[0].prefix + "manifest.json")
    rig.start()
    assert rig.finish().heartbeat.resumed_from == 6


def test_a_store_that_cannot_be_read_is_waited_for_and_never_means_no_checkpoint(rig):
    rig.start(drills=[Drill(step=7, notice=True)])
    rig.finish()
    (rig.folder / "gate").touch()
    rig.start(environment={"GATE": str(rig.folder / "gate")})
    until((rig.folder / "gate").read_text)
    assert not (rig.folder / "machine-1" / "spec.json").exists()
    (rig.folder / "gate").unlink()
    assert rig.finish().heartbeat.resumed_from == 7


def test_an_agent_that_is_stuck_ends_at_its_allowance_without_waiting_for_the_machines_timer(rig):
    rig.start(drills=[Drill(step=7, notice=True)])
    rig.finish()
    (gate := rig.folder / "gate").touch()
    rig.start(environment={"GATE": str(gate), "SHORTER_LEASE": "1"}, checks_speed=False)
    until(gate.read_text)
    overdue = Allowance(ends_at=utc_now() - timedelta(minutes=2))
    rig.run.announce(Control(current=rig.assignment.but(allowance=overdue)))
    assert (rig.finish(), rig.agents[-1].returncode) == (None, 0)


def test_training_goes_on_during_an_upload_and_nothing_is_pruned_before_it_is_whole(rig):
    rig.start(ENDLESS, {"GATE": str(gate := rig.folder / "gate")}, keep=1)
    rig.training()
    gate.touch()
    until(gate.read_text)
    held = rig.run.heartbeat(1).step
    until(lambda: rig.run.heartbeat(1).step > held + 30)
    (kept,) = checkpoints(rig.store)
    assert kept.step < held + 30
    assert until(lambda: len(list((rig.folder / "machine-0" / "saves").iterdir())) <= 3), "or they would fill the disk"
    gate.unlink()
    assert until(lambda: kept not in checkpoints(rig.store))
    assert checkpoints(rig.store)


def test_a_full_disk_is_named_and_the_last_good_checkpoint_survives(rig):
    rig.start(environment={"SCRIPT": "full"})
    assert (rig.finish().reason, checkpoints(rig.store)[0].step) == ("disk_full", 6)


def test_an_interval_in_time_is_kept_by_the_agent(rig):
    rig.start(ENDLESS, every="0.2s", keep=9)
    assert until(lambda: len(checkpoints(rig.store)) >= 3)


def test_the_automatic_interval_follows_the_measured_save(rig):
    rig.start(ENDLESS, {"SHORTEST_S": "0", "SAVE_S": "1000"}, every="auto", terms={"losses_per_hour": 1e6})
    first = rig.training()
    assert "The next is due in about 3s." in until(lambda: "".join(each for each in rig.log() if "due" in each))
    assert until(lambda: rig.run.heartbeat(1).saved_step > first)


def test_training_goes_on_through_an_outage_of_the_store(rig):
    rig.start(150)
    rig.training()
    (rig.folder / "store").rename(rig.folder / "away")
    until((rig.folder / "machine-0" / "result").exists)
    (rig.folder / "away").rename(rig.folder / "store")
    assert (rig.finish().reason, rig.steps()[0]) == ("succeeded", 150)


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


def test_the_rest_of_a_very_long_line_is_passed_over_without_being_held():
    class Output(io.StringIO):
        def readline(self, size=-1):
            assert 0 < size <= 2**16
            return super().readline(size)

    lines = []
    log_lines(Output("x" * 10**6 + "\nnext\n"), lines.append).join()
    assert [line[:4] for line in lines] == ["xxxx", "next"]


def test_a_restarted_agent_does_not_train_again(rig):
    rig.start()
    first = rig.finish()
    rig.boot()
    assert rig.finish() == first
    assert not (rig.folder / "machine-1").exists()


@pytest.mark.parametrize(
    ("script", "reason", "said"), [("exit", "user_error", "no module named torch"), ("killed", "host_fault", "SIGKILL")]
)
def test_a_trainer_that_dies_without_a_word_is_explained(rig, script, reason, said):
    rig.start(environment={"SCRIPT": script})
    outcome = rig.finish()
    assert (outcome.reason, said in outcome.evidence) == (reason, True)


@pytest.mark.parametrize(
    ("logged", "had_nothing_to_learn"),
    [({"frac_reward_zero_std": 1}, True), ({"completions/clipped_ratio": 1}, True), ({"loss": float("inf")}, False)],
    ids=["no spread", "all cut off", "infinite loss"],
)
def test_the_last_heartbeat_says_whether_a_diverged_attempt_had_nothing_to_learn(rig, logged, had_nothing_to_learn):
    rig.start(environment={"SCRIPT": "unhealthy", "LOGGED": json.dumps({"step": 50, "loss": 0} | logged)})
    outcome = rig.finish()
    assert (outcome.reason, outcome.heartbeat.had_nothing_to_learn) == ("diverged", had_nothing_to_learn)
    assert rig.run.heartbeat(1) == outcome.heartbeat


def test_a_trainer_does_not_outlive_its_agent(rig):
    agent = rig.start(ENDLESS)
    rig.training()
    (trainer,) = psutil.Process(agent.pid).children()
    agent.kill()
    assert until(lambda: has_ended(trainer.pid))


def test_secrets_and_terminal_codes_never_reach_the_store(rig):
    rig.start(environment={"MY_KEY": "planted-secret", "SCRIPT": "exit"})
    assert "my key is ***" in rig.finish().evidence
    stored = b"".join(path.read_bytes() for path in rig.folder.rglob("*") if path.is_file())
    assert b"planted" not in stored
    assert b"\x1b" not in stored


IMPATIENT = {"limits": {"stall": "5s"}}


def test_a_trainer_that_lives_without_progress_is_ended_with_its_stack(rig):
    rig.start(environment={"SCRIPT": "hang"}, job=IMPATIENT)
    outcome = rig.finish()
    assert (outcome.reason, rig.steps()[0]) == ("hung", 6)
    assert outcome.evidence.startswith("there was no progress for 5s while training")
    assert "scripted_trainer.py" in outcome.evidence.splitlines()[1]


def test_a_slow_evaluation_is_no_hang(rig):
    rig.start(environment={"SCRIPT": "slow evaluation"}, job=IMPATIENT)
    assert rig.finish().reason == "succeeded"


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("sleep 100", "hung"),
        ("for each in $(seq 40); do head -c 1000000 /dev/zero > download; sleep 0.2; done", "succeeded"),
        ("kill -TERM $PPID; kill -TERM $$", "preempted"),
        ("kill -KILL $$", "host_fault"),
        ("exit 3", "user_error"),
    ],
    ids=["stuck", "silent download", "machine shut down", "killed", "error"],
)
def test_only_a_real_error_in_the_set_up_is_the_users(rig, setup, reason):
    rig.start(job={**IMPATIENT, "setup": setup})
    assert rig.finish().reason == reason


def test_an_agent_that_is_stuck_itself_says_where(rig):
    rig.start(drills=[Drill(step=7, notice=True)])
    rig.finish()
    (rig.folder / "gate").touch()
    rig.start(environment={"GATE": str(rig.folder / "gate")}, job=IMPATIENT)
    outcome = rig.finish()
    assert (outcome.reason, "while restoring" in outcome.evidence, "in with_retries" in outcome.evidence) == (
        "hung",
        True,
        True,
    )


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


def test_a_result_waits_for_room_in_the_store_and_the_user_is_told(rig):
    (rig.folder / "full").write_text("/files/")
    rig.start(environment={"PATIENCE_S": "0.5"}, job=IMPATIENT)
    until(lambda: (beat := rig.run.heartbeat(1)) and beat.phase == "uploading" and "no space left" in beat.unsaved)
    since = utc_now()
    until(lambda: rig.run.heartbeat(1).at > since + timedelta(seconds=7))
    (rig.folder / "full").unlink()
    outcome = rig.finish()
    assert (outcome.reason, outcome.heartbeat.unsaved) == ("succeeded", "")
    assert rig.store.get("attempts/0001/result/files/adapter") == b"done"


def test_it_waits_no_longer_than_its_allowance(rig):
    (rig.folder / "full").write_text("/result/")
    rig.start(allowance=Allowance(ends_at=utc_now() + timedelta(seconds=12)))
    outcome = rig.finish()
    assert (outcome.reason, "the store did not take its work: no space left" in outcome.evidence) == ("budget", True)


def test_a_store_too_full_for_a_heartbeat_does_not_end_a_rented_machine(rig):
    rig.start(150, {"SHORTER_LEASE": "900"}, checks_speed=False)
    rig.training()
    (rig.folder / "full").write_text("attempts/")
    until(lambda: rig.run.heartbeat(1) is None)
    (rig.folder / "full").unlink()
    assert rig.finish().reason == "succeeded"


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
