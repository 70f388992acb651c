"""The options for reading files of single-cell counts.

`hf-pretrain tokenize-cells`, `hf-pretrain embed-cells` and the cell recipes all build their flags from `CountOptions`.
This module imports only the standard library, so that a command's `--help` loads none of the readers in `data.cells`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

FILTER_PASS = "filter_pass"
"""Geneformer's name for the cell attribute that marks the cells which passed quality control."""


def _flag(default: Any, text: str, **argparse_keywords: str) -> Any:
    """Return a dataclass field whose metadata are keywords for `ArgumentParser.add_argument`."""
    return field(default=default, metadata={"help": text, **argparse_keywords})


@dataclass
class CountOptions:
    """Where a file keeps its raw counts, how its genes are identified, and which of its cells to keep."""

    layer: str | None = _flag(None, "Matrix with the raw counts: X, raw, a layer, or a genome of an old 10x file.")
    fractional_counts: bool = _flag(False, "Accept estimated counts that are not integers.")
    gene_column: str | None = _flag(None, "Column with the gene ids. Detected by default.", metavar="NAME")
    gene_names: str | None = _flag(None, "Pickle, JSON or text table from gene symbols to gene ids.", metavar="FILE")
    gene_aliases: str | None = _flag(None, "Table from other ids to gene ids. Counts are summed.", metavar="FILE")
    filter_column: str | None = _flag(FILTER_PASS, "Keep only the cells where this attribute is 1.", metavar="NAME")
    no_filter: bool = _flag(False, "Keep every cell, even if a file has a filter_pass attribute.")

    @classmethod
    def among(cls, flags: Mapping[str, Any]) -> Self:
        """Pick these options out of all of a command's parsed flags."""
        return cls(**{option.name: flags[option.name] for option in fields(cls)})

    def as_keywords(self) -> dict[str, Any]:
        """Return the options as keywords for `tokenize_cells`, which takes `filter_column=None` for `no_filter`."""
        # The order is part of the cache key of tokenized cells.
        names = "layer", "gene_names", "gene_aliases", "gene_column", "filter_column", "fractional_counts"
        keywords = {name: getattr(self, name) for name in names}
        return keywords | {"filter_column": None} if self.no_filter else keywords
