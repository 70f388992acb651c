"""What tokenising kept, and all that it dropped."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from hf_pretrain.data.cells.ranking import RankedCells


@dataclass
class TokenizingReport:
    """Genes are counted once, however many files list them. `str` gives a few lines for the user."""

    files: int = 0
    cells: int = 0
    tokens: int = 0
    max_length: int = 0
    filtered_cells: int = 0
    empty_cells: int = 0
    """With no count for any known gene."""
    truncated_cells: int = 0
    truncated_tokens: int = 0
    known_genes: int = 0
    unknown_genes: int = 0
    """Not in the vocabulary, or without a median. In a fitted vocabulary, these are the genes never detected."""
    repeated_columns: int = 0
    """Added to another column of the same gene, over all files."""
    other_features: int = 0
    """Columns that are not genes or have no name, over all files."""
    counts: float = 0
    unknown_counts: float = 0

    def __str__(self) -> str:
        genes = self.known_genes + self.unknown_genes
        dropped = self.unknown_counts / (self.counts or 1)
        lines = [
            (True, f"{self.cells:,} cells, {self.tokens:,} tokens, from {self.files:,} file{'s' * (self.files != 1)}."),
            (
                True,
                f"Genes in the vocabulary: {self.known_genes:,} of {genes:,} ({self.known_genes / (genes or 1):.1%}).",
            ),
            (self.unknown_genes, f"Genes dropped: {self.unknown_genes:,}, with {dropped:.1%} of the counts."),
            (self.repeated_columns, f"Columns added to another of the same gene: {self.repeated_columns:,}."),
            (self.other_features, f"Columns dropped as unnamed or not genes: {self.other_features:,}."),
            (self.filtered_cells, f"Cells dropped by the filter column: {self.filtered_cells:,}."),
            (self.empty_cells, f"Cells dropped for having no known gene: {self.empty_cells:,}."),
            (
                self.truncated_cells,
                f"Cells cut to {self.max_length:,} tokens: {self.truncated_cells:,}, "
                f"which lost their {self.truncated_tokens:,} lowest-ranked genes.",
            ),
        ]
        return "\n".join(line for shown, line in lines if shown)


def count_genes(report: TokenizingReport, genes: set[str], known: Collection[str]) -> None:
    report.known_genes = len(genes.intersection(known))
    report.unknown_genes = len(genes) - report.known_genes


def count_cells(report: TokenizingReport, ranked: RankedCells) -> None:
    report.cells += len(ranked.cells)
    report.tokens += len(ranked.tokens)
    report.truncated_cells += int(np.count_nonzero(ranked.genes_cut))
    report.truncated_tokens += int(ranked.genes_cut.sum())
