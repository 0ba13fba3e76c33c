"""What `why` makes of a GPU that ran out of memory."""

import io

import pytest
from rich.console import Console

from orchestrator.cli.views.runs import show_explanation
from orchestrator.run.explanation import explain
from orchestrator.run.out_of_memory import read_torch_error
from orchestrator.store.readings import History, MachineReading, Readings
from orchestrator.store.records import EndReason, utc_now
from orchestrator_training.agent.exits import last_words
from orchestrator_training.trainer.errors import explain_error
from tests.support.world import World


def torch_error(requested="2.00 GiB", free="1.00 GiB", allocated="13.00 GiB", unused="128.00 MiB", total="14.56 GiB"):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested}. GPU 0 has a total capacity of "
        f"{total} of which {free} is free. Including non-PyTorch memory, this process has 13.56 GiB memory in use. Of "
        f"the allocated memory {allocated} is allocated by PyTorch, and {unused} is reserved by PyTorch but "
        "unallocated."
    )


def explained(folder, error, peak_gib=None, readings=None, **keys):
    world = World(folder, limits={"max_attempts": 1}, **keys)
    world.look()
    world.beat(step=7, peak_gib=peak_gib, readings=readings)
    world.end(EndReason.CUDA_OUT_OF_MEMORY, error)
    return explain(world.look(), world.now)


@pytest.mark.parametrize(
    "text",
    [
        torch_error(),
        torch_error().replace("capacity", "capacty"),
        torch_error().replace("GPU 0", "GPU \x00").replace(". ", ".\n  "),
        torch_error().replace(
            "PyTorch, and", "PyTorch, with 22.00 MiB allocated in private pools (e.g., CUDA Graphs), and"
        ),
        torch_error().replace("Of the", "Process 7 has 1.00 GiB memory in use. 14.00 GiB allowed; Of the"),
        f"the command exited with status 1\n[rank1]: {torch_error()}\n{torch_error(requested='9.00 GiB')}",
    ],
)
def test_the_figures_are_read_from_each_form_of_torchs_message(text):
    figures = {"requested_gib": 2, "total_gib": 14.56, "free_gib": 1, "allocated_gib": 13, "reserved_gib": 13.125}
    assert read_torch_error(text).model_dump() == pytest.approx(figures)


def test_every_unit_is_read():
    measured = read_torch_error(torch_error(requested="512.00 KiB", free="0 bytes"))
    assert (measured.requested_gib, measured.free_gib) == (2**-11, 0)


@pytest.mark.parametrize(
    ("error", "gap"),
    [
        (torch_error(), "above_ledger"),
        (torch_error(requested="40.00 GiB"), "one_tensor"),
        (torch_error(allocated="3.00 GiB"), "outside_pytorch"),
        (torch_error(allocated="9.00 GiB", unused="4.00 GiB"), "fragmentation"),
        (torch_error("256.00 MiB", "0 bytes", "512.00 MiB", total="1.10 GiB"), "smaller_gpu"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "unmeasured"),
    ],
)
def test_the_gap_is_named(tmp_path, error, gap):
    assert explained(tmp_path, error).out_of_memory.gap == gap


def test_the_ledger_is_that_of_the_failed_attempt_and_stands_beside_the_measurement(tmp_path):
    why = explained(tmp_path, torch_error(), hub_id="Qwen/Qwen2.5-3B-Instruct", train={"max_length": 2048})
    predicted = why.out_of_memory.predicted
    assert sum(predicted.terms_gib.values()) == pytest.approx(predicted.tensor_peak_gib, abs=0.01)
    assert predicted.tensor_peak_gib == pytest.approx(why.attempts[0].predicted_peak_gib, rel=0.02)
    assert "tuning=qlora" in why.out_of_memory.savings_gib
    screen = Console(file=io.StringIO(), width=120, markup=False)
    show_explanation(screen, why)
    (row,) = (line.split() for line in screen.file.getvalue().splitlines() if line.startswith("  weights"))
    assert row == ["weights", f"{predicted.terms_gib['weights']:.2f}", "allocated", "13.00"]


@pytest.mark.parametrize(
    ("peak_gib", "total_gib", "gap"), [(14.5, 15, "full"), (6, 15, "sudden"), (7.5, 8, "smaller_gpu")]
)
def test_the_machines_readings_stand_in_for_an_error_without_figures(tmp_path, peak_gib, total_gib, gap):
    history = History(began_at=utc_now(), every_s=5)
    readings = Readings(latest=MachineReading(), history=history, gpu_peak_gib=peak_gib, gpu_total_gib=total_gib)
    why = explained(tmp_path, "RuntimeError: CUDA error: out of memory", peak_gib=5, readings=readings)
    screen = Console(file=io.StringIO(), width=120, markup=False)
    show_explanation(screen, why)
    shown = " ".join(screen.file.getvalue().split())
    assert why.out_of_memory.gap == gap
    assert f"highest reading {peak_gib:.2f}" in shown
    assert "peak of earlier steps 5.00" in shown


def test_steps_that_kept_to_the_ledger_point_to_what_came_later(tmp_path):
    assert "Up to step 7" in explained(tmp_path, torch_error(), peak_gib=0.5).out_of_memory.finding


def test_a_users_own_command_has_the_measurement_alone(tmp_path):
    world = World(tmp_path, limits={"max_attempts": 1}, command="python train.py")
    world.database.update("run", lambda run: run.but(workload=run.workload.but(model=None, total_steps=0)))
    world.look()
    world.end(EndReason.CUDA_OUT_OF_MEMORY, torch_error())
    memory = explain(world.look(), world.now).out_of_memory
    assert (memory.predicted, memory.measured.needed_gib, "resources.vram" in memory.advice) == (None, 15, True)


def test_the_figures_outlast_a_librarys_own_error_and_torchruns_summary():
    wrapped = RuntimeError("No executable batch size found")
    wrapped.__context__ = RuntimeError(torch_error())
    assert read_torch_error(explain_error(wrapped).evidence)
    summary = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\ntrain.py FAILED"
    assert read_torch_error(last_words(f"[rank0]: {torch_error()}\n{summary}", summary))
    assert last_words(f"{torch_error()}\nretrying\nKeyError: 'text'", "KeyError: 'text'") == "KeyError: 'text'"
