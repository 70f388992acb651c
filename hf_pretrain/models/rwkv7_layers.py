"""The layers of RWKV-7, with their original initial values. Parameters are named as in flash-linear-attention."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_rwkv7 import Rwkv7Config
from .rwkv_common import SEGMENT_ELEMENTS, StreamNorm, linear, segment_length
from .token_layout import TokenLayout

try:
    from hf_pretrain.ops import wkv7
    from hf_pretrain.ops.rwkv7_heads import read_out, split_key
    from hf_pretrain.ops.rwkv_elementwise import mix_tokens, squared_relu
except ImportError:
    from .plain_elementwise import plain_mix_tokens as mix_tokens
    from .plain_elementwise import plain_squared_relu as squared_relu
    from .plain_rwkv7_heads import plain_read_out as read_out
    from .plain_rwkv7_heads import plain_split_key as split_key
    from .plain_wkv7 import chunked_wkv7 as wkv7  # type: ignore[assignment]

STRONGEST_LOG_DECAY = -math.exp(-0.5)
BlockResult = tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]


class InitialValues:
    """The original's initial values of one layer's vectors, each (hidden,)."""

    def __init__(self, config: Rwkv7Config, layer_idx: int) -> None:
        assert config.head_dim is not None
        self.width, self.head_dim = config.hidden_size, config.head_dim
        self.depth = layer_idx / max(config.num_hidden_layers - 1, 1)
        self.remaining = 1 - layer_idx / config.num_hidden_layers

    def mix(self, power: float) -> Tensor:
        """Return the previous token's share, which falls from 1 along the channels."""
        return 1 - (self._channels() / self.width) ** power

    def ramp(self) -> Tensor:
        """Return values that rise evenly from -0.5 to 0.5."""
        return self._channels() / max(self.width - 1, 1) - 0.5

    def decay_bias(self) -> Tensor:
        return -5.5 + 6 * (self.ramp() + 0.5) ** (1 + self.depth**0.3) + 2.5 * self._zigzag()

    def rate_bias(self) -> Tensor:
        return -0.19 + 0.3 * self._zigzag() + 0.4 * self.ramp()

    def value_bias(self) -> Tensor:
        return 0.73 - 0.4 * self.ramp()

    def _zigzag(self) -> Tensor:
        """Return values that rise from -1 to 1 within each head, slowest in its middle."""
        place = 2 * (self._channels() % self.head_dim) / max(self.head_dim - 1, 1) - 1
        return place * place.abs()

    def _channels(self) -> Tensor:
        return torch.arange(self.width, dtype=torch.float64, device="cpu")


class LowRank(nn.Module):
    """A map through a narrow layer. It starts as its bias, if it has one."""

    def __init__(
        self, width: int, rank: int | None, activation: nn.Module, initial_bias: Callable[[], Tensor] | None = None
    ) -> None:
        super().__init__()
        assert rank is not None
        up = linear(rank, width, init_scale=0.1 * math.sqrt(max(1, rank / width)), bias=initial_bias is not None)
        up.initial_bias = initial_bias  # type: ignore[assignment]
        self.lora = nn.Sequential(linear(width, rank, init_scale=0), activation, up)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.lora(hidden)


class HeadNorm(nn.Module):
    """A norm over each head's output, fused with what follows it: the token's own value, and the gate."""

    def __init__(self, config: Rwkv7Config, layer_idx: int) -> None:
        super().__init__()
        assert config.group_norm_eps is not None
        self.eps, self.initial_weight = config.group_norm_eps, ((layer_idx + 1) / config.num_hidden_layers) ** 0.7
        self.weight = nn.Parameter(torch.empty(config.hidden_size))
        self.bias = nn.Parameter(torch.empty(config.hidden_size))

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.initial_weight)
        init.zeros_(self.bias)

    def forward(
        self, output: Tensor, receptance: Tensor, key: Tensor, value: Tensor, gate: Tensor, bonus: Tensor
    ) -> Tensor:
        weight, bias = self.weight.view(output.shape[2:]), self.bias.view(output.shape[2:])
        return read_out(output, receptance, key, value, gate, weight, bias, bonus, self.eps)


