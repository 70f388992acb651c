"""Packs any number of documents in bounded memory: a block of them at a time.

A block takes runs of documents from all over the store, so its rows mix what was written far apart. Only the blocks'
numbers of rows and tokens are kept. A block is packed when a row of it is wanted, which takes some milliseconds.
"""

import functools
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hf_pretrain.data.text.packing import PackingPlan
from hf_pretrain.data.text.stores import Document, DocumentStore, offsets_of
from hf_pretrain.data.text.tokenizing import map_in_order
from hf_pretrain.errors import InputError
from hf_pretrain.files import cache

# These two decide the order of the data, so a run could not resume if they changed.
PIECES_IN_A_BLOCK = 1 << 16
_RUNS_IN_A_BLOCK = 256

_BLOCKS_WORTH_A_POOL = 256
_COUNTS = "blocks.npy"

Seed = Sequence[int] | None


class BlockPlan:
    """The rows of a store, in an order that depends only on the `seed` that each method takes. None does not shuffle.

    Args:
        block_size: About how many documents, or row-long pieces of them, a block holds. None packs all together.
        passes: As in `PackingPlan`. There is then one block.
    """

    def __init__(
        self, documents: DocumentStore, max_length: int, block_size: int | None = PIECES_IN_A_BLOCK, passes: int = 1
    ) -> None:
        self._documents, self._max_length, self._passes = documents, max_length, passes
        pieces = len(documents) + documents.num_tokens // max_length
        self._blocks = 1
        if block_size is not None and passes == 1 and pieces > block_size:
            self._blocks = min(-(-pieces // block_size), len(documents))
        self._packed: tuple[int, np.ndarray, PackingPlan] | None = None
        self._arranged: tuple[Seed, int] | None = None
        self._ordered: tuple[Seed, np.ndarray, np.ndarray] | None = None
        self._rows, self._tokens, empty = self._counts().T
        self.num_rows, self.num_tokens = int(self._rows.sum()), int(self._tokens.sum())
        self.num_empty_documents = int(empty.sum())

    def read(self, seed: Seed, position: int) -> list[Document]:
        """Return the documents, or pieces of them, in the row at this position."""
        _, indices, plan, row = self._seek(seed, position)
        document, start, stop = plan.row(row)
        return self._documents.read(indices[document].tolist(), start.tolist(), stop.tolist())

    def tokens_before(self, seed: Seed, position: int) -> int:
        """Count the tokens in the rows before this position."""
        if position in (0, self.num_rows):
            return position and self.num_tokens
        earlier_blocks, _, plan, row = self._seek(seed, position)
        return int(self._tokens[earlier_blocks].sum() + plan.tokens_per_row()[:row].sum())

    def _seek(self, seed: Seed, position: int) -> tuple[np.ndarray, np.ndarray, PackingPlan, int]:
        """Return the blocks before the position's, that block's documents and plan, and the row in the plan."""
        if self._ordered is None or self._ordered[0] != seed:
            order = np.arange(self._blocks) if seed is None else np.random.default_rng(seed).permutation(self._blocks)
            self._ordered = seed, order, offsets_of(self._rows[order])
        _, order, first_rows = self._ordered
        place = int(first_rows.searchsorted(position, side="right")) - 1
        block = int(order[place])
        indices, plan = self._pack(block)
        if plan.num_rows != self._rows[block]:
            raise InputError("The documents have changed since their rows were counted. Start the run again.")
        if self._arranged != (seed, block):
            own_seed = seed if seed is None or self._blocks == 1 else [*seed, 0, block + 1]
            plan.arrange(None if seed is None else np.random.default_rng(own_seed))
            self._arranged = seed, block
        return order[:place], indices, plan, position - int(first_rows[place])

    def _pack(self, block: int) -> tuple[np.ndarray, PackingPlan]:
        if self._packed is None or self._packed[0] != block:
            indices, lengths = _documents_in(self._documents, self._blocks, block)
            self._packed, self._arranged = (block, indices, PackingPlan(lengths, self._max_length, self._passes)), None
        return self._packed[1:]

    def _counts(self) -> np.ndarray:
        """Count each block's rows, tokens and empty documents: (blocks, 3). For several, this is done once."""
        documents = self._documents
        if self._blocks == 1:
            lengths = _documents_in(documents, 1, 0)[1]
            return np.array([[self._pack(0)[1].num_rows, lengths.sum() * self._passes, (lengths == 0).sum()]])

        def count() -> np.ndarray:
            function = functools.partial(_count, documents, self._max_length, self._blocks)
            workers = 0 if self._blocks >= _BLOCKS_WORTH_A_POOL else 1
            return np.array([counts for _, counts in map_in_order(function, enumerate(range(self._blocks)), workers)])

        def write(entry: Path) -> cache.Summary:
            np.save(entry / _COUNTS, count())
            return {}

        if documents.digest is None:
            return count()
        # A selection has its store's digest, so a block's lengths tell one order of the same documents from another.
        sample = zlib.crc32(_documents_in(documents, self._blocks, 0)[1].data)
        key = ["blocks", documents.digest, len(documents), documents.num_tokens, sample, self._max_length, self._blocks]
        return np.load(cache.cached(key, write)[0] / _COUNTS) if cache.can_serve(key) else count()


def _documents_in(documents: DocumentStore, blocks: int, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the lengths of a block's documents. The store's runs are dealt to the blocks in turn."""
    runs = 1 if blocks == 1 else min(blocks * _RUNS_IN_A_BLOCK, len(documents))
    spans = [(run * len(documents) // runs, (run + 1) * len(documents) // runs) for run in range(block, runs, blocks)]
    indices = np.concatenate([np.arange(*span) for span in spans])
    return indices, np.concatenate([np.diff(documents.offsets(*span)) for span in spans])


def _count(documents: DocumentStore, max_length: int, blocks: int, block: int) -> list[int]:
    lengths = _documents_in(documents, blocks, block)[1]
    return [PackingPlan(lengths, max_length).num_rows, int(lengths.sum()), int((lengths == 0).sum())]
