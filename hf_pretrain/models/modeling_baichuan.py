"""Baichuan and Baichuan2, with the original names for their weights."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import Cache
from transformers.models.llama.modeling_llama import LlamaPreTrainedModel

from .baichuan_layers import BaichuanAttention, BaichuanDecoderLayer, NormHead, cross_entropy_with_z_loss
from .configuration_baichuan import BaichuanConfig
from .decoder_masks import alibi_slopes, document_mask, with_alibi
from .modeling_decoder import Decoder, DecoderForCausalLM

# The attention implementations that can apply ALiBi: as an additive mask, or from the slopes.
ADDS_THE_MASK = ("sdpa", "eager")
TAKES_SLOPES = "per_document"


class BaichuanPreTrainedModel(LlamaPreTrainedModel):
    """The settings that transformers reads from both Baichuan classes."""

    config: BaichuanConfig
    _no_split_modules: ClassVar = ["BaichuanDecoderLayer"]
    _can_record_outputs: ClassVar = {"hidden_states": BaichuanDecoderLayer, "attentions": BaichuanAttention}
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"rotary_emb\.inv_freq"]


class BaichuanModel(BaichuanPreTrainedModel, Decoder):
    """Baichuan without its output layer."""

    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__(config, (BaichuanDecoderLayer(config, index) for index in range(config.num_hidden_layers)))
        self.post_init()

    def attention_inputs(
        self, inputs_embeds: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cache: Cache | None
    ) -> dict[str, Any]:
        """Add ALiBi to the attention keywords, if the model uses it."""
        if self.config.is_rotary:
            return super().attention_inputs(inputs_embeds, attention_mask, position_ids, cache)

        implementation = self.config._attn_implementation
        slopes = alibi_slopes(self.config.num_attention_heads, inputs_embeds.device)
        if implementation == TAKES_SLOPES:
            inputs = super().attention_inputs(inputs_embeds, attention_mask, position_ids, cache)
            return inputs | {"alibi_slopes": slopes}
        if implementation not in ADDS_THE_MASK:
            raise ValueError(f"{implementation} would drop this model's ALiBi bias. Use attn_implementation='sdpa'.")
        mask = document_mask(
            self.config, inputs_embeds, attention_mask, position_ids, cache, allow_is_causal_skip=False
        )
        past = 0 if cache is None else cache.get_seq_length()
        return {"attention_mask": with_alibi(mask, slopes, attention_mask, past, inputs_embeds.dtype)}


class BaichuanForCausalLM(BaichuanPreTrainedModel, DecoderForCausalLM):
    """Baichuan with its output layer, which is a `NormHead` in Baichuan2, and the z-loss."""

    # The default of `loss_function`. Trainer reads `loss_type`, so it still knows that labels are shifted.
    _loss_function = staticmethod(cross_entropy_with_z_loss)

    def __init__(self, config: BaichuanConfig) -> None:
        super().__init__(config, BaichuanModel, NormHead if config.norm_head else nn.Linear)

    def loss_options(self) -> dict[str, Any]:
        return {"z_loss_weight": float(self.config.z_loss_weight)}

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        if self.config.norm_head and type(new_embeddings) is nn.Linear:  # Resizing builds a plain layer.
            new_embeddings.__class__ = NormHead
        super().set_output_embeddings(new_embeddings)
