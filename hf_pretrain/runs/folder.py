"""Replaces the run in an output folder without losing anything, even if the process is killed meanwhile.

The earlier run's files are set aside in a hidden folder, and are deleted only once the new run has saved something.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_pretrain.errors import InputError
from hf_pretrain.files.checkpoints import checkpoints_in, discard, fault_at_a_glance, make_room
from hf_pretrain.files.finding import matching_paths
from hf_pretrain.files.run_files import RECORD_NAME, SAVED_MODEL, outputs_in, published_files
from hf_pretrain.files.writing import nearest_existing

# An earlier run is either entirely in the first, or partly in the second and partly in the output folder.
_REPLACED_FOLDER, _MOVING_FOLDER = ".replaced", ".moving"


def has_saved_results(folder: Path) -> bool:
    """Return whether a run has saved anything in `folder` besides its logs."""
    return outputs_in(folder) != outputs_in(folder, ["log"])


def last_recorded(folder: Path) -> int | None:
    """Return when a run last wrote its record in `folder`, as each does when it begins and after every save."""
    record = folder / RECORD_NAME
    return record.stat().st_mtime_ns if record.is_file() else None


def leftovers_in(folder: Path, inputs: Mapping[str, Any]) -> list[Path]:
    """Return the parts of an earlier model that no recipe writes, but that a push would upload with the new model.

    An old pytorch_model.bin is one. Files that the run reads, as named in `inputs`, are left out.
    """
    if not has_saved_results(folder):
        return []
    outputs, read = outputs_in(folder), {path for _, _, path in _input_paths(inputs)}
    published = {folder / name.partition("/")[0] for name in published_files(folder, SAVED_MODEL)}
    return sorted(path for path in published if path not in outputs and path.resolve() not in read)


def protect_inputs(output_dir: Path, inputs: Mapping[str, Any]) -> None:
    """Refuse a run that would write over one of its inputs, which are paths or globs under their options' names."""
    folder, outputs = output_dir.resolve(), [path.resolve() for path in outputs_in(output_dir)]
    if nearest_existing(folder).is_file():
        raise InputError(f"{output_dir}: {nearest_existing(folder).name} is a file. Give --output_dir a folder.")
    for option, pattern, path in _input_paths(inputs):
        # A folder of data is searched at every depth, so outputs inside it would be read as data.
        is_inside_data = option.endswith(("data", "prompts")) and folder.is_relative_to(path)
        if is_inside_data or path == folder or any(map(path.is_relative_to, outputs)):
            raise InputError(f"--{option} {pattern}: the run would write over it. Use another --output_dir.")


@contextlib.contextmanager
def outputs_set_aside(folder: Path, leftovers: Iterable[Path] = ()) -> Iterator[None]:
    """Move an earlier run's files out of the way. An error brings them back, unless `delete_replaced` has run."""
    try:
        if outputs := outputs_in(folder):
            _move([*outputs, *leftovers], folder / _MOVING_FOLDER)
            (folder / _MOVING_FOLDER).rename(folder / _REPLACED_FOLDER)
        yield
    except BaseException:
        settle_replacement(folder)
        raise


def settle_replacement(folder: Path) -> None:
    """Bring back the run that was set aside, or delete it if the new run has a complete checkpoint.

    If this is killed at any point, calling it again finishes the job.
    """
    replaced, moving = folder / _REPLACED_FOLDER, folder / _MOVING_FOLDER
    if replaced.is_dir() and any(fault_at_a_glance(checkpoint) is None for checkpoint in checkpoints_in(folder)):
        delete_replaced(folder)
    elif replaced.is_dir():
        for checkpoint in checkpoints_in(folder):
            make_room(checkpoint)
        in_the_way = [folder / path.name for path in replaced.iterdir() if (folder / path.name).exists()]
        for path in sorted({*outputs_in(folder), *in_the_way}):
            if path.is_dir():
                discard(path)
            else:
                path.unlink()
        replaced.rename(moving)
    if moving.is_dir():
        _move(list(moving.iterdir()), folder)
        moving.rmdir()


def delete_replaced(folder: Path) -> None:
    """Delete the run that `outputs_set_aside` moved away, if there is one."""
    if (folder / _REPLACED_FOLDER).is_dir():
        discard(folder / _REPLACED_FOLDER)


def _move(paths: list[Path], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for path in paths:
        path.rename(folder / path.name)


def _input_paths(inputs: Mapping[str, Any]) -> Iterator[tuple[str, str, Path]]:
    """Yield an option's name, one of its patterns, and the real path of one match, for every match."""
    for option, value in inputs.items():
        patterns = value if isinstance(value, list) else [value]
        for pattern in (each for each in patterns if each and isinstance(each, str | Path)):  # Not inline settings.
            for path in matching_paths(Path(pattern).expanduser(), missing_ok=True):
                yield option, str(pattern), path.resolve()
