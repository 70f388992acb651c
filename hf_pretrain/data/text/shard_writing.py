"""Tokenizes a corpus ahead of training, into shards in datatrove's layout.

Tasks share nothing but the folder, and take no lock. Each file appears whole under its name, and its bytes do not
depend on the task that wrote it. So a task may be killed, repeated, or run twice at once.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import operator
import os
import tempfile
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.data.text import shares
from hf_pretrain.data.text.chats import Chat
from hf_pretrain.data.text.manifest import (
    MANIFEST,
    PLAN,
    RECEIPTS,
    SUFFIXES,
    TOKENIZER,
    Manifest,
    Plan,
    Receipt,
    TokenizerRecord,
    receipt_name,
    shard_name,
)
from hf_pretrain.data.text.shards import Raw, ReadingOptions, Shard, find_shards, take_batch
from hf_pretrain.data.text.stores import Document
from hf_pretrain.data.text.token_files.source import find_sources
from hf_pretrain.data.text.tokenizing import (
    KEEP_EVERYTHING,
    Encoder,
    Labeling,
    LengthFilter,
    encode_texts,
    map_in_order,
)
from hf_pretrain.errors import InputError, check_range, counted, notify_once
from hf_pretrain.files.checksums import json_digest
from hf_pretrain.files.finding import PathLike, as_list
from hf_pretrain.files.writing import check_destination
from hf_pretrain.formats.reading import explained
from hf_pretrain.formats.tokenizers import load_tokenizer

_BATCH_CHARACTERS = 1 << 20
_DRAFT = ".draft-"


def tokenize_to_shards(
    paths: PathLike | Sequence[PathLike],
    output: PathLike,
    tokenizer: PreTrainedTokenizerBase | PathLike,
    length_filter: LengthFilter = KEEP_EVERYTHING,
    *,
    task: int = 0,
    num_tasks: int = 1,
    shard_size: int | None = None,
    workers: int = 0,
    start_token: bool = True,
    assistant_only: bool = False,
    **reading: Any,
) -> Manifest:
    """Tokenize one task's share of the data into the folder `output`. Return what all tasks have finished so far.

    Shards that are already there are verified, and written again if damaged. `paths` and `reading` are as in `Corpus`,
    and `length_filter`, `workers`, `start_token` and `assistant_only` as in its `tokenize`.

    Args:
        tokenizer: A tokenizer, or its file, folder or Hub name.
        shard_size: Bytes of input for each shard. By default 1/256 of the data, within 1 MiB to 1 GiB.
    """
    labeling, options = Labeling(start_token, assistant_only), ReadingOptions(**reading)
    job = ShardingJob(paths, output, tokenizer, length_filter, labeling, options, shard_size)
    return job.run(task, num_tasks, workers)


@dataclass(eq=False)
class _Reading:
    """What has been learnt of a shard's input so far."""

    index: int
    dropped: Counter[str] = field(default_factory=Counter)
    has_chats: bool = False


