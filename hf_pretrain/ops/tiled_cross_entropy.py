"""`linear_cross_entropy`'s loop for a matmul that allocates its own result, as oneDNN's does. CPU and fp32 only.

A chunk's logits are computed in tiles of the vocabulary, small enough for the cache and for the allocator to reuse.
Each tile gets its own softmax. Its share of the full softmax, known after the last tile, then scales the smaller factor
of each gradient matmul. The loss's other terms need only one logit or the mean logit, and use no tiles.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_pretrain.ops.cpu_matmul import Matmul
from hf_pretrain.ops.cpu_runtime import on_huge_pages, release_freed_memory

_ROWS_PER_CHUNK = 256
_TILE_WIDTH_PER_THREAD = 1024
_MAX_TILE_WIDTH = 8192
_LARGE_WEIGHT_BYTES = 2**25


class TiledCrossEntropy:
    """Computes the summed loss of `rows` (rows, width), and the `wanted` gradients of the rows, weight and bias."""

    def __init__(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool], matmul: Matmul
    ) -> None:
        self.rows, self.weight, self.matmul = rows, weight.contiguous(), matmul
        # A tile whose logits are all -inf would have no softmax.
        self.bias = None if bias is None else bias.float().clamp(min=torch.finfo(torch.float32).min)
        self.width = min(_TILE_WIDTH_PER_THREAD * torch.get_num_threads(), _MAX_TILE_WIDTH)
        self.spans = [slice(start, start + self.width) for start in range(0, len(weight), self.width)]
        if wanted[1] and weight.nbytes >= _LARGE_WEIGHT_BYTES:
            release_freed_memory()  # Memory peaks here, and large buffers cannot reuse the heap's free blocks.
        self.grad_rows, self.grad_weight, self.grad_bias = self.gradients = [
            on_huge_pages(rows.new_empty(shape)).zero_() if want else None
            for shape, want in zip((rows.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
        ]

    def run(
        self, targets: Tensor, smoothing: float, z_weight: float, report_z_loss: bool, chunk_size: int | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return the loss for `targets` (rows,), none of which may be -100, and the three gradients. Call it once."""
        chunk_size = min(chunk_size or _ROWS_PER_CHUNK, len(targets))
        buffer = on_huge_pages(self.rows.new_empty(chunk_size * len(self.weight)))
        chunks = [slice(start, start + chunk_size) for start in range(0, len(targets), chunk_size)]
        results = [self._softmax(chunk, targets[chunk], buffer, bool(z_weight)) for chunk in chunks]
        losses, at_target, peak_at = map(torch.cat, zip(*results, strict=True))
        if self.grad_weight is not None:  # Undo the transposition of each tile's block.
            for block in self.grad_weight.split(self.width):
                block.copy_(block.view(-1, len(block)).clone().T)

        losses -= (1 - smoothing) * self._logits_of(targets)
        self._add_gradients_of(targets, at_target - (1 - smoothing))
        if z_weight:
            peak = self._logits_of(peak_at)
            self._add_gradients_of(peak_at, 2 * z_weight * peak)
            if report_z_loss:
                losses += z_weight * peak.square()
        if smoothing:
            mean_weight, vocab_size = self.weight.mean(0), len(self.weight)
            losses -= smoothing * (self.rows @ mean_weight + (0 if self.bias is None else self.bias.mean()))
            mean_logit_gradients = mean_weight, self.rows.sum(0) / vocab_size, torch.tensor(len(self.rows) / vocab_size)
            for gradient, term in zip(self.gradients, mean_logit_gradients, strict=True):
                if gradient is not None:
                    gradient -= smoothing * term
        return losses.sum(), self.gradients

    def _softmax(self, chunk: slice, targets: Tensor, buffer: Tensor, find_peak: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Run a chunk's softmax, and add its part of the gradients.

        Returns:
            Each row's log normalizer, its target's probability, and with `find_peak` the id of its largest logit.
        """
        rows, vocab_size = self.rows[chunk], len(self.weight)
        count, row = len(rows), torch.arange(len(rows))
        tiles = [tile.view(count, -1) for tile in buffer[: count * vocab_size].split(count * self.width)]
        peaks, largest = rows.new_empty(2, len(tiles), count)
        columns = targets.new_zeros(len(tiles), count)
        for index, (span, tile) in enumerate(zip(self.spans, tiles, strict=True)):
            logits = self.matmul(rows, self.weight[span].T)
            if self.bias is not None:
                logits += self.bias[span]
            if find_peak:
                torch.max(logits, 1, out=(peaks[index], columns[index]))
            else:
                torch.amax(logits, 1, out=peaks[index])
            torch.amax(torch.softmax(logits, 1, out=tile), 1, out=largest[index])
        peak, peak_tile = peaks.max(0)
        totals = (peaks - peak).exp() / largest
        shares = totals / totals.sum(0)

        # Zero the targets' probabilities, and handle them apart: subtracting their 1s from a sum would lose digits.
        first = targets - targets % self.width
        place = first * count + row * (vocab_size - first).clamp(max=self.width) + (targets - first)
        at_target = buffer[place] * shares[targets // self.width, row]
        buffer[place] = 0
        self._add_gradients_of_tiles(chunk, tiles, shares)
        return peak + totals.sum(0).log(), at_target, peak_tile * self.width + columns[peak_tile, row]

    def _add_gradients_of_tiles(self, chunk: slice, tiles: list[Tensor], shares: Tensor) -> None:
        """Add the gradients of the tiles' probabilities, weighted by `shares` (tiles, rows).

        The weight's blocks stay transposed until the last chunk, since oneDNN would copy a transposed tile.
        """
        transposed = self.rows[chunk].T.contiguous()
        for span, tile, share in zip(self.spans, tiles, shares, strict=True):
            if self.grad_rows is not None:
                self.grad_rows[chunk].addcmul_(self.matmul(tile, self.weight[span]), share[:, None])
            if self.grad_weight is not None:
                self.grad_weight[span].view(len(transposed), -1).add_(self.matmul(transposed * share, tile))
            if self.grad_bias is not None:
                self.grad_bias[span].addmv_(tile.T, share)

    def _logits_of(self, ids: Tensor) -> Tensor:
        """Return each row's logit for its token in `ids` (rows,)."""
        return (self.rows * self.weight[ids]).sum(1) + (0 if self.bias is None else self.bias[ids])

    def _add_gradients_of(self, ids: Tensor, grad_logits: Tensor) -> None:
        """Add the gradients that come from one logit in each row. Both arguments are (rows,)."""
        if self.grad_rows is not None:
            self.grad_rows.addcmul_(self.weight[ids], grad_logits[:, None])
        if self.grad_weight is not None:
            self.grad_weight.index_add_(0, ids, self.rows * grad_logits[:, None])
        if self.grad_bias is not None:
            self.grad_bias.index_add_(0, ids, grad_logits)
