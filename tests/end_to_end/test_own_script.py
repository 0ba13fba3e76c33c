"""A user's own command, through the real command, controller and agent."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.jobs import write_script
from tests.support.processes import history, machine_processes, orchestrate, orchestrate_json

COUNTER = """\
import os, pathlib, signal, sys, time
state = pathlib.Path(os.environ["ORCHESTRATE_CHECKPOINT_DIR"], "state")
seen = state.read_text().split() if state.exists() else []
seen.append(os.environ["ORCHESTRATE_ATTEMPT"])
if seen[-1] == "3":
    pathlib.Path(os.environ["ORCHESTRATE_OUTPUT_DIR"], "seen.txt").write_text(" ".join(seen))
    sys.exit()
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), state.write_text(" ".join([*seen, "notice"])), sys.exit()))
with state.open("w") as file:
    file.write("half-written")
    file.flush()
    time.sleep(2 * sys.platform.startswith("linux"))
    file.seek(0), file.truncate(), file.write(" ".join(seen))
time.sleep(600)
"""
TRAINER = """\
import os, time
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
import trl

folder, model = os.environ.get("ORCHESTRATE_CHECKPOINT_DIR", "saves"), os.environ["MODEL"]
shared = dict(max_steps=12, use_cpu=True, bf16=False, learning_rate=1e-2, disable_tqdm=True, logging_steps=2)
rows = Dataset.from_list([{"prompt": f"what follows {n} ?", "completion": f" it is {n + 1}"} for n in range(8)])
parts = dict(train_dataset=rows, peft_config=LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))
if os.environ["STYLE"] == "plain":
    class Hold(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            time.sleep(600 * (f"{os.environ.get('ORCHESTRATE_ATTEMPT')}:{state.global_step}" in {"1:4", "2:7"}))

    config = trl.SFTConfig(folder, per_device_train_batch_size=2, save_steps=3, save_total_limit=1, **shared)
    config.hub_token = os.environ["MY_TOKEN"]
    trainer = trl.SFTTrainer(model, config, callbacks=[Hold()], **parts)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
else:
    from orchestrator_training.callback import attach

    cycles = dict(per_device_train_batch_size=4, steps_per_generation=2, num_generations=2, max_completion_length=4)
    reward = lambda completions, **_: [len(each) for each in completions]
    trainer = trl.GRPOTrainer(model, reward, trl.GRPOConfig("mine", **cycles, **shared), **parts)
    attach(trainer)
    trainer.train()
trainer.save_model(os.environ["ORCHESTRATE_OUTPUT_DIR"])
"""


def test_any_script_gets_its_whole_checkpoint_back_and_a_signal_on_notice(tmp_path, home):
    job = write_script(tmp_path, COUNTER, command="python train.py\necho after", resources={"vram": "20GiB"})
    run = orchestrate_json("launch", job, "--rehearse", "--kill-at", 1, "--preempt-at", 2)
    assert history(run) == [(0, 1, "preempted"), (1, 3, "preempted"), (3, 3, "succeeded")]
    assert (tmp_path / "out" / "seen.txt").read_text() == "1 2 notice 3"
    assert all(each["vram_gib"] >= 20 for each in run["attempts"])
    assert (orchestrate("logs", run["id"]).stdout.count("after"), machine_processes(home)) == (1, [])


ORDINARY = """\
import os, pathlib, time
saves, out = (pathlib.Path(os.environ[f"ORCHESTRATE_{name}_DIR"]) for name in ("CHECKPOINT", "OUTPUT"))
step, total = (int((saves / name).read_text()) if (saves / name).exists() else 0 for name in ("step", "total"))
log = (saves / "log.txt").open("w")
while step < 4:
    step += 1
    total += step
    for _ in range(10):
        print("working", file=log, flush=True)
        with (saves / "metrics.csv").open("a") as metrics:
            print(step, file=metrics)
        time.sleep(0.3)
    if step == 1:
        (out / "best_model.bin").write_text("early")
    (saves / "total").write_text(str(total))
    time.sleep(2)
    (saves / "step").write_text(str(step))
(out / "total.txt").write_text(str(total))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which files are open")
def test_a_script_with_open_logs_a_slow_save_and_an_early_output_survives_a_kill(tmp_path):
    run = orchestrate_json("launch", write_script(tmp_path, ORDINARY), "--kill-at", 2)
    assert [attempt["resumed_from"] for attempt in run["attempts"]] == [0, 2]
    assert [(tmp_path / "out" / name).read_text() for name in ("best_model.bin", "total.txt")] == ["early", "10"]


def test_what_a_failing_script_wrote_can_be_fetched(tmp_path):
    command = "printf weights | tee $ORCHESTRATE_OUTPUT_DIR/model.bin $ORCHESTRATE_CHECKPOINT_DIR/state; exit 1"
    run = orchestrate_json("launch", write_script(tmp_path, "", command=command), expect=1)
    assert f"orchestrate fetch {run['id']}" in str(run["events"])
    assert orchestrate_json("fetch", run["id"])["finished"] is False
    assert [(tmp_path / "out" / name).read_text() for name in ("model.bin", "checkpoint/state")] == ["weights"] * 2


def test_a_model_that_is_left_outside_the_output_folder_is_the_result(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "planted-token-of-some-length")
    command = (
        "mkdir -p runs/a .cache env; echo w | tee runs/a/model.bin .cache/x id_rsa env/pyvenv.cfg env/x "
        "$ORCHESTRATE_CHECKPOINT_DIR/last.bin; echo $MY_TOKEN > args.json; ln -s /etc/hostname link"
    )
    assert orchestrate_json("launch", write_script(tmp_path, "", command=command))["has_result"]
    kept = sorted(str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert kept == ["checkpoint/last.bin", "orchestrate.json", "runs/a/model.bin"]


def test_setup_installs_into_an_environment_of_the_run_and_the_command_sees_its_variables(tmp_path):
    with zipfile.ZipFile(tmp_path / "mine-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("mine.py", "")
        wheel.writestr("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
        wheel.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("mine-1.dist-info/RECORD", "")
    script = (
        "#!/usr/bin/env python\nimport mine, os, pydantic\nprint(os.environ['TEXT'], os.environ['ORCHESTRATE_RUN_ID'])"
    )
    keys = {
        "command": "./train.py",
        "setup": "pip install --no-index *.whl; command -v hf",
        "env": {"TEXT": "$(a) 'b'"},
    }
    job = write_script(tmp_path, script, **keys)
    (tmp_path / "train.py").chmod(0o755)
    run = orchestrate_json("launch", job, env=os.environ | {"PATH": os.defpath})
    assert (run["has_result"], (tmp_path / "out").exists()) == (False, False)
    assert f"$(a) 'b' {run['id']}" in orchestrate("logs", run["id"]).stdout
    assert "left nothing in ORCHESTRATE_OUTPUT_DIR" in str(run["events"])
    assert subprocess.run([sys.executable, "-c", "import mine"], capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"setup": "echo no disk; false; true"}, "setup exited with status 1\nno disk"),
        ({"command": "python train.py | cat"}, "ZeroDivisionError"),
    ],
)
def test_a_failing_command_or_setup_fails_once_with_its_last_lines(tmp_path, keys, said):
    run = orchestrate_json("launch", write_script(tmp_path, "1 / 0", **keys), expect=1)
    assert (history(run), said in run["message"]) == ([(0, 0, "user_error")], True)


def test_a_resume_names_the_files_and_variables_that_have_changed_and_minds_no_others(tmp_path):
    job = write_script(tmp_path, "1 / 0")
    run = orchestrate_json("launch", job, expect=1)
    write_script(tmp_path, "1 / 0", limits={"budget": 9})
    (tmp_path / "launch.txt").write_text("a log")
    assert len(orchestrate_json("resume", run["id"], expect=1)["attempts"]) == 2
    write_script(tmp_path, "pass", env={"RATE": 2})
    assert "env and train.py changed since" in orchestrate("resume", run["id"], expect=2).stderr


def by_itself(folder, variables):
    """The adapter of the same script, run by hand."""
    (folder / "by-hand" / "saves").mkdir(parents=True)
    environment = os.environ | variables | {"ORCHESTRATE_OUTPUT_DIR": "result"}
    subprocess.run([sys.executable, folder / "train.py"], cwd=folder / "by-hand", env=environment, check=True)
    return (folder / "by-hand" / "result" / "adapter_model.safetensors").read_bytes()


@pytest.mark.training
def test_a_trainer_script_without_the_callback_survives_a_notice_and_a_kill(tmp_path, tiny_model, home, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "planted-token")
    job = write_script(tmp_path, TRAINER, env=(variables := {"MODEL": str(tiny_model), "STYLE": "plain"}))
    run = orchestrate_json("launch", job, "--preempt-at", 3, "--kill-at", 6)
    assert [each["resumed_from"] for each in run["attempts"]] == [0, 3, 6]
    assert (tmp_path / "out" / "adapter_model.safetensors").read_bytes() == by_itself(tmp_path, variables)
    assert not [path for path in (home / "store").rglob("*.*") if b"planted-token" in path.read_bytes()]


@pytest.mark.training
def test_one_line_gives_a_trainer_script_progress_and_an_exact_resume(tmp_path, tiny_model):
    variables = {"MODEL": str(tiny_model), "STYLE": "attached"}
    keys = {"command": "python train.py && echo exported", "checkpoint": {"every": "6 steps"}}
    job = write_script(tmp_path, TRAINER, env=variables, **keys)
    # An epoch has four steps. The notice comes within a cycle of two, and the kill in the second epoch.
    run = orchestrate_json("launch", job, "--preempt-at", 3, "--kill-at", 8)
    assert history(run) == [(0, 4, "preempted"), (4, 8, "preempted"), (6, 12, "succeeded")]
    assert (run["total_steps"], run["reward"] > 0) == (12, True)
    assert run["tokens_per_second"] > 0
    assert orchestrate("logs", run["id"]).stdout.count("exported") == 1
    assert (tmp_path / "out" / "adapter_model.safetensors").read_bytes() == by_itself(tmp_path, variables)
