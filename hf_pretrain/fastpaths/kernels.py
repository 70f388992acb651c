"""Third-party layer kernels: Liger's RMSNorm, RoPE and SwiGLU, and those that transformers downloads from the Hub.

With `use_liger_kernel`, Trainer patches the models that Liger knows. Families with `has_llama_layers` are patched
here. Attention and the loss stay our own in both cases.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.utils import is_liger_kernel_available

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.formats.families import family_of

# Liger's losses, which stay off. The first replaces the model's forward pass, and the second patches
# `F.cross_entropy` for the entire process.
_LOSSES = ("fused_linear_cross_entropy", "cross_entropy")


def check_liger(model: nn.Module, args: TrainingArguments) -> None:
    """Check that Liger is installed if it is asked for, and give a notice for each setting that has no effect."""
    if not args.use_liger_kernel:
        return
    if not is_liger_kernel_available():
        raise InputError("use_liger_kernel needs Liger. Run `pip install liger-kernel`.")
    if args.device.type == "cpu":
        notify_once("use_liger_kernel is ignored: Liger's kernels need a GPU.")
        return
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    model_type = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if model_type not in MODEL_TYPE_TO_APPLY_LIGER_FN and not family_of(model).has_llama_layers:
        notify_once(f"use_liger_kernel is ignored: Liger has no kernels for {model_type}. Use torch_compile.")
    elif any((args.liger_kernel_config or {}).get(name) for name in _LOSSES):
        notify_once("Liger's cross-entropy is left out, because this trainer computes the loss itself.")


def without_ligers_loss(args: TrainingArguments) -> AbstractContextManager[None]:
    """Return a context in which `Trainer.train` applies only Liger's layer kernels, and on a CPU none of them."""
    if not args.use_liger_kernel or args.device.type == "cpu":
        return swapped(args, "use_liger_kernel", False)
    return swapped(args, "liger_kernel_config", (args.liger_kernel_config or {}) | dict.fromkeys(_LOSSES, False))


@contextmanager
def liger_layers(model: PreTrainedModel, args: TrainingArguments) -> Iterator[None]:
    """Run a model of a family with Llama's layers on Liger's kernels in this context, if `args` asks for them."""
    with ExitStack() as stack:
        if args.use_liger_kernel and args.device.type != "cpu" and family_of(model).has_llama_layers:
            for owner, name, replacement in _replacements(model, args.liger_kernel_config or {}):
                stack.enter_context(swapped(owner, name, replacement))
        yield


def _replacements(model: PreTrainedModel, wanted: dict[str, bool]) -> Iterator[tuple[Any, str, Any]]:
    """Yield the owner, the attribute name and Liger's replacement for each kernel that `wanted` leaves on."""
    from liger_kernel.transformers.functional import liger_rope

    is_swiglu = model.config.hidden_act in ("silu", "swish")
    for module in model.modules():
        if isinstance(module, LlamaRMSNorm) and wanted.get("rms_norm", True):
            yield module, "forward", MethodType(_rms_norm, module)
        elif isinstance(module, LlamaMLP) and is_swiglu and wanted.get("swiglu", True):
            yield module, "forward", MethodType(_swiglu, module)
    if wanted.get("rope", True):  # A function that the attention layer looks up in its own module.
        attention = type(model.model.layers[0].self_attn)
        yield sys.modules[attention.forward.__module__], "apply_rotary_pos_emb", liger_rope


def _rms_norm(self: LlamaRMSNorm, hidden_states: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_rms_norm

    return liger_rms_norm(hidden_states, self.weight, self.variance_epsilon)


def _swiglu(self: LlamaMLP, x: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_swiglu

    output = self.down_proj(liger_swiglu(self.gate_proj(x), self.up_proj(x)))
    return self.dropout(output) if hasattr(self, "dropout") else output  # A subclass may add dropout.


def settle_hub_kernels(model: nn.Module, args: TrainingArguments) -> None:
    """Turn off the Hub's kernels if they would replace Liger's, or if they cannot be loaded.

    On a GPU, transformers reapplies them at every switch between training and evaluation, over any other patch.
    """
    if args.device.type == "cpu":
        return
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.use_kernels and (reason := _reason_against(part, args)):
            notify_once(f"The model runs without kernels from the Hub, which {reason}")
            part.use_kernels = False


def _reason_against(model: PreTrainedModel, args: TrainingArguments) -> str | None:
    """Return why the Hub's kernels cannot be used, or None. Loads them for both modes to find out."""
    from kernels import Mode

    if args.use_liger_kernel:
        return "would replace those of use_liger_kernel."
    current = model.kernels_mode
    try:
        with swapped(model, "_kernels_device", args.device):  # DeepSpeed and FSDP move the model later.
            for mode in Mode.TRAINING, Mode.INFERENCE:
                model.set_use_kernels(True, mode=mode)
        model.set_use_kernels(True, mode=current)
    except Exception as error:  # No network, no build for this torch, a failed import: each has its own type.
        first_line = str(error).strip().partition("\n")[0]
        return f"could not be loaded: {type(error).__name__}: {first_line}"
    return None
