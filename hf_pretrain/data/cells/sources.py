"""The two sources of cells to run a trained model on: a tokenized dataset, and files of counts.

Both have a row for every cell of the input, even one that tokenizing drops, so that results line up with the input.
"""

import contextlib
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset

from hf_pretrain.data.cells.corpus import CellAttributes, CellCorpus, common_type
from hf_pretrain.data.cells.count_file import reading
from hf_pretrain.data.cells.ranking import Ranker
from hf_pretrain.data.cells.report import TokenizingReport
from hf_pretrain.data.cells.tokenized import attribute_names, attribute_of, count_longer, cut_batches
from hf_pretrain.data.cells.vocabulary import GeneVocabulary, require_medians
from hf_pretrain.errors import notify_once
from hf_pretrain.files.count_options import CountOptions

Blocks = Generator[tuple[np.ndarray, list[np.ndarray]], None, None]
"""Yields row numbers, and the token ids of the cell in each of those rows."""


class DatasetSource:
    """The cells of a tokenized dataset, cut to `max_length` tokens."""

    def __init__(self, dataset: Dataset, vocabulary: GeneVocabulary, max_length: int) -> None:
        self.dataset, self.vocabulary, self.max_length = dataset, vocabulary, max_length

    def __len__(self) -> int:
        return len(self.dataset)

    def names_and_attributes(self) -> tuple[pa.Array, dict[str, pa.Array]]:
        """Return each cell's name, or its row number if it has none, and the other columns."""
        attributes = {name: attribute_of(self.dataset, name) for name in attribute_names(self.dataset)}
        return attributes.pop("cell_name", pa.array(np.arange(len(self)))).cast(pa.string()), attributes

    def blocks(self) -> Blocks:
        """Yield the cells that have any tokens, in order."""
        if longer := count_longer(self.dataset, self.max_length):
            notify_once(f"Cells cut to the model's {self.max_length:,} tokens: {longer:,}.")
        start = 0
        for batch in cut_batches(self.dataset.select_columns("input_ids"), self.max_length, self.vocabulary.eos_id):
            rows = np.flatnonzero(batch["length"].to_numpy())
            yield start + rows, list(batch["input_ids"].to_numpy(zero_copy_only=False)[rows])
            start += len(batch)


class CountsSource:
    """The cells in files of counts, tokenized as they are read. `report` is complete once `blocks` has ended."""

    def __init__(
        self, paths: list[Path], vocabulary: GeneVocabulary, max_length: int, options: CountOptions, scratch: Path
    ) -> None:
        require_medians(vocabulary)
        self.ranker = Ranker(vocabulary, max_length)
        self.corpus = CellCorpus(paths, options, self.ranker.token_ids, scratch)
        self.report = TokenizingReport(files=len(paths), max_length=max_length)
        self.corpus.check(CellAttributes((), paths), self.report)

        self._names: dict[Path, pa.Array] = {}
        self._attributes: list[dict[str, pa.Array]] = []
        for path in paths:
            with self.corpus.open(path) as file, reading(path):
                rows = slice(0, file.matrix.shape[0])
                self._names[path] = file.cell_names(rows).cast(pa.string())
                columns = {name: read(rows) for name, read in file.attributes.items() if read is not file.cell_names}
            source = {"source_file": pa.repeat(str(path), rows.stop)} if len(paths) > 1 else {}
            self._attributes.append(source | columns)

    def __len__(self) -> int:
        return self.corpus.size

    def names_and_attributes(self) -> tuple[pa.Array, dict[str, pa.Array]]:
        """Return each cell's name, and every attribute that any of the files has."""
        return pa.concat_arrays(self._names.values()), _joined(self._attributes, list(map(len, self._names.values())))

    def blocks(self) -> Blocks:
        """Yield the cells that pass the filter and have a known gene, in order."""
        starts = dict(zip(self._names, np.cumsum([0, *map(len, self._names.values())]), strict=False))
        with contextlib.closing(self.corpus.rank(None, self.ranker, self.report)) as blocks:
            for file, ranked in blocks:
                yield starts[file.path] + ranked.cells, np.split(ranked.tokens, ranked.offsets[1:-1])


def _joined(files: Sequence[Mapping[str, pa.Array]], sizes: Sequence[int]) -> dict[str, pa.Array]:
    """Concatenate the files' attributes, with nulls for the cells of a file that lacks one."""
    joined = {}
    for name in dict.fromkeys(name for file in files for name in file):
        kind = common_type({file[name].type for file in files if name in file})
        parts = [file.get(name, pa.nulls(size)).cast(kind) for file, size in zip(files, sizes, strict=True)]
        joined[name] = pa.concat_arrays(parts)
    return joined
