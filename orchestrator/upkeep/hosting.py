"""Having a provider host the remote controller, checking it, and removing it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.frozen import Frozen
from orchestrator.base.wording import counted, listed
from orchestrator.control.process.alerts import variables_in
from orchestrator.control.process.service import configured_environment
from orchestrator.control.remote.client import NoAnswer, RemoteClient
from orchestrator.job.load import read_resources
from orchestrator.market.accounts import Accounts
from orchestrator.market.hosting import ControllerHost, ControllerSettings, HostPlan
from orchestrator.market.provider import Check, Provider
from orchestrator.market.settings import read_settings_text, save_settings, settings_path
from orchestrator.workflows.schedules.record import Schedules

LOOK_EVERY_S = 5

_OF_THIS_COMPUTER = ("AWS_", "ORCHESTRATE_HOME", "ORCHESTRATE_CONFIG", "ORCHESTRATE_CONTROLLER_KEY")
_OTHER_WAY = "or run the controller's container on a computer of your own"
_UP_AGAIN = "mend that, and run `orchestrate controller up {provider}`"


class HostedController(HostPlan):
    """A controller that a provider hosts, or is about to."""

    provider: str
    store: str
    variables: tuple[str, ...]
    """The names of the environment variables that it is given."""
    notes: tuple[str, ...]


class RemovedController(Frozen):
    """A hosted controller that has been removed, or is about to be."""

    provider: str
    store: str
    schedules: tuple[str, ...]
    """They stay in the store, where nothing starts them."""


def controller_up(
    provider: str, *, review: Callable[[HostedController], None] | None = None, say: Callable[[str], None] = print
) -> HostedController:
    """Have a provider host the controller, wait until it answers, and set config.yaml to use it.

    If it is hosted already, it gets this copy of orchestrate and the present settings. `review` is shown what will be
    created, and can raise. `say` is told what is done as it happens.
    """
    accounts = Accounts()
    name = _read_provider(provider, accounts)
    location = accounts.settings.store or _own_store(name, accounts)
    client = RemoteClient(Accounts(settings=replace(accounts.settings, store=location)))
    host = _find_host(name, client.team_store, accounts)
    settings = _gather_settings(accounts)
    host_plan = host.plan(settings)
    notes = _notes_on_taking_over(client) if host_plan.is_new else ()
    variables = tuple(sorted(settings.environment))
    hosted = HostedController(**dict(host_plan), provider=name, store=location, variables=variables, notes=notes)
    if review:
        review(hosted)

    save_settings({"store": location})
    # From here on, `down` finds whatever has been created.
    client.mailbox.set_host(name)
    for step in host.up(_gather_settings(accounts)):
        say(step)
    say("Waiting for the controller to answer, which takes a few minutes.")
    failure = _await_answer(host)
    if failure:
        raise OrchestrateError(
            f"The controller has not answered. {failure}\nIts machine is turned off within the hour.\n"
            f"  fix: {_UP_AGAIN.format(provider=name)}, or remove it with `orchestrate controller down`"
        )
    save_settings({"controller": "remote"})
    return hosted


def controller_down(
    *, review: Callable[[RemovedController], None] | None = None, say: Callable[[str], None] = print
) -> RemovedController:
    """Remove the hosted controller with its key, unless runs need it, and set config.yaml to use this computer's.

    Runs, results and the history stay in the store. `review` is shown what will be removed, and can raise.
    """
    accounts = Accounts()
    client = RemoteClient(accounts) if accounts.settings.store else None
    name = client.mailbox.host() if client else None
    if client is None or name is None:
        fix = "`orchestrate controller up PROVIDER` makes one, and `store` in config.yaml says whose is meant"
        raise BadInput(Mistake("no provider hosts a controller for your store", fix))
    host = _find_host(name, client.team_store, accounts)
    _refuse_while_needed(client)
    schedules = tuple(schedule.name for schedule in Schedules(client.database).all())
    removed = RemovedController(provider=name, store=client.team_store.partition("?")[0], schedules=schedules)
    if review:
        review(removed)
        # A colleague may have launched while the question was open.
        _refuse_while_needed(client)
    for step in host.down():
        say(step)
    save_settings({"controller": "here"})
    client.mailbox.set_host(None)
    return removed


def check_controller(accounts: Accounts) -> Iterator[Check]:
    """Check the remote controller and its host, if config.yaml's store has either. Neither is started."""
    is_used = accounts.settings.controller == "remote"
    if not is_used and not accounts.settings.store:
        return
    client = RemoteClient(accounts)
    if is_used:
        client.mailbox.store.create()
    name = client.mailbox.host()
    if name:
        yield _check_host(name, client, accounts)
    elif is_used:
        yield _check_own_computer(client)


def _await_answer(host: ControllerHost) -> str | None:
    """Start the controller, and wait for it. Returns why it has not answered, as soon as its host knows."""
    earlier_failure = host.status().failure
    looked_at = time.monotonic()

    def sleep_and_look(seconds: float) -> None:
        nonlocal looked_at
        time.sleep(seconds)
        if time.monotonic() - looked_at >= LOOK_EVERY_S:
            looked_at = time.monotonic()
            if host.status().failure not in {None, earlier_failure}:
                raise NoAnswer

    host.start()
    try:
        RemoteClient(sleep=sleep_and_look).greet()
    except NoAnswer:
        return host.status().failure or "Its machine has reported no failure."
    return None


