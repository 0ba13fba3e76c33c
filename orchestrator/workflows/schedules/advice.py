"""What can be known of a schedule before its first night. Mistakes in the job are refused, and the rest is said."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import islice, takewhile
from typing import Any

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.home import home
from orchestrator.base.wording import dollars, listed, span
from orchestrator.control.client import ControllerClient
from orchestrator.control.process.service import ENVIRONMENT_FILE, is_installed, own_environment, presence
from orchestrator.job.load import JobFile, cannot_train, load_job, refuse
from orchestrator.market.accounts import Accounts
from orchestrator.market.binding import Binding
from orchestrator.market.settings import settings_path
from orchestrator.planning.checks.job import check_job
from orchestrator.planning.examine import Examined, examine
from orchestrator.store.records import utc_now
from orchestrator.submit.preflight import find_launch_mistakes
from orchestrator.submit.pricing import plan_of
from orchestrator.submit.store_choice import StoreChoice, choose_store
from orchestrator.workflows.schedules.decisions import ON_TIME
from orchestrator.workflows.schedules.record import Rules
from orchestrator.workflows.schedules.times import due_times
from orchestrator.workflows.sweeps.draft import choose_metric, errors_for_trial
from orchestrator.workflows.sweeps.trials import expand_trials

_WAYS = (
    "Run `orchestrate controller install` on a computer that stays on, "
    "or let GitHub Actions do it with `orchestrate schedule export`."
)


def who_fires() -> str | None:
    """A warning, unless a service or cron keeps a controller coming."""
    stays = ControllerClient().is_listening() and presence("forever") is not None
    if (last := presence("once")) and timedelta(0) <= utc_now() - last <= ON_TIME:
        return None
    if is_installed():
        stopped = "The controller is installed as a service, and is not running. No schedule fires until it does."
        return None if stays else stopped
    if stays:
        return f"Schedules fire only for as long as the controller that is running now stays. {_WAYS}"
    return f"No controller will be alive to fire this schedule. {_WAYS}"


def review_rules(rules: Rules, gate: bool | None) -> tuple[Rules, list[str], list[str]]:
    """The rules with their gate settled, then notes, and then warnings."""
    source = load_job(rules.job_file, rules.overrides)
    trials = list(_examined(source, rules))
    job, is_sweep = trials[0].workload.job, bool(rules.grid or source.job.sweep.varies)
    rules = rules.but(defaults=job.defaults)
    rules = rules.but(gate=bool(not job.command or rules.metric or is_sweep) if gate is None else gate)
    if rules.gate or is_sweep:
        key = "sweep.metric" if is_sweep and not rules.metric else "--metric"
        try:
            metric = choose_metric(
                source, trials[0].workload, rules.metric or (is_sweep and job.sweep.metric) or None, key
            )
        except BadInput as bad:
            way_out = "" if is_sweep else "; --no-gate publishes every result"
            raise BadInput(Mistake(m.problem, m.fix + way_out, m.file, m.line, m.key) for m in bad.mistakes) from None
        rules = rules.but(metric=rules.metric and metric)
    accounts, now = Accounts(own_environment()), utc_now()
    best = [plan_of(each).require_candidate() for each in trials]
    usd, hours = sum(each.usd_to_finish for each in best), max(each.hours for each in best)
    month = takewhile(lambda due: due - now <= timedelta(days=30), due_times(rules.cron, rules.tz, now))
    nights = sum(1 for _ in islice(month, 50_000))
    notes = list(_notes(rules, trials[0], usd, nights, accounts))
    warnings = list(_obstacles(rules, trials[0], accounts))
    due = next(due_times(rules.cron, rules.tz, now))
    if (deadline := rules.deadline(due)) and not job.command and timedelta(hours=hours) > deadline - due:
        left = span((deadline - due).total_seconds())
        warnings.append(f"--finish-by leaves {left}, and the cheapest offer would take {span(3600 * hours)}.")
    if rules.monthly_budget and not job.command and usd * nights > rules.monthly_budget:
        warnings.append(f"The monthly budget pays for about {int(rules.monthly_budget / usd)} of {nights:,} nights.")
    return rules, notes, warnings


def bind_schedule(rules: Rules) -> Binding:
    """The accounts of this shell and of `controller.env`, which are all that its nights may use."""
    source, accounts = load_job(rules.job_file, rules.overrides), Accounts(own_environment())
    job = source.job
    try:
        store_choice = choose_store(source, accounts, rehearsal=rules.rehearse)
    except OrchestrateError:
        store_choice = StoreChoice("", ())
    binding = Binding.of(
        accounts, () if rules.rehearse else store_choice.providers, store_choice.store_url, job.secrets
    )
    pushes = ["HF_TOKEN"] if job.output.hub_repo and not rules.rehearse else []
    return binding.but(needs=(*binding.needs, *job.secrets, *pushes))


def _examined(source: JobFile, rules: Rules) -> Iterator[Examined]:
    cache: dict[str, Any] = {}
    grid = rules.grid or {}
    for settings in expand_trials(source, grid) if grid or source.job.sweep.varies else [{}]:
        with errors_for_trial(source, grid, settings):
            texts = (*rules.overrides, *(f"{key}={value}" for key, value in settings.items()))
            examined = examine(load_job(rules.job_file, texts), cache=cache)
            refuse([*cannot_train(examined.source), *(each.mistake for each in check_job(examined).errors)])
        yield examined


def _notes(rules: Rules, examined: Examined, usd: float, nights: int, accounts: Accounts) -> Iterator[str]:
    job = examined.workload.job
    if rules.rehearse:
        yield "REHEARSAL: each night trains on this computer, and nothing is rented or pushed."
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


def _obstacles(rules: Rules, examined: Examined, accounts: Accounts) -> Iterator[str]:
    """They may be mended by the time it fires, or in the controller's environment alone."""
    source, workload, *_ = examined
    for mistake in find_launch_mistakes(
        source, workload, accounts.environment, rehearsal=rules.rehearse, held_back=True
    ):
        yield f"It can't start yet: {mistake}"
    try:
        choose_store(source, accounts, rehearsal=rules.rehearse)
    except OrchestrateError as error:
        yield f"It can't start yet: {error}"
    if is_installed() and not rules.rehearse:
        names = listed(["your providers' keys", *source.job.secrets], "and")
        yield (
            f"A service does not see your shell's variables. Keep {names} in {home() / ENVIRONMENT_FILE}, "
            "and add the schedule again with --replace if they are other ones than this shell's."
        )
