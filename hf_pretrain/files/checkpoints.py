"""Checkpoints on disk: which are complete, which is the newest, and which may be deleted.

A checkpoint's `checkpoint.json` is written before anything else, and again once everything else is on the disk, now
with the size and checksum of each file. A checkpoint without one is the stock Trainer's, and its files are inspected.

Where a function takes a `group`, its processes share the reading, and all of them must make the call.
"""

import contextlib
import dataclasses
import itertools
import re
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from torch.distributed.checkpoint import CheckpointException
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from hf_pretrain.all_processes import Group, from_each_process
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.checksums import checksum, own_share, remembered_checksum
from hf_pretrain.files.writing import DISK_ERRORS, flush, nearest_existing, read_json, write_json

FORMAT_VERSION = 2
MANIFEST_NAME = "checkpoint.json"
SET_ASIDE_FOLDER = "set-aside"
_NAME = re.compile(r"checkpoint-(\d+)")
_DISCARDED_FOLDER = ".discarded"
# Resuming reads none of these, nor the copies of source files, so they may be edited or left behind.
_INESSENTIAL = (MANIFEST_NAME, "README.md", "training_args.bin")
_SOURCE_SUFFIXES = (".py", ".pyc")
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".distcp")
_TORCH_WRITE_FAILURES = ("inline_container", "PytorchStreamWriter", "iostream error", "write(): fd")


class WriteFailed(InputError):
    """The disk is full, read-only or failing."""


@dataclass
class Manifest:
    """The contents of `checkpoint.json`."""

    run: int = 0
    """Counts the runs that have used the output folder. Going back to an older checkpoint begins a new one."""
    settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, int] | None = None
    """The bytes in each file, or None while they are being written."""
    format_version: int = FORMAT_VERSION
    checksums: dict[str, str] = field(default_factory=dict)
    """Each file's XXH3. Format 1 has none."""
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Tells the run from one of the same number, whose checkpoint was copied here. Empty in format 1."""
    spared: list[str] = field(default_factory=list)
    """The run's checkpoints that it has found damaged, and so never deletes."""

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        """Read a checkpoint's manifest. One that is missing or damaged gives the defaults, which match no run."""
        return cls._parse(checkpoint) or cls()

    @classmethod
    def _parse(cls, checkpoint: Path) -> Self | None:
        stored = read_json(checkpoint / MANIFEST_NAME)
        if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
            return None
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{checkpoint}: was written by a newer hf_pretrain. Upgrade.")
        known = {each.name for each in dataclasses.fields(cls)}
        stored.setdefault("run_id", "")
        return cls(**stored) if "files" in stored and stored.keys() <= known else None

    def is_of_run(self, other: Self) -> bool:
        return (self.run, self.run_id) == (other.run, other.run_id)

    def begin(self, checkpoint: Path) -> None:
        """Create the folder, after making room for it, and mark it as being written."""
        make_room(checkpoint)
        checkpoint.mkdir(parents=True)
        write_json(checkpoint / MANIFEST_NAME, dataclasses.asdict(self))

    def seal(self, checkpoint: Path, known: Mapping[str, str] | None = None) -> None:
        """Mark the checkpoint as complete. Files that `flush_files` has not made `known` are flushed here."""
        self.format_version, self.files, known = FORMAT_VERSION, _sizes_in(checkpoint), known or {}
        self.checksums = {name: known.get(name) or _flush_and_sum(checkpoint / name) for name in self.files}
        write_json(checkpoint / MANIFEST_NAME, dataclasses.asdict(self))


def flush_files(checkpoint: Path, group: Group) -> dict[str, str]:
    """Force this process's share of a written checkpoint onto the disk, and return those files' checksums."""
    return {name: _flush_and_sum(checkpoint / name) for name in own_share(_sizes_in(checkpoint), group)}


def _flush_and_sum(path: Path) -> str:
    flush(path)
    return checksum(path)


def _sizes_in(checkpoint: Path) -> dict[str, int]:
    files = (path for path in sorted(checkpoint.rglob("*")) if path.is_file() and _is_essential(path))
    return {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}


def _is_essential(path: Path) -> bool:
    return path.name not in _INESSENTIAL and path.suffix not in _SOURCE_SUFFIXES


# Which are complete


def fault_of(checkpoint: Path, group: Group = None) -> str | None:
    """Return why the checkpoint is not complete, or None if it is. This reads all of it."""
    faults = from_each_process(lambda: _fault(checkpoint, lambda sizes: own_share(sizes, group)), group)
    return next(filter(None, faults), None)


def fault_at_a_glance(checkpoint: Path) -> str | None:
    """Answer as `fault_of` does, but judge files of tensors by their sizes alone."""
    return _fault(checkpoint, lambda sizes: [name for name in sizes if not name.endswith(_TENSOR_SUFFIXES)])


