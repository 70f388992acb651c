"""Reads and writes tokenized datasets: folders of ranked genes in the format of `datasets.load_from_disk`."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, DatasetInfo, Features
from datasets.fingerprint import generate_random_fingerprint
from datasets.table import InMemoryTable

from hf_pretrain.data.cells.checks import cell_lengths, check_first_cells, table_rows
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.count_options import CountOptions
from hf_pretrain.files.writing import read_json

SHARD_BYTES = 500_000_000
DATASET_FILES = ("data-*.arrow", "cache-*.arrow", "state.json", "dataset_info.json")
_CELLS_AT_ONCE = 4096


class TokenizedCells(NamedTuple):
    """A tokenized dataset, its vocabulary, and a fingerprint of its contents."""

    dataset: Dataset
    vocabulary: GeneVocabulary
    digest: str


def tokenized_folder(inputs: Sequence[str], options: CountOptions, *, names_genes: bool = False) -> Path | None:
    """Return the tokenized dataset that `inputs` name, or None if they are files of counts.

    `options` apply only to counts, so a notice lists any that were set along with a dataset. With
    `names_genes`, the caller also looks genes up in the tables of symbols and aliases, so those are not listed.
    """
    for path in (Path(name).expanduser() for name in inputs):
        splits = sorted(filter(is_tokenized, path.iterdir())) if (path / "dataset_dict.json").is_file() else []
        if splits:
            raise InputError(f"{path}: holds several datasets. Give one of them, such as {splits[-1]}.")
        if is_tokenized(path):
            if len(inputs) > 1:
                raise InputError(f"{path}: a tokenized dataset must be the only input. Tokenize all files in one call.")
            defaults = CountOptions().as_keywords()
            given = [name for name, value in options.as_keywords().items() if value != defaults[name]]
            if ignored := [name for name in given if not (names_genes and name in ("gene_names", "gene_aliases"))]:
                notify_once(f"{path} is already tokenized, so these are ignored: {', '.join(ignored)}.")
            return path
    return None


def open_tokenized(folder: Path, vocabulary: GeneVocabulary | None, is_explicit: bool = True) -> TokenizedCells:
    """Load a tokenized dataset, and check that its ids follow the vocabulary.

    Args:
        vocabulary: The one that the ids must follow. With None, the one saved in the folder is used.
        is_explicit: Whether the user named that vocabulary, rather than only a model that has it.
    """
    try:
        dataset = Dataset.load_from_disk(str(folder)).with_format(None)
        digest = json.loads((folder / "state.json").read_bytes())["_fingerprint"]
    except (OSError, ValueError, KeyError, IndexError, RecursionError) as error:
        raise InputError(f"{folder}: cannot be read as a dataset ({error}). Copy or tokenize it again.") from error
    if not len(dataset):
        raise InputError(f"{folder}: holds no cells.")

    saved = GeneVocabulary.from_folder(folder)
    if saved is not None and vocabulary is not None:
        if saved.digest != vocabulary.digest:
            raise InputError(
                f"{folder}: was tokenized with another vocabulary ({len(saved):,} tokens, not {len(vocabulary):,}). "
                "Give the counts, or tokenize them again with --vocabulary MODEL."
            )
        if saved.medians and vocabulary.medians and saved.medians != vocabulary.medians:
            notify_once(f"{folder}: its genes were ranked by other medians than those given or saved with the model.")
    vocabulary = saved or vocabulary
    if vocabulary is None:
        raise InputError(f"{folder}: does not say which gene each id stands for. Give its --token_dictionary.")
    check_first_cells(dataset, vocabulary, str(folder))
    if saved is None and not is_explicit:
        notify_once(f"{folder}: does not say which gene each id stands for, so its ids are taken to be the model's.")
    return TokenizedCells(dataset, vocabulary, digest)


def count_longer(dataset: Dataset, max_length: int) -> int:
    """Return the number of cells with more than `max_length` tokens."""
    return int(np.count_nonzero(cell_lengths(dataset) > max_length))


def cut_batches(dataset: Dataset, max_length: int, eos_id: int | None) -> Iterator[pa.RecordBatch]:
    """Yield the cells in order, cut to `max_length` tokens as tokenizing would have cut them."""
    for table in dataset.with_format("arrow").iter(_CELLS_AT_ONCE):
        cells = table["input_ids"].combine_chunks()
        kept = pc.list_slice(cells, 0, max_length, return_fixed_size_list=False)
        tokens, lengths = kept.flatten().to_numpy().copy(), pc.list_value_length(kept).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
        if eos_id is not None:
            was_cut = pc.list_value_length(cells).to_numpy(zero_copy_only=False) > max_length
            tokens[offsets[1:][was_cut] - 1] = eos_id
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        columns |= {"input_ids": pa.ListArray.from_arrays(offsets, tokens), "length": lengths.astype(np.int64)}
        yield pa.record_batch(columns)


def attribute_names(dataset: Dataset) -> list[str]:
    return [name for name in dataset.column_names if name not in ("input_ids", "length")]


def attribute_of(dataset: Dataset, name: str) -> pa.Array:
    """Return one column in the dataset's current order, with class numbers turned back into their names."""
    column = dataset.data.column(name)
    rows = table_rows(dataset)
    if rows is not None:
        column = column.take(rows)
    column = column.combine_chunks()
    if names := getattr(dataset.features[name], "names", None):
        return pa.array(names).take(pc.if_else(pc.less(column, 0), None, column))
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def subset(dataset: Dataset, wanted: np.ndarray) -> Dataset:
    """Return the rows where the boolean `wanted` is true. `Dataset.select` would make a Python int for each."""
    rows = table_rows(dataset)
    chosen = np.flatnonzero(wanted) if rows is None else rows[np.flatnonzero(wanted)]
    indices = InMemoryTable.from_pydict({"indices": chosen.astype(np.uint64)})
    fingerprint = generate_random_fingerprint()
    return Dataset(dataset.data, info=dataset.info.copy(), indices_table=indices, fingerprint=fingerprint)


