"""From a saved model's folder to the Hub: take a snapshot, make it fit for strangers, and commit it."""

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
from hf_pretrain.files.guesswork import guess_encoding
from hf_pretrain.files.run_files import CARD_NAME
from hf_pretrain.files.text import find_fault, open_text
from hf_pretrain.formats import adapters
from hf_pretrain.formats.loading import load_pretrained
from hf_pretrain.formats.model_folder import read_config, require_model
from hf_pretrain.hub.card import CUSTOM_CODE_TAG, Card, as_text, chosen_metadata
from hf_pretrain.hub.repository import Repository, cure_for, expecting_answers, may_pass
from hf_pretrain.hub.scrubbing import scrub
from hf_pretrain.hub.snapshot import model_files, report_files, snapshot
from hf_pretrain.models.remote_code import ConfigWithCode

_SECONDS_BEFORE_RETRIES = (2, 10)
_SNAPSHOT_OWNER = re.compile(r"\.pushing-[a-z]+-(\d{1,9})-")
_snapshots_in_use: set[str] = set()


class Push:
    """A snapshot on its way to a repository. It lies inside `folder`, where hard links work, until `discard`."""

    prefix = ".pushing-model-"

    def __init__(self, folder: Path, repository: Repository, message: str) -> None:
        self.source, self.repository, self.message = folder, repository, message
        self.origin = folder  # Where the model stays if the push fails.
        remove_abandoned_snapshots(folder)
        prefix = f"{self.prefix}{os.getpid()}-"
        try:
            self.files = Path(tempfile.mkdtemp(prefix=prefix, dir=folder.absolute()))
        except OSError:  # A folder that can only be read.
            self.files = Path(tempfile.mkdtemp(prefix=prefix))
        _snapshots_in_use.add(self.files.name)

    def add_model(self, *, link: bool, adapted: Any = None) -> None:
        """The finished model in the folder. An adapter whose base others cannot get is merged into that base.

        Args:
            adapted: The peft model that the adapter was saved from, in case its base cannot be read from a folder.
        """
        snapshot(self.source, [*model_files(self.source), *report_files(self.source)], self.files, link=link)
        if adapters.is_adapter(self.source) and not adapters.hub_base_of(self.source):
            self._merge_adapter(adapted)
        self._add_missing_code()

    def _merge_adapter(self, adapted: Any) -> None:
        try:
            model, tokenizer = load_pretrained(self.source, dtype=None)
        except InputError as error:
            if (model := adapted and adapters.merged_copy(adapted)) is None:
                notify_once(f"Pushing the adapter alone, so its users need its base model from you. {error}")
                return
            tokenizer = None
        notify_once("The adapter's base model is not on the Hub, so the merged model is pushed, with adapter/ in it.")
        adapters.move_aside(self.files)
        model.save_pretrained(self.files)
        if tokenizer is not None:
            tokenizer.save_pretrained(self.files)

    def _add_missing_code(self) -> None:
        """Earlier versions saved our models without their code."""
        stored = read_config(self.files)
        if "auto_map" not in stored and stored.get("model_type", "") in CONFIG_MAPPING:
            config_class = CONFIG_MAPPING[stored["model_type"]]
            if issubclass(config_class, ConfigWithCode):
                config_class.from_dict(stored).save_pretrained(self.files)

    def send(self) -> CommitInfo:
        """May be called again after a failure."""
        with self.repository.when_ready():
            self.repository.connect()  # The card names the repository with its owner.
            with expecting_answers("pushing"):
                self._clean()
                return self.repository.upload(self.files, self.message)

    def send_patiently(self) -> CommitInfo:
        """The client retries uploads by itself, but not the commit."""
        for seconds in _SECONDS_BEFORE_RETRIES:
            try:
                return self.send()
            except Exception as error:  # The client, its transport and the file system share no narrower base class.
                if not may_pass(error):
                    raise
                self.report(error, f"Trying again in {max(seconds, self.repository.seconds_to_wait):.0f} s.")
                time.sleep(seconds)
        return self.send()

    def report(self, error: BaseException, consequence: str) -> None:
        cause = self.repository.describe(error)
        logger.warning(f'The push "{self.message}" to {self.repository.name} failed: {cause}. {consequence}')

    def discard(self) -> None:
        shutil.rmtree(self.files, ignore_errors=True)
        _snapshots_in_use.discard(self.files.name)

    def _clean(self) -> None:
        if card := Card.read(self.files):
            card.title = card.title or as_text(self.repository.name.rpartition("/")[2])
            card.metadata = chosen_metadata(self.repository.card()) | card.metadata
            if self._base_has_code():
                card.metadata["tags"] = [*card.metadata.get("tags", []), CUSTOM_CODE_TAG]
            card.write(self.files, self.repository.name, self.repository.revision)
        else:
            self._scrub_foreign_card()
        scrub(self.files)

    def _base_has_code(self) -> bool:
        if not (base := adapters.is_adapter(self.files) and adapters.hub_base_of(self.files)):
            return False
        if (config := self.repository.config_of(base)) is None:
            notify_once(f"The adapter names {base} as its base model, but the Hub has no such model. Push it too.")
        return "auto_map" in (config or {})

    def _scrub_foreign_card(self) -> None:
        """The words are a person's, and stay. But peft and Trainer write a base model's folder into their cards."""
        path = self.files / CARD_NAME
        with open_text(path, guess_encoding(path)) as file:
            if find_fault(written := file.read()):
                raise InputError(f"{CARD_NAME} is not in UTF-8, which the Hub needs. Save it as UTF-8")
        stored = written.encode()
        text = re.sub(rb"(?m)^(base_model: *|- base_model:\w+:)['\"]?[/~.].*\n", b"", stored)
        base = read_config(self.source, adapters.CONFIG_NAME).get("base_model_name_or_path") or ""
        folders = [Path(base).parent, self.source.absolute().parent, Path.cwd(), Path.home()]
        for folder in sorted(map(str, folders), key=len, reverse=True):
            if Path(folder).is_absolute() and Path(folder).name:
                text = re.sub(rb"(?<![\w.])" + re.escape(folder.encode()) + b"/", b"", text)
        if text != stored:
            notify_once(f"The pushed copy of {CARD_NAME} leaves out this machine's folders.")
        path.write_bytes(text)


