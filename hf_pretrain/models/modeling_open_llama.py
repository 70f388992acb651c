"""Open-Llama: Llama with dropout after the MLP, and optionally a stable and a shared embedding."""

from typing import ClassVar

import torch
from torch import nn
from transformers import initialization as init
from transformers.models.llama import modeling_llama as llama

from .configuration_open_llama import OpenLlamaConfig
from .modeling_decoder import Decoder, DecoderForCausalLM


class OpenLlamaMLP(llama.LlamaMLP):
    """Llama's MLP, followed by dropout."""

    def __init__(self, config: OpenLlamaConfig) -> None:
        super().__init__(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.dropout(super().forward(x))


class OpenLlamaDecoderLayer(llama.LlamaDecoderLayer):
    """Llama's decoder layer, with `OpenLlamaMLP`."""

    def __init__(self, config: OpenLlamaConfig, layer_idx: int) -> None:
        # Llama's constructor would allocate and fill an MLP, only for it to be replaced.
        super(llama.LlamaDecoderLayer, self).__init__()
        self.self_attn = llama.LlamaAttention(config, layer_idx)
        self.mlp = OpenLlamaMLP(config)
        self.input_layernorm = llama.LlamaRMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.post_attention_layernorm = llama.LlamaRMSNorm(config.hidden_size, eps=config.rms_norm_eps)


class OpenLlamaPreTrainedModel(llama.LlamaPreTrainedModel):
    """Llama's initialization, except that a stable embedding starts Xavier-normal."""

    config: OpenLlamaConfig
    _no_split_modules: ClassVar = ["OpenLlamaDecoderLayer"]

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if not (isinstance(module, nn.Embedding) and self.config.use_stable_embedding):
            super()._init_weights(module)
        elif not getattr(module.weight, "_is_hf_initialized", False):  # The mark of a loaded weight; slices lack it.
            init.normal_(module.weight, std=(2 / (module.num_embeddings + module.embedding_dim)) ** 0.5)  # Xavier's.
            if module.padding_idx is not None:
                init.zeros_(module.weight[module.padding_idx])


class OpenLlamaModel(OpenLlamaPreTrainedModel, Decoder):
    """Open-Llama without its output layer."""

    def __init__(self, config: OpenLlamaConfig) -> None:
        super().__init__(config, (OpenLlamaDecoderLayer(config, index) for index in range(config.num_hidden_layers)))
        self.embed_layer_norm = nn.LayerNorm(config.hidden_size) if config.use_stable_embedding else nn.Identity()
        self.post_init()

    def embed(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.embed_layer_norm(self.embed_tokens(input_ids))


class OpenLlamaForCausalLM(OpenLlamaPreTrainedModel, DecoderForCausalLM):
    """Open-Llama with its output layer, which may share the embedding's weight."""

    def __init__(self, config: OpenLlamaConfig) -> None:
        # transformers ties, saves and resizes a shared embedding under this name.
        config.tie_word_embeddings |= config.shared_input_output_embedding
        super().__init__(config, OpenLlamaModel)
        if config.tie_word_embeddings:  # Otherwise Trainer reports it as missing at every resume.
            self._keys_to_ignore_on_save = {"lm_head.weight"}
