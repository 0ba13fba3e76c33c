import pytest

from orchestrator.model.lookup import known_shape
from orchestrator.model.weights import Weights
from orchestrator.planning.placement.calibration import Measurement
from orchestrator.planning.placement.rank import Progress, rank
from tests.support.jobs import offer_of, workload_of

QWEN = "Qwen/Qwen2.5-3B"


def on(variant, workload, done=None, **terms):
    (candidate,) = rank(workload, [offer_of(variant, **terms)], done).candidates
    return candidate


def measured(workload, hardware, **figures):
    known = {"job": workload.speed_key, "recipe": workload.recipe, "provider": "cloud", "offer": "another"}
    return Measurement(hardware=f"1x {hardware}", **known | figures)


def test_a_published_run_is_predicted_within_its_range():
    """Qwen's README gives 5.2 s for 8 rows of 2,048 tokens of its 7B under LoRA, whose layers are Llama 2's."""
    train = {"batch_size": 8, "micro_batch": 1, "max_length": 2048}
    workload = workload_of("meta-llama/Llama-2-7b-hf", defaults=1, train=train)
    found = on("A100-80GB-SXM", workload.but(tokens_per_example=2048))
    assert found.step_s == pytest.approx(5.2, rel=0.15)
    assert found.hours_low < found.hours < found.hours_high
    assert found.usd_low < found.usd_to_finish < found.usd_high


def test_more_bandwidth_speeds_up_vllm_but_not_training_or_a_generate_that_waits_for_python():
    """The H200 is an H100 with 1.43 times the bandwidth."""

    def speed_up(workload):
        return on("H100-SXM", workload).step_s / on("H200", workload).step_s

    def grpo(vllm):
        keys = {"rewards": ["json"], "max_completion_length": 1024, "vllm": vllm}
        return workload_of("meta-llama/Llama-3.1-8B", method="grpo", grpo=keys).but(tokens_per_example=50)

    assert max(speed_up(workload_of(QWEN, engine="unsloth")), speed_up(grpo(False))) < 1.1 < 1.15 < speed_up(grpo(True))


def test_quantization_full_tuning_and_a_reference_model_each_cost_time():
    lora = on("A100-80GB-SXM", workload_of(QWEN)).step_s
    for keys in ({"tuning": "qlora"}, {"tuning": "full"}, {"method": "dpo"}):
        assert on("A100-80GB-SXM", workload_of(QWEN, **keys)).step_s > lora


def test_towers_take_no_time_and_routed_experts_none_to_dequantize():
    for tuning in ("qlora", "full"):
        workload = workload_of("google/gemma-4-E2B-it", tuning=tuning)
        shape = workload.model.shape
        text_only = workload.model.but(
            shape=shape.with_weights(Weights(kinds=shape.tensors.kinds, outside=shape.tensors.outside))
        )
        assert on("H200", workload).step_s == on("H200", workload.but(model=text_only)).step_s
    lora, qlora = (on("H200", workload_of("Qwen/Qwen3-30B-A3B", tuning=name)).step_s for name in ("lora", "qlora"))
    assert lora < qlora < 1.1 * lora


def test_a_pass_reads_the_experts_that_its_tokens_reach_and_attends_only_where_there_is_attention():
    """Qwen gives 3.3B active parameters for Qwen3-30B-A3B. Every fourth layer of Qwen3.5 has attention."""
    experts = known_shape("Qwen/Qwen3-30B-A3B")
    assert experts.read_parameters(1) == pytest.approx(3.3e9, rel=0.02)
    assert experts.read_parameters(1000) == pytest.approx(experts.parameters)
    assert experts.attention_layers == experts.layers
    assert known_shape("Qwen/Qwen3.5-4B").attention_layers == 8


def test_a_measured_step_replaces_the_prior_and_carries_over_to_other_gpus():
    workload = workload_of(QWEN)
    knowing = workload.calibrated_by([measured(workload, "L4", step_ratio=3)])
    same, other = on("L4", knowing), on("L40S", knowing)
    assert (same.step_s, other.step_s) == pytest.approx([3 * on(gpu, workload).step_s for gpu in ("L4", "L40S")])
    assert (same.estimate, other.estimate) == ("measured", "predicted")
    assert same.spread < other.spread < on("L40S", workload).spread


def test_another_job_teaches_only_its_own_gpu_and_a_cpu_teaches_none():
    workload = workload_of(QWEN)
    knowing = workload.calibrated_by(
        [measured(workload, "L4", step_ratio=2, job="another"), measured(workload, "CPU", step_ratio=50)]
    )
    ratios = [on(gpu, knowing).step_s / on(gpu, workload).step_s for gpu in ("L4", "L40S")]
    assert ratios == pytest.approx([2, 1])


def test_slow_start_ups_and_frequent_losses_make_an_offer_dearer():
    workload = workload_of(QWEN, 1000)
    before = on("L4", workload)
    for figures in ({"startup_ratio": 3}, {"offer": before.id, "hours": 0.5, "lost": True}):
        assert (
            on("L4", workload.calibrated_by([measured(workload, "L4", **figures)] * 5)).usd_to_finish
            > before.usd_to_finish
        )


def test_a_resume_pays_for_its_download_and_machine_dev_for_whole_minutes():
    workload = workload_of(QWEN, tuning="full")
    assert on("H200", workload, Progress(steps=50)).startup_s > on("H200", workload).startup_s + 300
    found = on("H200", workload, provider="machine.dev", usd_per_hour=60)
    assert 0 < found.usd_to_finish - 60 * found.hours < 1
    assert found.usd_to_finish - found.disk_usd == pytest.approx(round(found.usd_to_finish), abs=1e-3)


def test_one_quick_start_up_does_not_shut_out_the_providers_that_have_not_been_tried():
    workload = workload_of(QWEN)
    knowing = workload.calibrated_by([measured(workload, "L4", startup_ratio=0.05)])
    tried, untried = (on("L4", knowing, provider=name).startup_s for name in ("cloud", "another"))
    assert [tried, untried] == pytest.approx([on("L4", workload).startup_s / 4] * 2)
