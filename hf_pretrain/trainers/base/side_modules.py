"""Modules that train or are sharded with the model, but are saved beside it, so that its folder stays a plain one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_pretrain.files.side_files import FORMAT_VERSION, read_side_file, restore_side_file, write_side_file
from hf_pretrain.trainers.base.trainer import BaseTrainer

__all__ = ["FORMAT_VERSION", "SideModules", "read_side_file", "write_side_file"]


class SideModules(BaseTrainer):
    """A module's name is that of its attribute on the model, and of its file."""

    _trained_beside: Mapping[str, nn.Module] = {}
    _frozen_beside: Mapping[str, nn.Module] = {}
    _rng_is_loaded = False

    def _keep_beside(self, model: nn.Module, trained: dict[str, nn.Module], frozen: dict[str, nn.Module]) -> None:
        """Trained modules go into every saved folder. Frozen ones go into checkpoints, where they own their weights."""
        self._trained_beside, self._frozen_beside = trained, frozen
        for module in (*trained.values(), *frozen.values()) if not self.is_deepspeed_enabled else ():
            if not (self.is_model_parallel and module in frozen.values()):
                module.to(self.args.device)
        # DeepSpeed casts, shards and checkpoints whatever is inside the model.
        for name, module in (trained | frozen if self.is_deepspeed_enabled else trained).items():
            model.add_module(name, module)
            if isinstance(model, PreTrainedModel):  # For a user who calls `save_pretrained`.
                keys = {f"{name}.{key}" for key in module.state_dict()}
                model._keys_to_ignore_on_save = {*(model._keys_to_ignore_on_save or ()), *keys}
        if self.optimizer is not None:  # The user's own, which was made before these modules.
            self.optimizer.param_groups[0]["params"] += [w for module in trained.values() for w in module.parameters()]

    def _is_beside(self, key: str) -> bool:
        return key.partition(".")[0] in (*self._trained_beside, *self._frozen_beside)

    def _own_weights(self, frozen: nn.Module) -> dict[str, Tensor]:
        shared = set(self.model.parameters())
        return {name: weight for name, weight in frozen.named_parameters() if weight not in shared}

    # Saving

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """Under DeepSpeed, `state_dict` holds the gathered weights."""
        super()._save(output_dir, state_dict and {k: v for k, v in state_dict.items() if not self._is_beside(k)})
        for name, module in self._trained_beside.items() if self.args.should_save else ():
            weights = module.state_dict()
            if state_dict:
                weights = {key: state_dict[f"{name}.{key}"] for key in weights}
            write_side_file(Path(output_dir or self.args.output_dir, f"{name}.safetensors"), weights)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        for name, module in self._frozen_beside.items():
            if self.args.should_save and not self.is_deepspeed_enabled:
                write_side_file(Path(output_dir, f"{name}.safetensors"), self._own_weights(module))

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._load_beside(resume_from_checkpoint, {**self._trained_beside, **self._frozen_beside})
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        if not self.is_deepspeed_enabled:
            self._load_beside(self.state.best_model_checkpoint, self._trained_beside)

    def _load_beside(self, folder: str, modules: Mapping[str, nn.Module]) -> None:
        for name, module in modules.items():
            weights = self._own_weights(module) if name in self._frozen_beside else module.state_dict()
            restore_side_file(Path(folder, f"{name}.safetensors"), weights)

    def get_resumed_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer restores the random state after it has fetched a step's batches, and making them may draw from it."""
        loader = super().get_resumed_dataloader(*args, **kwargs)
        super()._load_rng_state(self._checkpoint)
        self._rng_is_loaded = True
        return loader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._rng_is_loaded:
            super()._load_rng_state(checkpoint)
        self._rng_is_loaded = False
