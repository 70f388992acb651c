"""A Llama-style decoder, which Baichuan and Open-Llama subclass with their own layers."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, modeling_utils
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaPreTrainedModel, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from .configuration_decoder import DecoderConfig
from .decoder_masks import document_mask, flash_boundaries

accepts_old_cache_name = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


class Decoder(LlamaPreTrainedModel):
    """Maps token ids to hidden states. A subclass adds its other modules, and then calls `post_init`."""

    def __init__(self, config: DecoderConfig, layers: Iterable[nn.Module]) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(layers)
        self.norm = LlamaRMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.rotary_emb = LlamaRotaryEmbedding(config) if config.is_rotary else None
        self.gradient_checkpointing = False

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.embed_tokens(input_ids)

    def attention_inputs(
        self, inputs_embeds: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cache: Cache | None
    ) -> dict[str, Any]:
        """Return the keywords that tell every layer's attention which tokens each token may attend to."""
        mask = document_mask(self.config, inputs_embeds, attention_mask, position_ids, cache)
        is_first_call = cache is None or cache.get_seq_length() == 0
        if "flash" in self.config._attn_implementation and mask is None and position_ids is not None and is_first_call:
            return {"attention_mask": None, **flash_boundaries(position_ids.expand(len(inputs_embeds), -1))}
        return {"attention_mask": mask}

    @accepts_old_cache_name
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Run the layers, with `LlamaModel`'s arguments. A new document starts wherever `position_ids` restart."""
        if input_ids is not None and inputs_embeds is None:
            hidden = self.embed(input_ids)
        elif input_ids is None and inputs_embeds is not None:
            hidden = inputs_embeds
        else:
            raise ValueError("Give either input_ids or inputs_embeds.")
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)

        # If the caller gave the boundaries, skip searching the positions, which would synchronize with the device.
        has_boundaries = (
            "cu_seq_lens_q" in kwargs and attention_mask is None and "flash" in self.config._attn_implementation
        )
        kwargs |= self.attention_inputs(hidden, attention_mask, None if has_boundaries else position_ids, cache)
        if position_ids is None:
            past = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(hidden.shape[1], device=hidden.device)[None] + past
        if self.rotary_emb is not None:
            kwargs["position_embeddings"] = self.rotary_emb(hidden, position_ids)

        for layer in self.layers:
            hidden = layer(hidden, position_ids=position_ids, cache=cache, use_cache=use_cache, **kwargs)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden), cache=cache)


class DecoderForCausalLM(LlamaPreTrainedModel, GenerationMixin):
    """A decoder and its output layer. Only `loss_function` reads the logits, so a trainer may fuse the two."""

    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: DecoderConfig, decoder: type[nn.Module], head: type[nn.Linear] = nn.Linear) -> None:
        super().__init__(config)
        self.model = decoder(config)
        self.lm_head = head(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def loss_options(self) -> dict[str, Any]:
        """Return the keywords for `loss_function` that come from the config."""
        return {}

    @accepts_old_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Compute logits and loss, with `LlamaForCausalLM`'s arguments. `position_ids` restart at each document."""
        output = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            **kwargs,
        )
        logits = self.lm_head(modeling_utils.slice_logits_to_keep(output.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            options = self.loss_options() | kwargs
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **options)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=output.cache,
            hidden_states=output.hidden_states,
            attentions=output.attentions,
        )
