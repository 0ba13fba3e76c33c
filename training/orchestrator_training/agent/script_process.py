"""A user's own command as a child process.

It may start any tree of processes on any Python, so it is spoken to through files. callback.py is the other end.
"""

import queue
import signal
import threading
import time
from collections.abc import Mapping

from orchestrator.store.records import EndReason
from orchestrator_training.agent.processes import SHELL_SIGNAL_OFFSET, ChildProcess, Log, shell_command
from orchestrator_training.agent.rendezvous import network_variables, torchrun_variables
from orchestrator_training.agent.script_folder import CheckpointFolder
from orchestrator_training.channel import EVENT, AttemptSpec, Ended, Event, Noted, Unsaved

POLL_S = 0.2


class ScriptProcess:
    """Runs the job's `command`, and turns its files and what its callback writes into a trainer's events."""

    def __init__(self, spec: AttemptSpec, environment: Mapping[str, str], log: Log) -> None:
        self.events: queue.Queue[Event] = queue.Queue()
        self._channel = spec.folder / "channel"
        for folder in (self._channel, spec.restored, spec.result):
            folder.mkdir(exist_ok=True)
        (self._channel / "events").write_bytes(b"")
        self._folder = CheckpointFolder(spec)
        self._event_bytes_read = 0
        self.was_signalled = False
        """Whether it was told to stop by SIGTERM, for want of the callback."""
        self._has_callback_stopped = False
        self._status = 0
        self._obstacle = ""
        self._watcher_error: Exception | None = None
        variables = {
            **folder_variables(spec),
            "ORCHESTRATE_CHANNEL": str(self._channel),
            "ORCHESTRATE_SAVE_STEPS": str(spec.assignment.every.steps or 0),
            "ORCHESTRATE_PAUSE_AT": str(spec.pause_at or 0),
        }
        # With the trap, the shell waits for a program that saves on the signal, and then starts no other.
        command = shell_command(f"trap 'exit $?' TERM; {spec.task.job.command}")
        network = network_variables(spec) if spec.assignment.nodes > 1 else {}
        environment = {**network, **environment, **torchrun_variables(spec), **variables}
        self._child = ChildProcess(command, spec.user_code, environment, log)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def exit_status(self) -> int | None:
        if self._watcher.is_alive() or not self.events.empty():
            return None
        if self._watcher_error:
            raise self._watcher_error
        return self._status

    @property
    def unsaved_files(self) -> list[str]:
        """The files of the checkpoint folder that are newer than any checkpoint."""
        return self._folder.unsaved_files

    def ask_to_stop(self) -> None:
        (self._channel / "stop").touch()
        # A script with the callback stops by itself. The signal would end its launcher and its data loaders.
        if not self._has_callback:
            self.was_signalled = True
            self._folder.record_stop_signal()
            self._child.terminate()

    def ask_to_save(self) -> None:
        (self._channel / "save").touch()

    def kill(self) -> None:
        self._child.kill()

    @property
    def _has_callback(self) -> bool:
        return (self._channel / "events").stat().st_size > 0

    def _watch(self) -> None:
        try:
            while self._child.process.poll() is None:
                self._poll()
                time.sleep(POLL_S)
            status = self._child.kill()
            self._poll(status)
            if self.was_signalled and self._folder.has_unproven_save:
                text = f"The command ended with status {status}, so what it saved last may be torn, and is left out."
                self.events.put(Noted(text=text))
        except Exception as error:
            self._watcher_error = error
            return
        was_killed = status == SHELL_SIGNAL_OFFSET + signal.SIGKILL
        self._status = -signal.SIGKILL if was_killed else status
        # A script that saves on the signal and exits with 0 has not finished.
        if self.was_signalled or self._has_callback_stopped:
            self.events.put(Ended(reason=EndReason.PREEMPTED, evidence="the command was told to stop"))
        elif status == 0:
            self.events.put(Ended(reason=EndReason.SUCCEEDED))

    def _poll(self, status: int | None = None) -> None:
        """Queue what has happened since the last poll. `status` is given once the command has exited."""
        # The lines are read first and queued last, so that a step follows the checkpoints that came before it.
        lines = self._read_new_lines()
        if status is None or self._has_callback:
            saved = self._folder.take(trainer_only=self._has_callback)
        else:
            saved = self._folder.take_last(status)
        if saved:
            self.events.put(saved)
        obstacle = self._folder.obstacle if status is None else ""
        if obstacle != self._obstacle:
            self._obstacle = obstacle
            self.events.put(Unsaved(obstacle=obstacle))
        for event in map(EVENT.validate_json, lines):
            if isinstance(event, Ended):
                self._has_callback_stopped = True
            else:
                self.events.put(event)

    def _read_new_lines(self) -> list[bytes]:
        with (self._channel / "events").open("rb") as file:
            file.seek(self._event_bytes_read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._event_bytes_read += sum(map(len, lines))
        return lines


def folder_variables(spec: AttemptSpec) -> dict[str, str]:
    """Name the folders in which a user's own command saves."""
    return {"ORCHESTRATE_CHECKPOINT_DIR": str(spec.restored), "ORCHESTRATE_OUTPUT_DIR": str(spec.result)}
