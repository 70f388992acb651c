"""The folder in which a perturbation saves its scores as it goes, so that it can resume and processes can share it.

The cells are cut into parts by the plan alone. Each part is one Parquet file, which is either complete or absent.
"""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import xxhash

from hf_pretrain.cells.encoder import CellEncoder
from hf_pretrain.cells.perturbation import Experiment, Plan, Scorer
from hf_pretrain.data.cells.report import progress_bar
from hf_pretrain.errors import InputError
from hf_pretrain.files.writing import atomic_write, read_json_object, write_json

RECORD, SCORES = "perturbation.json", "scores"
CELLS, GENES, SUMMARY, AFFECTED, PLOT = "cells.csv", "genes.csv", "summary.csv", "affected_genes.csv", "plot.png"
_FORMAT_VERSION = 1
_TOKENS_IN_A_PART, _FEWEST_PARTS = 2**20, 64
_SECONDS_BETWEEN_LINES = 60
_DIGESTS = {"model": "another model", "cells": "other cells"}


class ScoreFolder:
    """A folder of scores. Its record holds the settings that they depend on, and the vectors of any states."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def is_finished(self) -> bool:
        return (self.path / CELLS).exists()

    def read_record(self) -> dict[str, Any]:
        record = read_json_object(self.path / RECORD)
        if record.get("format_version") != _FORMAT_VERSION or not record.keys() >= {"settings", "parts", "states"}:
            raise InputError(f"{self.path / RECORD}: is not in format {_FORMAT_VERSION}. Upgrade hf_pretrain.")
        return record

    def differences(self, settings: Mapping[str, Any]) -> list[str]:
        """Describe each of `settings` that the saved scores were not made with."""
        saved = self.read_record()["settings"]
        changed = [name for name, value in settings.items() if saved.get(name) != value]
        return [_DIGESTS.get(name) or f"{name} {json.dumps(saved.get(name)):.60}" for name in changed]

    def can_continue(self, settings: Mapping[str, Any], overwrite: bool) -> bool:
        """Whether the folder has scores to keep. Without `overwrite`, raise if anything there would be replaced."""
        if not (self.path / RECORD).exists():
            if not overwrite and any(not file.name.startswith(".") for file in self.path.iterdir()):
                raise InputError(f"{self.path}: holds other files. Choose another name, or pass --overwrite.")
            return False
        try:
            if differences := self.differences(settings):
                raise InputError(
                    f"{self.path}: was begun with {', '.join(differences)}. Repeat that command to resume it, choose "
                    "another name, or pass --overwrite to start again."
                )
        except InputError:
            if overwrite:
                return False
            raise
        if self.is_finished and not overwrite:
            raise InputError(f"{self.path}: is finished. --overwrite makes its tables again from the saved scores.")
        return True

    def begin(self, settings: Mapping[str, Any], parts: int, states: Mapping[str, np.ndarray] | None) -> None:
        """Delete any earlier results, and write the record."""
        self.delete_tables()
        (self.path / SCORES).mkdir(exist_ok=True)
        for file in (self.path / SCORES).glob("part-*.parquet"):
            file.unlink()
        vectors = states and {name: vector.tolist() for name, vector in states.items()}
        record = {"format_version": _FORMAT_VERSION, "settings": settings, "parts": parts, "states": vectors}
        write_json(self.path / RECORD, record)

    def delete_tables(self) -> None:
        for name in CELLS, GENES, SUMMARY, AFFECTED, PLOT:
            (self.path / name).unlink(missing_ok=True)

    def missing_parts(self) -> list[int]:
        return [number for number in range(self.read_record()["parts"]) if not self._part(number).exists()]

    def fill(self, experiment: Experiment, scorer: Scorer, parts: Mapping[int, Plan], show_progress: bool) -> None:
        """Score and save the `parts`, which are given by their numbers."""
        total = sum(int(part.tokens.sum()) for part in parts.values())
        last_line = time.monotonic()
        (self.path / SCORES).mkdir(exist_ok=True)
        with progress_bar("Perturbing" if show_progress else None, total, "tokens") as progress:
            for number, part in parts.items():
                with atomic_write(self._part(number)) as draft:
                    pq.write_table(experiment.run(part.rows, scorer, progress.update), draft)
                # A batch job's log has no bar.
                if show_progress and progress.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                    done = 1 - len(self.missing_parts()) / self.read_record()["parts"]
                    print(f"Perturbing: {done:.1%} is saved.", file=sys.stderr, flush=True)
                    last_line = time.monotonic()

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the parts in the order of their cells. By default they have all columns but the lists of genes."""
        for number in range(self.read_record()["parts"]):
            path = self._part(number)
            try:
                with pq.ParquetFile(path) as file:
                    plain = [field.name for field in file.schema_arrow if not pa.types.is_list(field.type)]
                    table = file.read(columns or plain)
            except (OSError, pa.ArrowException) as error:
                cure = "Delete it" if path.exists() else "Use a folder that all processes share"
                raise InputError(f"{path}: cannot be read ({error}). {cure}, and run that command again.") from None
            yield table

    def scores(self) -> pd.DataFrame:
        return pa.concat_tables(self.tables()).to_pandas()

    def _part(self, number: int) -> Path:
        return self.path / SCORES / f"part-{number:06}.parquet"


def cut_into_parts(plan: Plan) -> list[Plan]:
    """Cut a plan into runs of cells with about equal work. Even a small one has enough for several processes."""
    work = min(_TOKENS_IN_A_PART, max(1, plan.tokens.sum() // _FEWEST_PARTS))
    cuts = np.flatnonzero(np.diff((plan.tokens.cumsum() - plan.tokens) // work)) + 1
    return list(map(Plan, np.split(plan.rows, cuts), np.split(plan.tokens, cuts)))


def model_digest(encoder: CellEncoder) -> str:
    """Hash what the model's states depend on, wherever it was loaded from."""
    config = encoder.bert.config
    shape = config.hidden_act, config.num_attention_heads, config.layer_norm_eps, config.is_decoder
    digest = xxhash.xxh3_64(repr((shape, encoder.vocabulary.digest)).encode())
    for weight in encoder.bert.parameters():
        digest.update(weight.detach().cpu().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()


def cells_digest(groups: Iterable[Iterable[tuple[int, np.ndarray]]]) -> str:
    """Hash groups of cells, each cell as its row and its tokens."""
    digest = xxhash.xxh3_64()
    for number, cells in enumerate(groups):
        for row, tokens in cells:
            digest.update(np.concatenate([[number, row, len(tokens)], tokens]).tobytes())
    return digest.hexdigest()
