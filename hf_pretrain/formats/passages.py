"""Draws a random sample of a corpus for a tokenizer to train on, in one pass and in bounded memory."""

import heapq
import random
from collections.abc import Iterable, Iterator

from hf_pretrain.errors import InputError, notify_once

SAMPLE_CHARACTERS = 50_000_000
PASSAGE_CHARACTERS = 1024
PASSAGE_OVERHEAD = 64  # Counted against the sample, so that very short passages cannot take much more memory.


def sample_passages(texts: Iterable[str], seed: int) -> list[str]:
    """Return a uniform sample of the passages: each gets a random priority, and the highest that fit are kept."""
    generator = random.Random(seed)
    kept: list[tuple[float, str]] = []
    size, seen, highest_dropped = 0, 0, -1.0
    for text in texts:
        seen += len(text)
        for passage in passages_of(text):
            priority = generator.random()
            if priority < highest_dropped:
                continue
            heapq.heappush(kept, (priority, passage))
            size += len(passage) + PASSAGE_OVERHEAD
            while size > SAMPLE_CHARACTERS:
                highest_dropped, dropped = heapq.heappop(kept)
                size -= len(dropped) + PASSAGE_OVERHEAD
    sample = [passage for _, passage in kept]
    if not any(passage.strip() for passage in sample):
        raise InputError("There is no text to train a tokenizer on. Check the input files.")
    if highest_dropped >= 0:
        notify_once(f"Training the tokenizer on a random {sum(map(len, sample)):,} of the {seen:,} characters.")
    return sample


def passages_of(text: str) -> Iterator[str]:
    """Split a text into short passages, at spaces if possible. Those are dropped, as sentencepiece adds its own."""
    start = 0
    while len(text) - start > PASSAGE_CHARACTERS:
        space = text.rfind(" ", start + 1, start + PASSAGE_CHARACTERS)
        end = space if space >= 0 else start + PASSAGE_CHARACTERS
        yield text[start:end]
        start = end + (space >= 0)
    if start < len(text):
        yield text[start:]
