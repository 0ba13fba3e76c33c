"""What can be known of a schedule before its first night. Mistakes in the job are refused, and the rest is said."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice, takewhile
from typing import Any, NamedTuple

from orchestrator.base.errors import BadInput, OrchestrateError
from orchestrator.base.home import home
from orchestrator.base.wording import dollars, listed, span
from orchestrator.control.client import ControllerClient, Needs
from orchestrator.control.local_client import LocalClient
from orchestrator.control.process.service import ENVIRONMENT_FILE, is_installed, own_environment, presence
from orchestrator.job.load import JobFile, cannot_train, load_job, refuse
from orchestrator.job.paths import data_paths
from orchestrator.market.accounts import Accounts
from orchestrator.market.binding import Binding
from orchestrator.market.facts import how_to_get_a_remote_controller
from orchestrator.market.settings import settings_path
from orchestrator.planning.checks.job import check_job
from orchestrator.planning.examine import ExaminedJob, refuse_stages
from orchestrator.planning.placement.plan import Plan
from orchestrator.planning.placement.rank import Candidate
from orchestrator.planning.placement.workload import Workload
from orchestrator.store.records import utc_now
from orchestrator.submit.bundle import starting_models
from orchestrator.submit.earlier_runs import examine_job
from orchestrator.submit.preflight import find_launch_mistakes
from orchestrator.submit.pricing import plan_job
from orchestrator.submit.store_choice import StoreChoice, choose_store
from orchestrator.workflows.pipelines.preview import examine_stages, preview_pipeline
from orchestrator.workflows.schedules.decisions import ON_TIME
from orchestrator.workflows.schedules.record import Rules
from orchestrator.workflows.schedules.times import due_times
from orchestrator.workflows.sweeps.draft import choose_metric, errors_for_trial
from orchestrator.workflows.sweeps.trials import as_overrides, expand_trials


class ReviewedRules(NamedTuple):
    """A schedule's rules with their gate, metric and defaults settled, and what the user should know of them."""

    rules: Rules
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    trials: list[ExaminedJob]
    """Each run of one night."""


def warn_if_no_controller(*, remote: bool = False) -> str | None:
    """Warn that no controller may be there at a due time, or return None if a service or cron sees to that."""
    if remote:
        from orchestrator.control.remote.client import RemoteClient

        if RemoteClient().will_be_there():
            return None
        return "The remote controller is not running. No schedule fires until `orchestrate controller --serve` does."
    problem = why_none_fires()
    if problem is None or is_installed():
        return problem
    return (
        f"{problem} Run `orchestrate controller install` on a computer that stays on, let GitHub Actions do it with "
        f"`orchestrate schedule export`, or add it to a remote controller: {how_to_get_a_remote_controller()}."
    )


def why_none_fires() -> str | None:
    """Say why this computer's schedules may find no controller, if they may."""
    runs_forever = LocalClient().is_listening() and presence("forever") is not None
    last_cron_start = presence("once")
    if last_cron_start and timedelta(0) <= utc_now() - last_cron_start <= ON_TIME:
        return None
    if is_installed():
        if runs_forever:
            return None
        return "The controller is installed as a service, and is not running. No schedule fires until it does."
    if runs_forever:
        return "Schedules fire only for as long as the controller that is running now stays."
    return "No controller will be alive to fire this schedule."


def review_rules(rules: Rules, gate: bool | None, client: ControllerClient) -> ReviewedRules:
    """Check and price a schedule's job, and settle what the user has left open. `gate` is their choice, if any."""
    source = load_job(rules.job_file, rules.overrides)
    trials = list(_check_trials(source, rules))
    # A pipeline's result is its last stage's.
    judged = trials[-1] if source.stages else trials[0]
    job = judged.workload.job
    rules = _settle_gate(rules.but(defaults=job.defaults), gate, judged.source, judged.workload)

    accounts = Accounts(own_environment())
    now = utc_now()
    best_offers = [_likely_offer(plan_job(trial)) for trial in trials]
    night_usd = sum(offer.usd_to_finish for offer in best_offers)
    hours = (sum if source.stages else max)(offer.hours for offer in best_offers)
    nights = _count_nights_in_30_days(rules, now)
    notes = tuple(_notes(rules, judged, night_usd, nights, accounts))
    to_start = trials if source.stages else [judged]
    warnings = list(dict.fromkeys(text for trial in to_start for text in _obstacles(rules, trial, accounts, client)))
    due = next(due_times(rules.cron, rules.tz, now))
    deadline = rules.deadline(due)
    if deadline and not job.command and timedelta(hours=hours) > deadline - due:
        left = span((deadline - due).total_seconds())
        warnings.append(f"--finish-by leaves {left}, and the cheapest offer would take {span(3600 * hours)}.")
    if rules.monthly_budget and not job.command and night_usd * nights > rules.monthly_budget:
        affordable = int(rules.monthly_budget / night_usd)
        warnings.append(f"The monthly budget pays for about {affordable} of {nights:,} nights.")
    return ReviewedRules(rules, notes, tuple(warnings), trials)


def _likely_offer(plan: Plan) -> Candidate:
    """Find the best offer that can be launched. A plan also ranks those of providers that are not set up."""
    return next((offer for offer in plan.candidates if not offer.needs), plan.require_candidate())


