"""Checkpoints on disk: which are complete, which is the newest, and which may be deleted.

A checkpoint's `checkpoint.json` is written before anything else, and again once everything else is on the disk, now
with the size of each file. A checkpoint without one is the stock Trainer's, and its files are inspected.
"""

import contextlib
import dataclasses
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.writing import DISK_ERRORS, flush, nearest_existing, read_json, write_json

FORMAT_VERSION = 1
MANIFEST_NAME = "checkpoint.json"
_NAME = re.compile(r"checkpoint-(\d+)")
_DISCARDED_FOLDER = ".discarded"
# Resuming reads none of these, so they may be edited or left behind.
_INESSENTIAL = (MANIFEST_NAME, "README.md", "training_args.bin")
_TORCH_WRITE_FAILURES = ("inline_container", "PytorchStreamWriter", "iostream error")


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

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        """Read a checkpoint's manifest. One without gets the defaults."""
        stored = read_json(checkpoint / MANIFEST_NAME)
        if not isinstance(stored, dict) or "format_version" not in stored:
            return cls()
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{checkpoint}: was written by a newer hf_pretrain. Upgrade.")
        return cls(**stored)

    def begin(self, checkpoint: Path) -> None:
        """Create the folder, in place of any that is there, and mark it as being written."""
        if checkpoint.exists():
            discard(checkpoint)
        checkpoint.mkdir(parents=True)
        write_json(checkpoint / MANIFEST_NAME, dataclasses.asdict(self))

    def seal(self, checkpoint: Path) -> None:
        """Flush the checkpoint's files to the disk, and mark it as complete by recording their sizes."""
        files = [path for path in sorted(checkpoint.rglob("*")) if path.is_file() and path.name not in _INESSENTIAL]
        for path in files:
            flush(path)
        self.files = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}
        write_json(checkpoint / MANIFEST_NAME, dataclasses.asdict(self))


def fault_of(checkpoint: Path) -> str | None:
    """Return why the checkpoint is not complete, or None if it is."""
    if not checkpoint.is_dir():
        return "there is no such folder"
    if not (checkpoint / MANIFEST_NAME).exists():
        return _fault_by_inspection(checkpoint)
    files = Manifest.read(checkpoint).files
    if files is None:
        return "it was not written to its end"
    for name, size in files.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        # JSON is judged by its syntax, since people do edit a config.
        if (found := (checkpoint / name).stat().st_size) != size and not _is_json(checkpoint / name):
            return f"{name} has {found:,} of its {size:,} bytes"
    return None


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


def newest_whole(folder: Path) -> Path | None:
    """Return the folder's newest complete checkpoint, with a notice for each newer one that is skipped."""
    checkpoints = checkpoints_in(folder)
    newest = next((path for path in checkpoints if fault_of(path) is None), None)
    skipped = checkpoints[: checkpoints.index(newest)] if newest else checkpoints
    if newest:  # One that has lost its manifest sorts last, though it may be the newest.
        skipped += [path for path in checkpoints if _step_of(path) > _step_of(newest) and not Manifest.read(path).run]
    for path in skipped:
        notify_once(f"{path} is skipped: {fault_of(path) or 'nothing in it says that it belongs to this run'}.")
    return newest


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def require_resumable(checkpoint: Path) -> None:
    """Refuse a checkpoint that is incomplete, or that holds only weights."""
    if fault := fault_of(checkpoint):
        other = newest_whole(checkpoint.parent)
        raise InputError(
            f"{checkpoint}: not a complete checkpoint ({fault})." + (f" {other} is complete." if other else "")
        )
    if not any(checkpoint.glob("rng_state*")):
        raise InputError(
            f"{checkpoint}: holds only weights, so the run cannot go on from it. Start a new run from those weights "
            "(--model_name_or_path), in another output_dir."
        )


def run_number(folder: Path, resumed: Path | None) -> int:
    """Return the number under which a run that starts now saves in `folder`."""
    checkpoints = checkpoints_in(folder)
    newest = next((path for path in checkpoints if fault_of(path) is None), None)
    if resumed and newest and newest.samefile(resumed):
        return Manifest.read(newest).run
    if newest and not resumed:
        notify_once(
            f"{folder} holds {newest.name} of an earlier run, and resume_from_checkpoint was not given. This run "
            "starts at step 0, and replaces the checkpoints whose step it saves."
        )
    return 1 + max((Manifest.read(path).run for path in checkpoints), default=0)


def rotate(folder: Path, run: int, limit: int, best: str | None) -> None:
    """Delete the run's checkpoints but for its newest complete one, its best, and as many more as `limit` allows."""
    own = [path for path in checkpoints_in(folder) if Manifest.read(path).run == run]
    complete = [path for path in own if fault_of(path) is None]
    kept = {*complete[:1], *(path for path in own if best and path.name == Path(best).name)}
    others = [path for path in complete if path not in kept]
    kept.update(others[: max(0, limit - len(kept))])
    for path in own:
        if path not in kept:
            discard(path)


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
    except Exception as error:  # The tokenizers library raises nothing narrower.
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
    if isinstance(error, OSError):
        return error.strerror if error.errno in DISK_ERRORS else None
    if isinstance(error, SafetensorError):
        return str(error).rpartition("I/O error: ")[2] if "I/O error" in str(error) else None
    if type(error) is Exception and str(error).endswith(tuple(f"(os error {number})" for number in DISK_ERRORS)):
        return str(error)
    is_torchs = isinstance(error, RuntimeError) and any(text in str(error) for text in _TORCH_WRITE_FAILURES)
    return "the disk is full or failing" if is_torchs else None
