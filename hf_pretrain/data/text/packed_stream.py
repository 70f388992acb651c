"""Endless packed batches from a stream of documents, with a position that can be saved.

The position holds each worker's cursor, and the rows that were packed but not yet trained on. So resuming tokenizes
nothing twice, and only skips over the start of the files that were open.
"""

import itertools
import json
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch.utils.data import DataLoader

from hf_pretrain.data.rows import REASONS, Batch, RowStream, StreamSettings, as_it_is, describe_dropped
from hf_pretrain.data.text.blocks import Blocks, DocumentStream, Row, WorkerPosition, flatten, unflatten
from hf_pretrain.data.text.packing import PackingCollator
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.resumable import find_changes

FORMAT_VERSION = 1


class PackedStream(RowStream):
    """A `RowStream` that takes blocks of packed rows from loader workers, and lays them out in batches."""

    def __init__(self, documents: DocumentStream, collator: PackingCollator, seed: int | None) -> None:
        self.documents, self.collator, self.seed = documents, collator, seed

    def start(self, settings: StreamSettings) -> None:
        self._settings, self._loader_options = settings, settings.loader_options
        if self._loader_options["num_workers"] and not self.documents.allows_workers:
            notify_once("dataloader_num_workers is ignored, because the dataset has no shards to split.")
            self._loader_options = {"num_workers": 0, "generator": self._loader_options["generator"]}
        self._dropped = Counter[str]()
        self._rows: deque[Row] = deque()
        self._begin_epoch(0)

    def _begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._positions = [WorkerPosition()] * max(self._loader_options["num_workers"], 1)

    def __iter__(self) -> Iterator[Batch]:
        """Yield batches forever. A process that ends an epoch early yields label-free rows until all have ended it."""
        size, batches = self._settings.batch_size, self._settings.batches_per_step
        while True:
            rows = self._rest_of_epoch()
            is_empty = not any(position.blocks for position in self._positions)
            step = list(itertools.islice(rows, size * batches))
            while self._settings.on_any_process(bool(step)):
                is_empty = False
                step += [[]] * (size * batches - len(step))
                for start in range(0, len(step), size):
                    yield self.collator.lay_out(step[start : start + size])
                step = list(itertools.islice(rows, size * batches))
            if is_empty:
                left_out = describe_dropped(self._dropped)
                raise InputError(f"The training stream holds no tokens{left_out and ' after leaving out '}{left_out}.")
            self._begin_epoch(self._epoch + 1)

    def _rest_of_epoch(self) -> Iterator[Row]:
        """Yield this process's remaining rows of the epoch, keeping the saved position up to date."""
        while self._rows:
            yield self._rows.popleft()
        process, processes = self._settings.process, self._settings.processes
        blocks = Blocks(self.documents, self.collator, self.seed, self._epoch, process, processes, [*self._positions])
        for block in DataLoader(blocks, batch_size=None, collate_fn=as_it_is, **self._loader_options):
            if isinstance(block, InputError):
                raise block
            if block is not None:
                for notice in block.notices:
                    notify_once(notice)
                self._positions[block.worker] = block.position_after
                self._dropped += block.dropped
                self._rows.extend(unflatten(block.rows))
                while self._rows:
                    yield self._rows.popleft()

    def dropped(self) -> dict[str, float]:
        return {reason: self._dropped[reason] for reason in REASONS}

    def save(self, checkpoint: Path) -> None:
        position = {
            "format_version": FORMAT_VERSION,
            "layout": self._layout(),
            "epoch": self._epoch,
            "lanes": self._positions,  # One for each worker shard.
            "dropped": self._dropped,
        }
        save_file(flatten(self._rows), self._file(checkpoint), metadata={"position": json.dumps(position)})

    def load(self, checkpoint: Path) -> None:
        path, cure = self._file(checkpoint), "or set ignore_data_skip to read the data from its start"
        try:
            with safe_open(path, "numpy") as file:
                position = json.loads(file.metadata()["position"])
                if "stripped" in file.metadata():
                    notify_once(f"{checkpoint} was pushed without the rows that were read ahead, so those are skipped.")
                rows = unflatten({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except (OSError, SafetensorError):
            raise InputError(f"{path}: missing or damaged. Resume from another checkpoint, {cure}.") from None
        if position["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path}: was written by a newer hf_pretrain. Upgrade, {cure}.")
        saved, now = position["layout"], self._layout()
        if changes := [f"{name} {saved[name]}, and now {now[name]}" for name in find_changes(saved, now, now)]:
            raise InputError(f"{checkpoint}: the stream had {'; '.join(changes)}. Set it back, {cure}.")
        self._epoch, self._dropped, self._rows = position["epoch"], Counter(position["dropped"]), deque(rows)
        self._positions = [WorkerPosition(*fields) for fields in position["lanes"]]

    def _layout(self) -> dict[str, int]:
        """Return the settings that must be the same for a saved position to be valid."""
        return {
            "world_size": self._settings.processes,
            "dataloader_num_workers": len(self._positions),
            "max_length": self.collator.max_length,
        }

    def _file(self, checkpoint: Path) -> Path:
        return checkpoint / f"stream_{self._settings.process}.safetensors"
