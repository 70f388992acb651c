"""Makes tokenized datasets of ranked genes, from files of raw counts or from simulated ones.

Every file is checked first. If the gene medians must be fitted, that takes one pass over the counts. Ranking the cells
takes another. Memory does not grow with the number of cells.
"""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells.corpus import CellAttributes, CellCorpus
from hf_pretrain.data.cells.count_file import as_entries
from hf_pretrain.data.cells.inputs import find_count_files
from hf_pretrain.data.cells.ranking import TARGET_SUM, GeneMedians, Ranker
from hf_pretrain.data.cells.report import TokenizingReport
from hf_pretrain.data.cells.tokenized import DATASET_FILES, is_tokenized, write_dataset
from hf_pretrain.data.cells.vocabulary import MEDIANS_FILE, DictionarySource, GeneVocabulary, is_special, number_tokens
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.count_options import FILTER_PASS, CountOptions
from hf_pretrain.files.finding import PathLike
from hf_pretrain.files.run_files import stale_files
from hf_pretrain.files.writing import check_destination, move_into_place, read_json_object, staging_for

_REPORT_FILE = "tokenizing.json"
_FORMAT_VERSION = 1
_V1_LENGTH, _V2_LENGTH = 2048, 4096

# The simulated cells.
_SIMULATED_GENE = "SIM{:04}"
CELLS, GENES, TYPES = 2000, 600, 6
_MARKERS, _MARKER_GAIN = 40, 8  # Marker genes of each type, and the factor by which it raises their expression.
_MEDIAN_DEPTH, _DISPERSION = 250, 0.3  # Total count of a typical cell, and the negative binomial's dispersion.


def tokenize_cells(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    vocabulary: GeneVocabulary | PathLike | None = None,
    max_length: int | None = None,
    attributes: Iterable[str] | Mapping[str, str] = (),
    layer: str | None = None,
    gene_names: DictionarySource | None = None,
    gene_aliases: DictionarySource | None = None,
    gene_column: str | None = None,
    filter_column: str | None = FILTER_PASS,
    fractional_counts: bool = False,
    cls_and_eos: bool = False,
    overwrite: bool = False,
) -> TokenizingReport:
    """Write a `load_from_disk` folder of `input_ids`, `length`, `cell_name` and `attributes`, in input order.

    `vocabulary` may be a saved model's or dataset's folder, whose length is then the default. Without one, a vocabulary
    is fitted to the cells, in V2's style with `cls_and_eos`. Missing medians are fitted too. `attributes` may map names
    to new names. The other arguments are the flags of `hf-pretrain tokenize-cells`.
    """
    output = Path(output).expanduser()
    _check_output(output, overwrite)
    vocabulary, max_length = _vocabulary_and_length(vocabulary, max_length, cls_and_eos)
    paths = find_count_files(inputs)
    columns = CellAttributes(attributes, paths)
    tables: dict[str, Any] = {"gene_names": gene_names, "gene_aliases": gene_aliases}  # These may also be dicts.
    options = CountOptions(layer, fractional_counts, gene_column, filter_column=filter_column, **tables)

    with staging_for(output) as staged:
        cells = CellCorpus(paths, options, _genes_of(vocabulary) if vocabulary else None, scratch=staged.parent)
        cells.check(columns)
        if vocabulary is None or vocabulary.medians is None:
            vocabulary = _fit_vocabulary(cells, vocabulary, cls_and_eos)
        with contextlib.closing(cells.rank("Tokenizing", Ranker(vocabulary, max_length))) as blocks:
            batches = (pa.record_batch(ranked.columns() | columns.read(file, ranked.cells)) for file, ranked in blocks)
            write_dataset(batches, staged)
        vocabulary.save(staged)
        saved = {"format_version": _FORMAT_VERSION, **dataclasses.asdict(cells.report)}
        (staged / _REPORT_FILE).write_text(json.dumps(saved, indent=2), encoding="utf-8")
        if not overwrite and is_tokenized(output):
            raise InputError(f"{output}: another run has written it meanwhile. Use another name, or --overwrite.")
        move_into_place(staged, output, stale=DATASET_FILES, replaces=["tokenizer"])
    return cells.report


