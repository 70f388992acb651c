"""Opens a saved dataset of ranked genes, checks it against a vocabulary, and cuts its cells to a model's length."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from datasets.fingerprint import generate_random_fingerprint
from datasets.table import InMemoryTable

from hf_pretrain.data.cells.checks import cell_lengths, check_first_cells, table_rows
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.errors import InputError, notify_once

_CELLS_AT_ONCE = 4096


class TokenizedCells(NamedTuple):
    dataset: Dataset
    vocabulary: GeneVocabulary
    digest: str


def tokenized_folder(inputs: Sequence[str]) -> Path | None:
    """The one tokenised dataset that `inputs` name, or None if they are counts."""
    for path in (Path(name).expanduser() for name in inputs):
        if (path / "dataset_dict.json").is_file() and (splits := sorted(filter(is_tokenized, path.iterdir()))):
            raise InputError(f"{path}: holds several datasets. Give one of them, such as {splits[-1]}.")
        if is_tokenized(path):
            if len(inputs) > 1:
                raise InputError(f"{path}: a tokenised dataset must be the only input. Tokenise all files in one call.")
            return path
    return None


def open_tokenized(folder: Path, vocabulary: GeneVocabulary | None, vouched_for: bool = True) -> TokenizedCells:
    """`vocabulary` is the one that the ids must follow. With None it is the one saved in the folder.

    Args:
        vouched_for: Whether the user named that vocabulary, rather than only a model that has it.
    """
    try:
        dataset = Dataset.load_from_disk(str(folder)).with_format(None)
        digest = json.loads((folder / "state.json").read_bytes())["_fingerprint"]
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise InputError(f"{folder}: cannot be read as a dataset ({error}). Copy or tokenise it again.") from error
    if not len(dataset):
        raise InputError(f"{folder}: holds no cells.")

    saved = GeneVocabulary.from_folder(folder)
    if saved is not None and vocabulary is not None:
        if saved.digest != vocabulary.digest:
            raise InputError(
                f"{folder}: was tokenised with another vocabulary ({len(saved):,} tokens, not {len(vocabulary):,}). "
                "Give the counts, or tokenise them again with --vocabulary MODEL."
            )
        if saved.medians and vocabulary.medians and saved.medians != vocabulary.medians:
            notify_once(f"{folder}: its genes were ranked by other medians than those given or saved with the model.")
    vocabulary = saved or vocabulary
    if vocabulary is None:
        raise InputError(f"{folder}: does not say which gene each id stands for. Give its --token_dictionary.")
    check_first_cells(dataset, vocabulary, str(folder))
    if saved is None and not vouched_for:
        notify_once(f"{folder}: does not say which gene each id stands for, so its ids are taken to be the model's.")
    return TokenizedCells(dataset, vocabulary, digest)


def count_longer(dataset: Dataset, max_length: int) -> int:
    return int(np.count_nonzero(cell_lengths(dataset) > max_length))


def cut_batches(dataset: Dataset, max_length: int, eos_id: int | None) -> Iterator[pa.RecordBatch]:
    """The cells in order, as tokenising with `max_length` would have made them."""
    for table in dataset.with_format("arrow").iter(_CELLS_AT_ONCE):
        cells = table["input_ids"].combine_chunks()
        kept = pc.list_slice(cells, 0, max_length, return_fixed_size_list=False)
        tokens, lengths = kept.flatten().to_numpy().copy(), pc.list_value_length(kept).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
        if eos_id is not None:
            tokens[offsets[1:][pc.list_value_length(cells).to_numpy(False) > max_length] - 1] = eos_id
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        columns |= {"input_ids": pa.ListArray.from_arrays(offsets, tokens), "length": lengths.astype(np.int64)}
        yield pa.record_batch(columns)


def attribute_of(dataset: Dataset, name: str) -> pa.Array:
    """A whole column, with class numbers turned back into their names."""
    column = dataset.data.column(name)
    if (rows := table_rows(dataset)) is not None:
        column = column.take(rows)
    column = column.combine_chunks()
    if names := getattr(dataset.features[name], "names", None):
        return pa.array(names).take(pc.if_else(pc.less(column, 0), None, column))
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def subset(dataset: Dataset, wanted: np.ndarray) -> Dataset:
    """The rows where `wanted` is true. `Dataset.select` would make a Python integer of each."""
    rows = table_rows(dataset)
    chosen = np.flatnonzero(wanted) if rows is None else rows[np.flatnonzero(wanted)]
    indices = InMemoryTable.from_pydict({"indices": chosen.astype(np.uint64)})
    return Dataset(
        dataset.data, info=dataset.info.copy(), indices_table=indices, fingerprint=generate_random_fingerprint()
    )


# Writes a folder for `datasets.load_from_disk` batch by batch, where `save_to_disk` needs the whole dataset first.


SHARD_BYTES = 500_000_000
DATASET_FILES = ("data-*.arrow", "cache-*.arrow", "state.json", "dataset_info.json")


def is_tokenized(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a saved dataset with token ids, from `tokenize_cells` or from Geneformer's own tokenizer."""
    folder = Path(path).expanduser()
    try:
        features = json.loads((folder / "dataset_info.json").read_bytes())["features"]
        return "input_ids" in features and (folder / "state.json").is_file()
    except (OSError, ValueError, KeyError, TypeError):
        return False


def write_dataset(batches: Iterable[pa.RecordBatch], folder: Path) -> None:
    """Writes nothing if there are no batches."""
    from datasets import DatasetInfo, Features

    batches, digest = iter(batches), hashlib.sha256()
    shards: list[Path] = []
    for first in batches:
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
    state: dict[str, object] = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": digest.hexdigest()[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    (folder / "state.json").write_text(json.dumps(state, indent=2), encoding="utf-8")


def _one_shard(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    size = 0
    for batch in batches:
        yield batch
        if (size := size + batch.nbytes) >= SHARD_BYTES:
            return
