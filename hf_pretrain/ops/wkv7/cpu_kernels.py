"""RWKV-7's recurrence in numba. It runs one head at a time, whose state stays in the L1 cache.

Every pass is a sweep over a square matrix for each token, which updates it and multiplies it with two vectors. Each
holds the matrix so that those products add up whole rows, and none has to sum across a SIMD vector.

Arrays are contiguous fp32, and the head size is a multiple of `LANES`. The tokens' arrays are (batch, time, heads,
head size), and `tokens` is the range of the offsets in them at which the document's vectors for this head begin.
S is the state, G its gradient, and u = S alpha. In both matrices, i counts values and j counts keys.
"""

import numpy as np
from numpy import float32, ndarray

from hf_pretrain.ops.cpu_math import ONE, ZERO, inline, kernel
from hf_pretrain.ops.cpu_vectors import LANES, load, prefetch, splat, store, zeros

_SPAN = 32  # Tokens between the states that the replay keeps.
_AHEAD = 2  # Tokens to prefetch ahead. A head's vectors lie too far apart for the hardware to do it.
_NEGLIGIBLE = float32(1e-24)  # Anything larger cannot decay to a subnormal within a span.


@kernel
def forward(
    first_head: int, end_head: int, reset: ndarray,
    receptance: ndarray, decay: ndarray, key: ndarray, value: ndarray, alpha: ndarray, beta: ndarray,
    state: ndarray, start_state: ndarray, output: ndarray, new_state: ndarray, u: ndarray,
) -> None:  # fmt: skip
    """Fill in `output`, `new_state` and `u` for a range of heads, which are counted through the batch."""
    _, _, heads, size = key.shape
    transposed = np.empty((size, size), float32)
    for index in range(first_head, end_head):
        row, head = divmod(index, heads)
        bounds = _document_bounds(reset[row])
        for document in range(len(bounds) - 1):
            start, stop = bounds[document], bounds[document + 1]
            _copy((start_state[head] if reset[row, start] else state[row, head]).T, transposed)
            tokens = _offsets(key, row, head, start, stop)
            _advance(tokens, transposed, receptance, decay, key, value, alpha, beta, output, u)
        _copy(transposed.T, new_state[row, head])


