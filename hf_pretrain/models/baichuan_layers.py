"""The layers that differ from Llama's: a packed projection for queries, keys and values, NormHead and the z-loss."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers import Cache
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb  # Liger's patch replaces it in this module.

from .configuration_baichuan import BaichuanConfig


class BaichuanAttention(nn.Module):
    """Multi-head attention whose queries, keys and values come from one matmul, `W_pack`."""

    # Read by transformers' attention functions.
    is_causal = True
    num_key_value_groups = 1

    def __init__(self, config: BaichuanConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_dim
        self.scaling = self.head_dim**-0.5
        self.W_pack = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor] | None = None,
        attention_mask: torch.Tensor | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Attend over `hidden_states` (batch, time, hidden). `position_embeddings` is None with ALiBi."""
        packed = self.W_pack(hidden_states).unflatten(-1, (3, -1, self.head_dim))
        query, key, value = (part.transpose(1, 2) for part in packed.unbind(2))
        if position_embeddings is not None:
            query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=kwargs)

        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, llama.eager_attention_forward)
        output, weights = attend(self, query, key, value, attention_mask, dropout=0.0, scaling=self.scaling, **kwargs)
        return self.o_proj(output.flatten(-2)), weights


class BaichuanDecoderLayer(llama.LlamaDecoderLayer):
    """Llama's decoder layer, with `BaichuanAttention`."""

    def __init__(self, config: BaichuanConfig, layer_idx: int) -> None:
        # Llama's constructor would allocate and fill an attention layer, only for it to be replaced.
        super(llama.LlamaDecoderLayer, self).__init__()
        self.self_attn = BaichuanAttention(config, layer_idx)
        self.mlp = llama.LlamaMLP(config)
        self.input_layernorm = llama.LlamaRMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.post_attention_layernorm = llama.LlamaRMSNorm(config.hidden_size, eps=config.rms_norm_eps)


class NormHead(nn.Linear):
    """An output layer that scales each weight row to unit length before use. The stored rows are not changed."""

    def effective_weight(self) -> torch.Tensor:
        """Return the weight that the layer applies, (vocab, hidden). The fused loss and adapter merging look for it."""
        return F.normalize(self.weight, dim=1)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.linear(input, self.effective_weight())


def cross_entropy_with_z_loss(
    logits: torch.Tensor,
    labels: torch.Tensor,
    vocab_size: int,
    num_items_in_batch: torch.Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: torch.Tensor | None = None,
    z_loss_weight: float = 0.0,
    **kwargs: Any,
) -> torch.Tensor:
    """Return the causal LM loss, plus `z_loss_weight` times the squared largest logit of each labelled position."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    shift_labels = shift_labels.to(logits.device).flatten()
    loss = ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
    if not z_loss_weight:
        return loss
    labelled = shift_labels != ignore_index
    count = labelled.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch, device=loss.device)
    largest = logits.max(dim=-1).values.flatten().float()
    return loss + z_loss_weight * (largest.square() * labelled).sum() / count
