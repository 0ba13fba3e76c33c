"""A user's own command as a child process.

It may start any tree of processes on any Python, so it is spoken to through files. callback.py is the other end.
"""

import queue
import signal
import threading
import time
from collections.abc import Mapping

from orchestrator.store.records import EndReason
from orchestrator_training.agent.preparation import shell_command
from orchestrator_training.agent.processes import SHELL_SIGNAL_OFFSET, ChildProcess, Log
from orchestrator_training.agent.rendezvous import network_variables, torchrun_variables
from orchestrator_training.agent.script_folder import CheckpointFolder
from orchestrator_training.channel import EVENT, AttemptSpec, Ended, Event, Noted, Unsaved

POLL_S = 0.2


class ScriptProcess:
    def __init__(self, spec: AttemptSpec, environment: Mapping[str, str], log: Log) -> None:
        self.events: queue.Queue[Event] = queue.Queue()
        self._channel = spec.folder / "channel"
        for folder in (self._channel, spec.restored, spec.result):
            folder.mkdir(exist_ok=True)
        (self._channel / "events").write_bytes(b"")
        self._folder = CheckpointFolder(spec)
        self._read = 0
        self.signalled = self._stopped = False
        self._status = 0
        self._obstacle = ""
        self._failure: Exception | None = None
        variables = {
            "ORCHESTRATE_CHECKPOINT_DIR": str(spec.restored),
            "ORCHESTRATE_OUTPUT_DIR": str(spec.result),
            "ORCHESTRATE_CHANNEL": str(self._channel),
            "ORCHESTRATE_SAVE_STEPS": str(spec.assignment.every.steps or 0),
            "ORCHESTRATE_PAUSE_AT": str(spec.pause_at or 0),
        }
        # With the trap, the shell waits for a program that saves on the signal, and then starts no other.
        command = shell_command(f"trap 'exit $?' TERM; {spec.task.job.command}")
        network = network_variables(spec) if spec.assignment.nodes > 1 else {}
        self._child = ChildProcess(
            command, spec.user_code, {**network, **environment, **torchrun_variables(spec), **variables}, log
        )
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def exit_status(self) -> int | None:
        if self._watcher.is_alive() or not self.events.empty():
            return None
        if self._failure:
            raise self._failure
        return self._status

    @property
    def untaken(self) -> list[str]:
        """The files of the checkpoint folder that are newer than any checkpoint."""
        return self._folder.untaken

    def ask_to_stop(self) -> None:
        (self._channel / "stop").touch()
        # A script with the callback stops by itself. The signal would end its launcher and its data loaders.
        if not self._has_callback:
            self.signalled = True
            self._folder.note_the_signal()
            self._child.terminate()

    def ask_to_save(self) -> None:
        (self._channel / "save").touch()

    def unpause(self) -> None:
        (self._channel / "carry_on").touch()

    def kill(self) -> None:
        self._child.end()

    @property
    def _has_callback(self) -> bool:
        return (self._channel / "events").stat().st_size > 0

    def _watch(self) -> None:
        try:
            while self._child.process.poll() is None:
                self._look()
                time.sleep(POLL_S)
            status = self._child.end()
            self._look(status)
            if self.signalled and self._folder.has_more:
                text = f"The command ended with status {status}, so what it saved last may be torn, and is left out."
                self.events.put(Noted(text=text))
        except Exception as error:
            self._failure = error
            return
        self._status = -signal.SIGKILL if status == SHELL_SIGNAL_OFFSET + signal.SIGKILL else status
        # A script that saves on the signal and exits with 0 has not finished.
        if self.signalled or self._stopped:
            self.events.put(Ended(reason=EndReason.PREEMPTED, evidence="the command was told to stop"))
        elif status == 0:
            self.events.put(Ended(reason=EndReason.SUCCEEDED))

    def _look(self, status: int | None = None) -> None:
        """A step is reported after the checkpoints that came before it."""
        with (self._channel / "events").open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        folder = self._folder
        is_over = status is not None and not self._has_callback
        if saved := folder.take_the_last(status or 0) if is_over else folder.take(trainer_only=self._has_callback):
            self.events.put(saved)
        if (obstacle := folder.obstacle if status is None else "") != self._obstacle:
            self._obstacle = obstacle
            self.events.put(Unsaved(obstacle=obstacle))
        for event in map(EVENT.validate_json, lines):
            if isinstance(event, Ended):
                self._stopped = True
            else:
                self.events.put(event)
