"""The core learns about a provider from its class, and from nowhere else."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import orchestrator
from orchestrator.catalog.registry import cloud_names
from orchestrator.market.facts import cloud_rates, provider_classes, quota_of
from orchestrator.market.provider import CloudRates
from orchestrator.planning.placement.fees import billed_s, disk_usd_per_hour
from tests.support.jobs import offer_of

CORE = Path(orchestrator.__file__).parent
MAY_NAME_A_PROVIDER = {
    "__init__.py": "it exports the converter of SkyPilot's files",
    "base/masking.py": "it lists the folders that hold credentials",
    "cli/app.py": "it has the command `export skypilot`",
    "cli/commands/jobs.py": "it reads and writes SkyPilot's files",
    "convert/importing.py": "it says which tools' files it reads",
    "convert/skypilot": "it is about SkyPilot's file format",
    "store": "S3 is a service of AWS",
}


def strings_in(path):
    """All but the docstrings, which may name a provider as a source or an example."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [node.value for node in constants if isinstance(node.value, str)]


def test_the_core_names_no_provider():
    names = "|".join(name.replace(".", "[.-]") for name in cloud_names())
    a_name = re.compile(rf"\b({names})\b", re.IGNORECASE)
    files = [path.relative_to(CORE) for path in CORE.rglob("*.py")]
    checked = [file for file in files if not any(map(file.is_relative_to, MAY_NAME_A_PROVIDER))]
    assert [(str(file), text) for file in checked for text in strings_in(CORE / file) if a_name.search(text)] == []


def test_a_provider_that_says_nothing_has_no_fees_and_no_rounding():
    offer = offer_of(provider="not-installed")
    assert cloud_rates(offer.provider, None) == CloudRates()
    assert (disk_usd_per_hour(offer, 100), billed_s(offer, 1.5)) == (0, 1.5)


def test_a_cloud_that_nobody_knows_counts_with_the_highest_rates():
    kinds = provider_classes().values()
    known = [rates for kind in kinds for rates in (kind.rates, *kind.rates_by_cloud.values())]
    assert cloud_rates("skypilot", "unheard-of") == CloudRates(
        disk_usd_per_gib_month=max(rates.disk_usd_per_gib_month for rates in known),
        address_usd_per_hour=0.005,
        egress_usd_per_gb=0.12,
    )


@pytest.mark.parametrize(
    ("provider", "instances", "market", "is_shared"),
    [
        ("aws", ("g5.xlarge", "g6.xlarge"), "spot", True),
        ("aws", ("p4d.24xlarge", "p5.4xlarge"), "on_demand", True),
        ("aws", ("p4d.24xlarge", "p5.4xlarge"), "spot", False),
        ("not-installed", ("gpu-small", "gpu-large"), "spot", False),
    ],
)
def test_a_provider_says_which_instances_share_a_quota(provider, instances, market, is_shared):
    first, second = (quota_of(offer_of(provider=provider, instance=name, market=market)) for name in instances)
    assert (first == second) == is_shared


def test_loading_the_providers_imports_no_client_library():
    program = "import sys; from orchestrator.market import facts; facts.provider_classes(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"boto3", "botocore", "httpx2", "huggingface_hub", "nacl"}.isdisjoint(imported)
