"""The agent's side of `exec` and of holds."""

import sys
import time
from datetime import timedelta

import pytest

from orchestrator.store import commands
from orchestrator.store.commands import MOST_OUTPUT_BYTES, SIGNER, Command, CommandAddress
from orchestrator.store.folder import FolderStore
from orchestrator.store.records import Allowance, Control, utc_now
from orchestrator.store.run_store import FIRST_TERM
from orchestrator.store.saving import SaveTerms
from tests.support.agent_rig import ENDLESS, IMPATIENT
from tests.support.processes import has_ended, until

SECRET = "correct-horse-battery-staple"
FAILING = {"SCRIPT": "exit"}


def send(rig, *arguments, attempt=None, node=0, timeout_s=60, age=timedelta(0)):
    address = CommandAddress.new(attempt or rig.attempt, node)
    command = Command(arguments=arguments, timeout_s=timeout_s, sent_at=utc_now() - age, sent_by="ada")
    commands.send_command(rig.store, address, command.signed(rig.exec_key, rig.store, address))
    return address


def part(rig, address, number):
    return until(lambda: commands.read_part(rig.store, address, number), 60)


def result(rig, address):
    parts = [part(rig, address, 0)]
    while not parts[-1].end:
        parts.append(part(rig, address, len(parts)))
    return "".join(part.stdout for part in parts), parts[-1].end


def python(program):
    return sys.executable, "-uc", program


def test_a_secret_is_masked_however_its_output_is_cut(rig):
    rig.start(steps=ENDLESS, environment={"MY_KEY": SECRET})
    start = "import os, time; key = os.environ['MY_KEY']; "
    slowly = send(rig, *python(start + "print('a\\n' + key[:9], end=''); time.sleep(1.5); print(key[9:])"))
    coloured = send(rig, *python(start + "print(key[:9] + '\\x1b[31m' + key[9:])"))
    timed_out = send(rig, *python(start + "print(key[:20], end=''); time.sleep(600)"), timeout_s=4)
    at_the_cap = send(rig, *python(start + f"print('.' * {MOST_OUTPUT_BYTES - 20} + key); time.sleep(600)"))
    assert [result(rig, address)[0] for address in (slowly, coloured)] == ["a\n***\n", "***\n"]
    output, end = result(rig, timed_out)
    assert (output, end.ending) == ("***", "time_limit")
    output, end = result(rig, at_the_cap)
    assert (output.lstrip("."), end.ending) == ("***", "output_limit")
    assert not any(SECRET[:9].encode() in rig.store.get(key) for key in rig.store.list("attempts/0001/exec/"))


def test_a_command_runs_once_and_only_on_its_own_machine(rig, tmp_path):
    agent = rig.start(steps=ENDLESS)
    count = tmp_path / "count"
    append = ("sh", "-c", 'echo ran >> "$0"', str(count))
    strangers = [send(rig, *append, node=1), send(rig, *append, attempt=7)]
    assert result(rig, send(rig, *append))[1].exit_code == 0
    assert result(rig, send(rig, *append, age=timedelta(hours=1)))[1].ending == "not_started"
    # The provider restarts the container, and later the run moves on. The first command is still in the store.
    agent.kill()
    rig.boot()
    assert result(rig, send(rig, "true"))[1].exit_code == 0
    rig.start(steps=ENDLESS)
    assert result(rig, send(rig, "true"))[1].exit_code == 0
    assert count.read_text() == "ran\n"
    assert [commands.read_part(rig.store, address, 0) for address in strangers] == [None, None]


def test_a_machine_runs_only_what_its_signer_has_signed_for_it(rig, tmp_path):
    rig.start(steps=ENDLESS)
    mark = tmp_path / "ran"
    touch = Command(arguments=("touch", str(mark)), timeout_s=60, sent_at=utc_now(), sent_by="ada")
    harmless = touch.but(arguments=("true",))
    key, store = rig.exec_key, rig.store
    variants = {
        "unsigned": lambda _: touch,
        "damaged": lambda _: touch.but(signature="é"),
        "another key": lambda address: touch.signed(bytes(32), store, address),
        "changed": lambda address: harmless.signed(key, store, address).but(arguments=touch.arguments),
        "sent before": lambda address: touch.signed(key, store, address._replace(id="0" * 32)),
        "another attempt": lambda address: touch.signed(key, store, address._replace(attempt=2)),
        "another run": lambda address: touch.signed(key, FolderStore(tmp_path / "other"), address),
    }
    addresses = {name: CommandAddress.new(1, 0) for name in variants}
    for name, address in addresses.items():
        commands.send_command(store, address, variants[name](address))
    refused = [name for name, address in addresses.items() if "signature" in result(rig, address)[1].why]
    assert (refused, mark.exists()) == (list(variants), False)
    assert (result(rig, send(rig, *touch.arguments))[1].exit_code, mark.exists()) == (0, True)


