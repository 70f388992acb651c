"""Chooses the files that a push uploads, and copies them aside so that training can go on meanwhile.

A file is published only if the table in `files/run_files.py` says so, or if it is the model's remote code.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from hf_pretrain.errors import notify_once
from hf_pretrain.files.run_files import FLAGS_NAME, SAVED_MODEL, published_files
from hf_pretrain.formats.model_folder import code_files

# Nobody expects these on the Hub, so leaving them out needs no notice.
_SILENTLY_LEFT_OUT = re.compile(
    rf"[._].*|checkpoint-\d+|global_step\d+|training_args\.bin|zero_to_fp32\.py|{re.escape(FLAGS_NAME)}"
)
_LARGE_SUFFIXES = (".safetensors", ".bin", ".pt", ".distcp")


def model_files(folder: Path) -> list[str]:
    """Return the files of the model, its tokenizer and their code, as paths from `folder`."""
    return [*published_files(folder, SAVED_MODEL), *code_files(folder)]


def report_files(folder: Path) -> list[str]:
    """Return the files that describe the model, such as its card, as paths from `folder`."""
    return published_files(folder, ["log", "report"])


def checkpoint_files(folder: Path) -> list[str]:
    """Return the files that resuming from the checkpoint needs, as paths from `folder`."""
    return [*model_files(folder), *published_files(folder, ["training_state"])]


def notify_of_other_files(folder: Path) -> None:
    """Give a notice of the files that are not pushed, though their owner may expect them to be."""
    known = {name.partition("/")[0] for name in [*checkpoint_files(folder), *report_files(folder)]}
    names = sorted(path.name for path in folder.iterdir())
    if others := [name for name in names if not (name in known or _SILENTLY_LEFT_OUT.fullmatch(name))]:
        listed = ", ".join(others[:5]) + (f" and {len(others) - 5:,} more" if len(others) > 5 else "")
        notify_once(f"Not pushed, as no part of the model: {listed}. `hf upload` pushes any file.")


def snapshot(folder: Path, names: Iterable[str], destination: Path, *, link: bool) -> None:
    """Copy the named files of `folder` to `destination`, where they outlive the rotation of checkpoints.

    Args:
        link: Make hard links to the large files, which takes no time or space. Nobody may then write into either
            file: whoever changes a snapshot must replace the file.
    """
    for name in names:
        source, target = (folder / name).resolve(), destination / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        if link and target.suffix in _LARGE_SUFFIXES:
            with contextlib.suppress(OSError):  # Another file system, or one without hard links.
                os.link(source, target)
        if not target.exists():
            shutil.copyfile(source, target)
