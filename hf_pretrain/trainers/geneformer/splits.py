"""Which cells a recipe trains on and which it holds out. That depends on the cells alone, never on a seed."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from transformers import TrainingArguments
from transformers.trainer_utils import IntervalStrategy

from hf_pretrain.data.cells.tokenized import TokenizedCells, attribute_of, subset
from hf_pretrain.errors import InputError, did_you_mean, notify_once

_MOST_HELD_OUT = 10_000
_MOST_CLASSES = 10_000
_NO_LABEL = {"", "nan", "na", "n/a", "<na>"}


class LabelledCells(NamedTuple):
    train: Dataset
    held_out: Dataset
    classes: list[str]


def hold_out_cells(
    cells: TokenizedCells, others: TokenizedCells | None, share: float, args: TrainingArguments
) -> tuple[Dataset, Dataset | None]:
    """`others` are held out, or else a share of `cells`, up to 10,000. With neither, evaluation is turned off."""
    if others is not None:
        _notify_if_same(cells, others)
        return cells.dataset, others.dataset
    if args.eval_strategy == "no" and not args.eval_on_start:
        return cells.dataset, None
    total = len(cells.dataset)
    if not (count := min(int(share * total), _MOST_HELD_OUT)):
        notify_once(f"A share of {share} of {total:,} cells is none, so there is no evaluation.")
        args.eval_strategy, args.eval_on_start = IntervalStrategy.NO, False
        return cells.dataset, None
    held = np.zeros(total, bool)
    held[np.random.default_rng(0).choice(total, count, replace=False)] = True
    notify_once(f"{count:,} of {total:,} cells are held out for evaluation.")
    return subset(cells.dataset, ~held), subset(cells.dataset, held)


def label_cells(
    cells: TokenizedCells, others: TokenizedCells | None, share: float, label: str, group: str | None = None
) -> LabelledCells:
    """Datasets with the class numbers of the attribute `label` in `labels`. Cells without a value are left out.

    `others` are held out, or else a share of each class, or with `group` whole groups such as donors.
    """
    codes, classes = _categories(cells.dataset, label)
    if not 2 <= len(classes) <= _MOST_CLASSES:
        raise InputError(f"--label {label}: has {len(classes):,} distinct values. Give one with 2 to 10,000 classes.")
    dataset, known = _with_labels(cells.dataset, codes), codes >= 0
    if unlabelled := np.count_nonzero(~known):
        notify_once(f"{unlabelled:,} of {len(codes):,} cells have no {label}, and are left out.")

    if others is None:
        held = _share_of_each_class(codes, share) if group is None else _whole_groups(cells, group, known, share)
        if not held.any():
            raise InputError(f"--held_out {share} leaves no cell to score on. Raise it, or give --eval_data.")
        held_out, known = subset(dataset, held), known & ~held
    else:
        _notify_if_same(cells, others)
        if group is not None:
            notify_once("split_by is ignored, because --eval_data is what is held out.")
        held_out = _labelled_alike(others.dataset, label, classes)
    if unseen := [classes[code] for code in np.setdiff1d(range(len(classes)), codes[known])]:
        notify_once(f"No cell of these classes is left to train on: {', '.join(unseen[:10])}.")
    notify_once(f"{len(classes):,} classes of {label}: {known.sum():,} cells to train on, {len(held_out):,} held out.")
    return LabelledCells(subset(dataset, known), held_out, classes)


def _categories(dataset: Dataset, name: str) -> tuple[np.ndarray, list[str]]:
    """Each cell's number among the sorted values of an attribute, or -1, and those values."""
    if name not in (names := [column for column in dataset.column_names if column not in ("input_ids", "length")]):
        raise InputError(
            f"The cells have no attribute {name}. They have: {', '.join(names) or 'none'}.{did_you_mean(name, names)} "
            "Tokenising keeps those named in --attributes."
        )
    values = attribute_of(dataset, name)
    is_fraction = pa.types.is_floating(values.type) and pc.any(pc.less(pc.floor(values), values)).as_py()
    if is_fraction or pa.types.is_nested(values.type):
        raise InputError(f"The attribute {name} holds measurements, not categories. Choose another.")
    encoded = pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("").dictionary_encode()
    found = encoded.dictionary.to_pylist()
    kept = [value for value in found if value.lower() not in _NO_LABEL]
    categories = sorted(kept, key=lambda value: (len(value) if value.isdecimal() else np.inf, value))  # 2 before 10.
    return _renumbered(encoded.indices.to_numpy(), found, categories), categories


def _renumbered(codes: np.ndarray, old: list[str], new: list[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(new)}
    return np.array([*(numbers.get(name, -1) for name in old), -1])[codes]


def _with_labels(dataset: Dataset, codes: np.ndarray) -> Dataset:
    return dataset.select_columns("input_ids").add_column("labels", codes)


def _labelled_alike(dataset: Dataset, label: str, classes: list[str]) -> Dataset:
    codes = _renumbered(*_categories(dataset, label), classes)
    if (codes < 0).all():
        raise InputError(f"--eval_data: no cell's {label} is a class of --data, such as {classes[0]}.")
    if left_out := np.count_nonzero(codes < 0):
        notify_once(f"{left_out:,} cells of --eval_data are not scored: their {label} is missing or not in --data.")
    return subset(_with_labels(dataset, codes), codes >= 0)


def _share_of_each_class(codes: np.ndarray, share: float) -> np.ndarray:
    generator, held = np.random.default_rng(0), np.zeros(len(codes), bool)
    for code in range(codes.max() + 1):
        members = np.flatnonzero(codes == code)
        held[generator.choice(members, min(round(share * len(members)), len(members) - 1), replace=False)] = True
    return held


def _whole_groups(cells: TokenizedCells, name: str, labelled: np.ndarray, share: float) -> np.ndarray:
    """Groups in a random order, as many as come nearest to the share. Cells of no group are trained on."""
    codes, groups = _categories(cells.dataset, name)
    sizes = np.bincount(codes[labelled & (codes >= 0)], minlength=len(groups))
    order = np.random.default_rng(0).permutation(np.flatnonzero(sizes))
    if len(order) < 2:
        raise InputError(f"--split_by {name}: the labelled cells have fewer than two values of it. Choose another.")
    chosen = np.sort(order[: np.abs(sizes[order[:-1]].cumsum() - share * labelled.sum()).argmin() + 1])
    listed = ", ".join(groups[code] for code in chosen[:10]) + ", ..." * (len(chosen) > 10)
    notify_once(f"Held out by {name}: {listed}.")
    return labelled & np.isin(codes, chosen)


def _notify_if_same(cells: TokenizedCells, others: TokenizedCells) -> None:
    if cells.digest == others.digest:
        notify_once("--eval_data holds the cells of --data, so its scores say nothing of new cells.")
