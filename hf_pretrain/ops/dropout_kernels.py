"""The numba loops of `dropout` and `bidirectional_attention`. All arrays are contiguous, and fp32 apart from seeds."""

import numba
import numpy as np
from numpy import float32, int32, ndarray, uint32

from hf_pretrain.ops.cpu_math import ZERO, exp_of_negative, inline, kernel
from hf_pretrain.ops.dropout import FIRST_FACTOR, SECOND_FACTOR, SHIFT


@kernel
def drop_rows(
    values: ndarray, output: ndarray, row_seeds: ndarray, column_seeds: ndarray, threshold: int, factor: float
) -> None:
    """Write `values * factor` to `output`, both (rows, columns), with zeros where dropped."""
    for row in range(len(values)):
        source, target, seed = values[row], output[row], row_seeds[row]
        for column in range(len(source)):
            scaled = source[column] * float32(factor)
            target[column] = scaled if _is_kept(seed, column_seeds[column], threshold) else ZERO


@kernel
def scores_to_weights(
    scores: ndarray, row_seeds: ndarray, column_seeds: ndarray, threshold: int, peaks: ndarray, totals: ndarray
) -> None:
    """Replace the scores with exp(score - the row's peak), or 0 where dropped. A row's total includes the dropped."""
    for row in range(len(scores)):
        line, seed = scores[row][: len(column_seeds)], row_seeds[row]
        peak, total = _largest(line), ZERO
        for column in range(len(line)):
            weight = exp_of_negative(line[column] - peak)
            total = _add_in_any_order(total, weight)
            line[column] = weight if _is_kept(seed, column_seeds[column], threshold) else ZERO
        peaks[row], totals[row] = peak, total


@kernel
def scores_to_gradients(
    scores: ndarray, grads: ndarray, row_seeds: ndarray, column_seeds: ndarray, threshold: int,
    peaks: ndarray, means: ndarray,
) -> None:  # fmt: skip
    """Replace the scores with `scores_to_weights`' weights, and `grads` of the weights with those of the scores."""
    for row in range(len(scores)):
        line, grad, seed, peak, mean = scores[row], grads[row], row_seeds[row], peaks[row], means[row]
        for column in range(len(column_seeds)):
            weight = exp_of_negative(line[column] - peak)
            kept = weight if _is_kept(seed, column_seeds[column], threshold) else ZERO
            grad[column] = kept * grad[column] - weight * mean
            line[column] = kept


@inline
def _is_kept(row_seed: int32, column_seed: int32, threshold: int) -> bool:
    """Compute `DropoutPattern.kept` for one element. numba widens every result, so casts keep it at 32 bits."""
    mixed = uint32(uint32(row_seed ^ column_seed) * uint32(FIRST_FACTOR))
    mixed = uint32(uint32(mixed ^ (mixed >> uint32(SHIFT))) * uint32(SECOND_FACTOR))
    return bool(mixed >= uint32(threshold))


@numba.njit(forceinline=True, fastmath={"reassoc"})
def _add_in_any_order(total: float32, term: float32) -> float32:
    return total + term


@inline
def _largest(line: ndarray) -> float32:
    """Return the maximum. It compares the bits as integers, since a loop over floats would not vectorize."""
    bits = line.view(np.int32)
    largest = _ordered(bits[0])
    for column in range(len(bits)):
        largest = max(largest, _ordered(bits[column]))
    return int32(_ordered(largest)).view(np.float32)


@inline
def _ordered(bits: int32) -> int32:
    """Convert a float's bits to an integer that sorts as the float does, or back."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))
