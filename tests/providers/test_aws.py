import base64
import json
from dataclasses import replace
from fnmatch import fnmatch

import pytest

import orchestrator
from orchestrator.market.provider import Fault, ProviderError
from orchestrator.market.settings import save_provider_settings
from orchestrator.planning.placement.fees import disk_usd_per_hour
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.commands import CommandAddress
from orchestrator.store.opening import open_store
from orchestrator_providers.aws.policies import user_policy
from orchestrator_providers.aws.root_volume import NVME_GB, RAISED_MIB_S
from orchestrator_providers.snapshot import snapshot_offers
from orchestrator_training import boot
from tests.fakes.aws import ACCOUNT
from tests.fakes.fixtures import provider_of, request_to
from tests.support.command import run_json
from tests.support.jobs import write_job
from tests.support.processes import until


def prices(found, market):
    return {(each.instance, each.place): each.usd_per_hour for each in found.offers if each.market == market}


def launched(aws, **changes):
    provider_of(aws).launch(request_to(aws, **changes))
    return list(aws.instances.values())[-1][2]


def test_prices_are_the_current_ones_for_each_zone(aws, online):
    found = orchestrator.offers(providers="aws")
    assert prices(found, "spot") == {
        ("g4dn.xlarge", "us-east-1b"): 0.20,
        ("g4dn.xlarge", "us-east-1a"): 0.21,
        ("g6.xlarge", "us-east-2a"): 0.9,
    }
    assert prices(found, "on_demand")["g4dn.xlarge", "us-east-1a"] == 0.526
    assert (found.offers[0].interruption_rate, found.offers[0].price_source) == (0.25, "live")
    assert found.unknown_gpus == ("p9 instances",)


def test_a_job_that_needs_more_ram_gets_a_larger_size_of_one_gpu_at_its_live_price(aws, online, tmp_path):
    aws.spot = {("g4dn.xlarge", "us-east-1a"): "0.2", ("g4dn.4xlarge", "us-east-1a"): "0.4"}
    aws.spot["g4dn.12xlarge", "us-east-1a"] = "1.2"
    best = run_json("plan", write_job(tmp_path, "resources: {providers: aws, ram: 48GiB}"))["candidates"][0]
    assert (best["instance"], best["market"], best["usd_per_hour"]) == ("g4dn.4xlarge", "spot", 0.4)


def test_without_credentials_spot_prices_come_from_the_public_feed(aws, online, monkeypatch):
    for name in aws.environment:
        monkeypatch.delenv(name)
    found = orchestrator.offers(providers="aws")
    assert prices(found, "spot") == {("g4dn.xlarge", "us-east-1"): 0.23}
    assert {each.price_source for each in found.offers if each.market == "on_demand"} == {"snapshot"}


def test_a_region_or_an_api_that_fails_is_named_and_the_rest_is_used(aws, online):
    aws.failing_region, aws.denied = "us-east-2", {"pricing:GetProducts"}
    found = orchestrator.offers(providers="aws")
    assert {place for _, place in prices(found, "spot")} == {"us-east-1a", "us-east-1b"}
    assert any("spot prices for us-east-2" in note for note in found.notes)
    assert {each.price_source for each in found.offers if each.market == "on_demand"} == {"snapshot"}


def test_an_instance_is_locked_down_and_cannot_outlive_a_shutdown(aws):
    form = launched(aws, disk_gib=77)
    expected = {
        "InstanceMarketOptions.SpotOptions.SpotInstanceType": "one-time",
        "InstanceInitiatedShutdownBehavior": "terminate",
        "MetadataOptions.HttpTokens": "required",
        "BlockDeviceMapping.1.Ebs.DeleteOnTermination": "true",
        "IamInstanceProfile.Name": "orchestrate",
    }
    assert expected.items() <= form.items()
    assert int(form["BlockDeviceMapping.1.Ebs.VolumeSize"]) > 77
    assert not any("MaxPrice" in key or "KeyName" in key for key in form)
    ec2 = aws.client("ec2")
    (group,) = ec2.describe_security_groups(GroupIds=[form["NetworkInterface.1.SecurityGroupId.1"]])["SecurityGroups"]
    assert group["IpPermissions"] == []
    assert (
        ec2.describe_subnets(SubnetIds=[form["NetworkInterface.1.SubnetId"]])["Subnets"][0]["AvailabilityZone"]
        == "us-east-1b"
    )


