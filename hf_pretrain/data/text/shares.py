"""Divides files into the inputs of token shards, and those among tasks.

Only sizes decide, so every task finds the same division without reading the data, however many tasks there are.
"""

import bisect
import dataclasses
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.data.text.columns import Example
from hf_pretrain.data.text.shards import Raw, ReadingOptions, Shard
from hf_pretrain.errors import InputError, check_range

Input = list[Shard]
"""What one token shard is made from: small files, or a span of a large one."""

_USUAL_COUNT, _MOST_COUNT = 256, 1_000_000
_SMALLEST, _LARGEST = 1 << 20, 1 << 30
_BYTES_AT_ONCE = 1 << 20
_MOST_BYTES_TO_RECOUNT = 1 << 32


def divide(files: Sequence[Shard], options: ReadingOptions, shard_size: int | None) -> list[Input]:
    """Group and cut files, in order, into inputs of at most `shard_size` bytes, as far as their formats allow."""
    total = sum(file.size for file in files)
    if shard_size is None:  # Small enough to keep many tasks busy, and to lose little at a kill.
        shard_size = min(max(-(-total // _USUAL_COUNT), _SMALLEST), _LARGEST)
    check_range("shard_size", shard_size, int, at_least=total // _MOST_COUNT + 1)
    inputs: list[Input] = []
    room = -1
    for part in (part for file in files for part in _parts(file, options, shard_size)):
        size = part.size if isinstance(part.origin, Path) else shard_size  # A part of a Hub dataset has no known size.
        if size > room:
            inputs.append([])
            room = shard_size
        inputs[-1].append(part)
        room -= size
    return inputs


def outline(inputs: Sequence[Input]) -> list[list[tuple[str, int]]]:
    """Return the name and size of each part. Folders are left out, since machines may mount the data differently."""
    return [
        [(part.origin.name if isinstance(part.origin, Path) else part.name, part.size) for part in parts]
        for parts in inputs
    ]


def share(inputs: Sequence[Input], task: int, num_tasks: int) -> range:
    """Return the indices of a task's inputs: those whose middles lie in its equal part of all the bytes."""
    ends = list(itertools.accumulate((sum(part.size for part in parts) or 1 for parts in inputs), initial=0))
    owners = [(start + stop) * num_tasks // (2 * ends[-1]) for start, stop in itertools.pairwise(ends)]
    return range(bisect.bisect_left(owners, task), bisect.bisect_right(owners, task))


def documents_of(parts: Input, options: ReadingOptions, vocab_size: int, dropped: Counter[str]) -> Iterator[Raw]:
    """Yield an input's documents, and count what is skipped in `dropped`."""
    for part in parts:
        try:
            yield from _storable_documents(part, options, vocab_size, dropped)
        except InputError:
            # A span numbers its lines from its own start. Unless that is far in, meet the error again with its number.
            if part.span is not None and part.span.start <= _MOST_BYTES_TO_RECOUNT:
                start = dataclasses.replace(part, name=str(part.origin), span=range(part.span.stop))
                for _ in _storable_documents(start, options, vocab_size, Counter()):
                    pass
            raise


def sha256_of(parts: Input) -> str:
    """Return the checksum of an input's bytes."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part.origin, Path):
            with part.origin.open("rb") as file:
                file.seek(part.span.start if part.span else 0)
                for done in range(0, part.size, _BYTES_AT_ONCE):
                    digest.update(file.read(min(_BYTES_AT_ONCE, part.size - done)))
    return digest.hexdigest()


def _storable_documents(part: Shard, options: ReadingOptions, vocab_size: int, dropped: Counter[str]) -> Iterator[Raw]:
    """Yield a part's documents. Refuse a record of ids that a shard cannot hold."""
    for number, raw in part.read(options, dropped):
        fault = None
        if isinstance(raw, Example):
            if (highest := raw.input_ids.max()) >= vocab_size:
                fault = f"the id {highest} is outside the vocabulary of {vocab_size:,}. Give its own tokenizer."
            elif ((raw.labels != raw.input_ids) & (raw.labels != IGNORED_LABEL)).any():
                fault = "shards cannot hold labels that are neither the ids nor -100. Train on the file as it is."
        if fault:
            raise InputError(f"{part.place(number, options)}: {fault}")
        yield raw


def _parts(file: Shard, options: ReadingOptions, shard_size: int) -> list[Shard]:
    if file.size <= shard_size or not file.is_divisible(options):
        return [file]
    count = -(-file.size // shard_size)
    spans = itertools.starmap(range, itertools.pairwise(file.size * number // count for number in range(count + 1)))
    return [
        dataclasses.replace(file, name=f"{file.name} from byte {span.start:,}", size=len(span), span=span)
        for span in spans
    ]
