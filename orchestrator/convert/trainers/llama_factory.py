"""A LLaMA-Factory config as a job. The defaults here are its own, so that a key that is left out means the same."""

from orchestrator.convert.trainers import recipe
from orchestrator.convert.trainers.adapter import carry_lora, go_on_from
from orchestrator.convert.trainers.conversion import Config, Reasons
from orchestrator.convert.trainers.llama_factory_data import carry_data, carry_v1_data
from orchestrator.convert.trainers.paths import carry_model

_REFUSED: Reasons = {
    "use_llama_pro": "training only the blocks that LLaMA Pro adds",
    "use_eaft_loss": "the entropy-aware loss",
    "use_asft_loss": "the anchored loss of ASFT",
    "pref_ftx pref_bco_weight": "another form of DPO's loss",
    "ref_model ref_model_adapters": "a reference model of your own",
    "mixture_of_depths shift_attn rope_scaling kt_use_lora_experts": "a changed architecture",
    "train_from_scratch": "training from random weights",
    "mask_history": "training only the last turn of each conversation",
    "create_new_adapter": "a new adapter on top of another",
    "adapter_folder": "an adapter in a subfolder",
    "freeze_language_model": "training on pictures or sound",
}
_LEFT: Reasons = {
    **recipe.LEFT,
    "use_galore galore_* use_apollo apollo_* use_adam_mini": "plain AdamW is used, which takes more memory",
    "use_badam badam_*": recipe.ALL_BLOCKS,
    "pissa_*": recipe.USUAL_START,
    "kernel_config batching_* *_fusion moe_* use_unsloth*": recipe.OWN_KERNELS,
    "use_kt kt_* recompute_* upcast_* double_quantization quantization_type use_reentrant_gc": recipe.OWN_MEMORY,
    "dist_* init_config overlap_* use_distributed_optimizer use_mca *megatron* mp_*": recipe.OWN_SHARDING,
    "overwrite_cache preprocessing_* tokenized_path cache_dir buffer_size": recipe.OWN_DATA,
    "template tool_format custom_chat_template": recipe.OWN_TEMPLATE,
    "use_fast_tokenizer resize_vocab split_special_tokens": recipe.OWN_TOKENS,
    "add_tokens add_special_tokens *_special_tokens_config": "no token is added, so these are spelt with the model's",
    "default_system": recipe.NO_SYSTEM_PROMPT,
    "image_* video_* audio_* freeze_vision_tower freeze_multi_modal_projector": "only text is trained on",
    "sample_backend max_new_tokens infer_* export_*": "it is for after training",
    "early_stopping_steps": "it needs held-out rows",
}
_STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo"}
_STAGE_NAMES = {"rm": "training a reward model"}
_LORA_KEYS = {
    "rank": "lora_rank",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "dora": "use_dora",
    "rslora": "use_rslora",
    "train_fully": "additional_target",
}
_V1_LORA_KEYS = _LORA_KEYS | {"rank": "r", "train_fully": "modules_to_save"}


def read_llama_factory(config: Config) -> None:
    """Carry a config over into its conversion. That of the trainer called v1 has other keys."""
    config.refuse_all(_REFUSED)
    if not config.has("train_dataset"):
        _read_classic(config)
    else:
        _read_v1(config)
    if config.conversion.get("method") == "dpo":
        recipe.carry_dpo_losses(config, "pref_loss", [config.text("pref_loss", "sigmoid")])
        config.carry_number("pref_beta", "train.args.beta")
        config.carry_number("dpo_label_smoothing", "train.args.label_smoothing")
        config.carry_number("ld_alpha", "train.args.ld_alpha")
    config.carry_number("seed", "train.seed")
    config.leave_the_rest(_LEFT)


def _read_classic(config: Config) -> None:
    carry_model(config, "model_name_or_path", "model_revision")
    if not config.switch("do_train", default=config.has("dataset") or config.has("stage")):
        config.refuse("do_train", "the config does not train", "give the config that trains")
        return
    stage = config.text("stage", "sft")
    if stage not in _STAGES:
        method = _STAGE_NAMES.get(stage, stage.upper())
        config.refuse("stage", f"asks for {method}, which orchestrate does not have", "it has sft, pt and dpo")
        return
    config.put("stage", "method", _STAGES[stage])
    if _carry_tuning(config, "finetuning_type", "lora", config):
        carry_lora(config, _LORA_KEYS, rank=8, alpha=None, dropout=0)
        _carry_targets(config, "lora_target")
    go_on_from(config, "adapter_name_or_path")
    carry_data(config, is_text=stage == "pt")
    rows = config.whole("per_device_train_batch_size", 8) * config.whole("gradient_accumulation_steps", 1)
    recipe.carry_batch(config, "per_device_train_batch_size", rows, ("ray_num_workers",))
    for key in ("packing", "neat_packing"):
        recipe.leave_packing(config, key)
    _carry_lengths_and_rate(config, 5e-5, truncates=stage != "pt")
    recipe.carry_warmup(config, 0)
    recipe.carry_schedule(config, "lr_scheduler_type", "linear")
    key, name = ("use_muon", "muon") if config.switch("use_muon") else ("optim", config.text("optim", "adamw_torch"))
    recipe.carry_optimizer(config, key, name, is_sharded=config.has("deepspeed") or config.has("fsdp"))
    _carry_switches(config, is_sft=stage == "sft")


