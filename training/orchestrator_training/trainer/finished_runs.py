"""Loads a finished run's base or its result to ask it questions, through the loader that training uses."""

import gc
from pathlib import Path

import torch

from orchestrator.rendering.renderer import Renderer
from orchestrator.rendering.vocabulary import token_ids
from orchestrator.store.records import Side
from orchestrator_training.channel import AttemptSpec
from orchestrator_training.trainer import models
from orchestrator_training.trainer.building import make_renderer
from orchestrator_training.trainer.inference import Inference
from orchestrator_training.trainer.tokenizers import (
    CONFIG,
    GENERATION_CONFIG,
    load_tokenizer,
    read_config,
)


class FinishedRun:
    """Holds one of the two models at a time. Both get the template and the stop tokens of the training.

    The job's `tuning` says only whether the weights are to be quantized.
    """

    def __init__(self, spec: AttemptSpec, result: Path) -> None:
        self._spec = spec
        base = models.prepare_starting_point(spec)
        is_adapter = (result / "adapter_config.json").exists()
        tuned = base._replace(adapter=result) if is_adapter else models.StartingPoint(str(result), None, None)
        self._starts = {"base": base, "tuned": tuned}
        self._tokenizer = load_tokenizer(*base, models.load_options(spec))
        configs = [read_config(name, *base) for name in (GENERATION_CONFIG, CONFIG)]
        self.renderer: Renderer = make_renderer(spec, self._tokenizer, configs)
        trained_stops = token_ids([read_config(GENERATION_CONFIG, *tuned).get("eos_token_id")])
        usual_stops = self._tokenizer.convert_tokens_to_ids(self.renderer.stops(()))
        self._stop_ids = list(dict.fromkeys((*trained_stops, *usual_stops)))
        self._side: Side | None = None
        self._inference: Inference | None = None

    def load(self, side: Side) -> Inference:
        """Bring that model into memory, in the place of the other."""
        if self._inference and self._side == side:
            return self._inference
        if self._inference:
            self._inference.model = None
            gc.collect()
            torch.cuda.empty_cache()
        size = len(self._tokenizer)
        # A prompt may hold any token, also one that the base has no embedding for.
        model = models.load_model(self._spec, self._starts[side], size - 1, size).model
        model.eval().requires_grad_(False)
        self._side = side
        self._inference = Inference(model, self._tokenizer, self._stop_ids, self._spec)
        return self._inference
