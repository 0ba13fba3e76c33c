"""Plain files beside the database, for when it is lost: the runs' stores and accounts, pipelines and schedules."""

import hashlib
from collections.abc import Iterable
from pathlib import Path


class Index:
    """What `orchestrate recover` needs to know beside that which the stores hold."""

    def __init__(self, database: Path) -> None:
        self.folder = database.with_suffix(".index")
        self._runs = self.folder / "runs"

    @property
    def is_empty(self) -> bool:
        return not (self.store_urls() or self.schedules())

    def add_store_urls(self, urls: Iterable[str]) -> None:
        self._append(self._runs, urls)

    def store_urls(self) -> list[str]:
        """List the store of each run, oldest first."""
        lines = self._runs.read_text("utf-8", "replace").splitlines() if self._runs.exists() else []
        return list(dict.fromkeys(line for line in lines if "://" in line))

    def put_schedule(self, name: str, document: str) -> None:
        self._replace(self._schedule(name), document)

    def put_pipeline(self, pipeline_id: str, document: str) -> None:
        self._replace(self.folder / f"{pipeline_id}.json", document)

    def pipelines(self) -> list[bytes]:
        return [path.read_bytes() for path in self.folder.glob("pipeline-*.json")]

    def remove_schedule(self, name: str) -> None:
        for suffix in (".json", ".nights"):
            self._schedule(name).with_suffix(suffix).unlink(missing_ok=True)

    def add_night(self, schedule: str, document: str) -> None:
        self._append(self._schedule(schedule).with_suffix(".nights"), [document])

    def nights(self, schedule: str) -> list[bytes]:
        """List every state that a schedule's nights have had, oldest first."""
        path = self._schedule(schedule).with_suffix(".nights")
        return path.read_bytes().splitlines() if path.exists() else []

    def put_binding(self, run_id: str, document: str | None) -> None:
        """Keep the accounts that a run is bound to. None removes them."""
        self.folder.mkdir(exist_ok=True)
        if document:
            (self.folder / f"binding-{run_id}.json").write_text(document, "utf-8")
        else:
            (self.folder / f"binding-{run_id}.json").unlink(missing_ok=True)

    def binding(self, run_id: str) -> bytes:
        path = self.folder / f"binding-{run_id}.json"
        return path.read_bytes() if path.exists() else b""

    def schedules(self) -> list[bytes]:
        return [path.read_bytes() for path in sorted(self.folder.glob("schedule-*.json"))]

    def _replace(self, path: Path, document: str) -> None:
        self.folder.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(document, "utf-8")
        partial.replace(path)

    def _append(self, path: Path, lines: Iterable[str]) -> None:
        self.folder.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write("".join(f"{line}\n" for line in lines))

    def _schedule(self, name: str) -> Path:
        return self.folder / f"schedule-{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
