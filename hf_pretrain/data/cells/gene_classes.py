"""Reads which genes belong to which class, from the kinds of file in which such lists are kept.

A table's layout is told from its contents: which columns hold genes that the vocabulary knows.
"""

import itertools
import numbers
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_pretrain.data.cells.gene_lists import read_gene_list
from hf_pretrain.data.cells.gene_names import GeneNames, is_gene_heading
from hf_pretrain.data.cells.report import first_few
from hf_pretrain.data.cells.splits import is_missing
from hf_pretrain.data.cells.vocabulary import is_pickle, read_dictionary
from hf_pretrain.errors import InputError, counted, did_you_mean, notify_once
from hf_pretrain.files.finding import PathLike, data_suffix
from hf_pretrain.files.tables import read_rows

_KIND = "a table of genes and their classes"
_CLASS_HEADING = re.compile(r"(gene[ _.]?)?(class|label|category|group|set)", re.IGNORECASE)
_COMMENT = re.compile(r"#+(\s|$)|sep=")  # Excel may name its delimiter.
_MOST_COLUMNS = 1000
_LONGEST_NAME = 200

_Pairs = list[tuple[str, str]]
"""A gene as the file names it, and its class."""


def read_gene_classes(files: Sequence[PathLike], names: GeneNames, column: str | None = None) -> dict[str, list[str]]:
    """Return the vocabulary's genes in each class. Those that are unknown or in two classes are left out, and counted.

    Args:
        files: Pickles or JSON of class -> genes or gene -> class, GMT files, tables with a column of genes and one of
            classes or with a column for each class, or plain lists, each of which is a class named after its file.
        column: The heading of a table's column of classes, where it has several.
    """
    paths, place = [Path(file).expanduser() for file in files], ", ".join(map(str, files))
    pairs = [(label, name) for path in paths for label, name in _read(path, names, column) if not is_missing(label)]
    if unclassed := sum(is_missing(name) for _, name in pairs):
        notify_once(f"{place}: {counted(unclassed, 'gene is', 'genes are')} without a class, and left out.")
    pairs = [
        (label, " ".join(unicodedata.normalize("NFC", name).split())) for label, name in pairs if not is_missing(name)
    ]
    sizes = Counter(name for _, name in pairs)  # One row without a gene, such as a total, makes no class.
    classes: dict[str, list[str]] = {name: [] for label, name in pairs if sizes[name] > 1 or names.knows(label)}
    if len(sizes) < 2:
        what = f"the one class {next(iter(sizes))}" if sizes else "no class"
        raise InputError(f"{place}: has {what}. Give {_KIND}, or a list for each of two or more classes.")
    _check_spelling(list(classes), place)

    classes_of: dict[str, set[str]] = defaultdict(set)
    unknown: dict[str, None] = {}
    for label, name in pairs:
        if gene := names.find(label):
            classes_of[gene].add(name)
        else:
            unknown[label] = None
    if not classes_of:
        raise _no_known_gene(place, [*unknown], names)
    if unknown:
        notify_once(
            f"{place}: {counted(len(unknown), 'gene is', 'genes are')} not in the vocabulary, and left out: "
            f"{first_few(unknown)}.{names.advice([*unknown])}"
        )
    if shared := [names.symbol(gene) or gene for gene, found in classes_of.items() if len(found) > 1]:
        count = counted(len(shared), "gene is", "genes are")
        notify_once(f"{place}: {count} in several classes, and left out: {first_few(shared)}.")
    if len(classes) < 2:
        raise InputError(
            f"{place}: the vocabulary has genes of {next(iter(classes))} only. List more of another class."
        )
    for gene, found in classes_of.items():
        if len(found) == 1:
            classes[found.pop()].append(gene)
    return classes


