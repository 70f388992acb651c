"""Writing checkpoints, rotating them, and restoring their weights.

Trainer writes its own files into a checkpoint. The checkpointer adds what they lack, and then marks it as complete. In
a background save, a thread writes the large files and marks the checkpoint, and the run takes note a few steps later.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import CheckpointException
from transformers import PreTrainedModel, Trainer, TrainerControl, TrainerState, modeling_utils
from transformers.trainer import OPTIMIZER_NAME

from hf_pretrain.all_processes import Group, from_each_process
from hf_pretrain.distributed.background import BackgroundWriter
from hf_pretrain.distributed.engine import Engine, StateDict
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.files import checkpoints
from hf_pretrain.files.locking import locked
from hf_pretrain.files.side_files import restore_side_file, write_side_file
from hf_pretrain.formats.adapters import has_adapter, restore_adapters, trained_outside_adapters
from hf_pretrain.formats.reading import name_some, require_fit
from hf_pretrain.formats.saved_weights import OTHER_MODEL, find_misfit, restore_weights, weight_files
from hf_pretrain.optim.schedule_free import WeightSwitch
from hf_pretrain.trainers.base.save_clock import SaveClock

OUTSIDE_ADAPTER_NAME = "outside_adapter.safetensors"
TRAINING_WEIGHTS_NAME = "training_weights.safetensors"
_LARGE_PICKLES = (OPTIMIZER_NAME, "_states.pt")  # Trainer's, and DeepSpeed's.


def _call_each(writes: Iterable[Callable[[], object]]) -> None:
    """Make every write, and then raise the first error. The other processes wait in those that are collectives."""
    errors = []
    for write in writes:
        try:
            write()
        except (Exception, CheckpointException) as error:
            errors.append(error)
    if errors:
        raise errors[0]


class Checkpointer:
    """A trainer's checkpoints. Every process must call each method."""

    newest: Path | None = None
    """The last complete checkpoint that this run wrote or resumed from."""
    saved_step: int | None = None

    def __init__(self, trainer: Trainer, engine: Engine, weight_switch: WeightSwitch) -> None:
        self._trainer, self._engine, self._weight_switch = trainer, engine, weight_switch
        self._run = checkpoints.Manifest()
        self._writer: BackgroundWriter | None = None
        self._clock: SaveClock | None = None
        self._in_flight: tuple[Path, TrainerState] | None = None
        """The checkpoint that the thread is writing, and the trainer's state as it holds it."""
        self._folder_to_rotate: Path | None = None
        self._trained_modules: Mapping[str, nn.Module] = {}
        self._frozen_modules: Mapping[str, nn.Module] = {}

    # Writing and rotating

    def locking(self, saves_by_the_clock: bool) -> contextlib.AbstractContextManager[None]:
        """Return a context that keeps other runs out of the output folder."""
        args = self._trainer.args
        # Programs that save no checkpoints share folders, and so do the trials of a search, each with a subfolder.
        if (args.save_strategy == "no" and not saves_by_the_clock) or self._trainer.hp_search_backend is not None:
            return contextlib.nullcontext()
        return locked(Path(args.output_dir), dist.group.WORLD)

    @contextlib.contextmanager
    def training(self, in_background: bool, minutes: float | None) -> Iterator[None]:
        """Set up saving for the block, which is one call of `train`."""
        trainer, args = self._trainer, self._trainer.args
        with contextlib.ExitStack() as stack:
            if self._writer:  # A second Ctrl-C may have left its thread running.
                with contextlib.suppress(Exception):
                    self._writer.wait()
            self._in_flight, self._writer = None, BackgroundWriter(args.ddp_timeout) if in_background else None
            self._clock = SaveClock(minutes, self._engine.processes) if minutes else None
            if self._clock:
                trainer.add_callback(self._clock)
                stack.callback(trainer.remove_callback, self._clock)
            if self._writer:
                stack.enter_context(self._saving_in_background(self._writer))
            yield

    def start(self, resumed: Path | None, step: int | None) -> None:
        """Begin a run, from the checkpoint `resumed` of `step` if there is one."""
        self.newest, self.saved_step, self._folder_to_rotate = resumed, step, None

    def claim(self, folder: Path) -> None:
        """Choose the marks that tell this run's checkpoints in `folder` from those of other runs."""
        self._run = checkpoints.manifest_of_run(folder, self.newest, dist.group.WORLD)

    @contextlib.contextmanager
    def writing(self, checkpoint: Path, settings: dict[str, Any]) -> Iterator[None]:
        """Complete the checkpoint once the block has written it, or start to. If the disk is full, remove it."""
        trainer, writer = self._trainer, self._writer
        self._run.spared = [name for name in self._run.spared if name != checkpoint.name]  # It is set aside.
        manifest = dataclasses.replace(self._run, settings=settings)
        with self._discarding_a_failed_write(checkpoint):
            if trainer.args.should_save:
                manifest.begin(checkpoint)
            trainer.accelerator.wait_for_everyone()
            with self._handing_large_writes_to(writer) if writer else contextlib.nullcontext():
                yield
            self._write_missing_weights(checkpoint)
        if writer:
            state = copy.copy(trainer.state)
            state.log_history = list(state.log_history)
            self._in_flight = checkpoint, state
            writer.start(functools.partial(self._seal, checkpoint, manifest, writer.group))
        else:
            self._seal(checkpoint, manifest, dist.group.WORLD)
            self._count(checkpoint, trainer.state.global_step)
        if self._clock:
            self._clock.restart()

    def _seal(
        self,
        checkpoint: Path,
        manifest: checkpoints.Manifest,
        group: Group,
        writes: Sequence[Callable[[], object]] = (),
    ) -> None:
        """Make the remaining writes, share out the flushing and the checksums, and then write the manifest."""

        def everywhere(work: Callable[[], Any]) -> list[Any]:
            return from_each_process(
                checkpoints.explaining_a_failed_write(checkpoint, lambda: self.newest)(work), group
            )

        def is_wanted() -> bool:
            return writer is None or not writer.is_abandoned

        args, writer = self._trainer.args, self._writer
        with self._discarding_a_failed_write(checkpoint):
            everywhere(lambda: _call_each(write for write in writes if is_wanted()))
            # With `save_on_each_node`, a name may stand for another file on each machine.
            shares = [] if args.save_on_each_node else everywhere(lambda: checkpoints.flush_files(checkpoint, group))
            known = {name: checksum for share in shares for name, checksum in share.items()}
            everywhere(lambda: manifest.seal(checkpoint, known) if args.should_save and is_wanted() else None)

    def _count(self, checkpoint: Path, step: int) -> None:
        self.newest, self.saved_step, self._folder_to_rotate = checkpoint, step, checkpoint.parent

    @contextlib.contextmanager
    def _discarding_a_failed_write(self, checkpoint: Path) -> Iterator[None]:
        try:
            with self.explaining_a_failed_write(checkpoint):
                yield
        except checkpoints.WriteFailed:
            if checkpoints.is_unfinished(checkpoint):
                checkpoints.discard(checkpoint)
            raise

    def explaining_a_failed_write(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        return checkpoints.explaining_a_failed_write(folder, lambda: self.newest)

    def _write_missing_weights(self, checkpoint: Path) -> None:
        """Write the weights that resuming needs and `save_model` leaves out."""
        trainer = self._trainer
        if self._engine.checkpoints_weights:
            return
        with self._weight_switch.evaluation_weights(trainer.optimizer) as differ:
            if trainer.args.should_save and (outside := self._trained_outside_adapters()):
                self._write_side_file(checkpoint / OUTSIDE_ADAPTER_NAME, outside)
        if trainer.args.should_save and differ:
            self._write_side_file(checkpoint / TRAINING_WEIGHTS_NAME, self._trained_weights())
        if trainer.args.should_save and not trainer.args.save_only_model:
            for name in self._frozen_modules:
                self._write_side_file(checkpoint / f"{name}.safetensors", self._side_weights(name))

    def _write_side_file(self, path: Path, weights: Mapping[str, Tensor]) -> None:
        if writer := self._writer:
            copies = writer.copy({name: weight.detach() for name, weight in weights.items()})
            writer.later(functools.partial(write_side_file, path, copies))
        else:
            write_side_file(path, weights)

    def rotate(self) -> None:
        """Delete this run's oldest checkpoints, down to `save_total_limit`, if one was written since the last call."""
        if self._in_flight:  # It may have displaced the best, and may yet fail.
            return
        folder, self._folder_to_rotate = self._folder_to_rotate, None
        args = self._trainer.args
        if folder and args.should_save and (args.save_total_limit or 0) > 0:
            best = self._trainer.state.best_model_checkpoint
            checkpoints.rotate(folder, self._run, args.save_total_limit, best)

    # Saving in the background

    @property
    def is_writing(self) -> bool:
        """Whether a checkpoint has been begun that does not count yet."""
        return self._in_flight is not None

    def poll(self) -> None:
        """Do what `wait` does, if that takes no waiting on any process."""
        if self._in_flight and self._writer and not self._engine.processes.largest(int(self._writer.is_busy)):
            self.wait()

    def wait(self) -> None:
        """Wait for the checkpoint that is being written, if any. Then count it, push it, and tell the callbacks."""
        if state := self._collect():
            trainer = self._trainer
            with swapped(trainer, "state", state):  # Callbacks find the checkpoint by its step.
                trainer.publisher.push_checkpoint(self.newest)
                trainer.control = trainer.callback_handler.call_event("on_save", trainer.args, state, trainer.control)

    def _collect(self) -> TrainerState | None:
        if not (self._in_flight and self._writer):
            return None
        (checkpoint, state), self._in_flight = self._in_flight, None
        self._writer.wait()
        self._count(checkpoint, state.global_step)
        return state

    @contextlib.contextmanager
    def _saving_in_background(self, writer: BackgroundWriter) -> Iterator[None]:
        """Hold back Trainer's `on_save` until `wait`, and let an error end the block only once the thread has ended."""
        handler = self._trainer.callback_handler
        tell_callbacks = handler.on_save

        def on_save(args: Any, state: TrainerState, control: TrainerControl) -> TrainerControl:
            control.should_save = False
            return control if self._in_flight else tell_callbacks(args, state, control)

        try:
            with swapped(handler, "on_save", on_save):
                yield
        except Exception as error:
            # Any other error may mean that a process is gone or hangs, and then so would the thread.
            if self._trainer.args.world_size == 1 or isinstance(error, InputError):
                try:
                    self._collect()
                except Exception as failure:
                    notify_once(f"The last save has failed too: {failure}")
            raise
        finally:
            if writer.is_busy:  # A recipe may now bring back the run that it was to replace, under the same names.
                writer.is_abandoned = True
            else:
                self._writer = None
                writer.close()

    @contextlib.contextmanager
    def _handing_large_writes_to(self, writer: BackgroundWriter) -> Iterator[None]:
        """Divert the calls that write the weights and the optimizer's state. Their libraries have no hook for it."""
        save_pickle, save_weights = torch.save, modeling_utils.safe_save_file

        def save(state: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(f, str) and f.endswith(_LARGE_PICKLES):
                writer.later(functools.partial(save_pickle, writer.copy(state), f, *args, **kwargs))
            else:
                save_pickle(state, f, *args, **kwargs)

        def save_file(weights: StateDict, *args: Any, **kwargs: Any) -> None:
            are_copies = not self._engine.can_gather_state  # Then they come from `full_state_dict`.
            writer.later(
                functools.partial(save_weights, weights if are_copies else writer.copy(weights), *args, **kwargs)
            )

        with (
            swapped(torch, "save", save),
            swapped(modeling_utils, "safe_save_file", save_file),
            swapped(self._engine, "background", writer),
        ):
            yield

    # Restoring. Trainer matches tensors by name and only warns of the rest. Here each is restored, or it is an error.

    def require_intact(self, best: Path) -> None:
        """Refuse to load the best model from a checkpoint that has been damaged since it was saved."""
        if fault := checkpoints.fault_of(best, dist.group.WORLD):
            raise InputError(f"{best}: held the best model, but {fault}. Restore it, or unset load_best_model_at_end.")

    def restore_for_training(self, checkpoint: Path) -> None:
        """Load the weights that the run was training, with all side modules."""
        self._restore_side_modules(checkpoint, self._frozen_modules)
        self.restore(checkpoint)
        if (checkpoint / TRAINING_WEIGHTS_NAME).is_file():
            restore_side_file(checkpoint / TRAINING_WEIGHTS_NAME, self._trained_weights())

    def restore(self, checkpoint: Path) -> None:
        """Load the model as it was saved, with the side modules that train."""
        self._restore_side_modules(checkpoint, self._trained_modules)
        model = self.model
        elsewhere = set(filter(self._is_side_key, model.state_dict()))
        if not has_adapter(model):
            restore_weights(model, checkpoint, elsewhere)
        elif (checkpoint / OUTSIDE_ADAPTER_NAME).is_file():
            outside = self._trained_outside_adapters()
            restore_adapters(model, checkpoint, elsewhere | outside.keys())
            restore_side_file(checkpoint / OUTSIDE_ADAPTER_NAME, outside)
        else:
            restore_adapters(model, checkpoint, elsewhere)

    def require_same_model(self, checkpoint: Path) -> None:
        """Compare names and shapes. An engine that loads flat shards would notice another model late or never."""
        model = self.model
        if has_adapter(model) or not weight_files(checkpoint):
            return
        optional = {*filter(self._is_side_key, model.state_dict()), *dict(model.named_buffers(remove_duplicate=False))}
        require_fit(checkpoint, **find_misfit(model, checkpoint, optional)._asdict(), cure=OTHER_MODEL)

    # The saved model

    @property
    def model(self) -> Any:
        """The model whose `save_pretrained` is called. It may be a peft wrapper."""
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    def adapter_in_memory(self) -> Any:
        """Return the model if it has an adapter and this process holds all of its weights, and otherwise None."""
        model = self.model
        return model if has_adapter(model) and not self._engine.checkpoints_weights else None

    def state_to_save(self, gathered: StateDict | None) -> StateDict | None:
        """Return the model's full state without the side modules, given what Trainer has gathered, if anything."""
        own = gathered and {key: tensor for key, tensor in gathered.items() if not self._is_side_key(key)}
        return self._engine.full_state_dict(own)

    def write_beside_model(self, folder: Path, gathered: StateDict | None) -> None:
        """Write the side modules that train, and say which trained weights a saved adapter lacks."""
        if not self._trainer.args.should_save:
            return
        unfrozen = [name for name in self._trained_outside_adapters() if not name.startswith("prompt_encoder.")]
        if unfrozen:
            notify_once(
                f"A saved adapter lacks the trained {name_some(unfrozen)}. Name such layers in modules_to_save, or "
                "call merge_adapter() before saving."
            )
        for name, module in self._trained_modules.items():
            weights = module.state_dict()
            if gathered:
                weights = {key: gathered[f"{name}.{key}"] for key in weights}
            write_side_file(folder / f"{name}.safetensors", weights)

    def _trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def _trained_outside_adapters(self) -> dict[str, Tensor]:
        model = self.model
        weights = trained_outside_adapters(model) if has_adapter(model) else {}
        return {name: weight for name, weight in weights.items() if not self._is_side_key(name)}

    # Side modules train or are sharded with the model, but have files of their own, so that its folder stays plain.

    def add_side_modules(self, model: nn.Module, trained: dict[str, nn.Module], frozen: dict[str, nn.Module]) -> None:
        """Attach modules to `model`. Each name is that of the attribute, and of the module's file.

        Args:
            trained: Go into every saved folder, such as a value head.
            frozen: Go into checkpoints, less the weights that they share with the model, such as a reference model.
        """
        trainer = self._trainer
        self._trained_modules, self._frozen_modules = trained, frozen
        if self._engine.checkpoints_weights:
            attached = trained | frozen
        else:
            attached = trained
            for module in (trained if trainer.is_model_parallel else trained | frozen).values():
                module.to(trainer.args.device)
        for name, module in attached.items():
            model.add_module(name, module)
            if isinstance(model, PreTrainedModel):  # For a user who calls `save_pretrained`.
                keys = {f"{name}.{key}" for key in module.state_dict()}
                model._keys_to_ignore_on_save = {*(model._keys_to_ignore_on_save or ()), *keys}
        if trainer.optimizer is not None:  # The user's own, which was made before these modules.
            for module in trained.values():
                trainer.optimizer.param_groups[0]["params"] += module.parameters()

    def _is_side_key(self, key: str) -> bool:
        return key.partition(".")[0] in (*self._trained_modules, *self._frozen_modules)

    def _side_weights(self, name: str) -> dict[str, Tensor]:
        if name in self._trained_modules:
            return self._trained_modules[name].state_dict()
        shared = set(self._trainer.model.parameters())
        return {key: weight for key, weight in self._frozen_modules[name].named_parameters() if weight not in shared}

    def _restore_side_modules(self, checkpoint: Path, modules: Mapping[str, nn.Module]) -> None:
        for name in modules:
            restore_side_file(checkpoint / f"{name}.safetensors", self._side_weights(name))
