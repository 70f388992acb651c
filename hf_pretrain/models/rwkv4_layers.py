"""The layers of RWKV-4, with their original initial values. Parameters are named as in transformers' `rwkv`."""

import math

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_rwkv4 import Rwkv4Config
from .rwkv_common import SEGMENT_ELEMENTS, StreamNorm, linear, segment_length
from .token_layout import TokenLayout

try:
    from hf_pretrain.ops import wkv
    from hf_pretrain.ops.rwkv_elementwise import mix_tokens, sigmoid_gate, squared_relu
except ImportError:
    from .plain_elementwise import plain_mix_tokens as mix_tokens
    from .plain_elementwise import plain_sigmoid_gate as sigmoid_gate
    from .plain_elementwise import plain_squared_relu as squared_relu
    from .plain_wkv import plain_wkv as wkv  # type: ignore[assignment]


def channel_ramp(width: int, device: torch.device) -> Tensor:
    """Return values that rise evenly from 0 towards 1, (width,)."""
    return torch.arange(width, dtype=torch.float32, device=device) / width


class TimeMix(nn.Module):
    """A gated average of past values, weighted by their keys and decaying at a learned rate in each channel."""

    def __init__(self, config: Rwkv4Config, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        width, inner = config.hidden_size, config.attention_hidden_size
        assert inner is not None
        self.time_decay = nn.Parameter(torch.empty(inner))
        self.time_first = nn.Parameter(torch.empty(inner))
        self.time_mix_key = nn.Parameter(torch.empty(1, 1, width))
        self.time_mix_value = nn.Parameter(torch.empty(1, 1, width))
        self.time_mix_receptance = nn.Parameter(torch.empty(1, 1, width))
        self.key = linear(width, inner, init_scale=0)
        self.value = linear(width, inner, init_scale=1)
        self.receptance = linear(width, inner, init_scale=0)
        self.output = linear(inner, width, init_scale=0)

    def reset_parameters(self) -> None:
        """Set the original initial values: deeper layers decay more slowly, and take less from the previous token."""
        layers, inner = self.config.num_hidden_layers, self.key.out_features
        depth, remaining = self.layer_idx / max(layers - 1, 1), 1 - self.layer_idx / layers
        channel = torch.arange(inner, dtype=torch.float32, device=self.time_decay.device)
        ramp = channel_ramp(self.config.hidden_size, channel.device)
        init.copy_(self.time_decay, -5 + 8 * (channel / max(inner - 1, 1)) ** (0.7 + 1.3 * depth))
        init.copy_(self.time_first, math.log(0.3) + 0.5 * ((channel + 1) % 3 - 1))
        init.copy_(self.time_mix_key, ramp**remaining)
        init.copy_(self.time_mix_value, ramp**remaining + 0.3 * depth)
        init.copy_(self.time_mix_receptance, ramp ** (remaining / 2))

    def forward(
        self, hidden: Tensor, last: Tensor | None, state: Tensor | None, layout: TokenLayout
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the update (batch, time, hidden), the last token (batch, 1, hidden) and the new WKV state."""
        mixes = self.time_mix_key, self.time_mix_value, self.time_mix_receptance
        (for_key, for_value, for_gate), last = mix_tokens(hidden, last, layout, mixes)
        key, value, gate = self.key(for_key), self.value(for_value), self.receptance(for_gate)
        average, state = wkv(self.time_decay, self.time_first, key, value, state, mask=layout.mask, reset=layout.reset)
        return self.output(sigmoid_gate(gate, average)), last, state


class ChannelMix(nn.Module):
    """A gated feed-forward layer with a squared ReLU, which sees the current and the previous token."""

    def __init__(self, config: Rwkv4Config, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        width, inner = config.hidden_size, config.intermediate_size
        assert inner is not None
        self.time_mix_key = nn.Parameter(torch.empty(1, 1, width))
        self.time_mix_receptance = nn.Parameter(torch.empty(1, 1, width))
        self.key = linear(width, inner, init_scale=1)
        self.receptance = linear(width, width, init_scale=0)
        self.value = linear(inner, width, init_scale=0)

    def reset_parameters(self) -> None:
        remaining = 1 - self.layer_idx / self.config.num_hidden_layers
        mix = channel_ramp(self.config.hidden_size, self.time_mix_key.device) ** remaining
        init.copy_(self.time_mix_key, mix)
        init.copy_(self.time_mix_receptance, mix)

    def forward(self, hidden: Tensor, last: Tensor | None, layout: TokenLayout) -> tuple[Tensor, Tensor]:
        (for_key, for_gate), last = mix_tokens(hidden, last, layout, (self.time_mix_key, self.time_mix_receptance))
        key, gate = squared_relu(self.key(for_key)), self.receptance(for_gate)
        return sigmoid_gate(gate, self.value(key)), last


class Rwkv4Block(GradientCheckpointingLayer):
    """A time-mix and a channel-mix, each added to the residual stream. The first block also normalizes its input."""

    def __init__(self, config: Rwkv4Config, layer_idx: int) -> None:
        super().__init__()
        first = layer_idx == 0
        self.pre_ln = StreamNorm(config) if first else None
        self.ln1 = StreamNorm(config)
        self.ln2 = StreamNorm(config)
        self.ffn_pre = ChannelMix(config, layer_idx) if first and config.ffn_pre else None
        if self.ffn_pre is None:
            self.attention = TimeMix(config, layer_idx)
        self.feed_forward = ChannelMix(config, layer_idx)

    def forward(
        self,
        stream: Tensor,
        last_ln1: Tensor | None = None,
        last_ln2: Tensor | None = None,
        wkv_state: Tensor | None = None,
        *,
        layout: TokenLayout,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the new stream and state, as a flat tuple because reentrant checkpointing sees no nested tensors.

        `stream` is (batch, time, hidden). `last_ln1` and `last_ln2` are the two norms' outputs for the previous token,
        (batch, 1, hidden), and `wkv_state` is (batch, 3, attention_hidden_size).
        """
        state = last_ln1, last_ln2, wkv_state
        length = segment_length(stream, self.ln1.weight, SEGMENT_ELEMENTS // self.feed_forward.key.out_features)
        if stream.shape[1] <= length:
            return self.advance(stream, *state, layout)
        segments = []
        for index, segment in enumerate(stream.split(length, dim=1)):
            result = self.advance(segment, *state, layout.segment(index * length, length))
            segments.append(result[0])
            state = result[1:]
        return torch.cat(segments, dim=1), *result[1:]

    def advance(
        self,
        stream: Tensor,
        last_ln1: Tensor | None,
        last_ln2: Tensor | None,
        wkv_state: Tensor | None,
        layout: TokenLayout,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Run the block on one segment, with the arguments and results of `forward`."""
        if self.pre_ln is not None:
            stream = self.pre_ln(stream).to(stream.dtype)

        if self.ffn_pre is not None:
            update, new_ln1 = self.ffn_pre(self.ln1(stream), last_ln1, layout)
        else:
            update, new_ln1, wkv_state = self.attention(self.ln1(stream), last_ln1, wkv_state, layout)
        stream = stream + update

        update, new_ln2 = self.feed_forward(self.ln2(stream), last_ln2, layout)
        return stream + update, new_ln1, new_ln2, wkv_state
