"""WKV's forward pass in Triton, and the steps that the backward pass shares. The arithmetic follows `plain_wkv`.

The pass is three launches: summarize every chunk, chain the summaries, and replay every chunk.

A thread owns one lane: one channel of one row, and in most kernels one chunk of time. Lanes are numbered flat, so the
grid has one dimension and any shape fills it. No lane reads what another writes in the same launch, and every offset
derives from the 64-bit lane number. A state is the tuple (numerator, denominator, anchor, age).
"""

import triton
import triton.language as tl

from hf_pretrain.models.plain_wkv import DRIFT_LIMIT as _DRIFT_LIMIT
from hf_pretrain.models.plain_wkv import EMPTY_SCORE as _EMPTY_SCORE
from hf_pretrain.ops.wkv import custom_op

LANES = tl.constexpr(128)
CHUNK = tl.constexpr(custom_op.CHUNK)
EMPTY_SCORE = tl.constexpr(_EMPTY_SCORE)
DRIFT_LIMIT = tl.constexpr(_DRIFT_LIMIT)
INFINITY = tl.constexpr(float("inf"))

# The state that the chunk leaves if it starts from nothing, its number of real tokens, and whether it has a reset.
SUMMARY_FIELDS = tl.constexpr(6)

# Otherwise Triton compiles again for sizes that 16 divides, and turns a size of 1 into a constant of another type.
kernel = triton.jit(do_not_specialize=["batch", "time", "chunks", "channels"])


@kernel
def summarize(
    decays: tl.tensor, keys: tl.tensor, values: tl.tensor, mask: tl.tensor, reset: tl.tensor, summaries: tl.tensor,
    batch: tl.tensor, time: tl.tensor, chunks: tl.tensor, channels: tl.tensor,
) -> None:  # fmt: skip
    """Run each chunk from an empty state, and write its summary."""
    row, chunk, channel, live = locate(batch, chunks, channels)
    decay = tl.load(decays + channel)
    state = empty_state()
    tokens = tl.zeros((LANES,), tl.float32)
    has_reset = tl.zeros((LANES,), tl.float32)
    for step in range(CHUNK):
        t = chunk * CHUNK + step
        inside = live & (t < time)
        offset = (row * time + t) * channels + channel
        real, fresh = load_flags(mask, reset, row * time + t, inside)
        k = load_token(keys, offset, inside, real)
        v = load_token(values, offset, inside, real)
        state = forget(state, fresh)
        state = absorb(state, k, v, real, split_lead(lead_over(state, k, decay), real, decay, 0.0)[1])
        tokens += real.to(tl.float32)
        has_reset = tl.where(fresh, 1.0, has_reset)
    summary = state[0], state[1], state[2], state[3], tokens, has_reset
    store_fields(summaries, row * chunks + chunk, channel, channels, live, summary)


@kernel
def chain(
    decays: tl.tensor, old_state: tl.tensor, summaries: tl.tensor, checkpoints: tl.tensor, new_state: tl.tensor,
    batch: tl.tensor, chunks: tl.tensor, channels: tl.tensor,
) -> None:  # fmt: skip
    """Combine the summaries into the state at each chunk's start. This is the only serial pass over the chunks."""
    row, _, channel, live = locate(batch, 1, channels)
    decay = tl.load(decays + channel)
    numerator, denominator, anchor = load_fields(old_state, row, channel, channels, live, 3)
    state = numerator, denominator, anchor, tl.zeros((LANES,), tl.float32)

    chunk = tl.cast(0, tl.int64)
    while chunk < chunks:
        summary = load_fields(summaries, row * chunks + chunk, channel, channels, live, SUMMARY_FIELDS)
        store_fields(checkpoints, row * (chunks + 1) + chunk, channel, channels, live, state)
        own_numerator, own_denominator, own_anchor, own_age, tokens, has_reset = summary
        numerator, denominator, anchor, age = forget(state, has_reset != 0)
        lead = (own_anchor - anchor) + (own_age - (age + tokens)) * decay
        past, present = weights(lead)
        state = (
            past * numerator + present * own_numerator,
            past * denominator + present * own_denominator,
            tl.where(lead > 0, own_anchor, anchor),
            tl.where(lead > 0, own_age, age + tokens),
        )
        chunk += 1

    store_fields(checkpoints, row * (chunks + 1) + chunks, channel, channels, live, state)
    score, correction = fold_age(state, decay)
    store_fields(new_state, row, channel, channels, live, (state[0] * correction, state[1] * correction, score))


@kernel
def replay(
    decays: tl.tensor, bonuses: tl.tensor, keys: tl.tensor, values: tl.tensor, mask: tl.tensor, reset: tl.tensor,
    checkpoints: tl.tensor, output: tl.tensor,
    batch: tl.tensor, time: tl.tensor, chunks: tl.tensor, channels: tl.tensor,
) -> None:  # fmt: skip
    """Run each chunk again from its true starting state, and write the outputs."""
    row, chunk, channel, live = locate(batch, chunks, channels)
    decay = tl.load(decays + channel)
    bonus = tl.load(bonuses + channel)
    state = load_fields(checkpoints, row * (chunks + 1) + chunk, channel, channels, live, 4)
    for step in range(CHUNK):
        t = chunk * CHUNK + step
        inside = live & (t < time)
        offset = (row * time + t) * channels + channel
        real, fresh = load_flags(mask, reset, row * time + t, inside)
        k = load_token(keys, offset, inside, real)
        v = load_token(values, offset, inside, real)
        state = forget(state, fresh)
        output_lead, state_lead = split_lead(lead_over(state, k, decay), real, decay, bonus)
        y = attend(state[0], state[1], v, output_lead)[0]
        tl.store(output + offset, y.to(output.dtype.element_ty), inside)
        state = absorb(state, k, v, real, state_lead)


