"""Identifies the gene in each column of a file: by Ensembl id with or without a version, by symbol, or by alias."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hf_pretrain.data.cells.count_file import CountFile
from hf_pretrain.data.cells.vocabulary import DictionarySource, is_pickle, read_dictionary
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.count_options import CountOptions
from hf_pretrain.files.guesswork import read_gene_table
from hf_pretrain.files.limits import LARGEST_DICTIONARY, MOST_GENES, check_file

# An Ensembl id. It may follow Cell Ranger's genome prefix, and be followed by a version, GENCODE's suffix for a copy on
# the Y chromosome, and anndata's suffix for a repeated name.
_ENSEMBL = re.compile(r"(?:\w+_)?(ENS[A-Z]*GR?\d+)(?:\.\d+(?:_\d+)?)?(?:_PAR_Y)?(?:-\d+)?", re.IGNORECASE)
_REPEAT_MARK = re.compile(r"[-.]\d+$")  # The suffix that anndata and R add to make names unique.
_NO_ID = {"nan", "none", "null", "na", "n/a", "<na>"}
_NAME_HEADINGS = [re.compile(heading, re.IGNORECASE) for heading in ("symbol", "gene.?name", "name")]
_USUAL_ID_COLUMNS = ("ensembl_id", "gene_ids", "gene_id", "ensembl_ids", "feature_id", "accession", "id", "genes")
_MIN_MATCHED_SHARE = 0.25
"""The share of genes that must match, of the file's or the vocabulary's, whichever are fewer.