def _read(path: Path, names: GeneNames, column: str | None) -> _Pairs:
    is_dictionary = is_pickle(path) or data_suffix(path) == ".json"
    if column is not None and (is_dictionary or data_suffix(path) == ".gmt"):
        notify_once(f"label is ignored for {path}, which has no columns.")
    if is_dictionary:
        return list(_from_dictionary(*read_dictionary(path, "gene_classes")))
    if data_suffix(path) == ".gmt":  # A line is a set's name, its description and its genes.
        return [(gene, row.cells[0]) for row in read_rows(path, "gene sets", "\t") for gene in row.cells[2:]]
    rows = [row.cells for row in read_rows(path, _KIND, otherwise=" ") if not _is_comment(row.cells)]
    if sum(map(_has_several, rows)) < 2:
        return [(gene, _name_of_file(path)) for gene in read_gene_list(path, names)]
    return _from_table(path, _from_header_on(rows, names, column), names, column)


def _from_dictionary(dictionary: Mapping[Any, Any], place: str) -> Iterator[tuple[str, str]]:
    """Yield the pairs of Geneformer's class -> genes, or of gene -> class."""
    for key, value in dictionary.items():
        pairs = [(gene, key) for gene in value] if isinstance(value, list | tuple | set | frozenset) else [(key, value)]
        for pair in pairs:
            if not all(isinstance(part, str | numbers.Real | None) for part in pair):
                raise InputError(f"{place}: {key!r:.40} has neither a class nor a list of genes. Give {_KIND}.")
            gene, name = ("" if part is None else str(part).strip() for part in pair)
            yield gene, name


def _is_comment(cells: list[str]) -> bool:
    is_header = _has_several(cells) and is_gene_heading(cells[0].lstrip("# "))
    return _COMMENT.match(cells[0]) is not None and not is_header


