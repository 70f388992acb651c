"""`run.json`: the settings that identify a run, and whether it has finished. It is published, so it has no paths."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from transformers import TrainingArguments

from hf_pretrain.distributed.launching import global_batch_size
from hf_pretrain.errors import InputError
from hf_pretrain.files.resumable import ON_CHANGE
from hf_pretrain.files.run_files import RECORD_NAME
from hf_pretrain.files.writing import read_json, write_json

if TYPE_CHECKING:
    from hf_pretrain.runs.arguments import RecipeOptions

FORMAT_VERSION = 1

_ABOUT_THE_COMMAND = ("chosen", "flags", "overwrite_output_dir", "allow_changes", "cooldown_from")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth")
_SAMPLES_OF_A_FILE = 64


@dataclass
class RunRecord:
    """The contents of `run.json`."""

    settings: dict[str, Any]
    finished: bool = False
    resumed_from: str | None = None
    """The checkpoint that the user last named."""
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, args: TrainingArguments, options: "RecipeOptions", fingerprints: dict[str, Any]) -> Self:
        """Describe the run that these arguments, options and fingerprints ask for."""
        settings = {name: getattr(args, name) for name in ON_CHANGE if hasattr(args, name)}
        settings["global_batch_size"] = global_batch_size(args)
        for name, value in dataclasses.asdict(options).items():
            if name in options.weights:
                settings[name] = value and digest_of_weights(value)
            elif name not in (*_ABOUT_THE_COMMAND, *options.inputs, *options.incidental):
                settings[name] = value
        return cls(json.loads(json.dumps(settings | fingerprints)))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Read a folder's record. Return None if there is no such file, or if another program wrote it."""
        stored = read_json(folder / RECORD_NAME)
        if not isinstance(stored, dict) or not {"format_version", "settings", "finished"} <= stored.keys():
            return None
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder}: holds a run of a newer hf_pretrain. Upgrade, or use another --output_dir.")
        return cls(**stored)

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_NAME, dataclasses.asdict(self))


def earlier_record(options: "RecipeOptions", args: TrainingArguments) -> RunRecord | None:
    """Return the record of the run that this command goes on with: the folder's own, or a new cooldown's parent's."""
    own = None if options.overwrite_output_dir else RunRecord.read(Path(args.output_dir))
    parent = getattr(options, "cooldown_from", None)
    return own or (RunRecord.read(Path(parent).expanduser().parent) if parent else None)


def digest_of_weights(name: str) -> str:
    """Hash samples spread over the weight files, which may be hundreds of gigabytes, or a Hub model's name."""
    path, digest = Path(name).expanduser(), hashlib.sha256()
    files = [path] if path.is_file() else sorted(file for file in path.glob("*") if file.suffix in _WEIGHT_SUFFIXES)
    for file in files:
        if file.name == "training_args.bin":
            continue
        with file.open("rb") as contents:
            for sample in range(_SAMPLES_OF_A_FILE):
                contents.seek(file.stat().st_size * sample // _SAMPLES_OF_A_FILE)
                digest.update(contents.read(4096))
    digest.update(b"" if files else name.encode())
    return digest.hexdigest()[:16]
