"""A cooldown: a run that branches from another's checkpoint, and decays the learning rate linearly to 0.

It copies the checkpoint into its own folder, and then resumes from the copy with another schedule.
"""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import SchedulerType, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.checkpoints import Manifest, checkpoints_in, fault_at_a_glance, make_room, require_resumable
from hf_pretrain.files.resumable import OnChange, find_changes, settings_that
from hf_pretrain.files.writing import read_json, write_json
from hf_pretrain.runs.arguments import RecipeOptions
from hf_pretrain.runs.budget import Progress
from hf_pretrain.runs.record import BranchPoint, RunRecord, digest_of_weights, section_of_deepspeed_file

_COPYING_FOLDER = ".copying"
_SCHEDULE_FLAGS = ("learning_rate", "final_learning_rate", "warmup_steps", "lr_scheduler_type", "lr_scheduler_kwargs")
_ADAPTER_SETTINGS = ("lora_rank", "lora_alpha", "lora_target_modules", "use_lora")
# A change to any other setting may change the rows, and then the parent's position in them means nothing.
_LEAVING_ROWS_ALONE = (*settings_that(OnChange.APPLY), "bf16", "fp16", "label_smoothing_factor", "neftune_noise_alpha")


class Cooldown:
    """The cooldown that `--cooldown_from` asks for. It never writes to its parent's folder."""

    def __init__(self, options: RecipeOptions, args: TrainingArguments) -> None:
        self._options, self._args = options, args
        self._source, self._folder = Path(str(options.cooldown_from)).expanduser(), Path(args.output_dir)
        self._parent = RunRecord.read(self._source.parent)
        folder, protected = self._folder.resolve(), self._source.parent if self._parent else self._source
        if folder.is_relative_to(protected.resolve()) or folder == self._source.parent.resolve():
            raise InputError(f"A cooldown leaves its parent as it is. Use an --output_dir outside {protected}.")
        if args.resume_from_checkpoint and Path(args.resume_from_checkpoint).parent.resolve() != folder:
            raise InputError("--cooldown_from and --resume_from_checkpoint both say where to start. Give one of them.")
        if section_of_deepspeed_file(args, "scheduler"):
            raise InputError("The DeepSpeed file's scheduler would replace the cooldown's. Use a file without one.")

    def began_at(self, point: BranchPoint) -> bool:
        """Return whether `--cooldown_from` names the checkpoint at `point`, as far as that can still be told."""
        if fault_at_a_glance(self._source):
            return self._source.name == point.checkpoint
        return digest_of_weights(str(self._source)) == point.weights

    def branch(self, record: RunRecord) -> BranchPoint:
        """Check the checkpoint, and the command in `record` against the parent's. Say how the cooldown will start."""
        source = self._source
        require_resumable(source, dist.group.WORLD)
        settings, share, (step, tokens) = Manifest.read(source).settings, _rate_share(source), Progress.at(source)
        if share is None or "learning_rate" not in settings:
            raise InputError(f"{source}: does not record its rate. Start from its weights (--model_name_or_path).")
        if share == 0:
            raise InputError(f"{source}: its rate has decayed to 0 already. {_advice(source)}")

        if self._parent:
            changes = record.changes_since(self._parent, self._options)
        else:  # The checkpoint was copied without its run's record.
            changes = find_changes(settings, record.settings, settings_that(OnChange.CONFIRM))
        if listed := "; ".join(changes[name] for name in changes if name in self._fixed_settings()):
            raise InputError(f"{source}: a cooldown keeps its model and optimizer ({listed}). Set that back.")
        if ignored := [name for name in changes if name in _SCHEDULE_FLAGS and name in self._options.chosen]:
            notify_once(f"A cooldown has its own schedule, and ignores {', '.join(ignored)}.")
        if share < 1:
            phase = "warm-up" if step < settings["warmup_steps"] else "decay"
            notify_once(f"{source} is in its run's {phase}, at {share:.0%} of the peak rate. {_advice(source)}")

        others = [name for name in changes if name not in _LEAVING_ROWS_ALONE]
        data = f"reading the data from its start (changed: {', '.join(others)})" if others else "in the same data order"
        peak = settings["learning_rate"]
        notify_once(f"Cooling down from {source}, {data}. The rate falls from {peak * share:.3g} to 0.")
        first_data_step = step if others else settings.get("first_data_step", 0)
        return BranchPoint(source.name, digest_of_weights(str(source)), step, tokens, peak, share, first_data_step)

    def _fixed_settings(self) -> list[str]:
        """Return the names of the settings that decide which model the checkpoint's tensors belong to."""
        options = self._options
        fixed = [*settings_that(OnChange.REFUSE), *options.architecture, *options.weights, *_ADAPTER_SETTINGS]
        has_adapter = getattr(options, "lora_rank", 0) or getattr(options, "use_lora", False)
        if has_adapter and not any(getattr(options, name) for name in options.weights):
            fixed.append("seed")  # It draws the frozen weights, which no checkpoint holds.
        return fixed

    def copy_checkpoint(self, point: BranchPoint) -> Path:
        """Make the parent's checkpoint this run's first, and return it. A crash leaves all of it, or nothing."""
        copy, target = self._folder / _COPYING_FOLDER, self._folder / f"{PREFIX_CHECKPOINT_DIR}-{point.step}"
        if not self._args.should_save:
            return target
        shutil.rmtree(copy, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):  # A parent that still runs may rotate it away at any moment.
            for path in filter(Path.is_file, self._source.rglob("*")):  # `copytree` would keep a folder read-only.
                destination = copy / path.relative_to(self._source)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, destination)
        if fault_at_a_glance(self._source) or fault_at_a_glance(copy):
            shutil.rmtree(copy, ignore_errors=True)
            raise InputError(f"{self._source}: was deleted or changed before it was copied. Name another checkpoint.")
        no_best = dict.fromkeys(("best_metric", "best_global_step", "best_model_checkpoint"))  # That is the parent's.
        write_json(copy / TRAINER_STATE_NAME, read_json(copy / TRAINER_STATE_NAME) | no_best)
        settings = Manifest.read(copy).settings | {"first_data_step": point.first_data_step}
        if point.first_data_step == point.step:
            settings = {name: settings[name] for name in settings if name not in settings_that(OnChange.CONFIRM)}
        Manifest(run=1, settings=settings).seal(copy)
        make_room(target)
        return copy.rename(target)