def _settle_gate(rules: Rules, gate: bool | None, source: JobFile, workload: Workload) -> Rules:
    """Turn the gate on or off, and check that the job measures the score that it or a sweep goes by."""
    is_sweep = rules.is_sweep(source.job)
    if gate is None:
        gate = bool(not workload.job.command or rules.metric or is_sweep)
    rules = rules.but(gate=gate)
    if not (gate or is_sweep):
        return rules
    try:
        if is_sweep and not rules.metric:
            metric = choose_metric(source, workload, workload.job.sweep.metric, "sweep.metric")
        else:
            metric = choose_metric(source, workload, rules.metric, "--metric")
    except BadInput as bad:
        if is_sweep:
            raise
        way_out = "; --no-gate publishes every result"
        raise BadInput(replace(mistake, fix=mistake.fix + way_out) for mistake in bad.mistakes) from None
    return rules.but(metric=metric) if rules.metric else rules


def _count_nights_in_30_days(rules: Rules, now: datetime) -> int:
    times = takewhile(lambda due: due - now <= timedelta(days=30), due_times(rules.cron, rules.tz, now))
    return sum(1 for _ in islice(times, 50_000))


def needs_of_schedule(rules: Rules, trials: Sequence[ExaminedJob], client: ControllerClient) -> Needs:
    """List what a schedule's nights log in to: providers, the store, and where models and data are read or pushed."""
    # The stages of a pipeline may each have providers of their own.
    sources = [trial.source for trial in trials if trial.source.stage] or [trials[0].source]
    accounts = Accounts(own_environment())
    try:
        choices = [choose_store(source, accounts, client, rehearsal=rules.rehearse) for source in sources]
    except OrchestrateError:
        if client.team_store:
            raise  # A remote controller has only what is sent now.
        choices = [StoreChoice("", ())]
    jobs = [trial.source.job for trial in trials]
    stores = [typed for job in jobs for _, typed in data_paths(job)]
    uses_the_hub = any(model.needs_token for trial in trials for model in starting_models(trial.workload))
    if uses_the_hub or (jobs[-1].output.hub_repo and not rules.rehearse):
        stores.append("hf://")
    secrets = tuple(dict.fromkeys(name for job in jobs for name in job.secrets))
    if rules.rehearse:
        return Needs((), ("", *stores), secrets)
    providers = tuple(dict.fromkeys(name for choice in choices for name in choice.providers))
    store_urls = sorted((choice.store_url for choice in choices), key=lambda url: url.startswith("file:"))
    return Needs(providers, (*store_urls, *stores), secrets)


def bind_schedule(rules: Rules, needs: Needs) -> Binding:
    """Record the accounts of this shell and of `controller.env`, which are all that the schedule's nights may use."""
    binding = Binding.of(Accounts(own_environment()), needs.providers, needs.stores[0], needs.secrets)
    names = [*binding.needs, *needs.secrets]
    source = load_job(rules.job_file, rules.overrides)
    if any(stage.job.output.hub_repo for stage in source.stages or [source]) and not rules.rehearse:
        names.append("HF_TOKEN")
    return binding.but(needs=tuple(names))


def _check_trials(source: JobFile, rules: Rules) -> Iterator[ExaminedJob]:
    """Examine each run of one night: the trials of its sweep, the stages of its pipeline, or its job alone."""
    if source.stages:
        if rules.grid:
            refuse_stages(source)
        for stage in examine_stages(source):
            yield _without_errors(stage.checked.examined)
        preview_pipeline(source)
        return
    cache: dict[str, Any] = {}
    grid = rules.grid or {}
    all_settings = expand_trials(source, grid) if rules.is_sweep(source.job) else [{}]
    for settings in all_settings:
        with errors_for_trial(source, grid, settings):
            overrides = (*rules.overrides, *as_overrides(settings))
            examined = _without_errors(examine_job(load_job(rules.job_file, overrides), cache=cache))
        yield examined


def _without_errors(examined: ExaminedJob) -> ExaminedJob:
    refuse([*cannot_train(examined.source), *(finding.mistake for finding in check_job(examined).errors)])
    return examined


def _notes(rules: Rules, examined: ExaminedJob, usd: float, nights: int, accounts: Accounts) -> Iterator[str]:
    job = examined.workload.job
    if rules.rehearse:
        yield "REHEARSAL: each night trains where its controller runs, and nothing is rented or pushed."
    elif usd and job.command:
        yield f"An hour of it costs about {dollars(usd)}. It is due {nights:,} times in the next 30 days."
    elif usd:
        yield f"A night costs about {dollars(usd)}, which makes {dollars(usd * nights)} in the next 30 days."
    if not rules.gate:
        yield "There is no gate, so every run that succeeds is published."
    elif not (job.command or job.data.eval):
        yield "The held-out rows change with the data. With data.eval, the gate compares all nights on the same rows."
    if not accounts.settings.notify:
        yield f"The morning digest goes nowhere until {settings_path()} names a place under notify."


def _obstacles(rules: Rules, examined: ExaminedJob, accounts: Accounts, client: ControllerClient) -> Iterator[str]:
    """Warn of what would keep a night from starting now.

    These are not refused, since they may be mended by the time it fires, or in the controller's environment alone.
    A remote controller has only what is sent now, so for it they are.
    """
    source = examined.source
    mistakes = find_launch_mistakes(
        source, examined.workload, accounts.environment, client, rehearsal=rules.rehearse, held_back=True
    )
    if client.team_store:
        refuse(mistakes)
        return
    for mistake in mistakes:
        yield f"It can't start yet: {mistake}"
    try:
        choose_store(source, accounts, client, rehearsal=rules.rehearse)
    except OrchestrateError as error:
        yield f"It can't start yet: {error}"
    if is_installed() and not rules.rehearse:
        names = listed(["your providers' keys", *source.job.secrets], "and")
        yield (
            f"A service does not see your shell's variables. Keep {names} in {home() / ENVIRONMENT_FILE}, "
            "and add the schedule again with --replace if they are other ones than this shell's."
        )
