"""Which states of a script's checkpoint folder are uploaded."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from orchestrator.store.records import Assignment, Task
from orchestrator_training.agent import script_files, script_folder, stray_files
from orchestrator_training.channel import AttemptSpec
from tests.support.jobs import job_with

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which files are open")
OUT = ".orchestrate-output/"


class Machine:
    """A script and the agent's watch over it, on a clock that is only a number."""

    def __init__(self, folder, clock, restored=None):
        task = Task(run_id="r", job=job_with(), model="", revision=None, total_steps=0, fingerprint="job")
        assignment = Assignment(attempt=1, micro_batch=1, precision="fp32", on_cpu=True)
        self.order, self.clock, self.stored = AttemptSpec(task=task, assignment=assignment, folder=folder), clock, []
        self.root = shutil.copytree(restored, self.order.restored) if restored else self.order.restored
        for each in (self.root, self.order.result):
            each.mkdir(parents=True, exist_ok=True)
        self.folder = script_folder.CheckpointFolder(self.order)

    def write(self, *names, text="x", mode="w"):
        for name in names:
            path = self.order.result / name.removeprefix(OUT) if name.startswith(OUT) else self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode) as file:
                file.write(str(text))
            self.clock.now += 0.001
            os.utime(path, (self.clock.now, self.clock.now))

    def save(self, name, **state):
        self.write(f"{name}/model.safetensors", f"{name}/training_args.bin")
        state |= {"global_step": int(name.rpartition("-")[2]), "max_steps": 100, "log_history": [], "total_flos": 0}
        self.write(f"{name}/trainer_state.json", text=json.dumps(state))

    def wait(self, seconds, meanwhile=lambda: None):
        """Returns the checkpoints that were taken in that time."""
        before, until = len(self.stored), self.clock.now + seconds - 0.01
        while self.clock.now < until:
            meanwhile()
            self.clock.now += max(0.2, (until - self.clock.now) / 10)
            self.keep(self.folder.take())
        return self.stored[before:]

    def keep(self, saved):
        if saved:
            self.taken = self.order.checkpoint(saved.step)
            files = (
                path for path in self.taken.rglob("*") if path.is_file() and path.name != script_folder.USUAL_FILES
            )
            self.stored.append({str(path.relative_to(self.taken)): path.read_text() for path in files})
        return saved and self.stored[-1]

    def values(self, *names):
        return [tuple(files.get(name) for name in names) for files in self.stored]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=1e9)
    for module in (script_files, script_folder):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    return Machine(tmp_path / "first", clock)


def pairs(*steps):
    return [(str(step), str(step)) for step in steps]


def test_logs_and_arguments_are_no_checkpoint_and_hold_none_up(machine):
    machine.write("train.log", "runs/events.out.tfevents.1", "training_args.bin", "next.tmp/state.pt")
    assert machine.wait(20) == []
    machine.write("state.pt")
    with (machine.root / "train.log").open("a"):
        assert machine.wait(20) == [{"state.pt": "x"}]


@LINUX
@pytest.mark.parametrize(
    ("name", "mode", "first"),
    [
        ("log.txt", "w", 0),
        ("notes.txt", "a", 0),
        ("train_metrics.csv", "w", 0),
        ("runs.db", "w", 1),
        (OUT + "a.log", "w", 0),
    ],
)
def test_a_file_that_stays_open_holds_no_save_up_and_goes_along_in_whole_lines(machine, name, mode, first):
    path = machine.order.result / name.removeprefix(OUT) if name.startswith(OUT) else machine.root / name
    with path.open(mode) as log:
        for step in range(10):
            print(f"line {step}\nunfinished ", end="", file=log, flush=True)
            machine.write("state.pt", text=step)
            machine.wait(3)
    assert machine.values("state.pt") == [(str(step),) for step in range(first, 10)]
    assert machine.stored[-1][name].endswith("line 9\n")


