"""python -m tests.support.unsloth_grpo SPEC_FILE, in Unsloth's environment and without a GPU.

Has Unsloth rewrite TRL's GRPO as it would on a GPU, builds our trainer on that, and prints what came of it. Unsloth
can't load a model here, so transformers does.
"""

import json
import os
import sys
from pathlib import Path

os.environ["UNSLOTH_ALLOW_CPU"] = "1"

from unsloth.models import rl

# Under that variable, Unsloth leaves TRL as it is.
rl._patch_trl_rl_trainers("grpo_trainer")
rl.patch_trl_vllm_generation()


def share_an_engine():
    """Give each model that is loaded a fake of the vLLM that Unsloth's `fast_inference` would start."""
    from trl.generation import vllm_generation

    from orchestrator_training.trainer import models
    from tests.fakes import vllm

    sys.modules["vllm"] = vllm
    vllm_generation.LLM, vllm_generation.SamplingParams = vllm.LLM, vllm.SamplingParams
    vllm_generation.is_vllm_available = lambda min_version=None: True
    load_model = models.load_model

    def load_with_engine(*arguments):
        loaded = load_model(*arguments)
        loaded.model.vllm_engine = vllm.LLM(model=loaded.model.name_or_path, max_model_len=64, max_num_seqs=16)
        loaded.model.vllm_engine.shared_weights = True
        loaded.model.load_lora = lambda name, load_tensors: "the adapter"
        return loaded

    models.load_model = load_with_engine


def main(spec_file):
    from orchestrator_training.channel import AttemptSpec
    from orchestrator_training.trainer.building import build_trainer

    spec = AttemptSpec.model_validate_json(Path(spec_file).read_bytes())
    if spec.assignment.vllm:
        share_an_engine()
    trainer, scorer = build_trainer(spec, print)
    hooks = ("_tokenize_prompts", "_get_train_sampler", "save_model", "_load_optimizer_and_scheduler")
    built = {
        "classes": [base.__name__ for base in type(trainer).__mro__],
        "hooks": [getattr(trainer, name).__module__ for name in hooks],
        "settings": trainer.args.to_dict(),
    }
    if spec.assignment.vllm:
        scorer.measure(0, (), with_samples=True)
        built["adapters"] = trainer.model.vllm_engine.adapters
        built["stops"] = trainer.vllm_generation.generation_kwargs["stop_token_ids"]
    print(json.dumps(built, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