def _has_several(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1


def _from_header_on(rows: list[list[str]], names: GeneNames, column: str | None) -> list[list[str]]:
    """Return a table's rows without the titles above it, and with its headings over their columns."""

    def count_headings(cells: list[str]) -> int:
        of_classes = sum(cell == column or _CLASS_HEADING.fullmatch(cell) is not None for cell in cells)
        return of_classes + (_has_several(cells) and any(map(is_gene_heading, cells)))

    above_genes = itertools.takewhile(lambda cells: not any(map(names.knows, cells)), rows[:-1])
    headers = [cells for cells in above_genes if count_headings(cells)]
    start = rows.index(max(headers, key=count_headings) if headers else next(filter(_has_several, rows)))
    first, *body = rows[start:]
    # R gives its row names no heading. They are numbers, or the genes.
    is_short = len(body[0]) == len(first) + 1
    lacks_genes = body[0][-1] and not any(is_gene_heading(cell) or names.knows(cell) for cell in first)
    if is_short and (body[0][0].isdecimal() or lacks_genes):
        first = ["", *first]
    return [first, *(cells for cells in body if cells != rows[start])]  # Joining files repeats their header.


def _from_table(path: Path, table: list[list[str]], names: GeneNames, column: str | None) -> _Pairs:
    """Read a column of genes, with or without one of classes, or a column of genes for each class."""
    if max(map(len, table)) > _MOST_COLUMNS:
        raise InputError(f"{path}: has over {_MOST_COLUMNS:,} columns. Give {_KIND}, with a row for each gene.")
    columns = [list(cells) for cells in itertools.zip_longest(*table, fillvalue="")]
    columns = [cells for cells in columns if any(cells[1:]) and not _numbers_rows(cells)]

    chosen = None if column is None else _column_headed(column, columns, path)
    of_genes = _columns_of_genes([cells for cells in columns if cells is not chosen], names, path)
    others = [cells for cells in columns if all(cells is not each for each in of_genes)]
    agree = all(_name_the_same_genes(of_genes[0], cells, names) for cells in of_genes[1:])
    if not agree and chosen is None:
        if any(names.find(cells[0]) is None for cells in of_genes) and not any(map(_are_categories, others)):
            return [(gene, cells[0] or _refuse_headings(path)) for cells in columns for gene in cells[1:]]
        _refuse_headings(path)
    if not agree:
        notify_once(f"{path}: has several columns of genes, of which {of_genes[0][0]} is read.")
    candidates = [cells for cells in others if _are_categories(cells) or _CLASS_HEADING.fullmatch(cells[0])]
    if chosen is None and not candidates:
        return [(gene, _name_of_file(path)) for gene in _one_column(of_genes if agree else of_genes[:1], names)]

    classes = chosen or _column_of_classes(candidates, path)
    has_header = classes is chosen or (classes[0] not in classes[1:] and not names.find(of_genes[0][0]))
    if has_header and classes is not chosen and not _CLASS_HEADING.fullmatch(classes[0]):
        notify_once(f"{path}: the classes are read from the column {classes[0]}. --label names another.")
    genes = _one_column(of_genes if agree else of_genes[:1], names, has_header)
    return list(zip(genes, classes[has_header:], strict=True))


def _name_of_file(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _no_known_gene(place: object, labels: list[str], names: GeneNames) -> InputError:
    return InputError(f"{place}: the vocabulary has none of its genes: {first_few(labels)}.{names.advice(labels)}")


def _refuse_headings(path: Path) -> str:
    raise InputError(
        f"{path}: has several columns of different genes. Head each with the name of its class, or name the column of "
        "classes with --label."
    )


def _column_headed(heading: str, columns: list[list[str]], path: Path) -> list[str]:
    headings = [cells[0] for cells in columns]
    if headings.count(heading) != 1:
        hint = did_you_mean(heading, headings)
        raise InputError(f"{path}: needs one column headed {heading}, and has {first_few(headings)}.{hint}")
    return columns[headings.index(heading)]


def _columns_of_genes(columns: list[list[str]], names: GeneNames, path: Path) -> list[list[str]]:
    """Return the columns that hold genes. One that repeats a few holds classes, such as TF or the targets' GATA4."""
    known = [sum(map(names.knows, set(cells))) for cells in columns]
    if not any(known):
        labels = max(([*filter(None, cells[1:])] for cells in columns), key=lambda cells: len({*cells}), default=[])
        raise _no_known_gene(path, labels, names)
    pairs = zip(columns, known, strict=True)
    return [cells for cells, count in pairs if count == max(known) or (count > 1 and not _are_categories(cells))]


def _column_of_classes(candidates: list[list[str]], path: Path) -> list[str]:
    headed = [cells for cells in candidates if _CLASS_HEADING.fullmatch(cells[0])]
    if len(headed or candidates) > 1:
        listed = first_few([cells[0] for cells in headed or candidates])
        raise InputError(f"{path}: the classes could be in any of {listed}. Name their column with --label.")
    return (headed or candidates)[0]


def _one_column(columns: list[list[str]], names: GeneNames, has_header: bool | None = None) -> list[str]:
    """Join columns that name the same genes, such as ids and symbols, taking a known id first."""
    if has_header is None:
        has_header = is_gene_heading(columns[0][0])
    rows = list(zip(*columns, strict=True))[has_header:]
    return [max(row, key=lambda label: (names.knows(label), label.startswith("ENS"), bool(label))) for row in rows]


def _name_the_same_genes(first: list[str], second: list[str], names: GeneNames) -> bool:
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if names.knows(a) and names.knows(b)]
    return 2 * sum(names.find(a) == names.find(b) for a, b in pairs) > len(pairs)


def _are_categories(cells: list[str]) -> bool:
    """Whether a column has two or more values under its first row, and repeats them as classes must."""
    values = [cell for cell in cells[1:] if not is_missing(cell)]
    return 2 <= len(set(values)) <= (len(values) + 1) / 2


def _numbers_rows(cells: list[str]) -> bool:
    return all(map(str.isdecimal, cells[1:])) and len(set(cells[1:])) == len(cells) - 1


def _check_spelling(classes: list[str], place: str) -> None:
    """Refuse classes that differ only in case, which would be learnt as two."""
    seen: dict[str, str] = {}
    for name in classes:
        if len(name) > _LONGEST_NAME:
            raise InputError(f"{place}: a class is called {name[:40]}... Give it at most {_LONGEST_NAME} characters.")
        if seen.setdefault(name.casefold(), name) != name:
            raise InputError(f"{place}: has the classes {seen[name.casefold()]} and {name}. Spell them alike.")
