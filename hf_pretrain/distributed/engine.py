"""The engine interface: everything that depends on how a model is spread over processes.

`Engine` itself is a single process or DDP, where each process holds the full model. A subclass overrides what its
sharding changes, and `engine_for` picks one. Code outside this folder asks the engine, and never which engine it is.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer

from hf_pretrain.distributed import sharded_checkpoints
from hf_pretrain.distributed.background import BackgroundWriter
from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.distributed.shards import local_shard
from hf_pretrain.errors import InputError

StateDict = dict[str, Any]
TensorParallelPlanner = Callable[[nn.Module, dict[str, Any]], None]


class Engine:
    """A single process, or DDP. Every process must call each method."""

    name = "plain"
    """As checkpoints record it."""
    resumes_from: tuple[str, ...] = ("FSDP",)
    """The names of the other engines whose checkpoints it can load."""
    checkpoints_weights = False
    """Whether a checkpoint has the weights in the engine's own files, because no process holds them all."""
    owns_model = False
    """Whether the engine moves, casts and checkpoints every module inside the model, and keeps fp32 master weights."""
    gathers_weights = False
    """Whether hooks inside each layer gather its weights one by one."""
    gathers_layers = False
    """Whether hooks around each layer gather all its weights. `place_model` then moves the model to the device."""
    background: BackgroundWriter | None = None
    """Set while a checkpoint is saved in the background. The engine hands it its large writes."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def _model(self) -> Any:
        """The model outside DDP and the compiler. It may be a peft wrapper."""
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    # Layout

    @property
    def processes(self) -> ProcessGroup:
        trainer, args = self._trainer, self._trainer.args
        replica_size = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()
        in_lockstep = args.world_size > 1 and (replica_size > 1 or self.gathers_weights or self.gathers_layers)
        size = args.world_size
        return ProcessGroup(args.device, args.process_index, size, size // replica_size, in_lockstep)

    @property
    def tensor_parallel_size(self) -> int:
        return Trainer.get_tp_size(self._trainer)

    @property
    def supports_side_modules(self) -> bool:
        """Whether modules can be added to the model that train with it, such as a value head."""
        return not self._trainer.is_distributed_loading_by_transformers

    @property
    def settings_to_record(self) -> dict[str, Any]:
        """What a checkpoint's manifest should hold for this engine to resume from it."""
        return {}

    # Training and evaluating

    def set_up(self, plan_tensor_parallelism: TensorParallelPlanner) -> None:
        """Check and complete the engine's settings, once the trainer has its model."""

    def require_full_matrices(self, optimizer: str) -> None:
        """Refuse the named optimizer unless every process has every weight and gradient in full, and in its shape."""
        if self._trainer.is_distributed_loading_by_transformers or self.checkpoints_weights:
            raise InputError(
                f"{optimizer} needs whole matrices, which {self.name} does not give it. Use AdamW, or train without "
                "it: DDP and FSDP share out Muon's work."
            )

    def check_optimizer(self, name: str) -> None:
        """Refuse an optimizer from another library that would silently compute something else under this engine."""

    def place_model(self) -> None:
        """Shard the model, if that is not left to Trainer and has not been done. It replaces the model's weights."""

    def reset(self) -> None:
        """Undo what an earlier `train` or `evaluate` prepared, so that training can start."""
        trainer = self._trainer
        if trainer.args.world_size > 1 and trainer.model_wrapped is trainer.model:
            # `evaluate` marks the model as prepared, and the processes would then never share gradients.
            trainer.model._is_accelerate_prepared = False

    def starting(self, checkpoint: Path | None) -> contextlib.AbstractContextManager[None]:
        """The context in which Trainer wraps the model, makes the optimizer and loads `checkpoint` into them."""
        return contextlib.nullcontext()

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """The context in which a checkpoint's weights are loaded into the model."""
        return contextlib.nullcontext()

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """The context in which Trainer's evaluation loop runs."""
        return contextlib.nullcontext()

    @property
    def wrapper(self) -> nn.Module | None:
        """The module that every forward pass must go through, if any. It is a new one for each `train`.

        It is None under DDP, whose wrapper a pass without gradients can bypass.
        """
        return None

    @property
    def skips_bad_steps(self) -> bool:
        """Whether a step with gradients that are not finite is skipped, as it is with fp16's loss scale."""
        scaler = self._trainer.accelerator.scaler
        return scaler is not None and scaler.is_enabled()

    def deferring_the_step(self) -> contextlib.AbstractContextManager[None]:
        """The context of a forward and backward pass, in which the engine must not update the weights."""
        return contextlib.nullcontext()

    def step_if(self, accept: Callable[[Any], bool], grad_norm: Any) -> Any:
        """Let this step update the weights only if `accept` takes its gradient norm. Return the norm."""
        if not accept(grad_norm):
            self._trainer.model.zero_grad()  # An optimizer passes over a weight that has no gradient.
        return grad_norm

    # Weights

    def from_shards(self) -> contextlib.AbstractContextManager[None]:
        """A context for using the weights between steps. No gathered copy of them is cached before or after it."""
        return contextlib.nullcontext()

    @property
    def can_gather_state(self) -> bool:
        """Whether `Trainer.save_model` can ask the engine for the weights. If not, the next two gather them."""
        return True

    def gather_state(self) -> StateDict | None:
        """Gather the weights of the model and its side modules for saving, or leave that to `full_state_dict`."""
        return None

    def full_state_dict(self, state_dict: StateDict | None) -> StateDict | None:
        """Complete what Trainer has gathered for `save_pretrained`. None stands for the model's own state dict."""
        return state_dict

    @contextlib.contextmanager
    def master_weights(self, optimizer: Optimizer) -> Iterator[list[Tensor]]:
        """Yield this process's part of the weights that the unwrapped `optimizer` updates. Changes reach the model."""
        yield [local_shard(weight).detach() for group in optimizer.param_groups for weight in group["params"]]

    def step_groups_once(self, optimizer: Optimizer) -> None:
        """Make each of the unwrapped optimizer's groups count one step for each training step."""

    # Checkpoints. Where a method returns False, it has done nothing, and Trainer's own files apply.

    @property
    def gathers_checkpoints(self) -> bool:
        """Whether a checkpoint holds the model as `save_pretrained` writes it, besides any shards."""
        return True

    def save_shards(self, checkpoint: Path) -> bool:
        """Write this process's part of the weights and of the optimizer's state."""
        return False

    def load_shards(self, checkpoint: Path) -> bool:
        """Load the weights from the shards that FSDP has saved."""
        if not (checkpoint / sharded_checkpoints.WEIGHTS_FOLDER).is_dir():
            return False
        self.place_model()
        sharded_checkpoints.load_weights(self._model, checkpoint)
        return True

    def load_optimizer(self, checkpoint: Path) -> bool:
        """Load the optimizer's state, if either it or the checkpoint is FSDP's."""
        if not sharded_checkpoints.has_fsdp_optimizer(checkpoint):
            return False
        sharded_checkpoints.load_optimizer(self._model, self._trainer.optimizer, checkpoint)
        return True
