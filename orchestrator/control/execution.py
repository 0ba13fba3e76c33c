"""Runs a command on a run's machine. It goes through the store, so it needs no controller, and none can delay it."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.base.wording import counted, printable, span
from orchestrator.control.client import ControllerClient
from orchestrator.market.accounts import Accounts, person
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.store import commands
from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.commands import MOST_OUTPUT_BYTES, Command, CommandAddress, CommandEnd, OutputPart
from orchestrator.store.records import utc_now

ANSWER_LIMIT_S = 60.0
"""With `ANSWER_POLLS` polls of the store, how long a machine may take to start a command, or to say that it ended."""
ANSWER_POLLS = 3
STATE_EVERY_POLLS = 3
"""A remote controller's state takes several requests to read."""
TIMED_OUT = 124
"""As `timeout` exits."""

log = logging.getLogger(__name__)

OnOutput = Callable[[Literal["stdout", "stderr"], str], None]


class NotExecuted(OrchestrateError):
    """A command was not started on the machine, or it is not known how it ended."""

    exit_code = 125


class Executed(Frozen):
    """What a command has printed on a run's machine, with secrets masked, and how it has ended."""

    run: str
    attempt: int
    node: int
    stdout: str
    stderr: str
    exit_code: int
    """The command's own if it has `exited`, with 128 + N for signal N. 124 after its time limit, and otherwise 125."""
    ending: Literal["exited", "time_limit", "output_limit", "machine_ended"]


def execute_on(
    client: ControllerClient,
    run: Run,
    arguments: Sequence[str],
    node: int,
    timeout_s: float,
    on_output: OnOutput | None,
) -> Executed:
    """Run a command on the machine that the run has now, and wait for it. An interruption ends the command too."""
    accounts = Accounts()
    _check_command(arguments, timeout_s, Masker(accounts.environment, run.job.secrets))
    attempt = _require_a_machine(run)
    if not 0 <= node < attempt.assignment.nodes:
        fix = f"it has {counted(attempt.assignment.nodes, 'node')}, and the first is 0"
        raise BadInput(Mistake(f"run {run.id} has no node {node}", fix, "--node"))
    store = accounts.store(run.store_url)
    address = CommandAddress.new(attempt.number, node)
    command = Command(arguments=tuple(arguments), timeout_s=timeout_s, sent_at=utc_now(), sent_by=person())
    command = command.signed(client.exec_key(), store, address)
    output = {"stdout": "", "stderr": ""}
    end = None
    try:
        commands.send_command(store, address, command)
        for part in _follow(client, run, store, address, timeout_s):
            end = part.end
            for stream in ("stdout", "stderr"):
                # The machine's host is not trusted with this terminal.
                text = printable(getattr(part, stream))
                output[stream] += text
                if text and on_output:
                    on_output(stream, text)
    except StoreUnavailable as error:
        raise NotExecuted(f"It is not known what has become of the command: {error}") from error
    finally:
        _withdraw(store, address, may_be_running=end is None)
    assert end, "the last part has the end"
    if end.ending == "not_started":
        raise NotExecuted(f"The command was not started: {end.why}.")
    if end.ending == "withdrawn":
        raise NotExecuted("The command was ended, because someone has removed it from the store.")
    exit_code = TIMED_OUT if end.ending == "time_limit" else end.exit_code
    return Executed(
        run=run.id,
        attempt=attempt.number,
        node=node,
        **output,
        exit_code=NotExecuted.exit_code if exit_code is None else exit_code,
        ending=end.ending,
    )


def _withdraw(store: Store, address: CommandAddress, *, may_be_running: bool) -> None:
    try:
        commands.withdraw_command(store, address, may_be_running=may_be_running)
    except StoreUnavailable as error:
        if may_be_running:
            log.warning("The command could not be withdrawn, so it may run until its time limit: %s", error)


