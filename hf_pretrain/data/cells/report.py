"""What the user sees while cells are read: progress bars, names in messages, and a report of what was dropped."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

from tqdm.auto import tqdm

from hf_pretrain.errors import InputError, counted, did_you_mean

QUIET_SECONDS = 2
"""A progress bar appears only after this long, so that short runs show none."""


@dataclass
class TokenizingReport:
    """Totals of what tokenizing kept and dropped. `str` formats them for the user.

    Each gene is counted once, however many files list it.
    """

    files: int = 0
    cells: int = 0
    tokens: int = 0
    max_length: int = 0
    filtered_cells: int = 0
    empty_cells: int = 0
    """Cells with no count for any known gene."""
    truncated_cells: int = 0
    truncated_tokens: int = 0
    known_genes: int = 0
    unknown_genes: int = 0
    """Genes outside the vocabulary or without a median. For a fitted vocabulary, those that were never detected."""
    repeated_columns: int = 0
    """Columns that were added to another column of the same gene, over all files."""
    other_features: int = 0
    """Columns that are not genes or have no name, over all files."""
    counts: float = 0
    unknown_counts: float = 0

    def __str__(self) -> str:
        genes = self.known_genes + self.unknown_genes
        dropped = self.unknown_counts / (self.counts or 1)
        lines = [
            f"{counted(self.cells, 'cell')}, {counted(self.tokens, 'token')}, from {counted(self.files, 'file')}.",
            f"Genes in the vocabulary: {self.known_genes:,} of {genes:,} ({self.known_genes / (genes or 1):.1%}).",
        ]
        lost = f"lost their {self.truncated_tokens:,} lowest-ranked genes"
        shown_unless_zero = [
            (self.unknown_genes, f"Genes dropped: {self.unknown_genes:,}, with {dropped:.1%} of the counts."),
            (self.repeated_columns, f"Columns added to another of the same gene: {self.repeated_columns:,}."),
            (self.other_features, f"Columns dropped as unnamed or not genes: {self.other_features:,}."),
            (self.filtered_cells, f"Cells dropped by the filter column: {self.filtered_cells:,}."),
            (self.empty_cells, f"Cells dropped for having no known gene: {self.empty_cells:,}."),
            (self.truncated_cells, f"Cells cut to {self.max_length:,} tokens: {self.truncated_cells:,}, which {lost}."),
        ]
        return "\n".join(lines + [line for count, line in shown_unless_zero if count])

    def require_cells(self, count: int) -> None:
        """Raise an error that says where the cells were dropped, if `count` is zero."""
        if not count:
            raise InputError(
                f"No cell is left: {self.filtered_cells:,} failed the filter column, and {self.empty_cells:,} have no "
                "count for a known gene. Check the inputs, or pass --no_filter."
            )


def first_few(names: Collection[object], most: int = 5) -> str:
    """Join the first names for a message, with an ellipsis if there are more. Each is cut to 60 characters."""
    return ", ".join(f"{name!s:.60}" for name in itertools.islice(names, most)) + ", ..." * (len(names) > most)


def what_cells_have(given: str, choices: Collection[str]) -> str:
    """Return the sentences that follow an unknown attribute or value: the known ones, and the closest of them."""
    return f"They have: {first_few(choices, 30) or 'none'}.{did_you_mean(given, choices)}"


def unknown_attribute(name: str, known: Collection[str], place: object = None, advice: str = "") -> InputError:
    """Return the error for an attribute that the cells lack. `place` is the flag or the file, if there is one."""
    subject = "The cells" if place is None else f"{place}: the cells"
    return InputError(f"{subject} have no attribute {name}. {what_cells_have(str(name), known)} {advice}".rstrip())


def progress_bar(activity: str | None, total: int, unit: str, *, leave: bool = True) -> tqdm:
    """Return a progress bar labelled `activity`. It is disabled if that is None, or if stderr is no terminal."""
    when_shown = {"disable": True if activity is None else None, "delay": QUIET_SECONDS, "leave": leave}
    return tqdm(desc=activity, total=total, unit=f" {unit}", unit_scale=total >= 1000, **when_shown)
