"""The real command, controller, agent and trainer, on a tiny model."""

import json
import os
import pty
import re
import signal
import subprocess
import threading
from contextlib import suppress

import pytest

import orchestrator
from tests.support.jobs import ROWS, write_job, write_rows
from tests.support.processes import (
    COMMAND,
    controller_of,
    end_processes_of,
    hook,
    machine_processes,
    obey_ctrl_c,
    orchestrate,
    orchestrate_json,
    until,
)
from tests.support.training import REWARDS

pytestmark = pytest.mark.training

LOCAL = ("--set", "resources.providers=local")


def adapter_of(job):
    return (job.parent / "out" / "adapter_model.safetensors").read_bytes()


def history(run):
    return [(each["resumed_from"], each["last_step"], each["end_reason"]) for each in run["attempts"]]


def test_with_notice_no_step_is_lost_and_the_adapter_is_bit_for_bit_the_same(job, uninterrupted, tiny_model, home):
    # Within an epoch, at the end of one, and at the very last step.
    drills = [flag for step in (3, 6, 15) for flag in ("--preempt-at", step)]
    done = orchestrate("launch", job, "--rehearse", *drills, "--json")
    run = json.loads(done.stdout)
    assert history(run) == [(0, 3, "preempted"), (3, 6, "preempted"), (6, 15, "preempted"), (15, 15, "succeeded")]
    assert adapter_of(job) == uninterrupted

    assert [each["id"] for each in run["attempts"][:2]] == [each.id for each in orchestrator.plan(job).candidates[:2]]
    assert len({(each["provider"], each["region"]) for each in run["attempts"]}) == 4
    assert run["rehearsal"]
    assert run["usd"] == pytest.approx(sum(each["usd"] for each in run["attempts"]))
    assert "REHEARSAL" in done.stderr
    assert re.search(r"Peak memory .* GiB for the whole process, on a CPU; the ledger gave", done.stderr)
    assert re.search(r"Held-out loss .*\n +Overlap with the holdout +0 of 3 ", done.stderr)
    assert "\x1b" not in done.stderr
    assert run["eval_loss_after"] < run["eval_loss_before"]
    assert run["tokens_per_second"] > 0
    measured = run["attempts"][0]["readings"]["history"]
    assert (measured["gpu_percent"], measured["host_gib"][0] > 0) == ([], True)
    assert [entry["step"] for entry in orchestrator.metrics("tiny")] == list(range(16))
    assert {each["cleanup"] for each in run["attempts"]} == {"confirmed"}
    assert until(lambda: not controller_of(home))
    assert list((home / "machines").iterdir()) == []

    from peft import AutoPeftModelForCausalLM

    model = AutoPeftModelForCausalLM.from_pretrained(job.parent / "out")
    assert all(weights.any() for name, weights in model.named_parameters() if "lora_B" in name)


def test_without_notice_the_run_resumes_from_the_last_checkpoint_to_the_same_adapter(job, uninterrupted):
    # Before any checkpoint, and in the second epoch.
    run = orchestrate_json("launch", job, *LOCAL, "--kill-at", 2, "--kill-at", 11)
    assert history(run) == [(0, 2, "preempted"), (0, 11, "preempted"), (8, 15, "succeeded")]
    assert adapter_of(job) == uninterrupted
    assert "3 steps must be done again" in " ".join(event["text"] for event in run["events"])
    assert (run["usd"], run["rehearsal"]) == (0, False)
    assert "Receipt: step 8, weights " in " ".join(event["text"] for event in run["events"])
    assert run["attempts"][2]["receipt"]["epoch"] == 2


def test_grpo_with_an_own_reward_is_rehearsed_on_two_processes(tmp_path, tiny_model):
    (tmp_path / "rewards.py").write_text(REWARDS)
    text = "grpo: {rewards: [rewards.py:says_is, exact_match], generations: 8, max_completion_length: 4}\n"
    job = write_job(tmp_path, text + "train: {steps: 6, batch_size: 4}\nresources: {gpu_count: 4}", model=tiny_model)
    run = orchestrate_json("launch", job, "--rehearse", "--preempt-at", 3)
    assert history(run) == [(0, 3, "preempted"), (2, 6, "succeeded")]
    assert [(each["gpu_count"] >= 4, each["gpus_used"]) for each in run["attempts"]] == [(True, 2)] * 2
    assert set(run["scores_after"]) == {"reward", "reward/says_is", "reward/exact_match"}


