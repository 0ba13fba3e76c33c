"""Looking at runs, and ending them. Each of these starts the controller if a run needs one and none is there."""

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.control.clients import Clients
from orchestrator.control.execution import Executed, OnOutput, execute_on
from orchestrator.control.requests import CancelRun
from orchestrator.market.accounts import owner
from orchestrator.reports.filters import read_query
from orchestrator.reports.period import When
from orchestrator.results.delivery import collect_result
from orchestrator.results.logs import LogLine, log_lines
from orchestrator.run.explanation import Explanation
from orchestrator.run.status import RunStatus, status_of, warnings_of_machines
from orchestrator.state import search
from orchestrator.store.records import utc_now
from orchestrator.workflows.pipelines.advice import explain_any_run


class RunList(Frozen):
    """One page of the runs that a search has found."""

    runs: tuple[RunStatus, ...]
    total: int
    """On all pages."""
    page: int
    pages: int
    undeleted: tuple[str, ...]
    """A warning for each machine that should be gone, and may still be billed, whatever the filters."""


def runs() -> list[RunStatus]:
    """Every run, oldest first."""
    now = utc_now()
    return [status_of(run, now) for run in Clients().view().all()]


def search_runs(
    *,
    name: str | None = None,
    state: str | Iterable[str] = (),
    tag: str | Iterable[str] = (),
    model: str | None = None,
    provider: str | None = None,
    since: When = None,
    until: When = None,
    sort: str | None = None,
    page: int = 1,
    limit: int | None = None,
) -> RunList:
    """The runs that pass all these filters, newest first. The arguments are the options of `orchestrate status`."""
    now = utc_now()
    query = read_query(
        now,
        state=state,
        tag=tag,
        since=since,
        until=until,
        page=page,
        limit=limit,
        name=name,
        model=model,
        provider=provider,
        sort=sort,
    )
    database = Clients().view()
    found = search.search_runs(database, query, now)
    return RunList(
        runs=tuple(status_of(run, now) for run in found.items),
        total=found.total,
        page=found.page,
        pages=found.pages,
        undeleted=warnings_of_machines(database.unsettled(), now),
    )


def status(run: str) -> RunStatus:
    """Describe a run. `run` is an id, the start of one, or a job name, as it is for every function here."""
    return status_of(Clients().view().find(run), utc_now())


def why(run: str) -> Explanation:
    """Why the run is where it is, what it has cost, and the command that mends it."""
    database = Clients().view()
    return explain_any_run(database, database.find(run), utc_now())


def watch(run: str) -> Iterator[RunStatus]:
    """The run's status a few times a second, until it is at rest.

    The result of a remote controller's run is then fetched, if this computer has launched it.
    """
    client, found = Clients().find(run)
    for latest in client.follow(found.id):
        awaits_delivery = latest.remote and latest.state == "succeeded" and not (latest.delivered or latest.held_back)
        if awaits_delivery and latest.launched_on == owner():
            latest = collect_result(client.database, latest, Path(latest.output_dir), may_step_aside=True)
        yield status_of(latest, utc_now())


def wait(run: str, timeout_s: float | None = None) -> RunStatus:
    """The run's status once it is at rest. After `timeout_s` it raises `TimeoutError`, and the run goes on."""
    started = time.monotonic()
    for latest in watch(run):
        if not latest.at_rest and timeout_s is not None and time.monotonic() - started > timeout_s:
            raise TimeoutError(f"run {latest.id} is still {latest.phase} after {timeout_s:g} s")
    return latest


def cancel(run: str, *, now: bool = False) -> RunStatus:
    """Have the run save and stop, or with `now` delete its machine at once. This does not wait for either.

    Of a run that has failed, it deletes the machine that limits.hold_on_failure keeps.
    """
    client, found = Clients().find_to_change(run, refreshed=False, only_one_active=True)
    if not found.at_rest or found.attempt_on_hold(utc_now()):
        client.submit(CancelRun.of(found, now=now))
    return status_of(client.database.get(found.id), utc_now())


def execute(
    run: str, command: Sequence[str], *, node: int = 0, timeout_s: float = 600, on_output: OnOutput | None = None
) -> Executed:
    """Run a program with its arguments on the run's machine, in the trainer's environment and folder, and wait for it.

    `on_output` is given `stdout` or `stderr` and the text as it comes. An exit code other than 0 raises nothing.
    `NotExecuted` is raised if the command was not started, or its end is unknown.
    """
    client, found = Clients().find_to_change(run, only_one_active=True)
    return execute_on(client, found, command, node, timeout_s, on_output)


def logs(run: str, *, attempt: int | None = None, follow: bool = False, tail: int | None = None) -> Iterator[LogLine]:
    """What the machines printed, or its last `tail` lines. With `follow` it goes on until the run is at rest."""
    if tail is not None and tail < 0:
        raise BadInput(Mistake(f"{tail} is no count of lines", "give one such as 100", "--tail"))
    client, found = Clients().find(run)
    if attempt is not None and not 1 <= attempt <= len(found.attempts):
        raise BadInput(
            Mistake(f"run {found.id} has no attempt {attempt}", f"it has {len(found.attempts)}", "--attempt")
        )
    looks = client.follow(found.id) if follow else [found]
    yield from log_lines(looks, found.store_url, attempt, follow=follow, tail=tail)
