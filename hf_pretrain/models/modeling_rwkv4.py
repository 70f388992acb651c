"""RWKV-4: a recurrent language model that trains in parallel, in time and memory linear in the length."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple
from transformers.utils.output_capturing import capture_outputs

from .configuration_rwkv4 import Rwkv4Config
from .rwkv4_cache import Rwkv4Cache
from .rwkv4_head_qk import SparseLogits, sparse_copy_logits
from .rwkv4_layers import ChannelMix, Rwkv4Block, TimeMix
from .rwkv_common import (
    CACHE_FIELD,
    HEAD_INIT_SCALE,
    L2_WRAP_WEIGHT,
    StreamNorm,
    begin_pass,
    linear,
    rwkv_loss,
    select_positions,
    targets_of_logits,
)
from .token_layout import TokenLayout


class Rwkv4PreTrainedModel(PreTrainedModel):
    """The initialization and settings that both RWKV-4 classes share."""

    config: Rwkv4Config
    base_model_prefix = "rwkv"
    supports_gradient_checkpointing = True
    _input_embed_layer = "embeddings"
    _no_split_modules: ClassVar = ["Rwkv4Block"]
    _can_record_outputs: ClassVar = {"hidden_states": Rwkv4Block}

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Apply the original initialization: tiny embeddings, and blocks that start as the identity."""
        if isinstance(module, TimeMix | ChannelMix):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            init.orthogonal_(module.weight, 1e-4 * math.sqrt(max(module.num_embeddings, module.embedding_dim)))
        elif isinstance(module, nn.Linear):
            scale = getattr(module, "init_scale", HEAD_INIT_SCALE)  # A resized head is made by transformers.
            if scale == 0:
                init.zeros_(module.weight)
            else:
                init.orthogonal_(module.weight, scale * math.sqrt(max(1, module.out_features / module.in_features)))
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
            init.zeros_(module.bias)


class Rwkv4Model(Rwkv4PreTrainedModel):
    """The network without its output layer."""

    def __init__(self, config: Rwkv4Config) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Rwkv4Block(config, index) for index in range(config.num_hidden_layers))
        self.ln_out = StreamNorm(config)
        self.post_init()

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Rwkv4Cache | None = None,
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
        cache = Rwkv4Cache.checked(kwargs.get("past_key_values", cache))
        input_ids = None if input_ids is None else with_stand_ins(input_ids, self.config)
        stream, use_cache = begin_pass(self, input_ids, inputs_embeds, cache, use_cache)
        layout = TokenLayout.of(stream, attention_mask, position_ids)
        states = []
        for index, block in enumerate(self.blocks):
            stream, *state = block(stream, *(() if cache is None else cache.blocks[index]), layout=layout)
            states.append(tuple(state))

        length = stream.shape[1] + (0 if cache is None else cache.length)
        cache = Rwkv4Cache(states, length) if use_cache else None
        return BaseModelOutputWithPast(last_hidden_state=self.ln_out(stream), **{CACHE_FIELD: cache})


class Rwkv4ForCausalLM(Rwkv4PreTrainedModel, GenerationMixin):
    """RWKV-4 with its output layer, and headQK if the config asks for it."""

    _tied_weights_keys: ClassVar = {"head.weight": "rwkv.embeddings.weight"}

    def __init__(self, config: Rwkv4Config) -> None:
        super().__init__(config)
        self.rwkv = Rwkv4Model(config)
        self.head = linear(config.hidden_size, config.vocab_size, init_scale=HEAD_INIT_SCALE)
        if config.head_qk_dim:
            self.head_q = linear(config.hidden_size, config.head_qk_dim, init_scale=0)
            self.head_k = linear(config.hidden_size, config.head_qk_dim, init_scale=0.1)
        self.loss_function = rwkv_loss
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.head

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.head = head

    def add_sparse_logits(self, logits: Tensor, term: SparseLogits) -> Tensor:
        """Add headQK's term to the head's logits. A fused loss replaces this method, and takes the term as it is."""
        return logits + term.dense(logits.shape[-1]).to(logits.dtype)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Rwkv4Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Compute the logits (batch, time, vocab) and the loss. Also takes the arguments of `Rwkv4Model.forward`.

        Args:
            labels: Each token predicts the label of the next real token in its document. -100 is ignored.
            logits_to_keep: How many final positions get logits (0 for all), or a tensor that selects them.
            shift_labels: Targets that are already shifted, used in place of `labels`. It is not in the signature,
                because Trainer evaluates the loss only of batches that have every argument named like a label.
            num_items_in_batch: What the summed loss is divided by. Defaults to the number of targets.
        """
        shift_labels, num_items = kwargs.pop("shift_labels", None), kwargs.pop("num_items_in_batch", None)
        cache = kwargs.pop("past_key_values", cache)
        outputs = self.rwkv(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, return_dict=True, **kwargs
        )
        hidden, new_cache = outputs.last_hidden_state, outputs.get(CACHE_FIELD)
        logits = self.head(select_positions(hidden, logits_to_keep))

        if self.config.head_qk_dim:
            if input_ids is None:
                raise ValueError("headQK copies tokens, so it needs input_ids and not inputs_embeds.")
            query_states = select_positions(hidden, logits_to_keep) if isinstance(logits_to_keep, int) else hidden
            copied, window = sparse_copy_logits(
                self.head_q(query_states),
                self.head_k(hidden),
                with_stand_ins(input_ids, self.config).long(),
                TokenLayout.of(hidden, attention_mask, position_ids),
                None if cache is None else cache.copy_window,
                span=self.config.context_length,
                vocab_size=self.config.vocab_size,
            )
            logits = self.add_sparse_logits(
                logits, SparseLogits(*[select_positions(x, logits_to_keep) for x in copied])
            )
            if new_cache is not None:
                new_cache.copy_window = window

        targets = targets_of_logits(hidden, labels, shift_labels, attention_mask, position_ids, logits_to_keep)
        loss = None
        if targets is not None:
            loss = self.loss_function(
                logits=logits,
                labels=labels,
                vocab_size=self.config.vocab_size,
                shift_labels=targets,
                num_items_in_batch=num_items,
                z_loss_weight=L2_WRAP_WEIGHT if self.config.l2_wrap else 0.0,
                report_z_loss=False,
            )
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, **{CACHE_FIELD: new_cache}
        )


def with_stand_ins(input_ids: Tensor, config: Rwkv4Config) -> Tensor:
    """Replace the ids that have no embedding row with their stand-ins from the config."""
    for token_id, stand_in in config.stand_ins or ():
        if token_id >= config.vocab_size:  # After a resize it has a row of its own.
            input_ids = input_ids.masked_fill(input_ids == token_id, stand_in)
    return input_ids
