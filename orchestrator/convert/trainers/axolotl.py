"""An Axolotl config as a job. The defaults here are Axolotl's, so that a key that is left out means the same."""

import re

from orchestrator.base.errors import quoted
from orchestrator.convert.trainers import recipe
from orchestrator.convert.trainers.adapter import carry_lora, go_on_from, layers_matching
from orchestrator.convert.trainers.axolotl_data import carry_data
from orchestrator.convert.trainers.conversion import Config, Reasons
from orchestrator.convert.trainers.paths import carry_model, find_local, from_the_job

_REFUSED: Reasons = {
    "processor_type image_size": "training on pictures or sound",
    "reward_model process_reward_model": "training a reward model",
    "qat nvfp4_merge_aware": "quantization-aware training",
    "use_onebitllms": "training with ternary weights",
    "gptq": "training on a GPTQ model",
    "relora relora_steps": "ReLoRA",
    "use_eaft": "the entropy-aware loss",
    "kd_trainer": "distillation",
    "reinit_weights": "training from random weights",
    "trainer_cls": "a trainer class of your own",
    "use_pose scaling_softmax peft_layer_replication": "a changed architecture",
    "peft_layers_to_transform lora_rank_pattern lora_alpha_pattern": "an adapter that differs from block to block",
    "min_sample_len": "leaving out the short rows",
    "peft_trainable_token_indices": "training single tokens' embeddings",
}
_LEFT: Reasons = {
    **recipe.LEFT,
    "*_attention attn_* *_attn_* sdpa_* experts_* use_*moe *cross_entropy* tiled_mlp* llama4_* dsv4_*": (
        recipe.OWN_KERNELS
    ),
    "quantize_moe_experts bnb_config_kwargs model_quantization_config* qlora_* freeze_mm_modules": recipe.OWN_MEMORY,
    "experimental_skip_move_to_device world_size": recipe.OWN_SHARDING,
    "dataset_* push_dataset_* skip_prepare_* pad_to_* sample_packing_* max_packed_*": recipe.OWN_DATA,
    "model_type cls_model_config base_model_* is_*_derived_model": "it is read from the model's config",
    "tokenizer_* special_tokens eot_tokens resize_token_*": recipe.OWN_TOKENS,
    "tokens added_tokens_overrides": "no token is added to the tokenizer, so these are spelt with its own",
    "default_system_message": recipe.NO_SYSTEM_PROMPT,
    "lisa_*": recipe.ALL_BLOCKS,
    "peft peft_init_lora_weights": recipe.USUAL_START,
    "lora_* peft_*": "it has no effect on this job",
    "loss_watchdog_*": "a run stops by itself when its loss is no longer a number",
    "cosine_* lr_* embedding_lr*": "all weights follow one schedule, train.args.lr_scheduler_type",
    "early_stopping_patience": "it needs held-out rows",
}
_PLUGINS_FOR_SPEED = {"cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab", "lm_eval"}
_ALL_EXPERTS = re.compile(r"([a-z_]+\.)*experts\.\w+")
_METHODS = {"": "sft", "dpo": "dpo", "ipo": "dpo", "grpo": "grpo"}
_LORA_KEYS = {
    "rank": "lora_r",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "dora": "peft_use_dora",
    "rslora": "peft_use_rslora",
    "train_fully": "lora_modules_to_save",
}
_GRPO_ARGUMENTS = (
    *("beta", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "reward_weights", "num_iterations"),
    *("epsilon", "epsilon_high", "loss_type", "scale_rewards", "importance_sampling_level", "generation_batch_size"),
    "multi_objective_aggregation",
)


def read_axolotl(config: Config) -> None:
    """Carry a config over into its conversion."""
    config.refuse_all(_REFUSED)
    _check_plugins(config)
    _check_model_config(config)
    carry_model(config, "base_model", "model_revision" if config.peek("model_revision") else "revision_of_model")
    _carry_template(config)
    _carry_method(config)
    _carry_adapter(config)
    _check_frozen_weights(config)
    carry_data(config)
    _carry_training(config)
    hub_repo = config.text("hub_model_id")
    if hub_repo.startswith("<"):
        config.leave("hub_model_id", "it is a placeholder; output.hub_repo names the repository")
    elif hub_repo and config.text("hub_revision", "main") != "main":
        config.leave("hub_model_id", "a job pushes to the main branch, and hub_revision names another")
    elif hub_repo:
        config.put("hub_model_id", "output.hub_repo", hub_repo)
    config.leave_the_rest(_LEFT)


