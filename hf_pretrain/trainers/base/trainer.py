"""Data addressed by position, loss by label count, throughput, and the schedule."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, ProgressCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_pretrain.data.rows import Batch, Rows, RowSampler, RowStream, StreamSettings, as_it_is, describe_dropped
from hf_pretrain.distributed.signals import obey_only_the_parent, worker_context
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.compiling import Compiler
from hf_pretrain.fastpaths.kernels import check_liger, settle_hub_kernels, without_ligers_loss
from hf_pretrain.ops.transfers import upload
from hf_pretrain.optim.schedules import exponential_decay
from hf_pretrain.trainers.base.checks import blaming, check_arguments, check_best_metric, check_stream
from hf_pretrain.trainers.base.flops import FlopCounter
from hf_pretrain.trainers.base.notices import Notices
from hf_pretrain.trainers.base.publishing import Publishing
from hf_pretrain.trainers.base.recovery import Recovery
from hf_pretrain.trainers.base.sharding import Sharding
from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from hf_pretrain.trainers.callbacks.progress import ProgressBar
from hf_pretrain.trainers.callbacks.throughput import Throughput, peak_flops

_HOOKS = ("build_rows", "count_labels", "summarize_evaluation", "share_of_step", "add_to_evaluation", "on_device")


class BaseTrainer(Notices, Publishing, Recovery, Sharding):
    """A subclass says how a dataset becomes rows, what a batch's labels are, and what evaluation reports."""

    loss_is_scaled_for_ga = True
    _attention_is_causal = True
    _compiles_itself = False  # Otherwise accelerate compiles the whole model.
    _groups_by_length = False
    _metrics_to_minimize: tuple[str, ...] = ("loss", "perplexity", "bits_per_byte")
    _unwrapped: tuple[Any, PreTrainedModel] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _give_hooks_both_names(cls)

    def __init__(self, *args: Any, final_learning_rate: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.final_learning_rate = final_learning_rate
        check_arguments(self.args, final_learning_rate, self.lr_scheduler is not None, self._groups_by_length)
        check_best_metric(self.args, self._metrics_to_minimize)
        self._keep_to_one_gpu()
        check_liger(self._bare_model, self.args)
        settle_hub_kernels(self.model, self.args)
        self._compiler = Compiler(self.accelerator, self.model, self._compiles_itself, self._zero_stage == 3)
        self._rows_by_dataset: dict[tuple[int, bool, int | None], tuple[Any, Any]] = {}
        self._evaluation_sums: dict[str, float] = {}
        self._flop_counter = FlopCounter(self.model, self._attention_is_causal)

        peak = peak_flops(self.args.device)
        self._throughput = Throughput(peak and peak * self.args.world_size)
        self.add_callback(self._throughput)
        self.add_callback(TrainingCurves())
        self._progress_bar = ProgressBar()
        if any(type(callback) is ProgressCallback for callback in self.callback_handler.callbacks):
            self.remove_callback(ProgressCallback)
            self.add_callback(self._progress_bar)

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        model = super().call_model_init(trial)
        if getattr(self, "is_in_train", False):  # The constructor sees to its own model.
            settle_hub_kernels(model, self.args)
        return model

    def build_rows(self, dataset: Any, seed: int | None, training: bool) -> Rows | RowStream:
        """`seed` is None where the dataset's own order is wanted. Only training data may be a stream."""
        raise NotImplementedError

    def count_labels(self, batch: Batch) -> int:
        raise NotImplementedError

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        """Metrics from what `prediction_step` gave to `add_to_evaluation`, over all batches and processes."""
        raise NotImplementedError

    def _keep_to_one_gpu(self) -> None:
        args = self.args
        if args.n_gpu > 1:
            notify_once(f"One process uses one of the {args.n_gpu} GPUs. Start with `accelerate launch` to use all.")
            args._n_gpu = 1
            self._train_batch_size = args.train_batch_size

    # Data

    @property
    def _replica(self) -> tuple[int, int]:
        """This process's place among the groups that see different data, and their number."""
        sharing = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        return self.args.process_index // sharing, self.args.world_size // sharing

    @property
    def _data_seed(self) -> int | None:
        if self.args.train_sampling_strategy == "sequential":
            return None
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        with contextlib.closing(self._progress_bar), without_ligers_loss(self.args), self._compiler.in_charge():
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        if left_out := describe_dropped(self._dropped()):
            notify_once(f"The stream has left out {left_out}.")
        return output

    def get_train_dataloader(self) -> Any:
        if self.train_dataset is None:
            raise InputError("Training needs a train_dataset.")
        rows = self._rows(self.train_dataset, training=True)
        self._stream = rows if isinstance(rows, RowStream) else None
        if self._stream is not None:
            check_stream(self.args)
            self._stream.start(self._stream_settings())
            return self._stream
        sampler = self._sampler(rows, self._train_batch_size, drop_last=self.args.dataloader_drop_last)
        if len(sampler) == 0:
            raise InputError(f"The {len(rows)} training rows do not fill one batch. Turn dataloader_drop_last off.")
        if (dropped := len(rows) - len(sampler) * sampler.batch_size * sampler.num_processes) > 0:
            notify_once(f"dataloader_drop_last leaves out {dropped} of the {len(rows):,} rows in each epoch.")
        return self._loader(rows, sampler)

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> Any:
        if self._stream is not None:
            self._stream.load(Path(str(self._checkpoint)))
            return self._stream
        sampler: Any = dataloader.batch_sampler
        return self._loader(dataloader.dataset, dataclasses.replace(sampler, first_batch=num_batches))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        elif eval_dataset is None:
            eval_dataset = self.eval_dataset
        if eval_dataset is None:
            raise InputError("Evaluation needs an eval_dataset.")
        return self.get_test_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        rows = self._rows(test_dataset, training=False)
        return self._loader(rows, self._sampler(rows, self.args.eval_batch_size))

    def _rows(self, dataset: Any, training: bool) -> Any:
        seed = self._data_seed if training else None
        key = id(dataset), training, seed
        if key not in self._rows_by_dataset:
            rows = dataset if isinstance(dataset, Rows) else self.build_rows(dataset, seed, training)
            if isinstance(rows, Rows) and len(rows) == 0:
                raise InputError(f"The {'training' if training else 'evaluation'} dataset holds no tokens.")
            self._rows_by_dataset[key] = dataset, rows  # Holding the dataset keeps its id from being reused.
        return self._rows_by_dataset[key][1]

    def _sampler(self, rows: Rows, batch_size: int, drop_last: bool = False) -> RowSampler:
        index, count = self._replica
        return RowSampler(len(rows), batch_size, num_processes=count, process_index=index, drop_last=drop_last)

    def _loader(self, rows: Any, sampler: RowSampler) -> DataLoader:
        return DataLoaderShard(
            rows,
            batch_sampler=sampler,
            collate_fn=as_it_is,
            persistent_workers=self.args.dataloader_persistent_workers,
            pin_memory=self.args.dataloader_pin_memory and self.args.device.type == "cuda",
            **self._loader_options(),
        )

    def _loader_options(self) -> dict[str, Any]:
        workers, start_method = self.args.dataloader_num_workers, self.args.dataloader_multiprocessing_context
        return {
            "num_workers": workers,
            "prefetch_factor": self.args.dataloader_prefetch_factor,
            "multiprocessing_context": worker_context(start_method) if workers else start_method,
            "worker_init_fn": obey_only_the_parent,
            # A loader would otherwise draw from the global generator, and shift dropout's masks after a resume.
            "generator": torch.Generator().manual_seed(self.args.seed),
        }

    def _stream_settings(self) -> StreamSettings:
        return StreamSettings(
            self._train_batch_size,
            self.args.gradient_accumulation_steps,
            *self._replica,
            on_any_process=lambda flag: self._sum_over_replicas(flag=flag)["flag"] > 0,
            loader_options=self._loader_options(),
        )

    def _dropped(self) -> dict[str, float]:
        return {} if self._stream is None else self._sum_over_replicas(**self._stream.dropped())

    def _without_unused_columns(self, collator: Any) -> Any:
        return self._get_collator_with_removed_columns(collator)

    def _prepare_input(self, data: Any) -> Any:
        if isinstance(data, torch.Tensor):
            data = upload(data, self.args.device)
        return super()._prepare_input(data)

    def on_device(self, batch: Batch) -> dict[str, Any]:
        return self._prepare_inputs(batch)

    # Steps

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], float]:
        """One step's batches, and the number of labels in them over all processes."""
        if self.state.global_step >= self.state.max_steps:  # Trainer would take one more step on a finished run.
            self.control.should_training_stop = True
            return [], 0
        self._throughput.start_step()
        self._use_training_weights()  # PPO makes its batches by sampling from the model.
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        sums = self._sum_over_replicas(
            labels=sum(map(self.count_labels, batches)),
            tokens=sum(sum(batch.lengths) for batch in batches),
            slots=sum(batch["input_ids"].numel() for batch in batches),
            flops=sum(map(self.floating_point_ops, batches)),
        )
        self._throughput.add(int(sums["tokens"]), int(sums["slots"]), sums["flops"])
        if self.args.include_num_input_tokens_seen == "no":  # Otherwise Trainer counts them, as it was asked to.
            self.state.num_input_tokens_seen += int(sums["tokens"])
        return batches, sums["labels"]

    def share_of_step(self, num_labels: int, num_items_in_batch: float | None) -> float:
        """The factor on a batch's mean loss that makes the step's gradient a mean over all of its labels."""
        if num_items_in_batch is None:
            return float(num_labels > 0)
        return num_labels / max(num_items_in_batch, 1) * self._replica[1]  # Replicas' gradients are averaged.

    def _sum_over_replicas(self, **values: float) -> dict[str, float]:
        if self.args.world_size == 1:
            return values
        local = upload(torch.tensor(list(values.values()), dtype=torch.float64), self.args.device)
        total = self.accelerator.reduce(local, "sum") * self._replica[1] / self.args.world_size
        return dict(zip(values, total.tolist(), strict=True))

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return self._flop_counter(getattr(inputs, "lengths", ()))

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self.optimizer is None and not any(weight.requires_grad for weight in self.model.parameters()):
            raise InputError("Every weight is frozen, as after merge_adapter(). Call model.requires_grad_() first.")
        with blaming(f"optim {self.args.optim.value}"):
            return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> LRScheduler:
        if self.lr_scheduler is None and self.final_learning_rate is not None:
            self.lr_scheduler: LRScheduler = exponential_decay(
                optimizer or self.optimizer,
                final_ratio=self.final_learning_rate / self.args.learning_rate,
                warmup_steps=self.args.get_warmup_steps(num_training_steps),
                total_steps=num_training_steps,
            )
            self._created_lr_scheduler = True  # So that a second `train()` starts a new one.
        with blaming(f"lr_scheduler_type {self.args.lr_scheduler_type.value}"):
            return super().create_scheduler(num_training_steps, optimizer)

    # Reports

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._throughput.report())
            logs.update({f"dropped_{reason}": count for reason, count in self._dropped().items() if count})
        logs["num_input_tokens_seen"] = self.state.num_input_tokens_seen
        super().log(logs, start_time)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Trainer averages the batches' means, which overweighs a batch with few labels. This divides sums."""
        self._evaluation_sums.clear()
        with self._compiler.in_charge():
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        metrics = self.summarize_evaluation(self._sum_over_replicas(**self._evaluation_sums))
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def add_to_evaluation(self, **values: float) -> None:
        for name, value in values.items():
            self._evaluation_sums[name] = self._evaluation_sums.get(name, 0) + value

    @property
    def _bare_model(self) -> PreTrainedModel:
        """The transformers model inside any distributed, compiled or adapter wrapper."""
        if self._unwrapped is None or self._unwrapped[0] is not self.model:  # Unwrapping takes milliseconds.
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            self._unwrapped = self.model, model.get_base_model() if hasattr(model, "get_base_model") else model
        return self._unwrapped[1]


def _give_hooks_both_names(trainer: type) -> None:
    """Release 0.1.0 spelt the hooks with a leading underscore. A subclass may define or call either form."""
    for hook in _HOOKS:
        spellings = hook, f"_{hook}"
        nearest = next(vars(base)[name] for base in trainer.__mro__ for name in spellings if name in vars(base))
        for name in spellings:
            if inspect.getattr_static(trainer, name, None) is not nearest:
                setattr(trainer, name, nearest)


_give_hooks_both_names(BaseTrainer)
