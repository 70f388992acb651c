"""`Corpus`: the documents in a user's files, to be tokenized once into a cache, or streamed."""

import copy
import dataclasses
import functools
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import describe_dropped
from hf_pretrain.data.text.columns import LEGACY_NOTICE, PAIRED_NOTICE, Example
from hf_pretrain.data.text.mixture import Mixture, shuffled_together
from hf_pretrain.data.text.shards import ReadingOptions, Shard, choose_held_out, find_shards, texts_in
from hf_pretrain.data.text.stores import DocumentStore, Joined
from hf_pretrain.data.text.streams import CorpusStream
from hf_pretrain.data.text.text_sources import TextSources, replay_notices
from hf_pretrain.data.text.token_cache import digest_of
from hf_pretrain.data.text.token_files.source import find_sources, open_sources, without_repeats
from hf_pretrain.data.text.token_files.views import as_shards, filtered
from hf_pretrain.data.text.tokenizing import KEEP_EVERYTHING, Encoder, LengthFilter
from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.files import cache
from hf_pretrain.files.checksums import json_digest
from hf_pretrain.files.finding import PathLike, as_list


class Corpus:
    """Documents from one or more sources. Each path is a file, folder, glob, saved dataset or Hub dataset name.

    Token files, which may also be named by their prefix, are read where they lie, and nothing is added to them.

    Args:
        weights: Each source's share of the tokens. Sources then repeat until every one has been used in full.
        legacy_files: Choose and read files as release 0.1.0 did, to go on with a run that it began: by suffix alone,
            text before token files, and source code and CSV by the line.
        reading: `encoding`, `text_unit` ("line" or "file"), `text_field`, `mode` ("auto", "pretrain" or "instruct"),
            `skip_broken_lines`, `dialogue_format` ("chat" or "paired") and `token_dtype` (of a bare `.bin`).
    """

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        *,
        weights: Sequence[float] | None = None,
        legacy_files: bool = False,
        **reading: Any,
    ) -> None:
        paths = as_list(paths)
        if not paths:
            raise InputError("No data was given. Name at least one file or folder.")
        if weights is not None and (len(weights) != len(paths) or not all(0 < w < math.inf for w in weights)):
            sources = counted(len(paths), "source")
            raise InputError(f"The weights are {list(weights)}, for {sources}. Give one above 0 for each source.")
        self._names = [os.fspath(path) for path in paths]
        self._weights = weights
        self._options = ReadingOptions(**reading)
        found = find_sources(paths, self._options.token_dtype, prefer_text=legacy_files)
        # Token files by the place of their source, which then has no shards.
        self._token_sources = {place: tokens for place, tokens in enumerate(found) if tokens}
        self._sources = [
            [] if tokens else find_shards(path, self._options, legacy=legacy_files)
            for path, tokens in zip(paths, found, strict=True)
        ]
        self._whole: Self | None = None  # The corpus of which `hold_out` left this one to train on.
        if weights is None:
            self._drop_repeats()

    def __str__(self) -> str:
        return ", ".join(self._names)

    @property
    def files(self) -> list[Path]:
        """The local files of all sources."""
        texts = [shard.origin for shard in itertools.chain(*self._sources) if isinstance(shard.origin, Path)]
        return [*texts, *(path for tokens in self._token_sources.values() for path in tokens.paths)]

    @property
    def tokenizer_path(self) -> Path | None:
        """The tokenizer that `hf-pretrain tokenize` saved with a source, if it wrote any."""
        return next(filter(None, (tokens.tokenizer_path for tokens in self._token_sources.values())), None)

    def texts(self) -> Iterator[str]:
        """Yield every document's text once. A dialogue yields each turn."""
        for tokens in self._token_sources.values():
            raise tokens.refuse_as_text()
        dropped = Counter[str]()
        for shard in itertools.chain(*self._sources):
            for _, raw in shard.read(self._options, dropped):
                if isinstance(raw, Example):
                    raise InputError(f"{shard.name}: holds token ids, not text. Give the tokenizer that made them.")
                yield from texts_in(raw)
        self._report(dropped)

    def hold_out(self, *, each_source: bool = False) -> tuple[Self, Self | None]:
        """Split off a fixed sample of under 1% of each source. Return the rest, and the sample or None if empty.

        With `each_source`, a source too small for that gives one document, if that is at most a tenth of it.
        """
        train, held_out = copy.copy(self), copy.copy(self)
        train._sources, held_out._sources, held_out._weights = [], [], None
        train._whole, held_out._whole = self, None
        for shards in self._sources:
            chosen = self._held_out_numbers(shards, each_source) if shards else {}
            pairs = [shard.split(frozenset(chosen.get(str(index), ()))) for index, shard in enumerate(shards)]
            train._sources.append([rest for rest, _ in pairs])
            held_out._sources.append([sample for _, sample in pairs if sample.only])
        train._token_sources, held_out._token_sources = {}, {}
        for place, tokens in self._token_sources.items():
            train._token_sources[place], held_out._token_sources[place] = tokens.hold_out(each_source)
        held_out._drop_repeats()  # Weighted data may name a path twice.
        return train, (held_out if any(held_out._sources) or held_out._token_sources else None)

    def tokenize(
        self,
        tokenizer: PreTrainedTokenizerBase,
        length_filter: LengthFilter = KEEP_EVERYTHING,
        workers: int = 0,
        *,
        start_token: bool = False,
        assistant_only: bool = False,
    ) -> DocumentStore:
        """Return the documents from the token cache, filling it first on `workers` processes (0: one per core).

        Args:
            start_token: Where the tokenizer adds no BOS, start each text with the token that generation starts from.
            assistant_only: In chats, label only the assistant's turns.
        """
        encoder = Encoder.for_files(tokenizer, length_filter, self._options, start_token, assistant_only)
        sources = self._tokenize_sources(encoder, workers)
        documents = self._join(sources)
        if self._weights is not None and len(sources) > 1:
            mixture = Mixture(sources, self._weights)
            mixture.start_token_id, documents = documents.start_token_id, mixture
            shares = ", ".join(f"{name} {times:.3g}" for name, times in zip(self._names, mixture.repeats, strict=True))
            notify_once(f"Times that each source is used in an epoch: {shares}.")
        digests = [source.digest for source in sources]
        documents.highest_id = max(filter(None, (source.highest_id for source in sources)), default=None)
        documents.older_readings = functools.partial(self._older_documents, tokenizer, length_filter, workers, digests)
        return documents

    def stream(
        self,
        tokenizer: PreTrainedTokenizerBase,
        length_filter: LengthFilter = KEEP_EVERYTHING,
        *,
        start_token: bool = False,
        assistant_only: bool = False,
    ) -> CorpusStream:
        """Return the documents as a stream that is tokenized during training. The keywords are as in `tokenize`."""
        encoder = Encoder.for_files(tokenizer, length_filter, self._options, start_token, assistant_only)
        stores = self._open_token_sources(encoder)
        sources = [
            as_shards(stores[place], name) if place in stores else self._sources[place]
            for place, name in enumerate(self._names)
        ]
        # Streaming is meant to avoid a full pass over the data, so the digest uses file sizes in place of contents.
        sizes = [[shard.outline() for shard in shards] for shards in self._sources]
        identity: list[Any] = [sizes, sorted(tokenizer.get_vocab().items())]
        if self._options.dialogue_format == "chat" or any(encoder.labeling):
            identity += [self._options.dialogue_format, tokenizer.chat_template, encoder.labeling]
        identity += [store.digest for store in stores.values()]
        digest = json_digest(identity, sort_keys=False)
        older = functools.partial(self._older_streams, tokenizer, length_filter)
        return CorpusStream(sources, self._weights, self._options, encoder, digest, older)

    def stamp(self) -> Any:
        """Return a cache key that changes with the files or the way they are read."""
        return [*self._text.stamp(), *(tokens.stamp() for tokens in self._token_sources.values())]

    @property
    def _text(self) -> TextSources:
        return TextSources(self._sources, self._options)

    def _drop_repeats(self) -> None:
        self._sources = _without_repeats(self._sources)
        kept = zip(self._token_sources, without_repeats([*self._token_sources.values()]), strict=True)
        self._token_sources = {place: tokens for place, tokens in kept if tokens.files}

    def _held_out_numbers(self, shards: list[Shard], at_least_one: bool) -> dict[str, list[int]]:
        """Return `choose_held_out` for a source, through the cache."""

        def choose(_: Path) -> cache.Summary:
            return {"numbers": choose_held_out(shards, self._options, at_least_one)}

        name = "held out, at least one" if at_least_one else "held out"
        return cache.cached([name, *TextSources([shards], self._options).stamp()], choose)[1]["numbers"]

    def _tokenize_sources(self, encoder: Encoder, workers: int) -> list[DocumentStore]:
        """Return each source's documents. Each has a cache entry of its own, so the others do not matter to it."""
        stores = self._open_token_sources(encoder)  # First, so that a fault in them shows before any long tokenizing.
        stamp = cache.tokenizer_stamp(encoder.tokenizer)
        if len(self._sources) > 1 and not stores and (released := self._text.find_released(encoder, stamp)):
            sources, summaries = released[0], [released[1]]
        else:
            sources, summaries = [], []
            for place, shards in enumerate(self._sources):
                if place in stores:
                    documents, summary = filtered(stores[place], encoder)
                elif not shards and self._token_sources:  # Its token files belong to an earlier source.
                    documents, summary = Joined([]), {"dropped": {}}
                else:
                    documents, summary = TextSources([shards], self._options).tokenize(encoder, stamp, workers)
                documents.highest_id = summary.get("highest_id")
                sources.append(documents)
                summaries.append(summary)
        for summary in summaries:
            replay_notices(summary)
        self._report(sum((Counter(summary["dropped"]) for summary in summaries), Counter()))
        if any(summary.get("has_start_tokens") for summary in summaries):
            for source in sources:
                source.start_token_id = encoder.start_token_id
        if not any(map(len, sources)):
            qualifier = " of min_tokens" if encoder.length_filter.min_tokens else ""
            raise InputError(f"{self}: holds no documents{qualifier}.")
        return sources

    def _open_token_sources(self, encoder: Encoder) -> dict[int, DocumentStore]:
        stores = open_sources([*self._token_sources.values()], encoder.tokenizer, encoder.labeling.assistant_only)
        return dict(zip(self._token_sources, stores, strict=True))

    def _join(self, sources: list[DocumentStore]) -> Joined:
        documents = Joined(sources)
        documents.start_token_id = next((s.start_token_id for s in sources if s.start_token_id is not None), None)
        documents.source_sizes = {}
        for name, source in zip(self._names, sources, strict=True):
            if self._weights is not None and not source.num_tokens:
                raise InputError(f"{name}: holds no documents, so it cannot have a weight.")
            documents.source_sizes.setdefault(name, len(source))  # A path that is named again adds no documents.
        return documents

    def _report(self, dropped: dict[str, int]) -> None:
        if what := describe_dropped(dropped):
            notify_once(f"{self}: left out {what}.")

    # The readings that runs of earlier releases began with. `as_recorded` chooses among them by a run's digest.

    def _paired(self) -> "Corpus":
        """Return the corpus with `legacy_files` and paired dialogues, which also change the sample that is held out."""
        if self._whole is not None:
            return self._whole._paired().hold_out()[0]
        reading = vars(self._options) | {"dialogue_format": "paired"}
        return Corpus(self._names, weights=self._weights, legacy_files=True, **reading)

    def _older_streams(self, tokenizer: PreTrainedTokenizerBase, length_filter: LengthFilter) -> Iterator[CorpusStream]:
        if not (paired := self._paired())._token_sources:
            yield paired.stream(tokenizer, length_filter)

    def _older_documents(
        self, tokenizer: PreTrainedTokenizerBase, length_filter: LengthFilter, workers: int, digests: list[str | None]
    ) -> Iterator[DocumentStore]:
        """Yield the documents with paired dialogues and no start token, then as `Encoder(legacy=True)` reads them.

        Args:
            digests: Those of the sources as they are read today. A reading that has the same needs no notice.
        """
        if (paired := self._paired())._token_sources:
            return
        for legacy, notice in ((False, PAIRED_NOTICE), (True, LEGACY_NOTICE)):
            if not legacy or paired._text.legacy_reading_differs(tokenizer):
                encoder = Encoder.for_files(tokenizer, length_filter, paired._options, False, False)
                sources = paired._tokenize_sources(dataclasses.replace(encoder, legacy=legacy), workers)
                documents = paired._as_one_entry(sources)
                documents.notice = None if [source.digest for source in sources] == digests else notice
                yield documents

    def _as_one_entry(self, sources: list[DocumentStore]) -> DocumentStore:
        """Join the sources with the digest and the weighing that they had when one cache entry held them all."""
        documents = self._join(sources)
        if len(sources) == 1:
            return documents
        documents.digest = cache.remembered(["digest", documents.digest], lambda: {"is": digest_of(documents)})["is"]
        return documents if self._weights is None else shuffled_together(documents, self._weights)


def _without_repeats(sources: list[list[Shard]]) -> list[list[Shard]]:
    """Remove repeated files. A file that several sources name stays in the first."""
    owners: dict[Any, Shard] = {}
    for shard in itertools.chain(*sources):
        owners.setdefault(shard.real_name, shard)
    kept = set(map(id, owners.values()))
    return [[shard for shard in shards if id(shard) in kept] for shards in sources]
