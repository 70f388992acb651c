"""RWKV-4's WKV recurrence in plain PyTorch: linear in time, on any device.

The output at token t is a softmax-weighted mean of the values so far. An earlier token s scores
`key[s] - (t - 1 - s) * exp(time_decay)`, and token t itself scores `key[t] + time_first`.

The softmax's numerator and denominator are kept relative to the best score so far, so neither can overflow. That score
is held as the key that set it (the anchor) and the number of tokens since (its age). Subtracting the decay from it at
every step would pile up rounding errors instead.
"""

import torch
from torch import Tensor

EMPTY_SCORE = torch.finfo(torch.float32).min
# Repeated calls move each state's rounding error into its sums, as long as these stay within this factor of 1.
DRIFT_LIMIT = 1e9


def empty_state(batch: int, channels: int, device: torch.device | str | None = None) -> Tensor:
    """Return the state before any token: numerator, denominator and best score, stacked as (batch, 3, channels)."""
    state = torch.zeros(batch, 3, channels, dtype=torch.float32, device=device)
    state[:, 2] = EMPTY_SCORE
    return state


def decay_per_token(time_decay: Tensor) -> Tensor:
    """Return what one step adds to every earlier score, (channels,). The cap only keeps it finite in fp32."""
    return -time_decay.clamp(max=80).exp()


def plain_wkv(
    time_decay: Tensor,
    time_first: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output, shaped and typed like `value`, and a new state: fp32, or fp64 for fp64 inputs.

    `key` and `value` are (batch, time, channels), `mask` and `reset` (batch, time) booleans. A true `reset` empties the
    state before its token, even a padded one. A false `mask` marks padding, which outputs 0 and does not age the state.
    """
    batch, _, channels = key.shape
    if state is None:
        state = empty_state(batch, channels, key.device)
    dtype = torch.float64 if torch.float64 in (key.dtype, value.dtype) else torch.float32
    decay, bonus = decay_per_token(time_decay.to(dtype)), time_first.to(dtype)
    numerator, denominator, anchor = state.to(dtype).unbind(1)
    age = torch.zeros_like(anchor)

    outputs = []
    for t, (k, v) in enumerate(zip(key.to(dtype).unbind(1), value.to(dtype).unbind(1), strict=True)):
        if reset is not None:
            fresh = reset[:, t, None]
            numerator, denominator, age = (x.masked_fill(fresh, 0) for x in (numerator, denominator, age))
            anchor = anchor.masked_fill(fresh, EMPTY_SCORE)

        # How far this token's score is above the best earlier one.
        lead = (k - anchor) - age * decay
        output_lead, state_lead, older = lead + bonus, lead - decay, age + 1
        if mask is not None:
            # Padding is a zero that takes all of its own output's weight and none of the state's.
            real = mask[:, t, None]
            v, older = v.where(real, 0), older.where(real, age)
            output_lead, state_lead = output_lead.where(real, torch.inf), state_lead.where(real, -torch.inf)

        past, present = _weights(output_lead)
        outputs.append((past * numerator + present * v) / (past * denominator + present))

        past, present = _weights(state_lead)
        numerator, denominator = past * numerator + present * v, past * denominator + present
        anchor, age = k.where(state_lead > 0, anchor), older.masked_fill(state_lead > 0, 0)

    output = torch.stack(outputs, 1).to(value.dtype) if outputs else value.clone()
    return output, _pack_state(numerator, denominator, anchor, age * decay)


def _weights(lead: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights of the past and of a token that outscores it by `lead`, scaled so that the larger is 1."""
    ahead = lead > 0
    smaller = torch.where(ahead, -lead, lead).exp()
    return smaller.where(ahead, 1), smaller.masked_fill(ahead, 1)


def _pack_state(numerator: Tensor, denominator: Tensor, anchor: Tensor, decayed: Tensor) -> Tensor:
    """Stack the state as (batch, 3, channels), and fold the rounding error of `anchor + decayed` into the sums."""
    score = anchor + decayed
    correction = ((anchor - score) + decayed).detach().exp()
    corrected = denominator * correction
    correction = correction.where((corrected > 1 / DRIFT_LIMIT) & (corrected < DRIFT_LIMIT), 1)
    return torch.stack([numerator * correction, denominator * correction, score], 1)
