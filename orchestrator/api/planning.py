"""What can be known before anything is rented."""

import os
from collections.abc import Iterable
from contextlib import suppress

from orchestrator.base.errors import BadInput
from orchestrator.catalog.gpus import is_gpu
from orchestrator.catalog.offer import Offers
from orchestrator.catalog.registry import cloud_names
from orchestrator.data.reading import first_kind
from orchestrator.job.defaults import with_defaults
from orchestrator.job.load import JobPath, load_job, read_resources
from orchestrator.job.overrides import Overrides
from orchestrator.market.accounts import Accounts
from orchestrator.market.prices import gather_offers
from orchestrator.model.lookup import find_model
from orchestrator.planning.examine import examine, with_adapter, with_method
from orchestrator.planning.memory.ledger import Ledger
from orchestrator.planning.placement.plan import Plan
from orchestrator.planning.placement.relax import priced_ledger
from orchestrator.submit.pricing import plan_of


def ledger(job: JobPath, overrides: Overrides = ()) -> Ledger:
    """The memory that a job needs. The data is read if `train.max_length` follows from it, and none need exist.

    No provider is asked: prices are those that an earlier command fetched, or the bundled ones.
    """
    source = load_job(job, overrides, needs_data=False)
    if source.job.command:
        fix = "say what it needs with resources.vram, and run `orchestrate plan`"
        raise BadInput(source.mistake("command", "the ledger can't size your own command", fix))
    kind = first_kind(source) if source.job.method == "auto" else None
    model = find_model(source)
    resolved = with_defaults(with_adapter(with_method(source, kind), model).job)
    if resolved.train.max_length == "auto":
        with suppress(BadInput):
            resolved = examine(source).workload.job
    known = gather_offers(
        Accounts({**os.environ, "ORCHESTRATE_OFFLINE": "1"}), resolved.resources.providers or cloud_names()
    )
    return priced_ledger(resolved, model, known.offers)


def offers(
    *,
    providers: Iterable[str] = (),
    gpus: Iterable[str] = (),
    regions: Iterable[str] = (),
    market: str = "any",
) -> Offers:
    """What is for sale, lowest hourly price first."""
    filters = {"providers": providers, "gpus": gpus, "regions": regions, "market": market}
    wanted = read_resources({key: each if isinstance(each, str) else ",".join(each) for key, each in filters.items()})
    found = gather_offers(Accounts(), wanted.providers or cloud_names())
    matching = (
        offer
        for offer in found.offers
        if wanted.market in {"any", offer.market}
        and (not wanted.gpus or any(is_gpu(name, offer.gpu_variant) for name in wanted.gpus))
        and (not wanted.regions or offer.is_within(wanted.regions))
    )
    return found.but(offers=tuple(matching))


def plan(job: JobPath, overrides: Overrides = ()) -> Plan:
    """The offers that fit a job, best first, and why the others don't. It may have no candidates."""
    return plan_of(examine(load_job(job, overrides), needs_data=False))