def remove_abandoned_snapshots(folder: Path) -> None:
    """Delete what a crash left. A snapshot's name holds the id of its process, which may still be pushing it."""
    for path in [*folder.glob(".pushing-model-*"), *folder.glob(".pushing-checkpoint-*")]:
        owner = _SNAPSHOT_OWNER.match(path.name)
        if path.name not in _snapshots_in_use and not (owner and _is_another_live_process(int(owner[1]))):
            shutil.rmtree(path, ignore_errors=True)


def _is_another_live_process(pid: int) -> bool:
    if pid == os.getpid() or os.name != "posix":  # A restarted container gives out the same ids again.
        return False
    try:
        os.kill(pid, 0)  # Signal 0 only checks.
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def push_folder(folder: Path, repository: Repository, message: str, adapted: Any = None) -> CommitInfo:
    require_model(folder)
    push = Push(folder, repository, message)
    try:
        push.add_model(link=True, adapted=adapted)
        return push.send_patiently()
    except Exception as error:
        raise failure(folder, repository, error) from error
    finally:
        push.discard()


def failure(folder: Path, repository: Repository, error: BaseException) -> InputError:
    place = str(folder.absolute()) if str(folder).startswith("-") else str(folder)
    command = ["hf-pretrain", "push", place, repository.name]
    command += ["--private"] if repository.private else []
    command += [f"--revision={repository.revision}"] if repository.revision else []
    return InputError(
        f"The push to {repository.name} failed: {repository.describe(error)}.{cure_for(error)} "
        f"The model is safe in {folder}. To push it, run: {shlex.join(command)}"
    )
