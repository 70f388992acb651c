"""RWKV-7 ("Goose"): a recurrent language model whose state is a matrix for each head, updated by a delta rule."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple
from transformers.utils.output_capturing import capture_outputs

from .configuration_rwkv7 import Rwkv7Config
from .rwkv7_layers import ChannelMix, HeadNorm, Rwkv7Block, TimeMix
from .rwkv_common import (
    CACHE_FIELD,
    HEAD_INIT_SCALE,
    L2_WRAP_WEIGHT,
    RecurrentCache,
    StreamNorm,
    begin_pass,
    rwkv_loss,
    select_positions,
    targets_of_logits,
)
from .token_layout import TokenLayout


class Rwkv7Cache(RecurrentCache):
    """For each block: its two norms' outputs for the last token, and its heads' matrices, indexed (value, key)."""


class Rwkv7PreTrainedModel(PreTrainedModel):
    """The initialization and settings that both RWKV-7 classes share."""

    config: Rwkv7Config
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _input_embed_layer = "embeddings"
    _no_split_modules: ClassVar = ["Rwkv7Block"]
    _can_record_outputs: ClassVar = {"hidden_states": Rwkv7Block}
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"layers\.0\.attn\.v_lora\."]  # The original has them, unused.

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Apply the original initialization: tiny embeddings, and blocks that start as the identity."""
        if isinstance(module, TimeMix | ChannelMix | HeadNorm):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            init.uniform_(module.weight, -1e-4, 1e-4)
        elif isinstance(module, nn.Linear):
            head_gain = HEAD_INIT_SCALE * math.sqrt(max(1, module.out_features / module.in_features))
            if gain := getattr(module, "init_scale", head_gain):
                init.orthogonal_(module.weight, gain)
            else:
                init.zeros_(module.weight)
            if module.bias is not None:
                init.copy_(module.bias, getattr(module, "initial_bias", lambda: torch.zeros(()))())
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
            init.zeros_(module.bias)


class Rwkv7Model(Rwkv7PreTrainedModel):
    """The network without its output layer."""

    def __init__(self, config: Rwkv7Config) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Rwkv7Block(config, index) for index in range(config.num_hidden_layers))
        self.norm = StreamNorm(config)
        self.post_init()

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Rwkv7Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Map `input_ids` (batch, time) to hidden states (batch, time, hidden).

        Args:
            attention_mask: 0 at padding, which is skipped wherever it is.
            position_ids: 0 at a real token starts a new document. Other values are not read.
            cache: The state that an earlier call returned. It is not changed: continue from the one in the output.
            use_cache: Return the state. By default it is returned in eval mode, or if one was given.
        """
        cache = Rwkv7Cache.checked(kwargs.get("past_key_values", cache))
        stream, use_cache = begin_pass(self, input_ids, inputs_embeds, cache, use_cache)
        layout = TokenLayout.of(stream, attention_mask, position_ids)
        first_value, states = None, []
        for index, block in enumerate(self.layers):
            carried = () if cache is None else cache.blocks[index]
            stream, value, *state = block(stream, first_value, *carried, layout=layout)
            if index == 0:
                first_value = value
            if use_cache:
                states.append(tuple(state))

        length = stream.shape[1] + (0 if cache is None else cache.length)
        cache = Rwkv7Cache(states, length) if use_cache else None
        return BaseModelOutputWithPast(last_hidden_state=self.norm(stream), **{CACHE_FIELD: cache})


class Rwkv7ForCausalLM(Rwkv7PreTrainedModel, GenerationMixin):
    """RWKV-7 with its output layer."""

    def __init__(self, config: Rwkv7Config) -> None:
        super().__init__(config)
        self.model = Rwkv7Model(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.loss_function = rwkv_loss
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Rwkv7Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Compute the logits (batch, time, vocab) and the loss. Also takes the arguments of `Rwkv7Model.forward`.

        Args:
            labels: Each token predicts the label of the next real token in its document. -100 is ignored.
            logits_to_keep: How many final positions get logits (0 for all), or a tensor that selects them.
            shift_labels: Targets that are already shifted, used in place of `labels`.
            num_items_in_batch: What the summed loss is divided by. Defaults to the number of targets.
        """
        shift_labels, num_items = kwargs.pop("shift_labels", None), kwargs.pop("num_items_in_batch", None)
        cache = kwargs.pop("past_key_values", cache)
        outputs = self.model(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, return_dict=True, **kwargs
        )
        hidden = outputs.last_hidden_state
        logits = self.lm_head(select_positions(hidden, logits_to_keep))

        targets = targets_of_logits(hidden, labels, shift_labels, attention_mask, position_ids, logits_to_keep)
        loss = None
        if targets is not None:
            loss = self.loss_function(
                logits=logits,
                labels=labels,
                vocab_size=self.config.vocab_size,
                shift_labels=targets,
                num_items_in_batch=num_items,
                z_loss_weight=L2_WRAP_WEIGHT if self.config.use_l2warp else 0.0,
                report_z_loss=False,
            )
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, **{CACHE_FIELD: outputs.get(CACHE_FIELD)}
        )
