"""What streaming asks of a source of documents. A lane is one loader worker of one process."""

import abc
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from hf_pretrain.data.text.documents import Document


class Lane(NamedTuple):
    process: int = 0
    processes: int = 1
    worker: int = 0
    workers: int = 1


class Reader(abc.ABC):
    """One lane's documents of one epoch, a few at a time."""

    dropped: Counter[str]

    @abc.abstractmethod
    def __iter__(self) -> Iterator[list[Document]]: ...

    @abc.abstractmethod
    def cursor(self) -> Any:
        """The place after the documents given so far, in JSON's types."""


class DocumentStream(abc.ABC):
    allows_workers = True

    def with_legacy_reading(self) -> "DocumentStream":
        """The stream without loss masks and boundaries and with a repeated BOS, for a run that began so."""
        return self

    @abc.abstractmethod
    def reader(self, lane: Lane, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        """Between them, the lanes give every document of the epoch. With no `seed`, nothing is shuffled."""
