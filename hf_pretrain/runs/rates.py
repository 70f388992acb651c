"""Chooses the learning rate where a preset's was tuned for another model or optimizer.

A new decoder of N weights gets 0.3 / N^(1/3), which follows the published rates of GPT-3 and Pythia. The other cases
are multiples of that, which docs/recipes.md lists.
"""

from pathlib import Path
from typing import Any

from torch import nn

from hf_pretrain.distributed.launching import set_learning_rate
from hf_pretrain.distributed.shards import full_shape
from hf_pretrain.errors import notify_once
from hf_pretrain.files.checkpoints import Manifest
from hf_pretrain.runs.arguments import RecipeOptions
from hf_pretrain.runs.record import RunRecord
from hf_pretrain.trainers.base import BaseTrainer

_TOY_SIZE = 10**6  # The default presets' rates hold up to here.
_WARMUP_SHARE = 0.05
_HIGHEST_LORA_RATE = 1e-3
_SCHEDULE = ("learning_rate", "final_learning_rate", "warmup_steps")


def usual_rate(size: int, *, is_saved: bool, is_encoder: bool = False, muon: bool = False) -> float:
    """Return the usual peak rate for training all of a model that has `size` weights outside its embeddings."""
    rate = 0.3 / max(size, _TOY_SIZE) ** (1 / 3)
    if is_encoder:  # BERT normalizes after each residual sum, which diverges sooner.
        rate /= 3
    if is_saved:  # Pretraining usually ends at a tenth of its peak.
        return rate / 10
    return rate * 3 if muon else rate


def fit_rate(trainer: BaseTrainer, options: RecipeOptions, checkpoint: Path | None) -> None:
    """Replace a rate that was tuned for another model or optimizer, and the warm-up and final rate that go with it.

    A run that resumes from `checkpoint` keeps those that it has.
    """
    if not options.inherited_rate:
        return
    if checkpoint is None:
        schedule = _new_schedule(trainer, options)
    else:
        earlier = (RunRecord.read(checkpoint.parent) or Manifest.read(checkpoint)).settings
        schedule = {name: earlier[name] for name in _SCHEDULE if name in earlier and name not in options.chosen}
        if schedule.get("learning_rate", trainer.args.learning_rate) != trainer.args.learning_rate:
            notify_once(f"The run keeps its learning rate of {schedule['learning_rate']:g}.")
    final = schedule.pop("final_learning_rate", None)
    if final and trainer.final_learning_rate:
        trainer.final_learning_rate = final
    if "learning_rate" in schedule:
        set_learning_rate(trainer.args, schedule["learning_rate"])
    trainer.args.warmup_steps = schedule.get("warmup_steps", trainer.args.warmup_steps)


def _new_schedule(trainer: BaseTrainer, options: RecipeOptions) -> dict[str, Any]:
    """Return the settings to change at the start of a run, and say why."""
    args, inherited = trainer.args, options.inherited_rate
    rate, job = _rate_for(trainer, options)
    if "learning_rate" in options.chosen:  # The user named the preset.
        if args.learning_rate > 2 * rate:
            notify_once(
                f"The learning rate of {args.learning_rate:g} is {inherited}'s, and is high for {job}. "
                f"Consider --learning_rate {rate:g}."
            )
        return {}
    if rate == args.learning_rate and not options.chosen & {*options.weights, "model_config", "optim"}:
        return {}  # A toy of another shape.

    schedule, warmup = {"learning_rate": rate}, ""
    if trainer.final_learning_rate and "final_learning_rate" not in options.chosen:
        schedule["final_learning_rate"] = _rounded(trainer.final_learning_rate * rate / args.learning_rate)
    if not args.warmup_steps and "warmup_steps" not in options.chosen and args.lr_scheduler_type != "constant":
        schedule["warmup_steps"], warmup = _WARMUP_SHARE, f", after a warm-up over {_WARMUP_SHARE:.0%} of the run"
    notify_once(f"The learning rate is {rate:g}{warmup}, chosen for {job}. --learning_rate sets another.")
    return schedule


def _rate_for(trainer: BaseTrainer, options: RecipeOptions) -> tuple[float, str]:
    """Return the rate for this trainer's job, and a phrase for the job."""
    model, preset_rate = trainer.model, trainer.args.learning_rate
    size, is_saved = _size(model), any(getattr(options, name) for name in options.weights)
    has_lora, is_encoder = hasattr(model, "peft_config"), not model.can_generate()
    rate = options.rate_factor * usual_rate(size, is_saved=is_saved, is_encoder=is_encoder, muon=bool(trainer.muon))
    # A classifier's default preset is tuned for a saved toy. The others are for a new one.
    is_presets_job = not is_saved or (is_encoder and model.get_output_embeddings() is None)
    if size <= _TOY_SIZE and is_presets_job and "optim" not in options.chosen:
        rate = preset_rate
    elif is_saved or not trainer.muon:
        rate = _rounded(min(rate, preset_rate))
    else:
        rate = _rounded(rate)
    if has_lora and is_saved:
        rate = _rounded(min(10 * rate, _HIGHEST_LORA_RATE))
    method = " with LoRA" if has_lora else " with Muon" if trainer.muon else ""
    verb = "continuing a saved" if is_saved else "starting a new"
    return rate, f"{verb} model{method} ({size / 1e6:,.2f}M weights outside the embeddings)"


def _size(model: Any) -> int:
    """Count the weights outside the embeddings and the output layer, also if they are sharded."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    left_out = {
        id(weight) for module in (*tables, model.get_output_embeddings()) if module for weight in module.parameters()
    }
    return sum(full_shape(weight).numel() for weight in model.parameters() if id(weight) not in left_out)


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
