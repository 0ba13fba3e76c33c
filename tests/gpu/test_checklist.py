"""The logic of `make test-gpu`, on a CPU."""

import pytest

from orchestrator.catalog.gpus import gpu_table
from orchestrator.planning.memory.ledger import required_gib
from tests.gpu import checklist, checks
from tests.support.jobs import offer_of

pytestmark = pytest.mark.training


def passing(folder, word):
    print("noise")
    return [f"- {word} in {folder.name}"]


def failing(_folder):
    yield "- a first figure"
    raise AssertionError("the weights differ")


@pytest.fixture
def short_rows(monkeypatch):
    monkeypatch.setattr(checks, "LENGTHS", [8 + length // 30 for length in checks.LENGTHS])


@pytest.fixture(autouse=True)
def narrow_models(monkeypatch):
    monkeypatch.setattr(checks, "SMALL", checks.SMALL | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 512})
    monkeypatch.setattr(checks, "HEADS", checks.HEADS | {"head_dim": 16})


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    assert "No NVIDIA GPU" in checklist.main(tmp_path / "report.md")
    assert not list(tmp_path.iterdir())


def test_a_failed_check_is_reported_with_its_figures_and_stops_no_other(tmp_path):
    report = tmp_path / "out" / "report.md"
    assert not checklist.run_checks(report, "# T4", [("First", failing)], [("Second", passing, "fine")], 2)
    text = report.read_text()
    expected = [
        "# T4",
        "## First: FAILED",
        "- a first figure",
        "the weights differ",
        "## Second: ok",
        "- fine in alone",
    ]
    assert sorted(expected, key=text.index) == expected
    assert "noise" not in text


def test_resumes_are_compared_with_an_unbroken_run(tmp_path, short_rows):
    assert list(checks.resumes(tmp_path, "dpo", ("lora",))) == ["- lora, fp32: the weights differ by 0"]


def test_each_recipe_of_a_family_is_resumed(tmp_path):
    (line,) = checks.families_resume(tmp_path, ["mistral3"])
    assert line.endswith("sft lora all-linear: 0; grpo qlora all-linear: 0; dpo full all-linear: 0")


def test_gradients_are_compared_with_one_row_at_a_time(tmp_path, short_rows):
    assert [line.count("as planned") for line in checks.gradients(tmp_path)] == [1, 1, 1]


def test_a_t4_holds_a_case_of_each_size():
    from gpu_peaks import CASES

    steps = [case._replace(precision="fp16").step() for case in CASES]
    assert len({step.shape.hidden for step in steps if required_gib(step) < gpu_table()["T4"].vram_gib}) == 3
    assert all(case.predicted_step_s(offer_of()) > 0 for case in CASES)


def test_a_case_is_measured_if_the_device_holds_it(tmp_path):
    from gpu_peaks import Case

    cases = [Case(checks.DENSE, length=32), Case("meta-llama/Llama-3.1-70B", tuning="full")]
    _, _, row = checks.peaks_and_steps(tmp_path, cases, **checks.SMALL | checks.HEADS)
    assert row.startswith("| Qwen2.5-0.5B sft lora fp32 2x32 ")


def test_all_sides_of_the_speed_comparison_train_alike(tmp_path, monkeypatch):
    import tokens_per_second

    rows = checks.rows_of(checks.spread_lengths(48, median=20, sigma=0.5, longest=64))
    monkeypatch.setattr(tokens_per_second, "make_datasets", lambda *_: {"short rows": rows})
    table = [line.split("|") for line in checks.speed(tmp_path, 3, 1, **checks.SMALL | checks.HEADS) if "e-" in line]
    assert table[0][1].strip() == "ours"
    assert all(float(row[-2]) < 1e-4 for row in table)
