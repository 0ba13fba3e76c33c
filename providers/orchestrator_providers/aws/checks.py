"""What `doctor` checks in an AWS account."""

from collections.abc import Iterator
from functools import partial

from orchestrator.base.concurrency import all_at_once
from orchestrator.catalog.offer import Offer
from orchestrator.market.provider import Check, Fault, ProviderError
from orchestrator_providers.aws.client import SET_UP, Clients, aws_errors
from orchestrator_providers.aws.instance import find_image, find_security_group, has_way_out
from orchestrator_providers.aws.run_session import run_session

# Quotas count vCPUs, for each region, market and first letter of the instance type.
_QUOTAS = {
    ("g", "spot"): "L-3819A6DF",
    ("g", "on_demand"): "L-DB2E81BA",
    ("p", "spot"): "L-7212CCBC",
    ("p5", "spot"): "L-C4BD4855",
    ("p", "on_demand"): "L-417A185B",
}
_FEWEST_VCPUS = {"g": 4, "p": 16, "p5": 16}


def quota_family(instance: str, market: str) -> str:
    """Name an instance type's quota. One counts all types with the same first letter, but on spot P5 has its own."""
    if market == "spot" and instance.startswith("p5"):
        return "p5"
    return instance[:1]


def quota_fix(offer: Offer) -> str:
    return _ask_for(
        offer.region or "", _QUOTAS[quota_family(offer.instance, offer.market), offer.market], offer.vcpus or 4
    )


def checks(clients: Clients) -> Iterator[Check]:
    with aws_errors():
        clients.require_own_account()
        yield Check(subject="account", result="ok", detail=clients.identity["Arn"])
    try:
        with aws_errors():
            roles = clients("iam").get_instance_profile(InstanceProfileName=clients.settings.instance_profile)[
                "InstanceProfile"
            ]["Roles"]
        detail, fix = ("it exists", "") if roles else ("it has no role", SET_UP)
    except ProviderError as error:
        detail, fix = str(error).partition("; ")[0], SET_UP
    yield Check(subject="instance profile", result="failed" if fix else "ok", detail=detail, fix=fix)
    try:
        with aws_errors():
            run_session(clients, clients.settings.regions[0], "doctor")
        yield Check(subject="run role", result="ok", detail="a machine can be given its run's folder")
    except ProviderError as error:
        fix = "use the policy that `orchestrate setup aws` prints, with a login other than the root user's"
        yield Check(subject="run role", result="failed", detail=str(error).partition("; ")[0], fix=fix)
    regions = all_at_once({region: partial(_region, clients, region) for region in clients.settings.regions})
    found = [check for each in regions.values() for check in each]
    yield from found
    if all(check.result == "warning" and check.detail.startswith("0 ") for check in found if "quota" in check.subject):
        yield Check(
            subject="quotas",
            result="failed",
            detail="no GPU can be started in any region",
            fix="ask for one of the quotas above",
        )


def _region(clients: Clients, region: str) -> list[Check]:
    try:
        with aws_errors():
            group, image = find_security_group(clients, region), find_image(clients, region)
            if not has_way_out(clients("ec2", region), group["VpcId"]):
                fix = f"delete the security group {group['GroupId']}, and {SET_UP}"
                raise ProviderError(Fault.UNSUPPORTED, f"{group['VpcId']} has no public subnet with a gateway; {fix}")
    except ProviderError as error:
        detail, _, fix = str(error).partition("; ")
        found = [Check(subject=region, result="failed", detail=detail, fix=fix or SET_UP)]
    else:
        found = [Check(subject=region, result="ok", detail=f"its network is ready, and the image is {image.id}")]
        if group["IpPermissions"]:
            fix = f"remove the inbound rules of {group['GroupId']}"
            found.append(Check(subject=region, result="warning", detail="its security group lets traffic in", fix=fix))
    return found + [_quota(clients, region, family, market) for family, market in _QUOTAS]


def _quota(clients: Clients, region: str, family: str, market: str) -> Check:
    code, needed = _QUOTAS[family, market], _FEWEST_VCPUS[family]
    subject = f"{region} quota for {family.upper()} instances, {market.replace('_', '-')}"
    try:
        with aws_errors():
            vcpus = clients("service-quotas", region).get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"][
                "Value"
            ]
    except ProviderError as error:
        return Check(
            subject=subject,
            result="warning",
            detail=f"unknown: {error}",
            fix="look it up under Service Quotas in the console",
        )
    fix = _ask_for(region, code, needed) if vcpus < needed else ""
    return Check(subject=subject, result="warning" if fix else "ok", detail=f"{vcpus:g} vCPUs", fix=fix)


def _ask_for(region: str, code: str, vcpus: int) -> str:
    options = f"--region {region} --service-code ec2 --quota-code {code} --desired-value {vcpus}"
    return f"run: aws service-quotas request-service-quota-increase {options}"