@pytest.mark.parametrize(("name", "mode"), [("metrics.csv", "a"), ("results.jsonl", "a"), ("status.json", "w")])
def test_a_file_that_changes_at_every_step_holds_no_save_up(machine, name, mode):
    for step in range(10):
        machine.wait(2, meanwhile=lambda: machine.write(name, text=f"{machine.clock.now}\n", mode=mode))
        machine.write("state.pt", text=step)
    machine.wait(20)
    assert {state for (state,) in machine.values("state.pt")} >= set(map(str, range(10)))
    assert mode == "w" or len(machine.stored) == 10


@pytest.mark.parametrize("state", [{"step": 3}, {"global_step": 3, "max_steps": 3}])
def test_a_scripts_own_state_file_and_arguments_are_not_taken_for_a_trainers(machine, state):
    for step in range(10):
        machine.write(f"checkpoint-{step}/trainer_state.json", text=json.dumps(state))
        machine.write(f"checkpoint-{step}/training_args.bin", f"checkpoint-{step}/model.pt")
        machine.wait(3)
    assert [f"checkpoint-{step}/model.pt" in files for step, files in enumerate(machine.stored)] == [True] * 10


def test_results_that_are_only_appended_are_the_checkpoint(machine):
    for _ in range(130):
        machine.wait(1, meanwhile=lambda: machine.write("results.jsonl", text="{}\n", mode="a"))
    assert len(machine.stored) == 2
    assert machine.stored[1]["results.jsonl"].count("\n") > 500


@pytest.mark.parametrize(("within_s", "between_s"), [(2, 6), (2, 1), (2, 0.4), (8, 3), (0.4, 0.4), (40, 600)])
@pytest.mark.parametrize("names", [("model.pt", "optimizer.pt"), ("rank0.pt", "rank1.pt"), ("a", "more/b")])
def test_a_save_with_a_pause_between_its_files_is_never_taken_torn(machine, names, within_s, between_s):
    for step in range(5):
        machine.wait(between_s)
        machine.write(names[0], text=step)
        machine.wait(within_s)
        machine.write(names[1], text=step)
    machine.wait(2)
    assert machine.values(*names) == pairs(0, 1, 2, 3, 4)


@pytest.mark.parametrize("names", [("step-{}/a.pt", "step-{}/b.pt"), ("a_{}.pt", "b_{}.pt"), ("{}/0.pt", "{}/1.pt")])
def test_the_same_holds_where_each_save_has_new_names(machine, names):
    for step in range(5):
        machine.write(names[0].format(step))
        machine.wait(2)
        machine.write(names[1].format(step))
        machine.wait(3)
    assert [len(files) for files in machine.stored] == [2, 4, 6, 8, 10]


def test_a_save_that_takes_far_longer_than_usual_is_waited_for_and_the_user_is_told(machine):
    for step in range(2):
        machine.write("a", "b", text=step)
        machine.wait(3)
    machine.write("a", text=2)
    assert (machine.wait(600), machine.folder.obstacle) == ([], "the command's latest save lacks b")
    machine.write("b", text=2)
    assert (machine.wait(2), machine.folder.obstacle) == ([{"a": "2", "b": "2"}], "")


def test_a_file_that_comes_last_in_a_save_may_also_be_written_at_the_start(machine):
    machine.write("config.json", "step", text=0)
    for step in range(1, 5):
        machine.wait(60)
        machine.write("model", text=step)
        machine.wait(2)
        machine.write("step", text=step)
    machine.wait(2)
    assert machine.values("model", "step") == [(None, "0"), *pairs(1, 2, 3, 4)]


def test_a_file_that_only_some_saves_have_costs_none_of_them(machine):
    for step, is_best in enumerate([True, True, False, False, True, False]):
        machine.write("last", *["best"] * is_best, text=step)
        machine.wait(30)
    assert machine.values("last", "best") == [*pairs(0, 1), ("2", "1"), ("3", "1"), *pairs(4), ("5", "4")]


