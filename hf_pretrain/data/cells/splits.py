"""Chooses which cells to train on and which to hold out, and numbers their classes.

A split never depends on the run's seed, so runs with different seeds are scored on the same cells.
"""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold

from hf_pretrain.data.cells.report import first_few, unknown_attribute
from hf_pretrain.data.cells.tokenized import TokenizedCells, attribute_names, attribute_of, subset
from hf_pretrain.errors import InputError, counted, notify_once

_MAX_HELD_OUT = 10_000
_MAX_CLASSES = 10_000
_NO_LABEL = {"", "nan", "na", "n/a", "<na>"}


class LabelledCells(NamedTuple):
    """Datasets of `input_ids` and `labels`, and the name of each class number."""

    train: Dataset
    held_out: Dataset
    classes: list[str]


def split_cells(
    cells: TokenizedCells, others: TokenizedCells | None, share: float | None
) -> tuple[Dataset, Dataset | None]:
    """Return the cells to train on, and those to evaluate on or None.

    Args:
        others: The cells to evaluate on, if the user gave any.
        share: Otherwise this share of `cells` is held out, up to 10,000 of them. None holds out nothing.
    """
    if others is not None:
        _notify_if_same(cells, others)
        return cells.dataset, others.dataset
    if share is None:
        return cells.dataset, None
    total = len(cells.dataset)
    count = min(int(share * total), _MAX_HELD_OUT)
    if not count:
        notify_once(f"A share of {share} of {total:,} cells is none, so there is no evaluation.")
        return cells.dataset, None
    held = np.zeros(total, bool)
    held[fixed_sample(np.arange(total), count)] = True
    notify_once(f"{count:,} of {total:,} cells are held out for evaluation.")
    return subset(cells.dataset, ~held), subset(cells.dataset, held)


def label_cells(
    cells: TokenizedCells, others: TokenizedCells | None, share: float, label: str, group: str | None = None
) -> LabelledCells:
    """Split the cells for classification, and number the values of the attribute `label` into a `labels` column.

    Cells without a value are left out.

    Args:
        others: The cells to hold out, if the user gave any. Otherwise `share` of each class is held out.
        group: An attribute such as the donor. Complete groups are held out in place of a share of each class.
    """
    codes, classes = _classes(cells.dataset, label)
    dataset, known = _with_labels(cells.dataset, codes), codes >= 0
    if others is None:
        held = hold_out_by_class(codes, share) if group is None else _hold_out_groups(cells, group, known, share)
        if not held.any():
            raise InputError(f"--held_out {share} leaves no cell to score on. Raise it, or give --eval_data.")
        held_out, known = subset(dataset, held), known & ~held
    else:
        _notify_if_same(cells, others)
        if group is not None:
            notify_once("split_by is ignored, because --eval_data is what is held out.")
        held_out = _label_with_classes(others.dataset, label, classes)
    if unseen := [classes[code] for code in np.setdiff1d(range(len(classes)), codes[known])]:
        notify_once(f"No cell of these classes is left to train on: {first_few(unseen, 10)}.")
    notify_once(f"{len(classes):,} classes of {label}: {known.sum():,} cells to train on, {len(held_out):,} held out.")
    return LabelledCells(subset(dataset, known), held_out, classes)


def fold_cells(
    cells: TokenizedCells, label: str, group: str | None, count: int
) -> tuple[Dataset, list[str], np.ndarray]:
    """Deal the cells into `count` folds of like classes, and keep those of one `group` in one fold.

    Returns:
        All cells with a `labels` column, the classes, and each cell's fold from 0, or -1 if it has no class.
    """
    codes, classes = _classes(cells.dataset, label)
    known, groups = codes >= 0, None
    if group is not None:
        groups = categories(cells.dataset, group)[0][known]
        if without := np.count_nonzero(groups < 0):
            notify_once(f"Cells without a {group} are held out together: {without:,}.")
        if (found := len(np.unique(groups))) < count:
            values = counted(found, "value")
            raise InputError(f"--folds {count}: the labelled cells have {values} of {group}. Give at most that.")
    if (largest := np.bincount(codes[known]).max()) < count:
        raise InputError(f"--folds {count}: the largest class has only {counted(largest, 'cell')}. Give at most that.")
    folds = np.full(len(codes), -1)
    folds[known] = assign_folds(codes[known], count, groups)
    if lone := [name for code, name in enumerate(classes) if len(np.unique(folds[codes == code])) == 1]:
        notify_once(f"These classes are in one fold only, whose model never sees them: {first_few(lone, 10)}.")
    notify_once(f"{len(classes):,} classes of {label}: {known.sum():,} cells in {count} folds.")
    return _with_labels(cells.dataset, codes), classes, folds


