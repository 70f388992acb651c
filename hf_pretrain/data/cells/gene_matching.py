"""Works out which gene each column of a file is: by Ensembl id with or without a version, by symbol, or by alias."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hf_pretrain.data.cells.count_file import CountFile
from hf_pretrain.data.cells.dictionary_files import DictionarySource, is_pickle, read_dictionary
from hf_pretrain.data.cells.tables import read_rows
from hf_pretrain.errors import InputError, did_you_mean, notify_once

# Around the id: Cell Ranger's genome, then a version, GENCODE's mark of a Y copy, and anndata's mark of a repeat.
_ENSEMBL = re.compile(r"(?:\w+_)?(ENS[A-Z]*GR?\d+)(?:\.\d+(?:_\d+)?)?(?:_PAR_Y)?(?:-\d+)?", re.IGNORECASE)
_REPEAT_MARK = re.compile(r"[-.]\d+$")  # As anndata and R make names unique.
_NO_ID = {"nan", "none", "null", "na", "n/a", "<na>"}
_NAME_HEADINGS = [re.compile(heading, re.IGNORECASE) for heading in ("symbol", "gene.?name", "name")]
_USUAL_ID_COLUMNS = ("ensembl_id", "gene_ids", "gene_id", "ensembl_ids", "feature_id", "accession", "id", "genes")
_LEAST_SHARE = 0.25
"""Of the file's genes or the vocabulary's, whichever are fewer. A full annotation has three times V2's genes."""


class GeneMatcher:
    """With `known` as None a vocabulary is still to be made, and every gene is welcome."""

    def __init__(
        self,
        known: Collection[str] | None,
        gene_names: DictionarySource | None = None,
        gene_aliases: DictionarySource | None = None,
        gene_column: str | None = None,
    ) -> None:
        self.known = known
        self._names = _read_names(gene_names, "gene_names", known or ())
        self._aliases = _read_names(gene_aliases, "gene_aliases", known or ())
        self._column = gene_column
        self._last: tuple[Mapping[str, list[str]], list[str]] | None = None

    def match(self, file: CountFile) -> list[str]:
        """The gene of each column, known or not. It is empty for one that has no name or is no gene."""
        if self._last is None or self._last[0] != file.gene_labels:  # The files of a study mostly share their genes.
            self._last = file.gene_labels, self._match(file)
        return self._last[1]

    def _match(self, file: CountFile) -> list[str]:
        is_gene = file.is_gene().tolist()
        columns = {
            name: [
                label.strip() if wanted else "" for label, wanted in zip(file.gene_labels[name], is_gene, strict=True)
            ]
            for name in self._candidates(file)
        }
        genes: dict[str, list[str]] = {}
        id_columns = [name for name in columns if _are_ensembl(columns[name])]
        for name in id_columns:  # An id says more than a symbol, even where more symbols are known.
            genes[name] = self._resolve(["" if label.lower() in _NO_ID else label for label in columns[name]])
            if self.known is None or self._are_enough(genes[name]):
                return self._chosen(file, name, genes[name])
        if self.known is None and not self._names:
            name = min(columns, key=lambda name: (_are_numbers(columns[name]), name.lower() not in _USUAL_ID_COLUMNS))
            return self._chosen(file, name, self._resolve(columns[name]))
        genes |= {name: self._resolve(labels) for name, labels in columns.items() if name not in genes}
        best = max(genes, key=lambda name: self._count_known(genes[name]))
        if self.known is not None and not self._are_enough(genes[best]):
            raise InputError(self._too_few(file.path, best, columns[best], genes[best]))
        return self._chosen(file, best, genes[best])

    def _candidates(self, file: CountFile) -> list[str]:
        names = list(file.gene_labels)
        if self._column is None:
            return sorted(names, key=lambda name: name != "ensembl_id")  # Geneformer's own column outranks the index.
        if self._column not in names:
            hint = did_you_mean(self._column, names)
            raise InputError(f"{file.path}: its genes have no column {self._column}, only {', '.join(names)}.{hint}")
        return [self._column]

    def _chosen(self, file: CountFile, name: str, genes: list[str]) -> list[str]:
        if name not in (self._column, next(iter(file.gene_labels))) and name.lower() not in _USUAL_ID_COLUMNS:
            notify_once(f"Genes are identified by the column {name}. --gene_column names another.")
        return genes

    def _resolve(self, labels: list[str]) -> list[str]:
        # In capitals most mouse symbols would pass for human ones.
        spell = str if _are_mouse_symbols(labels) else str.upper
        known, listed = self.known or (), set(labels)

        def find(label: str) -> str | None:
            gene = label if label in known else _unversioned(label)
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
        return self._count_known(genes) >= max(1, _LEAST_SHARE * min(listed, len(self.known or ())))

    def _too_few(self, path: Path, column: str, labels: list[str], genes: list[str]) -> str:
        labels, known = list(filter(None, labels)), list(self.known or ())
        if _are_mouse_symbols(labels) or _are_ensembl(labels) == _are_ensembl(known):
            cure = "For another species, leave the dictionaries out, and a vocabulary is fitted to the cells."
        elif _are_ensembl(known) and not self._names:
            cure = "For symbols, give a table of their ids with --gene_names, such as gene_name_id_dict.pkl."
        else:
            cure = "Name the column of ids with --gene_column, or give a table for these names with --gene_names."
        matched = self._count_known(genes)
        return (
            f"{path}: only {matched:,} of its {len(labels):,} genes ({matched / max(1, len(labels)):.1%}) are in the "
            f"vocabulary. Its column {column} has {', '.join(labels[:2])}, but the vocabulary has "
            f"{', '.join(known[:2])}. {cure}"
        )


