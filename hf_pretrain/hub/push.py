"""One push of a model or checkpoint: take a snapshot, write its card, remove private data, and commit it."""

import os
import re
import shlex
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import CONFIG_MAPPING

from hf_pretrain.errors import InputError, logger, notify_once
from hf_pretrain.files.checkpoints import Manifest
from hf_pretrain.files.guesswork import guess_encoding
from hf_pretrain.files.run_files import CARD_NAME
from hf_pretrain.files.text import find_fault, open_text
from hf_pretrain.formats import adapters
from hf_pretrain.formats.loading import load_pretrained
from hf_pretrain.formats.merging import merged_copy
from hf_pretrain.formats.model_folder import read_config, require_model
from hf_pretrain.hub.card import CUSTOM_CODE_TAG, Card, as_text, chosen_metadata
from hf_pretrain.hub.repository import Repository, advice_for, is_retryable, time_limit
from hf_pretrain.hub.scrubbing import scrub
from hf_pretrain.hub.snapshot import checkpoint_files, model_files, notify_of_other_files, report_files, snapshot
from hf_pretrain.models.remote_code import ConfigWithCode

_SECONDS_BEFORE_RETRIES = (2, 10)
_SNAPSHOT_OWNER = re.compile(r"\.pushing-[a-z]+-(\d{1,9})-")
_snapshots_in_use: set[str] = set()


class Push:
    """A snapshot of a saved model, to be sent to a repository. It stays until `discard` is called.

    The snapshot is a hidden folder inside `folder`, so that it can be made of hard links.
    """

    prefix = ".pushing-model-"

    def __init__(self, folder: Path, repository: Repository, message: str) -> None:
        self.source, self.repository, self.message = folder, repository, message
        self.origin = folder  # Where the model stays if the push fails.
        remove_abandoned_snapshots(folder)
        prefix = f"{self.prefix}{os.getpid()}-"
        try:
            self.files = Path(tempfile.mkdtemp(prefix=prefix, dir=folder.absolute()))
        except OSError:  # A read-only folder.
            self.files = Path(tempfile.mkdtemp(prefix=prefix))
        _snapshots_in_use.add(self.files.name)

    def add_model(self, *, link: bool, adapted: Any = None) -> None:
        """Copy the finished model into the snapshot. An adapter whose base is not on the Hub is merged into that base.

        Args:
            link: As for `snapshot`.
            adapted: The peft model that the adapter was saved from, in case its base cannot be read from a folder.
        """
        snapshot(self.source, [*model_files(self.source), *report_files(self.source)], self.files, link=link)
        if adapters.is_adapter(self.source) and not adapters.hub_base_of(self.source):
            self._merge_adapter(adapted)
        self._add_missing_code()

    def _merge_adapter(self, adapted: Any) -> None:
        """Save the merged model in the snapshot, with the adapter in a subfolder, if the base can be had."""
        try:
            model, tokenizer = load_pretrained(self.source, dtype=None)
        except InputError as error:
            model, tokenizer = adapted and merged_copy(adapted), None
            if model is None:
                notify_once(f"Pushing the adapter alone, so its users need its base model from you. {error}")
                return
        notify_once("The adapter's base model is not on the Hub, so the merged model is pushed, with adapter/ in it.")
        adapters.move_aside(self.files)
        model.save_pretrained(self.files)
        if tokenizer is not None:
            tokenizer.save_pretrained(self.files)

    def _add_missing_code(self) -> None:
        """Add the remote code to one of this package's models that was saved without it."""
        stored = read_config(self.files)
        if "auto_map" not in stored and stored.get("model_type", "") in CONFIG_MAPPING:
            config_class = CONFIG_MAPPING[stored["model_type"]]
            if issubclass(config_class, ConfigWithCode):
                config_class.from_dict(stored).save_pretrained(self.files)

    def send(self) -> CommitInfo:
        """Upload the snapshot as one commit. This may be called again after a failure."""
        with self.repository.when_ready():
            self.repository.connect()  # The card names the repository with its owner.
            with time_limit("pushing"):
                self._prepare()
                return self.repository.upload(self.files, self.message)

    def send_with_retries(self) -> CommitInfo:
        """Call `send` up to three times. The Hub's client retries uploads by itself, but not the commit."""
        for seconds in _SECONDS_BEFORE_RETRIES:
            try:
                return self.send()
            except Exception as error:  # The client, its transport and the file system share no narrower base class.
                if not is_retryable(error):
                    raise
                self.report(error, f"Trying again in {max(seconds, self.repository.seconds_to_wait):.0f} s.")
                time.sleep(seconds)
        return self.send()

    def report(self, error: BaseException, consequence: str) -> None:
        """Log a warning that the push failed, and what happens next."""
        cause = self.repository.describe(error)
        logger.warning(f'The push "{self.message}" to {self.repository.name} failed: {cause}. {consequence}')

    def discard(self) -> None:
        """Delete the snapshot."""
        shutil.rmtree(self.files, ignore_errors=True)
        _snapshots_in_use.discard(self.files.name)

    def _prepare(self) -> None:
        """Write the card for this repository, and remove private data from the snapshot."""
        if card := Card.read(self.files):
            card.title = card.title or as_text(self.repository.name.rpartition("/")[2])
            card.metadata = chosen_metadata(self.repository.card()) | card.metadata
            if self._base_has_code():
                card.metadata["tags"] = [*card.metadata.get("tags", []), CUSTOM_CODE_TAG]
            card.write(self.files, self.repository.name, self.repository.revision)
        else:
            self._scrub_users_card()
        scrub(self.files)

    def _base_has_code(self) -> bool:
        """Return whether the snapshot is an adapter whose base model on the Hub needs remote code."""
        base = adapters.is_adapter(self.files) and adapters.hub_base_of(self.files)
        if not base:
            return False
        config = self.repository.config_of(base)
        if config is None:
            notify_once(f"The adapter names {base} as its base model, but the Hub has no such model. Push it too.")
        return "auto_map" in (config or {})

    def _scrub_users_card(self) -> None:
        """Remove local folders from a card that a person has edited. peft and Trainer write them into their cards."""
        path = self.files / CARD_NAME
        with open_text(path, guess_encoding(path)) as file:
            stored = file.read()
        if find_fault(stored):
            raise InputError(f"{CARD_NAME} is not in UTF-8, which the Hub needs. Save it as UTF-8")
        # The Hub refuses a path as the base model, so such a line of the metadata goes altogether.
        text = re.sub(r"(?m)^(base_model: *|- base_model:\w+:)['\"]?[/~.].*\n", "", stored, flags=re.ASCII)
        base = read_config(self.source, adapters.CONFIG_NAME).get("base_model_name_or_path") or ""
        folders = [Path(base).parent, self.source.absolute().parent, Path.cwd(), Path.home()]
        for folder in sorted(map(str, folders), key=len, reverse=True):
            if Path(folder).is_absolute() and Path(folder).name:
                text = re.sub(rf"(?<![\w.]){re.escape(folder)}/", "", text, flags=re.ASCII)
        if text != stored:
            notify_once(f"The pushed copy of {CARD_NAME} leaves out this machine's folders.")
        path.write_bytes(text.encode())


