"""`Corpus`: the documents in a user's files, to be tokenized once into a cache, or streamed."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import describe_dropped
from hf_pretrain.data.text.columns import Example
from hf_pretrain.data.text.documents import Document, Documents, open_tokens, write_tokens
from hf_pretrain.data.text.shards import Raw, ReadingOptions, Shard, choose_held_out, find_shards, take_batch
from hf_pretrain.data.text.streams import CorpusStream
from hf_pretrain.data.text.tokenizing import Encoder, LengthFilter, map_in_order
from hf_pretrain.errors import InputError, collecting_notices, notify_once
from hf_pretrain.files import cache
from hf_pretrain.files.finding import PathLike, as_list

_BATCH_CHARACTERS = 1 << 20
_KEEP_EVERYTHING = LengthFilter()


class Corpus:
    """Documents from one or more sources. Each path is a file, folder, glob, saved dataset or Hub dataset name.

    Args:
        weights: Each source's share of the tokens. Sources then repeat until every one has been used in full.
        reading: `encoding`, `text_unit` ("line" or "file"), `text_field`, `mode` ("auto", "pretrain" or "instruct")
            and `skip_broken_lines`.
    """

    def __init__(
        self, paths: PathLike | Sequence[PathLike], *, weights: Sequence[float] | None = None, **reading: Any
    ) -> None:
        paths = as_list(paths)
        if not paths:
            raise InputError("No data was given. Name at least one file or folder.")
        if weights is not None and (len(weights) != len(paths) or not all(0 < w < math.inf for w in weights)):
            raise InputError(f"The weights are {list(weights)}. Give one above 0 for each of {len(paths)} sources.")
        self._names = [os.fspath(path) for path in paths]
        self._weights = weights
        self._options = ReadingOptions(**reading)
        self._sources = [find_shards(path) for path in paths]
        if weights is None:
            self._sources = _without_repeats(self._sources)

    def __str__(self) -> str:
        return ", ".join(self._names)

    @property
    def files(self) -> list[Path]:
        """The local files of all sources."""
        return [shard.origin for shard in itertools.chain(*self._sources) if isinstance(shard.origin, Path)]

    def texts(self) -> Iterator[str]:
        """Yield every document's text once. A dialogue yields each turn."""
        dropped = Counter[str]()
        for shard in itertools.chain(*self._sources):
            for _, raw in shard.read(self._options, dropped):
                if isinstance(raw, Example):
                    raise InputError(f"{shard.name}: holds token ids, not text. Give the tokenizer that made them.")
                yield from raw
        self._report(dropped)

    def hold_out(self) -> tuple[Self, Self | None]:
        """Split off a fixed sample of under 1% of each source. Return the rest, and the sample or None if empty."""
        train, held_out = copy.copy(self), copy.copy(self)
        train._sources, held_out._sources, held_out._weights = [], [], None
        for shards in self._sources:
            chosen = self._held_out_numbers(shards)
            pairs = [shard.split(frozenset(chosen.get(str(index), ()))) for index, shard in enumerate(shards)]
            train._sources.append([rest for rest, _ in pairs])
            held_out._sources.append([sample for _, sample in pairs if sample.only])
        return train, (held_out if any(held_out._sources) else None)

    def tokenize(
        self, tokenizer: PreTrainedTokenizerBase, length_filter: LengthFilter = _KEEP_EVERYTHING, workers: int = 0
    ) -> Documents:
        """Return the documents from the token cache, filling it first on `workers` processes (0: one per core)."""
        encoder = Encoder(tokenizer, length_filter)
        key = ["documents", self.stamp(), cache.tokenizer_stamp(tokenizer), dataclasses.astuple(length_filter)]
        # An entry under the bare key was written with legacy reading. It is reused if that makes no difference.
        if cache.has(key) and not self._legacy_reading_differs(tokenizer):
            return self._documents(key, encoder, workers)
        documents = self._documents([*key, "masks, boundaries and one BOS"], encoder, workers)
        documents.read_as_legacy = functools.partial(self._legacy_documents, key, encoder, workers)
        return documents

    def stream(
        self, tokenizer: PreTrainedTokenizerBase, length_filter: LengthFilter = _KEEP_EVERYTHING
    ) -> CorpusStream:
        """Return the documents as a stream that is tokenized during training."""
        # Streaming is meant to avoid a full pass over the data, so the digest uses file sizes in place of contents.
        sizes = [[(shard.size, sorted(shard.without)) for shard in shards] for shards in self._sources]
        identity = [sizes, sorted(tokenizer.get_vocab().items())]
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
        return CorpusStream(self._sources, self._weights, self._options, Encoder(tokenizer, length_filter), digest)

    def stamp(self) -> Any:
        """Return a cache key that changes with the files or the way they are read."""
        return [self._key(shards) for shards in self._sources]

    def _held_out_numbers(self, shards: list[Shard]) -> dict[str, list[int]]:
        """Return `choose_held_out` for a source, through the cache."""
        key = ["held out", self._key(shards)]
        return cache.cached(key, lambda _: {"numbers": choose_held_out(shards, self._options)})[1]["numbers"]

    def _legacy_documents(self, key: Any, encoder: Encoder, workers: int) -> Documents | None:
        """Return the documents as `Encoder(legacy=True)` reads them, or None if that makes no difference."""
        differs = self._legacy_reading_differs(encoder.tokenizer)
        return self._documents(key, dataclasses.replace(encoder, legacy=True), workers) if differs else None

    def _legacy_reading_differs(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Return whether any record has a loss mask, a boundary or its own BOS. The answer is cached."""
        bos = tokenizer.bos_token

        def differs(raw: Raw) -> bool:
            return (
                raw.has_masks_or_boundaries
                if isinstance(raw, Example)
                else bool(bos) and raw[0].lstrip().startswith(bos)
            )

        def scan(_: Path | None = None) -> cache.Summary:
            shards = itertools.chain(*self._sources)
            with collecting_notices(show=True) as notices:
                found = any(differs(raw) for shard in shards for _, raw in shard.read(self._options, Counter()))
            return {"found": found, "notices": notices}

        key = ["depends on the reading", self.stamp(), bos]
        summary = cache.cached(key, scan)[1] if cache.has(key) or cache.is_writable() else scan()
        _replay_notices(summary)
        return summary["found"]

    def _documents(self, key: Any, encoder: Encoder, workers: int) -> Documents:
        """Open the cache entry under `key`, writing it first if needed, and apply the sources' weights."""
        entry, summary = cache.cached(key, lambda entry: self._write(entry, encoder, workers))
        _replay_notices(summary)
        self._report(summary["dropped"])
        documents = open_tokens(entry, summary["digest"])
        if not len(documents):
            qualifier = " of min_tokens" if encoder.length_filter.min_tokens else ""
            raise InputError(f"{self}: holds no documents{qualifier}.")
        documents.source_sizes = {}
        for name, count in zip(self._names, summary["documents"], strict=True):
            documents.source_sizes.setdefault(name, count)  # A path that is named again adds no documents.
        return documents if self._weights is None else self._weigh(documents, summary["documents"], self._weights)

    def _key(self, shards: list[Shard]) -> Any:
        return [shard.stamp() for shard in shards], dataclasses.astuple(self._options)

    def _write(self, entry: Path, encoder: Encoder, workers: int) -> cache.Summary:
        """Tokenize the corpus into a cache entry, and return the entry's summary."""
        dropped, counts = Counter[str](), [0] * len(self._sources)

        def encoded() -> Iterator[list[Document]]:
            with tqdm(desc="Tokenizing", unit=" tokens", unit_scale=True, delay=2, disable=None) as progress:
                for source, (documents, filtered) in map_in_order(encoder, self._batches(dropped), workers):
                    counts[source] += len(documents)
                    dropped.update(filtered)
                    progress.update(sum(len(document.input_ids) for document in documents))
                    yield documents

        with collecting_notices(show=True) as notices:
            digest = write_tokens(entry, encoded())
        return {"digest": digest, "documents": counts, "dropped": dropped, "notices": notices}

    def _batches(self, dropped: Counter[str]) -> Iterator[tuple[int, list[Raw]]]:
        """Yield (source index, documents), in batches large enough to be worth sending to another process."""
        for source, shards in enumerate(self._sources):
            documents = (raw for shard in shards for _, raw in shard.read(self._options, dropped))
            while batch := take_batch(documents, _BATCH_CHARACTERS):
                yield source, batch

    def _weigh(self, documents: Documents, counts: list[int], weights: Sequence[float]) -> Documents:
        """Repeat sources until each has its share of the tokens. The largest for its weight is used exactly once."""
        sources = np.split(np.arange(len(documents)), np.cumsum(counts)[:-1])
        tokens = np.array([documents.lengths[source].sum() for source in sources])
        if not tokens.all():
            raise InputError(f"{self._names[tokens.argmin()]}: holds no documents, so it cannot have a weight.")
        repeats = np.asarray(weights) / tokens
        repeats /= repeats.min()
        shares = ", ".join(f"{name} {times:.3g}" for name, times in zip(self._names, repeats, strict=True))
        notify_once(f"Times that each source is used in an epoch: {shares}.")
        chosen = []
        for source, total, times in zip(sources, tokens, repeats, strict=True):
            shuffled = np.random.default_rng(0).permutation(source)
            part = shuffled[np.cumsum(documents.lengths[shuffled]) <= times % 1 * total]
            chosen += [np.tile(source, int(times)), part]
        return documents.select(np.concatenate(chosen))

    def _report(self, dropped: dict[str, int]) -> None:
        if what := describe_dropped(dropped):
            notify_once(f"{self}: left out {what}.")


def _replay_notices(summary: cache.Summary) -> None:
    """Give the notices that arose when a cache entry was written, so that a cache hit reports the same."""
    for notice in summary.get("notices", ()):
        notify_once(notice)


def _without_repeats(sources: list[list[Shard]]) -> list[list[Shard]]:
    """Remove repeated files. A file that several sources name stays in the first."""
    owners: dict[Any, Shard] = {}
    for shard in itertools.chain(*sources):
        owners.setdefault(shard.origin.resolve() if isinstance(shard.origin, Path) else shard.name, shard)
    kept = set(map(id, owners.values()))
    return [[shard for shard in shards if id(shard) in kept] for shards in sources]
