"""RWKV-7's steps on each head, in numba. A call covers the tokens from `start` to `stop`.

Activations are contiguous fp32 arrays of (batch * time, heads, head size), and `weights` is a stack of (heads, head
size). A backward kernel recomputes what it needs. It adds the weights' gradients to `sums`, which starts at zero and
has such a stack for each `TOKENS_PER_SUM` tokens. Each loop writes one array, since LLVM vectorizes only a loop whose
arrays it can cheaply check for overlap.
"""

from numpy import empty, float32, ndarray, sqrt

from hf_pretrain.models.plain_rwkv7_heads import SMALLEST_NORM
from hf_pretrain.ops.cpu_math import ONE, ZERO, dot, inline, kernel, reordering
from hf_pretrain.ops.rwkv_elementwise import TOKENS_PER_SUM

_SMALLEST_NORM = float32(SMALLEST_NORM)


@reordering
def _sum(x: ndarray) -> float32:
    total = ZERO
    for n in range(len(x)):
        total += x[n]
    return total


@inline
def _multiply(x: ndarray, y: ndarray, product: ndarray) -> None:
    for n in range(len(x)):
        product[n] = x[n] * y[n]


@inline
def _standardize(x: ndarray, eps: float, result: ndarray) -> float32:
    """Write `x` with mean 0 and variance 1, and return the factor that scaled it."""
    mean = _sum(x) / float32(len(x))
    for n in range(len(x)):
        result[n] = x[n] - mean
    scale = ONE / sqrt(dot(result, result) / float32(len(x)) + float32(eps))
    for n in range(len(x)):
        result[n] *= scale
    return scale


@kernel
def split_key_forward(
    start: int, stop: int, key: ndarray, rate: ndarray, weights: ndarray,
    written: ndarray, alpha: ndarray, beta: ndarray,
) -> None:  # fmt: skip
    _, heads, size = key.shape
    removal = empty(size, float32)
    for t in range(start, stop):
        for h in range(heads):
            _multiply(key[t, h], weights[0, h], removal)
            scale = ONE / max(sqrt(dot(removal, removal)), _SMALLEST_NORM)
            for n in range(size):
                written[t, h, n] = key[t, h, n] * (ONE + (rate[t, h, n] - ONE) * weights[1, h, n])
            for n in range(size):
                alpha[t, h, n] = -scale * removal[n]
            for n in range(size):
                beta[t, h, n] = scale * removal[n] * rate[t, h, n]


@kernel
def split_key_backward(
    start: int, stop: int, key: ndarray, rate: ndarray, weights: ndarray,
    grad_written: ndarray, grad_alpha: ndarray, grad_beta: ndarray,
    grad_key: ndarray, grad_rate: ndarray, sums: ndarray,
) -> None:  # fmt: skip
    _, heads, size = key.shape
    removal, grad = empty(size, float32), empty(size, float32)
    for t in range(start, stop):
        row = t // TOKENS_PER_SUM * len(weights)
        for h in range(heads):
            _multiply(key[t, h], weights[0, h], removal)
            norm = sqrt(dot(removal, removal))
            scale = ONE / max(norm, _SMALLEST_NORM)
            for n in range(size):
                removal[n] *= scale
            for n in range(size):
                grad[n] = grad_beta[t, h, n] * rate[t, h, n] - grad_alpha[t, h, n]
            along = ZERO if norm < _SMALLEST_NORM else dot(grad, removal)
            for n in range(size):
                grad[n] = scale * (grad[n] - along * removal[n])  # Now that of the vector before it was normalized.

            for n in range(size):
                factor = ONE + (rate[t, h, n] - ONE) * weights[1, h, n]
                grad_key[t, h, n] = grad_written[t, h, n] * factor + grad[n] * weights[0, h, n]
            for n in range(size):
                through_key = grad_written[t, h, n] * key[t, h, n] * weights[1, h, n]
                grad_rate[t, h, n] = through_key + grad_beta[t, h, n] * removal[n]
            for n in range(size):
                sums[row, h, n] += grad[n] * key[t, h, n]
            for n in range(size):
                sums[row + 1, h, n] += grad_written[t, h, n] * key[t, h, n] * (rate[t, h, n] - ONE)


@kernel
def read_out_forward(
    start: int, stop: int, output: ndarray, receptance: ndarray, key: ndarray, value: ndarray, gate: ndarray,
    weights: ndarray, result: ndarray, eps: float,
) -> None:  # fmt: skip
    _, heads, size = key.shape
    normal, pairs = empty(size, float32), empty(size, float32)
    for t in range(start, stop):
        for h in range(heads):
            _standardize(output[t, h], eps, normal)
            _multiply(receptance[t, h], key[t, h], pairs)
            match = dot(pairs, weights[2, h])
            for n in range(size):
                ungated = normal[n] * weights[0, h, n] + weights[1, h, n] + match * value[t, h, n]
                result[t, h, n] = ungated * gate[t, h, n]


@kernel
def read_out_backward(
    start: int, stop: int, output: ndarray, receptance: ndarray, key: ndarray, value: ndarray, gate: ndarray,
    weights: ndarray, grad_result: ndarray, grad_output: ndarray, grad_receptance: ndarray, grad_key: ndarray,
    grad_value: ndarray, grad_gate: ndarray, sums: ndarray, eps: float,
) -> None:  # fmt: skip
    _, heads, size = key.shape
    normal, pairs, grad = empty(size, float32), empty(size, float32), empty(size, float32)
    for t in range(start, stop):
        row = t // TOKENS_PER_SUM * len(weights)
        for h in range(heads):
            scale = _standardize(output[t, h], eps, normal)
            _multiply(receptance[t, h], key[t, h], pairs)
            match = dot(pairs, weights[2, h])
            for n in range(size):
                ungated = normal[n] * weights[0, h, n] + weights[1, h, n] + match * value[t, h, n]
                grad_gate[t, h, n] = ungated * grad_result[t, h, n]

            _multiply(grad_result[t, h], gate[t, h], grad)
            grad_match = dot(grad, value[t, h])
            for n in range(size):
                grad_value[t, h, n] = match * grad[n]
            for n in range(size):
                grad_receptance[t, h, n] = grad_match * key[t, h, n] * weights[2, h, n]
            for n in range(size):
                grad_key[t, h, n] = grad_match * receptance[t, h, n] * weights[2, h, n]
            for n in range(size):
                sums[row, h, n] += grad[n] * normal[n]
            for n in range(size):
                sums[row + 1, h, n] += grad[n]
            for n in range(size):
                sums[row + 2, h, n] += grad_match * pairs[n]

            for n in range(size):
                grad[n] *= weights[0, h, n]
            mean, along = _sum(grad) / float32(size), dot(grad, normal) / float32(size)
            for n in range(size):
                grad_output[t, h, n] = scale * (grad[n] - mean - along * normal[n])
