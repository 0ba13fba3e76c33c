import subprocess
import sys
from pathlib import Path

import pytest

import orchestrator
from orchestrator.planning.checks import gguf
from orchestrator.planning.memory.ledger import make_ledger
from orchestrator.planning.placement.conversion import conversion_seconds
from tests.support.chat_models import chat_model
from tests.support.jobs import job_with, mistakes_of, offer_of, shape_of, write_job
from tests.support.llama_cpp import SMOLLM2, TOOLS, needs_llama_cpp

LLAMA_8B = "meta-llama/Llama-3.1-8B"
ASKS = "output: {gguf: Q4_K_M}\n"


def refusals(job, *settings):
    return [f"{error.message}; {error.fix}" for error in orchestrator.check(job, settings).errors]


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "opt"}, "can't convert the architecture opt"),
        ({"architectures": ["HomeMadeForCausalLM"]}, "can't convert the architecture HomeMadeForCausalLM"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "is stored quantized"),
        ({}, "does not know how the tokenizer"),
    ],
)
def test_a_model_that_would_not_convert_is_refused_before_anything_starts(tmp_path, config, said):
    job = write_job(tmp_path, ASKS, model=chat_model(tmp_path / "model", "qwen2_5", config=config))
    (mistake,) = mistakes_of(orchestrator.launch, job, rehearse=True)
    assert (mistake.key, mistake.line, said in mistake.problem) == ("output.gguf", 3, True)
    assert orchestrator.runs() == []
    assert refusals(job, "output.gguf=null") == []


def test_a_tokenizer_with_sentencepieces_file_needs_no_known_hash(tmp_path):
    model = chat_model(tmp_path / "model", "qwen2_5")
    (model / "tokenizer.model").touch()
    assert refusals(write_job(tmp_path, ASKS, model=model)) == []


@needs_llama_cpp
def test_a_real_tokenizer_and_a_bundled_config_pass(tmp_path):
    assert refusals(write_job(tmp_path, ASKS, model=SMOLLM2)) == []
    assert refusals(write_job(tmp_path, ASKS, model=LLAMA_8B)) == []


@pytest.mark.parametrize("typed", ["q4_k_x", "true", "iq1_s", "4"])
def test_a_quantization_that_does_not_exist_is_refused_with_those_that_do(tmp_path, typed):
    (refusal,) = refusals(write_job(tmp_path, f"output: {{gguf: {typed}}}"))
    assert "q4_k_" in refusal.partition("; ")[2]


def test_a_command_of_the_users_is_not_converted(tmp_path):
    (tmp_path / "job.yaml").write_text(f"command: 'true'\nresources: {{providers: local}}\n{ASKS}")
    assert "your own command" in refusals(tmp_path / "job.yaml")[0]


def test_training_here_needs_a_quantizer_or_a_compiler_and_a_rented_machine_gets_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    job = write_job(tmp_path, ASKS)
    assert "no llama-quantize on PATH" in refusals(job, "resources.providers=local")[0]
    assert refusals(job, "resources.providers=local", "output.gguf=q8_0") == refusals(job) == []


def test_the_plan_has_the_disk_the_memory_and_the_time_for_it(tmp_path):
    job = write_job(tmp_path, "resources: {gpus: L4, providers: aws}", model=LLAMA_8B)
    plain, converting = (orchestrator.plan(job, settings) for settings in ([], ["output.gguf=q4_k_m"]))
    # In GiB: the merge in 16 bits, the same again as GGUF, and llama.cpp's figure for this file.
    assert converting.disk_gib - plain.disk_gib > 15 + 15 + 4.58
    assert converting.candidates[0].usd_to_finish > plain.candidates[0].usd_to_finish
    assert converting.candidates[0].hours > plain.candidates[0].hours + 0.05
    ledgers = [make_ledger(job_with(output={"gguf": kind}), shape_of(LLAMA_8B)) for kind in (None, "q4_k_m")]
    assert ledgers[0].required_gib == ledgers[1].required_gib
    assert ledgers[0].host_ram_gib < ledgers[1].host_ram_gib


def test_only_the_quantizer_gains_from_more_cores():
    def seconds(quantization, vcpus):
        return conversion_seconds(job_with(output={"gguf": quantization}), shape_of(LLAMA_8B), offer_of(vcpus=vcpus))

    assert seconds("q4_k_m", 4) > seconds("q4_k_m", 32)
    assert seconds("q8_0", 4) == seconds("q8_0", 32) > seconds(None, 4) == 0


@pytest.mark.slow
@needs_llama_cpp
def test_the_table_is_that_of_the_pinned_converter():
    script = Path(__file__).parents[3] / "training" / "converter_table.py"
    written = subprocess.check_output([sys.executable, script, TOOLS], text=True)
    assert written == Path(gguf.__file__).with_name("converter.json").read_text(), "run make constraints"
