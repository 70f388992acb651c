"""Tokenizes text into documents, both from files and from a trainer's datasets, and filters them by length."""

import itertools
import multiprocessing
import os
import signal
import threading
import zlib
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import IGNORED_LABEL, describe_dropped
from hf_pretrain.data.text.chat_encoding import ChatEncoder
from hf_pretrain.data.text.chats import CHAT_LAYOUTS, Chat
from hf_pretrain.data.text.columns import LEGACY_NOTICE, notify_of_ignored_columns
from hf_pretrain.data.text.documents import Documents, documents_in, notify_of_ignored_arrow_columns
from hf_pretrain.data.text.records import BrokenRecord, without_nested_nulls
from hf_pretrain.data.text.shards import Raw, ReadingOptions
from hf_pretrain.data.text.stores import Document, DocumentStore
from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.formats.start_token import missing_start

Tag = TypeVar("Tag")
Result = TypeVar("Result")

_CHAT_COLUMNS = ("messages", "conversations")
_CHATS_AT_ONCE = 1000
_MAX_WORKERS = 32
_ITEMS_BEFORE_POOL = 4  # Small inputs are done before starting processes would pay off.
_CHANCE_OF_FIRST_WINDOW = 0.25

_function: Callable[[Any], Any]  # What a pool worker runs. It is sent once, and not with every item.


@dataclass(frozen=True)
class LengthFilter:
    """Which documents to drop or cut, by their length in tokens. By default, none.

    Args:
        min_tokens: Drop shorter documents. The EOS counts, and a start token does not.
        long_documents: For a document over `max_length`, keep all of it, its start, or a random window.
    """

    min_tokens: int = 0
    long_documents: Literal["keep", "truncate", "sample"] = "keep"
    max_length: int = 0
    seed: int = 0


KEEP_EVERYTHING = LengthFilter()


class Labeling(NamedTuple):
    """Which tokens of a text or a chat become labels. By default, all but the first."""

    start_token: bool = False
    """Start each text with `missing_start`, so that its first token is a label."""
    assistant_only: bool = False


DEFAULT_LABELING = Labeling()


@dataclass(frozen=True)
class Encoder:
    """Tokenizes and filters batches of raw documents. It can be pickled, to run in other processes."""

    tokenizer: PreTrainedTokenizerBase
    length_filter: LengthFilter
    legacy: bool = False
    """Ignore loss masks and boundaries and keep a repeated BOS, to resume a run that began that way."""
    labeling: Labeling = DEFAULT_LABELING
    skip_refused_chats: bool = False

    @classmethod
    def for_files(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        length_filter: LengthFilter,
        options: ReadingOptions,
        start_token: bool,
        assistant_only: bool,
    ) -> Self:
        """Return the encoder of documents that are read from files with these options."""
        if assistant_only and options.dialogue_format == "paired":
            raise InputError("assistant_only needs chats, but dialogues are paired. Use --dialogue_format chat.")
        labeling = Labeling(start_token and missing_start(tokenizer) is not None, assistant_only)
        return cls(tokenizer, length_filter, labeling=labeling, skip_refused_chats=options.skip_broken_lines)

    @property
    def start_token_id(self) -> int | None:
        """The id that is put before each text, beyond what the tokenizer adds."""
        return missing_start(self.tokenizer) if self.labeling.start_token else None

    def __call__(self, batch: Sequence[Raw], epoch: int = 0) -> tuple[list[Document], Counter[str]]:
        """Return the documents that are kept, and the counts of what was dropped."""
        kept, dropped, start = [], Counter[str](), [self.start_token_id]
        for document in self._documents(batch, dropped):
            length = len(document.input_ids)
            own_length = length - (length > 1 and document.input_ids[:1].tolist() == start)
            if own_length < self.length_filter.min_tokens:
                dropped.update(short_documents=1, short_document_tokens=own_length)
            elif self.length_filter.long_documents != "keep" and length > self.length_filter.max_length:
                dropped.update(cut_tokens=length - self.length_filter.max_length)
                kept.append(self._window(document, epoch))
            else:
                kept.append(document)
        return kept, dropped

    def _documents(self, batch: Sequence[Raw], dropped: Counter[str]) -> Iterator[Document]:
        """Yield the batch's documents in order, tokenizing all of its plain text in one call."""
        texts, start = [part for raw in batch if isinstance(raw, list) for part in raw], self.start_token_id
        has_chats = any(isinstance(raw, Chat) for raw in batch)
        parts = iter(encode_texts(texts, self.tokenizer, self.legacy) if texts or has_chats else ())
        if texts and self.labeling.assistant_only:
            notify_once("assistant_only applies to chats. Plain text is trained on in full.")
        if has_chats:
            encode_chat = ChatEncoder(self.tokenizer, start, self.labeling.assistant_only)
        for raw in batch:
            if isinstance(raw, list):
                ids = np.concatenate([np.array(part, dtype=np.int32) for part in itertools.islice(parts, len(raw))])
                if start is not None and ids[0] != start:
                    ids = np.insert(ids, 0, start)
                yield Document(ids, ids)
            elif isinstance(raw, Chat):
                yield from self._chat(encode_chat, raw, dropped)
            elif self.legacy and raw.has_masks_or_boundaries:
                notify_once(LEGACY_NOTICE)
                yield Document(raw.input_ids, raw.labels)
            else:
                yield from documents_in(raw)

    def _chat(self, encode: ChatEncoder, chat: Chat, dropped: Counter[str]) -> Iterator[Document]:
        """Yield the chat's document, or count why it has none."""
        if not chat.messages:
            dropped["empty_documents"] += 1
            return
        try:
            document = encode(chat, dropped)
        except BrokenRecord as fault:
            if not self.skip_refused_chats:
                raise InputError(f"{fault} Fix it, use another template, or pass --skip_broken_lines.") from None
            dropped["refused_chats"] += 1
            return
        if (document.labels == IGNORED_LABEL).all():
            dropped["unanswered_chats"] += 1
        else:
            yield document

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
    """Return whether an example has `text` or a chat, and no `input_ids`. If so, there must be a tokenizer."""
    if not isinstance(example, Mapping) or "input_ids" in example:
        return False
    if (column := next((name for name in ("text", *_CHAT_COLUMNS) if name in example), None)) is None:
        return False
    if tokenizer is None:
        raise InputError(f"The dataset has `{column}` but no `input_ids`. Pass a tokenizer as `processing_class`.")
    return True


