"""WKV in numba. Time is the outer loop, and the inner loops, over neighbouring channels, vectorize.

The arithmetic follows `plain_wkv`. A call covers a run of lanes, where lane `row * channels + channel` is one channel
of one batch row. All arrays are contiguous, and fp32 apart from `mask` and `reset`.
"""

import numpy as np
from numpy import float32, ndarray, uint64

from hf_pretrain.models.plain_wkv import DRIFT_LIMIT, EMPTY_SCORE
from hf_pretrain.ops.cpu_math import ONE, ZERO, exp_of_negative, inline, kernel
from hf_pretrain.ops.wkv.custom_op import CHUNK

# Rows of the running state. Between calls the anchor and its age are folded into one score.
NUMERATOR, DENOMINATOR, ANCHOR, AGE = range(4)
SCORE = ANCHOR


@kernel
def forward(
    first_lane: int, end_lane: int, mask: ndarray, reset: ndarray,
    decay: ndarray, bonus: ndarray, key: ndarray, value: ndarray, state: ndarray,
    output: ndarray, new_state: ndarray, checkpoints: ndarray,
) -> None:  # fmt: skip
    """Run the recurrence over a range of lanes, saving the state every `CHUNK` tokens and at the end."""
    _, time, channels = key.shape
    running = np.empty((4, channels), float32)
    for row in range(first_lane // channels, (end_lane - 1) // channels + 1):
        span = _channels_in_row(row, first_lane, end_lane, channels)
        running[AGE] = ZERO
        _copy(state[row], running, span)

        for t in range(time):
            if t % CHUNK == 0:
                _copy(running, checkpoints[row, t // CHUNK], span)
            if reset[row, t]:
                _forget(running)
            if not mask[row, t]:
                for c in span:
                    output[row, t, c] = ZERO
                continue
            for c in span:
                k, v = key[row, t, c], value[row, t, c]
                numerator, denominator, lead = _absorb(running, c, k, v, decay[c])
                past, present = _weights(lead + bonus[c])
                output[row, t, c] = (past * numerator + present * v) / (past * denominator + present)

        _copy(running, checkpoints[row, -1], span)
        for c in span:
            new_state[row, SCORE, c], correction = _fold_age(running, c, decay[c])
            new_state[row, NUMERATOR, c] = running[NUMERATOR, c] * correction
            new_state[row, DENOMINATOR, c] = running[DENOMINATOR, c] * correction


@kernel
def backward(
    first_lane: int, end_lane: int, mask: ndarray, reset: ndarray,
    decay: ndarray, bonus: ndarray, key: ndarray, value: ndarray,
    checkpoints: ndarray, grad_output: ndarray, grad_new_state: ndarray,
    grad_decay: ndarray, grad_bonus: ndarray, grad_key: ndarray, grad_value: ndarray, grad_state: ndarray,
) -> None:  # fmt: skip
    """Replay each chunk from its checkpoint, last chunk first, and walk back through its tokens.

    `grad_decay` and `grad_bonus` are (batch, channels), and start at zero.
    """
    _, time, channels = key.shape
    running = np.empty((4, channels), float32)
    # Field first: LLVM checks for overlap once for a whole chunk, and interleaved fields would send it to scalar code.
    history = np.empty((3, CHUNK, channels), float32)
    adjoint = np.empty((3, channels), float32)  # gradients of the running numerator, denominator and score
    for row in range(first_lane // channels, (end_lane - 1) // channels + 1):
        span = _channels_in_row(row, first_lane, end_lane, channels)
        _copy(checkpoints[row, -1], running, span)
        for c in span:
            _, correction = _fold_age(running, c, decay[c])
            adjoint[NUMERATOR, c] = grad_new_state[row, NUMERATOR, c] * correction
            adjoint[DENOMINATOR, c] = grad_new_state[row, DENOMINATOR, c] * correction
            adjoint[SCORE, c] = grad_new_state[row, SCORE, c]

        for chunk in range((time - 1) // CHUNK, -1, -1):
            start, stop = chunk * CHUNK, min(time, (chunk + 1) * CHUNK)
            _copy(checkpoints[row, chunk], running, span)
            for t in range(start, stop):
                if reset[row, t]:
                    _forget(running)
                if mask[row, t]:
                    for c in span:
                        before = _absorb(running, c, key[row, t, c], value[row, t, c], decay[c])
                        history[0, t - start, c], history[1, t - start, c], history[2, t - start, c] = before

            for t in range(stop - 1, start - 1, -1):
                if mask[row, t]:
                    _step_back(
                        span, adjoint, history, t - start, decay, bonus, value[row, t], grad_output[row, t],
                        grad_decay[row], grad_bonus[row], grad_key[row, t], grad_value[row, t],
                    )  # fmt: skip
                else:
                    for c in span:
                        grad_key[row, t, c] = grad_value[row, t, c] = ZERO
                if reset[row, t]:
                    adjoint[:] = ZERO

        _copy(adjoint, grad_state[row], span)


@inline
def _weights(lead: float32) -> tuple[float32, float32]:
    """Return the weights of the past and of a term whose score is higher by `lead`, scaled so that the larger is 1."""
    smaller = exp_of_negative(-abs(lead))
    return (smaller if lead > ZERO else ONE), (ONE if lead > ZERO else smaller)


@inline
def _absorb(running: ndarray, c: int, k: float32, v: float32, decay: float32) -> tuple[float32, float32, float32]:
    """Add a token to the state. Return the sums as they were, and the key's lead over their score."""
    numerator, denominator = running[NUMERATOR, c], running[DENOMINATOR, c]
    anchor, age = running[ANCHOR, c], running[AGE, c]
    lead = (k - anchor) - age * decay
    past, present = _weights(lead - decay)
    running[NUMERATOR, c] = past * numerator + present * v
    running[DENOMINATOR, c] = past * denominator + present
    running[ANCHOR, c] = k if lead - decay > ZERO else anchor
    running[AGE, c] = ZERO if lead - decay > ZERO else age + ONE
    return numerator, denominator, lead


@inline
def _step_back(
    span: range, adjoint: ndarray, history: ndarray, step: int, decay: ndarray, bonus: ndarray, value: ndarray,
    grad_output: ndarray, grad_decay: ndarray, grad_bonus: ndarray, grad_key: ndarray, grad_value: ndarray,
) -> None:  # fmt: skip
    """Give one token its gradients, and move the adjoint to before it."""
    for c in span:
        numerator, denominator, lead, v = history[0, step, c], history[1, step, c], history[2, step, c], value[c]
        grad_numerator, grad_denominator, grad_score = adjoint[NUMERATOR, c], adjoint[DENOMINATOR, c], adjoint[SCORE, c]

        past, present = _weights(lead + bonus[c])
        inverse = ONE / (past * denominator + present)
        y = (past * numerator + present * v) * inverse
        to_past, to_present = grad_output[c] * inverse * past, grad_output[c] * inverse * present
        # to_present * (v - y), in a form that does not cancel when the token has nearly all the weight
        to_bonus = to_present * past * (v * denominator - numerator) * inverse

        kept, added = _weights(lead - decay[c])
        anchors = lead - decay[c] > ZERO
        to_kept = kept * (grad_numerator * numerator + grad_denominator * denominator)
        to_added = added * (grad_numerator * v + grad_denominator)
        to_state_lead = -to_kept if anchors else to_added  # only the smaller weight moves, since the larger is 1
        # The next score is either this key, or this score plus the decay.
        to_anchor = grad_score if anchors else ZERO
        to_older = ZERO if anchors else grad_score

        grad_decay[c] += to_older - to_state_lead
        grad_bonus[c] += to_bonus
        grad_key[c] = to_anchor + (to_bonus + to_state_lead)
        grad_value[c] = to_present + added * grad_numerator
        adjoint[NUMERATOR, c] = kept * grad_numerator + to_past
        adjoint[DENOMINATOR, c] = kept * grad_denominator - to_past * y
        adjoint[SCORE, c] = to_older - (to_bonus + to_state_lead)


@inline
def _fold_age(running: ndarray, c: int, decay: float32) -> tuple[float32, float32]:
    """Return the score, and the factor by which the sums make up for its rounding."""
    decayed = running[AGE, c] * decay
    score = running[ANCHOR, c] + decayed
    correction = np.exp((running[ANCHOR, c] - score) + decayed)
    return score, (correction if 1 / DRIFT_LIMIT < running[DENOMINATOR, c] * correction < DRIFT_LIMIT else ONE)


@inline
def _forget(running: ndarray) -> None:
    running[:] = ZERO
    running[ANCHOR] = EMPTY_SCORE


@inline
def _channels_in_row(row: int, first_lane: int, end_lane: int, channels: int) -> range:
    """Return the row's channels among the lanes. Unsigned, since checks for negative indices stop vectorization."""
    return range(uint64(max(first_lane - row * channels, 0)), uint64(min(end_lane - row * channels, channels)))


@inline
def _copy(source: ndarray, target: ndarray, span: range) -> None:
    for field in range(len(source)):
        for c in span:
            target[field, c] = source[field, c]
