"""What we change in TRL's trainers, so that a checkpoint continues the same run on any machine."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from orchestrator.job.batching import Batching
from orchestrator.store.run_store import OPTIMIZER
from orchestrator_training.channel import AttemptSpec, link_files
from orchestrator_training.trainer import ranks, sharding
from orchestrator_training.trainer.sampler import ResumableSampler
from orchestrator_training.trainer.tokenizers import write_stops
from orchestrator_training.trainer.weights import save_weights

SCHEDULER = "scheduler.pt"


class ResumableTrainer(Trainer):  # type: ignore[misc]
    """A mixin for TRL's trainers, whose data order and checkpoints are the same on any number of GPUs."""

    spec: AttemptSpec
    vocabulary_grew = False
    delivered_generation_config: dict[str, Any]
    processor_files: list[Path]

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.fsdp and self.args.use_cpu:
            sharding.enable_on_cpu(self)

    def _get_train_sampler(self, *_: Any) -> ResumableSampler:
        args = self.args
        job = self.spec.task.job
        is_sequential = job.train.args.get("train_sampling_strategy") == "sequential"
        is_unshuffled = "shuffle_dataset" in job.train.args and not args.shuffle_dataset
        if is_sequential or is_unshuffled:
            seed = None
        elif args.data_seed is not None:
            seed = args.data_seed
        else:
            seed = args.seed
        return ResumableSampler(
            batching=Batching.of(job),
            rows=len(self.train_dataset),
            seed=seed,
            step=lambda: self.state.global_step,
            repeats=getattr(args, "steps_per_generation", 1) * getattr(args, "num_iterations", 1),
        )

    def save_model(self, output_dir: str | Path, *_: Any, **__: Any) -> None:
        save_weights(self.model, Path(output_dir), with_embeddings=self.vocabulary_grew)
        if ranks.is_first():
            # A tokenizer takes long to write, and never changes.
            tokenizer = self.spec.folder / "tokenizer"
            if not tokenizer.exists():
                self.processing_class.save_pretrained(tokenizer)
                for path in self.processor_files:
                    shutil.copyfile(path, tokenizer / path.name)
            link_files(tokenizer, Path(output_dir))
            write_stops(Path(output_dir), self.delivered_generation_config)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.state.global_step < self.state.max_steps or self.spec.task.job.keeps_optimizer:
            state = sharding.gather_optimizer_state(self.optimizer)
            if ranks.is_first():
                # Python's file names a full disk, where torch's own writer speaks of a stream.
                with Path(output_dir, OPTIMIZER).open("wb") as file:
                    torch.save(state, file)
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        path = Path(checkpoint, OPTIMIZER)
        if self.spec.start_step < self.spec.task.total_steps:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=self.is_fsdp_enabled)
            self.optimizer.load_state_dict(sharding.shard_like(self.optimizer, state))
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER), weights_only=True))
        if self.spec.start_step == self.spec.task.inherited_step:
            self._follow_own_schedule()
        ranks.wait_for_all()
        path.unlink(missing_ok=True)
        ranks.wait_for_all()
        # With the optimizer's file gone, this loads only what the method adds.
        super()._load_optimizer_and_scheduler(checkpoint)

    def _follow_own_schedule(self) -> None:
        """Set the rate that this run has at its first step. The finished run's schedule may have ended at 0."""
        self.lr_scheduler.last_epoch -= 1
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # It comes before an optimizer step.
            self.lr_scheduler.step()

    def _load_scaler(self, checkpoint: str) -> None:
        # The loss scaler of an fp16 attempt has nothing to be loaded into under bf16.
        if self.accelerator.scaler is not None:
            super()._load_scaler(checkpoint)

    def _not_needed(self, *_: Any, **__: Any) -> None:
        pass

    # Weights are loaded before they are sharded, each step seeds its own random numbers, and the agent writes the card.
    _load_from_checkpoint = _save_rng_state = _load_rng_state = create_model_card = _not_needed