def write_simulated_cells(folder: Path, cls_and_eos: bool = False) -> None:
    """Write a small simulated dataset with the attribute `cell_type`, so that a recipe can run without data.

    The cells and their vocabulary are always the same. `cls_and_eos` puts V2's `<cls>` and `<eos>` around each cell.
    """
    counts, types, _ = _simulate_counts(np.random.default_rng(0))
    per_10k = np.where(counts > 0, counts / counts.sum(1, keepdims=True) * TARGET_SUM, np.nan)
    medians = {
        _SIMULATED_GENE.format(gene): median for gene, median in enumerate(np.nanmedian(per_10k, axis=0).tolist())
    }
    vocabulary = GeneVocabulary.load(number_tokens(medians, cls_and_eos), medians)

    cells, genes = counts.nonzero()
    token_ids = genes + len(vocabulary.special_ids)  # The special tokens come first.
    entries = as_entries(cells, token_ids, counts[cells, genes], (CELLS, len(vocabulary)))
    ranked = Ranker(vocabulary, len(vocabulary)).rank(entries)
    columns = ranked.columns() | {
        "cell_name": [f"simulated-{cell}" for cell in ranked.cells],
        "cell_type": [f"simulated type {number + 1}" for number in types[ranked.cells]],
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_dataset([pa.record_batch(columns)], folder)
    vocabulary.save(folder)


def simulated_gene_classes() -> dict[str, list[str]]:
    """Return two classes of the simulated genes: those that mark only the first cell type, and only the second."""
    is_marker = _simulate_counts(np.random.default_rng(0))[2]
    own = [np.flatnonzero(is_marker[number] & (is_marker.sum(0) == 1)) for number in range(2)]
    return {f"marker of type {number}": [*map(_SIMULATED_GENE.format, genes)] for number, genes in enumerate(own, 1)}


def check_max_length(max_length: int, cls_and_eos: bool) -> None:
    """Require room for at least one gene in a cell."""
    minimum = 3 if cls_and_eos else 1
    if max_length < minimum:
        raise InputError(f"--max_length {max_length}: leaves no room for a gene. Give {minimum} or more.")


def _check_output(output: Path, overwrite: bool) -> None:
    """Refuse an output folder whose files belong to a model or to the user. Only a dataset may be overwritten."""
    check_destination(output, is_file=False, overwrite=overwrite)
    if is_tokenized(output) or (output / _REPORT_FILE).is_file():
        return
    patterns = (*DATASET_FILES, MEDIANS_FILE, "dataset_dict.json")
    found = [file for pattern in patterns for file in output.glob(pattern)] + [*stale_files(output, ["tokenizer"])]
    if found:
        raise InputError(f"{output}: holds {found[0].name}, but no tokenized dataset to replace. Choose another name.")


def _vocabulary_and_length(
    vocabulary: GeneVocabulary | PathLike | None, max_length: int | None, cls_and_eos: bool
) -> tuple[GeneVocabulary | None, int]:
    """Load the vocabulary if it is a folder, and choose the default `max_length` that goes with it."""
    if vocabulary is not None and not isinstance(vocabulary, GeneVocabulary):
        folder = Path(vocabulary).expanduser()
        vocabulary = GeneVocabulary.from_folder(folder)
        if vocabulary is None:
            advice = "Give files with --token_dictionary and --gene_medians."
            raise InputError(f"{folder}: not a folder with a gene vocabulary. {advice}")
        for name, key in [("config.json", "max_position_embeddings"), (_REPORT_FILE, "max_length")]:
            if max_length is None and (folder / name).is_file():
                max_length = read_json_object(folder / name).get(key)
    if vocabulary is not None:
        if cls_and_eos and vocabulary.cls_id is None:
            raise InputError("--cls_and_eos: the given vocabulary has no <cls>. Leave one of the two out.")
        cls_and_eos = vocabulary.cls_id is not None
    if max_length is None:
        max_length = _V2_LENGTH if cls_and_eos else _V1_LENGTH
    check_max_length(max_length, cls_and_eos)
    return vocabulary, max_length


def _genes_of(vocabulary: GeneVocabulary) -> dict[str, int]:
    """Return the vocabulary's genes, and give a notice if some or all of their medians are missing."""
    genes = {gene: token for gene, token in vocabulary.token_ids.items() if not is_special(gene)}
    if vocabulary.medians is None:
        notify_once(
            "No gene medians were given, so they are fitted to these cells. A pretrained model needs its own: "
            "give them with --gene_medians."
        )
    elif lacking := len(genes.keys() - vocabulary.medians.keys()):
        notify_once(
            f"{lacking:,} of the vocabulary's {len(genes):,} genes have no median, and are left out of every cell."
        )
    return genes


def _fit_vocabulary(cells: CellCorpus, given: GeneVocabulary | None, cls_and_eos: bool) -> GeneVocabulary:
    """Fit the gene medians, and also the token ids unless `given` has them.

    A gene's median is that of its counts per 10,000, over the cells where it is detected.
    """
    numbers = {gene: number for number, gene in enumerate(sorted(itertools.filterfalse(is_special, cells.genes)))}
    estimate, report = GeneMedians(len(numbers)), TokenizingReport()
    with contextlib.closing(cells.read("Fitting medians", numbers, report)) as blocks:
        for _, entries, totals in blocks:
            estimate.add(entries["gene"], entries["count"] / totals * TARGET_SUM)
    medians = {gene: median for gene, median in zip(numbers, estimate.result().tolist(), strict=True) if median > 0}
    token_ids = given.token_ids if given else number_tokens(medians, cls_and_eos)
    report.require_cells(len(medians.keys() & token_ids.keys()))
    return GeneVocabulary.load(token_ids, medians)


def _simulate_counts(generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw negative binomial counts, with a different sequencing depth for each cell.

    Returns:
        The counts as (cells, genes), each cell's type as (cells,), and the marker genes as a boolean (types, genes).
    """
    rates = np.tile(generator.lognormal(size=GENES), (TYPES, 1))
    is_marker = np.zeros(rates.shape, bool)
    for markers in is_marker:
        markers[generator.choice(GENES, _MARKERS, replace=False)] = True
    rates[is_marker] *= _MARKER_GAIN
    types = generator.choice(TYPES, CELLS, p=generator.dirichlet([5] * TYPES))
    depths = _MEDIAN_DEPTH * generator.lognormal(sigma=0.2, size=(CELLS, 1))
    means = depths * (rates / rates.sum(1, keepdims=True))[types]
    # A Poisson distribution with a gamma-distributed rate is a negative binomial.
    return generator.poisson(generator.gamma(1 / _DISPERSION, means * _DISPERSION)), types, is_marker
