"""A store in a private Hugging Face bucket: hf://buckets/NAMESPACE/NAME/PATH.

A bucket has no history, so unlike a repository it frees what is deleted and has no limit on commits.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import BucketFile, HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from orchestrator.base.hub_timeout import give_hub_calls_a_timeout
from orchestrator.store.base import NoStoreAccess, Store, StoreUnavailable, Value


def hub_token(environment: Mapping[str, str]) -> str | None:
    """Find the Hub token: HF_TOKEN, or else what `hf auth login` saved."""
    token = environment.get("HF_TOKEN", "").strip()
    if token:
        return token
    from huggingface_hub import get_token

    return get_token()


def hub_api(environment: Mapping[str, str]) -> HfApi:
    """Make a client of the Hub with an environment's endpoint and token."""
    give_hub_calls_a_timeout()
    return HfApi(endpoint=environment.get("HF_ENDPOINT"), token=hub_token(environment) or False)


class HubStore(Store):
    """Keeps each value as a file in a bucket on the Hub."""

    # A free account may make 1,000 calls in five minutes. At this pace one run makes about 100.
    poll_s = 20.0

    def __init__(self, url: str, environment: Mapping[str, str]) -> None:
        namespace, name, *path = url.removeprefix("hf://buckets/").strip("/").split("/")
        self.url = url
        self._bucket = f"{namespace}/{name}"
        self._prefix = "".join(f"{part}/" for part in path)
        self._environment = environment
        self._api = hub_api(environment)
        disable_progress_bars()

    def create(self) -> None:
        with self._access():
            self._api.create_bucket(self._bucket, private=True, exist_ok=True)
            private = self._api.bucket_info(self._bucket).private
        if not private:
            raise StoreUnavailable(
                f"the bucket {self._bucket} is public, and would publish your data", "make it private"
            )

    def put_many(self, values: Mapping[str, Value]) -> None:
        with self._access():
            self._api.batch_bucket_files(
                self._bucket, add=[(value, self._prefix + key) for key, value in values.items()]
            )

    def get(self, key: str) -> bytes | None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "value")
            return path.read_bytes() if self.get_file(key, path) else None

    def get_file(self, key: str, path: Path) -> bool:
        with self._access():
            entries = self._api.get_bucket_paths_info(self._bucket, [self._prefix + key])
            found = [entry for entry in entries if entry.type == "file"]
            if found:
                self._api.download_bucket_files(self._bucket, [(found[0], path)], raise_on_missing_files=True)
        return bool(found)

    def list(self, prefix: str) -> dict[str, int]:
        wanted = self._prefix + prefix
        with self._access():
            try:
                # The Hub matches the prefix as text, so `a` also gives `ab/`.
                entries = [*self._api.list_bucket_tree(self._bucket, wanted.rstrip("/"), recursive=True)]
            except RemoteEntryNotFoundError:
                return {}
        files = [entry for entry in entries if isinstance(entry, BucketFile) and entry.path.startswith(wanted)]
        return dict(sorted((file.path.removeprefix(self._prefix), file.size) for file in files))

    def delete_many(self, keys: Iterable[str]) -> None:
        with self._access():
            # Whether a batch fails on a path that is not there is not documented, so none is sent.
            present = self._api.get_bucket_paths_info(self._bucket, [self._prefix + key for key in keys])
            self._api.batch_bucket_files(self._bucket, delete=[file.path for file in present])

    def can_copy_from(self, source: Store) -> bool:
        return isinstance(source, HubStore)

    def copy_from(self, source: Store, keys: Mapping[str, str]) -> None:
        if not isinstance(source, HubStore):
            super().copy_from(source, keys)
            return
        targets = {source._prefix + source_key: self._prefix + key for source_key, key in keys.items()}
        with self._access():
            hashes = {file.path: file.xet_hash for file in self._api.get_bucket_paths_info(source._bucket, targets)}
        missing = targets.keys() - hashes.keys()
        if missing:
            raise StoreUnavailable(f"{min(missing)} is missing from hf://buckets/{source._bucket}")
        copies = [("bucket", source._bucket, hashes[path], target) for path, target in targets.items()]
        with self._access():
            self._api.batch_bucket_files(self._bucket, copy=copies)

    def grant(self, seconds: float, attempt: int) -> dict[str, str]:
        token = hub_token(self._environment)
        fix = "export HF_TOKEN with a token from huggingface.co/settings/tokens that may write"
        if not token:
            raise NoStoreAccess("there is no Hugging Face token", fix)
        # A browser login gives an OAuth token.
        if token.startswith("hf_oauth") or "." in token:
            raise NoStoreAccess("your Hugging Face login is temporary, and could expire during the run", fix)
        variables = {"HF_TOKEN": token}
        if self._environment.get("HF_ENDPOINT"):
            variables["HF_ENDPOINT"] = self._environment["HF_ENDPOINT"]
        return variables

    @contextmanager
    def _access(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The compiled transfer layer raises built-in errors of several kinds.
            message = " ".join(str(error).split())
            raise StoreUnavailable(f"hf://buckets/{self._bucket} can't be used: {message}") from error
