"""`run.json`: the settings that identify a run, and whether it has finished. It is published, so it has no paths."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from transformers import TrainingArguments

from hf_pretrain.distributed.launching import global_batch_size
from hf_pretrain.distributed.sharded_checkpoints import WEIGHTS_FOLDER
from hf_pretrain.errors import InputError
from hf_pretrain.files.resumable import ON_CHANGE, find_changes
from hf_pretrain.files.run_files import RECORD_NAME
from hf_pretrain.files.writing import read_json, write_json
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.checks import optimizer_name

if TYPE_CHECKING:
    from hf_pretrain.runs.arguments import RecipeOptions

FORMAT_VERSION = 2

_ABOUT_THE_COMMAND = (
    *("chosen", "flags", "inherited_rate", "overwrite_output_dir", "allow_changes", "cooldown_from"),
    *("save_minutes", "save_in_background"),
)
_SCHEDULE = ("learning_rate", "max_steps", "warmup_steps", "lr_scheduler_type", "lr_scheduler_kwargs")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth")
_SAMPLES_OF_A_FILE = 64


@dataclass(frozen=True)
class BranchPoint:
    """Where a cooldown left its parent, whose checkpoint may since have been deleted."""

    checkpoint: str
    weights: str
    """A digest of the checkpoint's weights."""
    step: int
    tokens: int
    learning_rate: float
    """The parent's peak rate."""
    rate_share: float
    """The checkpoint's rate, as a share of that."""
    first_data_step: int
    """The step at which the data was read from its beginning."""


@dataclass
class RunRecord:
    """The contents of `run.json`."""

    settings: dict[str, Any]
    """What really ran. A setting that played no part is None."""
    finished: bool = False
    resumed_from: str | None = None
    """The checkpoint that the user last named."""
    format_version: int = FORMAT_VERSION
    asked: dict[str, Any] = field(default_factory=dict)
    """What the command said, where that is not what ran. The same command must find the same run."""
    branch_point: BranchPoint | None = None

    @classmethod
    def of(cls, args: TrainingArguments, options: "RecipeOptions", fingerprints: dict[str, Any]) -> Self:
        """Describe the run that these arguments, options and fingerprints ask for."""
        settings = {name: getattr(args, name) for name in ON_CHANGE if hasattr(args, name)}
        settings["global_batch_size"] = global_batch_size(args)
        for name, value in dataclasses.asdict(options).items():
            if name in options.weights:
                settings[name] = value and digest_of_weights(value)
            elif name in options.architecture and options.model_name_or_path and name not in options.chosen:
                settings[name] = None  # The saved model has its own.
            elif name not in (*_ABOUT_THE_COMMAND, "muon", *options.inputs, *options.incidental):
                settings[name] = value
        if options.muon:
            settings |= {"optim": "muon", "optim_args": dataclasses.asdict(options.muon)}
        return cls(_as_json(settings | fingerprints))

    def changes_since(self, earlier: Self, options: "RecipeOptions") -> dict[str, str]:
        """Map each setting in which this command differs from the `earlier` run's to a phrase that says how."""
        now = self.settings | self.asked
        if earlier.format_version == 1:  # It holds the preset's sizes, even for a saved model.
            now |= _as_json({name: getattr(options, name) for name in options.architecture})
        return find_changes(earlier.settings | earlier.asked, now, now)

    def correct(self, really: Mapping[str, Any]) -> None:
        """Put the values that really apply in place of the command's."""
        really = _as_json(really)
        self.asked |= {name: self.settings[name] for name in find_changes(self.settings, really, really)}
        self.settings |= really

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Read a folder's record. Return None if there is no such file, or if another program wrote it."""
        stored = read_json(folder / RECORD_NAME)
        if not isinstance(stored, dict) or not {"format_version", "settings", "finished"} <= stored.keys():
            return None
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder}: holds a run of a newer hf_pretrain. Upgrade, or use another --output_dir.")
        point = stored.pop("branch_point", None)
        return cls(**stored, branch_point=point and BranchPoint(**point))

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_NAME, dataclasses.asdict(self))


def settings_in_effect(trainer: BaseTrainer, options: "RecipeOptions") -> dict[str, Any]:
    """Return the settings that the model, the trainer or a DeepSpeed file may have overruled, as they apply."""
    args, config = trainer.args, trainer.model.config
    decoder = config.get_text_config()
    settings = {"model_type": config.model_type}
    for name in options.architecture:
        if hasattr(decoder, name) or options.model_name_or_path:
            settings[name] = getattr(decoder, name, None)
    if hasattr(options, "vocab_size"):
        settings["vocab_size"] = decoder.vocab_size

    settings |= {name: getattr(args, name) for name in _SCHEDULE}
    settings["final_learning_rate"] = trainer.final_learning_rate
    if args.max_steps > 0:
        settings["num_train_epochs"] = None
    if trainer.final_learning_rate is not None:
        settings |= {"lr_scheduler_type": trainer.decay_type, "lr_scheduler_kwargs": None}
    settings["optim"] = "muon" if trainer.muon else optimizer_name(trainer).removeprefix("optim ")
    if optimizer := section_of_deepspeed_file(args, "optimizer"):
        settings["optim"] = optimizer["type"]
    if trainer.muon or optimizer:
        settings["optim_args"] = dataclasses.asdict(trainer.muon) if trainer.muon else None
    if scheduler := section_of_deepspeed_file(args, "scheduler"):
        settings |= {"lr_scheduler_type": scheduler["type"], "lr_scheduler_kwargs": None, "final_learning_rate": None}
    return settings


def section_of_deepspeed_file(args: TrainingArguments, name: str) -> dict[str, Any] | None:
    return args.deepspeed.get(name) if isinstance(args.deepspeed, dict) else None


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings as they read after a trip through the file."""
    return json.loads(json.dumps(settings))


def earlier_record(options: "RecipeOptions", args: TrainingArguments) -> RunRecord | None:
    """Return the record of the run that this command goes on with: the folder's own, or a new cooldown's parent's."""
    own = None if options.overwrite_output_dir else RunRecord.read(Path(args.output_dir))
    parent = options.cooldown_from
    return own or (RunRecord.read(Path(parent).expanduser().parent) if parent else None)


def digest_of_weights(name: str) -> str:
    """Hash samples spread over the weight files, which may be hundreds of gigabytes, or a Hub model's name."""
    path, digest = Path(name).expanduser(), hashlib.sha256()
    whole = [path] if path.is_file() else sorted(file for file in path.glob("*") if file.suffix in _WEIGHT_SUFFIXES)
    files = sorted(path.glob(f"{WEIGHTS_FOLDER}/*.distcp")) or whole  # FSDP's checkpoint may hold only shards.
    for file in files:
        if file.name == "training_args.bin":
            continue
        with file.open("rb") as contents:
            for sample in range(_SAMPLES_OF_A_FILE):
                contents.seek(file.stat().st_size * sample // _SAMPLES_OF_A_FILE)
                digest.update(contents.read(4096))
    digest.update(b"" if files else name.encode())
    return digest.hexdigest()[:16]
