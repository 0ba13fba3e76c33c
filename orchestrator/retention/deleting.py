"""Deletes the files of a run that is marked as removed or as expired.

It may be cut off at any call, and repeated by anyone. The mark is in the database and in the store before the first
delete, and a manifest goes before the files that it names.
"""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.results.delivery import result_prefixes
from orchestrator.results.examples import store_examples
from orchestrator.retention.contents import (
    has_weights_only_in_checkpoints,
    keys_to_expire,
    keys_to_remove,
    manifests_among,
)
from orchestrator.retention.requests import RecordDeletion
from orchestrator.retention.rules import taken_over
from orchestrator.run.run import Run
from orchestrator.state import handover
from orchestrator.store.base import Store, Unlisted
from orchestrator.store.manifests import StoredFolder, is_complete
from orchestrator.store.run_store import DamagedRecord, RunStore, Superseded

KEYS_IN_A_BATCH = 200
BATCHES_AT_ONCE = 8


class Contents(NamedTuple):
    """All that a store is billed for."""

    listed: dict[str, int]
    unlisted: Unlisted

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each key, with those that no listing shows."""
        hidden = self.unlisted.sizes
        return {key: self.listed.get(key, 0) + hidden.get(key, 0) for key in (*self.listed, *hidden)}


class Deleted(NamedTuple):
    """What has come of deleting a run's files."""

    freed_bytes: int
    left_bytes: int
    """What the store has kept of them."""
    unknown: tuple[str, ...]
    """What it may have kept besides, and would not list."""


def read_contents(store: Store) -> Contents:
    """List a store. A folder that someone has deleted is empty."""
    if store.was_deleted():
        return Contents({}, Unlisted({}))
    return Contents(store.list(""), store.unlisted())


def read_own_contents(run: Run, store: Store) -> Contents:
    """List a run's store. Raises `OrchestrateError` unless the files there are that run's, and ours to delete."""
    contents = read_contents(store)
    if not contents.listed:
        return contents
    try:
        stored = handover.stored_run(store)
    except DamagedRecord:
        stored = None
    if not (has_its_own_folder(run) or (stored and stored.id == run.id)):
        raise OrchestrateError(f"{run.store_url} does not hold run {run.id}, so nothing there is deleted.")
    if is_taken_over(run, store):
        raise BadInput(taken_over(run))
    if stored and stored.resumes > run.resumes:
        raise OrchestrateError(
            f"The store says that run {run.id} was resumed since this database last saw it. "
            "If the database is an older copy, move it away and run `orchestrate recover`."
        )
    return contents


def is_taken_over(run: Run, store: Store) -> bool:
    """Ask the store, since no controller notices that of a run which is at rest."""
    try:
        RunStore(store).require_term(run.term)
    except Superseded:
        return True
    return False


def has_its_own_folder(run: Run) -> bool:
    """Whether its store is named after it. One that was taken over from a copy need not be."""
    return run.store_url.partition("?")[0].endswith(f"/{run.id}")


def can_spare_checkpoints(run: Run, store: Store) -> bool:
    """Tell whether a run's result is whole and has its weights. Otherwise its checkpoints may be their only copy."""
    if run.workload.evaluates:
        return True
    if run.job.command and has_weights_only_in_checkpoints(run, store.list("attempts/")):
        return False
    results = [StoredFolder(store, prefix, run.fingerprint) for prefix in result_prefixes(run, store)]
    return bool(results) and all(map(is_complete, results))


def keys_to_delete(run: Run, keys: Collection[str]) -> set[str]:
    """Choose the keys that a run's marks have given up."""
    if run.removed:
        return keys_to_remove(run, keys)
    return keys_to_expire(run, keys) if run.expired else set()


def completion_of(run: Run) -> RecordDeletion:
    return RecordDeletion(run=run.id, mark="removed" if run.removed else "expired")


def delete_files(run: Run, store: Store, seen: Contents | None = None) -> Deleted:
    """Delete what a run's marks have given up. `seen` is an earlier listing, from which the freed bytes count too."""
    if not (run.settled and (run.removed or run.expired)):
        raise ValueError(f"run {run.id} may have a machine, or is not marked")
    contents = read_own_contents(run, store)
    if contents.listed:
        _announce(run, store)
    doomed = keys_to_delete(run, contents.sizes)
    if doomed and not run.removed:
        if not can_spare_checkpoints(run, store):
            raise OrchestrateError(f"The result of run {run.id} is not whole, so its checkpoints and data stay.")
        store_examples(run, store)
    listed = doomed & contents.listed.keys()
    manifests = manifests_among(listed)
    _delete_keys(store, manifests)
    _delete_keys(store, listed - manifests)
    if doomed & contents.unlisted.sizes.keys():
        store.delete_unlisted(doomed & contents.unlisted.sizes.keys())
    if contents.listed:
        handover.remember(completion_of(run).recorded(run), store)

    after = read_contents(store)
    sizes_after = after.sizes
    left = {key: sizes_after[key] for key in keys_to_delete(run, sizes_after)}
    sizes = contents.sizes | (seen.sizes if seen else {})
    gone = (size - left.get(key, 0) for key, size in sizes.items() if key in left or key not in sizes_after)
    return Deleted(max(sum(gone), 0), sum(left.values()), after.unlisted.unknown)


def _announce(run: Run, store: Store) -> None:
    """Put the mark where a computer that takes the run over reads it. One that has done so already is seen."""
    try:
        handover.announce(run, store)
    except Superseded:
        raise BadInput(taken_over(run)) from None


def _delete_keys(store: Store, keys: Collection[str]) -> None:
    """A long run has thousands of chunks of logs, and S3 takes a request for each."""
    ordered = sorted(keys)
    batches = [ordered[start : start + KEYS_IN_A_BATCH] for start in range(0, len(ordered), KEYS_IN_A_BATCH)]
    with ThreadPoolExecutor(BATCHES_AT_ONCE) as pool:
        list(pool.map(store.delete_many, batches))
