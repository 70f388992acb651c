"""Which files in an output folder are a run's, and how they are replaced without losing anything."""

import contextlib
import glob
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_pretrain.errors import InputError
from hf_pretrain.files.checkpoints import checkpoints_in, discard, fault_of
from hf_pretrain.files.run_files import CODE_FILES
from hf_pretrain.hub.snapshot import MODEL_FILES, TOKENIZER_PARTS
from hf_pretrain.runs.record import RECORD_NAME
from hf_pretrain.trainers.callbacks.curves import CURVES_NAME
from hf_pretrain.trainers.callbacks.samples import SAMPLES_NAME

ADAPTER_FOLDER = "adapter"
REPORTS = (RECORD_NAME, CURVES_NAME, SAMPLES_NAME)
# An earlier run is either all in the first, or partly in the second and partly in the output folder.
_REPLACED_FOLDER, _MOVING_FOLDER = ".replaced", ".moving"
_RESULTS = re.compile(
    r"checkpoint-\d+|adapter|(adapter_|generation_|tokenizer_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors"
    r"|model\.safetensors\.index\.json|tokenizer\.(json|model)|vocab\.json|merges\.txt"
    r"|chat_template\.jinja|(added_tokens|special_tokens_map|trainer_state|gene_medians|eval_results)\.json"
    r"|training_args\.bin|ppo_\w+\.(json|safetensors)"
)
_PUSHED = re.compile(rf"{MODEL_FILES.pattern}|{TOKENIZER_PARTS.pattern}|additional_chat_templates")


def outputs_in(folder: Path) -> list[Path]:
    named = {*REPORTS, *CODE_FILES}
    return sorted(path for path in folder.glob("*") if path.name in named or _RESULTS.fullmatch(path.name))


def leftovers_in(folder: Path, inputs: Mapping[str, Any]) -> list[Path]:
    """The other files of a model in `folder`, which a push would take with the one that replaces it. Inputs stay."""
    outputs = outputs_in(folder)
    if all(path.name in REPORTS for path in outputs):
        return []
    read = {path for value in inputs.values() for pattern in _patterns(value) for path in _matches(pattern)}
    pushed = [path for path in folder.iterdir() if _PUSHED.fullmatch(path.name)]
    return [path for path in pushed if path not in outputs and path.resolve() not in read]


def protect_inputs(output_dir: Path, inputs: Mapping[str, Any]) -> None:
    """Refuse a run that would write over one of its inputs, which are paths or globs under their options' names."""
    folder, outputs = output_dir.resolve(), [path.resolve() for path in outputs_in(output_dir)]
    if (nearest := next(path for path in (folder, *folder.parents) if path.exists())).is_file():
        raise InputError(f"{output_dir}: {nearest.name} is a file. Give --output_dir a folder.")
    for name, value in inputs.items():
        for pattern in _patterns(value):
            for path in _matches(pattern):
                searched = name.endswith(("data", "prompts")) and folder.is_relative_to(path)
                if searched or path == folder or any(map(path.is_relative_to, outputs)):
                    raise InputError(f"--{name} {pattern}: the run would write over it. Use another --output_dir.")


@contextlib.contextmanager
def outputs_set_aside(folder: Path, leftovers: Iterable[Path] = ()) -> Iterator[None]:
    """They come back after an error, unless `delete_replaced` was called before it."""
    try:
        if outputs := outputs_in(folder):
            _move([*outputs, *leftovers], folder / _MOVING_FOLDER)
            (folder / _MOVING_FOLDER).rename(folder / _REPLACED_FOLDER)
        yield
    except BaseException:
        settle_replacement(folder)
        raise


def settle_replacement(folder: Path) -> None:
    """Bring back what was set aside, unless the run that took its place has a checkpoint. May be killed anywhere."""
    replaced, moving = folder / _REPLACED_FOLDER, folder / _MOVING_FOLDER
    if replaced.is_dir() and any(fault_of(checkpoint) is None for checkpoint in checkpoints_in(folder)):
        delete_replaced(folder)
    elif replaced.is_dir():
        in_the_way = filter(Path.exists, (folder / path.name for path in replaced.iterdir()))
        for path in sorted({*outputs_in(folder), *in_the_way}):
            (discard if path.is_dir() else Path.unlink)(path)
        replaced.rename(moving)
    if moving.is_dir():
        _move(list(moving.iterdir()), folder)
        moving.rmdir()


def delete_replaced(folder: Path) -> None:
    if (folder / _REPLACED_FOLDER).is_dir():
        discard(folder / _REPLACED_FOLDER)


def _move(paths: list[Path], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for path in paths:
        path.rename(folder / path.name)


def _patterns(value: Any) -> list[str]:
    return list(filter(None, value if isinstance(value, list) else [value]))


def _matches(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    return [Path(name).resolve() for name in ([path] if path.exists() else glob.glob(str(path), recursive=True))]  # noqa: PTH207