def is_tokenized(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a saved dataset with token ids, from `tokenize_cells` or from Geneformer's own tokenizer."""
    folder = Path(path).expanduser()
    info = read_json(folder / "dataset_info.json")
    features = info.get("features") if isinstance(info, dict) else None
    return isinstance(features, dict) and "input_ids" in features and (folder / "state.json").is_file()


def write_dataset(batches: Iterable[pa.RecordBatch], folder: Path) -> None:
    """Write a folder for `load_from_disk` batch by batch, or nothing if there are no batches.

    `Dataset.save_to_disk` would need the complete dataset first.
    """
    batches, digest = iter(batches), hashlib.sha256()
    shards: list[Path] = []
    for first in batches:  # Each turn writes one shard, and its inner loop advances the same iterator.
        shards.append(folder / f"{len(shards)}.arrow")
        with shards[-1].open("wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
            for batch in _one_shard(itertools.chain([first], batches)):
                writer.write_batch(batch)
                digest.update(batch.serialize())
    if not shards:
        return
    digest.update(first.schema.serialize())
    names = [f"data-{index:05}-of-{len(shards):05}.arrow" for index in range(len(shards))]
    for shard, name in zip(shards, names, strict=True):
        shard.rename(folder / name)
    DatasetInfo(features=Features.from_arrow_schema(first.schema)).write_to_directory(str(folder))
    state: Any = {"_data_files": [{"filename": name} for name in names], "_fingerprint": digest.hexdigest()[:16]}
    state |= {"_format_columns": None, "_format_kwargs": {}, "_format_type": None}
    state |= {"_output_all_columns": False, "_split": None}
    (folder / "state.json").write_text(json.dumps(state, indent=2), encoding="utf-8")


def _one_shard(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield batches until they add up to `SHARD_BYTES`."""
    size = 0
    for batch in batches:
        yield batch
        size += batch.nbytes
        if size >= SHARD_BYTES:
            return
