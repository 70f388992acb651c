"""A contrastive loss on cells: two random halves of a cell's genes should be embedded alike, and unlike other cells'.

The halves are more rows of the batch, so a batch still takes one forward pass, with twice the tokens. Each half is
compared with those of the whole step, however that is split over batches and processes. A batch computes the step's
loss with all other batches' states held fixed, and these partial gradients add up to that of one large batch. With
accumulation, finding those states first takes a pass without gradients.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.data.rows import IGNORED_LABEL, Batch
from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.errors import InputError

HALVES = "halves"
"""The key of a batch's `Halves`."""
TEMPERATURE = 0.2

Embed = Callable[[dict[str, Any], Tensor], Tensor]
"""Takes a model's inputs and a boolean (rows, length), and returns each row's mean state at those tokens."""


@dataclass(frozen=True)
class Halves:
    """Describes a batch whose rows are its masked cells, then their first halves, and then their second halves."""

    number: int
    """The batch's place among this process's batches of the step."""
    averaged: Tensor
    """A boolean (3 * cells, length) on the host, true at the genes of each half."""


class Contrast:
    """Adds the halves to a step's batches, and computes their loss. Every process must call each method."""

    def __init__(self, processes: ProcessGroup, special_ids: Collection[int]) -> None:
        self._processes, self._special_ids = processes, torch.tensor(list(special_ids))
        self._states: Tensor | None = None
        """(batches of the step, 2, cells, width), or None until a lone batch has run."""
        self._takes_part = torch.empty(0)
        """A boolean (batches of the step, cells). Filler rows and cells of one gene do not."""
        self._sum: Any = 0.0
        self._steps = 0

    def begin_step(self, batches: list[Batch], seed: Sequence[int], embed: Embed) -> list[Batch]:
        """Return this process's batches with their halves. A cell's depend only on `seed` and its row number."""
        batches = [self._with_halves(batch, number, seed) for number, batch in enumerate(batches)]
        takes_part = [batch[HALVES].averaged.chunk(3)[-1].any(1) for batch in batches]
        self._takes_part = self._from_all_replicas(torch.stack(takes_part).int()).bool()
        self._states = None
        if len(batches) > 1:
            self._states = self._from_all_replicas(torch.stack([_embed_halves(batch, embed) for batch in batches]))
        return batches

    def loss(self, halves: Halves, mean_states: Tensor) -> Tensor:
        """Return the step's loss, as a function of this batch's `mean_states` of (3 * cells, width) alone."""
        processes, own = self._processes, mean_states.unflatten(0, (3, -1))[1:]
        states = self._from_all_replicas(own.detach()[None]) if self._states is None else self._states
        place = processes.replica * len(states) // processes.replicas + halves.number
        first, second = torch.cat([*states[:place], own, *states[place + 1 :]], 1)
        with torch.autocast(own.device.type, enabled=False):
            loss = contrastive_loss(first, second, self._takes_part.flatten())
        if halves.number == 0:
            self._sum, self._steps = self._sum + loss.detach(), self._steps + 1
        return loss * processes.replicas  # Their gradients are averaged.

    def report(self) -> dict[str, float]:
        """Return the mean loss since the last report, if there has been any."""
        total, steps, self._sum, self._steps = self._sum, self._steps, 0.0, 0
        return {"contrastive_loss": float(total) / steps} if steps else {}

    def _with_halves(self, batch: Batch, number: int, seed: Sequence[int]) -> Batch:
        """Append two unmasked copies of the rows, each with the other half of the genes hidden from attention."""
        ids, labels = batch["input_ids"], batch["labels"]
        mask = batch.get("attention_mask", torch.ones_like(ids))
        row_numbers = getattr(batch, "row_numbers", ())
        if mask.shape != ids.shape or not row_numbers:
            raise InputError("The contrastive loss needs one cell in each row. Change the data_collator, or omit it.")
        cells = torch.where(labels == IGNORED_LABEL, ids, labels)
        is_gene = (mask != 0) & ~torch.isin(cells, self._special_ids)

        sides = np.zeros(ids.shape, np.int8)
        for row, cell in enumerate(row_numbers[: len(batch.lengths)]):
            genes = np.flatnonzero(is_gene[row].numpy())
            if len(genes) > 1:  # The extra 2 makes these draws independent of those that mask and shuffle.
                sides[row, genes] = 1 + np.random.default_rng([*seed, cell, 2]).permutation(len(genes)) % 2
        first, second = torch.from_numpy(sides == 1), torch.from_numpy(sides == 2)

        columns = {name: torch.cat([each] * 3) if _has_rows(each, len(ids)) else each for name, each in batch.items()}
        columns["input_ids"] = torch.cat([ids, cells, cells])
        columns["attention_mask"] = torch.cat([mask, mask * ~second, mask * ~first])
        columns["labels"] = F.pad(labels, (0, 0, 0, 2 * len(ids)), value=IGNORED_LABEL)
        columns[HALVES] = Halves(number, torch.cat([torch.zeros_like(first), first, second]))
        extended = Batch(columns)
        vars(extended).update(vars(batch))
        return extended

    def _from_all_replicas(self, parts: Tensor) -> Tensor:
        """Concatenate the replicas' tensors, on the device."""
        return self._processes.gather(parts)[:: self._processes.replica_size].flatten(0, 1)


def contrastive_loss(first: Tensor, second: Tensor, takes_part: Tensor) -> Tensor:
    """Return the cross-entropy of finding each half's partner by the cosine of the centred states, in both directions.

    Args:
        first, second: The states of the cells' halves, each (cells, width).
        takes_part: A boolean (cells,). The other cells have no effect.
    """
    weights = takes_part / takes_part.sum().clamp(min=1)
    centre = weights @ (first + second) / 2
    first, second = F.normalize(first - centre, dim=1), F.normalize(second - centre, dim=1)
    is_compared = (takes_part & takes_part[:, None]) | torch.eye(len(first), dtype=torch.bool, device=first.device)
    logits = (first @ second.T / TEMPERATURE).masked_fill(~is_compared, -torch.inf)
    return weights @ ((logits.logsumexp(0) + logits.logsumexp(1)) / 2 - logits.diagonal())


def _embed_halves(batch: Batch, embed: Embed) -> Tensor:
    """Return the states of a batch's halves as (2, cells, width), without running its masked cells."""
    rows = len(batch["input_ids"])
    inputs = {name: each[rows // 3 :] if _has_rows(each, rows) else each for name, each in batch.items()}
    averaged = inputs.pop(HALVES).averaged[rows // 3 :]
    return embed(inputs, averaged).unflatten(0, (2, -1))


def _has_rows(column: Any, count: int) -> bool:
    return isinstance(column, Tensor) and column.shape[:1] == (count,)
