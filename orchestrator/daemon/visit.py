"""The visits that an exported workflow makes in place of a controller."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.home import home
from orchestrator.base.wording import counted
from orchestrator.control.local_client import LocalClient
from orchestrator.control.process.credentials import Credentials
from orchestrator.daemon import server
from orchestrator.market.accounts import owner
from orchestrator.market.settings import settings_path
from orchestrator.reports.markdown import as_markdown
from orchestrator.reports.page import Text
from orchestrator.reports.schedule_pages import history_page
from orchestrator.store.opening import below, open_store
from orchestrator.store.records import utc_now
from orchestrator.workflows.schedules.decisions import ON_TIME
from orchestrator.workflows.schedules.github_actions import FORMAT, NOTIFY, VARIABLE, Exported
from orchestrator.workflows.schedules.record import Schedule, Schedules
from orchestrator.workflows.schedules.state_mirror import StateMirror
from orchestrator.workflows.schedules.status import describe_schedule, night_history

NIGHTS_IN_A_SUMMARY = 30


def schedule_visit(*, summary: str | os.PathLike[str] | None = None, say: Callable[[str], None] = print) -> None:
    """What the workflow runs: restore the state from the store, do what is due, and put the state back.

    For its duration, this process has a state folder of its own.
    """
    exported = _read_definition()
    # Repositories share a store, and each may have a schedule called nightly. The id outlasts a new name.
    repository = os.environ.get("GITHUB_REPOSITORY_ID")
    state = below(exported.state, repository) if repository else exported.state
    with _visiting(exported):
        environment = dict(os.environ)
        mirror = StateMirror(open_store(state, environment), home())
        mirror.restore()
        client = LocalClient(say)
        database = client.database
        schedules = Schedules(database)
        now = utc_now()
        earlier = schedules.get(exported.rules.name)
        rules = exported.rules.but(job_file=str(Path(exported.rules.job_file).absolute()))
        claimed_until = earlier.claimed_until if earlier else now - ON_TIME
        schedule = Schedule(
            **dict(rules),
            created_at=earlier.created_at if earlier else now,
            claimed_until=max(claimed_until, exported.exported_at),
        )
        schedules.put(schedule)
        database.secure = lambda: mirror.save(database, owner())
        try:
            # The workflow names its accounts, and its token is a new one at each visit.
            credentials = Credentials(environment, is_only_source=True)
            server.serve("while_needed" if exported.trains_here else "visit", client, credentials)
        finally:
            database.secure()
        if summary:
            _summarise(schedules, schedule, Path(summary))


def _summarise(schedules: Schedules, schedule: Schedule, path: Path) -> None:
    now = utc_now()
    nights = night_history(schedules, schedule, NIGHTS_IN_A_SUMMARY, now)[::-1]
    page = history_page(describe_schedule(schedules, schedule, now), nights)
    older = sum(1 for _ in schedules.nights(schedule.name)) - len(nights)
    if older:
        page.blocks.append(Text(f"This leaves out {counted(older, 'older night')}, which earlier summaries show."))
    with path.open("a", encoding="utf-8") as file:
        file.write(as_markdown(page))


def _read_definition() -> Exported:
    fix = "this command is for the workflow that `orchestrate schedule export` writes"
    try:
        fields = json.loads(os.environ.get(VARIABLE, ""))
        if fields["format"] > FORMAT:
            raise BadInput(Mistake("is from a newer release", "upgrade orchestrate", VARIABLE))
        return Exported.model_validate(fields)
    except (ValueError, LookupError, TypeError):
        raise BadInput(Mistake("does not hold a schedule", fix, VARIABLE)) from None


@contextmanager
def _visiting(exported: Exported) -> Iterator[None]:
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as folder:
        # GitHub gives a secret that was never set as an empty variable.
        os.environ.clear()
        os.environ.update({name: value for name, value in before.items() if value}, ORCHESTRATE_HOME=folder)
        # The first release's export has no keep_for, and its owner's config.yaml may say never.
        settings = {"keep_for": "never"} | exported.settings | {"notify": before.get(NOTIFY, "").split()}
        settings_path().write_text(json.dumps(settings), "utf-8")
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)
