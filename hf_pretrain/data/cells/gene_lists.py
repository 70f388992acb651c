"""Reads a list of genes from a text file, using the vocabulary to tell genes from headings and other columns."""

import itertools
import re
from pathlib import Path

from hf_pretrain.data.cells.gene_matching import are_ensembl
from hf_pretrain.data.cells.gene_names import GeneNames, is_gene_heading
from hf_pretrain.errors import notify_once
from hf_pretrain.files.tables import read_rows

_WORD = re.compile(r"[^\s,;]+")


def read_gene_list(path: Path, names: GeneNames) -> list[str]:
    """Return the labels in a file with any number of genes on a line, or in a table's column of genes.

    Unknown labels are returned too, so that the caller can report them.
    """
    rows = [row.cells for row in read_rows(path, "a list of genes") if not row.cells[0].startswith("#")]
    rows = rows[_lines_of_heading(rows, names) :]
    rows = [_WORD.findall(cells[0]) if len(cells) == 1 else cells for cells in rows]
    words = [word for cells in rows for cell in cells for word in _WORD.findall(cell)]
    # In a table at least half of the words are something else, or name their row's gene again.
    if len(rows) < 2 or 3 * len(_genes(words, names)) >= 2 * len(words):
        return words

    def merit(cells: list[str]) -> tuple[int, bool, int]:
        return len(_genes(cells, names)), are_ensembl(cells), len({cell for cell in cells if cell[0].isalpha()})

    labels = max(([*filter(None, cells)] for cells in itertools.zip_longest(*rows, fillvalue="")), key=merit)
    if others := _genes([cell for cells in rows for cell in cells], names) - _genes(labels, names):
        notify_once(
            f"{path}: only the column that starts with {labels[0]} is read. Genes left out, as they are in other "
            f"columns: {len(others):,}, such as {names.symbol(min(others)) or min(others)}."
        )
    return labels


def _lines_of_heading(rows: list[list[str]], names: GeneNames) -> int:
    """Count the rows up to a heading for genes, which comes before any gene. pandas heads a bare column with 0."""
    before = itertools.takewhile(lambda cells: not any(map(names.knows, _WORD.findall(" ".join(cells)))), rows)
    headed = (at for at, cells in enumerate(before, 1) if any(map(is_gene_heading, cells)) or "".join(cells) == "0")
    return max(headed, default=0)


def _genes(labels: list[str], names: GeneNames) -> set[str]:
    return set(filter(None, map(names.find, labels)))
