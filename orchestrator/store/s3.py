"""A store in an S3 bucket, on AWS or on any service that speaks S3.

The URL is s3://BUCKET/PATH, with `region` and `endpoint` in its query so that a machine needs nothing else.
"""

import math
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from orchestrator.store.aws_session import (
    DROP_PARTS,
    aws_client,
    aws_session,
    create_private_bucket,
    error_code,
)
from orchestrator.store.base import PART_BYTES, TOKEN_FILE, NoStoreAccess, Store, StoreUnavailable, Unlisted, Value
from orchestrator.store.s3_tokens import (
    ISSUER,
    LONGEST_TOKEN_S,
    OWN_KEYS,
    attempt_policy,
    federation_token,
    issuer_parameter,
    read_issuer_key,
)
from orchestrator.store.token_file import TokenFile

# With awscrt installed, boto3 would use another client on some instances, which has timeouts of its own.
TRANSFER = TransferConfig(
    multipart_threshold=PART_BYTES,
    multipart_chunksize=PART_BYTES,
    max_concurrency=10,
    preferred_transfer_client="classic",
)
# No byte of a copy passes through here, so its parts can be large, and each is a billed request.
COPY = TransferConfig(
    multipart_threshold=16 * PART_BYTES, multipart_chunksize=16 * PART_BYTES, preferred_transfer_client="classic"
)

