"""Resuming from a complete checkpoint, with each change since then either applied or refused."""

import dataclasses
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate.utils import gather_object
from transformers import EarlyStoppingCallback, PreTrainedTokenizerBase, Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_pretrain.data.rows import RowStream, fingerprint
from hf_pretrain.distributed.engine import Engine
from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.files.checkpoints import Manifest, newest_whole, require_resumable
from hf_pretrain.files.checksums import json_digest
from hf_pretrain.files.resumable import OnChange, describe_changes, find_changes, settings_that
from hf_pretrain.files.writing import read_json
from hf_pretrain.optim.settings import OptimizerSettings

_RECORDED_AS_GIVEN = ("seed", "data_seed", "train_sampling_strategy", "learning_rate", "max_grad_norm")


class Resumption:
    """Where one call of `train` starts from. Without a checkpoint, it finds no changes and restores nothing.

    Args:
        wanted: A checkpoint's folder, True for the newest complete one in `output_dir`, or None.
        allow_changes: Resume even if the data's order has changed.
    """

    def __init__(self, trainer: Trainer, wanted: Any = None, allow_changes: bool = False) -> None:
        self._trainer, self._allow_changes = trainer, allow_changes
        self.checkpoint = _choose_checkpoint(wanted, Path(trainer.args.output_dir)) if wanted else None
        self.step: int | None = None
        self.earlier: dict[str, Any] = {}
        """The settings that the checkpoint records."""
        self.now: dict[str, Any] = {}
        """Those of this run, for its own checkpoints to record."""
        if self.checkpoint:
            state = read_json(self.checkpoint / TRAINER_STATE_NAME)
            self.step = state["global_step"]
            self.earlier = {"max_steps": state["max_steps"]} | Manifest.read(self.checkpoint).settings
        self._engine: Engine | None = None
        self._new_optimizer: OptimizerSettings | None = None
        self._patience_counts: list[tuple[EarlyStoppingCallback, int]] = []

    # Changed settings

    def check_engine(self, engine: Engine) -> None:
        """Refuse a checkpoint that this engine cannot load."""
        self._engine = engine
        self.now |= {"engine": engine.name, "processes": engine.processes.size}
        changes = describe_changes(self.earlier, self.now, ["engine"])
        if changes and self.earlier["engine"] not in engine.resumes_from:
            raise self._cannot_load(changes)

    def check_optimizer(self) -> None:
        """Refuse a checkpoint from before Muon was turned on or off, or from other settings of it."""
        muon = self._trainer.muon
        self.now["muon"] = dataclasses.asdict(muon) if muon else False
        earlier = self.earlier.get("muon", False) if self.checkpoint else self.now["muon"]
        if earlier and muon:
            changes = describe_changes(earlier, self.now["muon"], earlier)
        else:
            changes = describe_changes({"muon": bool(earlier)}, {"muon": bool(muon)}, ["muon"])
        if changes:
            raise self._cannot_load(changes)

    def _check_vocabulary(self) -> None:
        """Refuse a tokenizer in which the checkpoint's ids mean other tokens. Nothing excuses that."""
        tokenizer = self._trainer.processing_class
        if isinstance(tokenizer, PreTrainedTokenizerBase):
            self.now["vocabulary"] = vocabulary_digest(tokenizer)
        if find_changes(self.earlier, self.now, ["vocabulary"]):
            raise InputError(
                f"{self.checkpoint}: was trained with another vocabulary, so its ids would mean other tokens. Use the "
                "tokenizer that is saved in it, or start a new run."
            )

    def _cannot_load(self, changes: str) -> InputError:
        return InputError(
            f"{self.checkpoint}: its optimizer state cannot be loaded ({changes}). Set that back, or start a new run "
            "from its weights."
        )

    def note_settings(self, engine: Engine, batch_size: int, max_steps: int, steps_per_epoch: int | None) -> None:
        """Fill in the rest of `now`, once Trainer has worked out the run's length."""
        trainer, args = self._trainer, self._trainer.args
        self.now |= {name: getattr(args, name) for name in _RECORDED_AS_GIVEN} | {
            "data": fingerprint(trainer.train_dataset),
            "global_batch_size": batch_size * args.gradient_accumulation_steps * engine.processes.replicas,
            "steps_per_epoch": steps_per_epoch,
            "final_learning_rate": trainer.final_learning_rate,
            "max_steps": max_steps,
            "warmup_steps": args.get_warmup_steps(max_steps),
            "lr_scheduler_type": args.lr_scheduler_type.value,
            "lr_scheduler_kwargs": str(args.lr_scheduler_kwargs or {}),
        }
        self._check_vocabulary()

    def check_data_order(self, stream: RowStream | None) -> None:
        """Refuse settings under which the run would not go on through its data as it began."""
        restarts_data = self._trainer.args.ignore_data_skip
        changed = find_changes(self.earlier, self.now, settings_that(OnChange.CONFIRM))
        if len(changed) > 1:
            changed.pop("steps_per_epoch", None)  # It follows from the others.
        if changes := "; ".join(changed.values()):
            if not (self._allow_changes or restarts_data):
                raise InputError(
                    f"{self.checkpoint}: resuming would repeat or skip data ({changes}). Restore the setting, or "
                    f"pass allow_changes.{how_to_keep_batch(self.earlier, self.now, self._trainer.args)}"
                )
            notify_once(f"Resuming regardless ({changes}), so some data may be repeated or skipped.")
        if changes := describe_changes(self.earlier, self.now, ["processes"]):
            is_tied = stream is not None and not stream.is_elastic
            if is_tied and not restarts_data and self.step != self.earlier.get("first_data_step"):
                raise InputError(
                    f"{self.checkpoint}: this trainer must resume on the same number of processes ({changes}). Set "
                    "that back, or set ignore_data_skip to read the data from its start."
                )
            notify_once(f"Resuming on another number of processes ({changes}).")

    def position_in_data(self, steps_per_epoch: int, is_streamed: bool) -> tuple[int, int]:
        """Return the epoch to go on in, and the batches of it that are done."""
        args = self._trainer.args
        self.now["first_data_step"] = self.earlier.get("first_data_step", 0)  # A cooldown may have changed the data.
        done = (self.step or 0) - self.now["first_data_step"]
        # A stream knows its own position, and Trainer loads it only in the middle of an epoch.
        epoch, steps = (0, min(done, steps_per_epoch - 1)) if is_streamed else divmod(done, steps_per_epoch)
        return epoch, 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps

    def settings_to_record(self) -> dict[str, Any]:
        """Return `now`, with the engine's settings and the next step's rate as a share of the peak."""
        if self._engine:  # It may have taken some from the checkpoint as it started.
            self.now |= self._engine.settings_to_record
        group: Any = next(iter(getattr(self._trainer.optimizer, "param_groups", ())), {})
        return self.now | {"rate_share": float(group["lr"] / group["initial_lr"]) if group.get("initial_lr") else None}

    def note_optimizer_settings(self, scheduler: Any) -> None:
        """Remember the new optimizer's and scheduler's settings, which the checkpoint is about to overwrite."""
        optimizer = self._trainer.optimizer
        if self.checkpoint and hasattr(optimizer, "param_groups"):
            self._new_optimizer = OptimizerSettings(optimizer, scheduler)

    def apply_optimizer_settings(self) -> None:
        """Reapply the new optimizer settings over the checkpoint's, if any differ."""
        if self._new_optimizer is None:
            return
        trainer = self._trainer
        loaded, wanted = self._new_optimizer.loaded_and_wanted(trainer.optimizer)
        earlier, now = self.earlier | loaded, self.now | wanted
        if changes := describe_changes(earlier, now, settings_that(OnChange.APPLY)):
            rate_changed = earlier.get("learning_rate") != now["learning_rate"]
            self._new_optimizer.apply(trainer.optimizer, trainer.lr_scheduler, rate_changed)
            notify_once(f"From step {trainer.state.global_step + 1} on, the new settings apply: {changes}.")
            self._notify_of_undone_decay()

    def _notify_of_undone_decay(self) -> None:
        """Say what becomes of a warm-up-stable-decay run that is made longer after its decay began."""
        earlier, now, share = self.earlier, self.now, self.earlier.get("rate_share")
        same_schedule = not find_changes(earlier, now, ["lr_scheduler_type", "lr_scheduler_kwargs"])
        is_extended = same_schedule and now["max_steps"] > earlier["max_steps"]
        was_decaying = share is not None and share < 1 and self.step >= earlier["warmup_steps"]
        if is_extended and was_decaying and now["lr_scheduler_type"] == "warmup_stable_decay":
            notify_once(
                f"The rate had decayed to {share:.0%} of its peak. It goes back up, and decays again by the new end, "
                "so the loss may rise at first. Resuming from a checkpoint before the decay avoids that."
            )

    # Trainer's state

    def correct_state(self) -> None:
        """Correct the state that Trainer has loaded: its best checkpoint, and its callbacks."""
        state, callbacks = self._trainer.state, self._trainer.callback_handler.callbacks
        if self.checkpoint is None:
            return
        # Trainer knows the best checkpoint by its path, and forgets it if the run's folder has been moved.
        best = self.checkpoint.with_name(f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}")
        if state.best_model_checkpoint is None and best.is_dir():
            state.best_model_checkpoint = str(best)
            notify_once(f"The best checkpoint so far is now {best}.")
        self._patience_counts = _patience_counts(state, callbacks)
        # Trainer fails to save the state of a callback that the checkpoint did not have.
        stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        state.stateful_callbacks = (
            TrainerState(stateful_callbacks=stateful).stateful_callbacks | state.stateful_callbacks
        )

    def resume_early_stopping(self) -> bool:
        """Give early stopping its saved count, which Trainer starts at zero. Return whether the run had stopped."""
        counts, self._patience_counts = self._patience_counts, []
        if not counts:
            return False
        for callback, count in counts:
            callback.early_stopping_patience_counter = count
        has_stopped = any(count >= callback.early_stopping_patience for callback, count in counts)
        self._trainer.control.should_training_stop = has_stopped
        if has_stopped:
            notify_once(f"This run stopped early at step {self.step}. Raise the patience to go on.")
        return has_stopped