@LINUX
def test_a_file_that_is_being_written_is_waited_for_and_the_user_is_told(machine):
    machine.write("step", text=1)
    with (machine.root / "model.pt").open("wb") as file:
        file.write(b"\0half"), file.flush()
        assert (machine.wait(60), machine.folder.obstacle) == ([], "the command is still writing model.pt")


def test_a_script_that_never_saves_is_told_of(machine):
    machine.wait(1700)
    assert machine.folder.obstacle == ""
    machine.wait(200)
    assert "has saved nothing" in machine.folder.obstacle


def test_a_small_change_to_a_large_folder_does_not_send_it_all_again_at_once(machine, monkeypatch):
    monkeypatch.setattr(script_folder, "LARGE_BYTES", 100)
    machine.write("model.pt", text="x" * 10_000)
    for step in range(40):
        machine.write("status.json", text=step)
        machine.wait(2)
    assert len(machine.stored) == 2


@pytest.mark.parametrize(
    ("before", "after", "status", "kept"),
    [
        ("", "ab", 0, ("2", "2")),
        ("", "ab", 143, ("2", "2")),
        ("a", "b", 0, ("2", "2")),
        ("", "c", 0, ("1", "1")),
        ("a", "", 0, None),
        ("a", "", 143, None),
        ("", "a", 0, ("2", "1")),
        ("a", "c", 0, None),
        ("", "ab", 137, None),
    ],
)
def test_what_a_script_writes_around_the_signal_is_taken_only_if_it_is_whole(machine, before, after, status, kept):
    for step in range(2):
        machine.write("a", "b", text=step)
        machine.wait(3)
    machine.write(*before, text=2)
    machine.wait(2)
    machine.folder.record_stop_signal()
    machine.write(*after, text=2)
    files = machine.keep(machine.folder.take_last(status))
    assert (files and (files["a"], files["b"])) == kept


def test_the_output_folder_comes_back_as_it_was_at_the_checkpoint(machine, tmp_path):
    machine.write(OUT + "samples/first.txt")
    assert machine.wait(20) == [], "without a checkpoint the script starts over"
    machine.write("state.pt")
    machine.wait(20)
    machine.write(OUT + "best_model.bin", OUT + "train.log", OUT + "next.tmp")
    machine.wait(2)
    second = Machine(tmp_path / "second", machine.clock, machine.taken)
    assert sorted(path.name for path in second.order.result.rglob("*.*")) == [
        "best_model.bin",
        "first.txt",
        "train.log",
    ]
    assert ([path.name for path in second.root.iterdir()], second.wait(20)) == (["state.pt"], [])


def test_a_trainers_checkpoint_counts_once_its_state_is_whole_whatever_came_before(machine):
    for text in ("1", "22", "333"):
        machine.write("notes.txt", OUT + "best.bin", text=text)
        assert machine.wait(20)
    machine.write("checkpoint-2/config.json")
    assert not machine.wait(60)
    machine.write("checkpoint-2/training_args.bin", "checkpoint-2/trainer_state.json", text='{"global_')
    assert not machine.wait(60)
    machine.save("checkpoint-2")
    (files,) = machine.wait(0.2)
    assert files.keys() == {
        "checkpoint-2/config.json",
        "checkpoint-2/model.safetensors",
        "checkpoint-2/trainer_state.json",
        "notes.txt",
        OUT + "best.bin",
    }
    machine.save("checkpoint-100")
    assert not machine.wait(20)


def test_each_stage_keeps_its_newest_and_best_checkpoint_under_the_new_machines_path(machine, tmp_path):
    for name in ("sft/checkpoint-50", "dpo/checkpoint-10", "dpo/checkpoint-20"):
        machine.save(name)
        assert machine.wait(0.2)
    machine.save("dpo/checkpoint-30", best_model_checkpoint=str(machine.root / "dpo" / "checkpoint-10"))
    folders = {name.rpartition("/")[0] for name in machine.wait(0.2)[0]}
    assert folders == {"sft/checkpoint-50", "dpo/checkpoint-10", "dpo/checkpoint-30"}
    second = Machine(tmp_path / "second", machine.clock, machine.taken)
    state = json.loads((second.root / "dpo/checkpoint-30/trainer_state.json").read_text())
    assert (state["best_model_checkpoint"], second.wait(20)) == (str(second.root / "dpo/checkpoint-10"), [])


