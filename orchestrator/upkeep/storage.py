"""What the stores hold and cost, and freeing what is due to go."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from pydantic import Field

from orchestrator.base.concurrency import gather
from orchestrator.base.errors import OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.masking import Masker
from orchestrator.control.client import ControllerClient
from orchestrator.market.accounts import Accounts
from orchestrator.planning.placement.fees import storage_price
from orchestrator.retention.contents import has_weights_only_in_checkpoints, keys_to_expire, kind_of
from orchestrator.retention.deleting import (
    can_spare_checkpoints,
    completion_of,
    delete_files,
    has_its_own_folder,
    is_taken_over,
    keys_to_delete,
    read_contents,
    read_own_contents,
)
from orchestrator.retention.dependants import Dependant, find_dependants
from orchestrator.retention.expiry import keep_for_of
from orchestrator.retention.requests import ExpireRun
from orchestrator.retention.rules import expires_at, is_due
from orchestrator.run.run import Run, State
from orchestrator.run.status import standing_of
from orchestrator.store.opening import above
from orchestrator.store.records import utc_now

TIME_LIMIT_S = 120
LARGEST_RUNS = 10


class StoredRun(Frozen):
    """What one run has in its store."""

    id: str
    name: str
    state: State
    standing: str
    """As in a run's status."""
    bytes: int
    expires_at: datetime | None
    """From when its checkpoints and data may go by themselves."""


class StoreUsage(Frozen):
    """What one store holds, and what that costs."""

    url: str
    bytes: int
    by_kind: dict[str, int]
    """`leftovers` are earlier versions and unfinished uploads. `other` belongs to no run that is known here."""
    largest: tuple[StoredRun, ...]
    usd_per_month: float | None
    """Null if no price is known."""
    price_source: str | None
    unknown: tuple[str, ...]
    """The kinds of leftovers that this login may not list."""


class Storage(Frozen):
    """The stores of all runs, after whatever was freed."""

    stores: tuple[StoreUsage, ...] = ()
    unread: dict[str, str] = Field(default_factory=dict)
    """The stores that could not be listed, and the runs whose files could not be deleted, with the reasons."""
    due_bytes: int = 0
    """What has expired or was removed, and is still there."""
    freed_bytes: int = 0


class _Owned(NamedTuple):
    """A run, with what its controller knows that bears on its files."""

    run: Run
    client: ControllerClient
    keep_for: timedelta | None
    dependants: list[Dependant]


class _Listing(NamedTuple):
    """A store's contents, with each key under the id of its run."""

    listed: dict[str, dict[str, int]]
    hidden: dict[str, dict[str, int]]
    unknown: tuple[str, ...]

    def sizes(self, run_id: str) -> Counter[str]:
        sizes = Counter(self.listed[run_id])
        sizes.update(self.hidden[run_id])
        return sizes


def survey_stores(
    clients: Sequence[ControllerClient], accounts: Accounts, free: bool | Callable[[int], bool]
) -> Storage:
    """List the stores of these controllers' runs. With `free`, or if it agrees to the bytes, delete what is due."""
    owned = [entry for client in clients for entry in _runs_of(client, accounts)]
    storage, due = _survey(owned, accounts)
    if not (due and (free(storage.due_bytes) if callable(free) else free)):
        return storage
    freed_bytes = 0
    failures = {}
    for entry in due:
        try:
            freed_bytes += _free(entry, accounts)
        except OrchestrateError as error:
            failures[f"run {entry.run.id}"] = Masker(accounts.environment)(str(error))
    storage, _ = _survey([entry for client in clients for entry in _runs_of(client, accounts)], accounts)
    return storage.but(freed_bytes=freed_bytes, unread=storage.unread | failures)


def _runs_of(client: ControllerClient, accounts: Accounts) -> list[_Owned]:
    runs = client.database.all()
    dependants = find_dependants(client.database, runs)
    keep_for = client.keep_for(accounts)
    ours = [run for run in runs if run.cause != "adopted"]
    return [_Owned(run, client, keep_for_of(run, keep_for), dependants[run.id]) for run in ours]


