"""Batches from a user's own collator, with the loss masks and document boundaries that it dropped applied again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_pretrain.data.rows import BOUNDARY_COLUMNS, IGNORED_LABEL, LOSS_MASKS, Batch, Rows
from hf_pretrain.data.text import columns
from hf_pretrain.data.text.columns import Example
from hf_pretrain.data.text.documents import spread_over
from hf_pretrain.errors import InputError, notify_once


@dataclass(eq=False)
class CollatedRows(Rows):
    """Rows made by passing a dataset's examples, unchanged, to a collator.

    Args:
        eos_token_ids: For the notice that a collator has removed their labels.
        legacy: See `Example.read`.
    """

    dataset: Any
    collate: Callable[[list[Any]], Mapping[str, Any]]
    seed: int | None
    eos_token_ids: Sequence[int] = ()
    legacy: bool = False

    def __post_init__(self) -> None:
        self._eos_token_ids = torch.tensor(self.eos_token_ids, dtype=torch.long)
        self._order = np.arange(len(self.dataset))
        self._shuffled_epoch: int | None = None
        # `position_ids` can select a code path with collectives, so either all processes add them, or none does.
        self._is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        samples = (self.dataset[index] for index in spread_over(len(self.dataset)))
        packed = (columns.may_be_packed(sample) for sample in samples if isinstance(sample, Mapping))
        self._always_add_positions = self._is_distributed and any(packed)

    def __len__(self) -> int:
        return len(self._order)

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        if self.seed is not None and epoch != self._shuffled_epoch:
            self._order = np.random.default_rng([self.seed, epoch]).permutation(len(self))
            self._shuffled_epoch = epoch
        # Only the collator knows what its rows look like, so a batch past the end is a real one without labels.
        indices = [int(self._order[at]) for at in positions if at < len(self)]
        examples = [self.dataset[index] for index in indices or [0]]
        given = [dict(example) if isinstance(example, Mapping) else {} for example in examples]  # It may pop columns.
        batch = Batch(self.collate(examples))
        if "labels" not in batch:
            raise InputError("The data_collator returns no `labels`. Add them, or pass no collator to pack rows.")
        if "attention_mask" in batch and batch["attention_mask"].ndim == 2:
            batch.lengths = batch["attention_mask"].count_nonzero(dim=1).tolist()
        else:
            batch.lengths = [len(row) for row in batch["input_ids"]]
        if batch["labels"].shape == batch["input_ids"].shape:
            self._apply_masks_and_boundaries(batch, given)
        missing = len(positions) - len(examples)
        if missing and len(batch["input_ids"]) == len(examples):
            batch.example_slots = list(np.arange(batch["input_ids"].numel()).reshape(len(examples), -1))
        if batch.example_slots is not None:  # Processes gather their predictions, so each needs as many.
            batch.example_slots = [*batch.example_slots, *[np.arange(0)] * missing]
        if not indices:
            batch["labels"] = batch["labels"].new_full(batch["labels"].shape, IGNORED_LABEL)
            batch.pop("shift_labels", None)
            batch.lengths = ()
        return batch

    def _apply_masks_and_boundaries(self, batch: Batch, examples: list[dict[str, Any]]) -> None:
        """Update the labels and `position_ids` of a collated batch, in place, from the examples' own columns."""
        self._notify_of_removed_columns(examples)
        marked = any(map(columns.has_masks_or_boundaries, examples))
        if self.legacy:
            if marked:
                notify_once(columns.LEGACY_NOTICE)
            return
        if "shift_labels" in batch:  # Such a collator has chosen every target itself.
            if marked:
                _notify_of_lost_columns(examples, "returns shift_labels")
            return

        flattened = len(batch["input_ids"]) != len(examples)
        may_predict = flattened and self.seed is None  # Only evaluation and prediction are unshuffled.
        spans = _find_spans(batch, examples) if marked or may_predict else None
        if marked and spans is None:
            _notify_of_lost_columns(examples, "changes or moves the tokens")
        if may_predict and spans is None:
            notify_once("The data_collator's rows cannot be traced to the examples, so predict returns those rows.")
        elif may_predict and spans is not None:
            batch.example_slots = [span.slots(batch["input_ids"].shape[1]) for span in spans]

        trained, starts = _masks_and_starts(batch, spans or [])
        self._notify_of_hidden_eos(batch, examples, trained & ~starts)
        mask = batch.get("attention_mask")
        if (mask is None or mask.ndim == 2) and (starts.any() or self._always_add_positions):
            if "position_ids" in batch or self._always_add_positions or not self._is_distributed:
                _separate_documents(batch, starts)
                trained &= ~starts
            else:
                notify_once(
                    "Only some batches come packed, so their boundaries are ignored on several processes. Have the "
                    "data_collator return `position_ids`."
                )
        if not trained.all():
            batch["labels"] = batch["labels"].masked_fill(~trained, IGNORED_LABEL)

    def _notify_of_removed_columns(self, examples: list[dict[str, Any]]) -> None:
        """Give a notice for the columns that Trainer's `remove_unused_columns` hides from the collator."""
        if (passed_on := getattr(self.collate, "signature_columns", None)) is not None:
            used = {*passed_on, *columns.TOKEN_COLUMNS}
            for example in examples:
                columns.notify_of_ignored_columns(example, used)

    def _notify_of_hidden_eos(self, batch: Batch, examples: list[dict[str, Any]], trained: Tensor) -> None:
        """Give a notice if no EOS in the batch has a label, although one follows a labelled token."""
        labelled = batch["labels"] != IGNORED_LABEL
        is_eos = torch.isin(batch["input_ids"], self._eos_token_ids.to(labelled.device)) & _real_tokens(batch) & trained
        if (is_eos & labelled)[:, 1:].any() or not (is_eos[:, 1:] & labelled[:, :-1]).any():
            return
        if any(map(self._has_eos_target, examples)):
            notify_once(
                "The data_collator removes the labels of EOS tokens, so the model will not learn to stop. This "
                "happens when the padding token is the EOS. Use another padding token, or pass no collator."
            )

    def _has_eos_target(self, example: dict[str, Any]) -> bool:
        """Return whether the example has an EOS to predict. If not, any EOS id in its row is padding."""
        labels = example.get("labels", example.get("input_ids"))
        return labels is None or bool(np.isin(np.asarray(labels).ravel()[1:], self._eos_token_ids.numpy()).any())