@pytest.mark.parametrize(("disk_gib", "mib_s", "usd_per_month"), [(100, 125, 0), (110, 250, 5)])
def test_a_job_that_outgrows_the_nvme_disks_gets_a_faster_root_volume_and_is_charged_for_it(
    aws, disk_gib, mib_s, usd_per_month
):
    form = launched(aws, disk_gib=disk_gib)
    assert (form["InstanceType"], form["BlockDeviceMapping.1.Ebs.Throughput"]) == ("g4dn.xlarge", str(mib_s))
    charged = 730 * disk_usd_per_hour(request_to(aws).offer, disk_gib)
    assert charged == pytest.approx(0.08 * (100 + disk_gib) + usd_per_month)


def test_every_type_that_is_sold_has_its_nvme_disks_listed_and_the_bandwidth_for_a_faster_root_volume():
    from moto.ec2.models.instance_types import INSTANCE_TYPES  # A copy of EC2's DescribeInstanceTypes.

    sold = sorted({offer.instance for offer in snapshot_offers("orchestrator_providers.aws")})
    types = [INSTANCE_TYPES[instance] for instance in sold]
    assert {kind["InstanceType"]: kind["InstanceStorageInfo"]["TotalSizeInGB"] for kind in types} == NVME_GB
    bandwidths_mb_s = [kind["EbsInfo"]["EbsOptimizedInfo"]["MaximumThroughputInMBps"] for kind in types]
    assert min(bandwidths_mb_s) * 1e6 >= RAISED_MIB_S * 2**20


def test_secrets_travel_as_secure_strings_and_not_in_user_data(aws):
    user_data = base64.b64decode(launched(aws)["UserData"])
    types = {parameter["Type"] for parameter in aws.client("ssm").describe_parameters()["Parameters"]}
    assert (types, b"planted" in user_data) == ({"SecureString"}, False)


@pytest.mark.slow
def test_a_machine_reaches_only_its_own_run_also_after_renewing_its_keys(aws, tmp_path, monkeypatch):
    runs = f"s3://orchestrate-{ACCOUNT}/runs"
    for name in ("own", "other"):
        open_store(f"{runs}/{name}").put("bundle/train.jsonl", b"rows")
    aws.session_s = 2300
    launched(aws, store_url=f"{runs}/own")
    aws.session_s = 3600
    for name in aws.environment:
        monkeypatch.delenv(name)
    for name, value in {**aws.machine_environment, "AWS_CONFIG_FILE": ""}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StoreUnavailable):
        open_store(f"{runs}/own").get("bundle/train.jsonl")
    (name,) = (name for name in aws.secrets() if name.endswith("SESSION"))
    value = aws.client("ssm").get_parameter(Name=name, WithDecryption=True)["Parameter"]["Value"]
    monkeypatch.setenv("ORCHESTRATE_RUN_SESSION", base64.b64decode(value).decode())
    boot.use_the_runs_session(tmp_path)
    own, other = open_store(f"{runs}/own"), open_store(f"{runs}/other")
    own.put("attempts/0001/heartbeat.json", b"{}")
    assert (own.get("bundle/train.jsonl"), len(own.list("")), len(aws.sessions)) == (b"rows", 2, 2)
    for call, *arguments in (
        (other.get, "bundle/train.jsonl"),
        (other.put, "attempts/0001/outcome.json", b"{}"),
        (open_store(runs).list, ""),
        (own.put, "bundle/code.zip", b""),
        (other.put, CommandAddress.new(1, 0).key, b"{}"),
        (own.put, "control/9999/attempts/000001.json", b"{}"),
    ):
        with pytest.raises(StoreUnavailable, match="AccessDenied"):
            call(*arguments)


