"""`linear_cross_entropy`'s sweep for a product that allocates its own result, as oneDNN's does. CPU and fp32 only.

A chunk's logits come in tiles, small enough for the cache and for the allocator to reuse. Each tile gets a softmax of
its own. Its share of the whole softmax, known after the last tile, then scales the narrow factors of the gradients.
The loss's other terms read one word's logit, or the mean logit, and need no tile.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_pretrain.ops.cpu_memory import on_huge_pages, release_freed_memory
from hf_pretrain.ops.cpu_products import Product

_ROWS_PER_CHUNK = 256
_WORDS_PER_THREAD = 1024
_MOST_WORDS_PER_TILE = 8192
_LARGE_WEIGHT_BYTES = 2**25


class TiledSweep:
    """Sums the loss of `rows`, and the `wanted` ones of its gradients for the rows, the weight and the bias."""

    def __init__(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool], product: Product
    ) -> None:
        self.rows, self.weight, self.product = rows, weight.contiguous(), product
        # A tile whose words are all ruled out by -inf would have no softmax.
        self.bias = None if bias is None else bias.float().clamp(min=torch.finfo(torch.float32).min)
        self.width = min(_WORDS_PER_THREAD * torch.get_num_threads(), _MOST_WORDS_PER_TILE)
        self.spans = [slice(start, start + self.width) for start in range(0, len(weight), self.width)]
        if wanted[1] and weight.nbytes >= _LARGE_WEIGHT_BYTES:
            release_freed_memory()  # This is the step's peak, and its large buffers cannot use the heap's holes.
        self.grad_rows, self.grad_weight, self.grad_bias = self.gradients = [
            on_huge_pages(rows.new_empty(shape)).zero_() if want else None
            for shape, want in zip((rows.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
        ]

    def run(
        self, targets: Tensor, smoothing: float, z_weight: float, report_z_loss: bool, chunk_size: int | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        chunk_size = min(chunk_size or _ROWS_PER_CHUNK, len(targets))
        buffer = on_huge_pages(self.rows.new_empty(chunk_size * len(self.weight)))
        chunks = [slice(start, start + chunk_size) for start in range(0, len(targets), chunk_size)]
        results = [self._softmax(chunk, targets[chunk], buffer, bool(z_weight)) for chunk in chunks]
        losses, at_target, peak_at = map(torch.cat, zip(*results, strict=True))
        if self.grad_weight is not None:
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
            mean_word, words = self.weight.mean(0), len(self.weight)
            losses -= smoothing * (self.rows @ mean_word + (0 if self.bias is None else self.bias.mean()))
            slopes = mean_word, self.rows.sum(0) / words, torch.tensor(len(self.rows) / words)
            for gradient, slope in zip(self.gradients, slopes, strict=True):
                if gradient is not None:
                    gradient -= smoothing * slope
        return losses.sum(), self.gradients

    def _softmax(self, chunk: slice, targets: Tensor, buffer: Tensor, find_peak: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's log normaliser, its target's probability, and on request its likeliest word."""
        rows, words = self.rows[chunk], len(self.weight)
        count, row = len(rows), torch.arange(len(rows))
        tiles = [tile.view(count, -1) for tile in buffer[: count * words].split(count * self.width)]
        peaks, largest = rows.new_empty(2, len(tiles), count)
        columns = targets.new_zeros(len(tiles), count)
        for index, (span, tile) in enumerate(zip(self.spans, tiles, strict=True)):
            logits = self.product(rows, self.weight[span].T)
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

        # Targets leave their tiles. Taking their 1s from a sum over many rows would cancel its digits.
        first = targets - targets % self.width
        place = first * count + row * (words - first).clamp(max=self.width) + (targets - first)
        at_target = buffer[place] * shares[targets // self.width, row]
        buffer[place] = 0
        self._add_gradients_of_tiles(chunk, tiles, shares)
        return peak + totals.sum(0).log(), at_target, peak_tile * self.width + columns[peak_tile, row]

    def _add_gradients_of_tiles(self, chunk: slice, tiles: list[Tensor], shares: Tensor) -> None:
        """The weight's blocks stay transposed until the last chunk, since a left factor is copied if it has to be."""
        transposed = self.rows[chunk].T.contiguous()
        for span, tile, share in zip(self.spans, tiles, shares, strict=True):
            if self.grad_rows is not None:
                self.grad_rows[chunk].addcmul_(self.product(tile, self.weight[span]), share[:, None])
            if self.grad_weight is not None:
                self.grad_weight[span].view(len(transposed), -1).add_(self.product(transposed * share, tile))
            if self.grad_bias is not None:
                self.grad_bias[span].addmv_(tile.T, share)

    def _logits_of(self, words: Tensor) -> Tensor:
        return (self.rows * self.weight[words]).sum(1) + (0 if self.bias is None else self.bias[words])

    def _add_gradients_of(self, words: Tensor, slopes: Tensor) -> None:
        if self.grad_rows is not None:
            self.grad_rows.addcmul_(self.weight[words], slopes[:, None])
        if self.grad_weight is not None:
            self.grad_weight.index_add_(0, words, self.rows * slopes[:, None])
        if self.grad_bias is not None:
            self.grad_bias.index_add_(0, words, slopes)
