"""RWKV's token mix and squared ReLU in numba. A call covers the tokens from `start` to `stop`.

Activations are contiguous fp32 arrays of (batch * time, channels). `carried` holds the token before each row's first.
"""

from numpy import float32, ndarray, sqrt

from hf_pretrain.ops.cpu_math import ONE, ZERO, kernel

_TWO = float32(2)


@kernel
def mix_forward(
    start: int, stop: int, hidden: ndarray, carried: ndarray, reset: ndarray, mix: ndarray, output: ndarray
) -> None:
    """Blend each token with the one before it by `mix` (channels,). Where `reset` is true, that one counts as 0."""
    time = len(hidden) // len(carried)
    for t in range(start, stop):
        previous, alone = hidden[t - 1] if t % time else carried[t // time], reset[t]
        for c in range(len(mix)):
            before = ZERO if alone else previous[c]
            output[t, c] = before + mix[c] * (hidden[t, c] - before)


@kernel
def mix_backward(
    start: int, stop: int, hidden: ndarray, carried: ndarray, reset: ndarray, mix: ndarray,
    grad: ndarray, grad_hidden: ndarray, grad_mix: ndarray, tokens_per_sum: int,
) -> None:  # fmt: skip
    """Write `grad_hidden`, and add to `grad_mix`, which starts at zero and has a row per `tokens_per_sum` tokens."""
    time = len(hidden) // len(carried)
    for t in range(start, stop):
        previous, alone = hidden[t - 1] if t % time else carried[t // time], reset[t]
        total = grad_mix[t // tokens_per_sum]
        for c in range(len(mix)):
            total[c] += grad[t, c] * (hidden[t, c] - (ZERO if alone else previous[c]))
        if (t + 1) % time and not reset[t + 1]:
            for c in range(len(mix)):
                grad_hidden[t, c] = mix[c] * grad[t, c] + (ONE - mix[c]) * grad[t + 1, c]
        else:
            for c in range(len(mix)):
                grad_hidden[t, c] = mix[c] * grad[t, c]


@kernel
def squared_relu_forward(start: int, stop: int, values: ndarray, output: ndarray) -> None:
    for t in range(start, stop):
        for c in range(values.shape[1]):
            output[t, c] = ZERO if values[t, c] < ZERO else values[t, c] * values[t, c]


@kernel
def squared_relu_backward(start: int, stop: int, output: ndarray, grad: ndarray, grad_values: ndarray) -> None:
    """Write the input's gradient. It needs only the output, whose root is the ReLU of the input."""
    for t in range(start, stop):
        for c in range(output.shape[1]):
            grad_values[t, c] = _TWO * sqrt(output[t, c]) * grad[t, c]
