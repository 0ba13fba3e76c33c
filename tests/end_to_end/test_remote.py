"""A team with a controller on a third computer: real processes, S3 through moto, and clouds that run what they get."""

import gzip
import os
import shutil
import subprocess
from contextlib import suppress

import pytest

import orchestrator
from orchestrator.market.settings import settings_path
from tests.end_to_end.test_clouds import ON_CPU, hook
from tests.fakes.aws import ACCOUNT
from tests.fakes.fixtures import PLANTED
from tests.support.processes import COMMAND, controller_of, history, orchestrate, orchestrate_json, until

pytestmark = pytest.mark.training

BUCKET = f"orchestrate-{ACCOUNT}"


@pytest.fixture
def go_to(aws, runpod, online, tmp_path, monkeypatch):
    """Move to a person's computer, which has only the team's config.yaml."""
    settings = settings_path().read_text() + f"store: s3://{BUCKET}/runs\ncontroller: remote\n"

    def go_to(name):
        folder = tmp_path / name
        (folder / "state").mkdir(parents=True, exist_ok=True)
        (folder / "state" / "config.yaml").write_text(settings)
        monkeypatch.setenv("ORCHESTRATE_HOME", str(folder / "state"))
        monkeypatch.setenv("ORCHESTRATE_USER", name)
        monkeypatch.chdir(folder)
        return folder

    return go_to


@pytest.fixture
def serve(go_to):
    """Start the controller on its own computer, which has no login for RunPod and none of anyone's secrets."""
    started = []

    def serve():
        folder = go_to("server")
        environment = {name: value for name, value in os.environ.items() if name not in {"RUNPOD_API_KEY", "MY_SECRET"}}
        with (folder / "log").open("ab") as log:
            command = [*COMMAND, "controller", "--serve"]
            started.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        return started[-1]

    yield serve
    for process in started:
        process.kill()
        process.wait()


def test_a_colleague_fetches_the_weights_after_the_laptop_is_wiped_and_the_machine_is_preempted_twice(
    job, uninterrupted, aws, runpod, go_to, serve, tmp_path, monkeypatch
):
    aws.spot = {("g4dn.xlarge", "us-east-1a"): "0.2", ("g4dn.xlarge", "us-east-2a"): "0.21"}
    aws.on_demand = {"g4dn.xlarge": "0.9"}
    hook(aws, HOLD_AT="5")
    hook(runpod)
    server = serve()

    laptop = go_to("ada")
    for path in (job, job.with_name("rows.jsonl")):
        shutil.move(path, laptop)
    monkeypatch.setenv("MY_SECRET", PLANTED)
    launched = orchestrate("launch", job.name, *ON_CPU, "--set", "secrets=MY_SECRET", "--detach")
    assert "replaced by the remote controller" in " ".join((launched.stdout + launched.stderr).split())
    assert controller_of(laptop / "state") is None
    monkeypatch.delenv("MY_SECRET")
    monkeypatch.delenv("RUNPOD_API_KEY")
    colleague = go_to("bo")
    shutil.rmtree(laptop)

    def is_at(attempt, step, saved_step):
        attempts = orchestrator.status("tiny").attempts[attempt - 1 :]
        return [(each.last_step, each.saved_step) for each in attempts] == [(step, saved_step)]

    until(lambda: is_at(1, 5, saved_step=4))
    looking = ("exec", orchestrator.status("tiny").id, "--", "sh", "-c", "echo $ORCHESTRATE_ATTEMPT $MY_SECRET")
    assert orchestrate(*looking).stdout == "1 ***\n"
    hook(aws, HOLD_AT="11")
    aws.take_away()
    until(lambda: is_at(2, 11, saved_step=8))
    # The second loss falls while the controller is dead, and its disk keeps nothing but the key.
    server.kill()
    server.wait()
    shutil.rmtree(tmp_path / "server" / "state" / "serving")
    aws.take_away()
    serve()
    go_to("bo")

    run = orchestrate_json("status", "tiny", "-f")
    assert (run["state"], run["launched_by"], run["controller"]) == ("succeeded", "ada", "remote")
    assert history(run) == [(0, 5, "preempted"), (4, 11, "preempted"), (8, 15, "succeeded")]
    assert [each["provider"] for each in run["attempts"]] == ["aws", "aws", "runpod"]
    orchestrate("fetch", "tiny")
    assert (colleague / "out" / "adapter_model.safetensors").read_bytes() == uninterrupted
    assert orchestrate("logs", "tiny").stdout.count("my secret is ***") == 3
    until(lambda: not aws.alive() and not runpod.alive())

    s3 = aws.client("s3")
    values = [path.read_bytes() for name in ("server", "bo") for path in (tmp_path / name).rglob("*") if path.is_file()]
    for entry in s3.list_objects_v2(Bucket=BUCKET)["Contents"]:
        with suppress(s3.exceptions.NoSuchKey, OSError, EOFError):
            values.append(s3.get_object(Bucket=BUCKET, Key=entry["Key"])["Body"].read())
            values.append(gzip.decompress(values[-1][1:]))
    assert not any(b"planted" in value for value in values)
