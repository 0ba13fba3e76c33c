"""Stores by URL. Each client library is imported only if its kind of store is used."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from orchestrator.store.base import Store
from orchestrator.store.folder import FolderStore

STORE_VARIABLES = ("AWS_", "HF_", "ORCHESTRATE_S3_")


def open_store(url: str, environment: Mapping[str, str] = os.environ, clients: dict[Any, Any] | None = None) -> Store:
    """Open the store at a URL.

    Stores that are opened with the same `clients` share them, since a client for each run would take megabytes.
    """
    parts = urlsplit(url)
    if parts.scheme == "file":
        return FolderStore(Path(unquote(parts.path, errors="surrogateescape")))
    if parts.scheme == "s3":
        from orchestrator.store.s3 import S3Store

        return S3Store(url, environment, clients)
    if parts.scheme == "hf":
        from orchestrator.store.hub import HubStore

        return HubStore(url, environment)
    raise ValueError(f"no store is known for {url}")


def variables_of_store(url: str) -> tuple[str, ...]:
    """List the prefixes of the environment variables that open this store."""
    return {"s3": ("AWS_", "ORCHESTRATE_S3_"), "hf": ("HF_",)}.get(urlsplit(url).scheme, ())


def below(url: str, name: str) -> str:
    """Make the URL of the store in a subfolder of another."""
    base, question_mark, query = url.partition("?")
    return f"{base.rstrip('/')}/{name}{question_mark}{query}"


def above(url: str) -> str:
    """Make the URL of the store that another is a subfolder of."""
    base, question_mark, query = url.partition("?")
    return base.rstrip("/").rpartition("/")[0] + question_mark + query


def beside(url: str, name: str) -> str:
    """Make the URL of a store in the same folder as another."""
    return below(above(url), name)