def _survey(owned: list[_Owned], accounts: Accounts) -> tuple[Storage, list[_Owned]]:
    """Describe the stores, and list the runs that have something due."""
    by_store: dict[str, list[_Owned]] = defaultdict(list)
    for entry in owned:
        url = entry.run.store_url
        by_store[above(url) if has_its_own_folder(entry.run) else url].append(entry)
    calls = {url: partial(_examine, url, entries, accounts) for url, entries in by_store.items()}
    stores = []
    unread = {}
    due: list[tuple[_Owned, int]] = []
    for url, answer in gather(calls, TIME_LIMIT_S).items():
        if isinstance(answer, Exception):
            unread[url.partition("?")[0]] = Masker(accounts.environment)(str(answer))
        else:
            stores.append(answer[0])
            due += answer[1]
    storage = Storage(stores=tuple(stores), unread=unread, due_bytes=sum(size for _, size in due))
    return storage, [entry for entry, _ in due]


def _examine(url: str, entries: list[_Owned], accounts: Accounts) -> tuple[StoreUsage, list[tuple[_Owned, int]]]:
    """Describe one store, and pair each of its runs that has something due with the bytes of that."""
    listing = _list(url, [entry.run for entry in entries], accounts)
    due = [(entry, _due_bytes(entry, listing.sizes(entry.run.id), accounts)) for entry in entries]
    return _describe(url, entries, listing), [(entry, size) for entry, size in due if size]


def _list(url: str, runs: list[Run], accounts: Accounts) -> _Listing:
    """List a bucket at once, since requests are billed. Of a folder, only the runs are listed."""
    listed: dict[str, dict[str, int]] = defaultdict(dict)
    hidden: dict[str, dict[str, int]] = defaultdict(dict)
    unknown: tuple[str, ...] = ()
    if url.startswith("file:") or url == runs[0].store_url:
        for run in runs:
            listed[run.id], (hidden[run.id], unknown) = read_contents(accounts.store(run.store_url))
        return _Listing(listed, hidden, unknown)
    contents = read_contents(accounts.store(url))
    for by_run, sizes in ((listed, contents.listed), (hidden, contents.unlisted.sizes)):
        for path, size in sizes.items():
            run_id, _, key = path.partition("/")
            by_run[run_id][key] = size
    return _Listing(listed, hidden, contents.unlisted.unknown)


def _describe(url: str, entries: list[_Owned], listing: _Listing) -> StoreUsage:
    known = {entry.run.id for entry in entries}
    by_kind: Counter[str] = Counter()
    for run_id, sizes in listing.listed.items():
        for key, size in sizes.items():
            by_kind[kind_of(key) if run_id in known else "other"] += size
    by_kind["leftovers"] = sum(sum(sizes.values()) for sizes in listing.hidden.values())
    runs = [
        StoredRun(
            id=run.id,
            name=run.name,
            state=run.state,
            standing=standing_of(run),
            bytes=listing.sizes(run.id).total(),
            expires_at=None if _is_kept(run, dependants, listing) else expires_at(run, keep_for),
        )
        for run, _, keep_for, dependants in entries
        if not (run.removed and run.removed.is_done)
    ]
    price = storage_price(url)
    return StoreUsage(
        url=url.partition("?")[0],
        bytes=by_kind.total(),
        by_kind={kind: size for kind, size in by_kind.most_common() if size},
        largest=tuple(sorted(runs, key=lambda run: -run.bytes)[:LARGEST_RUNS]),
        usd_per_month=price.usd_per_gib_month * by_kind.total() / 2**30 if price else None,
        price_source=price.source if price else None,
        unknown=listing.unknown,
    )


def _is_kept(run: Run, dependants: list[Dependant], listing: _Listing) -> bool:
    is_needed = any(dependant.is_unfinished for dependant in dependants)
    return is_needed or has_weights_only_in_checkpoints(run, listing.listed[run.id])


def _due_bytes(entry: _Owned, sizes: Counter[str], accounts: Accounts) -> int:
    run = entry.run
    if not run.settled:
        return 0
    is_new = is_due(run, entry.dependants, entry.keep_for, utc_now())
    keys = keys_to_expire(run, sizes) if is_new else keys_to_delete(run, sizes)
    store = accounts.store(run.store_url)
    if not keys or is_taken_over(run, store) or not (run.removed or can_spare_checkpoints(run, store)):
        return 0
    return sum(sizes[key] for key in keys)


def _free(entry: _Owned, accounts: Accounts) -> int:
    """Delete what is due of one run, if its controller agrees. Returns the bytes that were freed."""
    run, client, keep_for, _ = entry
    store = accounts.store(run.store_url)
    seen = read_own_contents(run, store)
    if keep_for and not (run.removed or run.expired):
        client.submit(ExpireRun(run=run.id, keep_for=keep_for))
        run = client.database.get(run.id)
    if not (run.removed or run.expired):
        return 0
    deleted = delete_files(run, store, seen)
    client.submit(completion_of(run))
    return deleted.freed_bytes
