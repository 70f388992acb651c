"""Cells to run a model on. Every cell of the input has a row, also one that tokenising drops."""

import contextlib
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from datasets import Dataset

from hf_pretrain.data.cells.attributes import FILTER_PASS, CellAttributes, common_type
from hf_pretrain.data.cells.corpus import CellCorpus
from hf_pretrain.data.cells.count_file import reading
from hf_pretrain.data.cells.gene_matching import GeneMatcher
from hf_pretrain.data.cells.inputs import open_counts
from hf_pretrain.data.cells.ranking import Ranker
from hf_pretrain.data.cells.report import TokenizingReport, count_cells, count_genes
from hf_pretrain.data.cells.tokenized import attribute_of, count_longer, cut_batches
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.errors import InputError, notify_once

Blocks = Generator[tuple[np.ndarray, list[np.ndarray]], None, None]
"""Row numbers, and the tokens of the cells in those rows."""


@dataclass(frozen=True)
class CountOptions:
    """How to read files of counts, under the names that `tokenize_cells` takes."""

    layer: str | None = None
    gene_names: str | None = None
    gene_aliases: str | None = None
    gene_column: str | None = None
    filter_column: str | None = FILTER_PASS
    fractional_counts: bool = False

    @classmethod
    def among(cls, flags: Mapping[str, Any]) -> Self:
        own = {field.name: flags[field.name] for field in fields(cls)}
        return replace(cls(**own), filter_column=None) if flags["no_filter"] else cls(**own)

    def notify_of_no_use(self, folder: Path) -> None:
        if given := [field.name for field in fields(self) if getattr(self, field.name) != field.default]:
            notify_once(f"{folder} is already tokenised, so these are ignored: {', '.join(given)}.")


class DatasetSource:
    def __init__(self, dataset: Dataset, vocabulary: GeneVocabulary, max_length: int) -> None:
        self.dataset, self.vocabulary, self.max_length = dataset, vocabulary, max_length

    def __len__(self) -> int:
        return len(self.dataset)

    def names_and_attributes(self) -> tuple[pa.Array, dict[str, pa.Array]]:
        names = [name for name in self.dataset.column_names if name not in ("input_ids", "length")]
        attributes = {name: attribute_of(self.dataset, name) for name in names}
        return attributes.pop("cell_name", pa.array(np.arange(len(self)))).cast(pa.string()), attributes

    def blocks(self) -> Blocks:
        if longer := count_longer(self.dataset, self.max_length):
            notify_once(f"Cells cut to the model's {self.max_length:,} tokens: {longer:,}.")
        start = 0
        for batch in cut_batches(self.dataset.select_columns("input_ids"), self.max_length, self.vocabulary.eos_id):
            rows = np.flatnonzero(batch["length"].to_numpy())
            yield start + rows, list(batch["input_ids"].to_numpy(zero_copy_only=False)[rows])
            start += len(batch)


class CountsSource:
    """Ranks the cells as they are read. `report` is complete once `blocks` has ended."""

    def __init__(
        self, paths: list[Path], vocabulary: GeneVocabulary, max_length: int, options: CountOptions, scratch: Path
    ) -> None:
        if vocabulary.medians is None:
            raise InputError("Counts are ranked by the medians that the model was trained with. Give --gene_medians.")
        self.ranker = Ranker(vocabulary, max_length)
        matcher = GeneMatcher(self.ranker.token_ids, options.gene_names, options.gene_aliases, options.gene_column)
        self.corpus = CellCorpus(
            paths, options.layer, options.filter_column, options.fractional_counts, matcher, scratch
        )
        self.report = TokenizingReport(files=len(paths), max_length=max_length)
        genes = self.corpus.check(CellAttributes((), paths), self.report)
        count_genes(self.report, genes, self.ranker.token_ids)

        self._names: dict[Path, pa.Array] = {}
        self._attributes: list[dict[str, pa.Array]] = []
        for path in paths:
            with open_counts(path, options.layer, options.fractional_counts) as file, reading(path):
                rows = slice(0, file.matrix.shape[0])
                self._names[path] = file.cell_names(rows).cast(pa.string())
                columns = {name: read(rows) for name, read in file.attributes.items() if read is not file.cell_names}
            source = {"source_file": pa.repeat(str(path), rows.stop)} if len(paths) > 1 else {}
            self._attributes.append(source | columns)

    def __len__(self) -> int:
        return self.corpus.size

    def names_and_attributes(self) -> tuple[pa.Array, dict[str, pa.Array]]:
        return pa.concat_arrays(self._names.values()), _joined(self._attributes, list(map(len, self._names.values())))

    def blocks(self) -> Blocks:
        starts = dict(zip(self._names, np.cumsum([0, *map(len, self._names.values())]), strict=False))
        with contextlib.closing(self.corpus.read(None, self.ranker.token_ids, self.report)) as counts:
            for file, entries, _ in counts:
                ranked = self.ranker.rank(entries)
                count_cells(self.report, ranked)
                yield starts[file.path] + ranked.cells, np.split(ranked.tokens, ranked.offsets[1:-1])
        if not self.report.cells:
            raise InputError("No cell is left: each failed the filter column or has no known gene. Try --no_filter.")


def _joined(files: Sequence[Mapping[str, pa.Array]], sizes: Sequence[int]) -> dict[str, pa.Array]:
    """Every file's attributes, missing for the cells of a file that lacks one."""
    joined = {}
    for name in dict.fromkeys(name for file in files for name in file):
        kind = common_type({file[name].type for file in files if name in file})
        parts = [file.get(name, pa.nulls(size)).cast(kind) for file, size in zip(files, sizes, strict=True)]
        joined[name] = pa.concat_arrays(parts)
    return joined