def _check_command(arguments: Sequence[str], timeout_s: float, mask: Masker) -> None:
    """Raise `BadInput` unless a machine could run this, and a store may hold it."""
    if isinstance(arguments, str) or not all(isinstance(argument, str) for argument in arguments):
        raise BadInput(Mistake("a command is a list of texts", 'write it like ["ls", "-l"]'))
    if not (arguments and arguments[0]):
        raise BadInput(Mistake("no command is given", "write it like orchestrate exec RUN -- nvidia-smi"))
    text = " ".join(arguments)
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise BadInput(Mistake("the command has a character that is not text", "write it in UTF-8, without NUL"))
    if mask.finds_a_secret(text):
        fix = "name the machine's variable in its place, in single quotes: sh -c 'program \"$NAME\"'"
        raise BadInput(Mistake("the command holds a secret, which would be written to the store", fix))
    if not 0 < timeout_s < math.inf:
        raise BadInput(Mistake(f"{timeout_s} is no time limit", "give a number of seconds above 0", "timeout_s"))


def _require_a_machine(run: Run) -> Attempt:
    """Find the attempt whose machine takes commands, or raise `NotExecuted` with the reason why there is none."""
    if run.cause == "adopted":
        raise NotExecuted(f"Another computer has taken run {run.id} over. Run the command there.")
    if not run.takes_commands:
        raise NotExecuted(
            f"Run {run.id} was launched by an earlier release, whose agent takes no commands, and a run keeps its "
            "agent. Launch the job again to use exec."
        )
    attempt = run.latest
    if attempt and attempt.heartbeat and _has_its_machine(attempt):
        return attempt
    if not run.at_rest:
        why = "its machine is still booting" if run.current else "it has no machine at the moment"
        raise NotExecuted(f"Run {run.id} can't take a command yet: {why}. `orchestrate status {run.id} -f` follows it.")
    problem = f"Run {run.id} has ended, and its machine is gone."
    if run.state == "failed" and not run.job.limits.hold_on_failure:
        problem += " To keep a failed machine, launch or resume with --set limits.hold_on_failure=15m."
    raise NotExecuted(problem)


def _has_its_machine(attempt: Attempt) -> bool:
    return attempt.ended_at is None or attempt.is_on_hold(utc_now())


def _follow(
    client: ControllerClient, run: Run, store: Store, address: CommandAddress, timeout_s: float
) -> Iterator[OutputPart]:
    """Yield the parts of a command's output, up to the one with its end. Raises `NotExecuted` if that never comes."""
    patience_s = ANSWER_LIMIT_S + ANSWER_POLLS * store.poll_s
    sent_at = time.monotonic()
    give_up_at = sent_at + patience_s
    state_read_at = sent_at
    is_gone = False
    number = 0
    characters = 0
    while True:
        try:
            part = commands.read_part(store, address, number)
        except StoreUnavailable:
            if is_gone or time.monotonic() > give_up_at:
                raise
            part = None
        if part:
            yield part
            characters += len(part.stdout) + len(part.stderr)
            if part.end:
                return
            if characters > MOST_OUTPUT_BYTES:
                yield OutputPart(end=CommandEnd(ending="output_limit"))
                return
            if number == 0:
                give_up_at = time.monotonic() + timeout_s + patience_s
            number += 1
            continue
        if is_gone:
            why = "" if number else "the machine has ended"
            yield OutputPart(end=CommandEnd(ending="not_started" if why else "machine_ended", why=why))
            return
        if time.monotonic() > give_up_at:
            silence = "has not said how the command ended" if number else f"has not answered in {span(patience_s)}"
            raise NotExecuted(f"The machine {silence}. It may be lost: `orchestrate status {run.id}` tells.")
        if time.monotonic() - state_read_at >= STATE_EVERY_POLLS * store.poll_s:
            state_read_at = time.monotonic()
            client.catch_up()
            is_gone = not _has_its_machine(client.database.get(run.id).attempt(address.attempt))
        time.sleep(commands.pause_s(store, time.monotonic() - sent_at))