def check_overlap(path: Path, genes: set[str], earlier: set[str]) -> None:
    """Files that name their genes in different ways would be fitted two unrelated vocabularies in one."""
    if len(shared := genes & earlier) < _LEAST_SHARE * min(len(genes), len(earlier)):
        raise InputError(
            f"{path}: only {len(shared):,} of its {len(genes):,} genes are in the files before it. It has "
            f"{min(genes - shared)}, and they have {min(earlier - shared)}. Map symbols to ids with --gene_names."
        )


def _unversioned(label: str) -> str:
    return match[1].upper() if (match := _ENSEMBL.fullmatch(label)) else label


def _sample(labels: Sequence[str]) -> list[str]:
    named = list(filter(None, labels))
    return named[:: 1 + len(named) // 500]


def _are_ensembl(labels: Sequence[str]) -> bool:
    sample = _sample(labels)
    return 2 * sum(bool(_ENSEMBL.fullmatch(label)) for label in sample) > len(sample)


def _are_numbers(labels: Sequence[str]) -> bool:
    return all(map(str.isdecimal, _sample(labels)))


def _are_mouse_symbols(labels: Sequence[str]) -> bool:
    sample = _sample(labels)
    return 2 * sum(label[0].isupper() and label[1:].islower() for label in sample) > len(sample)


def _read_names(source: DictionarySource | None, argument: str, known: Collection[str]) -> dict[str, str]:
    """Name -> id, from a dictionary or a text table. Of several ids for one name, the first known one is kept."""
    if source is None:
        return {}
    if isinstance(source, Mapping) or is_pickle(path := Path(source).expanduser()) or ".json" in path.suffixes:
        dictionary, place = read_dictionary(source, argument)
        rows = [list(pair) for pair in dictionary.items() if all(isinstance(text, str) for text in pair)]
    else:
        rows, place = [row for row in read_rows(path) if len(row) > 1], str(path)
    if not rows:
        raise InputError(f"{place}: holds no pairs of a name and a gene id. Give a dictionary, or a table of the two.")
    name_field, id_field = _name_and_id_fields(rows)
    names: dict[str, str] = {}
    for row in rows:
        if len(row) > max(name_field, id_field) and row[name_field] and row[id_field]:
            name, gene = _unversioned(row[name_field]), _unversioned(row[id_field])
            if name not in names or (names[name] not in known and gene in known):
                names[name] = gene
    return {name.upper(): gene for name, gene in names.items()} | names


def _name_and_id_fields(rows: list[list[str]]) -> tuple[int, int]:
    """The ids are the first column of Ensembl ids. Where that tells nothing, names come first and ids second."""
    fields = range(max(map(len, rows)))
    columns = [[row[field] for row in rows if len(row) > field] for field in fields]
    ids = [field for field in fields if _are_ensembl(columns[field][1:] or columns[field])]
    others = [field for field in fields if field not in ids and not _are_numbers(columns[field][1:] or columns[field])]
    if not ids or not others:
        return 0, 1
    headed = (field for heading in _NAME_HEADINGS for field in others if heading.search(columns[field][0]))
    return next(headed, others[0]), ids[0]
