"""WKV's backward pass, in the same three launches as forward but against time.

What flows back is the adjoint: the gradients of the running numerator, denominator and score. A chunk maps the adjoint
at its end to the one at its start by an affine function, whose coefficients one sweep forwards in time can find.
"""

import triton.language as tl

from hf_pretrain.ops.wkv.triton_forward import (
    CHUNK,
    LANES,
    absorb,
    attend,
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
    sums_by_lead,
    weights,
)

# What the chunk's own outputs add to the adjoint (3), the derivatives of its last state by its first (4), and whether
# it has a reset.
SUMMARY_FIELDS = tl.constexpr(8)


@kernel
def summarize(
    decays: tl.tensor, bonuses: tl.tensor, keys: tl.tensor, values: tl.tensor, mask: tl.tensor, reset: tl.tensor,
    checkpoints: tl.tensor, grad_output: tl.tensor, summaries: tl.tensor,
    batch: tl.tensor, time: tl.tensor, chunks: tl.tensor, channels: tl.tensor,
) -> None:  # fmt: skip
    """Write each chunk's summary: how it maps the adjoint at its end to the adjoint at its start."""
    row, chunk, channel, live = locate(batch, chunks, channels)
    decay = tl.load(decays + channel)
    bonus = tl.load(bonuses + channel)
    state = load_fields(checkpoints, row * (chunks + 1) + chunk, channel, channels, live, 4)
    to_numerator = tl.zeros((LANES,), tl.float32)
    to_denominator = tl.zeros((LANES,), tl.float32)
    to_score = tl.zeros((LANES,), tl.float32)
    sums_by_sums = tl.full((LANES,), 1.0, tl.float32)
    numerator_by_score = tl.zeros((LANES,), tl.float32)
    denominator_by_score = tl.zeros((LANES,), tl.float32)
    score_by_score = tl.full((LANES,), 1.0, tl.float32)  # 0 once a key of this chunk has become the anchor
    has_reset = tl.zeros((LANES,), tl.float32)
    for step in range(CHUNK):
        t = chunk * CHUNK + step
        inside = live & (t < time)
        offset = (row * time + t) * channels + channel
        real, fresh = load_flags(mask, reset, row * time + t, inside)
        k = load_token(keys, offset, inside, real)
        v = load_token(values, offset, inside, real)
        grad_y = load_token(grad_output, offset, inside, real)
        has_reset = tl.where(fresh, 1.0, has_reset)  # nothing from here on reaches the start of the chunk
        output_lead, state_lead = split_lead(lead_over(state, k, decay), real, decay, bonus)

        y, by_numerator, _, by_lead = attend(state[0], state[1], v, output_lead)
        by_score = by_numerator * (numerator_by_score - y * denominator_by_score) - by_lead * score_by_score
        to_numerator += tl.where(has_reset != 0, 0.0, grad_y * by_numerator * sums_by_sums)
        to_denominator -= tl.where(has_reset != 0, 0.0, grad_y * by_numerator * sums_by_sums * y)
        to_score += tl.where(has_reset != 0, 0.0, grad_y * by_score)

        kept, added = weights(state_lead)
        numerator_by_lead, denominator_by_lead = sums_by_lead(state[0], state[1], v, state_lead, kept, added)
        sums_by_sums *= kept
        numerator_by_score = kept * numerator_by_score - numerator_by_lead * score_by_score
        denominator_by_score = kept * denominator_by_score - denominator_by_lead * score_by_score
        score_by_score = tl.where(state_lead > 0, 0.0, score_by_score)
        state = absorb(state, k, v, real, state_lead)
    summary = (
        to_numerator, to_denominator, to_score, sums_by_sums, numerator_by_score, denominator_by_score, score_by_score,
        has_reset,
    )  # fmt: skip
    store_fields(summaries, row * chunks + chunk, channel, channels, live, summary)


@kernel
def chain(
    decays: tl.tensor, checkpoints: tl.tensor, grad_new_state: tl.tensor, summaries: tl.tensor, adjoints: tl.tensor,
    grad_state: tl.tensor, batch: tl.tensor, chunks: tl.tensor, channels: tl.tensor,
) -> None:  # fmt: skip
    """Write the adjoint at the end of every chunk, and the gradient of the incoming state."""
    row, _, channel, live = locate(batch, 1, channels)
    last = load_fields(checkpoints, row * (chunks + 1) + chunks, channel, channels, live, 4)
    correction = fold_age(last, tl.load(decays + channel))[1]
    grad_numerator, grad_denominator, grad_score = load_fields(grad_new_state, row, channel, channels, live, 3)
    grad_numerator *= correction
    grad_denominator *= correction

    chunk = tl.cast(chunks, tl.int64) - 1
    while chunk >= 0:
        summary = load_fields(summaries, row * chunks + chunk, channel, channels, live, SUMMARY_FIELDS)
        adjoint = grad_numerator, grad_denominator, grad_score
        store_fields(adjoints, row * chunks + chunk, channel, channels, live, adjoint)
        to_numerator, to_denominator, to_score = summary[:3]
        sums_by_sums, numerator_by_score, denominator_by_score, score_by_score, has_reset = summary[3:]
        from_sums = grad_numerator * numerator_by_score + grad_denominator * denominator_by_score
        grad_score = to_score + tl.where(has_reset != 0, 0.0, grad_score * score_by_score + from_sums)
        grad_numerator = to_numerator + tl.where(has_reset != 0, 0.0, grad_numerator * sums_by_sums)
        grad_denominator = to_denominator + tl.where(has_reset != 0, 0.0, grad_denominator * sums_by_sums)
        chunk -= 1
    store_fields(grad_state, row, channel, channels, live, (grad_numerator, grad_denominator, grad_score))