class ShardingJob:
    """The work that all tasks share. Building it checks the arguments and divides the data, but writes nothing."""

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        output: PathLike,
        tokenizer: PreTrainedTokenizerBase | PathLike,
        length_filter: LengthFilter,
        labeling: Labeling,
        options: ReadingOptions,
        shard_size: int | None,
    ) -> None:
        self._folder, self._options = Path(output).expanduser(), options
        check_destination(self._folder, is_file=False, overwrite=True)
        sources = [os.fspath(path) for path in as_list(paths)]
        self._inputs = shares.divide(_find_files(sources, self._folder, options), options, shard_size)

        if isinstance(tokenizer, PreTrainedTokenizerBase):
            name = tokenizer.name_or_path or type(tokenizer).__name__
        else:
            name, tokenizer = os.fspath(tokenizer), load_tokenizer(tokenizer)
        encode_texts([], tokenizer)  # Refuses a tokenizer without an EOS.
        self._encoder = Encoder.for_files(tokenizer, length_filter, options, *labeling)

        record = TokenizerRecord.of(tokenizer, name)
        dtype = "uint16" if record.vocab_size <= 1 << 16 else "uint32"
        settings = asdict(options) | self._encoder.labeling._asdict() | asdict(length_filter)
        del settings["skip_broken_lines"]  # It changes no shard that was finished without it.
        plan = Plan(record, dtype, sources, json_digest(shares.outline(self._inputs)), settings, len(self._inputs))
        with self._reporting_errors():
            self._plan = self._agree_with_folder(plan)

    def run(self, task: int, num_tasks: int, workers: int) -> Manifest:
        """Write the shards of one task that are missing or damaged, and the manifest if they were the last."""
        check_range("num_tasks", num_tasks, int, at_least=1)
        check_range("task", task, int, at_least=0, at_most=num_tasks - 1)
        check_range("workers", workers, int, at_least=0)
        if not (own := shares.share(self._inputs, task, num_tasks)):
            notify_once(
                f"Task {task} has nothing to do: the data makes {counted(len(self._inputs), 'shard')}. A smaller "
                "--shard_size gives more, but a compressed file cannot be cut."
            )
        with self._reporting_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
            _publish_json(self._folder, PLAN, asdict(self._plan))
            (self._folder / RECEIPTS).mkdir(exist_ok=True)
            _publish_tokenizer(self._folder, self._encoder.tokenizer)
            finished = Manifest.gather(self._folder, self._plan).shards
            intact = {shard.index for shard in finished if shard.index in own and self._verify(shard)}
            self._write([index for index in own if index not in intact], workers)
            return self._conclude()

    def _agree_with_folder(self, plan: Plan) -> Plan:
        """Return the folder's plan if it has an equal one. Another can be replaced only until it has a shard."""
        # Listed first: whatever another task writes meanwhile comes after its plan.
        is_empty = all(path.name.startswith(".") for path in self._folder.glob("*"))
        if (earlier := Plan.read(self._folder)) is None:
            if not is_empty:
                raise InputError(f"{self._folder}: already holds other files. Choose a new or empty folder.")
            return plan
        if (what := plan.difference(earlier)) and Manifest.gather(self._folder, earlier).shards:
            raise self._conflict(what)
        return plan if what else earlier

    def _verify(self, shard: Receipt) -> bool:
        """Return whether a finished shard is undamaged, and if so seal it anew. Its input must not have changed."""
        parts = self._inputs[shard.index]
        if shard.source_sha256 != shares.sha256_of(parts):
            raise self._conflict(f"version of {parts[0].origin}" + (" or of a file after it" if parts[1:] else ""))
        if shard.fault(self._folder, checksums=True):
            return False
        self._publish_receipt(shard)
        return True

    def _write(self, indices: list[int], workers: int) -> None:
        """Write these shards, on one pool of workers that reads ahead from one shard into the next."""
        with contextlib.closing(map_in_order(self._encoder, self._batches(indices), workers)) as encoded:
            shards = itertools.groupby(encoded, key=operator.itemgetter(0))
            for reading, results in tqdm(shards, "Tokenizing", len(indices), unit=" shards", delay=2, disable=None):
                self._write_shard(reading, (result for _, result in results))

    def _batches(self, indices: list[int]) -> Iterator[tuple[_Reading, list[Raw]]]:
        for index in indices:
            reading = _Reading(index)
            documents = shares.documents_of(
                self._inputs[index], self._options, self._plan.tokenizer.vocab_size, reading.dropped
            )
            yield reading, []  # So that an input without documents gets its receipt too.
            while batch := take_batch(documents, _BATCH_CHARACTERS):
                reading.has_chats |= any(isinstance(raw, Chat) for raw in batch)
                yield reading, batch

    def _write_shard(self, reading: _Reading, results: Iterable[tuple[list[Document], Counter[str]]]) -> None:
        parts, start = self._inputs[reading.index], self._encoder.start_token_id
        (self._folder / receipt_name(reading.index)).unlink(missing_ok=True)
        with _ShardWriter(self._folder, reading.index, self._plan) as writer:
            for documents, filtered in results:
                writer.add(documents)
                reading.dropped.update(filtered)
            writer.finish()
            if what := self._plan.difference(Plan.read(self._folder) or self._plan):  # Another job began meanwhile.
                raise self._conflict(what)
        receipt = Receipt(
            index=reading.index,
            plan=json_digest(self._plan.identity),
            source_sha256=shares.sha256_of(parts),
            documents=writer.documents,
            tokens=writer.tokens,
            has_chats=reading.has_chats,
            start_token_id=start if start in writer.first_ids else None,
            dropped=dict(sorted((+reading.dropped).items())),
            files=writer.files(),
        )
        for suffix in SUFFIXES - receipt.files.keys():
            receipt.path(self._folder, suffix).unlink(missing_ok=True)
        self._publish_receipt(receipt)

    def _publish_receipt(self, receipt: Receipt) -> None:
        _publish_json(self._folder, receipt_name(receipt.index), asdict(receipt))
        receipt.seal(self._folder)

    def _conclude(self) -> Manifest:
        """If every shard is finished, write the manifest, and delete the drafts that killed tasks left."""
        manifest = Manifest.gather(self._folder, self._plan)
        if not manifest.is_complete:
            return manifest
        if not manifest.documents:
            raise InputError(f"{', '.join(self._plan.sources)}: holds no documents, so {self._folder} has no tokens.")
        _publish_json(self._folder, MANIFEST, manifest.as_json())
        # A shard that is in the manifest but has no receipt may be under repair, in a draft.
        if all((self._folder / receipt_name(shard.index)).exists() for shard in manifest.shards):
            for draft in self._folder.glob(f"{_DRAFT}*"):
                draft.unlink(missing_ok=True)
        return manifest

    def _conflict(self, what: str) -> InputError:
        return InputError(f"{self._folder}: was begun with another {what}. Use the same, or a new folder.")

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = error.filename if error.filename and _DRAFT not in str(error.filename) else self._folder
            raise InputError(f"{place}: {error.strerror or error}. Mend that and repeat: no shard is lost.") from error


