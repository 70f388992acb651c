"""`BaseTrainer`: each of Trainer's hooks, overridden once.

Trainer's loop runs unchanged, and no other file overrides its private methods. A hook only decides the order: the work
is done by the collaborators in this folder, and by the engine. Hooks are listed in the order of their calls.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, ProgressCallback, Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, TrainOutput, default_compute_objective

from hf_pretrain._moved import keep_underscored_hooks
from hf_pretrain.data.rows import Batch, Rows, RowStream, describe_dropped
from hf_pretrain.distributed.fsdp_settings import hidden_from_accelerate
from hf_pretrain.distributed.launching import check_launch, engine_for
from hf_pretrain.distributed.processes import explaining_a_timeout, limit_waits
from hf_pretrain.distributed.wrappers import without_peft_wrapper
from hf_pretrain.errors import (
    InputError,
    NoticeLog,
    TrainingInterrupted,
    check_range,
    hiding_log,
    new_notice_log,
    notify_once,
    reporting,
    use_notice_log,
)
from hf_pretrain.fastpaths.compiling import Compiler
from hf_pretrain.fastpaths.kernels import check_liger, settle_hub_kernels, without_ligers_loss
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.files.resumable import describe_changes
from hf_pretrain.formats.adapters import has_adapter, saving_every_name
from hf_pretrain.formats.families import family_of, plan_tensor_parallelism
from hf_pretrain.formats.merging import merge_in_place
from hf_pretrain.ops.devices import upload
from hf_pretrain.optim.groups import scale_rates
from hf_pretrain.optim.muon import Muon, MuonConfig
from hf_pretrain.optim.schedule_free import WeightSwitch
from hf_pretrain.optim.schedules import DECAYS, DecayType, scheduler_kwargs
from hf_pretrain.optim.settings import OptimizerSettings
from hf_pretrain.trainers.base import checks
from hf_pretrain.trainers.base.card import describe_training
from hf_pretrain.trainers.base.checkpointer import Checkpointer
from hf_pretrain.trainers.base.flops import FlopCounter
from hf_pretrain.trainers.base.loaders import Loaders
from hf_pretrain.trainers.base.neftune import noise_by_document
from hf_pretrain.trainers.base.publisher import FINAL_MESSAGE, Publisher
from hf_pretrain.trainers.base.resumption import Resumption
from hf_pretrain.trainers.base.searching import EvaluationMetrics, search_objective
from hf_pretrain.trainers.base.watchdog import Watchdog
from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from hf_pretrain.trainers.callbacks.figures import DEFAULT_FIGURES, Figures
from hf_pretrain.trainers.callbacks.loggers import tolerate_failures
from hf_pretrain.trainers.callbacks.notices import CompareNotices
from hf_pretrain.trainers.callbacks.progress import ProgressBar
from hf_pretrain.trainers.callbacks.throughput import Throughput, peak_flops


class BaseTrainer(Trainer):
    """Gives a trainer resuming, scaling out and publishing. Takes Trainer's arguments.

    A subclass says how a dataset becomes rows, how many labels a batch has, and what evaluation reports.

    Args:
        final_learning_rate: Decay to this rate, in place of `lr_scheduler_type`.
        decay_type: How: "exponential" as RWKV-4's trainer does, or "cosine" as RWKV-7's.
        muon: Train with Muon, in place of `optim`: True, or a `MuonConfig`.
        skip_nonfinite: Skip and count a step whose loss or gradient is not finite, in place of ending the run.
        skip_spikes: Skip and count a step whose gradient norm is over this many times the recent median.
        save_in_background: Go on training while a checkpoint is written, from a copy in host memory.
        save_minutes: Also save whenever this many minutes have passed since the last checkpoint.
    """

    figures: ClassVar[Figures] = DEFAULT_FIGURES
    loss_is_scaled_for_ga = True  # By `share_of_step`, so Trainer must not divide it by the accumulation steps.

    _attention_is_causal = True
    _compiles_itself = False  # Otherwise accelerate compiles the whole model.
    _groups_by_length = False
    _samples_its_batches = False  # Whether making a batch draws from the global random generators.

    _notice_log: NoticeLog
    _is_saving_checkpoint = False
    _unwrapped: tuple[Any, PreTrainedModel] | None = None
    _optimizer_origin: tuple[int, dict[str, Any]] | None = None
    control: Any
    lr_scheduler: Any
    model: Any
    model_wrapped: Any
    optimizer: Any

    # What a subclass defines

    def build_rows(self, dataset: Any, seed: int | None, training: bool) -> Rows | RowStream:
        """Return the dataset's rows, in its own order if `seed` is None. Only training data may be a stream."""
        raise NotImplementedError

    def count_labels(self, batch: Batch) -> int:
        """Count the labels that the batch's loss is a mean over."""
        raise NotImplementedError

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        """Return metrics, from what `prediction_step` gave to `add_to_evaluation` in all batches and processes."""
        raise NotImplementedError

    def card_settings(self) -> dict[str, Any]:
        """Return this trainer's own settings, for the model card."""
        return {}

    def card_data(self) -> dict[str, Any]:
        """Return what the model card should say about this trainer's data, besides its size."""
        return {}

    def _settings_to_record(self) -> dict[str, Any]:
        """Return what a checkpoint records of the run. A resumed run finds it in `_resumption.earlier`."""
        return self._resumption.settings_to_record() | self._watchdog.to_record()

    def _prepare_to_resume(self) -> None:
        """Adapt to what `_resumption` has found, which may be no checkpoint, before anything is loaded."""

    def _save_own_state(self, checkpoint: Path) -> None:
        """Write whatever else resuming needs into a checkpoint. Every process calls this."""

    def _check_held_out(self, batch: Batch) -> None:
        """Raise what `prediction_step` would for a mistake in this batch, so that other processes can be told first."""

    # What a subclass calls

    def share_of_step(self, num_labels: int, num_items_in_batch: float | None) -> float:
        """Return the factor on a batch's mean loss that makes the step's gradient a mean over all of its labels."""
        if num_items_in_batch is None:
            return float(num_labels > 0)
        replicas = self._engine.processes.replicas  # Their gradients are averaged.
        return num_labels / max(num_items_in_batch, 1) * replicas

    def add_to_evaluation(self, **values: float) -> None:
        """Add to the sums that `summarize_evaluation` gets."""
        for name, value in values.items():
            self._evaluation_sums[name] = self._evaluation_sums.get(name, 0) + value

    def on_device(self, batch: Batch) -> dict[str, Any]:
        """Move a batch to the model's device."""
        return self._prepare_inputs(batch)

    @property
    def _bare_model(self) -> PreTrainedModel:
        """The transformers model inside any distributed, compiled or adapter wrapper."""
        if self._unwrapped is None or self._unwrapped[0] is not self.model:  # Unwrapping takes milliseconds.
            self._unwrapped = self.model, without_peft_wrapper(self._checkpointer.model)
        return self._unwrapped[1]

    def _without_unused_columns(self, collator: Any) -> Any:
        return self._get_collator_with_removed_columns(collator)

    def _noise_by_document(self, model: nn.Module, batch: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Replace Trainer's NEFTune noise, which packing and padding weaken, with noise scaled for each document."""
        if not (self.neftune_noise_alpha and self.is_in_train):
            return contextlib.nullcontext()
        self.neftune_hook_handle.remove()
        return noise_by_document(model, self._bare_model.get_input_embeddings(), self.neftune_noise_alpha, batch)

    # Construction

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_underscored_hooks(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        trainer = super().__new__(cls)
        trainer._notice_log = new_notice_log()  # A subclass may have notices before it calls `super().__init__`.
        return trainer

    def __init__(
        self,
        *args: Any,
        final_learning_rate: float | None = None,
        decay_type: DecayType = "exponential",
        muon: bool | MuonConfig = False,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        save_in_background: bool = False,
        save_minutes: float | None = None,
        **kwargs: Any,
    ) -> None:
        checks.check_skipping(skip_nonfinite, skip_spikes)
        self.skip_nonfinite, self.skip_spikes = skip_nonfinite, skip_spikes
        if decay_type not in DECAYS:
            raise InputError(f"decay_type is {decay_type!r}, but must be {' or '.join(DECAYS)}.")
        self.decay_type = decay_type
        self.publisher = Publisher(self)  # Trainer's constructor creates the repository.
        super().__init__(*args, **kwargs)
        self.final_learning_rate, self.muon = final_learning_rate, checks.muon_config(self, muon)
        if save_minutes is not None:
            check_range("save_minutes", save_minutes, float, above=0)
        self.save_in_background, self.save_minutes = save_in_background, save_minutes
        self._engine.set_up(plan_tensor_parallelism)
        self._check_optimizer()
        self._weight_switch = WeightSwitch(self._engine)
        self._checkpointer = Checkpointer(self, self._engine, self._weight_switch)
        self.publisher.adapter_in_memory = self._checkpointer.adapter_in_memory
        self._loaders = Loaders(self, self._engine)
        self._resumption = Resumption(self)
        self._watchdog = Watchdog(self, self._engine, self._checkpointer)
        self._evaluation_sums: dict[str, float] = {}

        self._correct_arguments()
        check_liger(self._bare_model, self.args)
        settle_hub_kernels(self.model, self.args)
        self._compiler = Compiler(self.accelerator, self.model, self._compiles_itself, self._engine.gathers_weights)
        self._flop_counter = FlopCounter(self.model, self._attention_is_causal)
        self._add_callbacks()

    def create_accelerator_and_postprocess(self) -> None:
        check_launch(self.args)
        limit_waits(self.args.ddp_timeout)
        with hidden_from_accelerate(self.args):
            super().create_accelerator_and_postprocess()
        if "_engine" not in vars(self):  # A search under DeepSpeed makes a new accelerator for each trial.
            self._engine = engine_for(self)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._engine.gathers_layers:
            super()._move_model_to_device(model, device)

    def get_tp_size(self) -> int:
        return self._engine.tensor_parallel_size

    def _correct_arguments(self) -> None:
        """Check the arguments, and correct those that cannot work as given, each with a notice."""
        args = self.args
        checks.check_arguments(args, self.final_learning_rate, self.lr_scheduler is not None, self._groups_by_length)
        args.greater_is_better = checks.greater_is_better(args, self.figures.minimized)
        if args.n_gpu > 1:
            notify_once(f"One process uses one of the {args.n_gpu} GPUs. Start with `accelerate launch` to use all.")
            args._n_gpu = 1
            self._train_batch_size = args.train_batch_size

    def _check_optimizer(self) -> None:
        """Refuse an optimizer that needs full matrices, however it was chosen, if the engine gives it parts of them."""
        if self.muon:
            self._engine.require_full_matrices("Muon")
        else:
            self._engine.check_optimizer(checks.optimizer_name(self))

    def _add_callbacks(self) -> None:
        if self.pop_callback(JITCheckpointCallback):
            notify_once("enable_jit_checkpoint is not needed: SIGTERM always saves at the end of the step.")
        peak = peak_flops(self.args.device)
        self._throughput = Throughput(peak and peak * self.args.world_size)
        for callback in CompareNotices(self._notice_log), self._throughput, TrainingCurves(self.figures):
            self.add_callback(callback)
        self._progress_bar = ProgressBar(self.figures)
        if any(type(callback) is ProgressCallback for callback in self.callback_handler.callbacks):
            self.remove_callback(ProgressCallback)
            self.add_callback(self._progress_bar)

    # The start of training

    def train(
        self, resume_from_checkpoint: Any = None, *args: Any, allow_changes: bool = False, **kwargs: Any
    ) -> TrainOutput:
        """Train, or resume from the named checkpoint or, given True, from the newest complete one.

        Args:
            allow_changes: Resume even though the data, the seed or the global batch size has changed.
        """
        use_notice_log(self._notice_log)
        tolerate_failures(self.callback_handler.callbacks)
        self._watchdog = Watchdog(self, self._engine, self._checkpointer)
        with (
            explaining_a_timeout(self.args.ddp_timeout),
            contextlib.closing(self._progress_bar),
            without_ligers_loss(self.args),
            self._compiler.in_charge(),
            self._checkpointer.locking(bool(self.save_minutes)),
            self.publisher.training(),
            self._watchdog.stop_request.listening(),
            self._loaders.fetcher.worker_deaths.listening(),
            self._checkpointer.explaining_a_failed_write(Path(self.args.output_dir)),
            self._checkpointer.training(self.save_in_background, self.save_minutes),
        ):
            self._resumption = Resumption(self, resume_from_checkpoint, allow_changes)
            checkpoint = self._resumption.checkpoint
            self._resumption.check_engine(self._engine)
            self._resumption.check_optimizer()
            self._prepare_to_resume()
            self._watchdog.restore(self._resumption.earlier)
            self._checkpointer.start(checkpoint, self._resumption.step)
            self._drop_an_outdated_optimizer()
            self._engine.reset()
            output = super().train(checkpoint and str(checkpoint), *args, **kwargs)
        if left_out := describe_dropped(self._loaders.dropped()):
            notify_once(f"The stream has left out {left_out}.")
        return output

    def _drop_an_outdated_optimizer(self) -> None:
        """Discard an optimizer that an earlier `train()` made, if its arguments have changed since."""
        if self._optimizer_origin is None or self.optimizer is None or self.model_init is not None:
            return
        made, arguments = self._optimizer_origin
        changes = describe_changes(arguments, OptimizerSettings.in_arguments(self.args), arguments)
        if changes and made == id(getattr(self.optimizer, "optimizer", self.optimizer)):  # Inside accelerate's wrapper.
            self.optimizer = None
            if not self._resumption.checkpoint:
                notify_once(f"Training with a new optimizer, since {changes}.")

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        if getattr(self, "is_in_train", False):  # The constructor does this for its own model.
            settle_hub_kernels(model, self.args)
        return model

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self._engine.owns_model:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif not self._engine.load_shards(Path(resume_from_checkpoint)):
            with self._engine.loading():
                self._checkpointer.restore_for_training(Path(resume_from_checkpoint))

    def get_train_dataloader(self) -> Any:
        if self.train_dataset is None:
            raise InputError("Training needs a train_dataset.")
        return self._loaders.for_training(self._loaders.rows(self.train_dataset, training=True), self._train_batch_size)

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        is_streamed = self._loaders.stream is not None
        self._resumption.note_settings(
            self._engine, self._train_batch_size, max_steps, None if is_streamed else steps_per_epoch
        )
        self._resumption.check_data_order(self._loaders.stream)
        self._checkpointer.claim(Path(self._get_output_dir(self._trial)))  # Each trial of a search has its own folder.
        # Trainer warns of any interval or batch size unlike the checkpoint's, even of the same share of the run.
        with hiding_log("transformers.trainer_utils", "do not match the ones in the `trainer_state.json`"):
            super()._init_training_state(max_steps, steps_per_epoch, *args, **kwargs)
        self._resumption.correct_state()
        self.state.compute_steps(self.args, max_steps)  # Trainer would log and save at the checkpoint's intervals.
        self.state.train_batch_size = self._train_batch_size
        return self._resumption.position_in_data(steps_per_epoch, is_streamed)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = self._resumption.checkpoint
        if checkpoint and self._engine.owns_model:
            self._checkpointer.require_same_model(checkpoint)
        with self._engine.starting(checkpoint):
            prepared = super()._prepare_for_training(*args, **kwargs)
        limit_waits(self.args.ddp_timeout)  # The engine may have made more process groups.
        self._check_optimizer()  # A subclass or a factory may have made another.
        self._weight_switch.start(self.optimizer)
        with reporting("The model card"):
            self.publisher.training_settings = describe_training(self._checkpointer.model, self.optimizer)
        return prepared

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise InputError("Every weight is frozen, as after merge_adapter(). Call model.requires_grad_() first.")
        self._engine.place_model()
        if self.muon:
            decayed = self.get_decay_parameter_names(self.model)
            self.optimizer = Muon(self.model, self.args, self.muon, decayed, self._engine.processes)
        with checks.as_input_error(f"optim {self.args.optim.value}"):
            optimizer = super().create_optimizer(*args, **kwargs)
        if factor_of := family_of(self._bare_model).rate_factor:
            scale_rates(optimizer, self.model, factor_of)
        self._optimizer_origin = id(optimizer), OptimizerSettings.in_arguments(self.args)
        return optimizer

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return [*filter(family_of(self._bare_model).takes_weight_decay, super().get_decay_parameter_names(model))]

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.lr_scheduler is None and self.final_learning_rate is not None:
            self.lr_scheduler = DECAYS[self.decay_type](
                optimizer or self.optimizer,
                final_ratio=self.final_learning_rate / self.args.learning_rate,
                warmup_steps=self.args.get_warmup_steps(num_training_steps),
                total_steps=num_training_steps,
            )
            self._created_lr_scheduler = True  # So that a second `train()` starts a new one.
        with (
            checks.as_input_error(f"lr_scheduler_type {self.args.lr_scheduler_type.value}"),
            self._with_arguments(lr_scheduler_kwargs=scheduler_kwargs(self.args, num_training_steps)),
        ):
            scheduler = super().create_scheduler(num_training_steps, optimizer)
        self._resumption.note_optimizer_settings(scheduler)  # The last hook before a checkpoint is loaded into them.
        return scheduler

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and self._engine.load_optimizer(Path(checkpoint)):
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)
        self._resumption.apply_optimizer_settings()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # The first hook after `eval_on_start`, whose evaluation the unbroken run would not have counted.
        if not self._resumption.resume_early_stopping():
            super()._run_epoch(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> Any:
        checkpoint = str(self._resumption.checkpoint)
        loader = self._loaders.resumed(dataloader, Path(checkpoint), num_batches)
        if self._is_sampling_stream:  # Trainer restores the generators only after it has fetched a step's batches.
            super()._load_rng_state(checkpoint)
        return loader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._is_sampling_stream or self.args.ignore_data_skip:
            super()._load_rng_state(checkpoint)

    @property
    def _is_sampling_stream(self) -> bool:
        """A stream is one endless epoch, so it always resumes through `get_resumed_dataloader`."""
        return self._samples_its_batches and self._loaders.stream is not None

    # A step

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], float]:
        """Return one step's batches, and the number of labels in them over all processes."""
        if self.state.global_step >= self.state.max_steps:  # Trainer would take one more step on a finished run.
            self.control.should_training_stop = True
            return [], 0
        self._throughput.start_step()
        self._weight_switch.use_training_weights(self.optimizer)  # The batches may be sampled from the model.
        with self._watchdog.saving_on_failure(self._loaders.saving_from_here(self._save_now)):
            batches, sums = self._loaders.fetcher.step(epoch_iterator, num_batches, self._samples_its_batches)
        self._throughput.add(int(sums["tokens"]), int(sums["slots"]), sums["flops"])
        if self.args.include_num_input_tokens_seen == "no":  # Otherwise Trainer counts them, as it was asked to.
            self.state.num_input_tokens_seen += int(sums["tokens"])
        return batches, sums["labels"]

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return self._flop_counter(getattr(inputs, "lengths", ()))

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._weight_switch.use_training_weights(self.optimizer)  # A callback may have evaluated or saved.
        with self._engine.deferring_the_step():
            loss = super().training_step(*args, **kwargs)
        self._watchdog.losses.append(loss)
        return loss

    def _prepare_inputs(self, inputs: Any) -> Any:
        for notice in getattr(inputs, "notices", ()):  # From a loader worker.
            notify_once(notice)
        return super()._prepare_inputs(inputs)

    def _prepare_input(self, data: Any) -> Any:
        return super()._prepare_input(upload(data, self.args.device) if isinstance(data, Tensor) else data)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        # The last hook before the optimizer would spread a NaN to the weights.
        return self._watchdog.check_step(super()._get_grad_norm(*args, **kwargs))

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """After each step and each epoch: rotate checkpoints, log, evaluate, save, and stop at a signal."""
        self._checkpointer.poll()
        self._rotate_after_a_good_step()
        signal = self._watchdog.signal_to_stop_for()
        if signal and self.args.metric_for_best_model is None:  # A job scheduler kills what is slow to stop.
            self.control.should_evaluate = False
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if signal:
            self._stop(signal)

    def _rotate_after_a_good_step(self) -> None:
        """Older checkpoints stay until a good step has been taken from the newest."""
        if self.state.global_step != self._checkpointer.saved_step:
            self._rotate()

    def _rotate(self) -> None:
        if not self._watchdog.bad_steps:  # Otherwise the newest weights may be at fault, though they are finite.
            self._checkpointer.rotate()

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._watchdog.saving_on_failure(self._save_now):  # A save that is due would come only afterwards.
            return super()._evaluate(*args, **kwargs)

    def _save_now(self) -> None:
        """Save the step that is done, for a run that is about to end."""
        self._checkpointer.wait()
        if self._checkpointer.saved_step != self.state.global_step:
            self._save_checkpoint(self.model_wrapped, self._trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            self._checkpointer.wait()
        self._rotate()
        self.accelerator.wait_for_everyone()  # A launcher kills the others as soon as one process exits.

    def _stop(self, signal: int) -> None:
        self._save_now()
        self.is_in_train = False
        notify_once(f"Interrupted after step {self.state.global_step}, and saved in {self._checkpointer.newest}.")
        raise TrainingInterrupted(128 + signal)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._throughput.report() | self._watchdog.report())
            logs.update({f"dropped_{reason}": count for reason, count in self._loaders.dropped().items() if count})
        logs["num_input_tokens_seen"] = self.state.num_input_tokens_seen
        super().log(logs, start_time)

    # The end of training

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._checkpointer.wait()
        self._watchdog.check_weights()
        self._weight_switch.use_evaluation_weights(self.optimizer)
        self._rotate()
        if not (self.state.best_model_checkpoint and self.args.save_total_limit == 1):
            return super()._finalize_training(*args, **kwargs)
        with self._with_arguments(save_total_limit=None):  # Trainer would delete the last checkpoint.
            return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if not best.is_dir():
            raise InputError(f"{best}: held the best model, and is gone. Restore it, or unset load_best_model_at_end.")
        self._checkpointer.require_intact(best)
        if self._engine.owns_model:
            with self._engine.loading():
                super()._load_best_model()
        elif not self._engine.load_shards(best):
            with self._engine.loading():
                self._checkpointer.restore(best)

    def merge_adapter(self) -> None:
        """Fold a peft adapter into the weights, after training, so that `save_model` writes a full model.

        Every process must call this.
        """
        adapted = self._checkpointer.model
        if not has_adapter(adapted):
            raise InputError("The model has no adapter to merge.")
        with self._engine.from_shards():
            merged = merge_in_place(adapted)
        if self.model_wrapped is self.model:
            self.model_wrapped = merged
        self.model = merged
        # The optimizer holds the adapter's weights, so another `train()` would change nothing.
        self.optimizer = self.lr_scheduler = None

    # Evaluation

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        use_notice_log(self._notice_log)
        return EvaluationMetrics.of(super().evaluate(*args, **kwargs), self.state.num_input_tokens_seen)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        use_notice_log(self._notice_log)
        return super().predict(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        elif eval_dataset is None:
            eval_dataset = self.eval_dataset
        if eval_dataset is None:
            raise InputError("Evaluation needs an eval_dataset.")
        return self.get_test_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        return self._loaders.for_evaluation(test_dataset)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Evaluate by dividing sums. Trainer averages the batches' means, which overweighs a batch with few labels."""
        self._evaluation_sums.clear()
        self._weight_switch.use_evaluation_weights(self.optimizer)
        processes = self._engine.processes
        if processes.replica_size > 1:
            self.gather_function = functools.partial(processes.gather_for_metrics, self.accelerator)
        dataloader = self._loaders.fetcher.evaluation(dataloader, self._check_held_out)
        with self._compiler.in_charge(), self._engine.evaluating():
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        metrics = self.summarize_evaluation(processes.sum_over_replicas(**self._evaluation_sums))
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def hyperparameter_search(
        self,
        hp_space: Callable[[Any], dict[str, float]] | None = None,
        compute_objective: Callable[[dict[str, float]], float] | None = None,
        n_trials: int = 20,
        direction: str | list[str] = "minimize",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Search as Trainer does. Without `compute_objective`, the best `figures.objective` wins in either direction.

        As in Trainer, maximizing with `compute_metrics` ranks trials by the sum of those metrics. Passing Trainer's
        `default_compute_objective` is the same as passing none: it would add up scores, losses and lengths alike.
        """
        if compute_objective in (None, default_compute_objective) and isinstance(direction, str):
            compute_objective = functools.partial(search_objective, self, maximize=direction == "maximize")
        return super().hyperparameter_search(hp_space, compute_objective, n_trials, direction, *args, **kwargs)

    # Saving

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        step, stream = self.state.global_step, self._loaders.stream
        checkpoint = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
        self._checkpointer.wait()  # One save is in flight at a time.
        self._rotate_after_a_good_step()
        self._watchdog.check_weights()
        if self._checkpointer.saved_step != step:  # A crash while writing a step again would lose it.
            with self._checkpointer.writing(checkpoint, self._settings_to_record()):
                # Trainer would rotate and push before the checkpoint is complete, and rotate other runs' too.
                with (
                    swapped(self, "_is_saving_checkpoint", True),
                    self._with_arguments(save_total_limit=None, push_to_hub=False),
                ):
                    super()._save_checkpoint(model, trial)
                if self.args.should_save:
                    with self._with_arguments(hub_token=None):
                        torch.save(self.args, checkpoint / TRAINING_ARGS_NAME)  # Trainer has saved the changed copy.
                if not self.args.save_only_model:
                    self._save_own_state(checkpoint)
                    if stream is not None:
                        stream.save(checkpoint)
        if not self._checkpointer.is_writing:
            self.publisher.push_checkpoint(checkpoint)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._engine.save_shards(Path(output_dir)):
            super()._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        pushing = self.args.push_to_hub and not _internal_call
        if not (pushing and folder.resolve() == Path(self.args.output_dir).resolve()):  # A push saves there anyway.
            with (
                self.publisher.saving_into(folder, has_adapter(self._checkpointer.model)),
                self._weight_switch.evaluation_weights(self.optimizer),
                self._checkpointer.explaining_a_failed_write(folder),
            ):
                if self._engine.can_gather_state:
                    super().save_model(output_dir, _internal_call=True)
                elif self._engine.gathers_checkpoints or not self._is_saving_checkpoint:
                    self._save(output_dir, self._engine.gather_state())
                elif self.args.should_save:  # The weights are in the shards alone.
                    for part in filter(None, (self._bare_model.config, self.processing_class)):
                        part.save_pretrained(folder)
        if pushing:
            self.push_to_hub(commit_message="Model save")

    @property
    def newest_checkpoint(self) -> Path | None:
        """The last complete checkpoint that this run wrote or resumed from."""
        return self._checkpointer.newest

    def save_without_pushing(self, folder: Path) -> None:
        """Save the model, whatever `push_to_hub` says."""
        self.save_model(str(folder), _internal_call=True)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        # training_args.bin is never pushed from here, but people share folders in other ways too.
        with saving_every_name(self._checkpointer.model), self._with_arguments(hub_token=None):
            super()._save(output_dir, self._checkpointer.state_to_save(state_dict))
        self._checkpointer.write_beside_model(Path(output_dir or self.args.output_dir), state_dict)

    def _with_arguments(self, **changes: Any) -> contextlib.AbstractContextManager[None]:
        """Inside, `self.args` is a changed copy of the user's, which stay as they are."""
        changed = copy.copy(self.args)
        vars(changed).update(changes)
        return swapped(self, "args", changed)

    # Publishing

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        self.publisher.connect(token, private)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write README.md into `output_dir`. Takes Trainer's arguments, and remembers them for later cards."""
        self.publisher.write_card(*args, **kwargs)

    def push_to_hub(
        self,
        commit_message: str | None = FINAL_MESSAGE,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Save the model and push it, with a card. Every process must call this, and the main one pushes.

        Returns:
            The commit or, if not `blocking`, its future. None on the other processes.
        """
        self.save_model(_internal_call=True)
        self.create_model_card(**kwargs)
        return self.publisher.push_model(commit_message or FINAL_MESSAGE, blocking, token, revision, private)

    def _finish_current_push(self) -> None:
        self.publisher.wait()


keep_underscored_hooks(BaseTrainer)
