"""Windows end to end, in the order of RWKV's trainer: a permutation that takes no memory, however long the data is.

Cubing permutes the numbers modulo a prime p with p % 3 == 2, and so does multiplying by any factor below p.
"""

import math
from collections.abc import Sequence

import numpy as np

from hf_pretrain.data.rows import Batch
from hf_pretrain.data.text.long_text import RandomWindows, TokenSequence


def magic_prime(limit: int) -> int:
    """Return the largest prime p below `limit` with p % 3 == 2, or 0 if there is none."""
    candidates = range(limit - 1 - limit % 3, 1, -3)
    return next((p for p in candidates if all(p % divisor for divisor in range(2, math.isqrt(p) + 1))), 0)


class CubicWindows(RandomWindows):
    """Windows that do not overlap, each once an epoch. The few that the original leaves out come last.

    Args:
        seed: With None, the first epoch has the original's order. Any other epoch draws its own, and shifts all
            windows by less than one, so that the text is cut in other places.
    """

    def __init__(self, tokens: TokenSequence, max_length: int, seed: int | None = None) -> None:
        super().__init__(tokens, max_length, (len(tokens) - 1) // max_length, seed or 0)
        self.prime, self._starts_as_original = magic_prime(len(tokens) // max_length), seed is None
        self.digest = tokens.digest and f"{len(tokens):,} tokens ({tokens.digest}), cubic order, seed {seed}"

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        factor, first, shift = self._order(epoch)
        last = len(self.tokens) - self.max_length - 1
        starts = []
        for position in map(int, positions):  # The cube overflows int64.
            window = factor * (position + first) ** 3 % self.prime if position < self.prime else position
            starts.append(min(window * self.max_length + shift, last) if position < len(self) else len(self.tokens))
        return self._cut(starts)

    def _order(self, epoch: int) -> tuple[int, int, int]:
        """Return an epoch's factor, the first number that it cubes, and the tokens by which its windows are shifted."""
        if epoch == 0 and self._starts_as_original:
            return int(self.prime * (math.sqrt(5) - 1) / 2), 1, 0
        bound = max(self.prime, 2)
        return tuple(
            np.random.default_rng([self.seed, epoch]).integers([1, 0, 0], [bound, bound, self.max_length]).tolist()
        )
