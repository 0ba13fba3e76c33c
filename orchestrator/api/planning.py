"""What can be known before anything is rented."""

from collections.abc import Iterable

from orchestrator.catalog.offer import Offers
from orchestrator.job.load import JobPath, load_job, read_resources
from orchestrator.job.overrides import Overrides
from orchestrator.planning.memory.ledger import Ledger
from orchestrator.planning.placement.plan import Plan
from orchestrator.submit.earlier_runs import examine_job
from orchestrator.submit.pricing import ledger_of, matching_offers, plan_job


def ledger(job: JobPath, overrides: Overrides = ()) -> Ledger:
    """The memory that a job needs. The data is read if `train.max_length` follows from it, and none need exist.

    No provider is asked: prices are those that an earlier command fetched, or the bundled ones.
    """
    return ledger_of(load_job(job, overrides, needs_data=False))


def offers(
    *,
    providers: Iterable[str] = (),
    gpus: Iterable[str] = (),
    regions: Iterable[str] = (),
    market: str = "any",
) -> Offers:
    """What is for sale, lowest hourly price first."""
    filters = {"providers": providers, "gpus": gpus, "regions": regions, "market": market}
    wanted = read_resources(
        {key: names if isinstance(names, str) else ",".join(names) for key, names in filters.items()}
    )
    return matching_offers(wanted)


def plan(job: JobPath, overrides: Overrides = ()) -> Plan:
    """The offers that fit a job, best first, and why the others don't. It may have no candidates."""
    return plan_job(examine_job(load_job(job, overrides), needs_data=False))