@kernel
def replay(
    decays: tl.tensor, bonuses: tl.tensor, keys: tl.tensor, values: tl.tensor, mask: tl.tensor, reset: tl.tensor,
    checkpoints: tl.tensor, grad_output: tl.tensor, adjoints: tl.tensor,
    grad_parameters: tl.tensor, grad_keys: tl.tensor, grad_values: tl.tensor,
    batch: tl.tensor, time: tl.tensor, chunks: tl.tensor, channels: tl.tensor,
) -> None:  # fmt: skip
    """Walk the chunk forwards, pushing each token's state on a stack of registers, and then backwards, popping it."""
    row, chunk, channel, live = locate(batch, chunks, channels)
    decay = tl.load(decays + channel)
    bonus = tl.load(bonuses + channel)
    state = load_fields(checkpoints, row * (chunks + 1) + chunk, channel, channels, live, 4)
    # Registers cannot be indexed, so the stack rotates. Unrolling the loops instead takes far longer to compile.
    stack: tl.tuple = ()
    for _ in tl.static_range(CHUNK):
        stack += (state[:3],)
    for step in range(CHUNK):
        t = chunk * CHUNK + step
        inside = live & (t < time)
        offset = (row * time + t) * channels + channel
        real, fresh = load_flags(mask, reset, row * time + t, inside)
        k = load_token(keys, offset, inside, real)
        v = load_token(values, offset, inside, real)
        state = forget(state, fresh)
        lead = lead_over(state, k, decay)
        stack = ((state[0], state[1], lead),) + stack[:-1]  # noqa: RUF005, as Triton has no starred expressions
        state = absorb(state, k, v, real, split_lead(lead, real, decay, bonus)[1])

    adjoint = load_fields(adjoints, row * chunks + chunk, channel, channels, live, 3)
    grad_numerator, grad_denominator, grad_score = adjoint
    grad_decay = tl.zeros((LANES,), tl.float32)
    grad_bonus = tl.zeros((LANES,), tl.float32)
    for step in range(CHUNK):
        t = chunk * CHUNK + (CHUNK - 1 - step)
        inside = live & (t < time)
        offset = (row * time + t) * channels + channel
        real, fresh = load_flags(mask, reset, row * time + t, inside)
        v = load_token(values, offset, inside, real)
        grad_y = load_token(grad_output, offset, inside, real)
        numerator, denominator, lead = stack[0]
        stack = stack[1:] + stack[:1]

        output_lead, state_lead = split_lead(lead, real, decay, bonus)
        y, by_numerator, by_value, by_lead = attend(numerator, denominator, v, output_lead)
        kept, added = weights(state_lead)
        numerator_by_lead, denominator_by_lead = sums_by_lead(numerator, denominator, v, state_lead, kept, added)
        to_state_lead = grad_numerator * numerator_by_lead + grad_denominator * denominator_by_lead
        to_lead = grad_y * by_lead + to_state_lead
        # The next score is either this key, or this score plus the decay.
        to_anchor = tl.where(state_lead > 0, grad_score, 0.0)
        to_older = tl.where(state_lead > 0, 0.0, grad_score)

        grad_k = to_anchor + to_lead
        grad_v = grad_y * by_value + added * grad_numerator
        tl.store(grad_keys + offset, grad_k.to(grad_keys.dtype.element_ty), inside)
        tl.store(grad_values + offset, grad_v.to(grad_values.dtype.element_ty), inside)
        grad_decay += tl.where(real, to_older - to_state_lead, 0.0)
        grad_bonus += grad_y * by_lead

        grad_numerator = tl.where(fresh, 0.0, kept * grad_numerator + grad_y * by_numerator)
        grad_denominator = tl.where(fresh, 0.0, kept * grad_denominator - grad_y * by_numerator * y)
        grad_score = tl.where(fresh, 0.0, to_older - to_lead)
    store_fields(grad_parameters, row * chunks + chunk, channel, channels, live, (grad_decay, grad_bonus))
