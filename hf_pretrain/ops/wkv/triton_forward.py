"""WKV's forward pass in three launches: summarize every chunk, chain the summaries, and replay every chunk."""

import triton.language as tl

from hf_pretrain.ops.wkv.triton_math import (
    CHUNK,
    LANES,
    absorb,
    attend,
    empty_state,
    fold_age,
    forget,
    kernel,
    lead_over,
    load_fields,
    load_flags,
    load_token,
    locate,
    split_lead,
    store_fields,
    weights,
)

# The state that the chunk leaves if it starts from nothing, its number of real tokens, and whether it has a reset.
SUMMARY_FIELDS = tl.constexpr(6)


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