It is low because a full annotation has three times as many genes as V2.
"""


class GeneMatcher:
    """Translates a file's gene labels into the vocabulary's gene ids.

    Args:
        known: The vocabulary's genes. With None, a vocabulary is still to be fitted, and any gene is accepted.
        options: Name the tables of symbols and aliases, and the column of labels. By default the best one is used.
    """

    def __init__(self, known: Collection[str] | None, options: CountOptions) -> None:
        self.known, self._column = known, options.gene_column
        self._names = read_names(options.gene_names, "gene_names", known or ())
        self._aliases = read_names(options.gene_aliases, "gene_aliases", known or ())
        self._last: tuple[Mapping[str, list[str]], list[str]] | None = None

    def match(self, file: CountFile) -> list[str]:
        """Return the gene of each matrix column, known or not, or "" if it is unnamed or not a gene."""
        if self._last is None or self._last[0] != file.gene_labels:  # The files of a study mostly share their genes.
            self._last = file.gene_labels, self._match(file)
        return self._last[1]

    def _match(self, file: CountFile) -> list[str]:
        """Choose a column of labels and translate it: Ensembl ids if enough match, or else the best column."""
        is_gene = file.is_gene().tolist()
        columns = {}
        for name in self._candidates(file):
            pairs = zip(file.gene_labels[name], is_gene, strict=True)
            columns[name] = [label.strip() if wanted else "" for label, wanted in pairs]
        genes: dict[str, list[str]] = {}
        id_columns = [name for name in columns if are_ensembl(columns[name])]
        for name in id_columns:  # Prefer ids to symbols, even if more of the symbols are known.
            genes[name] = self._resolve(["" if label.lower() in _NO_ID else label for label in columns[name]])
            if self.known is None or self._are_enough(genes[name]):
                return self._announce(file, name, genes[name])
        if self.known is None and not self._names:
            name = min(columns, key=lambda name: (_are_numbers(columns[name]), name.lower() not in _USUAL_ID_COLUMNS))
            return self._announce(file, name, self._resolve(columns[name]))
        genes |= {name: self._resolve(labels) for name, labels in columns.items() if name not in genes}
        best = max(genes, key=lambda name: self._count_known(genes[name]))
        if self.known is not None and not self._are_enough(genes[best]):
            raise InputError(self._too_few_message(file.path, best, columns[best], genes[best]))
        return self._announce(file, best, genes[best])

    def _candidates(self, file: CountFile) -> list[str]:
        """Return the names of the label columns to try, in order."""
        names = list(file.gene_labels)
        if self._column is None:
            return sorted(names, key=lambda name: name != "ensembl_id")  # Try Geneformer's own column first.
        if self._column not in names:
            hint = did_you_mean(self._column, names)
            raise InputError(f"{file.path}: its genes have no column {self._column}, only {', '.join(names)}.{hint}")
        return [self._column]

    def _announce(self, file: CountFile, name: str, genes: list[str]) -> list[str]:
        """Return `genes`, with a notice if they come from a column that the user would not expect."""
        if name not in (self._column, next(iter(file.gene_labels))) and name.lower() not in _USUAL_ID_COLUMNS:
            notify_once(f"Genes are identified by the column {name}. --gene_column names another.")
        return genes

    def _resolve(self, labels: list[str]) -> list[str]:
        """Translate each label through the tables of names and aliases. An unknown label stays as it is."""
        # Mouse symbols keep their case, because in capitals most of them would match human genes.
        spell = str if _are_mouse_symbols(labels) else str.upper
        known, listed = self.known or (), set(labels)

        def find(label: str) -> str | None:
            gene = label if label in known else unversioned(label)
            if gene not in known:
                gene = self._names.get(gene) or self._names.get(spell(gene), gene)
            gene = self._aliases.get(gene) or self._aliases.get(spell(gene), gene)
            return gene if gene != label or gene in known else None

        def find_repeated(label: str) -> str | None:
            first = _REPEAT_MARK.sub("", label)
            return find(first) if first != label and first in listed else None

        return [find(label) or find_repeated(label) or label for label in labels]

    def _count_known(self, genes: list[str]) -> int:
        return len(set(genes).intersection(self._names.values() if self.known is None else self.known))

    def _are_enough(self, genes: list[str]) -> bool:
        listed = sum(map(bool, genes))
        return self._count_known(genes) >= max(1, _MIN_MATCHED_SHARE * min(listed, len(self.known or ())))

    def _too_few_message(self, path: Path, column: str, labels: list[str], genes: list[str]) -> str:
        """Return the error message for a file in which too few genes match, with the likeliest fix."""
        labels, known = list(filter(None, labels)), list(self.known or ())
        if _are_mouse_symbols(labels) or are_ensembl(labels) == are_ensembl(known):
            advice = "For another species, leave the dictionaries out, and a vocabulary is fitted to the cells."
        elif are_ensembl(known) and not self._names:
            advice = "For symbols, give a table of their ids with --gene_names, such as gene_name_id_dict.pkl."
        else:
            advice = "Name the column of ids with --gene_column, or give a table for these names with --gene_names."
        matched = self._count_known(genes)
        return (
            f"{path}: only {matched:,} of its {len(labels):,} genes ({matched / max(1, len(labels)):.1%}) are in the "
            f"vocabulary. Its column {column} has {', '.join(labels[:2])}, but the vocabulary has "
            f"{', '.join(known[:2])}. {advice}"
        )


def check_overlap(path: Path, genes: set[str], earlier: set[str]) -> None:
    """Require a file to share genes with the files before it.

    Files that name their genes in different ways would otherwise be fitted two unrelated sets of tokens.
    """
    shared = genes & earlier
    if len(shared) < _MIN_MATCHED_SHARE * min(len(genes), len(earlier)):
        raise InputError(
            f"{path}: only {len(shared):,} of its {len(genes):,} genes are in the files before it. It has "
            f"{min(genes - shared)}, and they have {min(earlier - shared)}. Map symbols to ids with --gene_names."
        )


def unversioned(label: str) -> str:
    """Return the bare Ensembl id in `label`, or the label itself if it has none."""
    match = _ENSEMBL.fullmatch(label)
    return match[1].upper() if match else label


def _sample(labels: Sequence[str]) -> list[str]:
    """Return up to 500 evenly spaced labels that are not empty."""
    named = list(filter(None, labels))
    return named[:: 1 + len(named) // 500]


def are_ensembl(labels: Sequence[str]) -> bool:
    sample = _sample(labels)
    return 2 * sum(bool(_ENSEMBL.fullmatch(label)) for label in sample) > len(sample)


def _are_numbers(labels: Sequence[str]) -> bool:
    return all(map(str.isdecimal, _sample(labels)))


def _are_mouse_symbols(labels: Sequence[str]) -> bool:
    """Whether most labels are capitalised like mouse symbols (Actb) rather than human ones (ACTB)."""
    sample = _sample(labels)
    return 2 * sum(label[0].isupper() and label[1:].islower() for label in sample) > len(sample)


def read_names(source: DictionarySource | None, argument: str, known: Collection[str]) -> dict[str, str]:
    """Read name -> id from a dictionary or a text table. Of several ids for a name, the first known one is kept."""
    if source is None:
        return {}
    path = None if isinstance(source, Mapping) else Path(source).expanduser()
    if path is None or is_pickle(path) or ".json" in path.suffixes:
        dictionary, place = read_dictionary(source, argument)
        rows = [list(pair) for pair in dictionary.items() if all(isinstance(text, str) for text in pair)]
    else:
        check_file(path, LARGEST_DICTIONARY, "a table of genes", most_lines=MOST_GENES)
        rows, place = [row for row in read_gene_table(path) if len(row) > 1], str(path)
    if not rows:
        raise InputError(f"{place}: holds no pairs of a name and a gene id. Give a dictionary, or a table of the two.")
    name_field, id_field = _name_and_id_fields(rows)
    names: dict[str, str] = {}
    for row in rows:
        if len(row) > max(name_field, id_field) and row[name_field] and row[id_field]:
            name, gene = unversioned(row[name_field]), unversioned(row[id_field])
            if name not in names or (names[name] not in known and gene in known):
                names[name] = gene
    return {name.upper(): gene for name, gene in names.items()} | names


def _name_and_id_fields(rows: list[list[str]]) -> tuple[int, int]:
    """Return the indices of a table's column of names and its column of ids.

    The ids are the first column of Ensembl ids. If that does not decide it, names come first and ids second.
    """
    fields = range(max(map(len, rows)))
    columns = [[row[field] for row in rows if len(row) > field] for field in fields]
    ids = [field for field in fields if are_ensembl(columns[field][1:] or columns[field])]
    others = [field for field in fields if field not in ids and not _are_numbers(columns[field][1:] or columns[field])]
    if not ids or not others:
        return 0, 1
    headed = (field for heading in _NAME_HEADINGS for field in others if heading.search(columns[field][0]))
    return next(headed, others[0]), ids[0]
