"""Initial weights that let a new model learn sooner."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_pretrain.distributed.shards import gathered

# The layers of attention and of the MLP that write to the residual stream, in transformers' decoders.
_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "down_proj", "dense_4h_to_h")
_NORMS_OF_A_BRANCH = ("post_feedforward_layernorm", "post_mlp_layernorm")


@torch.no_grad()
def zero_output_projections(model: nn.Module) -> list[str]:
    """Zero the last layer of each attention and MLP, so that every block starts as the identity. Return their names.

    A model that normalizes those layers' outputs, as Gemma 2 and OLMo 2 do, is left alone: a norm's gradient at zero
    is huge. Every process must call this.
    """
    if any(name.endswith(_NORMS_OF_A_BRANCH) for name, _ in model.named_modules()):
        return []
    zeroed = []
    for name, weight in model.named_parameters():
        path = name.split(".")
        owner = model.get_submodule(".".join(path[:-1]))
        is_layer = isinstance(owner, nn.Linear | Conv1D) and path[-1] == "weight" and path[-2] in _OUTPUT_PROJECTIONS
        if is_layer or path[-1] in _OUTPUT_PROJECTIONS:  # Stacked experts hold theirs as a bare parameter.
            with gathered([weight], keep_changes=True):
                weight.zero_()
            zeroed.append(name)
    return zeroed
