"""Builds the TRL trainer that an attempt needs."""

from typing import Any, NamedTuple

import torch
import trl
from peft import PeftModel
from transformers import PrinterCallback

from orchestrator.rendering.renderer import Renderer
from orchestrator.rendering.templates import choose_template
from orchestrator.store.records import utc_now
from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer import models, rewards
from orchestrator_training.trainer.attention import install_attention
from orchestrator_training.trainer.flattening import flatten_batches
from orchestrator_training.trainer.layers import fuse_adapters, fuse_norms, recompute_layers
from orchestrator_training.trainer.lora_settings import complete_adapter
from orchestrator_training.trainer.micro_batches import TokenBudget, TokenCounter, layout_in
from orchestrator_training.trainer.pair_passes import PairPasses
from orchestrator_training.trainer.resumable import ResumableTrainer
from orchestrator_training.trainer.rows import (
    Note,
    PairCollator,
    RenderedPairs,
    RenderedPrompts,
    Split,
    as_dataset,
    read_rows,
    read_split,
)
from orchestrator_training.trainer.scoring import Scorer
from orchestrator_training.trainer.settings import make_trl_config
from orchestrator_training.trainer.stored import find_processor_files
from orchestrator_training.trainer.tokenizers import (
    CONFIG,
    GENERATION_CONFIG,
    load_tokenizer,
    make_vocabulary,
    read_config,
)
from orchestrator_training.trainer.vllm import VllmTrainer
from orchestrator_training.trainer.weights import load_weights

_MIXINS = {"sft": (), "dpo": (RenderedPairs,), "grpo": (RenderedPrompts, VllmTrainer)}


class BuiltTrainer(NamedTuple):
    """A trainer that is ready to train, and the scorer of its model."""

    trainer: Any
    scorer: Scorer


def build_trainer(spec: AttemptSpec, note: Note) -> BuiltTrainer:
    """Load the model, the rows and any checkpoint's weights into TRL's trainer. `note` tells of rows left out."""
    task = spec.task
    job = task.job
    method = job.method
    config = make_trl_config(getattr(trl, f"{method.upper()}Config"), spec)
    options: dict[str, Any] = {}
    reward_timer = rewards.RewardTimer()
    if method == "grpo":
        functions = rewards.load_rewards(task.rewards or job.grpo.rewards, spec.user_code)
        options["reward_funcs"] = [reward_timer.wrap(function) for function in functions]

    start = models.prepare_starting_point(spec)
    tokenizer = load_tokenizer(*start, models.load_options(spec))
    generation_config = read_config(GENERATION_CONFIG, *start)
    renderer = make_renderer(spec, tokenizer, [generation_config, read_config(CONFIG, *start)])
    train = read_split(spec, "train", renderer, note)
    held_out = read_split(spec, "eval", renderer, note)
    regression = read_split(spec, "regression", renderer, note)
    stop_ids = _set_end_token_and_template(tokenizer, renderer, train)

    highest_id = max(max(example.ids) for split in (train, held_out, regression) for example in split.examples)
    loaded = models.load_model(spec, start, highest_id, len(tokenizer))
    loaded.model.generation_config.eos_token_id = stop_ids
    if hasattr(loaded.model.config, "vision_config"):
        # Text gives a vision tower no gradient, for which DDP would wait.
        config.ddp_find_unused_parameters = True
    if method != "sft" and job.tuning == "full":
        # TRL loads the reference by the model's name.
        config.model_init_kwargs = {**models.load_options(spec), "revision": task.revision, "device_map": None}
        # Otherwise it asks the towers for the language model's attention, which Gemma 4's audio encoder lacks.
        config.model_init_kwargs.setdefault("attn_implementation", None)
    if method == "dpo":
        padding_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        options["data_collator"] = PairCollator(padding_id)
    if loaded.new_adapter:
        options["peft_config"] = loaded.new_adapter

    mixins: list[type] = [*_MIXINS[method]]
    if spec.assignment.micro_batch_tokens:
        mixins.append(TokenBudget)
    if layout_in(spec) == "sides_apart":
        mixins.append(PairPasses)
    bases = (*mixins, TokenCounter, ResumableTrainer, getattr(trl, f"{method.upper()}Trainer"))
    trainer_class = type("Trainer", bases, {"spec": spec, "renderer": renderer})
    dataset = as_dataset(train, method)
    trainer = trainer_class(loaded.model, args=config, train_dataset=dataset, processing_class=tokenizer, **options)
    trainer.remove_callback(PrinterCallback)
    if method == "dpo":
        # The trainer has only now made a number of its `auto`.
        trainer.data_collator.pad_to_multiple_of = trainer.args.pad_to_multiple_of
    if spec.assignment.engine == "trl":
        speed_up(trainer, spec)
    trainer.vocabulary_grew = loaded.vocabulary_grew
    trainer.delivered_generation_config = generation_config | {"eos_token_id": stop_ids}
    trainer.starting_point = start
    trainer.reward_timer = reward_timer
    trainer.processor_files = find_processor_files(start.source, start.revision)
    _make_savable(trainer.model, spec)
    if job.tuning != "full":
        complete_adapter(trainer.model, loaded.starting_adapter, models.compute_dtype(spec))
    weights = spec.restored if spec.start_step else loaded.starting_adapter
    if weights:
        load_weights(trainer.model, weights, models.load_options(spec))
    return BuiltTrainer(trainer, Scorer(trainer, spec, held_out, regression, stop_ids))