def _check_plugins(config: Config) -> None:
    for plugin in config.names("plugins"):
        if plugin.removeprefix("axolotl.integrations.").partition(".")[0] in _PLUGINS_FOR_SPEED:
            config.leave("plugins", "they don't change what is learnt, and kernels are chosen for each GPU")
        else:
            config.refuse("plugins", f"{quoted(plugin, 100)} may change what is learnt, and can't be run here")


def _check_model_config(config: Config) -> None:
    for key in ("overrides_of_model_config", "model_config"):
        overrides = config.section(key)
        if overrides.switch("output_router_logits"):
            overrides.leave("output_router_logits", "the loss that balances the experts is added in any case")
        overrides.take("use_cache")
        for name in overrides.remaining:
            overrides.refuse(name, "asks for a changed architecture, which orchestrate does not have")


def _carry_template(config: Config) -> None:
    conversion = config.conversion
    config.carry("chat_template_kwargs", "train.args.chat_template_kwargs")
    name = config.text("chat_template", "tokenizer_default")
    jinja = str(config.take("chat_template_jinja", ""))
    if "{" in jinja and not find_local(conversion, jinja):
        file = conversion.job_file.with_suffix(".jinja")
        conversion.files[file] = jinja
        config.put("chat_template_jinja", "chat_template", file.name)
    elif jinja:
        config.put("chat_template_jinja", "chat_template", from_the_job(conversion, jinja))
    elif name != "tokenizer_default":
        config.leave("chat_template", recipe.OWN_TEMPLATE)


def _carry_method(config: Config) -> None:
    name = config.text("rl").lower()
    trl = config.section("trl")
    if name not in _METHODS:
        config.refuse("rl", f"asks for {name.upper()}, which orchestrate does not have", "it has SFT, DPO and GRPO")
        return
    config.put("rl", "method", _METHODS[name])
    if _METHODS[name] == "dpo":
        recipe.carry_dpo_losses(config, "dpo_loss_type", config.names("dpo_loss_type") or ["ipo"] * (name == "ipo"))
        for holder, key in ((config, "dpo_beta"), (config, "rl_beta"), (trl, "beta")):
            holder.carry_number(key, "train.args.beta")
        for key in ("label_smoothing", "use_weighting", "loss_weights"):
            config.carry(f"dpo_{key}", f"train.args.{key}")
        config.refuse_all({"rpo_alpha dpo_norm_loss": "another form of DPO's loss"})
    elif name == "grpo":
        config.carry_number("rl_beta", "train.args.beta")
        _carry_grpo(trl)
    trl.leave_the_rest({"*vllm*": "vLLM is used on each GPU where it fits and is cheaper"})


def _carry_grpo(trl: Config) -> None:
    trl.refuse_all({"rollout_func": "rollouts of your own", "sync_ref_model": "a moving reference model"})
    rewards = []
    for reward in trl.names("reward_funcs"):
        module, _, function = reward.rpartition(".")
        if not module or "/" in reward:
            trl.refuse("reward_funcs", f"{quoted(reward)} is no Python function", "write it like rewards.accuracy")
        rewards.append(f"{from_the_job(trl.conversion, module.replace('.', '/') + '.py')}:{function}")
    trl.put("reward_funcs", "grpo.rewards", rewards)
    trl.carry_number("num_generations", "grpo.generations")
    trl.carry_number("max_completion_length", "grpo.max_completion_length")
    trl.put(
        "mask_truncated_completions", "train.args.mask_truncated_completions", trl.switch("mask_truncated_completions")
    )
    for key in _GRPO_ARGUMENTS:
        trl.carry(key, f"train.args.{key}")


