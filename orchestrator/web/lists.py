"""The dashboard's lists of runs, sweeps and pipelines, and the choices for a name that could mean several."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple, get_args

from orchestrator.base.errors import BadInput
from orchestrator.reports.filters import RUN_STATES, read_count, read_query
from orchestrator.reports.lists import Address, filter_fields, pager, sorting_header
from orchestrator.reports.page import Block, Form, Page, Table, Text
from orchestrator.reports.pipeline_pages import pipelines_table
from orchestrator.reports.run_lists import runs_table, with_boxes
from orchestrator.reports.sweep_pages import sweeps_table
from orchestrator.state.database import Database
from orchestrator.state.query import SORT_KEYS, Entry, Found
from orchestrator.state.references import Ambiguous, Kind
from orchestrator.state.search import run_entries
from orchestrator.workflows.pipelines.record import Pipelines, PipelineState
from orchestrator.workflows.pipelines.workflow import PipelineWorkflow
from orchestrator.workflows.sweeps.record import Sweeps, SweepState
from orchestrator.workflows.sweeps.workflow import SweepWorkflow

_SINGLE_PARAMETERS = ("name", "model", "provider", "since", "until", "sort", "page")
_WORKFLOW_SORT_KEYS = tuple(key for key in SORT_KEYS if key != "cost")


class Refusal(BadInput):
    """Bad input for which there is a better page than its message alone."""

    def __init__(self, error: BadInput, page: Page) -> None:
        super().__init__(error.mistakes)
        self.page = page


class _List(NamedTuple):
    """What tells one list from the others."""

    states: Sequence[str]
    sort_keys: Sequence[str]
    page_size: int
    entries: Callable[[Database, datetime], list[Entry]]
    table: Callable[[Database, Sequence[str], datetime], Table]


def _runs_table(database: Database, ids: Sequence[str], now: datetime) -> Table:
    return runs_table([database.get(run_id) for run_id in ids], now)


def _sweeps_table(database: Database, ids: Sequence[str], now: datetime) -> Table:
    sweeps = [Sweeps(database).get(sweep_id) for sweep_id in ids]
    return sweeps_table(sweeps, [SweepWorkflow(database, sweep).summary(now) for sweep in sweeps])


def _pipelines_table(database: Database, ids: Sequence[str], now: datetime) -> Table:
    pipelines = map(Pipelines(database).get, ids)
    return pipelines_table([PipelineWorkflow(database, pipeline).status(now) for pipeline in pipelines])


_LISTS: dict[Kind, _List] = {
    "run": _List(RUN_STATES, SORT_KEYS, 50, run_entries, _runs_table),
    "sweep": _List(
        get_args(SweepState),
        _WORKFLOW_SORT_KEYS,
        20,
        lambda database, now: Sweeps(database).entries(now),
        _sweeps_table,
    ),
    "pipeline": _List(
        get_args(PipelineState),
        _WORKFLOW_SORT_KEYS,
        20,
        lambda database, now: Pipelines(database).entries(now),
        _pipelines_table,
    ),
}


def list_page(database: Database, kind: Kind, parameters: Mapping[str, str], now: datetime) -> Page:
    """Lay out the page of a list that an address asks for, under the form that made the address."""
    listing = _LISTS[kind]
    address = Address(f"/{kind}s", parameters)
    entries = listing.entries(database, now)
    title = f"{kind}s".capitalize()
    if not entries and not parameters:
        return Page(title, blocks=[Text("There are none yet.")])
    form = Form(address.path, filter_fields(address, entries, listing.states, listing.sort_keys))
    typed: dict[str, Any] = {name: address.one(name) for name in _SINGLE_PARAMETERS}
    typed |= {"state": address.every("state"), "tag": address.every("tag")}
    picked = address.every("run") if kind == "run" else None
    try:
        query = read_query(now, **typed, limit=listing.page_size, states=listing.states, sort_keys=listing.sort_keys)
    except BadInput as error:
        raise Refusal(error, Page(title, blocks=[replace(form, picked=picked), *_in_a_forms_words(error)])) from None
    found = query.select(entries).map(lambda entry: entry.id)
    if not found.total:
        return Page(title, blocks=[replace(form, picked=picked), Text(f"No {kind} passes these filters.")])
    table = listing.table(database, found.items, now)
    table = replace(table, header=sorting_header(table.header, listing.sort_keys, address))
    if picked is not None:
        table = with_boxes(table, picked)
        form = replace(form, picked=[run_id for run_id in picked if run_id not in found.items])
    return Page(title, blocks=[form, *_paged(table, found, kind, address)])


def choices_page(database: Database, error: Ambiguous, address: Address, now: datetime) -> Page:
    """List all that a name or the start of an id could mean, newest first."""
    listing = _LISTS[error.kind]
    found = Found.on_page(error.ids[::-1], read_count("page", address.one("page")) or 1, listing.page_size)
    table = listing.table(database, found.items, now)
    return Page("Which one?", f"{error.mistakes[0].problem}.", _paged(table, found, error.kind, address))


def _paged(table: Table, found: Found[str], noun: str, address: Address) -> list[Block]:
    links = pager(found, noun, address)
    if not found.items:
        return [links]
    return [links, table, links] if found.pages > 1 else [links, table]


def _in_a_forms_words(error: BadInput) -> list[Text]:
    """Name the field, where a command would name its option."""
    return [Text(str(replace(mistake, file=(mistake.file or "").lstrip("-"))), "bad") for mistake in error.mistakes]
