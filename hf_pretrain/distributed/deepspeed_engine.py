"""DeepSpeed as an engine: ZeRO stages 0 to 3 and tensor parallelism. DeepSpeed's private names are used only here."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers.trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from hf_pretrain.distributed import deepspeed_checkpoints, deepspeed_config, deepspeed_step
from hf_pretrain.distributed.deepspeed_files import tensor_parallel_size
from hf_pretrain.distributed.engine import Engine, StateDict, TensorParallelPlanner
from hf_pretrain.distributed.shards import gathered, is_sharded
from hf_pretrain.distributed.wrappers import PEFT_PREFIX, is_peft_wrapper
from hf_pretrain.errors import InputError, notify_once


class DeepSpeedEngine(Engine):
    """Corrects what Trainer silently gets wrong under DeepSpeed, and refuses what cannot work.

    `wrapper` is DeepSpeed's own engine, which exists only once training, or a ZeRO-3 evaluation, has begun.
    """

    checkpoints_weights = owns_model = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.name, self.gathers_weights = f"ZeRO-{self._stage}", self._stage == 3
        # The universal format is the same for stages 1 and 2.
        is_universal = self._stage in (1, 2) and self._config.get("checkpoint", {}).get("load_universal")
        self.resumes_from = ("ZeRO-1", "ZeRO-2") if is_universal else ()

    @property
    def _config(self) -> dict[str, Any]:
        return self._trainer.accelerator.state.deepspeed_plugin.deepspeed_config

    @property
    def _stage(self) -> int:
        return self._config.get("zero_optimization", {}).get("stage", 0)

    @property
    def wrapper(self) -> Any:
        return self._trainer.deepspeed

    @property
    def tensor_parallel_size(self) -> int:
        """Read from the config, because Trainer does not look at one that came through accelerate."""
        return tensor_parallel_size(self._config)

    @property
    def settings_to_record(self) -> dict[str, Any]:
        return {"grad_accum_dtype": deepspeed_config.accumulation_dtype(self._config)}

    # Training and evaluating

    def set_up(self, plan_tensor_parallelism: TensorParallelPlanner) -> None:
        trainer, args, config = self._trainer, self._trainer.args, self._config
        if trainer.optimizer is not None or trainer.lr_scheduler is not None:
            raise InputError("Under DeepSpeed, Trainer would discard `optimizers`. Use optimizer_cls_and_kwargs.")

        config.pop("train_batch_size", None)  # Trainer counts tensor-parallel processes into it. DeepSpeed derives it.
        config.setdefault("train_micro_batch_size_per_gpu", args.per_device_train_batch_size)
        config.setdefault("gradient_clipping", args.max_grad_norm)
        config["gradient_accumulation_steps"] = args.gradient_accumulation_steps
        trainer.accelerator.gradient_accumulation_steps = args.gradient_accumulation_steps  # Or accelerate warns.
        if trainer.optimizer_cls_and_kwargs or not args.optim.value.startswith("adamw_torch"):
            config["zero_force_ds_cpu_optimizer"] = False  # To offload it, accelerate would exchange it for Adam.
        if self._stage == 3 or self.tensor_parallel_size > 1:  # Or a saved folder would hold no weights.
            config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        if self.tensor_parallel_size > 1:
            deepspeed_config.check_tensor_parallel_layout(self.tensor_parallel_size, self._stage, args.world_size)
            plan_tensor_parallelism(trainer.model, config["tensor_parallel"])
        if self._stage == 3 and not any(map(is_sharded, trainer.model.parameters())):
            notify_once(
                "Every process has built the whole model. To shard it as it is built, make the TrainingArguments "
                "first, and then the model with from_config or from_pretrained."
            )
        self._initial_config = copy.deepcopy(config)  # Starting fills in and deletes keys.
        deepspeed_config.silence_deprecations()

    def check_optimizer(self, name: str) -> None:
        deepspeed_config.refuse_matrix_optimizer(name, self._config)

    def reset(self) -> None:
        trainer = self._trainer
        if self.wrapper is not None:
            if self.tensor_parallel_size > 1:
                raise InputError("Tensor parallelism has split this model already. Save it, and load it anew.")
            # Trainer would keep the earlier engine, which has no optimizer or one that no schedule reaches.
            self.wrapper.destroy()
            self._config.clear()
            self._config.update(copy.deepcopy(self._initial_config))
            trainer.deepspeed, trainer.model_wrapped = None, trainer.model
        super().reset()

    @contextlib.contextmanager
    def starting(self, checkpoint: Path | None) -> Iterator[None]:
        from deepspeed.runtime.zero.utils import ZeRORuntimeException

        args = self._trainer.args
        if args.process_index == 0:
            deepspeed_checkpoints.remove_scratch(Path(args.output_dir))
        if checkpoint:
            deepspeed_config.keep_accumulation_dtype(self._config, checkpoint)
        # DeepSpeed checks the optimizer, the scheduler and combinations of settings only as it starts.
        rejections = AssertionError, NotImplementedError, TypeError, ValueError, ZeRORuntimeException
        place = deepspeed_config.source_of(args)
        with deepspeed_config.explaining_rejections(place, self._config, *rejections), self.loading():
            yield

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Trainer has no hook between starting DeepSpeed and loading into it, so its loader is exchanged for ours."""
        module: Any = transformers.trainer
        stock, module.deepspeed_load_checkpoint = module.deepspeed_load_checkpoint, self._load
        try:
            yield
        finally:
            module.deepspeed_load_checkpoint = stock

    def _load(self, wrapper: Any, checkpoint: str, load_module_strict: bool = True) -> None:
        layout = deepspeed_checkpoints.Layout(self.processes.replicas, self.processes.replica_size)
        output_dir = Path(self._trainer.args.output_dir)
        deepspeed_checkpoints.load(wrapper, Path(checkpoint), layout, output_dir, load_module_strict)
        if hasattr(wrapper.optimizer, "clip_grad"):  # Loading brings back the checkpoint's `max_grad_norm`.
            wrapper.optimizer.clip_grad = wrapper.gradient_clipping()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Before training, stages 0 to 2 evaluate as plain DDP. Trainer would start an engine, which they refuse."""
        self._trainer.is_deepspeed_enabled = self.wrapper is not None or self._stage == 3
        try:
            yield
        finally:
            self._trainer.is_deepspeed_enabled = True

    @property
    def skips_bad_steps(self) -> bool:
        return self.wrapper.fp16_enabled()

    def deferring_the_step(self) -> contextlib.AbstractContextManager[None]:
        return deepspeed_step.deferred(self.wrapper)

    def step_if(self, accept: Callable[[Any], bool], grad_norm: Any) -> Any:
        return deepspeed_step.take_if(self.wrapper, accept)

    # Weights

    @contextlib.contextmanager
    def from_shards(self) -> Iterator[None]:
        caches_weights = self._stage == 3 and self.wrapper is not None
        if caches_weights:
            self.wrapper.empty_partition_cache()
        yield
        if caches_weights:
            self.wrapper.empty_partition_cache()

    @property
    def can_gather_state(self) -> bool:
        return self.wrapper is not None

    def full_state_dict(self, state_dict: StateDict | None) -> StateDict | None:
        model = self._trainer.model
        if self._stage == 3:
            # Loading under ZeRO-3 records key conversions that it never applied, and saving would reverse them.
            for module in model.modules():
                vars(module).pop("_weight_conversions", None)
            if self.wrapper is None:
                return self._gather(model.parameters())
            if is_peft_wrapper(model):
                # Trainer has gathered only what trains, but peft also saves embeddings that were resized.
                tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
                return self._gather(weight for table in tables for weight in table.parameters()) | (state_dict or {})
        if not state_dict or self.wrapper is None:
            return state_dict
        if self.wrapper.module is not model:  # After a merge, DeepSpeed still names the weights as peft's wrapper did.
            state_dict = {name.removeprefix(PEFT_PREFIX): weight for name, weight in state_dict.items()}
        # DeepSpeed copies a tied weight once for each of its names, and every copy would be saved.
        first_copies: dict[int, Any] = {}
        for name, weight in self._weights():
            if name in state_dict:
                state_dict[name] = first_copies.setdefault(id(weight), state_dict[name])
        return self._buffers() | state_dict

    def _weights(self) -> list[tuple[str, nn.Parameter]]:
        return list(self._trainer.model.named_parameters(remove_duplicate=False))

    def _gather(self, weights: Iterable[nn.Parameter]) -> StateDict:
        """Return the buffers and the given weights, gathered one at a time onto the CPU of the processes that save."""
        copies = {}
        for weight in weights:
            with gathered([weight]):
                copies[id(weight)] = weight.detach().to("cpu", copy=True) if self._trainer.args.should_save else None
        return self._buffers() | {name: copies[id(weight)] for name, weight in self._weights() if id(weight) in copies}

    def _buffers(self) -> StateDict:
        """Return the saved buffers, such as a router's bias, which tensor parallelism's gathering leaves out."""
        tensors = self._trainer.model.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)}

    @contextlib.contextmanager
    def master_weights(self, optimizer: Optimizer) -> Iterator[list[Tensor]]:
        zero: Any = getattr(self.wrapper, "optimizer", None)
        is_zero3 = hasattr(zero, "fp32_partitioned_groups_flat")
        if is_zero3:  # Between steps, it leaves the optimizer's groups empty.
            zero._clear_fp32_optimizer_param_groups()
            zero._set_fp32_optimizer_param_groups()
        with super().master_weights(optimizer) as masters:
            yield masters
        if is_zero3:
            zero._clear_fp32_optimizer_param_groups()
            self.wrapper.empty_partition_cache()
            for index in range(len(zero.fp16_groups)):
                zero._reassign_or_swap_out_partitioned_parameters(index)
        elif hasattr(zero, "update_lp_params"):  # Stages 1 and 2.
            zero.update_lp_params()
        elif hasattr(zero, "fp32_groups"):  # Half precision without ZeRO.
            weights = [weight for group in zero.fp16_groups for weight in group]
            for weight, master in zip(weights, masters, strict=True):
                weight.detach().copy_(master)

    def step_groups_once(self, optimizer: Optimizer) -> None:
        """Hide the empty groups from `optimizer.step`. ZeRO-3 calls it once for each group, with the others emptied."""
        if not hasattr(self.wrapper.optimizer, "fp32_partitioned_groups_flat"):
            return
        if len(self.wrapper.optimizer.fp16_groups) > len(optimizer.param_groups):
            notify_once(
                "ZeRO-3 steps a group in parts, and this optimizer counts each as a step. Raise sub_group_size."
            )
        hidden = []

        def hide(*_: Any) -> None:
            hidden.append(optimizer.param_groups)
            optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]

        def show(*_: Any) -> None:
            optimizer.param_groups = hidden.pop()

        optimizer.register_step_pre_hook(hide)
        optimizer.register_step_post_hook(show)
