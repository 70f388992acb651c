"""Tokenises stored documents, and applies the filters that a user asked for."""

import itertools
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.columns import LEGACY_NOTICE, Example
from hf_pretrain.data.text.documents import Document, documents_in
from hf_pretrain.data.text.shards import Raw
from hf_pretrain.data.text.tokenizing import encode_texts
from hf_pretrain.errors import notify_once

_CHANCE_OF_THE_OPENING = 0.25


@dataclass(frozen=True)
class LengthFilter:
    """By default nothing is dropped.

    Args:
        min_tokens: Drop shorter documents. The EOS counts.
        long_documents: Of a document over `max_length`, keep everything, its start, or a random window.
    """

    min_tokens: int = 0
    long_documents: Literal["keep", "truncate", "sample"] = "keep"
    max_length: int = 0
    seed: int = 0


@dataclass(frozen=True)
class Encoder:
    tokenizer: PreTrainedTokenizerBase
    length_filter: LengthFilter
    legacy: bool = False
    """Ignore loss masks and boundaries and keep a repeated BOS, for a run that began so."""

    def __call__(self, batch: Sequence[Raw], epoch: int = 0) -> tuple[list[Document], Counter[str]]:
        """The documents that are kept, and what was dropped."""
        kept, dropped = [], Counter[str]()
        for document in self._documents(batch):
            length = len(document.input_ids)
            if length < self.length_filter.min_tokens:
                dropped.update(short_documents=1, short_document_tokens=length)
            elif self.length_filter.long_documents != "keep" and length > self.length_filter.max_length:
                dropped.update(cut_tokens=length - self.length_filter.max_length)
                kept.append(self._window(document, epoch))
            else:
                kept.append(document)
        return kept, dropped

    def _documents(self, batch: Sequence[Raw]) -> Iterator[Document]:
        texts = [part for raw in batch if not isinstance(raw, Example) for part in raw]
        parts = iter(encode_texts(texts, self.tokenizer, self.legacy) if texts else ())
        for raw in batch:
            if not isinstance(raw, Example):
                ids = np.concatenate([np.array(part, dtype=np.int32) for part in itertools.islice(parts, len(raw))])
                yield Document(ids, ids)
            elif self.legacy and raw.has_marks:
                notify_once(LEGACY_NOTICE)
                yield Document(raw.input_ids, raw.labels)
            else:
                yield from documents_in(raw)

    def _window(self, document: Document, epoch: int) -> Document:
        start, size = 0, self.length_filter.max_length
        if self.length_filter.long_documents == "sample":
            # Seeded by the document itself, so that the choice does not depend on who reads it.
            rng = np.random.default_rng([self.length_filter.seed, epoch, zlib.crc32(document.input_ids.tobytes())])
            if rng.random() >= _CHANCE_OF_THE_OPENING:
                start = int(rng.integers(len(document.input_ids) - size + 1))
        # The window ends as the document does: for text, in its EOS.
        return Document(*(np.append(column[start : start + size - 1], column[-1]) for column in document))
