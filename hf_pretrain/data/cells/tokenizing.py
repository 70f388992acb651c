"""From files of raw counts to a dataset of ranked genes, in flat memory.

Every file is checked first. One pass then ranks the cells, after another for the medians if they must be fitted.
"""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells.attributes import FILTER_PASS, CellAttributes
from hf_pretrain.data.cells.corpus import CellCorpus
from hf_pretrain.data.cells.dictionary_files import DictionarySource, read_dictionary
from hf_pretrain.data.cells.gene_matching import GeneMatcher
from hf_pretrain.data.cells.inputs import PathLike, find_count_files
from hf_pretrain.data.cells.medians import GeneMedians
from hf_pretrain.data.cells.ranking import Ranker
from hf_pretrain.data.cells.report import TokenizingReport, count_cells, count_genes
from hf_pretrain.data.cells.tokenized import DATASET_FILES, is_tokenized, write_dataset
from hf_pretrain.data.cells.vocabulary import CLS, EOS, MASK, MEDIANS_FILE, PAD, GeneVocabulary, is_special
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.run_files import STALE_TOKENIZER_FILES
from hf_pretrain.files.writing import check_destination, move_into_place, staging_for

__all__ = ["TokenizingReport", "is_tokenized", "tokenize_cells"]

_REPORT_FILE = "tokenizing.json"
_FORMAT_VERSION = 1
_TARGET_SUM = 10_000
_V1_LENGTH, _V2_LENGTH = 2048, 4096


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
    matcher = GeneMatcher(_genes_of(vocabulary) if vocabulary else None, gene_names, gene_aliases, gene_column)
    report = TokenizingReport(files=len(paths), max_length=max_length)

    with staging_for(output) as staged:
        cells = CellCorpus(paths, layer, filter_column, fractional_counts, matcher, scratch=staged.parent)
        genes = cells.check(columns, report)
        if vocabulary is None or vocabulary.medians is None:
            vocabulary = _fit(cells, genes, vocabulary, cls_and_eos)
        ranker = Ranker(vocabulary, max_length)
        count_genes(report, genes, ranker.token_ids)
        with contextlib.closing(_batches(cells, ranker, columns, report)) as batches:
            write_dataset(batches, staged)
        if not report.cells:
            raise InputError(_nothing_left(report))
        vocabulary.save(staged)
        saved = {"format_version": _FORMAT_VERSION, **dataclasses.asdict(report)}
        (staged / _REPORT_FILE).write_text(json.dumps(saved, indent=2), encoding="utf-8")
        if not overwrite and is_tokenized(output):
            raise InputError(
                f"{output}: another run has written it meanwhile. Choose another name, or pass --overwrite."
            )
        move_into_place(staged, output, stale=(*DATASET_FILES, *STALE_TOKENIZER_FILES))
    return report


def _check_output(output: Path, overwrite: bool) -> None:
    """Overwriting replaces a dataset. It never takes the tokenizer from a model, or a user's own dictionaries."""
    check_destination(output, is_file=False, overwrite=overwrite)
    if is_tokenized(output) or (output / _REPORT_FILE).is_file():
        return
    patterns = (*DATASET_FILES, *STALE_TOKENIZER_FILES, MEDIANS_FILE, "dataset_dict.json")
    if found := next((file for pattern in patterns for file in output.glob(pattern)), None):
        raise InputError(f"{output}: holds {found.name}, but no tokenised dataset to replace. Choose another name.")


def _vocabulary_and_length(
    vocabulary: GeneVocabulary | PathLike | None, max_length: int | None, cls_and_eos: bool
) -> tuple[GeneVocabulary | None, int]:
    if vocabulary is not None and not isinstance(vocabulary, GeneVocabulary):
        folder = Path(vocabulary).expanduser()
        if (vocabulary := GeneVocabulary.from_folder(folder)) is None:
            raise InputError(
                f"{folder}: not a folder with a gene vocabulary. Give files with --token_dictionary and --gene_medians."
            )
        for name, key in [("config.json", "max_position_embeddings"), (_REPORT_FILE, "max_length")]:
            if max_length is None and (folder / name).is_file():
                max_length = read_dictionary(folder / name, name)[0].get(key)
    if vocabulary is not None:
        if cls_and_eos and vocabulary.cls_id is None:
            raise InputError(f"--cls_and_eos: the given vocabulary has no {CLS}. Leave one of the two out.")
        cls_and_eos = vocabulary.cls_id is not None
    if max_length is None:
        max_length = _V2_LENGTH if cls_and_eos else _V1_LENGTH
    if max_length < (least := 3 if cls_and_eos else 1):
        raise InputError(f"--max_length {max_length}: leaves no room for a gene. Give {least} or more.")
    return vocabulary, max_length


def _genes_of(vocabulary: GeneVocabulary) -> dict[str, int]:
    """Those that can be ranked, once the medians are known."""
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


def _fit(cells: CellCorpus, genes: set[str], given: GeneVocabulary | None, cls_and_eos: bool) -> GeneVocabulary:
    """A gene's median is that of its counts per 10,000, over the cells where it is detected."""
    specials = [PAD, MASK, CLS, EOS] if cls_and_eos else [PAD, MASK]
    numbers = {gene: number for number, gene in enumerate(sorted(itertools.filterfalse(is_special, genes)))}
    estimate, report = GeneMedians(len(numbers)), TokenizingReport()
    with contextlib.closing(cells.read("Fitting medians", numbers, report)) as blocks:
        for _, entries, totals in blocks:
            estimate.add(entries["gene"], entries["count"] / totals * _TARGET_SUM)
    medians = {gene: median for gene, median in zip(numbers, estimate.result().tolist(), strict=True) if median > 0}
    token_ids = given.token_ids if given else {token: number for number, token in enumerate([*specials, *medians])}
    if not medians.keys() & token_ids.keys():
        raise InputError(_nothing_left(report))
    return GeneVocabulary.load(token_ids, medians)


def _batches(
    cells: CellCorpus, ranker: Ranker, columns: CellAttributes, report: TokenizingReport
) -> Generator[pa.RecordBatch, None, None]:
    with contextlib.closing(cells.read("Tokenising", ranker.token_ids, report)) as blocks:
        for file, entries, _ in blocks:
            ranked = ranker.rank(entries)
            count_cells(report, ranked)
            input_ids = pa.ListArray.from_arrays(ranked.offsets.astype(np.int32), ranked.tokens)
            lengths = np.diff(ranked.offsets)
            yield pa.record_batch({"input_ids": input_ids, "length": lengths, **columns.read(file, ranked.cells)})


def _nothing_left(report: TokenizingReport) -> str:
    return (
        f"No cell is left: {report.filtered_cells:,} failed the filter column, and {report.empty_cells:,} have no "
        "count for a known gene. Check the inputs, or pass --no_filter."
    )
