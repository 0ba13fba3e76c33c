"""The trainer's end of the channel to the agent."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress

from orchestrator_training.channel import SAVE, Event


class AgentConnection:
    """Sends the agent events, and notes what it asks for. The process ends if the agent does."""

    def __init__(self, socket_fd: int) -> None:
        self.stop_asked = False
        self.save_asked = False
        self._socket = socket.socket(fileno=socket_fd)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, event: Event) -> None:
        self._socket.sendall(event.model_dump_json().encode() + b"\n")

    def wait_for_stop(self) -> None:
        """Pause until the agent asks for a stop."""
        while not self.stop_asked:
            time.sleep(0.01)

    def defer_stops(self) -> None:
        """Have SIGTERM only set `stop_asked`, since from here on there are steps to lose."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "stop_asked", True))

    def allow_stops(self) -> None:
        """Have SIGTERM end the process again."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _listen(self) -> None:
        with suppress(OSError):
            while self._socket.recv(1) == SAVE:
                self.save_asked = True
        # Without the agent nothing would be uploaded, and nobody would end this process.
        os._exit(1)