def _carry_adapter(config: Config) -> None:
    kind = config.text("adapter").lower()
    if not kind:
        config.put("adapter", "tuning", "full")
        return
    if kind not in {"lora", "qlora"}:
        config.refuse(
            "adapter",
            f"asks for an adapter of the kind {quoted(kind)}, which orchestrate does not have",
            "write lora or qlora",
        )
        return
    in_4_bits = config.switch("load_in_4bit")
    in_8_bits = config.switch("load_in_8bit") and not in_4_bits
    config.put("adapter", "tuning", "qlora" if kind == "qlora" or in_4_bits or in_8_bits else "lora")
    config.put("load_in_8bit", "quantization", "int8" if in_8_bits else None)
    carry_lora(config, _LORA_KEYS, rank=None, alpha=None, dropout=0)
    targets = _read_targets(config)
    config.put("lora_target_modules", "lora.targets", targets or None)
    if not targets:
        config.leave("lora_target_modules", "none is named, so all linear layers are adapted")
    if "experts" in targets and config.conversion.get("lora.dropout"):
        config.put("lora_dropout", "lora.dropout", None)
        config.leave("lora_dropout", "PEFT has no dropout for an adapter on the experts")
    go_on_from(config, "lora_model_dir")


def _read_targets(config: Config) -> list[str]:
    key = "lora_target_modules"
    typed = config.peek(key)
    if config.switch("lora_target_linear") or typed == "all-linear":
        if {"embed_tokens", "lm_head"} & set(config.names(key)):
            fix = "move embed_tokens and lm_head to lora_modules_to_save, or list all layers by name"
            config.refuse(key, "adds the embeddings to lora_target_linear", fix)
        targets = ["all-linear"]
    elif isinstance(typed, str):
        targets = layers_matching(config, key, config.text(key))
    else:
        targets = config.names(key)
    parameters = config.names("lora_target_parameters")
    if not all(map(_ALL_EXPERTS.fullmatch, parameters)):
        config.refuse("lora_target_parameters", "adapts parameters other than the experts of all blocks")
    return [*targets, "experts"] if parameters else targets


def _check_frozen_weights(config: Config) -> None:
    """Only the patterns that freeze a vision tower leave the same weights to train, since text never reaches that."""
    key = "unfrozen_parameters"
    patterns = {pattern.strip("^$").removesuffix(".*") for pattern in config.names(key)}
    whole_language_model = {"model.language_model", "lm_head"}
    if patterns >= whole_language_model:
        config.leave(key, "text trains the language model alone in any case")
    elif patterns:
        config.refuse(key, "asks for training only some of the weights, which orchestrate does not have")


def _carry_training(config: Config) -> None:
    conversion = config.conversion
    rows = config.whole("micro_batch_size", 1) * config.whole("gradient_accumulation_steps", 1)
    is_sharded = any(map(config.has, ("fsdp", "fsdp_config", "deepspeed")))
    gpu_keys = ("dp_shard_size", "dp_replicate_size") if config.has("dp_shard_size") else ("ray_num_workers",)
    recipe.carry_batch(config, "micro_batch_size", config.whole("batch_size") or rows, gpu_keys)
    recipe.leave_packing(config, "sample_packing")
    recipe.carry_duration(config, "num_epochs", 1)
    config.carry_number("sequence_len", "train.max_length", 512)
    too_long = config.text("excess_length_strategy", "drop")
    config.put("excess_length_strategy", "train.truncate", too_long == "truncate")
    if config.switch("train_on_inputs") and conversion.get("method") == "sft":
        config.put("train_on_inputs", "train.loss_on", "all")
    config.carry_number("learning_rate", "train.learning_rate")
    recipe.carry_warmup(config, 0.03)
    recipe.carry_schedule(config, "lr_scheduler", "cosine")
    if conversion.get("train.args.lr_scheduler_type") == "cosine" and config.has("cosine_min_lr_ratio"):
        floor = {"min_lr_rate": config.number("cosine_min_lr_ratio")}
        config.put("cosine_min_lr_ratio", "train.args.lr_scheduler_type", "cosine_with_min_lr")
        config.put("cosine_min_lr_ratio", "train.args.lr_scheduler_kwargs", floor)
    recipe.carry_optimizer(config, "optimizer", config.text("optimizer", "adamw_torch"), is_sharded=is_sharded)
    config.carry_number("seed", "train.seed")
    if config.switch("curriculum_sampling"):
        config.put("curriculum_sampling", "train.args.train_sampling_strategy", "sequential")
    if config.has("early_stopping_patience") and conversion.get("data.holdout") != 0:
        config.carry_number("early_stopping_patience", "evaluation.patience")
    recipe.carry_evaluation_steps(config)