def encode_examples(examples: Sequence[Mapping[str, Any]], encoder: Encoder, dropped: Counter[str]) -> list[Document]:
    """Tokenize a dataset's examples. One with both `text` and a chat is read as text, unless `assistant_only`."""
    batch: list[Raw] = []
    for example in examples:
        column = next((name for name in _CHAT_COLUMNS if example.get(name) is not None), None)
        if column is None or (example.get("text") is not None and not encoder.labeling.assistant_only):
            batch.append(texts_of([example]))
            continue
        notify_of_ignored_columns(example, used=())
        try:
            batch.append(CHAT_LAYOUTS[column,](without_nested_nulls(example), dropped))
        except BrokenRecord as fault:
            raise InputError(f"In a chat of the dataset, {fault}") from None
    documents, counts = encoder(batch)
    dropped.update(counts)
    return documents


def as_documents(
    dataset: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    split: bool = True,
    legacy: bool = False,
    labeling: Labeling = DEFAULT_LABELING,
) -> DocumentStore:
    """Return a map-style dataset as `Documents`, tokenizing its `text` or chats if it has no `input_ids`."""
    from datasets import DatasetDict

    if isinstance(dataset, DocumentStore):
        return dataset
    if isinstance(dataset, DatasetDict):
        raise InputError(f"The dataset has the splits {list(dataset)}. Pass one of them.")
    if len(dataset) and is_raw_text(dataset[0], tokenizer):
        encoder = Encoder(tokenizer, KEEP_EVERYTHING, legacy, labeling)
        has_chats = any(name in dataset[0] for name in _CHAT_COLUMNS)
        dataset = _tokenize_chats(dataset, encoder) if has_chats else _tokenize_texts(dataset, encoder)
    return Documents(dataset, split=split, legacy=legacy)


def _tokenize_texts(dataset: Any, encoder: Encoder) -> Any:
    """Return a dataset of `input_ids`, through the cache of `datasets`."""
    from datasets import Dataset

    if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom":
        dataset = Dataset.from_dict({"text": texts_of(dataset[index] for index in range(len(dataset)))})
    notify_of_ignored_arrow_columns(dataset, used=["text"])
    return dataset.with_format(None).map(
        lambda texts: {"input_ids": [document.input_ids for document in encoder([[text] for text in texts])[0]]},
        input_columns="text",
        remove_columns=dataset.column_names,
        batched=True,
        desc="Tokenizing",
    )


def _tokenize_chats(dataset: Any, encoder: Encoder) -> list[dict[str, np.ndarray]]:
    """Return examples of `input_ids` and `labels`, in memory, and say what the template left out."""
    dropped, examples = Counter[str](), []
    for start in range(0, len(dataset), _CHATS_AT_ONCE):
        batch = [dataset[index] for index in range(start, min(start + _CHATS_AT_ONCE, len(dataset)))]
        examples += [document._asdict() for document in encode_examples(batch, encoder, dropped)]
    if what := describe_dropped(dropped):
        notify_once(f"A dataset of {counted(len(dataset), 'chat')}: left out {what}.")
    return examples


def map_in_order(
    function: Callable[[Any], Result], tagged: Iterable[tuple[Tag, Any]], workers: int = 0
) -> Generator[tuple[Tag, Result]]:
    """Yield (tag, function(item)) for each (tag, item), in order, computed on `workers` processes (0: one per core).

    Unlike `Executor.map`, this reads only a little ahead, so the input may be larger than memory. The workers
    end with this process, however it ends.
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
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent answers it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A trainer's handler, if inherited, would only note the signal.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Wait on a pipe that closes when the parent ends. An orphan would wait for work forever, and keep its locks."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
