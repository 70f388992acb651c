"""The public `wkv7`: check the arguments, then pick a back end."""

from torch import Tensor

from hf_pretrain.errors import InputError
from hf_pretrain.models.plain_wkv7 import chunked_wkv7, plain_wkv7
from hf_pretrain.ops.checks import check_backend, check_tensors

BACKENDS = ("auto", "reference", "chunked")


def wkv7(
    receptance: Tensor,
    log_decay: Tensor,
    key: Tensor,
    value: Tensor,
    alpha: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    start_state: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Compute RWKV-7's attention. Each head keeps a matrix S, and each token updates it and then reads it:

        S <- S diag(exp(log_decay)) + (S alpha) beta^T + value key^T        output = S receptance

    Args:
        receptance, log_decay, key, value, alpha, beta: (batch, time, heads, head size). `log_decay` is in [-1, 0].
            In RWKV-7, `alpha` is minus a unit vector, and `beta` is that vector times a rate in (0, 1).
        state: (batch, heads, head size, head size), indexed (value, key), to continue from. It is not modified.
        mask: (batch, time) booleans, false for padding, which outputs 0 and leaves the state as it is.
        reset: (batch, time) booleans, true to return to `start_state` before a token, even a padded one.
        start_state: (heads, head size, head size), where documents start, and `state`'s default. Zero if not given.
        backend: "auto", "reference" or "chunked".

    Returns:
        The output, shaped and typed like `value`, and the new state, in fp32.
    """
    if key.dim() != 4:
        raise InputError(f"wkv7: key must be (batch, time, heads, head size), but its shape is {tuple(key.shape)}.")
    batch, time, heads, size = key.shape
    vectors = {"receptance": receptance, "log_decay": log_decay, "value": value, "alpha": alpha, "beta": beta}
    states = {"state": (state, (batch, heads, size, size)), "start_state": (start_state, (heads, size, size))}
    flags = {"mask": (mask, (batch, time)), "reset": (reset, (batch, time))}
    check_tensors("wkv7", key, {**{name: (x, key.shape) for name, x in vectors.items()}, **states, **flags})

    check_backend("wkv7", backend, BACKENDS)
    plain = plain_wkv7 if backend == "reference" else chunked_wkv7
    return plain(receptance, log_decay, key, value, alpha, beta, state, mask=mask, reset=reset, start_state=start_state)
