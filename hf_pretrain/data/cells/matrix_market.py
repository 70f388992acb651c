"""Opens a 10x .mtx file together with the lists of genes and barcodes in its folder."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells import count_file
from hf_pretrain.data.cells.count_file import MAIN_LAYER, Block, CountFile, Layer, as_entries, choose_layer, reading
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.guesswork import guess_encoding, read_gene_table
from hf_pretrain.files.limits import LARGEST_DICTIONARY, MIB, MOST_GENES, check_file
from hf_pretrain.files.text import open_text

# A list of genes or barcodes. The groups are its prefix, kind and suffix, and a matrix's are its prefix and suffix.
COMPANION = re.compile(r"(.*?)[._-]?(features|genes|barcodes)(.*)\.(?:tsv|csv|txt)(?:\.gz)?", re.IGNORECASE)
_MATRIX = re.compile(r"(.*?)[._-]?(?:(?:matrix|counts?)(?!.*matrix)(.*))?\.mtx(?:\.gz)?", re.IGNORECASE)
_BANNER = re.compile(
    r"%%MatrixMarket\s+matrix\s+coordinate\s+((unsigned-)?integer|real|double)\s+general", re.IGNORECASE
)
_LONGEST_ENTRY = 1024
_LARGEST_BARCODES = 1024 * MIB
_LINE = np.dtype([("row", np.int64), ("column", np.int64), ("count", np.float64)])


@dataclass(frozen=True)
class _TextMatrix:
    """A sparse matrix in Matrix Market's text format. `entries` is the number that its header declares."""

    path: Path
    shape: tuple[int, int]
    cells_first: bool
    entries: int

    def sample(self) -> np.ndarray:
        return next(self._pieces(4096), np.empty(0, count_file.ENTRY))["count"]

    def blocks(self, scratch: Path) -> Iterator[Block]:
        # The format promises no order, and the last line may belong to the first cell.
        pieces = self._pieces(count_file.BLOCK_ENTRIES // 4)
        return count_file.regroup(pieces, range(self.shape[0]), self.entries, scratch)

    def _pieces(self, size: int) -> Iterator[np.ndarray]:
        """Yield the entries in file order, `size` at a time."""
        found = 0
        with open_text(self.path, guess_encoding(self.path)) as file:
            _read_header(file, self.path)
            entries = itertools.filterfalse(str.isspace, iter(functools.partial(file.readline, _LONGEST_ENTRY), ""))
            while lines := list(itertools.islice(entries, size)):
                try:
                    table = np.loadtxt(lines, _LINE, comments="%", ndmin=1)
                except ValueError as error:
                    cause = str(error).partition(";")[0].rstrip(".")
                    raise ValueError(f"after {found:,} entries, {cause}") from None
                rows, columns = table["row"] - 1, table["column"] - 1
                cells, genes = (rows, columns) if self.cells_first else (columns, rows)
                found += len(table)
                yield as_entries(cells, genes, table["count"], self.shape)
        if found != self.entries:
            raise ValueError(f"it has {found:,} entries, but its header promises {self.entries:,}")


@contextlib.contextmanager
def open_matrix_market(path: Path, layer: str | None, fractional_counts: bool) -> Iterator[CountFile]:
    """Open a .mtx file. The lengths of its two lists show whether its rows are genes or cells."""
    with open_text(path, guess_encoding(path)) as file:
        rows, columns, entries = _read_header(file, path)
    genes_file, barcodes_file = _companion(path, "features", "genes"), _companion(path, "barcodes")
    check_file(genes_file, LARGEST_DICTIONARY, "a list of genes", most_lines=MOST_GENES)
    # The margin is for blank lines and comments. A list that is just too long gets a better message below.
    most_barcodes = 4 * max(rows, columns) + MIB
    check_file(barcodes_file, _LARGEST_BARCODES, f"the barcodes of {path.name}", most_lines=most_barcodes)
    genes, barcodes = list(read_gene_table(genes_file)), _read_barcodes(barcodes_file)
    # Each layout is (whether the rows are cells, (genes, cells)).
    layouts = [(False, (rows, columns)), (True, (columns, rows))]
    # Try an orientation that fits exactly first. Otherwise a list may have one extra line, which is its heading.
    layouts.sort(key=lambda layout: layout[1] != (len(genes), len(barcodes)))
    for cells_first, (gene_count, cell_count) in layouts:
        if len(genes) - gene_count in (0, 1) and len(barcodes) - cell_count in (0, 1):
            matrix = _TextMatrix(path, (cell_count, gene_count), cells_first, entries)
            break
    else:
        raise InputError(
            f"{path}: is {rows:,} by {columns:,}, but {len(genes):,} genes and {len(barcodes):,} barcodes are listed "
            "beside it. Put the three files of one sample together."
        )
    if (len(barcodes), len(genes)) != matrix.shape:
        notify_once(f"{path}: a list beside it has one line too many, so its first line is taken for a heading.")
    genes, barcodes = genes[len(genes) - gene_count :], barcodes[len(barcodes) - cell_count :]
    fields = map(list, itertools.zip_longest(*genes, fillvalue=""))
    labels = dict(zip(("id", "name", "feature_type"), fields, strict=False))
    with reading(path):
        choose_layer(path, {MAIN_LAYER: Layer(matrix, labels)}, layer, fractional_counts)
    yield CountFile(path, matrix, labels, barcodes.__getitem__, {})


def _read_barcodes(path: Path) -> pa.Array:
    """Read the barcodes in batches, because millions of Python strings take far more memory than in Arrow."""
    names = (row[0] for row in read_gene_table(path, spaces_separate=False, numbers_may_be_ids=False))
    batches = iter(lambda: list(itertools.islice(names, 1 << 16)), [])
    return pa.chunked_array([pa.array(batch, pa.string()) for batch in batches], pa.string()).combine_chunks()


def _read_header(file: TextIO, path: Path) -> tuple[int, int, int]:
    """Return the numbers of rows, columns and entries, and leave `file` at the first entry."""
    lines = filter(None, map(str.strip, iter(lambda: file.readline(1 << 16), "")))
    if not _BANNER.match(next(lines, "")):
        raise InputError(
            f"{path}, line 1: expected `%%MatrixMarket matrix coordinate integer general`. Export a sparse matrix."
        )
    sizes = next((line for line in lines if not line.startswith("%")), "").split()
    if len(sizes) != 3 or not all(map(str.isdecimal, sizes)):
        raise InputError(f"{path}: its header lacks the numbers of rows, columns and entries. Export it again.")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])


def _companion(path: Path, *kinds: str) -> Path:
    """Find the matrix's list of one of `kinds`: the one with its prefix and suffix, or else a shared one."""
    named = _MATRIX.fullmatch(path.name)
    prefix, suffix = named.groups("") if named else ("", "")
    candidates = {}
    for sibling in sorted(path.parent.iterdir(), reverse=True):  # Of two with the same affixes, the first by name wins.
        match = COMPANION.fullmatch(sibling.name)
        if match and match[2].lower() in kinds and not sibling.name.startswith("."):
            candidates[match[1], match[3]] = sibling
    if found := candidates.get((prefix, suffix)):
        return found
    # GEO often has one list of genes for a series. Barcodes are never shared between two count_file.
    if len(candidates) == 1 and ("genes" in kinds or len(list(path.parent.glob("*.mtx*"))) == 1):
        [found] = candidates.values()
        notify_once(f"The {kinds[0]} of a matrix with no list of its own are read from {found}.")
        return found
    wanted = " or ".join(f"{prefix}{'_' if prefix else ''}{kind}.tsv" for kind in kinds)
    raise InputError(f"{path}: no {wanted} lies beside it, gzipped or not. Put it there.")