@kernel
def backward(
    first_head: int, end_head: int, reset: ndarray,
    receptance: ndarray, decay: ndarray, key: ndarray, value: ndarray, alpha: ndarray, beta: ndarray,
    state: ndarray, start_state: ndarray, u: ndarray, grad_output: ndarray, grad_new_state: ndarray,
    grad_receptance: ndarray, grad_log_decay: ndarray, grad_key: ndarray, grad_value: ndarray, grad_alpha: ndarray,
    grad_beta: ndarray, grad_state: ndarray, grad_start_state: ndarray,
) -> None:  # fmt: skip
    """Fill in the gradients for a range of heads. Those of both states have a batch dimension, and start at zero."""
    _, time, heads, size = key.shape
    matrix, grad_u = np.empty((size, size), float32), np.empty((time, size), float32)
    kept_states = np.empty((-(-time // _SPAN) + 1, size, size), float32)
    nothing = np.zeros((size, size), float32)
    for index in range(first_head, end_head):
        row, head = divmod(index, heads)
        bounds = _document_bounds(reset[row])
        for document in range(len(bounds) - 1):
            start, stop = bounds[document], bounds[document + 1]
            tokens = _offsets(key, row, head, start, stop)
            grad_end = grad_new_state[row, head] if stop == time else nothing

            _copy(grad_end.T, matrix)
            _value_gradients(tokens, matrix, receptance, decay, key, alpha, beta, grad_output, grad_value, grad_u)
            _copy(start_state[head] if reset[row, start] else state[row, head], matrix)
            _replay(
                tokens, matrix, decay, key, value, beta, u, grad_output, grad_u,
                grad_receptance, grad_alpha, kept_states,
            )  # fmt: skip
            _copy(grad_end, matrix)
            _key_gradients(
                tokens, matrix, receptance, decay, key, value, alpha, beta, u, grad_output, grad_u,
                grad_receptance, grad_alpha, kept_states, grad_log_decay, grad_key, grad_beta,
            )  # fmt: skip
            grad_start = grad_start_state[row, head] if reset[row, start] else grad_state[row, head]
            for at in range(0, size * size, LANES):
                store(grad_start, at, load(grad_start, at) + load(matrix, at))


@kernel
def _advance(
    tokens: range, transposed: ndarray, receptance: ndarray, decay: ndarray, key: ndarray, value: ndarray,
    alpha: ndarray, beta: ndarray, output: ndarray, u: ndarray,
) -> None:  # fmt: skip
    """Take S, transposed, through the tokens. The sweep that forms a token's output also forms the next token's u."""
    size = len(transposed)
    for i in range(0, size, LANES):
        first_u = zeros()
        for j in range(size):
            first_u = first_u + load(transposed, j * size + i) * splat(alpha, tokens.start + j)
        store(u, tokens.start + i, first_u)

    for at in tokens:
        following = min(at + tokens.step, tokens.stop - tokens.step)
        for i in range(0, size, LANES):
            for array in (receptance, decay, key, value, alpha, beta, output, u):
                prefetch(array, at + _AHEAD * tokens.step + i)
            this_u, v, y, next_u = load(u, at + i), load(value, at + i), zeros(), zeros()
            for j in range(size):
                s = load(transposed, j * size + i) * splat(decay, at + j)
                s = s + this_u * splat(beta, at + j) + v * splat(key, at + j)
                store(transposed, j * size + i, s)
                y = y + s * splat(receptance, at + j)
                next_u = next_u + s * splat(alpha, following + j)
            store(output, at + i, y)
            if following != at:
                store(u, following + i, next_u)


@kernel
def _value_gradients(
    tokens: range, transposed: ndarray, receptance: ndarray, decay: ndarray, key: ndarray, alpha: ndarray,
    beta: ndarray, grad_output: ndarray, grad_value: ndarray, grad_u: ndarray,
) -> None:  # fmt: skip
    """Take G, transposed, back through the tokens, for the gradients of `value` and u.

    Stepping back over a token needs all of its `grad_u`, so that is left to the sweep of the token before.
    """
    size, last = len(transposed), len(tokens) - 1
    no_decay = np.full(size, ONE)
    for t in range(last, -1, -1):
        at = tokens.start + t * tokens.step
        later = at + tokens.step if t < last else at
        later_decay, decay_at = (decay.reshape(-1), later) if t < last else (no_decay, 0)
        for i in range(0, size, LANES):
            for array in (receptance, decay, key, alpha, beta, grad_output, grad_value):
                prefetch(array, at - _AHEAD * tokens.step + i)
            later_du = load(grad_u, (t + 1) * size + i) if t < last else zeros()
            dy, dv, du = load(grad_output, at + i), zeros(), zeros()
            for j in range(size):
                g = load(transposed, j * size + i) * splat(later_decay, decay_at + j)
                g = g + later_du * splat(alpha, later + j) + dy * splat(receptance, at + j)
                store(transposed, j * size + i, g)
                dv = dv + g * splat(key, at + j)
                du = du + g * splat(beta, at + j)
            store(grad_value, at + i, dv)
            store(grad_u, t * size + i, du)
        if t % _SPAN == 0:
            _flush_negligible(transposed)


@kernel
def _replay(
    tokens: range, state: ndarray, decay: ndarray, key: ndarray, value: ndarray, beta: ndarray, u: ndarray,
    grad_output: ndarray, grad_u: ndarray, grad_receptance: ndarray, grad_alpha: ndarray, kept_states: ndarray,
) -> None:  # fmt: skip
    """Take S through the tokens again, for the gradients of the two vectors that read it. Keep it at each span's ends.

    Undoing the steps from the last state instead would divide by the decay, and amplify rounding errors without bound.
    """
    size = len(state)
    for t, at in enumerate(tokens):
        if t % _SPAN == 0:
            _copy(state, kept_states[t // _SPAN])
        for j in range(0, size, LANES):
            for array in (decay, key, value, beta, u, grad_output, grad_receptance, grad_alpha):
                prefetch(array, at + _AHEAD * tokens.step + j)
            w, k, b, dr, da = load(decay, at + j), load(key, at + j), load(beta, at + j), zeros(), zeros()
            for i in range(size):
                s = load(state, i * size + j)
                da = da + s * splat(grad_u, t * size + i)
                s = s * w + splat(u, at + i) * b + splat(value, at + i) * k
                store(state, i * size + j, s)
                dr = dr + s * splat(grad_output, at + i)
            store(grad_receptance, at + j, dr)
            store(grad_alpha, at + j, da)
    _copy(state, kept_states[-1])


@kernel
def _key_gradients(
    tokens: range, adjoint: ndarray, receptance: ndarray, decay: ndarray, key: ndarray, value: ndarray, alpha: ndarray,
    beta: ndarray, u: ndarray, grad_output: ndarray, grad_u: ndarray, grad_receptance: ndarray, grad_alpha: ndarray,
    kept_states: ndarray, grad_log_decay: ndarray, grad_key: ndarray, grad_beta: ndarray,
) -> None:  # fmt: skip
    """Take G back through the tokens, for the gradients of `key`, `beta` and the log decay.

    The last is a sum of G * S over the values, but needs no S: from token to token, that sum changes by each vector
    times its own gradient. It is taken afresh from each kept state, so that rounding errors cannot build up.
    """
    size = len(adjoint)
    overlap = np.empty(size, float32)
    _sum_products(adjoint, kept_states[-1], overlap)
    for t in range(len(tokens) - 1, -1, -1):
        at = tokens.start + t * tokens.step
        for j in range(0, size, LANES):
            for array in (receptance, decay, key, value, alpha, beta, u, grad_output, grad_receptance, grad_alpha):
                prefetch(array, at - _AHEAD * tokens.step + j)
            r, w, a, dk, db = load(receptance, at + j), load(decay, at + j), load(alpha, at + j), zeros(), zeros()
            for i in range(size):
                g = load(adjoint, i * size + j) + splat(grad_output, at + i) * r
                dk = dk + g * splat(value, at + i)
                db = db + g * splat(u, at + i)
                store(adjoint, i * size + j, g * w + splat(grad_u, t * size + i) * a)
            store(grad_key, at + j, dk)
            store(grad_beta, at + j, db)
            change = r * load(grad_receptance, at + j) - load(key, at + j) * dk - load(beta, at + j) * db
            dw = load(overlap, j) + change
            store(grad_log_decay, at + j, dw)
            store(overlap, j, dw + a * load(grad_alpha, at + j))
        if t % _SPAN == 0:
            _flush_negligible(adjoint)
            _sum_products(adjoint, kept_states[t // _SPAN], overlap)
            for j in range(0, size, LANES):
                store(grad_log_decay, at + j, load(overlap, j) - load(alpha, at + j) * load(grad_alpha, at + j))


@inline
def _sum_products(left: ndarray, right: ndarray, sums: ndarray) -> None:
    """Write the column sums of `left * right` to `sums`."""
    size = len(sums)
    for j in range(0, size, LANES):
        total = zeros()
        for i in range(size):
            total = total + load(left, i * size + j) * load(right, i * size + j)
        store(sums, j, total)


@inline
def _flush_negligible(adjoint: ndarray) -> None:
    """Over tokens that have no loss, G only decays. It would end up in subnormals, which are slow, and stay there."""
    for i in range(len(adjoint)):
        for j in range(len(adjoint)):
            adjoint[i, j] = ZERO if abs(adjoint[i, j]) < _NEGLIGIBLE else adjoint[i, j]


@inline
def _copy(source: ndarray, target: ndarray) -> None:
    """Do `target[:] = source`, which numba takes seconds to compile."""
    for i in range(len(source)):
        for j in range(len(source)):
            target[i, j] = source[i, j]


@inline
def _document_bounds(reset: ndarray) -> list[int]:
    return [t for t in range(len(reset) + 1) if t == 0 or t == len(reset) or reset[t]]


@inline
def _offsets(key: ndarray, row: int, head: int, start: int, stop: int) -> range:
    _, time, heads, size = key.shape
    first = (row * time * heads + head) * size
    return range(first + start * heads * size, first + stop * heads * size, heads * size)