def test_training_outlives_a_killed_controller_and_the_next_command_picks_it_up(job, uninterrupted, home, monkeypatch):
    (hold := home / "hold").touch()
    hook(monkeypatch, HOLD_WHILE=str(hold))
    run = orchestrate_json("launch", job, *LOCAL, "--detach")
    assert run["state"] == "running"
    (machine,) = (home / "machines").iterdir()
    agent = (machine / "agent.pid").read_text()

    first = controller_of(home)
    first.send_signal(signal.SIGKILL)
    picked_up = orchestrate_json("status", run["id"][:4])
    assert (len(picked_up["attempts"]), controller_of(home) not in {None, first}) == (1, True)
    assert [path.read_text() for path in home.glob("machines/*/agent.pid")] == [agent]

    controller_of(home).send_signal(signal.SIGKILL)
    hold.unlink()
    until((home / "store" / run["id"] / "attempts" / "0001" / "outcome.json").exists)
    assert controller_of(home) is None
    finished = orchestrate_json("status", "tiny")
    assert (finished["state"], history(finished)) == ("succeeded", [(0, 15, "succeeded")])
    assert adapter_of(job) == uninterrupted


def test_a_training_error_fails_once_and_shows_the_real_error(job, home):
    done = orchestrate(
        "launch", job, "--rehearse", "--set", "train.args.model_init_kwargs={experts_implementation: wobbly}", expect=1
    )
    assert re.search("ValueError: .*wobbly", done.stdout)
    run = orchestrate_json("status", "tiny")
    assert (run["state"], history(run)) == ("failed", [(0, 0, "user_error")])
    assert "Traceback" in orchestrate("logs", "tiny").stdout
    assert machine_processes(home) == []


def test_a_run_that_diverges_fails_and_delivers_nothing(job):
    run = orchestrate_json("launch", job, *LOCAL, "--set", "train.learning_rate=1e30", expect=1)
    assert [each["end_reason"] for each in run["attempts"]] == ["diverged"]
    assert not (job.parent / "out").exists()


def test_a_cancelled_run_can_be_fetched_and_resumed(job, tmp_path):
    orchestrate("launch", job, *LOCAL, "--set", "train.steps=100000", "--set", "checkpoint.every=1h", "--detach")
    following = subprocess.Popen([*COMMAND, "logs", "tiny", "-f"], stdout=subprocess.PIPE, text=True)
    until(lambda: orchestrator.status("tiny").step)
    cancelled = orchestrate_json("cancel", "tiny")
    step = cancelled["step"]
    assert (cancelled["state"], cancelled["attempts"][0]["saved_step"]) == ("cancelled", step)
    assert f"step {step}/100000" in following.communicate(timeout=120)[0]

    assert orchestrate_json("fetch", "tiny", "--to", tmp_path / "early")["step"] == step
    assert (tmp_path / "early" / "adapter_config.json").exists()

    assert "can't change" in orchestrate("resume", "tiny", "--set", "lora.rank=8", expect=2).stderr
    job.write_text(job.read_text().replace("rank: 4", "rank: 8"))
    write_rows(job.with_name("rows.jsonl"), ROWS[1:])
    refusal = orchestrate("resume", "tiny", expect=2).stderr
    assert "lora.rank and the data changed since" in refusal
    assert f"start a new run with `orchestrate launch {job} --set resources.providers=local" in refusal
    orchestrate("resume", "tiny", "--set", "train.micro_batch=4", "--detach", "--as-launched")
    until(lambda: orchestrator.status("tiny").step > step)
    second = orchestrate_json("cancel", "tiny", "--now")["attempts"][1]
    assert (second["resumed_from"], second["micro_batch"], second["cleanup"]) == (step, 4, "confirmed")


def test_a_cancel_does_not_first_replace_a_machine_that_was_lost_unwatched(job, home, monkeypatch):
    hook(monkeypatch, HOLD_AT="1")
    orchestrate("launch", job, "--rehearse", "--detach")
    end_processes_of(home)
    run = orchestrate_json("cancel", "tiny")
    assert (run["state"], [each["cleanup"] for each in run["attempts"]]) == ("cancelled", ["confirmed"])


def test_a_terminal_gets_a_live_view_and_ctrl_c_only_detaches(job):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "launch", job, "--rehearse", "--set", "train.steps=100000"]
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    launch = subprocess.Popen(command, **terminal, env=os.environ | {"TERM": "xterm"}, preexec_fn=obey_ctrl_c)
    os.close(theirs)
    screen = b""
    give_up = threading.Timer(240, launch.kill)
    give_up.start()
    with os.fdopen(ours, "rb", buffering=0) as output, suppress(OSError):
        while not (b" left " in screen and b"training on" in screen) and (more := output.read(4096)):
            screen += more
        launch.send_signal(signal.SIGINT)
        while more := output.read(4096):
            screen += more
    give_up.cancel()
    assert launch.wait(60) == 130
    for shown in ("training on aws T4", "\u2501", "/100000", "loss ", "(rehearsal)", "Detached"):
        assert shown in screen.decode()
    assert orchestrator.status("tiny").state == "running"
