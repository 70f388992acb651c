"""Several processes and DeepSpeed: mends what Trainer gets wrong without a word, and refuses what cannot work."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_pretrain.distributed.deepspeed_config import (
    check_with_deepspeed,
    explaining_rejections,
    keep_accumulation_dtype,
    use_one_spelling,
)
from hf_pretrain.distributed.deepspeed_files import check_sections, tensor_parallel_size, update_old_sections
from hf_pretrain.distributed.launching import (
    check_tensor_parallel_layout,
    launched_processes,
    quieten_deepspeed,
    refuse_split_sequences,
)
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats.merging import merge_in_place
from hf_pretrain.formats.saved_adapters import PEFT_PREFIX, has_adapter, is_peft_wrapper
from hf_pretrain.formats.tensor_parallel import plan_tensor_parallelism

# ZeRO gives an optimizer flat slices of the weights, and these need whole matrices.
_MATRIX_OPTIMIZERS = ("adafactor", "galore", "apollo", "lomo", "stable_adamw")


class Sharding(Trainer):
    deepspeed: Any
    is_deepspeed_enabled: bool
    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled:
            self._check_optimizer()
            self._complete_deepspeed_config()
            self._unused_deepspeed_config = copy.deepcopy(self._deepspeed_config)
            # accelerate would warn of the difference, and then do this.
            self.accelerator.gradient_accumulation_steps = self.args.gradient_accumulation_steps
            quieten_deepspeed()

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        plugin = args.deepspeed_plugin
        refuse_split_sequences(args.parallelism_config, {} if plugin is None else plugin.deepspeed_config)
        if plugin is not None:
            self._read_as_deepspeed_does(plugin.hf_ds_config)
        if args.world_size == 1 < launched_processes():
            if args.device.type != "cpu":
                raise InputError(
                    f"{launched_processes()} processes were started, but on {args.device.type} each would train "
                    "alone, into one folder. Start one, or set use_cpu."
                )
            notify_once("use_cpu is turned on, because the processes would otherwise each train alone.")
            args.use_cpu = True
            del args._setup_devices  # A cached property. Asking for the device makes the processes meet.
            _ = args.device
        if args.fsdp and args.device.type == "cpu":
            raise InputError("FSDP shards nothing on a CPU. Use DeepSpeed's ZeRO stage 3.")
        super().create_accelerator_and_postprocess()
        if args.deepspeed_plugin is not None and not self.is_deepspeed_enabled:
            raise InputError("accelerate's --cpu, or use_cpu in its file, turns DeepSpeed off. Launch without it.")

    def _read_as_deepspeed_does(self, wrapped: Any) -> None:
        """transformers has read the file by now, and has passed over any key in another of DeepSpeed's spellings."""
        had_old_section = "bfloat16" in wrapped.config
        update_old_sections(wrapped.config)
        check_sections(wrapped.config, self._deepspeed_place)
        use_one_spelling(wrapped.config, self._deepspeed_place)
        wrapped.set_stage_and_offload()
        if had_old_section and hasattr(wrapped, "trainer_config_process"):
            wrapped.trainer_config_process(self.args)
        check_with_deepspeed(wrapped.config, self._deepspeed_place)

    @property
    def _deepspeed_place(self) -> str:
        return self.args.deepspeed if isinstance(self.args.deepspeed, str) else "deepspeed"

    @property
    def _deepspeed_config(self) -> dict[str, Any]:
        return self.accelerator.state.deepspeed_plugin.deepspeed_config

    @property
    def _zero_stage(self) -> int:
        plugin = self.accelerator.state.deepspeed_plugin
        return 0 if plugin is None else plugin.deepspeed_config.get("zero_optimization", {}).get("stage", 0)

    def get_tp_size(self) -> int:
        """Trainer does not look at a DeepSpeed file that came through accelerate."""
        if self.accelerator.state.deepspeed_plugin is None:
            return super().get_tp_size()
        return tensor_parallel_size(self._deepspeed_config)

    def _check_optimizer(self) -> None:
        if self.optimizer is not None or self.lr_scheduler is not None:
            raise InputError("Under DeepSpeed, Trainer would discard `optimizers`. Use optimizer_cls_and_kwargs.")
        if self._zero_stage and any(word in self.args.optim.value for word in _MATRIX_OPTIMIZERS):
            raise InputError(f"optim {self.args.optim.value} needs whole matrices, which ZeRO cuts up. Use AdamW.")

    def _complete_deepspeed_config(self) -> None:
        config = self._deepspeed_config
        config.pop("train_batch_size", None)  # Trainer counts tensor-parallel processes into it. DeepSpeed derives it.
        config.setdefault("train_micro_batch_size_per_gpu", self.args.per_device_train_batch_size)
        config.setdefault("gradient_clipping", self.args.max_grad_norm)
        config["gradient_accumulation_steps"] = self.args.gradient_accumulation_steps
        if self.optimizer_cls_and_kwargs or not self.args.optim.value.startswith("adamw_torch"):
            config["zero_force_ds_cpu_optimizer"] = False  # To offload it, accelerate would exchange it for Adam.
        if self._zero_stage == 3 or self.get_tp_size() > 1:  # Or a saved folder would hold no weights.
            config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        if self.get_tp_size() > 1:
            check_tensor_parallel_layout(self.get_tp_size(), self._zero_stage, self.args.world_size)
            plan_tensor_parallelism(self.model, config["tensor_parallel"])
        if self._zero_stage == 3 and not any(hasattr(weight, "ds_id") for weight in self.model.parameters()):
            notify_once(
                "Every process has built the whole model. To shard it as it is built, make the TrainingArguments "
                "first, and then the model with from_config or from_pretrained."
            )

    # Training and evaluating in any order

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        if self.deepspeed is not None:
            if self.get_tp_size() > 1:
                raise InputError("Tensor parallelism has split this model already. Save it, and load it anew.")
            # Trainer would keep the earlier engine, which has no optimizer or one that no schedule reaches.
            self.deepspeed.destroy()
            self._deepspeed_config.clear()
            self._deepspeed_config.update(copy.deepcopy(self._unused_deepspeed_config))
            self.deepspeed, self.model_wrapped = None, self.model
        if self.args.world_size > 1 and self.model_wrapped is self.model and not self.is_fsdp_enabled:
            # An earlier `evaluate` marks the model as prepared, and the processes would then never share gradients.
            self.model._is_accelerate_prepared = False
        return super().train(*args, **kwargs)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if not self.is_deepspeed_enabled:
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        from deepspeed.runtime.zero.utils import ZeRORuntimeException

        if resume_from_checkpoint:
            keep_accumulation_dtype(self._deepspeed_config, Path(resume_from_checkpoint))
        # The engine checks the optimizer, the scheduler and combinations of settings only as it starts.
        rejections = AssertionError, NotImplementedError, TypeError, ValueError, ZeRORuntimeException
        with explaining_rejections(self._deepspeed_place, self._deepspeed_config, *rejections):
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Before training, Trainer makes an engine only for stage 3, and fails for the stages that need none."""
        with self._without_deepspeed_if(self.deepspeed is None and self._zero_stage < 3):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Before training there is no engine, which Trainer would ask for the weights."""
        with self._without_deepspeed_if(self.deepspeed is None):
            super().save_model(*args, **kwargs)

    @contextlib.contextmanager
    def _without_deepspeed_if(self, condition: bool) -> Iterator[None]:
        enabled = self.is_deepspeed_enabled
        self.is_deepspeed_enabled = enabled and not condition
        try:
            yield
        finally:
            self.is_deepspeed_enabled = enabled

    # Sharded weights

    @contextlib.contextmanager
    def _from_the_shards(self) -> Iterator[None]:
        """ZeRO-3 keeps some weights gathered between passes. These are dropped on the way in and out."""
        sharded = self._zero_stage == 3 and self.deepspeed is not None
        if sharded:
            self.deepspeed.empty_partition_cache()
        yield
        if sharded:
            self.deepspeed.empty_partition_cache()

    def _gathered(self, weights: Iterable[nn.Parameter]) -> contextlib.AbstractContextManager[Any]:
        """Makes some weights whole for a while, and keeps what is written to them."""
        if self._zero_stage < 3:
            return contextlib.nullcontext()
        from deepspeed.runtime.zero import GatheredParameters

        return GatheredParameters(list(weights), modifier_rank=0)

    def merge_adapter(self) -> None:
        """Fold a peft adapter into the weights, after training, so that `save_model` writes a whole model.

        Every process must call this.
        """
        adapted = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if not has_adapter(adapted):
            raise InputError("The model has no adapter to merge.")
        with self._from_the_shards():
            merged = merge_in_place(adapted, self._gathered)
        if self.model_wrapped is self.model:
            self.model_wrapped = merged
        self.model = merged
        self.optimizer: Any = None  # It holds the adapter's weights, so another `train()` would change nothing.
        self.lr_scheduler: Any = None

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if self.deepspeed is None and self._zero_stage == 3:
            state_dict = self._gathered_state(self.model.parameters())
        elif self._zero_stage == 3 and is_peft_wrapper(self.model):
            # Trainer has gathered only what trains, but peft also saves embeddings that were resized.
            tables = filter(None, (self.model.get_input_embeddings(), self.model.get_output_embeddings()))
            embeddings = self._gathered_state(weight for table in tables for weight in table.parameters())
            state_dict = embeddings | (state_dict or {})
        elif state_dict and self.deepspeed is not None:
            if self.deepspeed.module is not self.model:  # The engine still names the weights as peft's wrapper did.
                state_dict = {name.removeprefix(PEFT_PREFIX): weights for name, weights in state_dict.items()}
            state_dict = self._tied_again(self._saved_buffers() | state_dict)
        if self._zero_stage == 3:
            # A load in shards notes every renaming that it knows, and saving would undo those it never made too.
            for module in self.model.modules():
                vars(module).pop("_weight_conversions", None)
        super()._save(output_dir, state_dict)

    def _saved_buffers(self) -> dict[str, Any]:
        """Tensor parallelism gathers only parameters, and would leave out buffers such as a router's bias."""
        tensors = self.model.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)}

    def _tied_again(self, copies: dict[str, Any]) -> dict[str, Any]:
        """DeepSpeed copies a tied weight once for each of its names, and every copy would be saved."""
        first: dict[int, Any] = {}
        weights = self.model.named_parameters(remove_duplicate=False)
        return copies | {name: first.setdefault(id(weight), copies[name]) for name, weight in weights if name in copies}

    def _gathered_state(self, weights: Iterable[nn.Parameter]) -> dict[str, Any]:
        """The buffers and the given weights, gathered one at a time for the processes that save them."""
        from deepspeed.runtime.zero import GatheredParameters

        whole = {}
        for weight in weights:
            with GatheredParameters([weight]):
                whole[id(weight)] = weight.detach().to("cpu", copy=True) if self.args.should_save else None
        named = self.model.named_parameters(remove_duplicate=False)
        return self._saved_buffers() | {name: whole[id(weight)] for name, weight in named if id(weight) in whole}
