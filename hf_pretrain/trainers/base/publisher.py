"""A trainer's model card, and its pushes to the Hub.

Trainer uploads whatever lies in `output_dir` while it is being written to, and hides a failure. Here a push is a
snapshot of named files.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import HubStrategy

from hf_pretrain.errors import InputError, did_you_mean, logger, notify_once, reporting
from hf_pretrain.files.run_files import CARD_NAME
from hf_pretrain.formats import adapters
from hf_pretrain.formats.model_folder import require_model
from hf_pretrain.hub.push import CheckpointPush, Push, push_folder, remove_abandoned_snapshots
from hf_pretrain.hub.queue import PushQueue
from hf_pretrain.hub.repository import Repository
from hf_pretrain.trainers.base.card import CardOptions, describe_run
from hf_pretrain.trainers.callbacks.curves import TrainingCurves

FINAL_MESSAGE = "End of training"


class Publisher:
    """Writes a trainer's card and makes its pushes. Every process calls each method, and the main one acts."""

    def __init__(self, trainer: Trainer) -> None:
        self.inputs: Mapping[str, Any] = {}
        """The files that the run reads, under their flags' names, for the card."""
        self.training_settings: Mapping[str, Any] | None = None
        """Those of the optimizer and the adapter that last trained, which may be gone by the time of the card."""
        self.adapter_in_memory: Callable[[], Any] = lambda: None
        self._trainer = trainer
        self._queue, self._card_options = PushQueue(), CardOptions()
        self._repository: Repository | None = None
        self._pushed_step: int | None = None

    @property
    def _folder(self) -> Path:
        return Path(self._trainer.args.output_dir)

    def connect(self, token: str | None, private: bool | None) -> None:
        """Create the repository. A refusal ends the run before it starts, but a Hub that is down does not."""
        trainer = self._trainer
        if not trainer.is_world_process_zero():
            return
        self._repository = repository = _repository_for(trainer.args, token=token, private=private)
        try:
            with repository.when_ready():
                repository.connect()
        except InputError:
            raise
        except Exception as error:  # The client and its transport share no narrower base class.
            notify_once(f"The Hub does not answer ({repository.describe(error)}). Each push will try it again.")
        trainer.hub_model_id, trainer.push_in_progress = repository.name, None

    # The card

    def write_card(self, *args: Any, **kwargs: Any) -> None:
        """Write README.md into `output_dir`. Takes `CardOptions`, and remembers them for later cards."""
        known = [field.name for field in dataclasses.fields(CardOptions)]
        for name in kwargs:
            if name not in known:
                raise InputError(f"A model card has no {name}.{did_you_mean(name, known)}")
        given = {name: value for name, value in vars(CardOptions(*args, **kwargs)).items() if value is not None}
        self._card_options = dataclasses.replace(self._card_options, **given)
        if self._trainer.is_world_process_zero():
            describe_run(self._trainer, self._card_options, self.inputs).write(self._folder)

    @contextlib.contextmanager
    def saving_into(self, folder: Path, has_adapter: bool) -> Iterator[None]:
        """Keep `folder` fit to publish while the block saves a model into it."""
        path, should_save = folder / CARD_NAME, self._trainer.args.should_save
        card = path.read_bytes() if should_save and path.is_file() else None
        yield
        # peft writes into any README.md that it finds, after which our card would count as edited by hand.
        if card is not None and path.read_bytes() != card:
            path.write_bytes(card)
        if should_save and not has_adapter and (folder / adapters.CONFIG_NAME).is_file():
            notify_once(f"The adapter that was in {folder} is now in its adapter/, apart from the whole model.")
            adapters.move_aside(folder)

    # The finished model

    def push_model(
        self,
        message: str = FINAL_MESSAGE,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
    ) -> Any:
        """Push the model that is saved in `output_dir`. Return the commit or its future, or None on other processes."""
        trainer, connected = self._trainer, self._repository
        trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
        if not trainer.is_world_process_zero():
            return None
        if blocking:
            self.wait()
        token = token or (connected.token if connected else None)
        repository = _repository_for(trainer.args, trainer.hub_model_id, token, revision, private)
        if connected is not None:
            repository.ready_at = connected.ready_at
        adapted = self.adapter_in_memory()  # It is merged for the push if its base cannot be loaded.
        if blocking:
            commit = push_folder(self._folder, repository, message, adapted)
            trainer.hub_model_id = repository.name
            return commit
        require_model(self._folder)
        push = Push(self._folder, repository, message)
        with _discarding_on_failure(push):
            push.add_model(link=False, adapted=adapted)  # The next save may write into these very files.
        return self._queue.add_model(push)

    def wait(self) -> None:
        """Wait for the pushes in the background."""
        if self._queue.is_busy:
            notify_once("Waiting for the push to the Hub to end.")
        self._queue.finish()

    # Checkpoints

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Remove stale snapshots before the block trains, and wait for the pushes if it fails."""
        self._pushed_step = None
        if self._trainer.is_world_process_zero():
            remove_abandoned_snapshots(self._folder)
        try:
            yield
        except (Exception, SystemExit) as error:
            # After a signal, the last checkpoint matters most. After an error, other processes may hang until we exit.
            if self._trainer.args.world_size == 1 or isinstance(error, SystemExit):
                self.wait()
            raise

    def push_checkpoint(self, checkpoint: Path) -> None:
        """Start to push a complete checkpoint in the background, if `hub_strategy` asks for that."""
        trainer, args, step = self._trainer, self._trainer.args, self._trainer.state.global_step
        if not args.push_to_hub or args.hub_strategy == HubStrategy.END or self._pushed_step == step:
            return
        self._pushed_step = step
        if trainer.is_world_process_zero():
            trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
            try:
                self._queue_checkpoint(checkpoint)
            except Exception as error:  # No failure of a push may end the run.
                logger.warning(f"Step {step} is not pushed ({error}). Training goes on, and the next save tries again.")

    def _queue_checkpoint(self, checkpoint: Path) -> None:
        trainer, args = self._trainer, self._trainer.args
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, TrainingCurves):
                callback.draw(args, trainer.state)
        self._repository = self._repository or _repository_for(args)
        places = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: checkpoint.name}
        push = CheckpointPush(self._folder, self._repository, f"Training in progress, step {trainer.state.global_step}")
        with _discarding_on_failure(push):
            push.add_checkpoint(checkpoint, places.get(args.hub_strategy))
            with reporting("The model card"):
                describe_run(trainer, self._card_options, self.inputs).write(push.files)
            each_counts = args.hub_always_push or args.hub_strategy == HubStrategy.ALL_CHECKPOINTS
            self._queue.add_checkpoint(push, replaceable=not each_counts)


def push_finished_run(args: TrainingArguments) -> None:
    """Push a run that has nothing left to train. Its push may have failed, or not have been asked for."""
    if args.process_index != 0:
        return
    remove_abandoned_snapshots(Path(args.output_dir))
    if args.push_to_hub:
        print(f"Pushed: {push_folder(Path(args.output_dir), _repository_for(args), FINAL_MESSAGE).commit_url}")


def _repository_for(
    args: TrainingArguments,
    name: str | None = None,
    token: str | None = None,
    revision: str | None = None,
    private: bool | None = None,
) -> Repository:
    """The repository that the arguments name, with any of its settings overridden."""
    return Repository(
        name or args.hub_model_id or Path(args.output_dir).absolute().name,
        token or args.hub_token,
        args.hub_private_repo if private is None else private,
        revision or args.hub_revision,
    )


@contextlib.contextmanager
def _discarding_on_failure(push: Push) -> Iterator[None]:
    try:
        yield
    except BaseException:
        push.discard()
        raise