# The steps that the forward and backward kernels share.


@triton.jit
def locate(batch: tl.tensor, chunks: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Return this lane's row, chunk and channel, and whether it is in bounds."""
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    row = lane // channels // chunks
    return row, lane // channels % chunks, lane % channels, row < batch


@triton.jit
def load_fields(
    array: tl.tensor, record: tl.tensor, channel: tl.tensor, channels: tl.tensor, live: tl.tensor, FIELDS: tl.constexpr
) -> tl.tuple:
    """Load `array[record, :, channel]` from an fp32 array of (records, FIELDS, channels)."""
    fields: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        fields += (tl.load(array + (record * FIELDS + field) * channels + channel, live, other=0.0),)
    return fields


@triton.jit
def store_fields(
    array: tl.tensor, record: tl.tensor, channel: tl.tensor, channels: tl.tensor, live: tl.tensor, fields: tl.tuple
) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(array + (record * len(fields) + field) * channels + channel, fields[field], live)


@triton.jit
def load_flags(mask: tl.tensor, reset: tl.tensor, token: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """Return whether the token is real, and whether it resets the state. Past its row's end it counts as padding."""
    real = inside
    fresh = tl.zeros_like(inside)
    if mask is not None:
        real = tl.load(mask + token, inside, other=0) != 0
    if reset is not None:
        fresh = tl.load(reset + token, inside, other=0) != 0
    return real, fresh


@triton.jit
def load_token(array: tl.tensor, offset: tl.tensor, inside: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Load in fp32, with 0 for padding. Masking the load by `real` would make it wait for the mask's own load."""
    return tl.where(real, tl.load(array + offset, inside, other=0.0).to(tl.float32), 0.0)


@triton.jit
def empty_state() -> tl.tuple:
    zero = tl.zeros((LANES,), tl.float32)
    return zero, zero, tl.full((LANES,), EMPTY_SCORE, tl.float32), zero


@triton.jit
def forget(state: tl.tuple, fresh: tl.tensor) -> tl.tuple:
    """Return an empty state where `fresh`, and `state` elsewhere."""
    numerator, denominator, anchor, age = state
    return (
        tl.where(fresh, 0.0, numerator),
        tl.where(fresh, 0.0, denominator),
        tl.where(fresh, EMPTY_SCORE, anchor),
        tl.where(fresh, 0.0, age),
    )


@triton.jit
def weights(lead: tl.tensor) -> tl.tuple:
    """Return the weights of the past and of a term whose score is higher by `lead`, scaled so that the larger is 1."""
    smaller = tl.exp(-tl.abs(lead))
    return tl.where(lead > 0, smaller, 1.0), tl.where(lead > 0, 1.0, smaller)


@triton.jit
def lead_over(state: tl.tuple, k: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """Return by how much the key `k` exceeds the state's decayed score."""
    return (k - state[2]) - state[3] * decay


@triton.jit
def split_lead(lead: tl.tensor, real: tl.tensor, decay: tl.tensor, bonus: tl.tensor) -> tl.tuple:
    """Return a token's lead in its own output, and in the next state. For padding they are +inf and -inf."""
    return tl.where(real, lead + bonus, INFINITY), tl.where(real, lead - decay, -INFINITY)


@triton.jit
def absorb(state: tl.tuple, k: tl.tensor, v: tl.tensor, real: tl.tensor, state_lead: tl.tensor) -> tl.tuple:
    """Return the state after adding one token."""
    numerator, denominator, anchor, age = state
    past, present = weights(state_lead)
    return (
        past * numerator + present * v,
        past * denominator + present,
        tl.where(state_lead > 0, k, anchor),
        tl.where(state_lead > 0, 0.0, age + real.to(tl.float32)),
    )


@triton.jit
def sums_by_lead(
    numerator: tl.tensor, denominator: tl.tensor, v: tl.tensor, state_lead: tl.tensor, kept: tl.tensor, added: tl.tensor
) -> tl.tuple:
    """Return the derivatives of `absorb`'s two sums by `state_lead`. Only the smaller weight varies."""
    return tl.where(state_lead > 0, -kept * numerator, added * v), tl.where(state_lead > 0, -kept * denominator, added)


@triton.jit
def attend(numerator: tl.tensor, denominator: tl.tensor, v: tl.tensor, output_lead: tl.tensor) -> tl.tuple:
    """Return the output, and its derivatives by `numerator`, `v` and `output_lead`."""
    past, present = weights(output_lead)
    inverse = 1.0 / (past * denominator + present)
    by_numerator, by_value = past * inverse, present * inverse
    # by_value * (v - y), in a form that does not cancel when the token has nearly all the weight
    by_lead = by_value * by_numerator * (v * denominator - numerator)
    return by_numerator * numerator + by_value * v, by_numerator, by_value, by_lead


@triton.jit
def fold_age(state: tl.tuple, decay: tl.tensor) -> tl.tuple:
    """Return the state's score, and the factor that corrects its sums for the rounding of that score."""
    _, denominator, anchor, age = state
    score = anchor + age * decay
    correction = tl.exp((anchor - score) + age * decay)
    corrected = denominator * correction
    return score, tl.where((corrected > 1 / DRIFT_LIMIT) & (corrected < DRIFT_LIMIT), correction, 1.0)
