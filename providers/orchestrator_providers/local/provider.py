"""Runs attempts as processes on this computer.

A machine is a folder, and for each node an agent that holds its lock. They are in sessions of their own, so they
outlive the controller.
"""

import io
import os
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import psutil

from orchestrator.base.home import home
from orchestrator.catalog.offer import Offers
from orchestrator.convert.skypilot.names import NODE_IPS
from orchestrator.market.provider import Fault, LaunchRequest, Machine, Provider, ProviderError
from orchestrator.store.commands import SIGNER
from orchestrator.store.opening import open_store
from orchestrator.store.run_store import CODE
from orchestrator_providers.local.this_machine import local_offer, node_addresses
from orchestrator_providers.locks import try_lock

MARKER = "ORCHESTRATE_MACHINE"
"""Set to the machine's folder in the environment of all its processes."""
# A list holds each machine's lock for a moment, which a launch would take for a live agent.
_LOCKING = threading.Lock()


class Local(Provider):
    """Offers this computer, for nothing."""

    variables = ("CUDA_VISIBLE_DEVICES", NODE_IPS)
    poll_s = 0.4
    visible_within_s = 0.0

    def offers(self) -> Offers:
        return Offers(offers=(local_offer(self.account.environment),))

    def bundled_offers(self) -> Offers:
        return self.offers()

    def launch(self, request: LaunchRequest) -> None:
        folder = _machines_folder() / request.name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _LOCKING, (folder / "alive.lock").open("ab") as lock:
                if try_lock(lock) and not (folder / "agent.pid").exists():
                    _start_agent(request, folder, lock)
        except (OSError, zipfile.BadZipFile) as error:
            raise ProviderError(Fault.OUR_BUG, f"the agent could not be started in {folder}: {error}") from error

    def machines(self) -> list[Machine]:
        found = []
        for folder in sorted(_machines_folder().glob("*")):
            with suppress(FileNotFoundError, NotADirectoryError), _LOCKING, (folder / "alive.lock").open("rb") as lock:
                if not try_lock(lock):
                    found.append(Machine(folder.name, "running"))
                elif (folder / "agent.pid").exists():
                    found.append(Machine(folder.name, "ended"))
        return found

    def inspect(self, name: str) -> Machine | None:
        for machine in self.machines():
            if machine.name == name:
                log = (_machines_folder() / name / "agent.log").read_text("utf-8", "replace")
                return replace(machine, log=log)
        return None

    def terminate(self, name: str) -> None:
        folder = _machines_folder() / name
        for process in processes_of(folder):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        # The folder is what shows the machine as alive, so it goes only when the processes have.
        for _ in range(100):
            if not processes_of(folder):
                shutil.rmtree(folder, ignore_errors=True)
                return
            time.sleep(0.05)
        raise ProviderError(Fault.TRANSIENT, "its processes have not ended yet")


def processes_of(folder: Path) -> list[psutil.Process]:
    """Find the live processes that were started for a machine, at any depth."""
    found = []
    for process in psutil.process_iter(["uids"]):
        uids = process.info["uids"]
        if not uids or uids.real != os.getuid():
            continue
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARKER) == str(folder):
                found.append(process)
    return found


def _machines_folder() -> Path:
    return home() / "machines"


def _start_agent(request: LaunchRequest, folder: Path, lock: BinaryIO) -> None:
    # The machine runs the code that was bundled at launch, so an upgrade can't change a run halfway.
    zipped = open_store(request.store_url, request.caller_environment).get(CODE) or b""
    with zipfile.ZipFile(io.BytesIO(zipped)) as code:
        code.extractall(folder / "code")
    environment = {**request.caller_environment, **request.secrets, MARKER: str(folder), SIGNER: request.exec_signer}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(folder / "code"), environment.get("PYTHONPATH"))))
    # nvidia-smi, which chose the GPU, counts them in this order.
    environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    # The other nodes of a real cluster join by themselves. Node 0 comes last, so that its process id stays.
    cluster = node_addresses(environment)
    nodes_here = 1 if cluster else request.nodes
    for node in reversed(range(nodes_here)):
        arguments = [request.store_url, str(request.attempt), str(folder / f"work{node or ''}"), f"--node={node}"]
        if cluster:
            arguments.append(f"--first-node={cluster[0]}")
        with (folder / "agent.log").open("ab") as log:
            agent = subprocess.Popen(
                [sys.executable, "-P", "-m", "orchestrator_training.agent", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                cwd=folder,
                env=environment,
                start_new_session=True,
            )
        (folder / "agent.pid").write_text(str(agent.pid))
        threading.Thread(target=agent.wait, daemon=True).start()
