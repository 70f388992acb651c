"""A recipe's output folder. The same command again resumes the run in it, and another command is refused."""

import contextlib
import glob
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils.logging import disable_progress_bar

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.generation import generate_text
from hf_pretrain.trainers.arguments import RecipeOptions
from hf_pretrain.trainers.curves import CURVES_NAME
from hf_pretrain.trainers.run_record import RECORD_NAME, RunRecord, read_json
from hf_pretrain.trainers.samples import SAMPLES_NAME

_SAMPLE_TOKENS = 400
_ADAPTER_FOLDER = "adapter"
_REPLACED_FOLDER = ".replaced"
_REPORTS = (RECORD_NAME, CURVES_NAME, SAMPLES_NAME)
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_RESULTS = re.compile(
    r"checkpoint-\d+|adapter|(adapter_|generation_|tokenizer_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors"
    r"|model\.safetensors\.index\.json|tokenizer\.(json|model)|tokenization_sentencepiece\.py|vocab\.json|merges\.txt"
    r"|chat_template\.jinja|(added_tokens|special_tokens_map|trainer_state)\.json|training_args\.bin"
)
_CURE = "Use another --output_dir, or pass --overwrite_output_dir to replace it."


class Run:
    """Looks at `args.output_dir` when made, and changes nothing there until `train`.

    Args:
        fingerprints: What else must stay the same for the run to continue, such as digests of its data.
    """

    def __init__(self, args: TrainingArguments, options: RecipeOptions, fingerprints: Mapping[str, Any]) -> None:
        self.args = args
        self.folder = Path(args.output_dir)
        self.checkpoint: Path | None = None
        self._record = RunRecord.of(args, options, dict(fingerprints))
        self._protect_inputs(options)

        earlier = None if options.overwrite_output_dir else self._earlier_run(set(fingerprints))
        self._is_new = earlier is None
        if args.resume_from_checkpoint:
            self.checkpoint = Path(args.resume_from_checkpoint)
            self._record.resumed_from = self.checkpoint.name
        # A named checkpoint counts once. After that the same command goes on from where it got to.
        if earlier and self._record.resumed_from in (None, earlier.resumed_from):
            self._record.finished, self._record.resumed_from = earlier.finished, earlier.resumed_from
            self.checkpoint = None if earlier.finished else self._newest_whole_checkpoint() or self.checkpoint
        if self.checkpoint:
            _require_resumable(self.checkpoint)
        if self.finished:
            self._say(f"The run in {self.folder} is finished. Pass --overwrite_output_dir to train it again.")
        elif args.save_only_model:
            notify_once("With save_only_model, an interrupted run cannot be resumed.")

    @property
    def finished(self) -> bool:
        return self._record.finished

    def train(self, trainer: Trainer) -> None:
        """Train or resume, then leave the model, its tokenizer and the trainer's state in the folder itself."""
        if self.checkpoint:
            notify_once(f"Resuming from {self.checkpoint}.")
        disable_progress_bar()  # transformers draws one at every save, across the trainer's own.
        trainer.accelerator.wait_for_everyone()
        try:
            with self._taking_over(trainer) if self.args.should_save else contextlib.nullcontext():
                trainer.accelerator.wait_for_everyone()
                trainer.train(resume_from_checkpoint=self.checkpoint and str(self.checkpoint))
        except KeyboardInterrupt:
            self._say("Interrupted. The same command goes on from the last checkpoint, if there is one.")
            raise SystemExit(130) from None

        trainer.save_state()
        if hasattr(trainer.model, "merge_and_unload"):  # An adapter alone is of no use if its base was never saved.
            if self.args.should_save:
                trainer.model.save_pretrained(self.folder / _ADAPTER_FOLDER)
            trainer.model = trainer.model.merge_and_unload()
        trainer.save_model()
        self._record.finished = trainer.state.global_step >= trainer.state.max_steps
        if self.args.should_save:
            self._record.write(self.folder)
        self._say(f"Model: {self.folder}\nCurves: {self.folder / CURVES_NAME}")

    def show_sample(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str = "") -> None:
        """Print what the model writes after `prompt`."""
        length = _SAMPLE_TOKENS
        if positions := getattr(model.config, "max_position_embeddings", None):
            length = min(length, positions // 2)
        sample = generate_text(model, tokenizer, prompt, max_new_tokens=length, top_p=0.7, seed=self.args.seed)
        self._say(f"Sample:\n{sample}")

    def _say(self, text: str) -> None:
        if self.args.process_index == 0:
            print(text)

    def _outputs(self) -> list[Path]:
        return [path for path in self.folder.glob("*") if path.name in _REPORTS or _RESULTS.fullmatch(path.name)]

    def _protect_inputs(self, options: RecipeOptions) -> None:
        folder, outputs = self.folder.resolve(), [path.resolve() for path in self._outputs()]
        if (nearest := next(path for path in (folder, *folder.parents) if path.exists())).is_file():
            raise InputError(f"{self.folder}: {nearest.name} is a file. Give --output_dir a folder.")
        given = {name: getattr(options, name) for name in (*options.inputs, *options.weights)}
        given["resume_from_checkpoint"] = options.overwrite_output_dir and self.args.resume_from_checkpoint
        for name, value in given.items():
            for pattern in filter(None, value if isinstance(value, list) else [value]):
                for path in _matches(pattern):
                    searched = name.endswith("data") and folder.is_relative_to(path)
                    if searched or path == folder or any(map(path.is_relative_to, outputs)):
                        raise InputError(f"--{name} {pattern}: the run would write over it. Use another --output_dir.")

    def _earlier_run(self, fingerprints: set[str]) -> RunRecord | None:
        earlier, outputs = RunRecord.read(self.folder), self._outputs()
        if earlier is None and outputs:
            raise InputError(f"{self.folder}: already holds {outputs[0].name}, which a run would write. {_CURE}")
        if earlier is None or all(path.name in _REPORTS for path in outputs):
            return None  # A run that saved nothing has nothing to lose.
        changes = self._record.changes_since(earlier)
        listed = "; ".join(changes.values())
        if changes and changes.keys() <= fingerprints and not earlier.finished:
            if not self.args.resume_from_checkpoint:
                raise InputError(
                    f"{self.folder}: holds a run on other data, or with another part held out ({listed}). "
                    f"Name a checkpoint in --resume_from_checkpoint to go on regardless. {_CURE}"
                )
            notify_once(f"Resuming on changed data ({listed}), so documents may repeat or be passed over.")
        elif changes and changes.keys() <= {"max_steps", "num_train_epochs"}:
            raise InputError(
                f"{self.folder}: holds a run of another length ({listed}). To extend it, name its last checkpoint in "
                f"--resume_from_checkpoint, with a new folder. {_CURE}"
            )
        elif changes:
            raise InputError(f"{self.folder}: holds another run ({listed}). {_CURE}")
        return earlier

    def _newest_whole_checkpoint(self) -> Path | None:
        steps = {path: int(match[1]) for path in self._outputs() if (match := _CHECKPOINT.fullmatch(path.name))}
        for path in sorted(steps, key=steps.__getitem__, reverse=True):
            if _is_whole(path):
                return path
            notify_once(f"{path} was not written to its end, and is skipped.")
        return None

    @contextlib.contextmanager
    def _taking_over(self, trainer: Trainer) -> Iterator[None]:
        """What a new run replaces is only set aside until that run has saved, and comes back if it fails before."""
        aside = self.folder / _REPLACED_FOLDER
        if self._is_new and self._outputs():
            shutil.rmtree(aside, ignore_errors=True)
            _move(self._outputs(), aside)
        self._record.write(self.folder)
        trainer.add_callback(_DeleteOnSave(aside))
        try:
            yield
        except BaseException:
            if self._is_new and aside.is_dir():
                _move(self._outputs(), aside / _REPLACED_FOLDER)
                _move([path for path in aside.iterdir() if path.name != _REPLACED_FOLDER], self.folder)
                shutil.rmtree(aside)
            raise
        shutil.rmtree(aside, ignore_errors=True)


class _DeleteOnSave(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _move(paths: list[Path], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for path in paths:
        path.rename(folder / path.name)


def _matches(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    return [Path(name).resolve() for name in ([path] if path.exists() else glob.glob(str(path), recursive=True))]  # noqa: PTH207


def _is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state after everything else."""
    return read_json(checkpoint / TRAINER_STATE_NAME) is not None


def _require_resumable(checkpoint: Path) -> None:
    if not _is_whole(checkpoint):
        raise InputError(f"{checkpoint}: not a whole checkpoint. It has no valid {TRAINER_STATE_NAME}.")
    if not any(checkpoint.glob("rng_state*")):
        raise InputError(
            f"{checkpoint}: holds only weights, so the run cannot go on from it. Start a new one from it, with "
            "--model_name_or_path and another --output_dir."
        )
