"""Model cards and pushing to the Hub.

Trainer uploads whatever lies in `output_dir` while it is being written to, and hides a failure. Here a push is a
snapshot of named files.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy, TrainOutput

from hf_pretrain.errors import InputError, did_you_mean, logger, notify_once
from hf_pretrain.formats import adapters
from hf_pretrain.formats.saved_adapters import has_adapter
from hf_pretrain.hub.card import Card
from hf_pretrain.hub.push import Push, push_folder, remove_abandoned_snapshots
from hf_pretrain.hub.queue import CheckpointPush, PushQueue
from hf_pretrain.hub.repository import Repository
from hf_pretrain.hub.snapshot import CARD_NAME, require_model
from hf_pretrain.trainers.base.card import CardOptions, describe_run
from hf_pretrain.trainers.callbacks.curves import TrainingCurves

_FINAL_MESSAGE = "End of training"


class Publishing(Trainer):
    _recipe_inputs: Mapping[str, Any] = MappingProxyType({})
    _repository: Repository | None = None
    _pushed_step: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._pushes, self._card_options = PushQueue(), CardOptions()
        super().__init__(*args, **kwargs)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """A refusal ends the run before it starts. A Hub that is down does not."""
        if not self.is_world_process_zero():
            return
        self._repository = repository = _repository_for(self.args, token=token, private=private)
        try:
            with repository.when_ready():
                repository.connect()
        except InputError:
            raise
        except Exception as error:  # The client and its transport share no narrower base class.
            notify_once(f"The Hub does not answer ({repository.describe(error)}). Each push will try it again.")
        self.hub_model_id, self.push_in_progress = repository.name, None

    # The card

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write README.md into `output_dir`. Takes Trainer's arguments, and remembers them for later cards."""
        known = [field.name for field in dataclasses.fields(CardOptions)]
        if unknown := next((name for name in kwargs if name not in known), None):
            raise InputError(f"A model card has no {unknown}.{did_you_mean(unknown, known)}")
        given = {name: value for name, value in vars(CardOptions(*args, **kwargs)).items() if value is not None}
        self._card_options = dataclasses.replace(self._card_options, **given)
        if self.is_world_process_zero():
            self._card().write(Path(self.args.output_dir))

    def _card(self) -> Card:
        return describe_run(self, self._card_options, self._recipe_inputs)

    # The finished model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        pushing = self.args.push_to_hub and not _internal_call
        if not (pushing and folder.resolve() == Path(self.args.output_dir).resolve()):  # A push saves there anyway.
            with self._without_the_token(), self._keeping_the_card(folder):
                super().save_model(output_dir, _internal_call=True)
            self._move_an_earlier_adapter(folder)
        if pushing:
            self.push_to_hub(commit_message="Model save")

    def _move_an_earlier_adapter(self, folder: Path) -> None:
        if self.args.should_save and (folder / adapters.CONFIG_NAME).is_file():
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            if not has_adapter(model):
                notify_once(f"The adapter that was in {folder} is now in its adapter/, apart from the whole model.")
                adapters.move_aside(folder)

    @contextlib.contextmanager
    def _without_the_token(self) -> Iterator[None]:
        """training_args.bin is never pushed from here, but people share folders in other ways too."""
        token, self.args.hub_token = self.args.hub_token, None
        try:
            yield
        finally:
            self.args.hub_token = token

    @contextlib.contextmanager
    def _keeping_the_card(self, folder: Path) -> Iterator[None]:
        """peft writes into any README.md that it finds, after which ours would pass for a person's."""
        path = folder / CARD_NAME
        card = path.read_bytes() if self.args.should_save and path.is_file() else None
        yield
        if card is not None and path.read_bytes() != card:
            path.write_bytes(card)

    def push_to_hub(
        self,
        commit_message: str | None = _FINAL_MESSAGE,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Save the model and push it, with a card. Every process must call this, and the main one pushes.

        Returns:
            The commit or, if not `blocking`, its future. None on the other processes.
        """
        self.save_model(_internal_call=True)
        self.create_model_card(**kwargs)
        return self._push_saved_model(commit_message or _FINAL_MESSAGE, blocking, token, revision, private)

    def _publish_saved_model(self) -> None:
        """For a recipe, once its folder is complete: push it, if the arguments say so."""
        if self.args.push_to_hub and (commit := self._push_saved_model(_FINAL_MESSAGE)):
            print(f"Pushed: {commit.commit_url}")

    def _push_saved_model(
        self,
        message: str,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
    ) -> Any:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if not self.is_world_process_zero():
            return None
        folder = Path(self.args.output_dir)
        token = token or (self._repository.token if self._repository else None)
        repository = _repository_for(self.args, self.hub_model_id, token, revision, private)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        adapted = model if has_adapter(model) and not is_sharded else None
        if blocking:
            self._finish_current_push()
        if self._repository is not None:
            repository.ready_at = self._repository.ready_at
        if blocking:
            commit = push_folder(folder, repository, message, adapted)
            self.hub_model_id = repository.name
            return commit
        require_model(folder)
        push = Push(folder, repository, message)
        with _discarding_on_failure(push):
            push.add_model(link=False, adapted=adapted)  # The next save may write into these very files.
        return self._pushes.add_model(push)

    # Checkpoints

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._pushed_step = None
        if self.is_world_process_zero():
            remove_abandoned_snapshots(Path(self.args.output_dir))
        try:
            return super().train(*args, **kwargs)
        except (Exception, SystemExit) as error:
            # After a signal, the last checkpoint matters most. After an error, other processes may hang until we exit.
            if self.args.world_size == 1 or isinstance(error, SystemExit):
                self._finish_current_push()
            raise

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Trainer calls this before the checkpoint is whole."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        step = self.state.global_step
        if not self.args.push_to_hub or self.args.hub_strategy == HubStrategy.END or self._pushed_step == step:
            return
        self._pushed_step = step
        if self.is_world_process_zero():
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            try:
                self._push_checkpoint(Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}"))
            except Exception as error:  # Nothing about a push is worth a run.
                logger.warning(f"Step {step} is not pushed ({error}). Training goes on, and the next save tries again.")

    def _push_checkpoint(self, checkpoint: Path) -> None:
        args = self.args
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, TrainingCurves):
                callback.on_train_end(args, self.state, self.control)
        self._repository = self._repository or _repository_for(args)
        places = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: checkpoint.name}
        message = f"Training in progress, step {self.state.global_step}"
        push = CheckpointPush(Path(args.output_dir), self._repository, message)
        with _discarding_on_failure(push):
            push.add_checkpoint(checkpoint, places.get(args.hub_strategy))
            self._card().write(push.files)
            each_counts = args.hub_always_push or args.hub_strategy == HubStrategy.ALL_CHECKPOINTS
            self._pushes.add_checkpoint(push, replaceable=not each_counts)

    def _finish_current_push(self) -> None:
        if self._pushes.is_busy:
            notify_once("Waiting for the push to the Hub to end.")
        self._pushes.finish()


def push_finished_run(args: TrainingArguments) -> None:
    """For a recipe that finds nothing left to train: its push may have failed, or not have been asked for."""
    if args.process_index == 0:
        remove_abandoned_snapshots(Path(args.output_dir))
    if args.push_to_hub and args.process_index == 0:
        print(f"Pushed: {push_folder(Path(args.output_dir), _repository_for(args), _FINAL_MESSAGE).commit_url}")


def _repository_for(
    args: TrainingArguments,
    name: str | None = None,
    token: str | None = None,
    revision: str | None = None,
    private: bool | None = None,
) -> Repository:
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