# A boto3 session may be used by one thread at a time. Its clients may be shared.
_SESSION_LOCK = threading.RLock()
_FOR_OTHER_SERVICES = {
    "s3": {"addressing_style": "path"},
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
_OTHER_WAYS = (
    f"export {OWN_KEYS}ACCESS_KEY_ID and {OWN_KEYS}SECRET_ACCESS_KEY of a user who can reach only this bucket, "
    "or export HF_TOKEN and use an hf://buckets store"
)
_SET_UP_AN_ISSUER = "run `orchestrate setup aws`, and use its bucket and the policy that it prints"


class S3Store(Store):
    """Keeps each value as an object under one prefix of a bucket."""

    poll_s = 3.0
    slowest_report_s = 30.0

    def __init__(self, url: str, environment: Mapping[str, str], clients: dict[Any, Any] | None = None) -> None:
        self._clients = {} if clients is None else clients
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query))
        self.url = url
        self._bucket = parts.netloc
        self._prefix = f"{parts.path.strip('/')}/".lstrip("/")
        self._region = query.get("region")
        self._endpoint = query.get("endpoint")
        self._environment = environment
        self._has_own_keys = bool(environment.get(f"{OWN_KEYS}ACCESS_KEY_ID"))

    def create(self) -> None:
        with self._access():
            try:
                # The default bucket's name can be guessed, so someone else could have created it first.
                owner = re.fullmatch(r"orchestrate-(\d{12})", self._bucket)
                expected = {"ExpectedBucketOwner": owner[1]} if owner and not self._endpoint else {}
                self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1, **expected)
            except ClientError as error:
                if error_code(error) != "NoSuchBucket":
                    raise
                create_private_bucket(self._client, self._bucket)
                # Not every service has lifecycle rules, and not every user may set them.
                with suppress(ClientError):
                    rules = {"Rules": [DROP_PARTS]}
                    self._client.put_bucket_lifecycle_configuration(Bucket=self._bucket, LifecycleConfiguration=rules)

    def put_many(self, values: Mapping[str, Value]) -> None:
        with self._access():
            for key, value in values.items():
                if isinstance(value, bytes):
                    self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=value)
                else:
                    self._client.upload_file(str(value), self._bucket, self._prefix + key, Config=TRANSFER)

    def get(self, key: str) -> bytes | None:
        with self._access():
            try:
                return bytes(self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"].read())
            except ClientError as error:
                if error_code(error) == "NoSuchKey" or self._is_absent(key):
                    return None
                raise

    def get_file(self, key: str, path: Path) -> bool:
        with self._access():
            try:
                self._client.download_file(self._bucket, self._prefix + key, str(path), Config=TRANSFER)
            except ClientError:
                if self._is_absent(key):
                    return False
                raise
        return True

    def list(self, prefix: str) -> dict[str, int]:
        sizes = {}
        with self._access():
            paginator = self._client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix):
                for entry in page.get("Contents", ()):
                    sizes[entry["Key"].removeprefix(self._prefix)] = entry["Size"]
        return dict(sorted(sizes.items()))

    def delete_many(self, keys: Iterable[str]) -> None:
        # One at a time, because several S3-compatible services reject the checksum of a batch delete.
        with self._access():
            for key in keys:
                reply = self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)
                if reply.get("DeleteMarker"):
                    self._delete_versions(self._prefix + key)

    def unlisted(self) -> Unlisted:
        sizes: Counter[str] = Counter()
        unknown: list[str] = []
        with self._access():
            with _if_possible("earlier versions", unknown):
                for version in self._entries("list_object_versions", "Versions", Prefix=self._prefix):
                    if not version["IsLatest"]:
                        sizes[version["Key"].removeprefix(self._prefix)] += version["Size"]
            with _if_possible("unfinished uploads", unknown):
                for upload in self._uploads():
                    with _if_possible("unfinished uploads", unknown):
                        parts = self._entries("list_parts", "Parts", **upload)
                        sizes[upload["Key"].removeprefix(self._prefix)] += sum(part["Size"] for part in parts)
        return Unlisted(dict(sizes), tuple(dict.fromkeys(unknown)))

    def delete_unlisted(self, keys: Collection[str]) -> None:
        with self._access():
            with _if_possible("unfinished uploads", []):
                for upload in self._uploads():
                    if upload["Key"].removeprefix(self._prefix) in keys:
                        with _if_possible("unfinished uploads", []):
                            self._client.abort_multipart_upload(Bucket=self._bucket, **upload)
            with _if_possible("earlier versions", []):
                for key in keys:
                    self._delete_versions(self._prefix + key)

    def _uploads(self) -> tuple[dict[str, str], ...]:
        """List the uploads in parts that were begun, and neither completed nor given up."""
        uploads = self._entries("list_multipart_uploads", "Uploads", Prefix=self._prefix)
        return tuple({"Key": upload["Key"], "UploadId": upload["UploadId"]} for upload in uploads)

    def _entries(self, operation: str, field: str, **arguments: str) -> Iterator[dict[str, Any]]:
        for page in self._client.get_paginator(operation).paginate(Bucket=self._bucket, **arguments):
            yield from page.get(field, ())

    def can_copy_from(self, source: Store) -> bool:
        return isinstance(source, S3Store) and source._endpoint == self._endpoint

    def copy_from(self, source: Store, keys: Mapping[str, str]) -> None:
        if not (isinstance(source, S3Store) and self.can_copy_from(source)):
            super().copy_from(source, keys)
            return
        with self._access():
            for source_key, key in keys.items():
                original = {"Bucket": source._bucket, "Key": source._prefix + source_key}
                self._client.copy(original, self._bucket, self._prefix + key, SourceClient=source._client, Config=COPY)

    def _delete_versions(self, key: str) -> None:
        """Delete every version of a key, which a versioned bucket has only hidden and goes on billing for."""
        try:
            pages = list(self._client.get_paginator("list_object_versions").paginate(Bucket=self._bucket, Prefix=key))
            # The markers go last, and each kind from its oldest, so that no earlier value ever shows again.
            for kind in ("Versions", "DeleteMarkers"):
                versions = [version for page in pages for version in page.get(kind, ()) if version["Key"] == key]
                for version in reversed(versions):
                    self._client.delete_object(Bucket=self._bucket, Key=key, VersionId=version["VersionId"])
        except ClientError as error:
            # Keys without this right, or a lock on the bucket, are its owner's wish to keep versions.
            if error_code(error) != "AccessDenied":
                raise

    @property
    def grants_one_run(self) -> bool:
        return not self._has_own_keys

    @property
    def longest_grant_s(self) -> float:
        return math.inf if self._has_own_keys else LONGEST_TOKEN_S

    def grant(self, seconds: float, attempt: int) -> dict[str, str]:
        with self._access(), _SESSION_LOCK:
            credentials = self._session.get_credentials()
            keys = credentials.get_frozen_credentials() if credentials else None
        if not keys:
            raise NoStoreAccess(f"there are no keys for s3://{self._bucket}", _OTHER_WAYS)
        if keys.token and self._has_own_keys:
            raise NoStoreAccess(f"the {OWN_KEYS} keys are temporary, and could expire during the run", _OTHER_WAYS)
        if self._endpoint and not self._has_own_keys:
            raise NoStoreAccess(
                "the AWS keys are never sent to a machine, and this endpoint has none of its own", _OTHER_WAYS
            )
        if re.match(r"https?://(localhost|127\.|\[::1])", self._endpoint or ""):
            raise NoStoreAccess(f"a rented machine can't reach {self._endpoint}", "give the store's public address")
        # An endpoint may also come from a variable or from ~/.aws/config, which the machine does not have.
        endpoint = self._client.meta.endpoint_url
        endpoint_variable = {}
        if not self._endpoint and not endpoint.endswith(".amazonaws.com"):
            endpoint_variable["AWS_ENDPOINT_URL_S3"] = endpoint
        if self._has_own_keys:
            return {
                f"{OWN_KEYS}ACCESS_KEY_ID": keys.access_key,
                f"{OWN_KEYS}SECRET_ACCESS_KEY": keys.secret_key,
                **endpoint_variable,
            }
        # The user's own keys can start machines, so they stay here.
        try:
            if keys.token:
                raise NoStoreAccess("your AWS login is temporary, so it can't make a token for a machine")
            return self._own_token(seconds, attempt) | endpoint_variable
        except NoStoreAccess as own:
            try:
                return self.issued_token(seconds, attempt) | endpoint_variable
            except NoStoreAccess as issued:
                raise NoStoreAccess(f"{own.problem}, and {issued.problem}", f"{issued.fix}, or {_OTHER_WAYS}") from None

    def _own_token(self, seconds: float, attempt: int) -> dict[str, str]:
        """Get a token with the user's own keys."""
        with self._access(), _refusing("your AWS user may not call sts:GetFederationToken", "AccessDenied"):
            sts = self._shared_client("sts", self._environment.get("AWS_ENDPOINT_URL"))
            return federation_token(sts, attempt_policy(self._bucket, self._prefix, attempt), seconds)

    def issued_token(self, seconds: float, attempt: int) -> dict[str, str]:
        """Get a token with the key of the bucket's issuer, which is read each time and never kept."""
        endpoint = self._environment.get("AWS_ENDPOINT_URL")
        no_issuer = f"no user issues tokens for s3://{self._bucket}"
        unreadable = f"you may not read the key {issuer_parameter(self._bucket)} in SSM, in the bucket's region"
        with (
            self._access(),
            _refusing(no_issuer, "NoSuchBucket"),
            _refusing(unreadable, "AccessDenied", "AccessDeniedException"),
        ):
            region = self._client.get_bucket_location(Bucket=self._bucket).get("LocationConstraint") or "us-east-1"
            with _SESSION_LOCK:
                ssm = aws_client(self._session, "ssm", region, endpoint)
            key = read_issuer_key(ssm, self._bucket)
        if key is None:
            raise NoStoreAccess(no_issuer, _SET_UP_AN_ISSUER)
        if not self._prefix.startswith(key.prefix):
            problem = f"the user {ISSUER} issues tokens only for s3://{self._bucket}/{key.prefix}"
            raise NoStoreAccess(problem, "use a store in that folder")
        # IAM takes some seconds to make a new key known.
        fix = "wait a minute if you have just run `orchestrate setup aws`, or else run it again"
        codes = ("AccessDenied", "InvalidClientTokenId", "SignatureDoesNotMatch")
        with self._access(), _refusing(f"AWS refuses the key of the user {ISSUER}", *codes, fix=fix):
            keys = {"AWS_ACCESS_KEY_ID": key.access_key_id, "AWS_SECRET_ACCESS_KEY": key.secret_access_key}
            session = aws_session({**self._environment, **keys, "AWS_SESSION_TOKEN": ""})
            sts = aws_client(session, "sts", region, endpoint)
            return federation_token(sts, attempt_policy(self._bucket, self._prefix, attempt), seconds)

    def _is_absent(self, key: str) -> bool:
        """Look for a key in a listing. S3 can answer 403 for an absent key and a bare 404 for an absent bucket."""
        listing = self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix + key, MaxKeys=1)
        return all(entry["Key"] != self._prefix + key for entry in listing.get("Contents", ()))

    def _shared_client(self, service: str, endpoint: str | None, **config: Any) -> Any:
        key = (service, self._region, endpoint, bool(self._endpoint))
        if key not in self._clients:
            with _SESSION_LOCK:
                if key not in self._clients:
                    self._clients[key] = aws_client(self._session, service, self._region, endpoint, **config)
        return self._clients[key]

    @property
    def _session(self) -> Any:
        with _SESSION_LOCK:
            if "session" not in self._clients:
                keys_from = OWN_KEYS if self._has_own_keys else "AWS_"
                path = self._environment.get(TOKEN_FILE)
                provider = TokenFile(Path(path)) if path else None
                self._clients["session"] = aws_session(self._environment, keys_from, provider)
            return self._clients["session"]

    @property
    def _client(self) -> Any:
        config = _FOR_OTHER_SERVICES if self._endpoint else {}
        endpoint = self._endpoint or self._environment.get("AWS_ENDPOINT_URL")
        return self._shared_client("s3", endpoint, max_pool_connections=50, **config)

    @contextmanager
    def _access(self) -> Iterator[None]:
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, ResponseParserError) as error:
            raise StoreUnavailable(f"s3://{self._bucket} can't be used: {error}") from error


@contextmanager
def _refusing(problem: str, *codes: str, fix: str = _SET_UP_AN_ISSUER) -> Iterator[None]:
    """Turn AWS's errors with these codes, which no retry mends, into `NoStoreAccess`."""
    try:
        yield
    except ClientError as error:
        if error_code(error) not in codes:
            raise
        raise NoStoreAccess(problem, fix) from None


@contextmanager
def _if_possible(what: str, denied: list[str]) -> Iterator[None]:
    """Pass over what a service lacks or has just finished. If the login may not ask, add `what` to `denied`."""
    try:
        yield
    except ClientError as error:
        if error_code(error) == "AccessDenied":
            denied.append(what)
        elif error_code(error) not in {"NotImplemented", "NoSuchUpload"}:
            raise
