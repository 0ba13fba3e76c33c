"""Writes the workflow that runs a schedule on GitHub Actions."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from orchestrator.base.errors import BadInput, Mistake
from orchestrator.base.frozen import Frozen
from orchestrator.base.origin import check_source_url, installed_from_url
from orchestrator.base.wording import listed
from orchestrator.catalog.registry import cloud_names
from orchestrator.job.load import JobFile, load_job
from orchestrator.job.paths import paths_outside
from orchestrator.job.values import option, read_store
from orchestrator.market.accounts import Accounts
from orchestrator.market.facts import provider_class
from orchestrator.market.store_urls import store_url
from orchestrator.store.opening import below
from orchestrator.store.records import utc_now
from orchestrator.submit.store_choice import default_stores, no_store
from orchestrator.workflows.pipelines.preview import pipeline_trains_here
from orchestrator.workflows.schedules.editing import find_schedule
from orchestrator.workflows.schedules.github_actions import HEADER, NOTIFY, SOURCE, Exported, workflow_text
from orchestrator.workflows.schedules.record import Rules
from orchestrator.workflows.schedules.requests import PauseSchedule

INTERVALS = (5, 10, 15, 20, 30, 60)

_AWS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


class Export(Frozen):
    """The workflow file that was written, the repository secrets that it reads, and what is left to do."""

    file: str
    state: str
    """Where in the store its history and its runs' records are kept."""
    secrets: tuple[str, ...]
    todo: tuple[str, ...]


def schedule_export(
    name: str,
    *,
    to: str | os.PathLike[str] | None = None,
    store: str | None = None,
    every_minutes: int = 30,
    source: str | None = None,
) -> Export:
    """Write a workflow that fires the schedule and watches its runs, and pause the schedule here.

    `source` is the address from which pip installs orchestrate. By default it is the one that this copy came from.
    """
    client, schedule = find_schedule(name)
    accounts = Accounts()
    job_file = load_job(schedule.job_file, schedule.overrides)
    if every_minutes not in INTERVALS:
        fix = f"use {listed(map(str, INTERVALS))}"
        raise BadInput(Mistake(f"{every_minutes} does not divide an hour", fix, "--every"))
    stages = job_file.stages or [job_file]
    root = _repository_root(job_file.folder)
    slug = _slug(schedule.name)
    state_store = _choose_state_store(store, job_file, accounts)
    rules = Rules(**{key: getattr(schedule, key) for key in Rules.model_fields})
    exported = Exported(
        rules=rules.but(job_file=Path(schedule.job_file).relative_to(root).as_posix()),
        state=below(state_store, f"schedules/{slug}"),
        settings=_runner_settings(accounts, state_store),
        exported_at=utc_now(),
        trains_here=pipeline_trains_here(job_file, rehearsal=schedule.rehearse),
    )
    secrets = list(dict.fromkeys(name for stage in stages for name in _secrets(stage, state_store, schedule.rehearse)))
    address = check_source_url(source) if source else installed_from_url()
    default_path = root / ".github" / "workflows" / f"orchestrate-{slug}.yml"
    path = Path(os.path.expanduser(to or default_path))  # noqa: PTH111
    _write(path, workflow_text(exported, slug, secrets, address, every_minutes))
    client.submit(PauseSchedule(name=schedule.name, paused=True))

    todo = [f"Commit it to the default branch of a private repository, with {exported.rules.job_file} and its data."]
    for stray in dict.fromkeys(path for stage in stages for path in paths_outside(stage.job, stage.folder, root)):
        todo.append(
            f"The runner will not have {stray}. Put it in the repository, and name it relative to the job file."
        )
    todo.append(
        f"Add the repository secrets that you use: {', '.join(secrets)}. {NOTIFY} holds the digest's Apprise URLs."
    )
    if not address:
        todo.append(f"Set the repository variable {SOURCE} to a git+https address of orchestrate.")
    todo.append(f"It visits {24 * 60 // every_minutes} times a day, and GitHub bills each visit for a minute or more.")
    todo.append(f"The schedule is paused on {client.place}, so that it does not fire twice.")
    if not stages[-1].job.output.hub_repo:
        todo.append("The job has no output.hub_repo, so results stay in the store.")
    return Export(file=str(path), state=exported.state, secrets=tuple(secrets), todo=tuple(todo))


def _repository_root(folder: Path) -> Path:
    """Find the top of the git repository that `folder` is in. Outside of any, that is `folder` itself."""
    return next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)


def _slug(name: str) -> str:
    """Make a name fit for a file or a key. One that has to be changed gets a hash, so that no two collide."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    if plain == name:
        return name
    return f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("-")


def _choose_state_store(named: str | None, source: JobFile, accounts: Accounts) -> str:
    chosen = option("--store", read_store, named) if named else source.job.checkpoint.store
    url = store_url(chosen, source.folder, accounts) if chosen else next(default_stores(accounts), None)
    fix = "pass --store s3://BUCKET/PATH or hf://buckets/NAMESPACE/NAME"
    if url is None:
        raise BadInput(Mistake(no_store().problem, fix))
    if url.startswith("file:"):
        raise BadInput(Mistake("a runner's disk does not last, so the state needs a bucket", fix))
    return url


def _runner_settings(accounts: Accounts, store: str) -> dict[str, Any]:
    """Give the config.yaml of the runner. It has no `notify`, whose URLs are secrets."""
    settings = accounts.settings
    return {
        "store": store.partition("?")[0],
        "s3": dict(parse_qsl(urlsplit(store).query)) or settings.s3.model_dump(),
        "providers": settings.providers,
        "monthly_budget": settings.monthly_budget,
        "digest_at": f"{settings.digest_at:%H:%M}",
        "keep_for": f"{settings.keep_for.total_seconds():.0f}s" if settings.keep_for else "never",
    }


def _secrets(source: JobFile, store: str, rehearse: bool) -> list[str]:
    providers = () if rehearse else source.job.resources.providers or cloud_names()
    names = [key for provider in providers for key in provider_class(provider).secret_variables]
    if any(url.startswith("s3:") for url in (store, source.job.checkpoint.store or "")):
        names += [*_AWS, *(key.replace("AWS_", "ORCHESTRATE_S3_") for key in _AWS)]
    for name in source.job.secrets:
        if name.upper().startswith("GITHUB_"):
            raise BadInput(source.mistake("secrets", f"GitHub allows no secret called {name}", "give it another name"))
    return list(dict.fromkeys([*names, "HF_TOKEN", *source.job.secrets, NOTIFY]))


def _write(path: Path, text: str) -> None:
    try:
        if path.exists() and HEADER not in path.read_text("utf-8", "replace"):
            raise BadInput(Mistake("exists, and was not written by orchestrate", "choose another with --to", str(path)))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise BadInput(Mistake(f"can't be written: {error.strerror}", "choose another with --to", str(path))) from None