def _fault(checkpoint: Path, to_read: Callable[[dict[str, int]], Iterable[str]]) -> str | None:
    try:
        if not checkpoint.is_dir():
            return "there is no such folder"
        if is_unfinished(checkpoint):
            return "it was not written to its end"
        if not (checkpoint / MANIFEST_NAME).exists():
            return _fault_by_inspection(checkpoint)
        manifest = Manifest.read(checkpoint)
        if manifest.files is None:
            return f"{MANIFEST_NAME} is damaged"
        sizes = {name: size for name, size in manifest.files.items() if _is_essential(Path(name))}
        faults = itertools.chain(
            (_fault_of_size(checkpoint, name, size) for name, size in sizes.items()),
            (
                _fault_of_contents(checkpoint, name, sizes[name], manifest.checksums.get(name))
                for name in to_read(sizes)
            ),
        )
        return next(filter(None, faults), None)
    except OSError as error:
        return f"{Path(error.filename or 'a file').name} cannot be read: {error.strerror or error}"


def _fault_of_size(checkpoint: Path, name: str, size: int) -> str | None:
    if not (checkpoint / name).is_file():
        return f"{name} is missing"
    found = (checkpoint / name).stat().st_size
    return None if found == size or _is_json(checkpoint / name) else f"{name} has {found:,} of its {size:,} bytes"


def _fault_of_contents(checkpoint: Path, name: str, size: int, expected: str | None) -> str | None:
    path = checkpoint / name
    if expected and remembered_checksum(path) == expected:
        return None
    if path.suffix == ".json":
        # People do edit these. Damage keeps the size, which an edit seldom does, unless it is to a number in a config.
        may_be_edited = not expected or name.endswith("config.json") or path.stat().st_size != size
        is_intact = may_be_edited and _is_json(path)
    else:
        is_intact = not expected
    return None if is_intact else f"{name} is damaged"


def is_unfinished(checkpoint: Path) -> bool:
    """Return whether the folder is a checkpoint of ours whose writing never ended, so that nothing in it is of use."""
    if manifest := Manifest._parse(checkpoint):
        return manifest.files is None
    try:  # A kill may have come before the first manifest was in place.
        return all(path.name == f".{MANIFEST_NAME}" for path in checkpoint.iterdir())
    except OSError:
        return False


def _fault_by_inspection(checkpoint: Path) -> str | None:
    """Check a stock Trainer's checkpoint, which has no manifest, for missing and truncated files."""
    needed = [TRAINER_STATE_NAME]
    if any(checkpoint.glob("rng_state*")) or any((checkpoint / n).exists() for n in (OPTIMIZER_NAME, SCHEDULER_NAME)):
        sharded = any(path.is_dir() for path in checkpoint.glob("*_*"))  # DeepSpeed's or FSDP's own folder.
        needed += ["rng_state*"] if sharded else ["rng_state*", OPTIMIZER_NAME, SCHEDULER_NAME, "*model*.safetensors"]
    if missing := next((pattern for pattern in needed if not any(checkpoint.glob(pattern))), None):
        return f"{missing} is missing"
    return next((f"{path.name} is cut short" for path in sorted(checkpoint.rglob("*")) if _is_truncated(path)), None)


def _is_truncated(path: Path) -> bool:
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, "numpy"):
                return False
        except SafetensorError:
            return True
    if path.suffix in (".pt", ".pth"):
        return not zipfile.is_zipfile(path)
    return path.suffix == ".json" and not _is_json(path)


def _is_json(path: Path) -> bool:
    return path.suffix == ".json" and read_json(path) is not None


def checkpoints_in(folder: Path) -> list[Path]:
    """List the folder's checkpoints, newest first: by run, and then by step."""
    found = [path for path in folder.glob("checkpoint-*") if _NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=lambda path: (Manifest.read(path).run, _step_of(path)), reverse=True)


def newest_whole(folder: Path, group: Group = None) -> Path | None:
    """Return the folder's newest complete checkpoint, with a notice for each newer one that is skipped."""
    checkpoints = checkpoints_in(folder)
    newest, faults = _first_whole(checkpoints, group)
    skipped = checkpoints[: checkpoints.index(newest)] if newest else checkpoints
    if newest:  # One that has lost its manifest sorts last, though it may be the newest.
        skipped += [path for path in checkpoints if _step_of(path) > _step_of(newest) and not Manifest.read(path).run]
    for path in skipped:
        fault = faults.get(path) or fault_at_a_glance(path)
        notify_once(f"{path} is skipped: {fault or 'nothing in it says that it belongs to this run'}.")
    return newest


def _first_whole(checkpoints: list[Path], group: Group) -> tuple[Path | None, dict[Path, str]]:
    """Return the first complete checkpoint, and the faults of those before it."""
    if len(set(from_each_process(lambda: tuple(path.name for path in checkpoints), group))) > 1:
        group = None  # The machines do not share the folder.
    faults: dict[Path, str] = {}
    for path in checkpoints:
        if (fault := fault_of(path, group)) is None:
            return path, faults
        faults[path] = fault
    return None, faults


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def require_resumable(checkpoint: Path, group: Group = None) -> None:
    """Refuse a checkpoint that is incomplete, or that holds only weights."""
    if fault := fault_of(checkpoint, group):
        other = newest_whole(checkpoint.parent, group)
        raise InputError(
            f"{checkpoint}: not a complete checkpoint ({fault})." + (f" {other} is complete." if other else "")
        )
    if not any(checkpoint.glob("rng_state*")):
        raise InputError(
            f"{checkpoint}: holds only weights, so the run cannot go on from it. Start a new run from those weights "
            "(--model_name_or_path), in another output_dir."
        )


