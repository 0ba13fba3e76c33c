"""Which store a run uses, and which providers can work with it. A pair that can't is found before renting."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from orchestrator.base.errors import BadInput, Mistake, NoOffer
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.catalog.offer import LOCAL
from orchestrator.catalog.registry import cloud_names
from orchestrator.control.process.launch_request import needs_grant
from orchestrator.job.load import JobFile
from orchestrator.job.paths import resolve
from orchestrator.market.accounts import Accounts
from orchestrator.market.settings import settings_path
from orchestrator.store.base import NoGrant, StoreUnavailable

PROBE_S = 2 * 3600
"""Longer than the hour that AWS gives the root user's tokens."""

NO_STORE = Mistake(
    "rented machines need a store for checkpoints, and there is no account for one",
    "export HF_TOKEN with a token that may write, or run `orchestrate setup aws`",
)


@dataclass(frozen=True)
class StoreChoice:
    store_url: str
    providers: tuple[str, ...]
    notes: tuple[str, ...] = ()


def choose_store(source: JobFile, accounts: Accounts, *, rehearsal: bool, pinned_url: str | None = None) -> StoreChoice:
    """`pinned_url` is the store of a run that is being resumed."""
    job = source.job
    wanted = job.resources.providers or tuple(cloud_names())
    own = job.checkpoint.store and store_url(job.checkpoint.store, source.folder, accounts)
    folder = (home() / "store").as_uri()
    if rehearsal:
        if own and not own.startswith("file:"):
            return StoreChoice(
                pinned_url or folder, wanted, ("A rehearsal needs no account, so its store is a folder.",)
            )
        return StoreChoice(pinned_url or own or folder, wanted)
    missing = {name: todo for name, each in accounts.providers(wanted).items() if (todo := each.missing())}
    ready = [name for name in wanted if name not in missing]
    if not ready:
        lines = [f"  {name}: {todo}" for name, todo in missing.items()]
        here = "To train on this machine, add --rehearse or --set resources.providers=local"
        raise NoOffer("\n".join(("None of the job's providers is set up.", *lines, here)))
    if ready == [LOCAL]:
        return StoreChoice(pinned_url or own or folder, (LOCAL,))
    chosen = pinned_url or own
    best: tuple[str, dict[str, NoGrant]] | None = None
    for url in [chosen] if chosen else default_stores(accounts):
        refusals = pair_refusals(url, ready, accounts)
        if best is None or len(refusals) < len(best[1]):
            best = url, refusals
        if not refusals:
            break
    if best is None:
        raise BadInput(NO_STORE)
    url, refusals = best
    if all(name == LOCAL or name in refusals for name in ready):
        why = next(iter(refusals.values()))
        raise BadInput(
            source.mistake("checkpoint.store", why.problem, why.fix) if own else Mistake(why.problem, why.fix)
        )
    notes = (f"{name} is left out: {why}." for name, why in refusals.items())
    return StoreChoice(
        url, tuple(name for name in ready if name not in refusals), (f"The store is {url.partition('?')[0]}.", *notes)
    )


def pair_refusals(url: str, providers: Sequence[str], accounts: Accounts) -> dict[str, NoGrant]:
    """The providers whose machines could not use the store, and why."""
    store = accounts.store(url)
    strangers = [name for name in providers if needs_grant(name, accounts.provider(name), store)]
    try:
        if strangers:
            store.grant(PROBE_S)
    except NoGrant as why:
        return dict.fromkeys(strangers, why)
    except StoreUnavailable as error:
        return dict.fromkeys(strangers, NoGrant(str(error), "`orchestrate doctor` checks your credentials"))
    return {}


def default_stores(accounts: Accounts) -> Iterator[str]:
    """The user's own choice, or else whatever their credentials give, best first."""
    if accounts.settings.store:
        yield store_url(accounts.settings.store, settings_path().parent, accounts)
        return
    offered = [url for each in accounts.providers(cloud_names()).values() if (url := each.own_store())]
    yield from offered
    from orchestrator.store.hub import hub_token

    if hub_token(accounts.environment):
        try:
            yield f"hf://buckets/{hub_user(accounts)}/orchestrate"
        except BadInput:
            if not offered:
                raise
    if not offered:
        yield from _bucket_of_the_aws_account(accounts)


def likely_store(source: JobFile, accounts: Accounts) -> str | None:
    """The one that a launch would use, as far as that is known without asking anyone."""
    if chosen := source.job.checkpoint.store or accounts.settings.store:
        return store_url(chosen, source.folder, accounts) if "://" in chosen else None
    return next(filter(None, (each.own_store() for each in accounts.providers(cloud_names()).values())), None)


def hub_user(accounts: Accounts) -> str:
    from orchestrator.store.hub import hub_api

    try:
        return str(hub_api(accounts.environment).whoami()["name"])
    except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
        said = Masker(accounts.environment)(str(error)).partition("\n")[0]
        fix = "check your connection, or export HF_TOKEN with a token from huggingface.co/settings/tokens"
        raise BadInput(Mistake(f"the Hub did not accept your token: {said}", fix)) from None


def store_url(location: str, folder: Path, accounts: Accounts) -> str:
    """A store as a user writes it, with all that a machine needs to find it."""
    if "://" not in location:
        return resolve(location, folder).as_uri()
    if not location.startswith("s3://"):
        return location.rstrip("/")
    s3, environment = accounts.settings.s3, accounts.environment
    query = {
        "endpoint": s3.endpoint or environment.get("AWS_ENDPOINT_URL_S3"),
        "region": s3.region or environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION"),
    }
    return f"{location}?{urlencode({key: value for key, value in query.items() if value})}".rstrip("?")


def _bucket_of_the_aws_account(accounts: Accounts) -> Iterator[str]:
    from botocore.exceptions import BotoCoreError, ClientError

    from orchestrator.store.aws_session import aws_client, aws_session

    with suppress(BotoCoreError, ClientError):
        session = aws_session(accounts.environment)
        if session.get_credentials():
            sts = aws_client(session, "sts", None, accounts.environment.get("AWS_ENDPOINT_URL"))
            yield store_url(f"s3://orchestrate-{sts.get_caller_identity()['Account']}/runs", home(), accounts)
