"""What `rm` asks and has done, and what `gc` has found in the stores."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer
from rich.console import Console

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.wording import counted, dollars, in_bytes, listed
from orchestrator.cli.views.tables import Fact, print_table, print_text
from orchestrator.market.settings import load_settings

if TYPE_CHECKING:
    from orchestrator import Inventory, Removed, RunStatus, RunToRemove, StoreUsage


def review_removal(screen: Console, runs: "Sequence[RunToRemove]", *, ask: bool) -> None:
    """Show what is about to go. With `ask`, this raises unless the user agrees."""
    rows = [(run.id, run.name, run.standing, in_bytes(run.bytes), _what_remains(run)) for run in runs]
    print_table(screen, rows, ("run", "name", "state", "size", "note"), right=[3])
    for problem in dict.fromkeys(problem for run in runs for problem in run.overridden):
        print_text(screen, f"Forced, though {problem}.", "yellow")
    if not ask:
        return
    if not sys.stdin.isatty():
        raise BadInput(Mistake("this deletes files for good, and there is no terminal to ask on", "pass --yes"))
    size = in_bytes(sum(run.bytes for run in runs))
    if not typer.confirm(f"Delete {size} of {counted(len(runs), 'run')} for good, logs included?", err=True):
        raise OrchestrateError("Nothing was removed.")


def _what_remains(run: "RunToRemove") -> str:
    if run.result_at:
        return f"its result stays in {run.result_at}"
    if run.state in {"pending", "running"}:
        return "it is cancelled at once"
    return "" if run.state == "succeeded" else "it can't be resumed afterwards"


def show_removed(screen: Console, removed: "Removed") -> None:
    for run in removed.runs:
        if run.problem:
            print_text(screen, f"The files of run {run.id} are not gone yet: {run.problem}", "yellow")
            print_text(screen, f"`orchestrate rm {run.id}` finishes the work.")
        if run.left_bytes:
            what = f"{in_bytes(run.left_bytes)} of earlier versions or unfinished uploads of run {run.id}"
            print_text(screen, f"The store would not delete {what}, which are still billed.", "yellow")
    _warn_of_unknown(screen, sorted({kind for run in removed.runs for kind in run.unknown}))
    count = counted(sum(not run.problem for run in removed.runs), "run")
    print_text(screen, f"Removed {count}, and freed {in_bytes(removed.freed_bytes)}. Their costs stay in reports.")


def expiry_facts(run: "RunStatus") -> list[Fact]:
    """Say until when a run's checkpoints and data are kept. Only `gc` knows a remote controller's `keep_for`."""
    if run.removed_at or run.evaluates or not run.has_result:
        return []
    if run.expired_at:
        return [Fact("Checkpoints", f"expired on {run.expired_at.astimezone():%Y-%m-%d}, with the data")]
    if run.kept_since is None or run.controller == "remote":
        return []
    try:
        keep_for = load_settings().keep_for
    except BadInput:
        return []
    if keep_for is None:
        return []
    until = (run.kept_since + keep_for).astimezone()
    return [Fact("Checkpoints", f"kept with the data at least until {until:%Y-%m-%d}, by keep_for in config.yaml")]


def confirm_freeing(due_bytes: int) -> bool:
    """Ask whether to delete what is due. Without a terminal to ask on, the answer is no."""
    question = f"{in_bytes(due_bytes)} in the store has expired or was removed. Delete it now?"
    return sys.stdin.isatty() and typer.confirm(question, err=True)


def show_storage(screen: Console, inventory: "Inventory") -> None:
    """Show each store's contents and cost, and what was freed or could be."""
    for store in inventory.stores:
        screen.print()
        _show_store(screen, store)
    for place, reason in inventory.unread.items():
        print_text(screen, f"Left out {place}: {reason}", "yellow")
    if inventory.freed_bytes:
        print_text(screen, f"Freed {in_bytes(inventory.freed_bytes)}.")
    if inventory.due_bytes:
        print_text(screen, f"{in_bytes(inventory.due_bytes)} is due to go. `orchestrate gc --yes` deletes it.")


def _show_store(screen: Console, store: "StoreUsage") -> None:
    holds = f"{store.url} holds {in_bytes(store.bytes)}"
    if store.usd_per_month is not None:
        print_text(screen, f"{holds}, for about {dollars(store.usd_per_month)} a month at {store.price_source}.")
    else:
        print_text(screen, f"{holds}." if store.url.startswith("file:") else f"{holds}. No price is known for it.")
    if store.bytes:
        print_table(screen, [(kind, in_bytes(size)) for kind, size in store.by_kind.items()], right=[1])
    rows = []
    for run in store.largest:
        expires = f"{run.expires_at.astimezone():%Y-%m-%d}" if run.expires_at else ""
        rows.append((run.id, run.name, run.standing, in_bytes(run.bytes), expires))
    if rows:
        screen.print()
        print_table(screen, rows, ("largest runs", "name", "state", "size", "checkpoints and data expire"), right=[3])
    _warn_of_unknown(screen, store.unknown)


def _warn_of_unknown(screen: Console, kinds: Sequence[str]) -> None:
    if kinds:
        print_text(screen, f"This login may not list {listed(kinds)}. Any that the bucket keeps are billed too.", "dim")
