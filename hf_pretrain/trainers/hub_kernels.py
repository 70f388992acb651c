"""The kernels that transformers downloads for a model from `from_pretrained`.

On a GPU it puts them in at every change between training and evaluation, over whatever the layers ran before.
"""

from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from hf_pretrain.errors import notify_once
from hf_pretrain.trainers.decoder_paths.probe import swapped


def settle_hub_kernels(model: nn.Module, args: TrainingArguments) -> None:
    """Turn the Hub's kernels off if they would replace Liger's, or if loading them would stop the run."""
    if args.device.type == "cpu":
        return
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.use_kernels and (reason := _reason_against(part, args)):
            notify_once(f"The model runs without kernels from the Hub, which {reason}")
            part.use_kernels = False


def _reason_against(model: PreTrainedModel, args: TrainingArguments) -> str | None:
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
