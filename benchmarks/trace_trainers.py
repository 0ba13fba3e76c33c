"""Runs TRL's trainers on fake tensors, with the settings that a run gives them."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import bitsandbytes
import datasets
import torch
import transformers
import trl
from peft.tuners.lora import dora
from tokenizers import Tokenizer, models
from torch._subclasses.fake_tensor import FakeTensorMode
from trace_storages import Storages
from transformers import masking_utils
from trl.kernels import chunked_logprob
from trl.models.utils import unwrap_model_for_generation

from orchestrator.job.batching import Batching
from orchestrator.job.spec import Job
from orchestrator.store.records import Assignment
from orchestrator_training.trainer import attention
from orchestrator_training.trainer import models as models_of_runs
from orchestrator_training.trainer.building import speed_up
from orchestrator_training.trainer.lora_settings import complete_adapter
from orchestrator_training.trainer.models import new_adapter_config, weights_dtype
from orchestrator_training.trainer.pair_passes import PairPasses, Pass
from orchestrator_training.trainer.published import list_towers, name_of
from orchestrator_training.trainer.settings import make_trl_config
from tests.support.meta_models import meta_model

TRL_PADS_TO = 128
ROWS = {
    "sft": {"text": "a"},
    "dpo": {"prompt": "a", "chosen": "a", "rejected": "a"},
    "grpo": {"prompt": "a"},
}
PassSizes = Sequence[tuple[int, ...]]


def trace(
    job: Job, config: dict[str, Any], *, padded: bool, recomputed: int | None = None, passes: PassSizes = ()
) -> Storages:
    """Two optimizer steps, then generation and evaluation. Every row has the greatest length that the job allows.

    With a number of `recomputed` layers, batches are flattened, and a GPU's kernels are stood in for. With the rows and
    the width of `passes`, the sides of a micro-batch of pairs go apart in those.
    """
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()  # It warns of the made-up values.
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(job, config, folder, recomputed, passes)
    kernels = nullcontext() if recomputed is None else _with_gpu_kernels()
    if padded and job.defaults == 1 and trainer.model.config._attn_implementation == "sdpa":
        job = job.changed("train.max_length", job.train.max_length + -job.train.max_length % TRL_PADS_TO)
    with kernels, _as_on_a_gpu(padded), FakeTensorMode(allow_non_fake_inputs=True), Storages() as storages:
        for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
            _make_fake(model)
        if job.train.activation_checkpointing and recomputed is None:
            trainer.model.activation_checkpointing_enable()
        trainer.create_optimizer()
        with storages.phase("training"):
            # The first step only brings the optimizer's state about. A third micro-batch is like the second.
            for micro_batches in (1, min(trainer.args.gradient_accumulation_steps, 2)):
                _step(trainer, job, micro_batches, passes)
        trainer.model.eval()
        if job.method == "grpo":
            with (
                storages.phase("generation"),
                unwrap_model_for_generation(trainer.model, trainer.accelerator) as model,
                torch.no_grad(),
            ):
                _generate(model, job, trainer.generation_config, storages)
        with storages.phase("evaluation"), torch.no_grad(), trainer.accelerator.autocast():
            if job.method == "grpo":
                _generate(trainer.model, job, transformers.GenerationConfig(pad_token_id=0, eos_token_id=1), storages)
            else:
                ids = _ones(job.train.micro_batch, job.train.max_length)
                trainer.model(input_ids=ids, attention_mask=ids, labels=ids, fused_lm_head=True)
    return storages


def _trainer(job: Job, config: dict[str, Any], folder: str, recomputed: int | None, passes: PassSizes) -> Any:
    """With its model on the meta device."""
    order: Any = SimpleNamespace(
        saves=folder,
        task=SimpleNamespace(job=job, run_id="trace", total_steps=2),
        assignment=Assignment(
            attempt=1,
            micro_batch=job.train.micro_batch,
            precision="bf16",
            on_cpu=True,
            flattened=recomputed is not None,
            recomputed_layers=recomputed or 0,
        ),
    )

    def load(*_: Any, **__: Any) -> Any:
        model = meta_model(config, weights_dtype(order))
        models_of_runs._show_backbone_to_trl(model)
        for tower in list_towers(model):
            model.get_submodule(tower).requires_grad_(False)
        with torch.device("meta"):
            return _with_4_bit_layers(model) if job.tuning == "qlora" else model

    words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1, "a": 2}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    name = job.method.upper()
    model = load()
    options = {} if job.tuning == "full" else {"peft_config": _adapter_config(order, model)}
    if job.method == "grpo":
        options["reward_funcs"] = lambda completions, **_: [0.0] * len(completions)
    mixins = [PairPasses] if passes else []
    trainer_class = type("Trainer", (*mixins, getattr(trl, f"{name}Trainer")), {})
    with (
        patch.object(transformers.Trainer, "_move_model_to_device"),
        patch.object(transformers.PreTrainedModel, "to", lambda self, *_, **__: self),
        # DoRA starts from the lengths of a quantized matrix's rows, which has no data here.
        patch.object(
            dora, "deepcopy", lambda layer: torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
        ),
        patch(f"trl.trainer.{job.method}_trainer.create_model_from_path", load),
    ):
        trainer = trainer_class(
            model,
            args=make_trl_config(getattr(trl, f"{name}Config"), order),
            train_dataset=datasets.Dataset.from_list([ROWS[job.method]]),
            processing_class=tokenizer,
            **options,
        )
    if job.tuning != "full":
        complete_adapter(trainer.model, None, torch.bfloat16)
    speed_up(trainer, order)
    trainer.accelerator.prepare_model(trainer.model, device_placement=False)
    return trainer


def _adapter_config(order: Any, model: Any) -> Any:
    config = new_adapter_config(order, model)
    if order.task.job.defaults == 1 and order.task.job.lora.targets == ("all-linear",):
        config.target_modules = "all-linear"  # The first edition's trainer left the choice to PEFT.
    return config


def _with_4_bit_layers(model: Any) -> Any:
    skipped = (*list_towers(model), name_of(model, model.get_output_embeddings()))
    for name, module in list(model.named_modules()):
        is_router = not {"altup", "router"}.isdisjoint(name.split("."))
        if isinstance(module, torch.nn.Linear) and not is_router and not name.startswith(skipped):
            sizes = module.in_features, module.out_features, module.bias is not None
            layer = bitsandbytes.nn.Linear4bit(*sizes, compute_dtype=torch.bfloat16, quant_type="nf4")
            layer.bias, layer.support_avx512bf16_for_cpu = module.bias, False
            model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True
    return model


def _make_fake(model: Any) -> None:
    fakes: dict[int, tuple[Any, Any]] = {}  # by identity, so that a tied head stays tied
    for module in model.modules():
        for name, old in module._parameters.items():
            if old is not None:
                module._parameters[name] = (fakes.get(id(old)) or fakes.setdefault(id(old), (old, _fake(old))))[1]
        for name, old in module._buffers.items():
            if old is not None:
                module._buffers[name] = torch.empty(old.shape, dtype=old.dtype)


def _fake(old: Any) -> Any:
    if not isinstance(old, bitsandbytes.nn.Params4bit):
        dtype = torch.float32 if old.requires_grad else old.dtype
        return torch.nn.Parameter(torch.empty(old.shape, dtype=dtype), old.requires_grad)
    whole = torch.empty(old.shape, dtype=torch.bfloat16)
    packed, state = bitsandbytes.functional.quantize_4bit(whole, compress_statistics=True, quant_type="nf4")
    weight = torch.nn.Parameter(packed, requires_grad=False)
    weight.quant_state = state
    return weight


@contextmanager
def _as_on_a_gpu(padded: bool) -> Iterator[None]:
    autocast = torch.is_autocast_enabled
    with (
        # transformers looks at the padding to decide on a mask, and builds one anyway if it sees fake tensors.
        patch.object(masking_utils, "is_tracing", lambda *_: False),
        patch.object(masking_utils, "fast_all", lambda _: not padded),
        # PEFT asks this about CUDA, and otherwise copies a quantized layer's input.
        patch.object(torch, "is_autocast_enabled", lambda device="cpu": autocast(device)),
        # PEFT knows a 4-bit weight by its class, which a fake one lacks.
        patch.object(dora, "dequantize_module_weight", _dequantized),
        # bitsandbytes caches a table across calls, which must not be a fake one of an earlier trace.
        patch.dict(bitsandbytes.functional.name2qmap, clear=True),
    ):
        yield


def _dequantized(layer: Any) -> Any:
    state = getattr(layer.weight, "quant_state", None)
    return layer.weight if state is None else bitsandbytes.functional.dequantize_4bit(layer.weight.data, state)


class _FusedNorm(torch.autograd.Function):
    """Keeps what torch's CUDA kernel keeps: its input, and one factor for each token."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, _shape: Any, weight: Any, _epsilon: float) -> Any:
        ctx.save_for_backward(hidden.contiguous(), weight, hidden.new_empty(hidden.shape[:-1], dtype=torch.float32))
        return hidden.new_empty(hidden.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        hidden, weight, _ = ctx.saved_tensors
        return torch.empty_like(hidden), None, torch.empty_like(weight), None


@contextmanager
def _with_gpu_kernels() -> Iterator[None]:
    """Have the same tensors made as by flash attention, the fused norm and TRL's Triton loss, which works in place."""
    in_place = dict.fromkeys(("_forward_tile", "_backward_tile", "_addmm_fp32"), lambda *_, **__: None)

    def attend(_module: Any, *arguments: Any) -> Any:
        return attention._attend_with_flash(*arguments)

    with (
        patch.object(attention, "_attend_row_by_row", attend),
        patch.object(torch.nn.functional, "rms_norm", _FusedNorm.apply),
        patch.object(trl.trainer.utils, "_use_triton", lambda _: True),
        patch.multiple(chunked_logprob, **in_place),
    ):
        yield


def _step(trainer: Any, job: Job, micro_batches: int, passes: PassSizes) -> None:
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = micro_batches
    for _ in range(micro_batches):
        if passes:
            _train_in_passes(trainer, job, passes)
        else:
            trainer.accelerator.backward(trainer.compute_loss(trainer.model, _batch(job, job.train.micro_batch)))
    torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm, foreach=False)
    trainer.optimizer.step()
    trainer.model.zero_grad()


