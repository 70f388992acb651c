"""Checkpoints that are marked as whole, and rotated only once the newest has proved good."""

import contextlib
import errno
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput

from hf_pretrain.data.rows import RowStream
from hf_pretrain.errors import InputError
from hf_pretrain.files.checkpoints import Manifest, discard, rotate

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TORCH_WRITE_FAILURES = ("inline_container", "PytorchStreamWriter", "iostream error")


class Saving(Trainer):
    _stream: RowStream | None = None
    _run_number = 0
    _newest_checkpoint: Path | None = None
    _saved_step: int | None = None
    _unrotated: Path | None = None
    _in_checkpoint = False

    def _settings_to_record(self) -> dict[str, Any]:
        raise NotImplementedError

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._saved_step == self.state.global_step:  # Writing it again would only put it at risk.
            return
        checkpoint = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        manifest = Manifest(self._run_number, self._settings_to_record())
        with self._explaining_a_failed_write(checkpoint, discard_it=True), self._keeping_the_limit():
            if self.args.should_save:
                manifest.begin(checkpoint)
            self.accelerator.wait_for_everyone()
            self._in_checkpoint = True
            super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                manifest.seal(checkpoint)
        self.accelerator.wait_for_everyone()
        self._newest_checkpoint, self._saved_step = checkpoint, self.state.global_step
        self._unrotated = checkpoint.parent

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._in_checkpoint:
            super().save_model(output_dir, _internal_call)
            self.args.save_total_limit = None  # The arguments are saved. Trainer's own rotation comes next.
            return
        with self._explaining_a_failed_write(Path(output_dir or self.args.output_dir)):
            super().save_model(output_dir, _internal_call)

    def _save_without_pushing(self, folder: Path) -> None:
        self.save_model(str(folder), _internal_call=True)

    def _save_rng_state(self, output_dir: str) -> None:
        """The one hook that every process runs for a checkpoint that can be resumed."""
        super()._save_rng_state(output_dir)
        if self._stream is not None:
            self._stream.save(Path(output_dir))

    def _rotate(self) -> None:
        """Trainer's rotation counts broken checkpoints and other runs', and acts before the new one is whole."""
        folder, self._unrotated = self._unrotated, None
        if folder and self.args.should_save and (self.args.save_total_limit or 0) > 0:
            rotate(folder, self._run_number, self.args.save_total_limit, self.state.best_model_checkpoint)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._rotate()
        with self._keeping_the_limit():
            if self.state.best_model_checkpoint:  # With a limit of 1, Trainer would now delete the last checkpoint.
                self.args.save_total_limit = None
            return super()._finalize_training(*args, **kwargs)

    @contextlib.contextmanager
    def _keeping_the_limit(self) -> Iterator[None]:
        limit = self.args.save_total_limit
        try:
            yield
        finally:
            self.args.save_total_limit, self._in_checkpoint = limit, False

    @contextlib.contextmanager
    def _explaining_a_failed_write(self, folder: Path, discard_it: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The tokenizers library raises nothing narrower.
            if (cause := _cause_of_failed_write(error)) is None:
                raise
            free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
            if discard_it and folder.exists():
                discard(folder)
            safe = f" {self._newest_checkpoint} is whole." if self._newest_checkpoint else ""
            raise InputError(
                f"{folder}: cannot be written ({cause}; {free / 1e6:,.0f} MB are free).{safe} Make room, and resume."
            ) from error


def _cause_of_failed_write(error: BaseException) -> str | None:
    if isinstance(error, OSError):
        return error.strerror if error.errno in (*_NO_ROOM, errno.EROFS) else None
    if isinstance(error, SafetensorError):
        return str(error).rpartition("I/O error: ")[2] if "I/O error" in str(error) else None
    if type(error) is Exception and str(error).endswith(tuple(f"(os error {number})" for number in _NO_ROOM)):
        return str(error)
    is_torchs = isinstance(error, RuntimeError) and any(text in str(error) for text in _TORCH_WRITE_FAILURES)
    return "the disk is full or failing" if is_torchs else None
