"""What a provider is asked for, and with which credentials."""

import math
from collections.abc import Mapping
from datetime import datetime

from orchestrator.catalog.offer import LOCAL
from orchestrator.market.provider import LaunchRequest, Provider
from orchestrator.planning.memory.host import disk_gib
from orchestrator.run.attempt import Attempt
from orchestrator.run.run import Run
from orchestrator.store.base import Store
from orchestrator.store.records import OUTCOME_GRACE

_SPARE_S = 900


def needs_grant(name: str, provider: Provider, store: Store) -> bool:
    """Whether a provider's machines reach a store only with credentials that the store grants."""
    return name != LOCAL and not provider.reaches(store.url)


def longest_grant_s(name: str, provider: Provider, store: Store) -> float:
    """Work out how long a machine's access to the store can last without a renewal."""
    return store.longest_grant_s if needs_grant(name, provider, store) else math.inf


def longest_attempt_s(name: str, provider: Provider, store: Store, *, takes_renewals: bool = True) -> float:
    """Work out how long a machine and its access to the store can last."""
    grant_s = math.inf if takes_renewals else longest_grant_s(name, provider, store)
    return min(provider.longest_s, grant_s) - _SPARE_S


def store_grant(attempt: Attempt, provider: Provider, store: Store, now: datetime) -> dict[str, str]:
    """Get the variables with which a machine reaches the store until its timer ends it, or as long as they last."""
    ends_at = attempt.last_timer_at
    if ends_at is None or not needs_grant(attempt.rental.host, provider, store):
        return {}
    return store.grant((ends_at - OUTCOME_GRACE - now).total_seconds() + _SPARE_S, attempt.number)


def launch_request(
    run: Run, attempt: Attempt, environment: Mapping[str, str], grant: Mapping[str, str], exec_signer: str = ""
) -> LaunchRequest:
    """Put together all that a provider needs to start an attempt's machine."""
    return LaunchRequest(
        name=attempt.rental.name,
        offer=attempt.offer,
        store_url=run.store_url,
        attempt=attempt.number,
        ends_at=attempt.last_timer_at,
        disk_gib=disk_gib(run.job, run.workload.shape),
        nodes=attempt.assignment.nodes,
        max_usd_per_hour=run.job.limits.max_hourly,
        least_cpus=run.job.resources.cpus,
        least_ram_gib=run.job.resources.ram,
        image=run.job.image,
        stack=attempt.assignment.stack,
        regions=run.job.resources.regions,
        secrets={**{name: environment[name] for name in run.job.secrets}, **grant},
        caller_environment=environment,
        exec_signer=exec_signer,
    )
