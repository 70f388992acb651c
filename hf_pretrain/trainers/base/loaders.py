"""Data loaders that address rows by position, so that resuming reads nothing twice."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerState

from hf_pretrain.data.rows import Rows, RowSampler, RowStream, StreamSettings, as_it_is, data_seed
from hf_pretrain.distributed.engine import Engine
from hf_pretrain.distributed.signals import obey_only_the_parent, worker_context
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.trainers.base.fetching import Fetcher


def ends_an_epoch(state: TrainerState, loader: Any) -> bool:
    """Whether Trainer will end an epoch after this step. To it a stream is one epoch, whatever `epoch` says."""
    return not isinstance(loader, RowStream) and float(state.epoch or 0).is_integer()


class Loaders:
    """Makes a trainer's loaders, and builds each dataset's rows only once."""

    stream: RowStream | None = None
    """The training data, if it is a stream."""

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine
        self.fetcher = Fetcher(trainer, engine)
        self._built: dict[tuple[int, bool, int | None], tuple[Any, Any]] = {}

    def rows(self, dataset: Any, training: bool) -> Any:
        """Return the dataset's `Rows` or `RowStream`, from the trainer's `build_rows`."""
        args = self._trainer.args
        seed = data_seed(args) if training and args.train_sampling_strategy != "sequential" else None
        key = id(dataset), training, seed
        if key not in self._built:
            rows = dataset if isinstance(dataset, Rows) else self._trainer.build_rows(dataset, seed, training)
            if isinstance(rows, Rows) and len(rows) == 0:
                raise InputError(f"The {'training' if training else 'evaluation'} dataset holds no tokens.")
            self._built[key] = dataset, rows  # Holding the dataset keeps its id from being reused.
        return self._built[key][1]

    def forget_rows(self) -> None:
        self._built.clear()

    def for_training(self, rows: Rows | RowStream, batch_size: int) -> Any:
        args = self._trainer.args
        if isinstance(rows, RowStream):
            for name in ("save_strategy", "eval_strategy"):
                if getattr(args, name) == "epoch":
                    raise InputError(
                        f"To Trainer a stream is one endless epoch, so {name} epoch would never act. Use steps."
                    )
            return self.start_stream(rows, batch_size)
        self.stream = None
        sampler = self._sampler(rows, batch_size, drop_last=args.dataloader_drop_last)
        if len(sampler) == 0:
            raise InputError(f"The {len(rows)} training rows do not fill one batch. Turn dataloader_drop_last off.")
        dropped = len(rows) - len(sampler) * sampler.batch_size * sampler.num_processes
        if dropped > 0:
            notify_once(f"dataloader_drop_last leaves out {dropped} of the {len(rows):,} rows in each epoch.")
        return self._loader(rows, sampler)

    def start_stream(self, stream: RowStream, batch_size: int) -> RowStream:
        """Make `stream` the training data, from its beginning. It is its own loader."""
        processes = self._engine.processes
        self.stream = stream
        stream.start(
            StreamSettings(
                batch_size,
                self._trainer.args.gradient_accumulation_steps,
                processes.replica,
                processes.replicas,
                on_any_process=self.fetcher.on_any_process,
                loader_options=self._options(),
            )
        )
        return stream

    def resumed(self, loader: DataLoader, checkpoint: Path, batches_done: int) -> Any:
        """Return a loader for the rest of the epoch in which `checkpoint` was saved."""
        if self.stream is not None:
            self.stream.load(checkpoint)
            return self.stream
        sampler: Any = loader.batch_sampler
        return self._loader(loader.dataset, dataclasses.replace(sampler, first_batch=batches_done))

    def saving_from_here(self, save: Callable[[], None]) -> Callable[[], None] | None:
        """Return a `save` that records the data's present position however much is read by then, or None."""
        if self.stream is None:
            return save
        snapshot = self.stream.snapshot()

        def rewind_and_save() -> None:
            self.stream = snapshot
            save()

        return None if snapshot is None else rewind_and_save

    def for_evaluation(self, dataset: Any) -> DataLoader:
        rows = self.rows(dataset, training=False)
        return self._loader(rows, self._sampler(rows, self._trainer.args.eval_batch_size))

    def dropped(self) -> dict[str, float]:
        """Count what the stream has left out so far, by reason and over all replicas."""
        return {} if self.stream is None else self._engine.processes.sum_over_replicas(**self.stream.dropped())

    def _sampler(self, rows: Rows, batch_size: int, drop_last: bool = False) -> RowSampler:
        processes = self._engine.processes
        return RowSampler(len(rows), batch_size, processes.replicas, processes.replica, drop_last)

    def _loader(self, rows: Any, sampler: RowSampler) -> DataLoader:
        args = self._trainer.args
        return DataLoaderShard(
            rows,
            batch_sampler=sampler,
            collate_fn=as_it_is,
            persistent_workers=args.dataloader_persistent_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            **self._options(),
        )

    def _options(self) -> dict[str, Any]:
        """The keywords for a `DataLoader`, whether ours or a stream's."""
        args = self._trainer.args
        workers, start_method = args.dataloader_num_workers, args.dataloader_multiprocessing_context
        return {
            "num_workers": workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": worker_context(start_method) if workers else start_method,
            "worker_init_fn": obey_only_the_parent,
            # A loader would otherwise draw from the global generator, and shift dropout's masks after a resume.
            "generator": torch.Generator().manual_seed(args.seed),
        }
