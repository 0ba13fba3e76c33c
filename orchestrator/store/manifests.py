"""Folders in the store that are either whole or absent: checkpoints and results."""

import hashlib
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import NamedTuple

from orchestrator.store.base import Store, StoreUnavailable
from orchestrator.store.records import CheckpointRef, FileEntry, Manifest
from orchestrator.store.run_store import DamagedRecord, RunStore, read_record, write_record

MANIFEST = "manifest.json"

_CHECKPOINT_KEY = re.compile(r"attempts/(\d+)/checkpoints/(\d+)/")


class DamagedFolder(Exception):
    """A file is missing, short or changed."""


class StoredFolder(NamedTuple):
    """A place for a folder in a store, and the fingerprint of the run that it belongs to."""

    store: Store
    prefix: str
    fingerprint: str


def upload_folder(store: Store, prefix: str, folder: Path, step: int, fingerprint: str) -> None:
    """Upload all of a folder's files, and then their manifest."""
    upload_files(store, prefix, files_in(folder), step, fingerprint)


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> dict[str, Path]:
    """List a folder's files by name, at any depth. Links are followed, unless they lead back to a folder above."""
    files = {}
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.is_file():
            files[path.name] = path
        elif path.is_dir() and path.resolve() not in above:
            files |= {f"{path.name}/{name}": file for name, file in files_in(path, above).items()}
    return files


def folder_gib(folder: Path) -> float:
    """Add up the sizes of a folder's files."""
    return sum(path.stat().st_size for path in files_in(folder).values()) / 2**30


def upload_files(store: Store, prefix: str, paths: dict[str, Path], step: int, fingerprint: str) -> None:
    """Upload files by name, and write their manifest once the store lists each at its full size."""
    files = {name: describe(path) for name, path in paths.items()}
    store.put_many({f"{prefix}files/{name}": path for name, path in paths.items()})
    _commit(store, prefix, Manifest(step=step, fingerprint=fingerprint, files=files))


def copy_folder(source: StoredFolder, target: StoredFolder, only: Callable[[str], bool] | None = None) -> None:
    """Copy a stored folder, or `only` some of its files, to another run. Raises `DamagedFolder`.

    Sizes are compared here, and hashes by whoever downloads the copy.
    """
    manifest = _read_manifest(*source)
    files = {name: entry for name, entry in manifest.files.items() if only is None or only(name)}
    incomplete = _find_incomplete(source.store, source.prefix, files)
    if incomplete:
        raise DamagedFolder(f"{incomplete} is not what was saved")
    keys = {f"{source.prefix}files/{name}": f"{target.prefix}files/{name}" for name in files}
    target.store.copy_from(source.store, keys)
    _commit(target.store, target.prefix, manifest.but(fingerprint=target.fingerprint, files=files))


def is_complete(folder: StoredFolder) -> bool:
    """Tell whether a stored folder has its manifest, and each of its files at the full size."""
    try:
        manifest = _read_manifest(*folder)
    except DamagedFolder:
        return False
    return _find_incomplete(folder.store, folder.prefix, manifest.files) is None


def _commit(store: Store, prefix: str, manifest: Manifest) -> None:
    incomplete = _find_incomplete(store, prefix, manifest.files)
    if incomplete:
        raise StoreUnavailable(f"{incomplete} did not arrive whole")
    write_record(store, prefix + MANIFEST, manifest)


def _find_incomplete(store: Store, prefix: str, files: dict[str, FileEntry]) -> str | None:
    """Name a file that the store does not list at its full size."""
    sizes = store.list(prefix)
    return next((name for name, entry in files.items() if sizes.get(f"{prefix}files/{name}") != entry.size), None)


def download_folder(store: Store, prefix: str, folder: Path, fingerprint: str) -> Manifest:
    """Download a stored folder. Raises `DamagedFolder` unless every file is what the manifest says."""
    manifest = _read_manifest(store, prefix, fingerprint)
    for name, entry in manifest.files.items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise DamagedFolder(f"{name} lies outside the folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not store.get_file(f"{prefix}files/{name}", path):
            raise DamagedFolder(f"{name} is missing")
        if describe(path) != entry:
            raise DamagedFolder(f"{name} is not what was saved")
    return manifest


def stored_checkpoints(store: Store) -> dict[CheckpointRef, bool]:
    """List every checkpoint that has left files, newest first, and whether its manifest was written."""
    found: dict[CheckpointRef, bool] = {}
    for key in store.list("attempts/"):
        match = _CHECKPOINT_KEY.match(key)
        if match:
            ref = CheckpointRef(attempt=int(match[1]), step=int(match[2]))
            found[ref] = found.get(ref, False) or key == ref.prefix + MANIFEST
    newest_first = sorted(found, key=lambda ref: (ref.step, ref.attempt), reverse=True)
    return {ref: found[ref] for ref in newest_first}


def checkpoints(store: Store) -> tuple[CheckpointRef, ...]:
    """List the checkpoints that have a manifest, newest first. Only a download shows whether one is still whole."""
    return tuple(ref for ref, committed in stored_checkpoints(store).items() if committed)


def prune(run: RunStore, newest: CheckpointRef, damaged: Container[CheckpointRef]) -> None:
    """Delete what is not worth keeping beside `newest`, unless the attempt that saved it has been replaced."""
    stored = stored_checkpoints(run.store)
    control = run.control()
    assignment = control.current_assignment(newest.attempt) if control else None
    if not assignment:
        return
    whole = [ref for ref, committed in stored.items() if committed and ref not in damaged]
    kept = {newest, *whole[: assignment.keep], *assignment.resume[:1]}
    for ref in stored:
        if ref not in kept:
            delete_folder(run.store, ref.prefix)


def delete_folder(store: Store, prefix: str) -> None:
    """Delete a stored folder, its manifest first."""
    # Without its manifest, what an interrupted delete leaves behind is no checkpoint.
    store.delete(prefix + MANIFEST)
    store.delete_many(store.list(prefix))


def _read_manifest(store: Store, prefix: str, fingerprint: str) -> Manifest:
    try:
        manifest = read_record(store, prefix + MANIFEST, Manifest)
    except DamagedRecord:
        raise DamagedFolder("its manifest can't be read") from None
    if manifest is None:
        raise DamagedFolder("its manifest is missing")
    if manifest.fingerprint != fingerprint:
        raise DamagedFolder("it belongs to another job")
    return manifest


def describe(path: Path) -> FileEntry:
    """Make a file's entry for a manifest: its size and its hash."""
    with path.open("rb") as file:
        return FileEntry(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())
