"""Reads a tokenized example's columns: its padding, its loss masks, and where its documents start."""

import numbers
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any, NamedTuple, Self

import numpy as np

from hf_pretrain.data.rows import BOUNDARY_COLUMNS, IGNORED_LABEL, LOSS_MASKS
from hf_pretrain.errors import InputError, counted, notify_once

TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", *LOSS_MASKS, *BOUNDARY_COLUMNS)

LEGACY_NOTICE = (
    "This run began on a release that ignored loss masks and the boundaries in packed rows, and kept a repeated BOS. "
    "It goes on as it began, to keep its data order. A new run from its weights uses the masks and boundaries."
)
PAIRED_NOTICE = "This run began on a release without start tokens or chat templates. It goes on as it began."

_LOSS_RELATED_NAME = re.compile(r"mask|weight|loss|label|advantage", re.IGNORECASE)
_TOKENIZER_BYPRODUCTS = ("special_tokens_mask", "offset_mapping", "word_ids", "length")
_ID_LIMIT = 2**31  # Ids are stored in 32 bits.
_NO_BOUNDARIES = np.zeros(0, dtype=np.int64)


class Example(NamedTuple):
    """A tokenized example without its padding. It may hold several documents."""

    input_ids: np.ndarray
    labels: np.ndarray
    loss_mask: np.ndarray | None = None
    """(tokens,), true where a token is to be predicted."""
    boundaries: np.ndarray = _NO_BOUNDARIES
    """(documents - 1,), the index at which each document but the first starts."""

    @classmethod
    def read(cls, example: Mapping[str, Any], legacy: bool = False) -> Self:
        """Read and check the `TOKEN_COLUMNS`. A null counts as absent, and labels default to the ids.

        Args:
            legacy: Ignore loss masks and boundaries, to resume a run that began without them.
        """
        if not isinstance(example, Mapping) or example.get("input_ids") is None:
            found = f"has only {sorted(example)}" if isinstance(example, Mapping) else f"is a {type(example).__name__}"
            raise InputError(f"A document {found}. Each needs `input_ids`, or `text` and a tokenizer.")
        input_ids = _whole_numbers(example, "input_ids")
        labels = input_ids if example.get("labels") is None else _whole_numbers(example, "labels")
        if input_ids.ndim != 1 or labels.shape != input_ids.shape:
            raise InputError(
                f"A document has `input_ids` of shape {input_ids.shape} and `labels` of shape {labels.shape}. "
                "Both must be flat lists of one length; -100 marks a label to ignore."
            )
        if len(example) == 1:
            return cls(input_ids, labels)

        attention_mask = _per_token(example, "attention_mask")
        real = slice(None) if attention_mask is None else attention_mask != 0
        if legacy:
            if has_masks_or_boundaries(example):
                notify_once(LEGACY_NOTICE)
            return cls(input_ids[real], labels[real])
        return cls(input_ids[real], labels[real], _loss_mask(example, real), _boundaries(example, attention_mask, real))

    @property
    def has_masks_or_boundaries(self) -> bool:
        return self.loss_mask is not None or len(self.boundaries) > 0

    @property
    def highest_id(self) -> int:
        """The highest of the ids and the labels."""
        return int(max(self.input_ids.max(initial=0), self.labels.max(initial=0)))

    def check_range(self) -> None:
        """Raise `InputError` for an id or a label that no vocabulary has."""
        labels = self.labels[self.labels != IGNORED_LABEL] if self.labels is not self.input_ids else self.labels[:0]
        for name, column in ("input_ids", self.input_ids), ("labels", labels):
            if len(outside := np.flatnonzero((column < 0) | (column >= _ID_LIMIT))):
                raise _not_an_id(name, column[outside[0]].item())

    @property
    def masked_labels(self) -> np.ndarray:
        """The labels, with -100 wherever the loss mask is false."""
        return self.labels if self.loss_mask is None else np.where(self.loss_mask, self.labels, IGNORED_LABEL)


def has_masks_or_boundaries(example: Mapping[str, Any]) -> bool:
    """Return whether the example has a loss mask, or a column that can mark boundaries. Nothing is validated."""
    return any(example.get(name) is not None for name in LOSS_MASKS) or may_be_packed(example)


def may_be_packed(example: Mapping[str, Any]) -> bool:
    """Return whether the example has a column that can mark boundaries between documents."""
    if any(example.get(name) is not None for name in BOUNDARY_COLUMNS):
        return True
    return example.get("attention_mask") is not None and bool((np.asarray(example["attention_mask"]) > 1).any())


def notify_of_ignored_columns(example: Any, used: Collection[str] = TOKEN_COLUMNS) -> None:
    """Give a notice for each column outside `used` that could be meant to change the loss, unlike a URL or an id."""
    if not isinstance(example, Mapping):
        return
    for name, value in example.items():
        if name not in used and _could_change_the_loss(str(name), value):
            needs_ids = name in TOKEN_COLUMNS and example.get("input_ids") is None
            cure = " It counts only beside `input_ids`." if needs_ids else ""
            notify_once(f"The column `{name}` is ignored, and does not change the loss.{cure}")


