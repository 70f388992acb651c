"""Writes a folder for `datasets.load_from_disk` batch by batch, where `save_to_disk` needs the whole dataset first."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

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