class _ShardWriter(contextlib.ExitStack):
    """Writes documents to a shard's files, which get their names when the block ends without an error."""

    def __init__(self, folder: Path, index: int, plan: Plan) -> None:
        super().__init__()
        self.documents, self.tokens, self.first_ids = 0, 0, set[int]()
        self._dtype, self._tokenizer = np.dtype(plan.dtype).newbyteorder("<"), plan.tokenizer
        self._open = functools.cache(lambda suffix: self.enter_context(_publishing(folder, shard_name(index) + suffix)))
        self._sizes, self._digests = Counter[str](), defaultdict[str, Any](hashlib.sha256)

    def add(self, documents: Sequence[Document]) -> None:
        if not documents:
            return
        ids, labels = (np.concatenate(column) for column in zip(*documents, strict=True))
        in_loss = labels != IGNORED_LABEL
        self._write(".ds", ids.astype(self._dtype))
        ends = self.tokens + np.cumsum([len(document.input_ids) for document in documents])
        self._write(".ds.index", ends.astype("<u8"))
        if self._sizes[".ds.loss"] or not in_loss.all():
            while earlier := min(self.tokens - self._sizes[".ds.loss"], _BATCH_CHARACTERS):
                self._write(".ds.loss", np.ones(earlier, dtype=bool))
            self._write(".ds.loss", in_loss)
        self.documents, self.tokens = self.documents + len(documents), int(ends[-1])
        self.first_ids.update(first for document in documents for first in document.input_ids[:1].tolist())

    def finish(self) -> None:
        """Write datatrove's metadata: the tokenizer and a token's bytes, then the tokens, exactly and rounded."""
        if self.documents:
            name = " ".join(self._tokenizer.name.replace("|", " ").split())
            text = f"{name}|{self._dtype.itemsize}\n{self.tokens}\n{tqdm.format_sizeof(self.tokens)}T"
            self._write(".ds.metadata", np.frombuffer(text.encode(errors="replace"), dtype=np.uint8))

    def files(self) -> dict[str, dict[str, Any]]:
        digests = sorted(self._digests.items())
        return {suffix: {"bytes": self._sizes[suffix], "sha256": digest.hexdigest()} for suffix, digest in digests}

    def _write(self, suffix: str, values: np.ndarray) -> None:
        self._sizes[suffix] += self._open(suffix).write(values.data)
        self._digests[suffix].update(values.data)


def _find_files(sources: list[str], folder: Path, options: ReadingOptions) -> list[Shard]:
    """Return the sources' files, each once."""
    if not sources:
        raise InputError("No data was given. Name at least one file or folder.")
    found: dict[Any, Shard] = {}
    for source in sources:
        if folder.resolve().is_relative_to(Path(source).expanduser().resolve()):
            raise InputError(f"{folder}: lies inside {source}, so it would be read as data. Choose another place.")
        if any(find_sources([source], options.token_dtype, prefer_text=True)):
            raise InputError(f"{source}: is already tokenized. Train on it as it is, or name the text.")
        for file in find_shards(source, options):
            found.setdefault(file.real_name, file)
    return list(found.values())


def _publish_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Save the tokenizer in the folder, in place of any that a failed first attempt left."""
    with explained(f"{tempfile.gettempdir()}: cannot save the tokenizer"), tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(Path(scratch, TOKENIZER))
        saved = {path.relative_to(scratch): path.read_bytes() for path in Path(scratch).rglob("*") if path.is_file()}
    for name, contents in saved.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with _publishing(folder, str(name)) as file:
            file.write(contents)
    for path in (folder / TOKENIZER).rglob("*"):
        if path.is_file() and path.relative_to(folder) not in saved:
            path.unlink(missing_ok=True)


def _publish_json(folder: Path, name: str, contents: Any) -> None:
    with _publishing(folder, name) as file:
        file.write(json.dumps(contents, indent=2).encode() + b"\n")


@contextlib.contextmanager
def _publishing(folder: Path, name: str) -> Iterator[BinaryIO]:
    """Like `atomic_write`, but for a file that other processes may be writing too, with the same bytes."""
    draft = folder / f"{_DRAFT}{uuid.uuid4().hex}"
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            draft.replace(folder / name)
        except FileNotFoundError:  # A task that completed the folder has deleted the draft.
            if not (folder / name).exists():
                raise
    finally:
        draft.unlink(missing_ok=True)