def _could_change_the_loss(name: str, value: Any) -> bool:
    """Return whether a column holds a list of numbers, or has a name such as `weight`."""
    if value is None or isinstance(value, str) or name in _TOKENIZER_BYPRODUCTS:
        return False
    if name == "token_type_ids":  # Many tokenizers add zeros by default.
        return bool(np.asarray(value).any())
    if _LOSS_RELATED_NAME.search(name):
        return True
    if not isinstance(value, list | tuple):
        return getattr(value, "ndim", 0) > 0
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, numbers.Number)


def _whole_numbers(example: Mapping[str, Any], name: str) -> np.ndarray:
    """Return a column of ids as int64. Unlike a cast, which would round or wrap them, refuse any other numbers."""
    column = np.asarray(example[name])
    if column.dtype.kind == "i" or (column.dtype.kind == "u" and column.itemsize < 8) or not column.size:
        return column.astype(np.int64, copy=False)
    if column.dtype.kind not in "uf":  # Also integers beyond 64 bits, and lists with a null.
        for value in column.ravel().tolist():
            if (
                not isinstance(value, int | float | Decimal)
                or isinstance(value, bool)
                or not -_ID_LIMIT < value < _ID_LIMIT
            ):
                raise _not_an_id(name, value)
        column = column.astype(np.float64)
    if not (is_id := (column == np.floor(column)) & (np.abs(column) < np.float64(_ID_LIMIT))).all():
        raise _not_an_id(name, column[~is_id][0].item())
    return column.astype(np.int64)


def _not_an_id(name: str, value: Any) -> InputError:
    return InputError(
        f"`{name}` holds {value!r:.40}, which is no token's id. Ids must be lists of whole numbers from 0 to "
        f"{_ID_LIMIT - 1:,}."
    )


def _per_token(example: Mapping[str, Any], name: str) -> np.ndarray | None:
    """Return a column with one number for each token, or None if it is absent."""
    if example.get(name) is None:
        return None
    column, length = _numbers(example, name), len(example["input_ids"])
    if column.shape != (length,):
        raise InputError(
            f"A document has {counted(length, 'id')}, but `{name}` of shape {column.shape}. Both must be of one length."
        )
    return column


def _numbers(example: Mapping[str, Any], name: str) -> np.ndarray:
    """Return a column as a numeric array, or raise `InputError`."""
    try:
        column = np.asarray(example[name])
        if column.dtype.kind in "biu" or (column.dtype.kind == "f" and not np.isnan(column).any()):
            return column
    except ValueError:  # Ragged.
        pass
    raise InputError(f"A document's `{name}` is {example[name]!r:.40}, but must be a list of numbers.")


def _loss_mask(example: Mapping[str, Any], real: np.ndarray | slice) -> np.ndarray | None:
    """Return the AND of the example's loss masks over its real tokens, or None if it has none."""
    kept = None
    for name in LOSS_MASKS:
        if (column := _per_token(example, name)) is None:
            continue
        mask = column != 0
        if (column != mask).any():
            notify_once(f"`{name}` has values besides 0 and 1. They count as 1: tokens are not weighted.")
        if len(mask) and not mask.any():
            notify_once(f"`{name}` is all zeros in some examples, so nothing is learnt from those.")
        kept = mask[real] if kept is None else kept & mask[real]
    return kept


def _boundaries(example: Mapping[str, Any], attention_mask: np.ndarray | None, real: np.ndarray | slice) -> np.ndarray:
    """Return the indices, among the real tokens, at which any column starts a new document."""
    changes = []  # For each token but the first, whether it starts a document.
    if attention_mask is not None and attention_mask.max(initial=0) > 1:
        changes.append(np.diff(attention_mask[real]) != 0)
    if (position_ids := _per_token(example, "position_ids")) is not None:
        steps = np.diff(position_ids[real].astype(np.int64))
        changes.append(steps <= 0)
        if (steps > 1).any() or position_ids[real][:1].any():
            notify_once("`position_ids` only mark where documents start. Each document's positions are 0, 1, 2...")
    if example.get("seq_lengths") is not None and (lengths := _numbers(example, "seq_lengths")).ndim:
        changes.append(np.diff(_document_numbers(lengths, np.asarray(example["input_ids"]), real)) != 0)
    return np.flatnonzero(np.any(changes, axis=0)) + 1 if changes else _NO_BOUNDARIES


def _document_numbers(lengths: np.ndarray, input_ids: np.ndarray, real: np.ndarray | slice) -> np.ndarray:
    """Return the document number of each real token. `lengths` may or may not count the padding."""
    if lengths.ndim != 1 or (lengths < 0).any() or (lengths % 1).any():
        raise InputError(f"A row's `seq_lengths` is {lengths.tolist()!r:.40}, but must be a list of token counts.")
    if (total := lengths.sum()) not in (len(input_ids), len(input_ids[real])):
        raise InputError(
            f"A row has {counted(len(input_ids), 'id')}, but its `seq_lengths` add up to {total}. Give each "
            "document's length, and mark any padding in `attention_mask`."
        )
    documents = np.repeat(np.arange(len(lengths)), lengths.astype(np.int64))
    return documents[real] if total == len(input_ids) else documents