class CheckpointPush(Push):
    """A push of a checkpoint's model to the top of the repository, and optionally of the checkpoint to a subfolder."""

    prefix = ".pushing-checkpoint-"
    _subfolder: str | None = None

    def add_checkpoint(self, checkpoint: Path, place: str | None) -> None:
        """Copy the checkpoint's model and the run's reports into the snapshot, and the checkpoint to `place` in it."""
        snapshot(checkpoint, [*model_files(checkpoint), *report_files(checkpoint)], self.files, link=True)
        (self.files / CARD_NAME).unlink(missing_ok=True)  # peft's blank form.
        reports = [name for name in report_files(self.source) if name != "trainer_state.json"]
        snapshot(self.source, reports, self.files, link=False)
        if place:
            notify_of_other_files(checkpoint)
            snapshot(checkpoint, checkpoint_files(checkpoint), self.files / place, link=True)
        self.origin, self._subfolder = checkpoint, place
        self.checkpoint_bytes = sum(path.stat().st_size for path in checkpoint.rglob("*"))

    def _prepare(self) -> None:
        super()._prepare()
        if self._subfolder:  # Files were left out or have changed in size, so the manifest is written again.
            Manifest.read(self.files / self._subfolder).seal(self.files / self._subfolder)


def push_folder(folder: Path, repository: Repository, message: str, adapted: Any = None) -> CommitInfo:
    """Push the model in `folder` and wait for the commit. `adapted` is as for `Push.add_model`."""
    require_model(folder)
    push = Push(folder, repository, message)
    try:
        push.add_model(link=True, adapted=adapted)
        return push.send_with_retries()
    except Exception as error:
        raise push_error(folder, repository, error) from error
    finally:
        push.discard()


def push_error(folder: Path, repository: Repository, error: BaseException) -> InputError:
    """Return the error for a push that has failed for good, with the command that tries it again."""
    place = str(folder.absolute()) if str(folder).startswith("-") else str(folder)
    command = ["hf-pretrain", "push", place, repository.name]
    command += ["--private"] if repository.private else []
    command += [f"--revision={repository.revision}"] if repository.revision else []
    return InputError(
        f"The push to {repository.name} failed: {repository.describe(error)}.{advice_for(error)} "
        f"The model is safe in {folder}. To push it, run: {shlex.join(command)}"
    )


def remove_abandoned_snapshots(folder: Path) -> None:
    """Delete the snapshots that a crash left in `folder`. Each one's name holds the id of the process that made it."""
    for path in [*folder.glob(".pushing-model-*"), *folder.glob(".pushing-checkpoint-*")]:
        owner = _SNAPSHOT_OWNER.match(path.name)
        if path.name not in _snapshots_in_use and not (owner and _is_another_live_process(int(owner[1]))):
            shutil.rmtree(path, ignore_errors=True)


def _is_another_live_process(pid: int) -> bool:
    """Return whether a process other than this one has the id."""
    if pid == os.getpid() or os.name != "posix":  # A restarted container gives out the same ids again.
        return False
    try:
        os.kill(pid, 0)  # Signal 0 only checks.
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
