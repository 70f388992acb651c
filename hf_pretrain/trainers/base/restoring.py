"""Loading a checkpoint's weights, to resume or as the best model: every tensor is restored, or it is an error.

Trainer matches tensors by name and only warns of the rest, so it skips those that are saved under another name.
"""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.side_files import restore_side_file, write_side_file
from hf_pretrain.formats.reading import name_some, require_fit
from hf_pretrain.formats.saved_adapters import (
    has_adapter,
    restore_adapters,
    saving_every_name,
    trained_outside_adapters,
)
from hf_pretrain.formats.saved_weights import OTHER_MODEL, find_misfit, restore_weights, weight_files
from hf_pretrain.trainers.base.saving import Saving

OUTSIDE_ADAPTER_NAME = "outside_adapter.safetensors"


class Restoring(Saving):
    """DeepSpeed and FSDP restore weights from files of their own, which use the names that the model has in memory."""

    @property
    def _saved_model(self) -> Any:
        """The model whose `save_pretrained` writes the checkpoints. It may be a peft wrapper."""
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _is_beside(self, key: str) -> bool:
        """Whether a name in the model's state dict belongs to a module that is saved in a file of its own."""
        return False

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self.is_fsdp_enabled:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._restore(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if not best.is_dir():
            raise InputError(f"{best}: held the best model, and is gone. Put it back, or unset load_best_model_at_end.")
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            super()._load_best_model()
        else:
            self._restore(best)

    def _restore(self, checkpoint: Path) -> None:
        model = self._saved_model
        elsewhere = set(filter(self._is_beside, model.state_dict()))
        if not has_adapter(model):
            restore_weights(model, checkpoint, elsewhere)
        elif (checkpoint / OUTSIDE_ADAPTER_NAME).is_file():
            outside = self._trained_outside_adapters()
            restore_adapters(model, checkpoint, elsewhere | outside.keys())
            restore_side_file(checkpoint / OUTSIDE_ADAPTER_NAME, outside)
        else:
            restore_adapters(model, checkpoint, elsewhere)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if resume_from_checkpoint and self.is_deepspeed_enabled:
            self._require_same_model(Path(resume_from_checkpoint))
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _require_same_model(self, checkpoint: Path) -> None:
        """ZeRO loads flat shards, and would notice another model late or never."""
        model = self._saved_model
        if has_adapter(model) or not weight_files(checkpoint):
            return
        optional = {*filter(self._is_beside, model.state_dict()), *dict(model.named_buffers(remove_duplicate=False))}
        require_fit(checkpoint, **find_misfit(model, checkpoint, optional)._asdict(), cure=OTHER_MODEL)

    # Weights that train beside an adapter

    def _trained_outside_adapters(self) -> dict[str, Tensor]:
        weights = trained_outside_adapters(self._saved_model)
        return {name: weight for name, weight in weights.items() if not self._is_beside(name)}

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        with saving_every_name(self._saved_model):
            super()._save(output_dir, state_dict)
        if not (self.args.should_save and has_adapter(self._saved_model)):
            return
        outside = self._trained_outside_adapters()
        unfrozen = [name for name in outside if not name.startswith("prompt_encoder.")]
        if unfrozen:
            notify_once(
                f"A saved adapter lacks the trained {name_some(unfrozen)}. Name such layers in modules_to_save, or "
                "call merge_adapter() before saving."
            )
        if outside and self._in_checkpoint and not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            write_side_file(Path(str(output_dir), OUTSIDE_ADAPTER_NAME), outside)