def _carry_switches(config: Config, *, is_sft: bool) -> None:
    if is_sft and config.switch("train_on_prompt"):
        config.put("train_on_prompt", "train.loss_on", "all")
    if is_sft and config.switch("use_dft_loss"):
        config.put("use_dft_loss", "train.args.loss_type", "dft")
    if config.switch("disable_shuffling"):
        config.put("disable_shuffling", "train.args.train_sampling_strategy", "sequential")
    if not config.switch("enable_thinking", default=True):
        advice = "remove any thoughts from the rows, and set it under train.args.chat_template_kwargs"
        config.leave("enable_thinking", advice)
    if config.switch("push_to_hub"):
        config.carry("hub_model_id", "output.hub_repo")
    if config.conversion.get("data.holdout") != 0:
        config.carry_number("early_stopping_steps", "evaluation.patience")
        recipe.carry_evaluation_steps(config)


def _read_v1(config: Config) -> None:
    carry_model(config, "model", "model_revision")
    if config.text("model_class", "llm") != "llm":
        config.refuse("model_class", "asks for a model that does not generate text", "give a config with llm")
    peft = config.section("peft_config")
    quantization = config.section("quant_config")
    if _carry_tuning(peft, "name", "full", quantization):
        carry_lora(peft, _V1_LORA_KEYS, rank=8, alpha=16, dropout=0.05)
        _carry_targets(peft, "target_modules")
        go_on_from(peft, "adapter_name_or_path")
    carry_v1_data(config)
    rows = config.whole("micro_batch_size", 1)
    if config.has("global_batch_size"):
        config.carry_number("global_batch_size", "train.batch_size")
    else:
        recipe.carry_batch(config, "micro_batch_size", rows, ("dp_size",))
    _carry_lengths_and_rate(config, 1e-4, truncates=True)
    schedule = config.section("lr_scheduler_config")
    recipe.carry_warmup(schedule, 0)
    recipe.carry_schedule(schedule, "name", "constant")
    optimizer = config.section("optim_config")
    recipe.carry_optimizer(config, "optim_config", optimizer.text("name", "adamw_torch"), is_sharded=False)
    for section in (peft, quantization, schedule, optimizer):
        section.leave_the_rest(_LEFT)


def _carry_tuning(config: Config, key: str, default: str, quantization: Config) -> bool:
    """Carry over which weights are trained and how the others are stored. Returns whether there is an adapter."""
    kind = config.text(key, default)
    if kind not in {"lora", "full"}:
        method = "training only some of the blocks" if kind == "freeze" else kind.upper()
        config.refuse(key, f"asks for {method}, which orchestrate does not have", "write lora or full")
    if kind != "lora":
        config.put(key, "tuning", "full")
        return False
    bits = quantization.whole("quantization_bit")
    config.put(key, "tuning", "qlora" if bits else "lora")
    if bits not in {0, 4, 8}:
        quantization.refuse("quantization_bit", f"asks for a base of {bits} bits", "write 4 or 8")
    config.put("quantization_bit", "quantization", "int8" if bits == 8 else None)
    for method_key in ("quantization_method", "name"):
        if quantization.text(method_key, "bnb") not in {"bnb", "bitsandbytes", "auto"}:
            quantization.leave(method_key, "the base is quantized by bitsandbytes")
    return True


def _carry_targets(config: Config, key: str) -> None:
    targets = config.names(key)
    config.put(key, "lora.targets", ["all-linear"] if targets in ([], ["all"]) else targets)


def _carry_lengths_and_rate(config: Config, default_rate: float, *, truncates: bool) -> None:
    recipe.carry_duration(config, "num_train_epochs", 3)
    config.carry_number("cutoff_len", "train.max_length", 2048)
    config.put("cutoff_len", "train.truncate", truncates)
    config.carry_number("learning_rate", "train.learning_rate", default_rate)
