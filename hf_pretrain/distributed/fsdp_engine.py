"""FSDP2 as an engine: torch's `fully_shard` on each layer and then on the model, on CPUs as on GPUs.

Between passes every weight is a DTensor, of which a process holds some rows. A layer's weights are gathered as it is
called. Those outside the layers, such as the embeddings and the head, are gathered for the whole of a pass.
"""

import contextlib
import copy
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from hf_pretrain.distributed import sharded_checkpoints
from hf_pretrain.distributed.engine import Engine, StateDict, TensorParallelPlanner
from hf_pretrain.distributed.fsdp_building import PendingWeight
from hf_pretrain.distributed.fsdp_settings import FSDPSettings
from hf_pretrain.distributed.shards import is_sharded, whole_tensor
from hf_pretrain.distributed.wrappers import without_peft_wrapper
from hf_pretrain.errors import InputError, did_you_mean
from hf_pretrain.ops.cpu_runtime import release_freed_memory

_MIXED_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# These step during the backward pass, factor whole matrices, or hand bitsandbytes' kernels a plain tensor's memory.
_UNFIT_OPTIMIZERS = re.compile(r"(?i)lomo|layerwise|adafactor|galore|apollo|bnb|paged|(?<!torch_)8bit")


class FSDPEngine(Engine):
    """Shards the model in place, when it is first trained, evaluated or saved."""

    name, resumes_from = "FSDP", ("plain",)
    checkpoints_weights = gathers_layers = True
    can_gather_state = False

    def __init__(self, trainer: Any, settings: FSDPSettings) -> None:
        super().__init__(trainer)
        self._settings = settings
        self._beside = nn.ModuleDict()
        """The side modules in an adapter's wrapper. They are saved even after a merge has discarded it."""
        self._open_passes: set[Any] = set()
        """The sharded models whose forward pass has begun and not ended."""
        self._needs_whole_models = trainer.args.save_only_model or trainer.args.push_to_hub

    @property
    def _root(self) -> Any:
        """The model inside any adapter's wrapper. It stays sharded when the adapter is merged."""
        return without_peft_wrapper(self._model)

    # Training and evaluating

    def set_up(self, plan_tensor_parallelism: TensorParallelPlanner) -> None:
        trainer = self._trainer
        if trainer.optimizer is not None or trainer.lr_scheduler is not None:
            raise InputError("FSDP replaces the weights that `optimizers` holds. Use optimizer_cls_and_kwargs.")
        if self._settings.activation_checkpointing:  # transformers' own is inside a layer, and gathers nothing again.
            trainer.args.activation_checkpointing = True
        if not isinstance(self._root, FSDPModule):
            _require_shardable(self._model)
            self.processes.once(lambda: _require_weights(self._model))  # The others get the first process's.
            _require_classes(self._root, self._settings.layer_classes or ())

    def require_full_matrices(self, optimizer: str) -> None:
        """Muon collects each matrix on one process by itself."""

    def check_optimizer(self, name: str) -> None:
        if _UNFIT_OPTIMIZERS.search(name):
            raise InputError(f"{name} cannot update the shards that FSDP gives it. Use AdamW or Muon.")

    def place_model(self) -> None:
        model, root = self._model, self._root
        if isinstance(root, FSDPModule):
            self._reshard()
            if added := next((name for name, weight in model.named_parameters() if not is_sharded(weight)), None):
                raise InputError(f"{added} was added after FSDP sharded the model. Save the model, and load it anew.")
        else:
            _require_shardable(model)
            _untie_adapted_layers(root)
            beside = {} if model is root else dict(model.named_children())
            self._beside = nn.ModuleDict({name: part for name, part in beside.items() if name != "base_model"})
            for part in root, *self._beside.values():
                self._shard(part)
        if model is not root:  # peft calls the model's `forward`, which would pass by FSDP's hooks.
            model.base_model.forward = root.__call__
        # This adds autocast, and marks the model so that accelerate does not wrap it in DDP.
        self._trainer.accelerator.prepare_model(self._trainer.model, device_placement=False, evaluation_mode=True)

    def _shard(self, root: Any) -> None:
        settings, device = self._settings, self._trainer.args.device
        # Activations keep their dtype, so a model that holds its residual stream in fp32 still does.
        precision = _MIXED_PRECISIONS.get(self._trainer.accelerator.mixed_precision)
        policy = MixedPrecisionPolicy(precision, precision and torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy() if settings.cpu_offload else OffloadPolicy()
        for unit in [*_layers_of(root, settings.layer_classes), root]:
            self._fill(unit, device, master_dtype=precision and torch.float32)
            own_class = type(unit)
            # The root's weights are the first that the backward pass needs, so they stay.
            reshards = settings.reshard_after_forward and unit is not root
            fully_shard(
                unit, mesh=settings.mesh, reshard_after_forward=reshards, mp_policy=policy, offload_policy=offload
            )
            _disguise(type(unit), own_class)
            release_freed_memory()
        # torch fears for the root's gather before the backward pass, and there is none.
        warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({type(root).__name__}\) returned a view")
        for buffer in root.buffers():
            dist.broadcast(buffer, src=0)
        root.register_forward_pre_hook(lambda *_: self._open_passes.add(root))
        root.register_forward_hook(lambda *_: self._open_passes.discard(root))
        root.register_load_state_dict_pre_hook(_shard_loaded_weights)
        if settings.shards < settings.processes:
            root.register_forward_pre_hook(self._average_replicas_once_a_step)

    def _fill(self, unit: nn.Module, device: torch.device, master_dtype: torch.dtype | None) -> None:
        """Make the unit's weights plain tensors on the device, with the right values in this process's rows."""
        filled: dict[Tensor, nn.Parameter] = {}
        for module in unit.modules():
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if weight not in filled and not isinstance(weight, DTensor):
                    if isinstance(weight, PendingWeight):
                        values = weight.padded(self._settings.mesh, device)
                    else:  # As under DDP, the first process's values count. The others may have loaded none.
                        values = torch.empty_like(weight, device=device) if weight.is_meta else weight.detach()
                        values = values.to(device).contiguous()
                        dist.broadcast(values, src=0)
                    dtype = master_dtype if weight.requires_grad else None
                    filled[weight] = nn.Parameter(values.to(dtype=dtype), weight.requires_grad)
                module._parameters[name] = filled.get(weight, weight)

    def _average_replicas_once_a_step(self, root: FSDPModule, _: Any) -> None:
        """Keep micro-batches off the network between machines. Within a group, gradients are always sharded at once."""
        root.set_requires_all_reduce(self._trainer.accelerator.sync_gradients)

    def _reshard(self) -> None:
        """Free the weights that a pass without a backward pass has left gathered."""
        while self._open_passes:  # It has raised, as a probe's may, and FSDP would hold on to its weights.
            self._abandon_pass(self._open_passes.pop())
        for module in self._trainer.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _abandon_pass(self, root: Any) -> None:
        if hasattr(root, "reset_iter_state"):
            root.reset_iter_state()
            return
        # Older versions of torch stay inside the pass until the next one. There `reshard` obeys this setting.
        root.set_reshard_after_forward(True)
        for module in root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        root.set_reshard_after_forward(self._settings.reshard_after_forward)
        root.set_reshard_after_forward(False, recurse=False)

    def reset(self) -> None:
        """The model is sharded in place, so it stays prepared."""

    def starting(self, checkpoint: Path | None) -> contextlib.AbstractContextManager[None]:
        return self.from_shards()

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        return self.from_shards()

    # Weights

    @contextlib.contextmanager
    def from_shards(self) -> Iterator[None]:
        self.place_model()
        yield
        self._reshard()

    def gather_state(self) -> StateDict | None:
        """Gather the weights one at a time, into the host memory of the processes that save."""
        self.place_model()
        model, root = self._model, self._root
        unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()  # Such as a reference model.
        saved = sharded_checkpoints.saved_tensors(model)
        tensors = [tensor for name, tensor in saved.items() if tensor.requires_grad or name not in unsaved]
        tensors += self._beside.parameters()
        if hasattr(model, "peft_config"):  # peft also saves embeddings that were resized.
            tables = filter(None, (root.get_input_embeddings(), root.get_output_embeddings()))
            tensors += [weight for table in tables for weight in table.parameters()]
        copies = {}
        for tensor in dict.fromkeys(tensors):
            whole = whole_tensor(tensor)
            if self._trainer.args.should_save:
                copies[tensor] = whole.to("cpu", copy=True)
        state = model.state_dict(keep_vars=True) | self._beside.state_dict(keep_vars=True)
        return {name: copies[tensor] for name, tensor in state.items() if tensor in copies}

    @contextlib.contextmanager
    def master_weights(self, optimizer: Optimizer) -> Iterator[list[Tensor]]:
        self._reshard()
        with super().master_weights(optimizer) as weights:
            yield weights

    # Checkpoints

    @property
    def gathers_checkpoints(self) -> bool:
        return self._settings.gathers_checkpoints or self._needs_whole_models or hasattr(self._model, "peft_config")

    def save_shards(self, checkpoint: Path) -> bool:
        self._reshard()
        state = sharded_checkpoints.sharded_state(self._model, self._trainer.optimizer)
        if writer := self.background:
            copied, group = writer.copy(state), writer.group
            writer.later(lambda: sharded_checkpoints.write_sharded(copied, checkpoint, group))
        else:
            sharded_checkpoints.write_sharded(state, checkpoint)
        return True

    def loading(self) -> contextlib.AbstractContextManager[None]:
        self._reshard()
        return contextlib.nullcontext()

    def load_optimizer(self, checkpoint: Path) -> bool:
        sharded_checkpoints.load_optimizer(self._model, self._trainer.optimizer, checkpoint)
        return True


def _disguise(subclass: Any, own_class: type) -> None:
    """Make the subclass that `fully_shard` gives a module pass for its own class, which transformers knows by name."""
    for name in "__name__", "__qualname__", "__module__":
        setattr(subclass, name, getattr(own_class, name))
    if "forward" in vars(subclass):  # transformers wraps that of a layer's every subclass, for checkpointing.
        del subclass.forward


def _layers_of(root: nn.Module, classes: tuple[str, ...] | None) -> list[nn.Module]:
    """Return the modules that are gathered by themselves, inner ones first. One that shares a weight is left out."""
    present = {type(module).__name__ for module in root.modules()}
    names = present.intersection(getattr(root, "_no_split_modules", None) or ()) if classes is None else classes
    if names or classes is not None:
        layers = [module for module in root.modules() if type(module).__name__ in names and module is not root]
    else:
        layers = _members_of_lists(root)
    everywhere = _uses_of_weights(root)
    return [
        layer
        for layer in reversed(layers)
        if all(everywhere[weight] == count for weight, count in _uses_of_weights(layer).items())
    ]


def _members_of_lists(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return [member for member in module if not isinstance(member, nn.ModuleList | nn.ModuleDict)]
    return [member for child in module.children() for member in _members_of_lists(child)]


def _uses_of_weights(module: nn.Module) -> Counter[Tensor]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def _untie_adapted_layers(root: Any) -> None:
    """Give a layer under LoRA its own frozen weight. Merging will untie it, and FSDP would go on tying it."""
    uses = _uses_of_weights(root)
    for layer in (module.get_base_layer() for module in root.modules() if hasattr(module, "lora_A")):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if uses[weight] > 1 and not weight.requires_grad:
                setattr(layer, name, copy.deepcopy(weight))


def _shard_loaded_weights(root: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take whole tensors, as peft gives it."""
    weight: Any
    for name, weight in root.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if type(state.get(name)) is Tensor and is_sharded(weight):
            state[name] = distribute_tensor(state[name], weight.device_mesh, weight.placements, src_data_rank=None)


def _require_classes(model: nn.Module, classes: tuple[str, ...]) -> None:
    present = {type(module).__name__ for module in model.modules()}
    for name in classes:
        if name not in present:
            raise InputError(f"transformer_layer_cls_to_wrap: the model has no {name}.{did_you_mean(name, present)}")


def _require_shardable(model: nn.Module) -> None:
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise InputError("FSDP cannot train virtual tokens, which peft embeds outside the model. Use LoRA, or DDP.")
    for name, weight in model.named_parameters():
        if not weight.ndim:
            raise InputError(f"FSDP cannot shard {name}, which is a single number. Use --deepspeed zero3.")


def _require_weights(model: nn.Module) -> None:
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError("The model is on the meta device, and has no weights. Build it inside built_in_shards(args).")
