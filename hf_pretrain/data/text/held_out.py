"""Chooses documents to evaluate on without reading a whole source, so that a stream can have them too."""

import itertools
from collections import Counter

import numpy as np

from hf_pretrain.data.text.shards import ReadingOptions, Shard, size_of

# Under 1%, with room for documents that have more tokens to the character than the rest.
_SHARE = 0.009
_CHARACTERS_TO_SCAN = 1 << 25
_DOCUMENTS_TO_SCAN = 1 << 17
_SHARDS_TO_SCAN = 256


def choose_held_out(shards: list[Shard], options: ReadingOptions) -> dict[str, list[int]]:
    """Entry numbers by shard index: a random sample of the openings of shards spread over the source."""
    scanned = range(0, len(shards), len(shards) // _SHARDS_TO_SCAN + 1)
    candidates = []
    for index in scanned:
        room = _CHARACTERS_TO_SCAN // len(scanned)
        for number, raw in itertools.islice(shards[index].read(options, Counter()), _DOCUMENTS_TO_SCAN // len(scanned)):
            candidates.append((index, number, size_of(raw)))
            if (room := room - size_of(raw)) <= 0:
                break

    budget = _SHARE * sum(size for _, _, size in candidates)
    chosen: dict[str, list[int]] = {}
    for at in np.random.default_rng(0).permutation(len(candidates)):
        index, number, size = candidates[at]
        if size <= budget:
            budget -= size
            chosen.setdefault(str(index), []).append(number)
    return chosen
