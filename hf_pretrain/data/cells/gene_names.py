"""Finds the vocabulary's genes by the ids and symbols that users give, and gives each gene's symbol back."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from hf_pretrain.data.cells.gene_matching import GeneMatcher, are_ensembl, read_names, unversioned
from hf_pretrain.data.cells.inputs import open_counts
from hf_pretrain.data.cells.vocabulary import GeneVocabulary, is_special
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.count_options import CountOptions

_SYMBOL_HEADING = re.compile(r".*symbols?|(gene|feature)?[ _.]?names?|gene", re.IGNORECASE)
_GENE_HEADING = re.compile(r"x|((gene|ensembl|hgnc|feature|stable|symbol|name|id)s?[ _.]?)+", re.IGNORECASE)
# What a spreadsheet makes of symbols such as MARCH1 and SEPT2.
_DATE = re.compile(r"\d+[-. ]+(mar|sep|oct|dec)\w*|(mar|sep|oct|dec)\w*[-. ]+\d+|\d+[-/.]\d+[-/.]\d+.*", re.IGNORECASE)


class GeneNames:
    """Translates between a vocabulary's gene ids and their symbols.

    Args:
        options: Name the tables of symbols and aliases, and say how to read `count_files`.
        count_files: Files of counts. Where they list symbols beside their ids, no table is needed.
    """

    def __init__(
        self, vocabulary: GeneVocabulary, options: CountOptions | None = None, count_files: Iterable[Path] = ()
    ) -> None:
        options = options or CountOptions()
        self._known = dict.fromkeys(gene for gene in vocabulary.token_ids if not is_special(gene))
        aliases = read_names(options.gene_aliases, "gene_aliases", self._known)
        table = read_names(options.gene_names, "gene_names", self._known)
        self._genes: dict[str, list[str]] = {}
        self._symbols: dict[str, str] = {}
        for symbol, gene in [*table.items(), *self._listed_in(count_files, options)]:
            if (gene := aliases.get(gene, gene)) in self._known:
                if gene not in self._genes.setdefault(symbol, []):
                    self._genes[symbol].append(gene)
                if self._symbols.get(gene, symbol.upper()) == symbol.upper():  # A table has C1orf112 in capitals too.
                    self._symbols[gene] = symbol
        self._genes = {alias: [gene] for alias, gene in aliases.items() if gene in self._known} | self._genes
        self._by_capitals = {name.upper(): name for name in (*self._genes, *self._known)}
        self._are_ids = are_ensembl(list(self._known))

    def _listed_in(self, paths: Iterable[Path], options: CountOptions) -> Iterator[tuple[str, str]]:
        """Yield the symbol and the gene of each column of the files of counts."""
        matcher, last = None, None
        for path in paths:
            matcher = matcher or GeneMatcher(self._known, options)
            with open_counts(path, options.layer, options.fractional_counts) as file:
                if file.gene_labels != last:  # The files of a study mostly share their genes.
                    last = file.gene_labels
                    yield from (
                        pair for pair in zip(_symbols_among(last), matcher.match(file), strict=False) if pair[0]
                    )

    def find(self, label: str) -> str | None:
        """Return the vocabulary's gene for an id with or without a version, a symbol or an alias, in any case."""
        name = self._spelling(label)
        if name in self._known:
            return name
        first, *others = self._genes.get(name, [None])
        if others:
            notify_once(f"{name} is taken for {first}, and is also the symbol of {others[0]}. Give the id to choose.")
        return first

    def knows(self, label: str) -> bool:
        return bool(self._spelling(label))

    def _spelling(self, label: str) -> str:
        """Return the label as the vocabulary or a table has it, or ""."""
        if (name := label.strip()) in self._known or name in self._genes:
            return name
        return self._by_capitals.get(unversioned(name).upper(), "")

    def require(self, labels: Iterable[str], place: object) -> list[str]:
        """Return the gene of each label, in order and without repeats. An unknown one is an error at `place`."""
        genes = {label: self.find(label) for label in labels}
        if unknown := [label for label, gene in genes.items() if gene is None]:
            listed = ", ".join(unknown[:5]) + (f" and {len(unknown) - 5:,} more" if len(unknown) > 5 else "")
            raise InputError(f"{place}: the model's vocabulary has no gene {listed}.{self.advice(unknown)}")
        return list(dict.fromkeys(filter(None, genes.values())))

    def advice(self, unknown: list[str]) -> str:
        """Return a sentence on the likeliest reason why these labels are unknown, to append to a message, or ""."""
        if dates := [label for label in unknown if _DATE.fullmatch(label)]:
            return f" {dates[0]} looks like a symbol that a spreadsheet turned into a date. Give that gene's id."
        if not unknown or are_ensembl(unknown):
            return "" if self._are_ids else f" Its genes are named like {next(iter(self._known))}."
        if self._are_ids and not self._symbols:
            return " For symbols, give a table of their ids with --gene_names, such as gene_name_id_dict.pkl."
        return did_you_mean(unknown[0].upper(), self._genes if self._are_ids else self._known)

    def symbol(self, gene: str) -> str:
        """Return a gene's symbol, or "" if none is known. In a vocabulary of symbols it is the gene itself."""
        return self._symbols.get(gene, "" if self._are_ids else gene)


def is_gene_heading(text: str) -> bool:
    """Whether `text` is a usual heading for a column of genes, such as "Gene symbol" or "ensembl_id"."""
    return _GENE_HEADING.fullmatch(text) is not None


def _symbols_among(columns: Mapping[str, list[str]]) -> list[str]:
    """Return the column of symbols among a file's gene labels: by its heading, or else the file's index."""
    names = [*filter(_SYMBOL_HEADING.fullmatch, columns), next(iter(columns))]
    return next(([label.strip() for label in columns[name]] for name in names if not are_ensembl(columns[name])), [])