def vocabulary_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a short hash of which token each id stands for."""
    return json_digest(tokenizer.get_vocab())


def how_to_keep_batch(earlier: dict[str, Any], now: dict[str, Any], args: TrainingArguments) -> str:
    """If the global batch has changed, return a sentence that says how these processes can keep the earlier one."""
    if not find_changes(earlier, now, ["global_batch_size"]):
        return ""
    rows, size = earlier["global_batch_size"], args.per_device_train_batch_size
    replicas = now["global_batch_size"] // (size * args.gradient_accumulation_steps)
    share, rest = divmod(rows, replicas)
    if rest:
        return f" A batch of {counted(rows, 'row')} cannot be shared equally by {replicas} processes."
    size = max(smaller for smaller in range(1, size + 1) if share % smaller == 0)  # A larger one may not fit.
    return f" To keep the batch: per_device_train_batch_size {size}, gradient_accumulation_steps {share // size}."


def _choose_checkpoint(wanted: Any, output_dir: Path) -> Path:
    everyone = dist.group.WORLD  # The processes share the reading of its files.
    checkpoint = newest_whole(output_dir, everyone) if wanted is True else Path(wanted)
    found = set(gather_object([checkpoint.name if checkpoint else "none"]))
    if len(found) > 1:
        raise InputError(
            f"The machines see different checkpoints ({', '.join(sorted(found))}). Put output_dir on a file system "
            "that they share, or name one that all have."
        )
    if checkpoint is None:
        raise InputError(f"{output_dir}: holds no complete checkpoint to resume from.")
    require_resumable(checkpoint, everyone)
    return checkpoint


def _patience_counts(state: TrainerState, callbacks: list[Any]) -> list[tuple[EarlyStoppingCallback, int]]:
    """Pair each early-stopping callback with its saved count of evaluations without improvement."""
    stopping = [callback for callback in callbacks if isinstance(callback, EarlyStoppingCallback)]
    counts = []
    for kind in set(map(type, stopping)):
        alike = [callback for callback in stopping if type(callback) is kind]
        saved = state.stateful_callbacks.get(kind.__name__, [])
        # For several callbacks of one class, each save appends their states to a list.
        newest = saved[-len(alike) :] if isinstance(saved, list) else [saved]
        for callback, entry in zip(alike, newest, strict=False):
            counts.append((callback, entry["attributes"].get("early_stopping_patience_counter", 0)))
    return counts
