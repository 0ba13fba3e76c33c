"""A store in a folder."""

import io
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from orchestrator.store.base import NoStoreAccess, Store, StoreUnavailable, Unlisted, Value

_PARTIAL = ".partial-"


class FolderStore(Store):
    """Keeps each value in a file, which gets its name only once it is whole."""

    poll_s = 0.5

    def __init__(self, root: Path) -> None:
        self._root = root
        self.url = root.as_uri()

    def create(self) -> None:
        with self._access(must_exist=False):
            self._root.mkdir(parents=True, exist_ok=True)

    def put_many(self, values: Mapping[str, Value]) -> None:
        for key, value in values.items():
            source = io.BytesIO(value) if isinstance(value, bytes) else value.open("rb")
            with source:
                self._write(key, source)

    def get(self, key: str) -> bytes | None:
        with self._access(), suppress(FileNotFoundError):
            return self._path(key).read_bytes()
        return None

    def get_file(self, key: str, path: Path) -> bool:
        with self._access():
            try:
                source = self._path(key).open("rb")
            except FileNotFoundError:
                return False
        with source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        return True

    def list(self, prefix: str) -> dict[str, int]:
        return self._sizes(prefix, of_partial_files=False)

    def unlisted(self) -> Unlisted:
        return Unlisted(self._sizes("", of_partial_files=True))

    def was_deleted(self) -> bool:
        with self._access(must_exist=False):
            return self._root.parent.is_dir() and not os.path.lexists(self._root)

    def _sizes(self, prefix: str, *, of_partial_files: bool) -> dict[str, int]:
        sizes = {}
        with self._access():
            top = self._path(prefix.rstrip("/")) if prefix else self._root
            for folder, _, names in os.walk(top, onerror=_raise_unless_absent):
                paths = [Path(folder, name) for name in names if name.startswith(_PARTIAL) == of_partial_files]
                for path in paths:
                    with suppress(FileNotFoundError):
                        sizes[path.relative_to(self._root).as_posix()] = path.stat().st_size
        return dict(sorted(sizes.items()))

    def delete_many(self, keys: Iterable[str]) -> None:
        for path in map(self._path, keys):
            with self._access():
                path.unlink(missing_ok=True)
            # The folders that are now empty go too.
            for folder in path.relative_to(self._root).parents[:-1]:
                with suppress(OSError):
                    (self._root / folder).rmdir()

    def can_copy_from(self, source: Store) -> bool:
        return isinstance(source, FolderStore)

    def copy_from(self, source: Store, keys: Mapping[str, str]) -> None:
        if not isinstance(source, FolderStore):
            super().copy_from(source, keys)
            return
        with source._access():
            self.put_many({key: source._path(source_key) for source_key, key in keys.items()})

    def grant(self, seconds: float, attempt: int) -> dict[str, str]:
        fix = "remove the setting, or give s3://BUCKET/PATH or hf://buckets/NAMESPACE/NAME"
        raise NoStoreAccess("a rented machine can't reach a folder on this computer", fix)

    def _write(self, key: str, source: BinaryIO) -> None:
        path = self._path(key)
        partial = path.with_name(_PARTIAL + uuid.uuid4().hex)
        with self._access():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as target:
                    shutil.copyfileobj(source, target)
                    target.flush()
                    os.fsync(target.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        if any(part in {"", ".", ".."} for part in key.split("/")):
            raise ValueError(f"{key!r} is not a key")
        return self._root / key

    @contextmanager
    def _access(self, *, must_exist: bool = True) -> Iterator[None]:
        try:
            # With its disk unmounted, the store would otherwise look empty.
            if must_exist:
                self._root.stat()
            yield
        except OSError as error:
            raise StoreUnavailable(f"{self._root} can't be used: {error.strerror}") from error


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
