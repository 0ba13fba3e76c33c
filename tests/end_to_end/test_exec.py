"""`exec` and holds, through the real command, controller and agent."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import orchestrator
from orchestrator.control.local_client import LocalClient
from tests.support.jobs import mistakes_of, write_script
from tests.support.processes import (
    COMMAND,
    controller_of,
    has_ended,
    machine_processes,
    obey_ctrl_c,
    orchestrate,
    orchestrate_json,
    until,
)

SECRET = "correct-horse-battery-staple"
SCRIPT = """\
import os, pathlib, sys, time
pathlib.Path("clue.txt").write_text("node " + os.environ.get("NODE_RANK", os.environ.get("PET_NODE_RANK", "0")))
print("ready")
while not os.path.exists("end"):
    time.sleep(0.05)
sys.exit(int(pathlib.Path("end").read_text()))
"""


def launch(folder, *overrides, **keys):
    run = orchestrator.launch(write_script(folder, SCRIPT, **keys), overrides).id
    until(lambda: any(line.text == "ready" for line in orchestrator.logs(run)))
    until(lambda: orchestrator.status(run).phase == "training")
    return run


def end(run, status, node=0):
    orchestrator.execute(run, ["sh", "-c", f"echo {status} > next; mv next end"], node=node)


def test_commands_run_beside_training_as_they_were_typed(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SECRET", SECRET)
    run = launch(tmp_path, secrets=["MY_SECRET"], env={"COLOUR": "green"})
    words = ["a b", "$HOME", "; touch x", "*", "", "--json", "é\n'"]
    done = orchestrate("exec", run, "--", "printf", "[%s]", *words)
    assert (done.stdout, done.stderr) == ("".join(f"[{word}]" for word in words), "")
    done = orchestrate("exec", run, "--", "sh", "-c", "cat clue.txt; echo $COLOUR $MY_SECRET >&2; exit 7", expect=7)
    assert (done.stdout, done.stderr) == ("node 0", "green ***\n")
    assert "command not found" in orchestrate("exec", run, "--", "ls | wc", expect=127).stderr
    assert "--timeout" in orchestrate("exec", run, "--timeout", "1s", "--", "sleep", "600", expect=124).stderr
    assert '"exit_code": 137' in orchestrate("exec", run, "--json", "--", "sh", "-c", "kill -9 $$", expect=137).stdout

    # Each waits for the other.
    meet = "touch $0; until [ -e $1 ]; do sleep 0.1; done; echo $0"
    with ThreadPoolExecutor() as pool:
        both = pool.map(lambda names: orchestrator.execute(run, ["sh", "-c", meet, *names], timeout_s=60), ("ab", "ba"))
    assert [done.stdout for done in both] == ["a\n", "b\n"]

    command = [*COMMAND, "exec", run, "--", "sh", "-c", "echo $$; exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=obey_ctrl_c) as interrupted:
        pid = int(interrupted.stdout.readline())
        interrupted.send_signal(signal.SIGINT)
        assert interrupted.wait(60) == 130
    until(lambda: has_ended(pid), 60)

    for bad, options, problem in (
        ("ls -l", {}, "list"),
        ([], {}, "no command"),
        (["echo", "a\0"], {}, "not text"),
        (["curl", f"-HAuthorization: {SECRET}"], {}, "secret"),
        (["ls"], {"node": 1}, "no node 1"),
        (["ls"], {"timeout_s": 0}, "time limit"),
    ):
        assert problem in mistakes_of(orchestrator.execute, run, bad, **options)[0].problem

    end(run, 0)
    assert [attempt.end_reason for attempt in orchestrator.wait(run).attempts] == ["succeeded"]
    assert "its machine is gone" in orchestrate("exec", run, "--", "ls", expect=125).stderr
    LocalClient().database.update(run, lambda stored: stored.but(takes_renewals=False))
    with pytest.raises(orchestrator.NotExecuted, match="earlier release"):
        orchestrator.execute(run, ["ls"])


def test_every_node_of_a_failed_run_is_held_until_a_resume_or_a_cancel(tmp_path, home):
    run = launch(tmp_path, "limits.hold_on_failure=1h", resources={"providers": "local", "nodes": 2})
    until(lambda: orchestrator.execute(run, ["ls", "clue.txt"], node=1).exit_code == 0)
    end(run, 3, node=1)
    failed = orchestrator.wait(run)
    assert (failed.state, failed.hold.attempt) == ("failed", 1)
    for words in (["status"], ["status", run], ["why", run]):
        assert f"The machine of run {run} is held until" in orchestrate(*words).stdout
    assert [machine.verdict for machine in orchestrator.gc(delete=True).machines] == ["in_use"]
    assert [orchestrator.execute(run, ["cat", "clue.txt"], node=node).stdout for node in (0, 1)] == ["node 0", "node 1"]

    held = set(machine_processes(home))
    orchestrator.resume(run)
    until(lambda: orchestrator.status(run).phase == "training")
    assert not held & set(machine_processes(home))
    end(run, 3)
    assert orchestrator.wait(run).hold.attempt == 2
    cancelled = orchestrate_json("cancel", run)
    assert (cancelled["state"], cancelled["hold"], cancelled["attempts"][1]["cleanup"]) == ("failed", None, "confirmed")
    assert not machine_processes(home)


def test_a_rehearsals_machine_is_held_after_a_failed_setup_and_ends_itself_with_no_controller(tmp_path, home):
    job = write_script(tmp_path, "", setup="touch clue.txt; false", resources={}, limits={"hold_on_failure": "8s"})
    run = orchestrator.wait(orchestrator.launch(job, rehearse=True).id)
    assert run.hold.usd_per_hour > 0
    assert (
        orchestrator.execute(run.id, ["python", "-c", "import os; print(os.path.exists('clue.txt'))"]).stdout
        == "True\n"
    )
    controller_of(home).kill()
    until(lambda: not machine_processes(home), 60)
    assert orchestrator.wait(run.id).hold_usd == pytest.approx(run.hold.usd_per_hour * 8 / 3600, rel=0.2)
