"""`keep_for` and `rm`, with the real command, controller and agent."""

import pytest

from orchestrator.market.settings import save_settings
from tests.support.processes import orchestrate, orchestrate_json

pytestmark = pytest.mark.training

HERE = ("--set", "resources.providers=local")


def test_a_controller_lets_files_expire_and_a_forced_rm_ends_a_machine_that_is_writing(job, tmp_path):
    done = orchestrate_json("launch", job, *HERE)["id"]
    save_settings({"keep_for": "1s"})
    orchestrate("controller", "--once")
    assert orchestrate_json("gc")["stores"][0]["by_kind"].keys() == {"results", "code", "logs", "records"}

    going = orchestrate_json("launch", job, *HERE, "--set", "train.steps=100000", "--detach")["id"]
    assert "is still going" in orchestrate("rm", going, "--yes", expect=2).stderr
    assert orchestrate_json("rm", done, going, "--force", "--yes")["freed_bytes"] > 0
    inventory = orchestrate_json("gc")
    assert (inventory["machines"], list(inventory["stores"][0]["by_kind"])) == ([], ["records"])
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()
