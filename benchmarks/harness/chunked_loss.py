"""A stock model whose output layer and loss are torch's chunked `linear_cross_entropy`, as a user would wrap it."""

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BertForMaskedLM, LlamaForCausalLM

IS_AVAILABLE = hasattr(F, "linear_cross_entropy")
_ROWS = 512  # By default a chunk has 8 to 16 rows at these sizes, which is several times slower.


class CausalLM(nn.Module):
    def __init__(self, model: LlamaForCausalLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, position_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        states = self.model.model(input_ids, position_ids=position_ids, use_cache=False).last_hidden_state
        return _loss(states[:, :-1], self.model.lm_head, labels[:, 1:])


class MaskedLM(nn.Module):
    def __init__(self, model: BertForMaskedLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> dict[str, Tensor]:
        head = self.model.cls.predictions
        return _loss(head.transform(self.model.bert(input_ids, attention_mask).last_hidden_state), head.decoder, labels)


def _loss(states: Tensor, layer: nn.Linear, labels: Tensor) -> dict[str, Tensor]:
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=_ROWS, chunking_method=None)
    inputs = states.flatten(0, 1), layer.weight, labels.flatten()
    return {"loss": F.linear_cross_entropy(*inputs, linear_bias=layer.bias, options=options)}
