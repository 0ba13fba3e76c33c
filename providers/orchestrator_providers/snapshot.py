"""The prices that ship with a provider, in its prices.csv. Each row has its date and its source."""

import csv
from importlib.resources import files

from orchestrator.catalog.gpus import gpu_table
from orchestrator.catalog.offer import Offer


def snapshot_offers(package: str) -> tuple[Offer, ...]:
    """Read the offers in the prices.csv of a provider's package."""
    lines = files(package).joinpath("prices.csv").read_text("utf-8").splitlines()
    return tuple(_offer(row) for row in csv.DictReader(lines))


def _offer(row: dict[str, str]) -> Offer:
    gpu = gpu_table()[row.pop("gpu_variant")]
    as_of = row.pop("as_of")
    source = row.pop("source")
    terms = {column: value for column, value in row.items() if value}
    if as_of != "undated":
        terms["price_as_of"] = as_of
    return Offer.of(gpu, **terms, price_source="snapshot", price_reference=source)
