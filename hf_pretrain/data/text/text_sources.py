"""`TextSources`: tokenizes sources of text into the cache, and finds the entries that earlier releases wrote."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.chats import Chat
from hf_pretrain.data.text.columns import Example
from hf_pretrain.data.text.shards import Raw, ReadingOptions, Shard, take_batch, texts_in
from hf_pretrain.data.text.stores import Document, DocumentStore
from hf_pretrain.data.text.token_cache import cached_tokens, open_released_entry, write_tokens
from hf_pretrain.data.text.tokenizing import Encoder, map_in_order
from hf_pretrain.errors import collecting_notices, notify_once
from hf_pretrain.files import cache

_BATCH_CHARACTERS = 1 << 20
_WITH_MASKS = "masks, boundaries and one BOS"


@dataclass(frozen=True)
class TextSources:
    """The shards of one or more sources, with the options for reading them."""

    sources: Sequence[list[Shard]]
    options: ReadingOptions

    def stamp(self, dialogue_format: str | None = None) -> list[Any]:
        """Return each source's cache key. For paired dialogues it is the one that earlier releases wrote."""
        *options, own_format = dataclasses.astuple(self.options)[:6]
        ending = ["chat"] if (dialogue_format or own_format) == "chat" else []
        return [([shard.stamp() for shard in shards], (*options, *ending)) for shards in self.sources]

    def tokenize(self, encoder: Encoder, tokenizer_stamp: str, workers: int) -> tuple[DocumentStore, cache.Summary]:
        """Return the documents of one cache entry, which is filled first if it is new, and its summary."""
        write = functools.partial(self._write, encoder, workers)
        return cached_tokens(self._entry_key(encoder, tokenizer_stamp), write)

    def find_released(self, encoder: Encoder, tokenizer_stamp: str) -> tuple[list[DocumentStore], cache.Summary] | None:
        """Return each source's documents and a summary, if an earlier release put them all in one entry."""
        if (found := cache.find(self._entry_key(encoder, tokenizer_stamp))) and (stores := open_released_entry(*found)):
            return stores, found[1]
        return None

    def legacy_reading_differs(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Return whether any record has a loss mask, a boundary or its own BOS. The answer is cached."""
        bos = tokenizer.bos_token

        def differs(raw: Raw) -> bool:
            if isinstance(raw, Example):
                return raw.has_masks_or_boundaries
            return bool(bos) and texts_in(raw)[0].lstrip().startswith(bos)

        return self._has_any(["depends on the reading", self.stamp(), bos], differs)

    def _has_chats(self) -> bool:
        return self._has_any(["has chats", self.stamp()], lambda raw: isinstance(raw, Chat))

    def _has_any(self, key: Any, matches: Callable[[Raw], bool]) -> bool:
        """Return whether any document matches. The answer is cached under `key`."""

        def scan() -> cache.Summary:
            shards = itertools.chain(*self.sources)
            with collecting_notices(show=True) as notices:
                found = any(matches(raw) for shard in shards for _, raw in shard.read(self.options, Counter()))
            return {"found": found, "notices": notices}

        summary = cache.remembered(key, scan)
        replay_notices(summary)
        return summary["found"]

    def _entry_key(self, encoder: Encoder, tokenizer_stamp: str) -> list[Any]:
        """Return the key of the documents' entry: that of an older reading if there is one, and it reads the same."""
        ending = [tokenizer_stamp, dataclasses.astuple(encoder.length_filter)]
        key = ["documents", self.stamp(), *ending]
        if encoder.legacy:
            return key
        if any(encoder.labeling):
            return [*key, encoder.labeling._asdict()]
        paired = ["documents", self.stamp("paired"), *ending]
        if paired != key and any(map(cache.has, (paired, [*paired, _WITH_MASKS]))) and not self._has_chats():
            key = paired
        return key if cache.has(key) and not self.legacy_reading_differs(encoder.tokenizer) else [*key, _WITH_MASKS]

    def _write(self, encoder: Encoder, workers: int, entry: Path) -> cache.Summary:
        """Tokenize the shards into a cache entry, and return the entry's summary."""
        dropped, first_ids, count = Counter[str](), set[int](), 0
        highest_id: tuple[int, str] | None = None

        def read() -> Iterator[Raw]:
            nonlocal highest_id
            for shard in itertools.chain(*self.sources):
                for number, raw in shard.read(self.options, dropped):
                    if isinstance(raw, Example) and (highest_id is None or raw.highest_id > highest_id[0]):
                        highest_id = raw.highest_id, shard.place(number, self.options)
                    yield raw

        def batches() -> Iterator[tuple[None, list[Raw]]]:
            documents = read()
            while batch := take_batch(documents, _BATCH_CHARACTERS):
                yield None, batch

        def encoded() -> Iterator[list[Document]]:
            nonlocal count
            with tqdm(desc="Tokenizing", unit=" tokens", unit_scale=True, delay=2, disable=None) as progress:
                for _, (documents, counts) in map_in_order(encoder, batches(), workers):
                    count += len(documents)
                    dropped.update(counts)
                    first_ids.update(first for document in documents for first in document.input_ids[:1].tolist())
                    progress.update(sum(len(document.input_ids) for document in documents))
                    yield documents

        with collecting_notices(show=True) as notices:
            digest = write_tokens(entry, encoded())
        summary = {"digest": digest, "documents": [count], "dropped": dropped, "notices": notices}
        return summary | {"has_start_tokens": encoder.start_token_id in first_ids, "highest_id": highest_id}


def replay_notices(summary: cache.Summary) -> None:
    """Give the notices that arose when a cache entry was written, so that a cache hit reports the same."""
    for notice in summary.get("notices", ()):
        notify_once(notice)
