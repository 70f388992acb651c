"""Tokenizes text into documents, both from files and from a trainer's datasets, and filters them by length."""

import itertools
import os
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.columns import LEGACY_NOTICE, Example, notify_of_ignored_columns
from hf_pretrain.data.text.documents import Document, Documents, documents_in, notify_of_ignored_arrow_columns
from hf_pretrain.data.text.shards import Raw
from hf_pretrain.errors import InputError, notify_once

Tag = TypeVar("Tag")
Result = TypeVar("Result")

_MAX_WORKERS = 32
_ITEMS_BEFORE_POOL = 4  # Small inputs are done before starting processes would pay off.
_CHANCE_OF_FIRST_WINDOW = 0.25

_function: Callable[[Any], Any]  # What a pool worker runs. It is sent once, and not with every item.


@dataclass(frozen=True)
class LengthFilter:
    """Which documents to drop or cut, by their length in tokens. By default, none.

    Args:
        min_tokens: Drop shorter documents. The EOS counts.
        long_documents: For a document over `max_length`, keep all of it, its start, or a random window.
    """

    min_tokens: int = 0
    long_documents: Literal["keep", "truncate", "sample"] = "keep"
    max_length: int = 0
    seed: int = 0


@dataclass(frozen=True)
class Encoder:
    """Tokenizes and filters batches of raw documents. It can be pickled, to run in other processes."""

    tokenizer: PreTrainedTokenizerBase
    length_filter: LengthFilter
    legacy: bool = False
    """Ignore loss masks and boundaries and keep a repeated BOS, to resume a run that began that way."""

    def __call__(self, batch: Sequence[Raw], epoch: int = 0) -> tuple[list[Document], Counter[str]]:
        """Return the documents that are kept, and the counts of what was dropped."""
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
        """Yield the batch's documents in order, tokenizing all of its text in one call."""
        texts = [part for raw in batch if not isinstance(raw, Example) for part in raw]
        parts = iter(encode_texts(texts, self.tokenizer, self.legacy) if texts else ())
        for raw in batch:
            if not isinstance(raw, Example):
                ids = np.concatenate([np.array(part, dtype=np.int32) for part in itertools.islice(parts, len(raw))])
                yield Document(ids, ids)
            elif self.legacy and raw.has_masks_or_boundaries:
                notify_once(LEGACY_NOTICE)
                yield Document(raw.input_ids, raw.labels)
            else:
                yield from documents_in(raw)

    def _window(self, document: Document, epoch: int) -> Document:
        """Cut a long document down to `max_length` tokens."""
        start, size = 0, self.length_filter.max_length
        if self.length_filter.long_documents == "sample":
            # Seeded by the document itself, so that the choice does not depend on which worker reads it.
            rng = np.random.default_rng([self.length_filter.seed, epoch, zlib.crc32(document.input_ids.tobytes())])
            if rng.random() >= _CHANCE_OF_FIRST_WINDOW:
                start = int(rng.integers(len(document.input_ids) - size + 1))
        # The window keeps the document's last token, which for text is its EOS.
        return Document(*(np.append(column[start : start + size - 1], column[-1]) for column in document))


def encode_texts(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase, legacy: bool = False) -> list[list[int]]:
    """Tokenize texts with their special tokens, with at most one BOS at the start and an EOS at the end.

    Args:
        legacy: Keep a repeated BOS, to resume a run that began with it. Other lengths would pack into another order.
    """
    if tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no EOS token to end documents with. Set its `eos_token`.")
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"A document's `text` is {text!r:.40}, not a string. Filter such rows out of the dataset.")
    encoded = tokenizer(list(texts), return_attention_mask=False, verbose=False)["input_ids"] if texts else []
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    for ids in encoded:
        while not legacy and ids[:2] == [bos, bos]:  # A chat template writes one, and the tokenizer adds another.
            del ids[0]
    return [ids if ids[-1:] == [eos] else [*ids, eos] for ids in encoded]


def texts_of(examples: Iterable[Mapping[str, Any]]) -> list[Any]:
    """Return each example's `text`, with a notice for any other column that could matter."""
    texts = []
    for example in examples:
        notify_of_ignored_columns(example, used=["text"])
        texts.append(example.get("text"))
    return texts


def is_raw_text(example: Any, tokenizer: PreTrainedTokenizerBase | None) -> bool:
    """Return whether an example has `text` and no `input_ids`. If so, there must be a tokenizer."""
    if not isinstance(example, Mapping) or "input_ids" in example or "text" not in example:
        return False
    if tokenizer is None:
        raise InputError("The dataset has `text` but no `input_ids`. Pass a tokenizer as `processing_class`.")
    return True


def as_documents(
    dataset: Any, tokenizer: PreTrainedTokenizerBase | None, split: bool = True, legacy: bool = False
) -> Documents:
    """Return a map-style dataset as `Documents`, tokenizing its `text` if it has no `input_ids`."""
    from datasets import Dataset, DatasetDict

    if isinstance(dataset, Documents):
        return dataset
    if isinstance(dataset, DatasetDict):
        raise InputError(f"The dataset has the splits {list(dataset)}. Pass one of them.")
    if len(dataset) and is_raw_text(dataset[0], tokenizer):
        if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom":
            dataset = Dataset.from_dict({"text": texts_of(dataset[index] for index in range(len(dataset)))})
        notify_of_ignored_arrow_columns(dataset, used=["text"])
        dataset = dataset.with_format(None).map(
            lambda texts: {"input_ids": encode_texts(texts, tokenizer, legacy)},
            input_columns="text",
            remove_columns=dataset.column_names,
            batched=True,
            desc="Tokenizing",
        )
    return Documents(dataset, split=split, legacy=legacy)


def map_in_order(
    function: Callable[[Any], Result], tagged: Iterable[tuple[Tag, Any]], workers: int = 0
) -> Iterator[tuple[Tag, Result]]:
    """Yield (tag, function(item)) for each (tag, item), in order, computed on `workers` processes (0: one per core).

    Unlike `Executor.map`, this reads only a little ahead, so the input may be larger than memory.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = workers or min(cores, _MAX_WORKERS)
    tagged = iter(tagged)
    for tag, item in itertools.islice(tagged, None if workers == 1 else _ITEMS_BEFORE_POOL):
        yield tag, function(item)

    # The pool starts its processes at the first submission, if there is one.
    with ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(function,)) as pool:
        waiting: deque[tuple[Tag, Future[Result]]] = deque()
        for tag, item in tagged:
            waiting.append((tag, pool.submit(_call, item)))
            if len(waiting) > 2 * workers:
                tag, future = waiting.popleft()
                yield tag, future.result()
        yield from ((tag, future.result()) for tag, future in waiting)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _call(item: Any) -> Any:
    return _function(item)
