"""Hugging Face buckets and model repositories, faked at HfApi because the transfer layer beneath it is compiled.

Every call is bound to the real method's signature first, so a call that the library would reject fails here too.
"""

import inspect
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import httpx2
from huggingface_hub import BucketFile, HfApi
from huggingface_hub.errors import BucketNotFoundError, EntryNotFoundError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import filter_repo_objects

TOKEN = "hf_plantedhubtoken"
METHODS = (
    "whoami",
    "create_bucket",
    "bucket_info",
    "batch_bucket_files",
    "list_bucket_tree",
    "get_bucket_paths_info",
    "download_bucket_files",
    "create_repo",
    "repo_info",
    "upload_folder",
    "list_repo_commits",
)
# HTTP requests that the library makes for each: a write and a download also fetch a transfer token.
REQUESTS = {"batch_bucket_files": 2, "download_bucket_files": 2}


def response(status):
    return httpx2.Response(status, request=httpx2.Request("GET", "http://127.0.0.1/"))


class FakeHub:
    """Buckets are folders, so that several processes can share them."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.requests = 0
        self.down = False

    def install(self, set_attribute=setattr):
        for name in METHODS:
            set_attribute(HfApi, name, self._checked(name, inspect.signature(getattr(HfApi, name))))

    def _checked(self, name, signature):
        def call(*arguments, **options):
            bound = signature.bind(*arguments, **options).arguments
            from huggingface_hub import get_token

            self.requests += REQUESTS.get(name, 1)
            if self.down:
                raise httpx2.ConnectError("no route")
            token = bound.pop("self").token
            if (get_token() if token is None else token) != TOKEN:
                raise HfHubHTTPError("401 Unauthorized", response=response(401))
            return getattr(self, name)(**bound)

        return call

    def whoami(self):
        role = "read" if (self.folder / "read-only").exists() else "write"
        return {"name": "acme", "orgs": [{"name": "lab"}], "auth": {"accessToken": {"role": role}}}

    def create_repo(self, repo_id, private=None, exist_ok=False):
        self.create_bucket(f"models/{repo_id}", private, exist_ok)
        return f"https://hub.invalid/{repo_id}"

    def repo_info(self, repo_id):
        if not (self.folder / "models" / repo_id).is_dir():
            raise RepositoryNotFoundError("404 Repository Not Found", response=response(404))
        return self.bucket_info(f"models/{repo_id}")

    def upload_folder(self, repo_id, folder_path, commit_message=None, delete_patterns=(), ignore_patterns=()):
        if (self.folder / "fatal").exists():
            os._exit(1)
        if (self.folder / "full").exists():
            raise HfHubHTTPError("403 Forbidden: storage limit reached", response=response(403))
        repo = self._bucket(f"models/{repo_id}")
        for path in [path for pattern in delete_patterns for path in repo.glob(pattern)]:
            path.unlink()
        names = [path.relative_to(folder_path).as_posix() for path in Path(folder_path).rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, ignore_patterns=list(ignore_patterns)):
            (repo / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(folder_path, name), repo / name)
        with Path(f"{repo}.commits").open("a") as commits:
            print(commit_message, file=commits)

    def list_repo_commits(self, repo_id):
        self.repo_info(repo_id)
        commits = self.folder / "models" / f"{repo_id}.commits"
        titles = commits.read_text().splitlines() if commits.exists() else []
        return [SimpleNamespace(title=title) for title in reversed(["initial commit", *titles])]

    def create_bucket(self, bucket_id, private=None, exist_ok=False):
        if not (exist_ok and (self.folder / bucket_id).exists()):
            (self.folder / bucket_id).mkdir(parents=True)
            if private:
                (self.folder / f"{bucket_id}.private").touch()

    def bucket_info(self, bucket_id):
        return SimpleNamespace(id=bucket_id, private=Path(f"{self._bucket(bucket_id)}.private").exists())

    def batch_bucket_files(self, bucket_id, add=(), copy=(), delete=()):
        bucket = self._bucket(bucket_id)
        assert all(kind == "bucket" for kind, *_ in copy)
        copied = [
            (self._bucket(source_id) / bytes.fromhex(xet_hash).decode(), key) for _, source_id, xet_hash, key in copy
        ]
        for source, key in (*add, *copied):
            partial = bucket.with_name(f"partial-{id(source)}-{key.replace('/', '-')}")
            partial.write_bytes(source if isinstance(source, bytes) else Path(source).read_bytes())
            (bucket / key).parent.mkdir(parents=True, exist_ok=True)
            partial.replace(bucket / key)
        for key in delete:
            (bucket / key).unlink()

    def list_bucket_tree(self, bucket_id, prefix=None, recursive=None):
        assert recursive
        bucket = self._bucket(bucket_id)
        keys = [path.relative_to(bucket).as_posix() for path in bucket.rglob("*")]
        return self.get_bucket_paths_info(bucket_id, [key for key in keys if key.startswith(prefix or "")])

    def get_bucket_paths_info(self, bucket_id, paths):
        bucket = self._bucket(bucket_id)
        return [
            BucketFile(type="file", path=key, size=(bucket / key).stat().st_size, xetHash=key.encode().hex())
            for key in paths
            if (bucket / key).is_file()
        ]

    def download_bucket_files(self, bucket_id, files, raise_on_missing_files=False):
        for remote, local in files:
            source = self._bucket(bucket_id) / getattr(remote, "path", remote)
            if source.is_file():
                Path(local).write_bytes(source.read_bytes())
            elif raise_on_missing_files:
                raise EntryNotFoundError(str(remote))

    def _bucket(self, bucket_id):
        if not (self.folder / bucket_id).is_dir():
            raise BucketNotFoundError("404 Bucket Not Found", response=response(404))
        return self.folder / bucket_id