def test_a_machine_that_was_given_no_signer_runs_nothing(rig):
    rig.start(steps=ENDLESS, environment={SIGNER: ""})
    assert "signature" in result(rig, send(rig, "true"))[1].why


def test_nothing_of_a_command_outlives_its_withdrawal_or_the_attempt(rig):
    agent = rig.start(steps=ENDLESS)
    program = "import os, signal, time; signal.signal(15, signal.SIG_IGN); os.fork() or os.setsid(); "
    withdrawn, cut_short = (send(rig, *python(program + "print(os.getpid()); time.sleep(600)")) for _ in range(2))
    for address in (withdrawn, cut_short):
        part(rig, address, 1)
    commands.withdraw_command(rig.store, withdrawn, may_be_running=True)
    first_pids, first_end = result(rig, withdrawn)
    agent.terminate()
    second_pids, second_end = result(rig, cut_short)
    assert (first_end.ending, second_end.ending, rig.finish().reason) == ("withdrawn", "machine_ended", "preempted")
    pids = (first_pids + second_pids).split()
    assert len(pids) == 4
    until(lambda: all(has_ended(int(pid)) for pid in pids), 30)


def test_a_busy_command_hides_no_hang_and_is_not_taken_for_one(rig):
    rig.start(job={**IMPATIENT, "command": "sleep 600"}, hold_s=600)
    busy = send(rig, *python("import time\nwhile True: open('/dev/zero', 'rb').read(10**6); time.sleep(0.01)"))
    outcome = until(lambda: rig.run.outcome(1), 50)
    assert (outcome.reason, "<string>" in outcome.evidence) == ("hung", False)
    commands.withdraw_command(rig.store, busy, may_be_running=True)
    assert result(rig, busy)[1].ending == "withdrawn"


def test_a_held_machine_takes_commands_and_ends_itself_with_no_controller(rig):
    agent = rig.start(environment=FAILING, hold_s=5)
    hold = until(lambda: rig.run.outcome(1)).heartbeat.hold
    assert result(rig, send(rig, "echo", "still here"))[0] == "still here\n"
    assert (agent.wait(60), hold.until - timedelta(seconds=0.1) <= utc_now()) == (0, True)


def test_a_hold_ends_with_the_allowance(rig):
    ends_at = utc_now() + timedelta(minutes=5)
    rig.start(environment=FAILING, hold_s=3600, allowance=Allowance(ends_at=ends_at))
    assert until(lambda: rig.run.outcome(1)).heartbeat.hold.until == ends_at


def test_a_hold_ends_once_the_output_of_commands_has_used_up_the_budget(rig):
    now = utc_now()
    agent = rig.start(
        environment=FAILING,
        hold_s=3600,
        started_at=now,
        allowance=Allowance(usd=2, usd_per_hour=1, ends_at=now + timedelta(minutes=119)),
        terms=SaveTerms(transfer_usd_per_gib=1024),
    )
    hold = until(lambda: rig.run.outcome(1)).heartbeat.hold
    assert hold.until > now + timedelta(minutes=59)
    assert result(rig, send(rig, "true"))[1].exit_code == 0
    # At a dollar for each MiB.
    send(rig, *python("print('.' * 2 * 2**20)"))
    assert agent.wait(30) == 0


@pytest.mark.parametrize("how", ["resume", "release", "notice"])
def test_a_hold_is_given_up(rig, how):
    agent = rig.start(environment=FAILING, hold_s=3600)
    until(lambda: rig.run.outcome(1))
    rig.run.announce(Control(current=None))
    assert result(rig, send(rig, "true"))[1].exit_code == 0
    if how == "resume":
        rig.run.announce(Control(current=rig.assignment.but(attempt=2)))
    elif how == "release":
        rig.run.release(1, FIRST_TERM)
    else:
        agent.terminate()
    assert agent.wait(60) == 0


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_a_failure_that_may_be_repaired_is_held_only_once_the_run_is_at_rest(rig, is_confirmed):
    job = {"command": "echo CUDA out of memory; exit 1"}
    agent = rig.start(job=job, environment={"KEEP_S": "3"}, hold_s=3600)
    hold = until(lambda: rig.run.outcome(1)).heartbeat.hold
    if is_confirmed:
        rig.run.announce(Control(current=None))
        time.sleep((hold.unconfirmed_until - utc_now()).total_seconds() + 1)
        assert result(rig, send(rig, "true"))[1].exit_code == 0
    else:
        assert agent.wait(60) == 0


@pytest.mark.parametrize("script", ["", "killed"])
def test_no_machine_is_held_after_a_success_or_a_fault_of_its_own(rig, script):
    rig.start(environment={"SCRIPT": script}, hold_s=3600)
    assert rig.finish().heartbeat.hold is None