class TimeMix(nn.Module):
    """A matrix for each head that maps keys to values. Every token decays it, erases and writes a key, and reads it."""

    time_state: nn.Parameter | None

    def __init__(self, config: Rwkv7Config, layer_idx: int) -> None:
        super().__init__()
        width, size = config.hidden_size, config.head_dim
        assert size is not None
        self.heads, self.initial = (width // size, size), InitialValues(config, layer_idx)
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (
            nn.Parameter(torch.empty(1, 1, width)) for _ in range(6)
        )
        self.k_k = nn.Parameter(torch.empty(width))
        self.k_a = nn.Parameter(torch.empty(width))
        self.r_k = nn.Parameter(torch.empty(self.heads))
        self.time_state = nn.Parameter(torch.empty(*self.heads, size)) if config.has_start_states else None
        self.r_proj = linear(width, width, init_scale=1)
        self.k_proj = linear(width, width, init_scale=0.1)
        self.v_proj = linear(width, width, init_scale=1)
        self.o_proj = linear(width, width, init_scale=0)
        self.w_lora = LowRank(width, config.decay_low_rank_dim, nn.Tanh(), self.initial.decay_bias)
        if layer_idx > 0:
            self.v_lora = LowRank(width, config.v_low_rank_dim, nn.Identity(), self.initial.value_bias)
        self.a_lora = LowRank(width, config.a_low_rank_dim, nn.Identity(), self.initial.rate_bias)
        self.g_lora = LowRank(width, config.gate_low_rank_dim, nn.Sigmoid())
        self.g_norm = HeadNorm(config, layer_idx)

    def reset_parameters(self) -> None:
        for power, mixes in {0.2: (self.x_r, self.x_g), 0.7: (self.x_k, self.x_v), 0.9: (self.x_w, self.x_a)}.items():
            for mix in mixes:
                init.copy_(mix, self.initial.mix(power * self.initial.remaining))
        init.copy_(self.k_k, 0.71 - 0.1 * self.initial.ramp())
        init.constant_(self.k_a, 1.02)
        init.constant_(self.r_k, -0.04)
        if self.time_state is not None:
            init.zeros_(self.time_state)

    def forward(
        self, hidden: Tensor, first_value: Tensor | None, last: Tensor | None, state: Tensor | None, layout: TokenLayout
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the update and the values, both (batch, time, hidden), the last token and the new state."""
        # These weight the previous token, and `mix_tokens` the current one. Its GPU kernel takes three at a time.
        (for_r, for_k, for_v), _ = mix_tokens(hidden, last, layout, (1 - self.x_r, 1 - self.x_k, 1 - self.x_v))
        (for_w, for_a, for_g), last = mix_tokens(hidden, last, layout, (1 - self.x_w, 1 - self.x_a, 1 - self.x_g))
        value = self.v_proj(for_v)
        if first_value is not None:
            value = value.lerp(first_value.to(value.dtype), self.v_lora(for_v).sigmoid())
        decay = self.w_lora(for_w)
        decay = decay.to(torch.promote_types(decay.dtype, torch.float32))  # bf16 would round slow decays to none.
        log_decay, rate = STRONGEST_LOG_DECAY * decay.sigmoid(), self.a_lora(for_a).sigmoid()

        vectors = self.r_proj(for_r), log_decay, self.k_proj(for_k), value, rate, self.g_lora(for_g)
        r, log_decay, k, v, rate, gate = (x.unflatten(-1, self.heads) for x in vectors)
        k, alpha, beta = split_key(k, rate, self.k_k.view(self.heads), self.k_a.view(self.heads))
        output, state = wkv7(
            r, log_decay, k, v, alpha, beta, state, mask=layout.mask, reset=layout.reset, start_state=self.time_state
        )
        return self.o_proj(self.g_norm(output, r, k, v, gate, self.r_k).flatten(2)), value, last, state


class ChannelMix(nn.Module):
    """A feed-forward layer with a squared ReLU, which sees the current and the previous token."""

    def __init__(self, config: Rwkv7Config, layer_idx: int) -> None:
        super().__init__()
        assert config.intermediate_size is not None
        self.initial = InitialValues(config, layer_idx)
        self.x_k = nn.Parameter(torch.empty(config.hidden_size))
        self.key = linear(config.hidden_size, config.intermediate_size, init_scale=1)
        self.value = linear(config.intermediate_size, config.hidden_size, init_scale=0)

    def reset_parameters(self) -> None:
        init.copy_(self.x_k, self.initial.mix(self.initial.remaining**4))

    def forward(self, hidden: Tensor, last: Tensor | None, layout: TokenLayout) -> tuple[Tensor, Tensor]:
        (for_key,), last = mix_tokens(hidden, last, layout, [1 - self.x_k.view(1, 1, -1)])
        return self.value(squared_relu(self.key(for_key))), last


class Rwkv7Block(GradientCheckpointingLayer):
    """A time-mix and a channel-mix, each added to the residual stream. The first block also normalizes its input."""

    def __init__(self, config: Rwkv7Config, layer_idx: int) -> None:
        super().__init__()
        self.pre_norm = StreamNorm(config) if layer_idx == 0 else None
        self.attn_norm = StreamNorm(config)
        self.attn = TimeMix(config, layer_idx)
        self.ffn_norm = StreamNorm(config)
        self.ffn = ChannelMix(config, layer_idx)

    def forward(
        self,
        stream: Tensor,
        first_value: Tensor | None = None,
        last_attn: Tensor | None = None,
        last_ffn: Tensor | None = None,
        wkv_state: Tensor | None = None,
        *,
        layout: TokenLayout,
    ) -> BlockResult:
        """Return new values of the five tensors, as a flat tuple because reentrant checkpointing sees no nested ones.

        `stream` is (batch, time, hidden). `first_value` has that shape too: the first block returns it, and the others
        take it and return None. `last_attn` and `last_ffn` are the two norms' outputs for the previous token,
        (batch, 1, hidden), and `wkv_state` is (batch, heads, head size, head size).
        """
        state = last_attn, last_ffn, wkv_state
        length = segment_length(stream, self.attn_norm.weight, SEGMENT_ELEMENTS // self.ffn.key.out_features)
        if stream.shape[1] <= length:
            return self.advance(stream, first_value, *state, layout)
        segments = stream.split(length, dim=1)
        given = [None] * len(segments) if first_value is None else first_value.split(length, dim=1)
        results: list[BlockResult] = []
        for index, inputs in enumerate(zip(segments, given, strict=True)):
            results.append(self.advance(*inputs, *state, layout.segment(index * length, length)))
            state = results[-1][2:]
        streams, values, *_ = zip(*results, strict=True)
        return torch.cat(streams, dim=1), torch.cat(values, dim=1) if first_value is None else None, *results[-1][2:]

    def advance(
        self,
        stream: Tensor,
        first_value: Tensor | None,
        last_attn: Tensor | None,
        last_ffn: Tensor | None,
        wkv_state: Tensor | None,
        layout: TokenLayout,
    ) -> BlockResult:
        """Run the block on one segment, with the arguments and results of `forward`."""
        if self.pre_norm is not None:
            stream = self.pre_norm(stream).to(stream.dtype)
        update, value, new_attn, new_wkv = self.attn(self.attn_norm(stream), first_value, last_attn, wkv_state, layout)
        stream = stream + update
        update, new_ffn = self.ffn(self.ffn_norm(stream), last_ffn, layout)
        return stream + update, value if first_value is None else None, new_attn, new_ffn, new_wkv