def assign_folds(codes: np.ndarray, count: int, groups: np.ndarray | None = None) -> np.ndarray:
    """Return each item's fold from 0, such that the folds have like shares of each class, and no group is divided."""
    folds = np.empty(len(codes), np.int64)
    splitter = StratifiedKFold(count, shuffle=True, random_state=0) if groups is None else StratifiedGroupKFold(count)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        parts = [held for _, held in splitter.split(codes, codes, groups)]
    if not all(map(len, parts)):  # Balancing the classes of a few groups can leave a fold empty.
        parts = [held for _, held in GroupKFold(count).split(codes, groups=groups)]
    for fold, held in enumerate(parts):
        folds[held] = fold
    return folds


def fixed_sample(rows: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` of the ascending `rows`, in order. The choice is random, and the same in every run."""
    return rows if len(rows) <= count else np.sort(np.random.default_rng(0).choice(rows, count, replace=False))


def sorted_classes(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (len(name) if name.isdecimal() else np.inf, name))  # 2 before 10.


def is_missing(value: str) -> bool:
    return value.lower() in _NO_LABEL


def _classes(dataset: Dataset, label: str) -> tuple[np.ndarray, list[str]]:
    """Return the `categories` of an attribute that is fit to classify by."""
    codes, classes = categories(dataset, label)
    if not 2 <= len(classes) <= _MAX_CLASSES:
        raise InputError(f"--label {label}: has {len(classes):,} distinct values. Give one with 2 to 10,000 classes.")
    if unlabelled := np.count_nonzero(codes < 0):
        notify_once(f"{unlabelled:,} of {len(codes):,} cells have no {label}, and are left out.")
    return codes, classes


def categories(dataset: Dataset, name: str) -> tuple[np.ndarray, list[str]]:
    """Return each cell's index among an attribute's sorted values, or -1 if it has none, and those values."""
    names = attribute_names(dataset)
    if name not in names:
        raise unknown_attribute(name, names, advice="Tokenizing keeps those named in --attributes.")
    values = attribute_of(dataset, name)
    is_fraction = pa.types.is_floating(values.type) and pc.any(pc.less(pc.floor(values), values)).as_py()
    if is_fraction or pa.types.is_nested(values.type):
        raise InputError(f"The attribute {name} holds measurements, not categories. Choose another.")
    encoded = pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("").dictionary_encode()
    found = encoded.dictionary.to_pylist()
    kept = sorted_classes(value for value in found if not is_missing(value))
    return _renumbered(encoded.indices.to_numpy(), found, kept), kept


def _renumbered(codes: np.ndarray, old: list[str], new: list[str]) -> np.ndarray:
    """Convert indices into `old` to indices into `new`. A name that `new` lacks becomes -1, and -1 stays."""
    numbers = {name: number for number, name in enumerate(new)}
    return np.array([*(numbers.get(name, -1) for name in old), -1])[codes]


def _with_labels(dataset: Dataset, codes: np.ndarray) -> Dataset:
    return dataset.select_columns("input_ids").add_column("labels", codes)


def _label_with_classes(dataset: Dataset, label: str, classes: list[str]) -> Dataset:
    """Label evaluation cells with the training data's `classes`, and drop those of any other class."""
    codes = _renumbered(*categories(dataset, label), classes)
    if (codes < 0).all():
        raise InputError(f"--eval_data: no cell's {label} is a class of --data, such as {classes[0]}.")
    if left_out := int(np.count_nonzero(codes < 0)):
        notify_once(f"Not scoring {counted(left_out, 'cell')} of --eval_data, whose {label} is no class of --data.")
    return subset(_with_labels(dataset, codes), codes >= 0)


def hold_out_by_class(codes: np.ndarray, share: float, at_least: int = 0) -> np.ndarray:
    """Return a boolean (items,) that holds out `share` of each class, leaving at least one item to train on."""
    generator, held = np.random.default_rng(0), np.zeros(len(codes), bool)
    for code in range(codes.max() + 1):
        members = np.flatnonzero(codes == code)
        count = min(max(round(share * len(members)), at_least), len(members) - 1)
        held[generator.choice(members, count, replace=False)] = True
    return held


def _hold_out_groups(cells: TokenizedCells, name: str, labelled: np.ndarray, share: float) -> np.ndarray:
    """Return a boolean (cells,) that holds out random groups, as many as come nearest to `share`.

    Cells that belong to no group are trained on.
    """
    codes, groups = categories(cells.dataset, name)
    sizes = np.bincount(codes[labelled & (codes >= 0)], minlength=len(groups))
    order = np.random.default_rng(0).permutation(np.flatnonzero(sizes))
    if len(order) < 2:
        raise InputError(f"--split_by {name}: the labelled cells have fewer than two values of it. Choose another.")
    totals = sizes[order[:-1]].cumsum()  # The last group always stays in training.
    count = np.abs(totals - share * labelled.sum()).argmin() + 1
    chosen = np.sort(order[:count])
    notify_once(f"Held out by {name}: {first_few([groups[code] for code in chosen], 10)}.")
    return labelled & np.isin(codes, chosen)


def _notify_if_same(cells: TokenizedCells, others: TokenizedCells) -> None:
    if cells.digest == others.digest:
        notify_once("--eval_data holds the cells of --data, so its scores say nothing of new cells.")