def cooldown_schedule(point: BranchPoint, last_step: int) -> dict[str, Any]:
    """Return the training arguments under which the rate falls in a line from `point` to 0 at `last_step`."""
    steps = last_step - point.step
    decay = steps if point.rate_share >= 1 else steps / point.rate_share  # The line is the end of a longer decay.
    return {
        "learning_rate": point.learning_rate,
        "warmup_steps": 0,
        "lr_scheduler_type": SchedulerType.WARMUP_STABLE_DECAY,
        "lr_scheduler_kwargs": {"num_decay_steps": decay, "decay_type": "linear"},
    }


def _rate_share(checkpoint: Path) -> float | None:
    """Return the rate of the step after a checkpoint, as a share of the peak, or None if that is not known."""
    settings = Manifest.read(checkpoint).settings
    if "rate_share" in settings or not (checkpoint / SCHEDULER_NAME).is_file():
        return settings.get("rate_share")
    scheduler = torch.load(checkpoint / SCHEDULER_NAME, weights_only=True)
    return scheduler["_last_lr"][0] / scheduler["base_lrs"][0] if any(scheduler.get("base_lrs", ())) else None


def _advice(checkpoint: Path) -> str:
    """Name the newest checkpoint of the same run that is at the peak rate."""
    for other in checkpoints_in(checkpoint.parent):
        if fault_at_a_glance(other) is None and _rate_share(other) == 1:
            return f"{other} is in the stable phase."
    return (
        "No checkpoint of that run is in a stable phase, which takes --lr_scheduler_type warmup_stable_decay, and a "
        "--save_total_limit that keeps one."
    )