def test_a_link_comes_back_as_a_link(machine, tmp_path):
    machine.write("step-3/state.pt")
    (machine.root / "latest").symlink_to(machine.root / "step-3")
    machine.wait(20)
    latest = Machine(tmp_path / "second", machine.clock, machine.taken).root / "latest"
    assert (latest.is_symlink(), latest.resolve()) == (True, latest.with_name("step-3"))


def test_of_a_working_folder_the_newest_files_that_fit_are_kept(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(stray_files, "MAX_BYTES", 10)
    machine.write("train.py")
    found = stray_files.StrayFiles(machine.root, ())
    machine.write("dataset", "early.pt", "final.pt", text="12345")
    assert found.move_into(tmp_path / "to") == (["final.pt", "early.pt"], ["dataset"])


@pytest.mark.parametrize("pause_s", [0.6, 3])
def test_a_table_that_gains_a_line_with_each_save_is_stored_in_step_with_it(machine, pause_s):
    for step in range(1, 6):
        machine.write("weights", text=step)
        machine.wait(pause_s)
        machine.write("history.csv", text=f"{step}\n", mode="a")
        machine.wait(5)
    assert [(weights, table.split()[-1]) for weights, table in machine.values("weights", "history.csv")] == pairs(
        *range(1, 6)
    )


@LINUX
@pytest.mark.parametrize("name", ["runs.db", "predictions.h5"])
def test_a_file_that_is_open_in_the_output_folder_holds_no_save_up(machine, name):
    machine.write(OUT + name, text="\0")
    machine.wait(1)
    with (machine.order.result / name).open("r+b") as file:
        for step in range(5):
            file.write(b"\0"), file.flush()
            machine.write("state.pt", text=step)
            machine.wait(3)
    assert machine.values("state.pt") == [(str(step),) for step in range(5)]
    assert OUT + name in machine.stored[-1]


def test_a_link_in_the_output_folder_comes_back_as_a_link(machine, tmp_path):
    machine.write("state.pt", OUT + "epoch1/model.bin")
    (machine.order.result / "latest").symlink_to("epoch1")
    (machine.order.result / "state").symlink_to(machine.root / "state.pt")
    machine.wait(20)
    result = Machine(tmp_path / "second", machine.clock, machine.taken).order.result
    assert (str((result / "latest").readlink()), (result / "state").read_text()) == ("epoch1", "x")


def test_the_next_attempt_knows_which_files_make_a_save(machine, tmp_path):
    for step in range(3):
        machine.write("a", "b", text=step)
        machine.wait(3)
    second = Machine(tmp_path / "second", machine.clock, machine.taken)
    second.write("a", text=3)
    assert second.wait(200) == []
    second.write("b", text=3)
    assert second.wait(200) == [{"a": "3", "b": "3"}]


def test_names_that_never_come_round_are_stored_all_the_same(machine):
    for name in "abcdefghijklmnop":
        machine.write(name)
        machine.wait(5)
    assert len(machine.stored) >= 2


def test_two_numbered_files_of_one_save_are_not_taken_for_two_saves(machine):
    for step in range(3):
        machine.write("layer1.npy", text=step)
        machine.wait(2)
        machine.write("layer2.npy", text=step)
        machine.wait(30)
    assert machine.values("layer1.npy", "layer2.npy") == pairs(0, 1, 2)


def test_a_first_save_that_a_failure_follows_is_kept(machine):
    machine.wait(3600)
    machine.write("model.pt")
    assert machine.wait(90) == []
    assert machine.keep(machine.folder.take_last(1)) == {"model.pt": "x"}