class _Span(NamedTuple):
    """Where an example's tokens lie in a batch. A collator may have cut off its end."""

    example: Example
    row: int
    start: int
    stop: int

    def slots(self, width: int) -> np.ndarray:
        """Return the indices of the example's tokens in the flattened batch."""
        return self.row * width + np.arange(self.start, self.stop)


def _notify_of_lost_columns(examples: list[dict[str, Any]], reason: str) -> None:
    """Give a notice that the examples' masks and boundaries cannot be applied to the collator's batch."""
    names = [name for name in (*LOSS_MASKS, *BOUNDARY_COLUMNS) if any(row.get(name) is not None for row in examples)]
    listed = ", ".join(f"`{name}`" for name in names or ["attention_mask"])
    notify_once(
        f"The data_collator {reason}, so only it can apply {listed}. Set remove_unused_columns=False to let it see "
        "every column."
    )


def _real_tokens(batch: Batch) -> Tensor:
    """Return a (rows, tokens) mask that is false on padding."""
    mask = batch.get("attention_mask")
    if mask is not None and mask.shape == batch["input_ids"].shape:
        return mask != 0
    return torch.ones_like(batch["input_ids"], dtype=torch.bool)


def _find_spans(batch: Batch, examples: list[dict[str, Any]]) -> list[_Span] | None:
    """Locate the examples in a batch: each in its own row, or all end to end in one. Otherwise return None."""
    rows, real = batch["input_ids"].cpu().numpy(), _real_tokens(batch).cpu().numpy()
    flattened = len(rows) != len(examples)
    if flattened and len(rows) != 1:
        return None
    if "position_ids" in batch and not flattened:  # The collator has passed them on, or has its own.
        examples = [example | {"position_ids": None} for example in examples]
    try:
        read = [Example.read(example) for example in examples]
    except InputError:  # A collator may take examples of any form.
        return None
    spans: list[_Span] = []
    for index, example in enumerate(read):
        row, length = (0 if flattened else index), len(example.input_ids)
        if flattened:
            candidates = [spans[-1].stop if spans else 0]
        else:  # After any padding that the mask shows, or else at the row's end.
            candidates = [int(real[row].argmax()), max(rows.shape[1] - length, 0)]
        for start in candidates:
            found = rows[row, start : start + length]
            if np.array_equal(found, example.input_ids[: len(found)]):
                spans.append(_Span(example, row, start, start + len(found)))
                break
        else:
            return None
    return spans


def _masks_and_starts(batch: Batch, spans: list[_Span]) -> tuple[Tensor, Tensor]:
    """Return two (rows, tokens) masks: tokens that may have labels, and tokens that start a row's later documents.

    They come from the examples, and from any columns that the collator has made or passed on.
    """
    real = _real_tokens(batch)
    trained, starts = torch.ones_like(real), torch.zeros_like(real)
    for example, row, start, stop in spans:
        if example.loss_mask is not None:
            trained[row, start:stop] = torch.from_numpy(example.loss_mask[: stop - start])
        starts[row, start + example.boundaries[example.boundaries < stop - start]] = True
    for name in LOSS_MASKS:
        if isinstance(batch.get(name), Tensor) and batch[name].shape == real.shape:
            trained &= batch[name] != 0

    neighbours = real[:, 1:] & real[:, :-1]
    mask, position_ids = batch.get("attention_mask"), batch.get("position_ids")
    if mask is not None and mask.shape == real.shape:
        starts[:, 1:] |= neighbours & (mask[:, 1:] != mask[:, :-1])
    if position_ids is not None and position_ids.shape == real.shape:
        starts[:, 1:] |= neighbours & (position_ids[:, 1:] == 0)
    return trained, starts


def _separate_documents(batch: Batch, starts: Tensor) -> None:
    """Restart `position_ids` at each document, in place, and reduce `attention_mask` to marking padding."""
    real, given = _real_tokens(batch), batch.get("position_ids")
    if "attention_mask" in batch:
        batch["attention_mask"] = real.to(batch["attention_mask"].dtype)
    if given is not None and (given.shape != real.shape or not given[starts].any()):
        return
    first_real = real & (real.cumsum(1) == 1)
    indices = torch.arange(real.shape[1], device=real.device)
    batch["position_ids"] = indices - (indices * (starts | first_real)).cummax(1).values
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"):
        batch.pop(name, None)  # These describe the collator's own boundaries, which were too few.
