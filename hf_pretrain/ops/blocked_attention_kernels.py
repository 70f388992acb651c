"""The numba loops of `blocked_attention`, for one head of one sequence.

The matmuls are written out here. A library would pack the same keys and values again for every block of queries, and
each call would need the GIL. Queries, keys, values and their gradients are contiguous fp32 (tokens, heads, head size).
"""

import numpy as np
from numpy import float32, ndarray

from hf_pretrain.ops.cpu_math import ONE, dot, inline, kernel
from hf_pretrain.ops.cpu_vectors import LANES, load, splat, store, zeros
from hf_pretrain.ops.dropout_kernels import scores_to_gradients, scores_to_weights

_TILE = 6  # Rows of a product that stay in registers: twelve of AVX2's sixteen.
_BLOCK = 96  # Queries whose scores exist at once. It is a multiple of `_TILE`.


@kernel
def attend(
    query: ndarray, key: ndarray, value: ndarray, head: int, scale: float, row_seeds: ndarray, column_seeds: ndarray,
    threshold: int, gain: float, output: ndarray, peaks: ndarray, totals: ndarray,
) -> None:  # fmt: skip
    """Write the head's `output`, times `gain`, and each query's largest score and softmax denominator."""
    keys_across, values = _panels_across(key, head, float32(scale)), _panels(value, head)
    scores, weighted = _scores_block(len(key)), _product(_BLOCK, value.shape[2])
    queries = np.zeros((_BLOCK, query.shape[2]), float32)
    for start in range(0, len(query), _BLOCK):
        rows = slice(start, start + _BLOCK)
        count = _gather(query[rows], head, queries)
        _multiply(queries, count, query.shape[2], keys_across, scores, False)
        scores_to_weights(scores[:count], row_seeds[rows], column_seeds, threshold, peaks[rows], totals[rows])
        _multiply(scores, count, len(key), values, weighted, False)
        for row in range(count):
            _scale(weighted[row], float32(gain) / totals[start + row], output[start + row, head])


@kernel
def attend_backward(
    query: ndarray, key: ndarray, value: ndarray, head: int, scale: float, row_seeds: ndarray, column_seeds: ndarray,
    threshold: int, gain: float, output: ndarray, peaks: ndarray, totals: ndarray,
    grad_output: ndarray, grad_query: ndarray, grad_key: ndarray, grad_value: ndarray,
) -> None:  # fmt: skip
    """Write the head's three gradients, given `attend`'s arguments and results."""
    keys_across, values_across = _panels_across(key, head, float32(scale)), _panels_across(value, head, ONE)
    keys, size, value_size = _panels(key, head), key.shape[2], value.shape[2]
    scores, grad_scores = _scores_block(len(key)), _scores_block(len(key))
    queries, grads = np.zeros((_BLOCK, size), float32), np.zeros((_BLOCK, value_size), float32)
    grad_queries, grad_keys = _product(_BLOCK, size), _product(len(key), size)
    grad_values = _product(len(key), value_size)
    means = np.empty(_BLOCK, float32)
    for start in range(0, len(query), _BLOCK):
        rows = slice(start, start + _BLOCK)
        count = _gather(query[rows], head, queries)
        for row in range(count):  # Dividing these by the softmax's denominator saves a division for each score.
            grad, total = grad_output[start + row, head], totals[start + row]
            means[row] = dot(grad, output[start + row, head]) / total
            _scale(grad, float32(gain) / total, grads[row])
        _multiply(queries, count, size, keys_across, scores, False)
        _multiply(grads, count, value_size, values_across, grad_scores, False)
        scores_to_gradients(scores[:count], grad_scores, row_seeds[rows], column_seeds, threshold, peaks[rows], means)
        _multiply(scores, len(key), count, _panels(grads.reshape(_BLOCK, 1, -1), 0), grad_values, True)
        _multiply(grad_scores, len(key), count, _panels(query[rows], head), grad_keys, True)
        _multiply(grad_scores, count, len(key), keys, grad_queries, False)
        for row in range(count):
            _scale(grad_queries[row], float32(scale), grad_query[start + row, head])
    for row in range(len(key)):
        _scale(grad_keys[row], float32(scale), grad_key[row, head])
        _scale(grad_values[row], ONE, grad_value[row, head])


@kernel
def _multiply(left: ndarray, rows: int, inner: int, panels: ndarray, out: ndarray, transposed: bool) -> None:
    """Write the first `rows` of `left @ panels` to `out`. If `transposed`, add those of `left.T @ panels` to it.

    It works on whole tiles, so `left` and `out` need room for a multiple of `_TILE` rows.
    """
    down, along = (1, left.shape[1]) if transposed else (left.shape[1], 1)
    width = out.shape[1]
    for index in range(len(panels)):
        panel = panels[index]
        for row in range(0, rows, _TILE):
            a = b = c = d = e = f = zeros()
            for step in range(inner):
                right, at = load(panel, step * LANES), row * down + step * along
                a = a + splat(left, at) * right
                b = b + splat(left, at + down) * right
                c = c + splat(left, at + 2 * down) * right
                d = d + splat(left, at + 3 * down) * right
                e = e + splat(left, at + 4 * down) * right
                f = f + splat(left, at + 5 * down) * right
            at = row * width + index * LANES
            for sums in a, b, c, d, e, f:
                store(out, at, load(out, at) + sums if transposed else sums)
                at += width


@kernel
def _panels(states: ndarray, head: int) -> ndarray:
    """Return a head's (tokens, head size) as a right factor: panels of (tokens, 16), padded with zeros."""
    size = states.shape[2]
    panels = np.zeros((-(-size // LANES), len(states), LANES), float32)
    for token in range(len(states)):
        for index in range(size // LANES):
            store(panels[index], token * LANES, load(states[token, head], index * LANES))
        for column in range(size - size % LANES, size):
            panels[-1, token, column % LANES] = states[token, head, column]
    return panels


@kernel
def _panels_across(states: ndarray, head: int, factor: float32) -> ndarray:
    """Return `factor` times a head's (head size, tokens) as a right factor: panels of (head size, 16)."""
    panels = np.zeros((-(-len(states) // LANES), states.shape[2], LANES), float32)
    for token in range(len(states)):
        panel, lane, state = panels[token // LANES], token % LANES, states[token, head]
        for column in range(len(state)):
            panel[column, lane] = factor * state[column]
    return panels


@inline
def _scores_block(keys: int) -> ndarray:
    """Return room for a block's scores. A row is an odd number of cache lines, or a column's would evict each other."""
    return np.zeros((_BLOCK, (-(-(keys + _TILE) // LANES) | 1) * LANES), float32)


@inline
def _product(rows: int, columns: int) -> ndarray:
    """Return zeros for `_multiply` to write to, with room for whole tiles."""
    return np.zeros((rows + _TILE, -(-columns // LANES) * LANES), float32)


@inline
def _gather(states: ndarray, head: int, out: ndarray) -> int:
    """Copy a head's states to the first rows of `out`, and return their number."""
    for token in range(len(states)):
        _scale(states[token, head], ONE, out[token])
    return len(states)


@inline
def _scale(values: ndarray, factor: float32, out: ndarray) -> None:
    for column in range(len(out)):
        out[column] = factor * values[column]
