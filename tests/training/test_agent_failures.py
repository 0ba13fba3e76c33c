"""The agent says why a trainer has failed or hung, and keeps its logs."""

import io
import json

import psutil
import pytest

from orchestrator.store.records import Drill
from orchestrator_training.agent.processes import log_lines
from tests.support.agent_rig import ENDLESS, IMPATIENT
from tests.support.processes import has_ended, until


def test_a_kill_leaves_no_outcome_and_keeps_the_logs(rig):
    rig.start(drills=[Drill(step=8, notice=False)])
    assert (rig.finish(), rig.run.heartbeat(1).step, rig.steps()[0]) == (None, 8, 6)
    assert any(line.startswith("step 8/12") for line in rig.log())


def test_the_rest_of_a_very_long_line_is_passed_over_without_being_held():
    class Output(io.StringIO):
        def readline(self, size=-1):
            assert 0 < size <= 2**16
            return super().readline(size)

    lines = []
    log_lines(Output("x" * 10**6 + "\nnext\n"), lines.append).join()
    assert [line[:4] for line in lines] == ["xxxx", "next"]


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