def _check_host(name: str, client: RemoteClient, accounts: Accounts) -> Check:
    status = _find_host(name, client.team_store, accounts).status()
    subject = f"controller on {name}"
    if not status.exists:
        fix = f"run `orchestrate controller up {name}`, or `orchestrate controller down`"
        return Check(subject=subject, result="failed", detail="it is gone, or was only partly made", fix=fix)
    if status.failure:
        return Check(subject=subject, result="failed", detail=status.failure, fix=_UP_AGAIN.format(provider=name))
    absence = client.absence()
    if absence and status.is_on:
        fix = f"a start takes a few minutes; after that, `orchestrate controller up {name}` replaces its machine"
        return Check(subject=subject, result="warning", detail=absence, fix=fix)
    if absence:
        return Check(subject=subject, result="failed", detail=absence, fix="`orchestrate status` starts it")
    detail = "its machine is on" if status.is_on else "its machine is off until a command or a schedule needs it"
    return Check(subject=subject, result="ok", detail=detail)


def _check_own_computer(client: RemoteClient) -> Check:
    head = client.head
    if head and client.will_be_there() and not client.absence():
        return Check(
            subject="controller", result="ok", detail=f"it last wrote from {head.computer} at {head.at:%F %R} UTC"
        )
    detail = client.absence() or "none serves the store"
    fix = "run `orchestrate controller --serve` on a computer that stays on, or set `controller: here` in config.yaml"
    return Check(subject="controller", result="failed", detail=detail, fix=fix)


def _read_provider(typed: str, accounts: Accounts) -> str:
    """Check a provider's name, and that it is set up."""
    names = read_resources({"providers": typed}).providers
    if len(names) != 1:
        raise BadInput(Mistake("one provider hosts the controller", "name only that one"))
    provider = accounts.provider(names[0])
    if type(provider).controller_host is Provider.controller_host:
        raise BadInput(Mistake(f"{names[0]} can't host a controller", f"name another provider, {_OTHER_WAY}"))
    todo = provider.missing()
    if todo:
        raise BadInput(Mistake(f"{names[0]} is not set up", todo))
    return names[0]


def _own_store(name: str, accounts: Accounts) -> str:
    """Give the store that a provider's `setup` has made, as config.yaml would name it. It is empty without one."""
    return (accounts.provider(name).own_store() or "").partition("?")[0]


def _find_host(name: str, store_url: str, accounts: Accounts) -> ControllerHost:
    provider = accounts.provider(name)
    host = provider.controller_host(store_url)
    if host:
        return host
    fix = provider.missing() or f"use {_own_store(name, accounts)} with no s3.endpoint, {_OTHER_WAY}"
    problem = f"a controller on {name} can't serve {store_url.partition('?')[0]}"
    raise BadInput(Mistake(problem, fix, str(settings_path()), key="store"))


def _gather_settings(accounts: Accounts) -> ControllerSettings:
    """Read config.yaml and controller.env, with the variables that `notify` takes from this shell."""
    configured = configured_environment()
    # It logs in with its own role, and has folders of its own.
    environment = {name: value for name, value in configured.items() if not name.startswith(_OF_THIS_COMPUTER)}
    for name in variables_in(accounts.settings.notify) - environment.keys():
        if not accounts.environment.get(name):
            fix = "export it, or put it in controller.env"
            raise BadInput(Mistake(f"uses {name}, which is not set", fix, str(settings_path()), key="notify"))
        environment[name] = accounts.environment[name]
    return ControllerSettings(read_settings_text(), environment)


def _notes_on_taking_over(client: RemoteClient) -> tuple[str, ...]:
    """Say what a new key means for a store that has had another controller. Raises if that one is still needed."""
    _refuse_while_needed(client)
    notes = []
    if client.head and not client.head.has_left:
        notes.append(f"If {client.place} still runs, it stands by once this one takes the store over.")
    schedules = [schedule.name for schedule in Schedules(client.database).all()]
    if schedules:
        notes.append(
            f"It has a new key, and can't read the secrets of {listed(schedules, 'and')}. "
            "`orchestrate schedule add --replace` sends a schedule's again."
        )
    return tuple(notes)


def _refuse_while_needed(client: RemoteClient) -> None:
    database = client.latest()
    if not database.needs_controller():
        return
    runs = [run.id for run in database.unsettled()]
    named = ", ".join(runs[:5]) + (f" and {len(runs) - 5:,} more in `orchestrate status`" if runs[5:] else "")
    needs = f"{counted(len(runs), 'run')} ({named})" if runs else "a sweep, a night or a notification"
    raise OrchestrateError(
        f"The store's controller is still needed for {needs}, so nothing was changed.\n"
        "  fix: let that end, or cancel it, and run this again"
    )
