"""Rows for evaluation that keep each source of documents apart, so that each gets a loss of its own."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_pretrain.data.rows import Batch, Rows
from hf_pretrain.data.text.stores import DocumentStore, Span


class SourceRows(Rows):
    """The rows of several sources in turn. Empty rows fill each source's last batch, so no batch holds two sources."""

    batch_size = 1
    """Rows in a batch on one process. Set it before making a loader."""

    def __init__(self, sources: Mapping[str, Rows]) -> None:
        self.sources = sources

    def _starts(self) -> list[int]:
        """Return each source's first position, and then the end."""
        sizes = (-(-len(rows) // self.batch_size) * self.batch_size for rows in self.sources.values())
        return [0, *itertools.accumulate(sizes)]

    def __len__(self) -> int:
        return self._starts()[-1]

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        spans = zip(self.sources, self._starts(), strict=False)
        name, start = [(name, start) for name, start in spans if start <= positions[0]][-1]
        batch = self.sources[name].batch(epoch, [position - start for position in positions])
        batch.sources = {source: source == name for source in self.sources}
        return batch


def documents_by_source(dataset: Any) -> dict[str, DocumentStore]:
    """Split a tokenized `Corpus` of several sources, by short name. Any other dataset gives an empty dict."""
    sizes = dataset.source_sizes if isinstance(dataset, DocumentStore) else None
    if not sizes or len(sizes) == 1:
        return {}
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes.values())])
    spans = zip(short_names(list(sizes)), bounds, strict=True)
    return {name: Span(dataset, start, stop) for name, (start, stop) in spans if start < stop}


def short_names(paths: Sequence[str]) -> list[str]:
    """Name each path by its last part, or by as many of its last parts as it takes to tell the paths apart."""
    parts = [Path(os.path.normpath(Path(path).absolute())).parts for path in paths]
    for depth in range(1, max(map(len, parts))):
        names = ["/".join(each[1:][-depth:]) for each in parts]
        if len(set(names)) == len(names):
            return names
    return list(paths)
