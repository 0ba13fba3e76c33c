import pytest

import orchestrator
from orchestrator.planning.memory.ledger import make_ledger
from tests.support.jobs import job_with, shape_of, write_job

LLAMA_8B, LLAMA_70B, MIXTRAL = "meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-70B", "mistralai/Mixtral-8x7B-v0.1"


def test_the_ledger_and_the_plan_size_the_same_disk(tmp_path):
    job = write_job(tmp_path, "tuning: full", model=LLAMA_8B)
    ledger = orchestrator.ledger(job)
    assert ledger.checkpoint_gib == pytest.approx(12 * ledger.parameters / 2**30, abs=0.01)
    assert ledger.disk_gib == orchestrator.plan(job).disk_gib
    assert ledger.host_ram_gib > ledger.checkpoint_gib


def test_a_merge_takes_no_gpu_memory_and_holds_the_whole_model_only_for_the_first_editions_experts():
    def ledger(model, merge, **keys):
        return make_ledger(job_with(tuning="qlora", output={"merge": merge}, **keys), shape_of(model))

    plain, merged = ledger(LLAMA_70B, False), ledger(LLAMA_70B, True)
    assert (merged.required_gib, merged.phases_gib["merge"]) == (plain.required_gib, 0)
    assert plain.host_ram_gib < merged.host_ram_gib < 20
    assert ledger(MIXTRAL, True, defaults=1).host_ram_gib > 87
    assert ledger(MIXTRAL, True, lora={"targets": ["all-linear", "experts"]}).host_ram_gib < 40


def test_unsloth_moves_checkpointed_activations_to_the_host():
    trl, unsloth = (
        make_ledger(job_with(defaults=1, engine=engine, train={"max_length": 16384}), shape_of(LLAMA_8B))
        for engine in ("trl", "unsloth")
    )
    assert trl.tensor_peak_gib - unsloth.tensor_peak_gib > 3
    assert unsloth.host_ram_gib - trl.host_ram_gib > 3
    assert any("No trace" in note for note in unsloth.notes)