def test_an_account_from_an_earlier_setup_launches_nothing_until_it_is_set_up_again(aws):
    launched(aws)
    save_provider_settings("aws", {"run_role": None})
    with pytest.raises(ProviderError, match="setup aws` again"):
        launched(aws, name="run-2")
    with pytest.raises(orchestrator.OrchestrateError, match="would lose its store"):
        orchestrator.setup("aws", say=lambda line: None)
    provider_of(aws).terminate("run-1")
    orchestrator.setup("aws", say=lambda line: None)
    assert provider_of(aws).missing() is None


def test_the_timer_is_armed_before_anything_else_and_a_reboot_ends_the_instance(aws):
    aws.executes = True
    aws.stand_ins["docker"] = 'cp "$HOME/shutdown.log" "$HOME/armed.log"; exec sleep 600'
    launched(aws, minutes=90)
    computer = aws.computers[0]
    assert until(lambda: computer.log("armed")).split() in (["-h", "+90"], ["-h", "+91"])
    assert "shutdown -h now" in (computer.folder / "scripts" / "per-boot" / "orchestrate").read_text()


def test_a_snapshot_offer_on_demand_gets_a_zone_that_sells_it(aws):
    offer = next(
        each
        for each in provider_of(aws).bundled_offers().offers
        if each.market == "on_demand" and each.instance == "g4dn.xlarge"
    )
    assert not any(key.startswith("InstanceMarketOptions") for key in launched(aws, offer=offer))


@pytest.mark.parametrize(
    ("refusal", "fault", "said"),
    [
        (("MaxSpotInstanceCountExceeded",), Fault.QUOTA, "--quota-code L-3819A6DF --desired-value 4"),
        (("Unsupported",), Fault.UNSUPPORTED, "Unsupported"),
        (("AuthFailure.ServiceLinkedRoleCreationNotPermitted",), Fault.CREDENTIALS, "setup aws"),
        (("InvalidParameterValue", "Value for parameter iamInstanceProfile.name is invalid"), Fault.TRANSIENT, "iam"),
        (("InvalidParameterCombination", "The type is not eligible for Free Tier."), Fault.BALANCE, "free plan"),
        (("UnauthorizedOperation", "with an explicit deny in a service control policy"), Fault.UNSUPPORTED, "deny"),
        (("InvalidUserData.Malformed",), Fault.OUR_BUG, "Malformed"),
    ],
)
def test_each_refusal_is_named_with_its_fix(aws, refusal, fault, said):
    aws.refusal = refusal
    with pytest.raises(ProviderError, match=said) as raised:
        launched(aws)
    assert raised.value.fault is fault


def test_a_repeat_with_other_details_starts_no_second_instance(aws):
    request = request_to(aws)
    provider_of(aws).launch(request)
    provider_of(aws).launch(replace(request, disk_gib=99))
    assert len(aws.alive()) == 1


def test_without_the_images_parameter_it_says_how_to_name_one(aws):
    aws.has_ami_parameter = False
    with pytest.raises(ProviderError, match=r"providers\.aws\.amis"):
        launched(aws)
    ami = aws.client("ec2").describe_images()["Images"][0]["ImageId"]
    save_provider_settings("aws", {"amis": {"us-east-1": ami}})
    assert launched(aws)["ImageId"] == ami


def test_another_accounts_credentials_are_not_taken_for_an_empty_account(aws):
    save_provider_settings("aws", {"account": "999999999999"})
    with pytest.raises(ProviderError, match="AWS_PROFILE"):
        provider_of(aws).machines()


def test_setup_makes_a_private_bucket_and_a_narrow_role_and_can_be_repeated(aws):
    orchestrator.setup("AWS", say=lambda line: None)
    block = aws.client("s3").get_public_access_block(Bucket=f"orchestrate-{ACCOUNT}")
    assert all(block["PublicAccessBlockConfiguration"].values())
    statements = aws.client("iam").get_role_policy(RoleName="orchestrate", PolicyName="orchestrate")["PolicyDocument"][
        "Statement"
    ]
    assert all("orchestrate" in statement["Resource"] for statement in statements)
    assert json.loads(aws.said[-2]) == user_policy(ACCOUNT, f"orchestrate-{ACCOUNT}")