def _train_in_passes(trainer: Any, job: Job, passes: PassSizes) -> None:
    # A fake mask has no lengths to choose them by.
    trainer.choose_passes = lambda _: [Pass(_ones(rows), width) for rows, width in passes]
    trainer.training_step(trainer.model, _batch(job, sum(rows for rows, _ in passes) // 2))


def _batch(job: Job, rows: int) -> dict[str, Any]:
    length = job.train.max_length
    if job.method == "sft":
        return {name: _ones(rows, length) for name in ("input_ids", "attention_mask", "labels")}
    if job.method == "dpo":
        return {name: _ones(2 * rows, length) for name in ("input_ids", "attention_mask", "completion_mask")}
    completion = job.grpo.max_completion_length
    return {
        **{name: _ones(rows, length) for name in ("prompt_ids", "prompt_mask")},
        **{name: _ones(rows, completion) for name in ("completion_ids", "completion_mask")},
        "ref_per_token_logps": torch.ones(rows, completion),
        "advantages": torch.ones(rows),
        "num_items_in_batch": _ones(),
    }


def _generate(model: Any, job: Job, config: Any, storages: Storages) -> None:
    """The prefill and the last decoding step. Those between need less than the last."""
    rows, prompt = Batching.of(job).generation_batch, job.train.max_length

    def next_token(length: int, **options: Any) -> Any:
        ids = _ones(rows, length)
        config.update(max_new_tokens=1, use_cache=True, return_dict_in_generate=True)
        return model.generate(input_ids=ids, attention_mask=ids, generation_config=config, **options).past_key_values

    cache, length = next_token(prompt), prompt + job.grpo.max_completion_length
    for layer in cache.layers:
        if getattr(layer, "keys", None) is None:
            # A scan's state does not grow. It counts the tokens in a tensor, which has no value here.
            layer.get_seq_length = lambda: length - 1
            continue
        shape = (rows, layer.keys.shape[1], length - 1 - prompt, layer.keys.shape[3])
        with storages.phase("skipped steps"):
            layer.update(layer.keys.new_empty(shape), layer.values.new_empty(shape))
            # A layer with a window keeps a view of all that it was given, until the next token.
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
    next_token(length, cache=cache)


def _ones(*shape: int) -> Any:
    return torch.ones(shape, dtype=torch.long)
