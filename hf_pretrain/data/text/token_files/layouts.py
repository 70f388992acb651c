"""The layouts of token files: where each keeps its ids and its documents' bounds, and whether the two agree.

Opening a file reads only its header and the end of its index. `Index.check` reads the rest. Numbers are little-endian.
"""

import abc
import functools
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hf_pretrain.data.text.token_files.arrays import FileArray
from hf_pretrain.errors import InputError

BARE_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
MEGATRON_MAGIC, _OLD_MEGATRON_MAGIC = b"MMIDIDX\0\0", b"TNTIDX"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type of the ids, sequences, documents plus one.
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_LLMC_HEADER = struct.Struct("<3i1012x")  # Magic, version, tokens.
_LLMC_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_COPY_AGAIN = "Copy the files again."


class Index(abc.ABC):
    """Where the documents lie among a file's tokens."""

    path: Path

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def offsets(self, start: int, stop: int) -> np.ndarray:
        """As in `DocumentStore`."""

    @abc.abstractmethod
    def bounds(self, document: int) -> tuple[int, int]:
        """Return the two `offsets` of one document, without the cost of making arrays."""

    @abc.abstractmethod
    def check(self) -> None:
        """Read the whole index, and raise `InputError` where it contradicts itself."""


@dataclass(frozen=True)
class TokenFile:
    """A file of ids, with its index and its loss mask if it has them."""

    ids: FileArray
    index: Index | None = None
    loss_mask: FileArray | None = None
    separator_leads: bool = False
    """Whether a separator comes before each document, and not after it."""
    may_straddle: bool = False
    """Whether the last document may go on in the next shard."""
    digest: str | None = None
    """Set if a manifest vouches for the contents, which then need no scan."""

    @property
    def path(self) -> Path:
        return self.ids.path

    @functools.cached_property
    def real_path(self) -> Path:
        return self.path.resolve()

    @property
    def paths(self) -> list[Path]:
        return [part.path for part in (self.ids, self.index, self.loss_mask) if part is not None]


class EndsIndex(Index):
    """The count of tokens up to the end of each document: datatrove's index, and the one that the cache keeps."""

    def __init__(self, path: Path) -> None:
        self.path, self.ends = path.absolute(), FileArray.of(path, "<i8")

    def __len__(self) -> int:
        return self.ends.size

    def offsets(self, start: int, stop: int) -> np.ndarray:
        ends = self.ends.mapped()
        return ends[start - 1 : stop] if start else np.append(0, ends[:stop])

    def bounds(self, document: int) -> tuple[int, int]:
        ends = self.ends.mapped()
        return ends.item(document - 1) if document else 0, ends.item(document)

    def check(self) -> None:
        if (entry := _first_decrease(self.ends)) is not None:
            raise InputError(f"{self.path}, document {entry + 1:,}: ends before it starts. {_COPY_AGAIN}")


@dataclass(frozen=True)
class MegatronIndex(Index):
    """Megatron's index. It locates sequences, and a document is any number of them."""

    path: Path
    lengths: FileArray
    byte_offsets: FileArray
    first_sequences: FileArray
    ids: FileArray

    def __len__(self) -> int:
        return self.first_sequences.size - 1

    def offsets(self, start: int, stop: int) -> np.ndarray:
        sequences, last = self.first_sequences.mapped()[start : stop + 1], self.lengths.size - 1
        starts = self.byte_offsets.mapped()[np.minimum(sequences, last)] // self.ids.dtype.itemsize
        return np.where(sequences > last, self.ids.size, starts)

    def bounds(self, document: int) -> tuple[int, int]:
        sequences, offsets, width = self.first_sequences.mapped(), self.byte_offsets.mapped(), self.ids.dtype.itemsize
        first, following = sequences.item(document), sequences.item(document + 1)
        stop = offsets.item(following) // width if following < len(offsets) else self.ids.size
        return offsets.item(first) // width if first < following else stop, stop

    def check(self) -> None:
        end = 0
        for (first, lengths), (_, offsets) in zip(self.lengths.parts(), self.byte_offsets.parts(), strict=True):
            sizes = lengths.astype(np.int64) * self.ids.dtype.itemsize
            expected = end + np.cumsum(sizes) - sizes
            if (wrong := (offsets != expected) | (lengths < 0)).any():
                at = int(wrong.argmax())
                raise InputError(
                    f"{self.path}, sequence {first + at + 1:,}: has {lengths[at]:,} tokens from byte {offsets[at]:,}, "
                    f"but the lengths before it end at byte {expected[at]:,}. {_COPY_AGAIN}"
                )
            end += int(sizes.sum())
        if (entry := _first_decrease(self.first_sequences)) is not None:
            raise InputError(f"{self.path}, document {max(entry, 1):,}: ends before it starts. {_COPY_AGAIN}")
        first, last = int(self.first_sequences.read(0, 1)[0]), _last_of(self.first_sequences)
        if (first, last) != (0, self.lengths.size):
            raise InputError(
                f"{self.path}, document {1 if first else len(self):,}: the documents span the sequences from {first:,} "
                f"to {last:,}, but there are {self.lengths.size:,}. Write the index again, ending every document."
            )


def open_token_file(path: Path, bare_dtype: str | None) -> TokenFile:
    """Open a `.ds` or a `.bin`. A `.bin` is Megatron's if it has an `.idx`, llm.c's if it has its header, or bare."""
    if path.suffix == ".ds":
        return _open_datatrove(path, bare_dtype)
    if path.with_suffix(".idx").exists():
        return _open_megatron(path, path.with_suffix(".idx"))
    if has_llmc_header(path):
        return _open_llmc(path)
    return TokenFile(_bare_ids(path, bare_dtype, f"no {path.stem}.idx and no header"), may_straddle=True)


