"""Builds the TRL trainer that an order asks for."""

from typing import Any

import torch
import trl
from transformers import PrinterCallback

from orchestrator.rendering.renderer import Renderer
from orchestrator.rendering.templates import choose_template
from orchestrator.store.records import utc_now
from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer import models, rewards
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
from orchestrator_training.trainer.tokenizers import (
    CONFIG,
    GENERATION_CONFIG,
    load_tokenizer,
    read_config,
    vocabulary_of,
)
from orchestrator_training.trainer.weights import load_weights

_MIXINS = {"sft": (), "dpo": (RenderedPairs,), "grpo": (RenderedPrompts,)}


def build_trainer(spec: AttemptSpec, note: Note) -> tuple[Any, Scorer]:
    task, job, method = spec.task, spec.task.job, spec.task.job.method
    config = make_trl_config(getattr(trl, f"{method.upper()}Config"), spec)
    options: dict[str, Any] = {}
    if method == "grpo":
        options["reward_funcs"] = rewards.load_rewards(task.rewards or job.grpo.rewards, spec.user_code)
    start = models.starting_point(spec)
    tokenizer = load_tokenizer(*start, models.load_options(spec))
    generation_config = read_config(GENERATION_CONFIG, *start)
    renderer = _renderer(spec, tokenizer, [generation_config, read_config(CONFIG, *start)])
    train, held_out, regression = (read_split(spec, name, renderer, note) for name in ("train", "eval", "regression"))
    stops = _teach_stops(tokenizer, renderer, train)
    highest_id = max(max(example.ids) for split in (train, held_out, regression) for example in split.examples)
    model, new_adapter, starting_adapter, vocabulary_grew = models.load(spec, start, highest_id, len(tokenizer))
    model.generation_config.eos_token_id = stops
    if hasattr(model.config, "vision_config"):
        # Text gives a vision tower no gradient, for which DDP would wait.
        config.ddp_find_unused_parameters = True
    if method != "sft" and job.tuning == "full":
        # TRL loads the reference by the model's name.
        config.model_init_kwargs = {**models.load_options(spec), "revision": task.revision, "device_map": None}
    if method == "dpo":
        padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        options["data_collator"] = PairCollator(padding)
    bases = (*_MIXINS[method], ResumableTrainer, getattr(trl, f"{method.upper()}Trainer"))
    kind = type("Trainer", bases, {"spec": spec, "renderer": renderer})
    options |= {"peft_config": new_adapter} if new_adapter else {}
    trainer = kind(model, args=config, train_dataset=as_dataset(train, method), processing_class=tokenizer, **options)
    trainer.remove_callback(PrinterCallback)
    if method == "dpo":
        # The trainer has only now made a number of its `auto`.
        trainer.data_collator.pad_to_multiple_of = trainer.args.pad_to_multiple_of
    trainer.vocabulary_grew = vocabulary_grew
    trainer.delivered_generation_config = generation_config | {"eos_token_id": stops}
    for adapter in getattr(trainer.model, "peft_config", {}).values():
        # It must name its base as the user knows it, and not by a path on this machine.
        adapter.base_model_name_or_path, adapter.revision = task.model, task.revision
    # TRL casts a quantized model's adapter to bf16, which a checkpoint would not bring back.
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(torch.float32)
    weights = spec.restored if spec.start_step else starting_adapter
    if weights:
        load_weights(trainer.model, weights, models.load_options(spec))
    return trainer, Scorer(trainer, spec, held_out, regression, stops)


def _renderer(spec: AttemptSpec, tokenizer: Any, configs: list[dict[str, Any]]) -> Renderer:
    task, vocabulary = spec.task, vocabulary_of(tokenizer, configs)
    rows = (row for name in ("train", "eval", "regression") for row in read_rows(spec, name))
    template = task.chat_template or choose_template(task.job, vocabulary.templates, vocabulary, rows)
    return Renderer(vocabulary, template, task.job, task.launched_at or utc_now())


def _teach_stops(tokenizer: Any, renderer: Renderer, train: Split) -> list[int]:
    """Give the tokenizer the end token and the template of this training. Returns the tokens to stop at."""
    trained = (example for example in train.examples if 1 in example.trained)
    stops = renderer.stops({example.ids[example.trained.rindex(1)] for example in trained})
    tokenizer.eos_token = stops[0]
    template, own = renderer.template_for(stops[0]), renderer.vocabulary.templates
    # A tokenizer with several templates keeps them, if one of them is what was trained.
    if template not in own.values():
        tokenizer.chat_template = template
    return list(tokenizer.convert_tokens_to_ids(stops))
