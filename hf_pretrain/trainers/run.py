"""A recipe's output folder. The same command again resumes the run in it, and another command is refused."""

import dataclasses
import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils.logging import disable_progress_bar

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.generation import generate_text
from hf_pretrain.trainers.arguments import RecipeOptions
from hf_pretrain.trainers.curves import CURVES_NAME

FORMAT_VERSION = 1
RECORD_NAME = "run.json"

# The TrainingArguments that decide what is learnt. The others only decide how fast, and what is reported.
_DECISIVE_ARGUMENTS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "num_train_epochs", "max_steps"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
    *("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16"),
    *("seed", "data_seed", "train_sampling_strategy", "dataloader_drop_last"),
)
_SAMPLE_TOKENS = 400
_ADAPTER_FOLDER = "adapter"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_WRITTEN_BY_A_RUN = re.compile(
    r"checkpoint-\d+|(adapter_|generation_|tokenizer_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors"
    r"|model\.safetensors\.index\.json|tokenizer\.(json|model)|vocab\.json|merges\.txt|chat_template\.jinja"
    r"|(added_tokens|special_tokens_map|trainer_state)\.json|training_args\.bin|training_curves\.png"
    r"|adapter|samples\.jsonl"
)


class Run:
    """Looks at `args.output_dir` when made, and changes nothing there until `train`.

    Args:
        fingerprints: What else must stay the same for the run to continue, such as digests of its data.
    """

    def __init__(self, args: TrainingArguments, options: RecipeOptions, fingerprints: Mapping[str, Any]) -> None:
        self.args = args
        self.folder = Path(args.output_dir)
        self.finished = False
        self.checkpoint: Path | None = None
        self._settings = _identity(args, options, fingerprints)
        self._overwrite = options.overwrite_output_dir

        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder}: is a file. Give --output_dir a folder.")
        for source in (
            *(getattr(options, name) for name in options.paths),
            self._overwrite and args.resume_from_checkpoint,
        ):
            if source and self._would_overwrite(Path(source).expanduser().resolve()):
                raise InputError(f"{source}: the run starts from it, and would overwrite it. Use another --output_dir.")
        if self._outputs() and not self._overwrite:
            self._continue_earlier_run()
        if args.resume_from_checkpoint:
            self.checkpoint, self.finished = Path(args.resume_from_checkpoint), False
            if not _is_whole(self.checkpoint):
                raise InputError(f"{self.checkpoint}: not a whole checkpoint. It has no valid {TRAINER_STATE_NAME}.")
        if self.finished:
            self._say(f"The run in {self.folder} is finished. Pass --overwrite_output_dir to train it again.")

    def train(self, trainer: Trainer) -> None:
        """Train or resume, then leave the model, its tokenizer and the trainer's state in the folder itself."""
        trainer.get_train_dataloader()  # Bad data should be refused while an earlier run is still whole.
        trainer.accelerator.wait_for_everyone()
        if self.args.should_save:
            for path in self._outputs() if self._overwrite else []:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            self._write_record()
        trainer.accelerator.wait_for_everyone()

        if self.checkpoint:
            notify_once(f"Resuming from {self.checkpoint}.")
        disable_progress_bar()  # transformers draws one at every save, across the trainer's own.
        trainer.train(resume_from_checkpoint=self.checkpoint and str(self.checkpoint))
        trainer.save_state()
        if hasattr(trainer.model, "merge_and_unload"):  # An adapter alone is of no use if its base was never saved.
            if self.args.should_save:
                trainer.model.save_pretrained(self.folder / _ADAPTER_FOLDER)
            trainer.model = trainer.model.merge_and_unload()
        trainer.save_model()
        self.finished = trainer.state.global_step >= trainer.state.max_steps
        if self.args.should_save:
            self._write_record()
        self._say(f"Model: {self.folder}\nCurves: {self.folder / CURVES_NAME}")

    def show_sample(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str = "") -> None:
        """Print what the model writes after `prompt`."""
        positions = getattr(model.config, "max_position_embeddings", None)
        length = (
            max(1, min(_SAMPLE_TOKENS, positions - len(tokenizer.encode(prompt)) - 1)) if positions else _SAMPLE_TOKENS
        )
        sample = generate_text(model, tokenizer, prompt, max_new_tokens=length, top_p=0.7, seed=self.args.seed)
        self._say(f"Sample:\n{sample}")

    def _say(self, text: str) -> None:
        if self.args.process_index == 0:
            print(text)

    def _outputs(self) -> list[Path]:
        return [path for path in self.folder.glob("*") if _WRITTEN_BY_A_RUN.fullmatch(path.name)]

    def _would_overwrite(self, source: Path) -> bool:
        outputs = [path.resolve() for path in self._outputs()]
        return source == self.folder.resolve() or any(source.is_relative_to(path) for path in outputs)

    def _continue_earlier_run(self) -> None:
        cure = "Use another --output_dir, or pass --overwrite_output_dir to replace it."
        record = _read_json(self.folder / RECORD_NAME)
        if not isinstance(record, dict) or "settings" not in record:
            raise InputError(f"{self.folder}: already holds a model or checkpoints. {cure}")
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.folder}: holds a run of a newer hf_pretrain. Upgrade to continue it.")
        earlier = record["settings"]
        changes = [
            f"{name} was {earlier[name]}, now {value}"
            for name, value in self._settings.items()
            if earlier.get(name, value) != value
        ]
        if changes:
            raise InputError(f"{self.folder}: holds another run ({'; '.join(changes)}). {cure}")
        self.finished = record["finished"]
        if not self.finished:
            self.checkpoint = self._newest_whole_checkpoint()

    def _newest_whole_checkpoint(self) -> Path | None:
        steps = {path: int(match[1]) for path in self._outputs() if (match := _CHECKPOINT.fullmatch(path.name))}
        for path in sorted(steps, key=steps.__getitem__, reverse=True):
            if _is_whole(path):
                return path
            notify_once(f"{path} was not written to its end, and is skipped.")
        notify_once(f"{self.folder} has no checkpoint to resume from, so the run starts again.")
        return None

    def _write_record(self) -> None:
        record = {"format_version": FORMAT_VERSION, "finished": self.finished, "settings": self._settings}
        draft = self.folder / f".{RECORD_NAME}"
        draft.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.folder / RECORD_NAME)


def _identity(args: TrainingArguments, options: RecipeOptions, fingerprints: Mapping[str, Any]) -> dict[str, Any]:
    settings = dataclasses.asdict(options)
    for name in ("chosen", "overwrite_output_dir", *options.incidental):
        del settings[name]
    for name in filter(settings.get, options.paths):  # The record is published with the model, so it holds no path.
        settings[name] = hashlib.sha256(bytes(Path(settings[name]))).hexdigest()[:16]
    settings |= {name: getattr(args, name) for name in _DECISIVE_ARGUMENTS}
    return json.loads(json.dumps({**settings, **fingerprints}))


def _is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state after everything else."""
    return _read_json(checkpoint / TRAINER_STATE_NAME) is not None


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
