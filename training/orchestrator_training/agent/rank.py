"""What torchrun starts for each GPU: python rank.py ADDRESS COMMAND...

torchrun passes on no open files, and does not say how a process ended. So this fetches the trainer's channel and output
from the agent at ADDRESS, runs COMMAND with them, and answers with its process id and then its status.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress


def main(address: str, *command: str) -> None:
    # These are meant for the trainer, which gets them too.
    for number in (signal.SIGTERM, signal.SIGABRT):
        signal.signal(number, lambda *_: None)
    agent = socket.socket(socket.AF_UNIX)
    agent.connect(address)
    agent.sendall(f"{os.environ['LOCAL_RANK']}\n".encode())
    _, descriptors, _, _ = socket.recv_fds(agent, 1, 2)
    channel, output = descriptors
    trainer = subprocess.Popen([*command, str(channel)], stdout=output, stderr=output, pass_fds=[channel])
    os.close(channel)
    os.close(output)
    # This thread keeps the process, so that the agent and not torchrun ends the others after a failure.
    threading.Thread(target=_exit_with_agent, args=(agent,)).start()
    agent.sendall(f"{trainer.pid}\n".encode())
    agent.sendall(f"{trainer.wait()}\n".encode())


def _exit_with_agent(agent: socket.socket) -> None:
    """Wait for the agent to hang up, and then kill this process and whatever the trainer has started."""
    with suppress(OSError):
        agent.recv(1)
    # torchrun has made this process the leader of a group.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
