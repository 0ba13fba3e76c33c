"""The real SkyPilot, with moto for AWS. No machine runs anything here; tests/slurm does that."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

import orchestrator
from orchestrator.market.accounts import Accounts
from orchestrator.market.prices import gather_offers
from orchestrator.market.provider import Fault
from orchestrator.market.settings import save_provider_settings
from orchestrator_providers.skypilot import launches
from orchestrator_providers.skypilot.engine import BRIDGE, Engine
from orchestrator_providers.skypilot.task import task_for
from tests.fakes.aws import REGIONS
from tests.fakes.fixtures import request_to
from tests.support.jobs import write_job, write_script
from tests.support.processes import until
from tests.support.skypilot import (
    OFFLINE,
    PYTHON,
    as_skypilot_reads,
    machine_row,
    needs_skypilot,
    write_catalogs,
    write_files,
)

pytestmark = [needs_skypilot, pytest.mark.skypilot]

MACHINES = [machine_row("g4dn.xlarge", "T4", 1, 0.5, 0.1), machine_row("p4d.24xlarge", "A100", 8, 30, vcpus=96)]
# Without the proxy command, SkyPilot would dial the address that moto makes up.
CONFIG = "allowed_clouds: [aws, lambda]\naws: {ssh_proxy_command: /bin/false}"


@pytest.fixture
def sky(aws, home, tmp_path, monkeypatch):
    keys = {".lambda_cloud/lambda_keys": "api_key = kept-home", ".cache/huggingface/token": "hf_kept-home"}
    write_files(tmp_path / "user", {".sky/config.yaml": CONFIG, **keys})
    variables = {"HOME": tmp_path / "user", "SKY_RUNTIME_DIR": home / "skypilot", "AWS_DEFAULT_REGION": REGIONS[0]}
    for name, value in (OFFLINE | variables).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("AWS_CONFIG_FILE")
    write_catalogs(home / "skypilot", {"aws": MACHINES}, aws.ami(REGIONS[0]))
    return aws


def provider():
    return Accounts().provider("skypilot")


def test_from_setup_and_a_plan_to_a_cluster_that_is_deleted_halfway(sky, online, home, tmp_path, monkeypatch):
    """It is one test, because SkyPilot takes long over the first check of an account."""
    monkeypatch.setattr("orchestrator.market.prices.TIME_LIMIT_S", 300)
    request = request_to(sky, nodes=2)
    sky.allow_skypilot()
    orchestrator.setup("skypilot", clouds=["aws"], python=str(PYTHON))
    monkeypatch.setattr("orchestrator.submit.pricing.cloud_names", lambda: ["skypilot"])
    job = write_job(tmp_path, "resources: {nodes: 2, providers: skypilot, market: spot}\ntrain: {steps: 10}")
    (best,) = orchestrator.plan(job).candidates
    assert (best.label, best.usd_per_hour) == ("skypilot 2 nodes of T4 spot (aws/us-east-1)", 0.2)
    request = replace(request, offer=best)
    assert "planted" not in json.dumps(provider().preview(request))

    task, engine = task_for(request, "python3", 0), Engine(PYTHON, Accounts().environment)
    assert "g4dn.xlarge[Spot]" in engine.call("launch", task=task, name="dry", dry_run=True).output

    provider().launch(replace(request, name="refused", offer=best.but(region="nowhere-1")))
    (machine,) = until(lambda: [each for each in provider().machines() if each.state == "ended"])
    assert (machine.refusal, "nowhere-1" in machine.evidence, sky.alive()) == (Fault.UNSUPPORTED, True, [])
    provider().terminate("refused")

    for _ in range(2):
        provider().launch(replace(request, offer=best.but(market="on_demand")))
    until(lambda: len(sky.alive()) == 2 or provider().machines()[0].state == "ended")
    assert [(each.name, each.state) for each in provider().machines()] == [("run-1", "running")]
    (generated,) = (home / "skypilot" / ".sky" / "generated").glob("*run-1.yml*")
    assert "file_mounts" in generated.read_text()
    assert not [each for each in ("lambda_keys", "huggingface/token", ".aws/") if each in generated.read_text()]

    (role,) = (each["RoleName"] for each in sky.client("iam").list_roles()["Roles"] if "node" in each["RoleName"])
    rights = sky.client("iam").get_role_policy(RoleName=role, PolicyName=role)["PolicyDocument"]["Statement"]
    assert [statement["Action"] for statement in rights] == ["ec2:Describe*", "ec2:TerminateInstances"]
    found = sky.client("ec2").describe_instances(
        Filters=[{"Name": "tag:ray-cluster-name", "Values": ["orchestrate-*"]}]
    )
    nodes = [node for reservation in found["Reservations"] for node in reservation["Instances"]]
    # moto gives the profile only to the first instance of a request.
    profiles = {node["IamInstanceProfile"]["Arn"] for node in nodes if "IamInstanceProfile" in node}
    assert (len(nodes), [arn.rpartition("/")[2] for arn in profiles]) == (2, [role])

    monkeypatch.setattr(launches, "SETTLE_S", 1)
    for _ in range(2):
        provider().terminate("run-1")
    assert (provider().machines(), sky.alive()) == ([], [])


def test_on_azure_the_sign_in_fits_into_skypilots_provisioning_and_a_failed_one_ends_it(tmp_path):
    program = (
        f"import runpy, yaml; runpy.run_path({str(BRIDGE)!r})['_sign_in_as_the_machine']()\n"
        "from sky.skylet import constants\n"
        "print(yaml.safe_load(f'- true;\\n  {constants.COPY_SKYPILOT_TEMPLATES_COMMANDS}\\n  echo ready')[0])"
    )
    script = subprocess.check_output([PYTHON, "-c", program], text=True, env=os.environ | OFFLINE)
    for status, said in ((0, "ready"), (1, "")):
        write_files(tmp_path, {"skypilot-runtime/bin/activate": f"az() {{ return {status}; }}; sleep() {{ :; }}"})
        done = subprocess.run(["bash", "-c", script], env={"HOME": tmp_path, "PATH": os.defpath}, capture_output=True)
        assert (done.returncode, done.stdout.decode().strip()) == (status, said)


def test_a_cloud_whose_catalog_fails_is_named_and_the_rest_can_be_launched(sky, online, home, monkeypatch):
    monkeypatch.setattr("orchestrator.market.prices.TIME_LIMIT_S", 300)
    write_catalogs(home / "skypilot", {"aws": MACHINES, "lambda": [{"cut": "off"}]}, "")
    machines = [{"infra": "slurm/lab", "gpu": "T4", "cpus": 4, "ram": 16, "usd_per_hour": 1}]
    save_provider_settings(
        "skypilot",
        {
            "clouds": ["lambda", "aws", "slurm"],
            "python": str(PYTHON),
            "machines": machines,
            "node_keys": {"lambda": "key"},
        },
    )
    found = gather_offers(Accounts(), ["skypilot"])
    assert {(each.cloud, each.needs) for each in found.offers} == {("aws", None), ("slurm", None)}
    assert ([note.partition(":")[0] for note in found.notes], found.unreachable) == (
        ["skypilot gave no prices for lambda"],
        ("skypilot",),
    )


def test_exported_tasks_are_accepted(home, tmp_path, monkeypatch):
    monkeypatch.setenv("SKY_RUNTIME_DIR", str(home))
    write_catalogs(home, {"aws": MACHINES}, "")
    resources = {"providers": "aws", "regions": "us-east-1", "nodes": 2, "gpus": "A100-40GB", "gpu_count": 8}
    keys = {"env": {"FAST": "no", "AT": "1:30"}, "secrets": ["WANDB_API_KEY"], "limits": {"max_hourly": 80}}
    script = write_script(tmp_path, "", resources=resources | {"market": "spot", "cpus": 8, "ram": 64}, **keys)
    read = as_skypilot_reads(orchestrator.export_skypilot(script).files[0], WANDB_API_KEY="given")
    assert (read["nodes"], read["envs"]) == (2, keys["env"])
    (machine,) = read["resources"]
    assert (machine["accelerators"], machine["infra"], machine["use_spot"]) == ({"A100": 8}, "aws/us-east-1", True)
    read = as_skypilot_reads(orchestrator.export_skypilot(write_job(tmp_path / "built-in")).files[0])
    assert {"T4": 1} in [each["accelerators"] for each in read["resources"]]


def test_a_python_without_skypilot_is_named(tmp_path):
    save_provider_settings("skypilot", {"clouds": ["gcp"], "python": str(tmp_path / "python")})
    assert provider().missing() == "run `orchestrate setup skypilot`"
    with pytest.raises(orchestrator.OrchestrateError, match="No module named 'sky'"):
        orchestrator.setup("skypilot", python=sys.executable)
