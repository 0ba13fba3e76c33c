"""Runs the commands of `orchestrate exec` that are meant for this machine, each once, and sends their output."""

import os
import threading
import time
from contextlib import suppress
from functools import partial

from orchestrator.base.masking import Masker
from orchestrator.store import commands
from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.commands import SIGNER, STARTED_WITHIN, Command, CommandAddress, CommandEnd, OutputPart
from orchestrator.store.records import utc_now
from orchestrator.store.run_store import DamagedRecord
from orchestrator_training.agent.exec_process import ExecProcess
from orchestrator_training.agent.preparation import make_environment
from orchestrator_training.agent.reporter import Reporter
from orchestrator_training.agent.retry import with_retries
from orchestrator_training.agent.script_process import folder_variables
from orchestrator_training.channel import AttemptSpec

MOST_AT_ONCE = 8
LAST_WORDS_S = 5.0
"""How long the machine's end waits for the commands that it cuts short to say so."""
CHECK_EVERY_S = 0.05
NOT_EXECUTABLE, NOT_FOUND = 126, 127
"""A shell's exit codes."""
NOT_ENTITLED = "it lacks the signature that the machine was launched for. Run it where the machine was launched"


class Executor:
    """Takes its commands from the listing that the reporter makes anyway, so it costs no request until one comes."""

    def __init__(self, store: Store, spec: AttemptSpec, reporter: Reporter, mask: Masker) -> None:
        self._store = store
        self._spec = spec
        self._reporter = reporter
        self._mask = mask
        self._signer = os.environ.get(SIGNER, "")
        self._environment = make_environment(spec, [])
        self._threads: dict[CommandAddress, threading.Thread] = {}
        self._slots = threading.Semaphore(MOST_AT_ONCE)
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def use_environment(self, environment: dict[str, str]) -> None:
        """Give later commands the trainer's variables, which are known once its packages are installed."""
        self._environment = environment

    def close(self) -> None:
        """Start no more commands, and end those that run."""
        self._closed.set()
        self._watcher.join()
        give_up_at = time.monotonic() + LAST_WORDS_S
        for thread in self._threads.values():
            thread.join(max(give_up_at - time.monotonic(), 0))

    def _wanted(self) -> list[CommandAddress]:
        return commands.commands_among(self._reporter.control_keys, self._spec.assignment.attempt, self._spec.node)

    def _watch(self) -> None:
        while not self._closed.wait(4 * CHECK_EVERY_S):
            for address in self._wanted():
                if address not in self._threads:
                    self._threads[address] = threading.Thread(target=self._serve, args=(address,), daemon=True)
                    self._threads[address].start()

    def _serve(self, address: CommandAddress) -> None:
        with suppress(StoreUnavailable):
            command = with_retries(partial(self._read_if_new, address))
            if command is None:
                return
            recorded = command.but(arguments=tuple(map(self._mask, command.arguments)))
            self._send(address, 0, OutputPart(command=recorded))
            # The store may have taken long over that.
            obstacle = self._obstacle(address, command)
            if obstacle or not self._slots.acquire(blocking=False):
                why = obstacle or f"{MOST_AT_ONCE} other commands are running there"
                self._send(address, 1, OutputPart(end=CommandEnd(ending="not_started", why=why)))
                return
            try:
                self._run(address, command)
            finally:
                self._slots.release()

    def _read_if_new(self, address: CommandAddress) -> Command | None:
        """Read a command, unless it is withdrawn, or was taken before the provider restarted this machine."""
        with suppress(DamagedRecord):
            if commands.read_part(self._store, address, 0) is None:
                return commands.read_command(self._store, address)
        return None

    def _obstacle(self, address: CommandAddress, command: Command) -> str | None:
        if not command.is_signed_by(self._signer, self._store, address):
            return NOT_ENTITLED
        if self._closed.is_set():
            return "the machine is ending"
        if address not in self._wanted():
            return "it was withdrawn"
        if utc_now() - command.sent_at > STARTED_WITHIN:
            return f"it is too old by the machine's clock, which shows {utc_now():%Y-%m-%d %H:%M} UTC"
        return None

    def _run(self, address: CommandAddress, command: Command) -> None:
        spec = self._spec
        environment = self._environment | (folder_variables(spec) if spec.task.job.command else {})
        try:
            spec.user_code.mkdir(parents=True, exist_ok=True)
            process = ExecProcess(address.id, command.arguments, spec.user_code, environment, self._mask)
        except (OSError, ValueError, IndexError) as error:
            self._send(address, 1, self._failure_to_start(command, error))
            return
        # Its limits hold on a thread of their own, since a write to the store can hang.
        ends: list[CommandEnd] = []
        guard = threading.Thread(target=lambda: ends.append(self._guard(address, command, process)), daemon=True)
        guard.start()
        began_at = time.monotonic()
        number = 1
        while True:
            guard.join(commands.pause_s(self._store, time.monotonic() - began_at))
            if ends:
                break
            part = OutputPart(stdout=process.take_lines("stdout"), stderr=process.take_lines("stderr"))
            if part.stdout or part.stderr:
                self._send(address, number, part)
                number += 1
        take = partial(process.take_the_rest, was_cut_off=ends[0].ending != "exited")
        self._send(address, number, OutputPart(stdout=take("stdout"), stderr=take("stderr"), end=ends[0]))

    def _guard(self, address: CommandAddress, command: Command, process: ExecProcess) -> CommandEnd:
        """Wait until a command exits or has to be ended, and leave nothing of it running."""
        stop_at = time.monotonic() + command.timeout_s
        end = None
        while end is None:
            exit_code = process.exit_code()
            if exit_code is not None or process.has_too_much_output:
                end = CommandEnd(ending="exited", exit_code=exit_code)
            elif time.monotonic() > stop_at:
                end = CommandEnd(ending="time_limit")
            elif address not in self._wanted():
                end = CommandEnd(ending="withdrawn")
            elif self._closed.wait(CHECK_EVERY_S):
                end = CommandEnd(ending="machine_ended")
        process.end()
        return CommandEnd(ending="output_limit") if process.has_too_much_output else end

    def _failure_to_start(self, command: Command, error: Exception) -> OutputPart:
        """Answer as a shell does."""
        program = " ".join(command.arguments[:1])
        is_missing = isinstance(error, FileNotFoundError)
        problem = "command not found" if is_missing else getattr(error, "strerror", None) or error
        end = CommandEnd(ending="exited", exit_code=NOT_FOUND if is_missing else NOT_EXECUTABLE)
        return OutputPart(stderr=self._mask(f"{program}: {problem}\n"), end=end)

    def _send(self, address: CommandAddress, number: int, part: OutputPart) -> None:
        with_retries(partial(commands.write_part, self._store, address, number, part))
