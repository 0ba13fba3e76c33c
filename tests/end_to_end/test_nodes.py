"""Two agents on this computer, each with a folder of its own, stand in for two machines."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from safetensors.numpy import load

import orchestrator
from tests.support.jobs import write_script
from tests.support.processes import (
    end_processes_of,
    first_of,
    history,
    hook,
    kill_each,
    machine_processes,
    orchestrate_json,
    until,
)

TWO_NODES = {"providers": "local", "nodes": 2}


def second_node(home):
    return first_of(machine_processes(home), lambda each: "--node=1" in each.cmdline())


@pytest.mark.training
def test_a_sharded_run_survives_a_notice_to_one_node_and_the_loss_of_one(job, uninterrupted, home, monkeypatch):
    hook(monkeypatch, HOLD_AT="1:3,2:9")
    run = orchestrator.launch(job, ["resources={providers: local, nodes: 2, parallel: fsdp}", "lora.dropout=0"])

    def reached(attempt, step, saved_step):
        return [(each.last_step, each.saved_step) for each in orchestrator.status(run.id).attempts[attempt - 1 :]] == [
            (step, saved_step)
        ]

    until(lambda: reached(1, 3, 0))
    second_node(home).send_signal(signal.SIGTERM)
    until(lambda: reached(2, 9, 8))
    kill_each(lost := [second_node(home), *second_node(home).children()])
    until(lambda: not set(lost) & set(machine_processes(home)))
    # This ends its hold, and it finds the other process gone.
    first = first_of(machine_processes(home), lambda each: each.environ().get("RANK") == "0" and not each.children())
    assert "torch.distributed.run" in first.parent().parent().cmdline()
    first.terminate()
    done = orchestrator.wait(run.id).model_dump()
    assert history(done) == [(0, 3, "preempted"), (3, 9, "preempted"), (8, 15, "succeeded")]
    assert [each["evidence"] for each in done["attempts"][:2]] == [
        "node 1: the machine was given notice",
        "node 1 vanished without notice",
    ]
    assert (done["attempts"][2]["nodes"], done["attempts"][2]["gpus_used"]) == (2, 2)
    assert "holds 50% of the weights" in "".join(line.text for line in orchestrator.logs(run.id))
    assert load((job.parent / "out" / "adapter_model.safetensors").read_bytes()).keys() == load(uninterrupted).keys()
    assert done["eval_loss_after"] < done["eval_loss_before"]


@pytest.mark.training
def test_an_exported_task_trains_on_both_nodes(job, tmp_path, monkeypatch):
    settings = ["resources.nodes=2", "train.steps=2", f"checkpoint.store={tmp_path}/shared disk"]
    task = YAML(typ="safe").load(Path(orchestrator.export_skypilot(job, settings).files[0]))
    (activate := tmp_path / "orchestrate-venv" / "bin" / "activate").parent.mkdir(parents=True)
    activate.write_text(f"PATH={Path(sys.executable).parent}:$PATH")
    cluster = {"HOME": str(tmp_path), "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2", "SKYPILOT_TASK_ID": "sky-1"}
    home = tmp_path / "orchestrate-state" / "sky-1"
    nodes = [
        subprocess.Popen(
            ["bash", "-c", task["run"]],
            cwd=task["workdir"],
            env={**os.environ, **cluster, "SKYPILOT_NODE_RANK": str(node)},
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        for node in range(2)
    ]
    try:
        said = [each.communicate(timeout=300)[0] for each in reversed(nodes)]
    finally:
        for each in nodes:
            if each.poll() is None:
                os.killpg(each.pid, signal.SIGKILL)
        end_processes_of(home)
    assert [each.returncode for each in nodes] == [0, 0]
    assert "holds 100% of the weights" in said[0]
    monkeypatch.setenv("ORCHESTRATE_HOME", str(home))
    (run,) = orchestrator.runs()
    assert (run.state, run.attempts[0].nodes, run.attempts[0].gpus_used) == ("succeeded", 2, 2)
    assert (job.parent / "out" / "adapter_model.safetensors").exists()


@pytest.mark.training
def test_torchrun_spans_the_nodes_without_flags(tmp_path):
    script = (
        "import os, pathlib, torch, torch.distributed as d\n"
        "d.init_process_group('gloo'); d.all_reduce(total := torch.tensor(10 ** d.get_rank()))\n"
        "pathlib.Path(os.environ['ORCHESTRATE_OUTPUT_DIR'], 'total').write_text(str(int(total)))\n"
        "d.barrier(); os._exit(0)"
    )
    orchestrate_json("launch", write_script(tmp_path, script, command="torchrun train.py", resources=TWO_NODES))
    assert (tmp_path / "out" / "total").read_text() == "11"


def test_an_error_on_the_second_node_fails_the_run_with_its_words(tmp_path, home):
    script = "import os, time\n1 / (os.environ['NODE_RANK'] == '0')\ntime.sleep(600)"
    run = orchestrate_json("launch", write_script(tmp_path, script, resources=TWO_NODES), expect=1)
    assert (run["state"], history(run)) == ("failed", [(0, 0, "user_error")])
    assert run["message"].startswith("on node 1, the command exited with status 1")
    assert "ZeroDivisionError" in run["message"]


@pytest.mark.training
def test_a_hang_under_torchrun_shows_the_scripts_stack_and_not_the_launchers(tmp_path):
    script = "import time\ndef my_hang(): time.sleep(600)\nprint('ready'); my_hang()"
    command = "torchrun --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 train.py"
    keys = {"command": command, "limits": {"stall": "15s", "max_attempts": 1}}
    run = orchestrate_json("launch", write_script(tmp_path, script, **keys), expect=1)
    assert "in my_hang" in run["attempts"][0]["evidence"]
    assert "_invoke_run" not in "".join(line.text for line in orchestrator.logs(run["id"]))
