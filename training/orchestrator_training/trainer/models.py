"""Loads the model that training starts from. It is never a checkpoint, or DPO's reference would move."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig
from transformers import BitsAndBytesConfig, set_seed

from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer import ranks
from orchestrator_training.trainer.adapters import attach_adapter, choose_targets
from orchestrator_training.trainer.lora_settings import peft_settings
from orchestrator_training.trainer.merge import count_embedded_tokens, grow_embeddings, merge
from orchestrator_training.trainer.published import (
    build_empty,
    find_backbone,
    has_towers,
    list_towers,
    load_published,
    name_of,
)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class StartingPoint(NamedTuple):
    """Where the model that training starts from is."""

    source: str
    revision: str | None
    adapter: Path | None


class LoadedModel(NamedTuple):
    """A model that is ready to be handed to TRL."""

    model: Any
    vocabulary_grew: bool
    new_adapter: Any = None
    """The settings of one that TRL is to add."""
    starting_adapter: Path | None = None


def prepare_starting_point(spec: AttemptSpec) -> StartingPoint:
    """Locate the model and any adapter to start from. For full tuning, the adapter is merged into the model first."""
    start = StartingPoint(str(spec.model_folder or spec.task.model), spec.task.revision, _fetch_starting_adapter(spec))
    if not (start.adapter and spec.task.job.tuning == "full"):
        return start
    merged = spec.folder / "base"
    if ranks.local_rank() == 0:
        merge(start.source, start.revision, start.adapter, merged, load_options(spec))
    ranks.wait_for_all()
    return StartingPoint(str(merged), revision=None, adapter=None)


def load_model(spec: AttemptSpec, start: StartingPoint, highest_id: int, tokenizer_size: int) -> LoadedModel:
    """Load the model with its starting adapter. It gets more embeddings if it lacks one for the rows' `highest_id`."""
    job = spec.task.job
    model = _load_base(spec, start)
    embedded_before = model.get_input_embeddings().weight.shape[0]
    # New embeddings are drawn at random, and each attempt must draw the same.
    set_seed(job.train.seed)
    tokens = count_embedded_tokens(start.adapter) if start.adapter else 0
    if highest_id >= embedded_before:
        tokens = max(tokens, tokenizer_size)
    grow_embeddings(model, tokens)
    has_grown = model.get_input_embeddings().weight.shape[0] != embedded_before
    for tower in list_towers(model):
        model.get_submodule(tower).requires_grad_(False)
    if job.tuning == "full":
        return LoadedModel(model, has_grown)
    if spec.assignment.engine == "unsloth":
        from orchestrator_training.trainer import unsloth_models

        model = unsloth_models.add_adapter(spec, model, start.adapter, load_options(spec))
        return LoadedModel(model, has_grown, starting_adapter=start.adapter)
    if start.adapter is None:
        return LoadedModel(model, has_grown, new_adapter=new_adapter_config(spec, model))
    model = attach_adapter(model, start.adapter, trainable=True)
    for module in model.modules():
        if isinstance(getattr(module, "lora_dropout", None), torch.nn.ModuleDict):
            module.lora_dropout["default"] = torch.nn.Dropout(job.lora.dropout)
    return LoadedModel(model, has_grown, starting_adapter=start.adapter)


def _load_base(spec: AttemptSpec, start: StartingPoint) -> Any:
    dtype = weights_dtype(spec)
    if spec.assignment.engine == "unsloth":
        from orchestrator_training.trainer import unsloth_models

        return unsloth_models.load_base(spec, start.source, start.revision, dtype, load_options(spec))
    loads_to_cpu = spec.assignment.on_cpu or spec.assignment.sharded
    options = {
        "device_map": {"": "cpu" if loads_to_cpu else ranks.local_rank()},
        **_quantization_options(spec, start),
        **load_options(spec),
        "revision": start.revision,
        "dtype": dtype,
    }
    model = load_published(start.source, **options)
    _keep_trainable(model)
    _show_backbone_to_trl(model)
    _call_mamba_projections(model)
    return model


def load_options(spec: AttemptSpec) -> dict[str, Any]:
    """What the user wants passed to `from_pretrained`, such as attn_implementation."""
    job = spec.task.job
    user_options: Any = job.train.args.get("model_init_kwargs") or {}
    options: dict[str, Any] = {"trust_remote_code": bool(job.is_on("trust_remote_code"))}
    if spec.assignment.flattened:
        # transformers would download whichever kernels the Hub has that day, and put them in the place of ours.
        options["use_kernels"] = False
    options |= user_options
    if spec.assignment.on_cpu and "flash" in str(options.get("attn_implementation")):
        del options["attn_implementation"]  # It needs a GPU, which a rehearsal does without.
    return options


def _keep_trainable(model: Any) -> None:
    """Keep the first evaluation on a CPU with AVX-512 from repacking 4-bit weights for a kernel without gradients."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _show_backbone_to_trl(model: Any) -> None:
    """TRL's loss takes the hidden states from `base_model`, which in Llama 4 is the whole model again."""
    if model.base_model is model and find_backbone(model) is not model:
        # On the class, it holds for the reference that TRL loads too.
        type(model).base_model = property(find_backbone)


def _call_mamba_projections(model: Any) -> None:
    """In training, Mamba's fused GPU kernel reads `out_proj.weight`. It would skip an adapter, and misread 4 bits."""

    def leave_training_mode(mixer: Any, _inputs: Any) -> None:
        # The mixer then runs the convolution's and the scan's kernels one by one. Its modules keep their own mode.
        if type(mixer.out_proj) is not torch.nn.Linear:
            mixer.training = False

    for module in model.modules():
        if hasattr(module, "out_proj") and hasattr(module, "A_log") and hasattr(module, "D"):
            module.register_forward_pre_hook(leave_training_mode)


def _fetch_starting_adapter(spec: AttemptSpec) -> Path | None:
    adapter = spec.task.adapter
    if adapter is None:
        return None
    if adapter.in_bundle:
        return spec.starting_adapter
    wanted = ["adapter_*", "tokenizer*", "chat_template*", "special_tokens_map.json", "generation_config.json"]
    return Path(snapshot_download(adapter.name, revision=adapter.revision, allow_patterns=wanted))


def weights_dtype(spec: AttemptSpec) -> Any:
    """The type to load the model in. Trained weights stay fp32, or updates at a rate of 1e-6 would be rounded away."""
    return torch.float32 if spec.task.job.tuning == "full" else compute_dtype(spec)


def compute_dtype(spec: AttemptSpec) -> Any:
    return _DTYPES[spec.assignment.precision]


def _quantization_options(spec: AttemptSpec, start: StartingPoint) -> dict[str, Any]:
    job = spec.task.job
    if job.tuning != "qlora":
        return {}
    unquantized = None
    if has_towers(start.source, start.revision):
        # Text never reaches the towers, and rounding a router would send tokens to other experts.
        empty = build_empty(start.source, start.revision)
        unquantized = [*list_towers(empty), name_of(empty, empty.get_output_embeddings()), r".*\.(altup|router)"]
    if job.quantization == "int8":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=unquantized)}
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=weights_dtype(spec),
        llm_int8_skip_modules=unquantized,
    )
    return {"quantization_config": nf4}


def new_adapter_config(spec: AttemptSpec, model: Any) -> Any:
    """Make PEFT's config for the job's `lora` settings."""
    lora = spec.task.job.lora
    return LoraConfig(
        task_type="CAUSAL_LM",
        **choose_targets(model, lora.targets),
        **peft_settings(lora, model),
    )
