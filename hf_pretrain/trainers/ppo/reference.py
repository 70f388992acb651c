"""The frozen model that the KL penalty measures against."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_pretrain.trainers.ppo.layers import Trunk, gathered


def frozen_copy(model: PreTrainedModel, trunk: Trunk | None) -> PreTrainedModel:
    """Only weights that will train are copied. The others are shared, and the trunk's layers are left empty."""
    replacements: dict[int, Any] = {id(model.config): model.config}
    for weight in model.parameters():
        replacements[id(weight)] = _frozen(weight) if weight.requires_grad else weight
    reference = copy.deepcopy(model, replacements)
    for layer in trunk.layers(reference) if trunk else ():
        for name, _ in [*layer.named_children(), *layer.named_parameters(recurse=False)]:
            delattr(layer, name)
    return reference.eval()


def _frozen(weight: Any) -> nn.Parameter:
    with gathered([weight]):
        frozen = nn.Parameter(weight.detach().clone(), requires_grad=False)
    if hasattr(weight, "ds_id"):  # Sharded one by one, so that no process ever holds the whole model.
        weight.convert_to_zero_parameters(param_list=[frozen])
    return frozen