def has_llmc_header(path: Path) -> bool:
    return int.from_bytes(head_of(path, 4), "little") in _LLMC_FORMATS


def head_of(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _open_megatron(path: Path, index: Path) -> TokenFile:
    head = head_of(index, _MEGATRON_HEADER.size)
    if head.startswith(_OLD_MEGATRON_MAGIC):
        raise InputError(f"{index}: Megatron's old `lazy` or `cached` layout. Write it with --dataset-impl mmap.")
    if not MEGATRON_MAGIC.startswith(head[: len(MEGATRON_MAGIC)]):
        raise InputError(f"{index}, byte 0: not Megatron's index, which starts with MMIDIDX.")
    _, version, code, sequences, bounds = _unpack(_MEGATRON_HEADER, index)
    if version != 1 or code not in _MEGATRON_DTYPES or not bounds:
        raise InputError(
            f"{index}, header: has version {version}, type {code} and {bounds - 1:,} documents. Only version 1 and "
            "the types 1 to 8 can be read."
        )
    lengths = FileArray.of(index, "<i4", _MEGATRON_HEADER.size, sequences)
    byte_offsets = FileArray.of(index, "<i8", lengths.start + 4 * sequences, sequences)
    first_sequences = FileArray.of(index, "<i8", byte_offsets.start + 8 * sequences, bounds)
    end = first_sequences.start + 8 * bounds
    if index.stat().st_size != end + sequences:  # A multimodal index has one more byte for each sequence.
        _check_size(index, end, "its header")

    dtype, last_offset, last_length = np.dtype(_MEGATRON_DTYPES[code]), _last_of(byte_offsets), _last_of(lengths)
    if dtype.kind == "f":  # Megatron's forks disagree about which of the two codes is the wider.
        dtype = np.dtype("<f8" if last_offset + 8 * last_length == path.stat().st_size else "<f4")
    _check_size(path, last_offset + last_length * dtype.itemsize, index.name)
    ids = FileArray.of(path, dtype)
    return TokenFile(ids, MegatronIndex(lengths.path, lengths, byte_offsets, first_sequences, ids))


def _open_datatrove(path: Path, bare_dtype: str | None) -> TokenFile:
    index_path, mask_path, metadata = (Path(f"{path}.{suffix}") for suffix in ("index", "loss", "metadata"))
    width, count = _datatrove_metadata(metadata)
    index = EndsIndex(index_path) if index_path.exists() else None
    if index is not None:
        count = _last_of(index.ends)
    if count is None:
        ids = FileArray.of(path, f"<u{width}") if width else _bare_ids(path, bare_dtype, "no index and no metadata")
    else:
        width = width or (4 if path.stat().st_size > 2 * count + 2 else 2)
        _check_size(path, count * width, (metadata if index is None else index_path).name)
        ids = FileArray.of(path, f"<u{width}")
    if not mask_path.exists():
        return TokenFile(ids, index)
    _check_size(mask_path, ids.size, path.name)
    return TokenFile(ids, index, FileArray.of(mask_path, "u1"))


def _datatrove_metadata(path: Path) -> tuple[int | None, int | None]:
    """Return the bytes of an id and the count of tokens, each None if the metadata does not give it."""
    tokenizer, count, *_ = [*(head_of(path, 1 << 16) if path.exists() else b"").splitlines(), b"", b""]
    width = tokenizer.strip()[-2:]
    return {b"|2": 2, b"|4": 4}.get(width), int(count) if count.strip().isdigit() and len(count) < 20 else None


def _open_llmc(path: Path) -> TokenFile:
    magic, version, count = _unpack(_LLMC_HEADER, path)
    known_version, dtype = _LLMC_FORMATS[magic]
    if version != known_version:
        raise InputError(f"{path}, header: has version {version} of llm.c's layout. Only {known_version} can be read.")
    _check_size(path, _LLMC_HEADER.size + count * np.dtype(dtype).itemsize, "its header")
    return TokenFile(FileArray.of(path, dtype, _LLMC_HEADER.size), separator_leads=True, may_straddle=True)


def _bare_ids(path: Path, dtype: str | None, lack: str) -> FileArray:
    if dtype is None:
        raise InputError(
            f"{path}: has {lack}, so the type of its ids is unknown. Give --token_dtype, such as uint16 for nanoGPT's."
        )
    return FileArray.of(path, np.dtype(dtype).newbyteorder("<"))


def _unpack(header: struct.Struct, path: Path) -> tuple:
    if len(head := head_of(path, header.size)) < header.size:
        raise InputError(f"{path}, byte {len(head):,}: the file is cut short, inside its header. {_COPY_AGAIN}")
    return header.unpack(head)


def _check_size(path: Path, expected: int, authority: str) -> None:
    if (size := path.stat().st_size) < expected:
        raise InputError(
            f"{path}, byte {size:,}: the file is cut short, as {authority} calls for {expected:,} bytes. {_COPY_AGAIN}"
        )
    if size > expected:
        raise InputError(
            f"{path}, byte {expected:,}: the file goes on to {size:,} bytes, but {authority} says that it ends here. "
            f"{_COPY_AGAIN}"
        )


def _last_of(array: FileArray) -> int:
    return int(array.read(array.size - 1, array.size)[0]) if array.size else 0


def _first_decrease(array: FileArray) -> int | None:
    """Return the index of the first number that is below the one before it, or below 0."""
    previous = 0
    for first, part in array.parts():
        if (falls := part < np.append(previous, part[:-1])).any():
            return first + int(falls.argmax())
        previous = part[-1]
    return None
