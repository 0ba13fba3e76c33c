"""A launch takes minutes, so it is a process of its own, with a folder that lasts until its cluster is down."""

import json
import os
import shutil
import signal
import sqlite3
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from orchestrator.market.provider import ProviderError
from orchestrator_providers.locks import is_held, try_lock
from orchestrator_providers.skypilot.engine import Engine, state_folder

SETTLE_S = 10
"""After a launch is cut off, a machine that it had just asked for must show up before the cloud is searched."""


class Launch:
    """The launch of one cluster, as its folder records it: the process's lock, id, reply and log."""

    def __init__(self, engine: Engine, cluster: str) -> None:
        self.cluster = cluster
        self._engine = engine
        self._folder = _launches_folder() / cluster

    @classmethod
    def all(cls, engine: Engine, prefix: str) -> list["Launch"]:
        """List the launches whose clusters' names start with `prefix`."""
        clusters = {folder.name for folder in _launches_folder().iterdir()} | _recorded_clusters()
        return [cls(engine, cluster) for cluster in sorted(clusters) if cluster.startswith(prefix)]

    def exists(self) -> bool:
        return self._folder.exists() or self.cluster in _recorded_clusters()

    def begin(self, task: dict[str, Any], node_key: str | None, *, queues: bool) -> None:
        """Start the process that launches the cluster.

        The folder gets its name once the process is there, and the process its task once the folder has its name.
        """
        draft = Path(tempfile.mkdtemp(prefix=".", dir=_launches_folder()))
        if queues:
            (draft / "queues").touch()
        try:
            with (
                (draft / "lock").open("wb") as lock,
                (draft / "reply").open("wb") as reply,
                (draft / "log").open("wb") as log,
            ):
                try_lock(lock)
                process = self._engine.start(reply, log, lock.fileno())
            (draft / "pid").write_text(str(process.pid))
            draft.rename(self._folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        arguments = {"task": task, "name": self.cluster, "node_key": node_key, "scratch": str(self._folder)}
        request = json.dumps({"call": "launch", **arguments}).encode()
        threading.Thread(target=process.wait, daemon=True).start()
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin as pipe:
            pipe.write(request)

    @property
    def is_under_way(self) -> bool:
        return is_held(self._folder / "lock") and not self._read("reply")

    @property
    def queues(self) -> bool:
        """Whether the cluster waits in a queue, at no cost, while the launch is under way."""
        return (self._folder / "queues").exists()

    @property
    def log(self) -> str:
        return self._engine.readable(self._read("log"))

    def failure(self) -> ProviderError | None:
        """Tell why a launch that has ended failed, if it did. Without its folder, only the cluster's state can tell."""
        try:
            self._engine.result_of(self._read("reply"), self.log)
        except ProviderError as error:
            return error if self._folder.exists() else None
        return None

    def cut_off(self) -> None:
        """Kill the launch's process, if it is under way."""
        if self.is_under_way:
            with suppress(ProcessLookupError, ValueError):
                os.killpg(int(self._read("pid")), signal.SIGKILL)
            time.sleep(SETTLE_S)

    def forget(self) -> None:
        """Delete the launch's folder."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read(self, name: str) -> bytes:
        with suppress(FileNotFoundError):
            return (self._folder / name).read_bytes()
        return b""


def _recorded_clusters() -> set[str]:
    """List the clusters that SkyPilot knows of. One whose folder has been lost is still billed."""
    address = f"{(state_folder() / '.sky' / 'state.db').absolute().as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
        return {name for (name,) in database.execute("SELECT name FROM clusters")}
    return set()


def _launches_folder() -> Path:
    folder = state_folder() / "launches"
    folder.mkdir(exist_ok=True)
    return folder