# Which may be deleted


def manifest_of_run(folder: Path, resumed: Path | None, group: Group = None) -> Manifest:
    """Return what marks the checkpoints that a run which starts now saves in `folder`."""
    checkpoints = checkpoints_in(folder)
    if resumed and resumed.resolve().parent == folder.resolve():
        newest, faults = _first_whole(checkpoints, group)
        if newest and newest.samefile(resumed) and (earlier := Manifest._parse(newest)):
            damaged = {path.name for path in faults if not is_unfinished(path)}
            return Manifest(earlier.run, run_id=earlier.run_id, spared=sorted({*earlier.spared, *damaged}))
    if not resumed and (other := next((path for path in checkpoints if not is_unfinished(path)), None)):
        notify_once(
            f"{folder} holds {other.name} of an earlier run, and resume_from_checkpoint was not given. This run "
            f"starts at step 0. Where it saves a step that is there, the earlier one moves to {SET_ASIDE_FOLDER}/."
        )
    return Manifest(1 + max((Manifest.read(path).run for path in checkpoints), default=0))


def rotate(folder: Path, run: Manifest, limit: int, best: str | None) -> None:
    """Delete the run's checkpoints but for its newest complete one, its best, and as many more as `limit` allows.

    One that is damaged neither counts nor is deleted.
    """
    own = [path for path in checkpoints_in(folder) if Manifest.read(path).is_of_run(run)]
    complete = [path for path in own if path.name not in run.spared and fault_at_a_glance(path) is None]
    kept = {*complete[:1], *(path for path in own if best and path.name == Path(best).name)}
    others = [path for path in complete if path not in kept]
    for path in (*others[max(0, limit - len(kept)) :], *filter(is_unfinished, own)):
        discard(path)


def make_room(checkpoint: Path) -> None:
    """Free a checkpoint's name. What has it is set aside, unless it is unfinished."""
    if is_unfinished(checkpoint):
        discard(checkpoint)
    elif checkpoint.exists():
        folder = checkpoint.with_name(SET_ASIDE_FOLDER)
        names = itertools.chain([checkpoint.name], (f"{checkpoint.name}.{number}" for number in itertools.count(2)))
        place = next(folder / name for name in names if not (folder / name).exists())
        folder.mkdir(exist_ok=True)
        shutil.move(checkpoint, place)
        notify_once(f"The {checkpoint.name} that was there is now {place}. Delete it if you do not need it.")


def discard(checkpoint: Path) -> None:
    """Delete a folder. It is renamed first, so that a crash leaves no part of it under a checkpoint's name."""
    aside = checkpoint.with_name(_DISCARDED_FOLDER)
    shutil.rmtree(aside, ignore_errors=True)
    try:
        checkpoint.rename(aside)
    except OSError:  # Some mounted buckets cannot rename.
        aside = checkpoint
    shutil.rmtree(aside, ignore_errors=True)


@contextlib.contextmanager
def explaining_a_failed_write(folder: Path, newest: Callable[[], Path | None]) -> Iterator[None]:
    """Turn any library's error for a full disk into `WriteFailed`, which names the `newest` complete checkpoint."""
    try:
        yield
    except (Exception, CheckpointException) as error:  # The tokenizers library raises nothing narrower.
        cause = _cause_of_failed_write(error)
        if cause is None:
            raise
        free, checkpoint = shutil.disk_usage(nearest_existing(folder)).free, newest()
        safe = f" {checkpoint} is complete." if checkpoint else ""
        raise WriteFailed(
            f"{folder}: cannot be written ({cause}; {free / 1e6:,.0f} MB are free).{safe} Make room, and resume."
        ) from error


def _cause_of_failed_write(error: BaseException) -> str | None:
    """Recognize a failed write by Python, safetensors, tokenizers or torch. Return None for any other error."""
    if isinstance(error, CheckpointException):
        return next(filter(None, (_cause_of_failed_write(each) for each, _ in error.failures.values())), None)
    if isinstance(error, OSError):
        return error.strerror if error.errno in DISK_ERRORS else None
    if isinstance(error, SafetensorError):
        return str(error).rpartition("I/O error: ")[2] if "I/O error" in str(error) else None
    if type(error) is Exception and str(error).endswith(tuple(f"(os error {number})" for number in DISK_ERRORS)):
        return str(error)
    is_torchs = isinstance(error, RuntimeError) and any(text in str(error) for text in _TORCH_WRITE_FAILURES)
    return "the disk is full or failing" if is_torchs else None