@pytest.mark.parametrize("has_default_vpc", [False, True], ids=["none", "without a gateway"])
def test_an_account_without_a_usable_default_vpc_gets_a_network_with_a_way_out(aws, has_default_vpc):
    aws.has_default_vpc = has_default_vpc
    for _ in range(2):
        orchestrator.setup("aws", regions=["us-west-2"], say=lambda line: None)
    aws.spot = {("g4dn.xlarge", "us-west-2b"): "0.2"}
    ec2 = aws.client("ec2", "us-west-2")
    (subnet,) = ec2.describe_subnets(SubnetIds=[launched(aws)["NetworkInterface.1.SubnetId"]])["Subnets"]
    assert (subnet["AvailabilityZone"], subnet["DefaultForAz"]) == ("us-west-2b", False)
    (table,) = ec2.describe_route_tables(Filters=[{"Name": "vpc-id", "Values": [subnet["VpcId"]]}])["RouteTables"]
    assert any(route.get("GatewayId", "").startswith("igw-") for route in table["Routes"])
    assert len(ec2.describe_vpcs()["Vpcs"]) == 2


def test_the_printed_policy_names_every_action_that_is_used(aws, runpod):
    aws.calls.clear()
    provider = provider_of(aws)
    launched(aws, offer=provider.bundled_offers().offers[0])
    provider.inspect("run-1")
    provider.terminate("run-1")
    assert orchestrator.doctor().ready
    allowed = {
        action
        for each in user_policy(ACCOUNT, "b")["Statement"]
        for action in ([each["Action"]] if isinstance(each["Action"], str) else each["Action"])
    }
    used = {call for key, call in aws.calls if key == "AKIAUSERTESTING" and not fnmatch(call, "s3:*")}
    assert used - allowed == {"sts:GetCallerIdentity"}, "which needs no permission"
    assert {action for action in allowed - used if not action.startswith("s3:")} == {
        "ec2:CreateTags",
        "iam:PassRole",
        "sts:TagSession",
    }


def test_a_quota_that_a_machine_of_ours_has_just_used_is_busy_and_not_too_low(aws):
    launched(aws)
    aws.take_away()
    aws.refusal = ("MaxSpotInstanceCountExceeded",)
    p5 = request_to(aws).offer.but(instance="p5.4xlarge")
    for changes, fault, said in (({}, Fault.BUSY, "for now"), ({"offer": p5}, Fault.QUOTA, "L-C4BD4855")):
        with pytest.raises(ProviderError, match=said) as raised:
            launched(aws, name="run-2", **changes)
        assert raised.value.fault is fault


def test_an_instance_that_ends_at_once_for_want_of_capacity_was_refused(aws):
    launched(aws)
    aws.take_away("Server.InsufficientInstanceCapacity")
    assert [machine.refusal for machine in provider_of(aws).machines()] == [Fault.NO_CAPACITY]


def test_the_hourly_limit_is_the_highest_spot_price(aws):
    assert launched(aws, max_usd_per_hour=0.35)["InstanceMarketOptions.SpotOptions.MaxPrice"] == "0.35000"


def test_the_container_is_given_the_gpus_devices_by_name(aws, tmp_path):
    for name in ("nvidia0", "nvidiactl"):
        (tmp_path / name).symlink_to("/dev/null")
    (tmp_path / "nvidia-caps").mkdir()
    aws.executes, aws.stand_ins["docker"] = True, 'echo "$*" >> "$HOME/docker.log"'
    aws.machine_environment["DEVICE_FOLDER"] = str(tmp_path)
    launched(aws)
    run = until(lambda: aws.computers[0].log("docker").splitlines()[1:])[0]
    assert f"--gpus all --device {tmp_path}/nvidia0 --device {tmp_path}/nvidiactl --network" in run
