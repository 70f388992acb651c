"""A recipe's run. The same command again resumes it, and a command for another run is refused."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils.logging import disable_progress_bar

from hf_pretrain.all_processes import from_each_process
from hf_pretrain.distributed.signals import StopRequest
from hf_pretrain.errors import InputError, TrainingInterrupted, notify_once, reporting
from hf_pretrain.files.checkpoints import (
    checkpoints_in,
    explaining_a_failed_write,
    is_unfinished,
    newest_whole,
    require_resumable,
)
from hf_pretrain.files.locking import locked
from hf_pretrain.files.resumable import ON_CHANGE, OnChange
from hf_pretrain.files.run_files import ADAPTER_FOLDER, CURVES_NAME, outputs_in
from hf_pretrain.files.writing import flush, read_json
from hf_pretrain.formats.model_folder import require_model
from hf_pretrain.generation import generate_text
from hf_pretrain.runs.arguments import RecipeOptions
from hf_pretrain.runs.budget import Budget, Progress, budget_of
from hf_pretrain.runs.cooldown import Cooldown, cooldown_schedule
from hf_pretrain.runs.flags import LENGTHS, write_flags
from hf_pretrain.runs.folder import (
    delete_replaced,
    has_saved_results,
    last_recorded,
    leftovers_in,
    outputs_set_aside,
    protect_inputs,
    settle_replacement,
)
from hf_pretrain.runs.rates import fit_rate
from hf_pretrain.runs.record import RunRecord, settings_in_effect
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.checks import muon_config
from hf_pretrain.trainers.base.publisher import push_finished_run
from hf_pretrain.trainers.base.resumption import how_to_keep_batch

_SAMPLE_TOKENS = 400
_BEYOND_ARGUMENTS = ("global_batch_size", "final_learning_rate", "max_tokens", "vocabulary", "model_config")
_TRAINER_OPTIONS = ("save_minutes", "save_in_background", "skip_nonfinite", "skip_spikes")
_CURE = "Use another --output_dir, or pass --overwrite_output_dir to replace it."


class Run:
    """The run in `args.output_dir`. The constructor only inspects the folder, and `train` writes to it.

    With `--max_tokens` it sets `args.max_steps`, and with `--cooldown_from` the whole schedule. It replaces a
    learning rate that a preset tuned for another model.

    Args:
        fingerprints: What else must stay the same for the run to continue, such as digests of its data.
            `--allow_changes` excuses all but "vocabulary" and "model_config", which the saved weights depend on.
        adjustable: Options that the trainer applies anew on resuming, as it does the learning rate.
    """

    def __init__(
        self,
        args: TrainingArguments,
        options: RecipeOptions,
        fingerprints: Mapping[str, Any],
        *,
        adjustable: Collection[str] = (),
    ) -> None:
        self.args, self._options, self._fingerprints = args, options, fingerprints
        self.folder = Path(args.output_dir)
        self.checkpoint = Path(args.resume_from_checkpoint) if args.resume_from_checkpoint else None
        self._allow_changes = options.allow_changes or args.ignore_data_skip
        # The table's other rows are a checkpoint's, and would match a recipe's own options by name.
        shared = {name: rule for name, rule in ON_CHANGE.items() if hasattr(args, name) or name in _BEYOND_ARGUMENTS}
        adjustable = (*adjustable, *_TRAINER_OPTIONS)
        self._rules = dict.fromkeys(fingerprints, OnChange.CONFIRM) | shared | dict.fromkeys(adjustable, OnChange.APPLY)
        self._overwrites = options.overwrite_output_dir
        self._cooldown = Cooldown(options, args) if options.cooldown_from else None
        with locked(self.folder, dist.group.WORLD):
            self._inspect_the_folder()

    def _inspect_the_folder(self) -> None:
        """Find out whether this command begins a run, goes on with one, or has nothing left to do."""
        args, options = self.args, self._options
        with args.main_process_first(local=False):
            if args.should_save:
                settle_replacement(self.folder)
        self._last_recorded = last_recorded(self.folder)
        self._max_tokens = budget_of(options, args)
        if self._max_tokens:
            args.max_steps = -1
        self._record = RunRecord.of(args, options, dict(self._fingerprints))
        self._record.resumed_from = self.checkpoint.name if self.checkpoint else None
        self._inputs = {name: path for name in options.inputs if not isinstance(path := getattr(options, name), dict)}
        if self._cooldown:
            self._inputs.pop("tokenizer_path", None)  # It is a checkpoint's, and soon one of this run's own.
            self._inputs["cooldown_from"] = options.cooldown_from
        inputs = self._inputs | {name: getattr(options, name) for name in options.weights}
        inputs["resume_from_checkpoint"] = options.overwrite_output_dir and args.resume_from_checkpoint
        protect_inputs(self.folder, inputs)
        self._leftovers = leftovers_in(self.folder, inputs) if self._overwrites and args.should_save else []

        earlier = None if options.overwrite_output_dir else self._earlier_run()
        self._is_new = earlier is None
        if earlier:
            self._go_on_from(earlier)
        if self._cooldown and not (self.checkpoint or self.finished):
            self._record.branch_point = self._cooldown.branch(self._record)
        if self.checkpoint:
            require_resumable(self.checkpoint, dist.group.WORLD)
        if self.finished:
            self._say(f"The run in {self.folder} is finished. Pass --overwrite_output_dir to train it again.")
            push_finished_run(args)
        elif args.save_only_model:
            notify_once("With save_only_model, an interrupted run cannot be resumed.")
        if self._max_tokens:
            args.max_steps = 1  # Trainer takes no stream without it. `train` counts the steps, once there are rows.

    @property
    def finished(self) -> bool:
        """Whether the folder already holds the result of this very command."""
        return self._record.finished

    def train(self, trainer: BaseTrainer) -> None:
        """Train or resume, then leave the model, its tokenizer and the trainer's state in the folder itself."""
        with locked(self.folder, dist.group.WORLD):
            from_each_process(self._require_an_untouched_folder, dist.group.WORLD)
            try:
                self._train(trainer)
            finally:
                self._last_recorded = last_recorded(self.folder)

    def _require_an_untouched_folder(self) -> None:
        """Refuse to go on if another run has come and gone while the model was being built."""
        if self.args.should_save and last_recorded(self.folder) != self._last_recorded:
            raise InputError(f"{self.folder}: another run has written to it since this command began. Run it again.")

    def _train(self, trainer: BaseTrainer) -> None:
        if self.checkpoint:
            notify_once(f"Resuming from {self.checkpoint}.")
        if self._options.muon and not trainer.muon:  # A recipe need not pass it on.
            trainer.muon = muon_config(trainer, self._options.muon)
        for name in _TRAINER_OPTIONS:
            setattr(trainer, name, getattr(self._options, name) or getattr(trainer, name))
        if not self._cooldown:
            fit_rate(trainer, self._options, self.checkpoint)
        self._fit_schedule(trainer)
        self._record.correct(settings_in_effect(trainer, self._options))
        disable_progress_bar()  # transformers draws one at every save, across the trainer's own.
        trainer.add_callback(_OnSave(self._commit))
        trainer.publisher.inputs = self._inputs
        trainer.accelerator.wait_for_everyone()
        starts_here = self._is_new and self.args.should_save
        try:
            with (
                explaining_a_failed_write(self.folder, lambda: trainer.newest_checkpoint),
                outputs_set_aside(self.folder, self._leftovers) if starts_here else contextlib.nullcontext(),
            ):
                if starts_here:
                    self._record.write(self.folder)
                    write_flags(self.folder, self._options.flags)
                if self._cooldown and self._record.branch_point and not self.checkpoint:
                    self.checkpoint = self._cooldown.copy_checkpoint(self._record.branch_point)
                trainer.accelerator.wait_for_everyone()
                trainer.train(self.checkpoint and str(self.checkpoint), allow_changes=self._allow_changes)
                with StopRequest().listening():  # With so little left to do, a signal is best served by finishing.
                    self._save_the_result(trainer)
            self._say(f"Model: {self.folder}\nCurves: {self.folder / CURVES_NAME}")
            if self.args.push_to_hub and (commit := trainer.publisher.push_model()):
                print(f"Pushed: {commit.commit_url}")
        except KeyboardInterrupt as stop:
            command = "Without --overwrite_output_dir, the" if self._overwrites else "The"
            if isinstance(stop, TrainingInterrupted) and not self.args.save_only_model:  # The trainer named its save.
                self._say(f"{command} same command goes on from there.")
            else:
                self._say(f"Interrupted. {command} same command goes on from the last checkpoint, if there is one.")
            raise SystemExit(stop.code if isinstance(stop, TrainingInterrupted) else 130) from None

    def _fit_schedule(self, trainer: BaseTrainer) -> None:
        """Give the trainer the steps that the budget takes, and a cooldown's schedule."""
        args, point = trainer.args, self._record.branch_point
        start = Progress(point.step, point.tokens) if point else Progress()
        if self._max_tokens:
            first_data_step = point.first_data_step if point else 0
            now = Progress.at(self.checkpoint) if self.checkpoint else start
            args.max_steps, clock = Budget(self._max_tokens, start).plan(trainer, now, first_data_step)
            if clock:
                trainer.add_callback(clock)
        elif point:
            args.max_steps += point.step
        if point:
            trainer.final_learning_rate = None
            for name, value in cooldown_schedule(point, args.max_steps).items():
                setattr(args, name, value)

    def _save_the_result(self, trainer: BaseTrainer) -> None:
        """Save the model, the state and the card. The run counts as finished only once all are on the disk."""
        if self.args.should_save:
            self._record.write(self.folder)
        trainer.save_state()
        if hasattr(trainer.model, "merge_and_unload"):  # An adapter alone is of no use if its base was never saved.
            trainer.save_without_pushing(self.folder / ADAPTER_FOLDER)
            self._commit()
            trainer.merge_adapter()
        trainer.save_without_pushing(self.folder)
        self._commit()
        with reporting("The model card"):
            trainer.create_model_card()
        if self.args.should_save:
            for path in filter(Path.is_file, [*outputs_in(self.folder), *self.folder.glob(f"{ADAPTER_FOLDER}/*")]):
                flush(path)
        self._record.finished = trainer.state.global_step >= trainer.state.max_steps
        self._commit()

    @reporting("Sampling")
    def show_sample(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str = "") -> None:
        """Print what the model writes after `prompt`. Every process must call this."""
        length = _SAMPLE_TOKENS
        if positions := getattr(model.config, "max_position_embeddings", None):
            length = min(length, positions // 2)
        sample = generate_text(model, tokenizer, prompt, max_new_tokens=length, top_p=0.7, seed=self.args.seed)
        self._say(f"Sample:\n{sample}")

    def _say(self, text: str) -> None:
        if self.args.process_index == 0:
            print(text)

    def _commit(self) -> None:
        """Record this command as the folder's run, and delete the run that it replaces. Call it after each save."""
        if self.args.should_save:
            self._record.write(self.folder)
            write_flags(self.folder, self._options.flags)
            delete_replaced(self.folder)

    def _earlier_run(self) -> RunRecord | None:
        """Return the record of the run in the folder, or None if no run has saved anything there."""
        earlier, outputs = RunRecord.read(self.folder), outputs_in(self.folder)
        if earlier is None and outputs:
            raise InputError(f"{self.folder}: already holds {outputs[0].name}, which a run would write. {_CURE}")
        return earlier if has_saved_results(self.folder) else None

    def _go_on_from(self, earlier: RunRecord) -> None:
        """Choose the checkpoint to resume the folder's run from, or refuse a command that is for another run."""
        changes = self._record.changes_since(earlier, self._options)
        point = self._record.branch_point = earlier.branch_point
        if point and not (self._cooldown and self._cooldown.began_at(point)):
            raise InputError(f"{self.folder}: holds a cooldown from another --cooldown_from. {_CURE}")
        if self._cooldown and not point:
            raise InputError(f"{self.folder}: holds a run that is no cooldown. {_CURE}")
        if any(self._rules.get(name) not in (OnChange.APPLY, OnChange.CONFIRM) for name in changes):
            raise InputError(f"{self.folder}: holds another run ({'; '.join(changes.values())}). {_CURE}")

        # A named checkpoint counts once. After that the same command goes on from where it got to.
        if self._record.resumed_from in (None, earlier.resumed_from):
            self._record.resumed_from, named = earlier.resumed_from, self.checkpoint
            earlier.finished = earlier.finished and self._holds_a_complete_model()
            if earlier.finished and not changes:
                self._record.finished, self.checkpoint = True, None
                return
            self.checkpoint = newest_whole(self.folder, dist.group.WORLD) or self.checkpoint
            if named and self.checkpoint and named.resolve() != self.checkpoint.resolve():
                notify_once(f"The run has resumed from {named} before. To do so again, remove later checkpoints.")
            if earlier.finished:
                self._require_an_extension(changes)
            if self.checkpoint is None:
                self._start_again(point.step if point else 0)

        if listed := "; ".join(change for name, change in changes.items() if self._rules[name] is OnChange.CONFIRM):
            if not self._allow_changes:
                advice = how_to_keep_batch(earlier.settings, self._record.settings, self.args)
                raise InputError(
                    f"{self.folder}: its run began with other settings ({listed}). Restore them, or pass "
                    f"--allow_changes.{advice} {_CURE}"
                )
            notify_once(f"Going on despite changes: {listed}.")

    def _start_again(self, step: int) -> None:
        """Let a run without a complete checkpoint start again, unless one that is damaged might be restored."""
        checkpoints = checkpoints_in(self.folder)
        if damaged := [path.name for path in checkpoints if not is_unfinished(path)]:
            raise InputError(
                f"{self.folder}: none of its checkpoints can be read ({', '.join(damaged)}). Restore one. To start "
                f"again at step {step}, move them away, or pass --overwrite_output_dir, which deletes them."
            )
        if checkpoints:
            notify_once(f"{self.folder} holds no complete checkpoint, so the run starts again at step {step}.")

    def _holds_a_complete_model(self) -> bool:
        try:
            require_model(self.folder)
        except InputError:
            notify_once(f"The run in {self.folder} was finished, but its model is missing or cut short.")
            return False
        return True

    def _require_an_extension(self, changes: dict[str, str]) -> None:
        """Refuse to change a finished run, unless the change makes it longer and a checkpoint is there."""
        reached = read_json(self.folder / TRAINER_STATE_NAME) or {}
        point = self._record.branch_point
        if self._max_tokens:
            longer = self._max_tokens + (point.tokens if point else 0) > reached.get("num_input_tokens_seen", 0)
        elif self.args.max_steps > 0:
            longer = self.args.max_steps + (point.step if point else 0) > reached.get("global_step", 0)
        else:
            longer = self.args.num_train_epochs > reached.get("epoch", 0)
        listed = "; ".join(changes.values())
        if not (longer and changes.keys() & LENGTHS):
            raise InputError(f"{self.folder}: holds a finished run with other settings ({listed}). {_CURE}")
        if self.checkpoint is None:
            raise InputError(
                f"{self.folder}: holds a finished run, and no checkpoint to extend it from ({listed}). Start from its "
                "weights, with --model_name_or_path and another --output_dir."
            )


class _OnSave(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self.action()