def speed_up(trainer: Any, spec: AttemptSpec) -> None:
    """Give the model and its reference our attention and, if the planner has chosen so, batches without padding."""
    assignment = spec.assignment
    config = trainer.model.config
    flat_width = None
    if assignment.flattened:
        flat_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    install_attention(trainer.accelerator.device, models.compute_dtype(spec), flat_width)
    if spec.task.job.method == "sft":
        # Otherwise the loss of some families is a mean for each micro-batch, and moves with how the step is cut.
        trainer.model_accepts_loss_kwargs = True
    if not assignment.flattened:
        return
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        flatten_batches(_causal_model(trainer, model))
        fuse_norms(model)
    # FSDP gathers an adapter's matrices when their own modules are called.
    if not assignment.sharded:
        fuse_adapters(trainer.model, models.compute_dtype(spec))
    recompute_layers(trainer.model, assignment.recomputed_layers)


def _causal_model(trainer: Any, model: Any) -> Any:
    unwrapped = trainer.accelerator.unwrap_model(model)
    return unwrapped.get_base_model() if isinstance(unwrapped, PeftModel) else unwrapped


def _make_savable(model: Any, spec: AttemptSpec) -> None:
    """Undo what would keep the saved weights from loading on another machine as they are here."""
    for adapter in getattr(model, "peft_config", {}).values():
        # It must name its base as the user knows it, and not by a path on this machine.
        adapter.base_model_name_or_path = spec.task.model
        adapter.revision = spec.task.revision
    # TRL casts a quantized model's adapter to bf16, which a checkpoint would not bring back.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(torch.float32)


def make_renderer(spec: AttemptSpec, tokenizer: Any, configs: list[dict[str, Any]]) -> Renderer:
    """Make what turns the run's rows into tokens. `configs` are those of the model that it starts from."""
    task = spec.task
    vocabulary = make_vocabulary(tokenizer, configs)
    rows = (row for split in ("train", "eval", "regression") for row in read_rows(spec, split))
    template = task.chat_template or choose_template(task.job, vocabulary.templates, vocabulary, rows)
    return Renderer(vocabulary, template, task.job, task.launched_at or utc_now())


def _set_end_token_and_template(tokenizer: Any, renderer: Renderer, train: Split) -> list[int]:
    """Give the tokenizer the end token and the template of this training. Returns the ids of the tokens to stop at."""
    trained = (example for example in train.examples if 1 in example.trained)
    last_trained_ids = {example.ids[example.trained.rindex(1)] for example in trained}
    stops = renderer.stops(last_trained_ids)
    tokenizer.eos_token = stops[0]
    template = renderer.template_for(stops[0])
    # A tokenizer with several templates keeps them, if one of them is what was trained.
    if template not in renderer.vocabulary.templates.values():
        tokenizer.chat_template = template
    return list(tokenizer.convert_tokens_to_ids(stops))
