"""RWKV-7's recurrence in plain PyTorch, for any device: token by token, and in chunks.

Each head has a square state S, indexed (value, key). With column vectors, a token does

    u = S alpha        S <- S diag(exp(log_decay)) + u beta^T + value key^T        output = S receptance

`hf_pretrain.ops.wkv7` documents the arguments, which both functions here share.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.utils.generic import maybe_autocast

# The chunked form divides by a chunk's whole decay. At RWKV-7's strongest, that is a factor of 7e16, well within fp32.
CHUNK = 64


def plain_wkv7(
    receptance: Tensor, log_decay: Tensor, key: Tensor, value: Tensor, alpha: Tensor, beta: Tensor,
    state: Tensor | None = None,
    *, mask: Tensor | None = None, reset: Tensor | None = None, start_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Run the recurrence one token at a time. Return the output, typed like `value`, and the new state."""
    tokens = zero_padding(mask, receptance, log_decay, key, value, alpha, beta)
    dtype = state_dtype(*tokens)
    state, start_state = default_states(state, start_state, key, dtype)

    outputs = []
    for t, (r, log_w, k, v, a, b) in enumerate(zip(*(x.to(dtype).unsqueeze(3).unbind(1) for x in tokens), strict=True)):
        if reset is not None:
            state = start_state.where(reset[:, t, None, None, None], state)
        # No matmuls, which autocast and TF32 would round.
        u = (state * a).sum(-1, keepdim=True)
        state = state * log_w.exp() + u * b + v.mT * k
        outputs.append((state * r).sum(-1))
    return (torch.stack(outputs, 1).to(value.dtype), state) if outputs else (value.clone(), state.clone())


def chunked_wkv7(
    receptance: Tensor, log_decay: Tensor, key: Tensor, value: Tensor, alpha: Tensor, beta: Tensor,
    state: Tensor | None = None,
    *, mask: Tensor | None = None, reset: Tensor | None = None, start_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Compute what `plain_wkv7` does with matmuls, of which only one for each chunk waits for the chunk before."""
    vectors, time = (receptance, log_decay, key, value, alpha, beta), key.shape[1]
    if time <= 1:
        return plain_wkv7(*vectors, state, mask=mask, reset=reset, start_state=start_state)
    tokens = zero_padding(mask, *vectors)
    dtype = state_dtype(*tokens)
    state, _ = default_states(state, start_state, key, dtype)
    size = min(CHUNK, time)

    def split(x: Tensor) -> Tensor:
        """(batch, time, heads, n) to (chunks, batch, heads, size, n). The last chunk is filled with padding."""
        return F.pad(x, (0, 0, 0, 0, 0, -time % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()

    floats = [split(x.to(dtype)) for x in tokens] + [state] + ([] if start_state is None else [start_state.to(dtype)])
    run = _ChunksOutsideAutocast.apply if torch.compiler.is_compiling() else _run_chunks
    with maybe_autocast(key.device.type, enabled=False):
        output, state = run(None if reset is None else split(reset[..., None, None]), *floats)
    return output.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :time].to(value.dtype).contiguous(), state


class _ChunksOutsideAutocast(torch.autograd.Function):
    """`_run_chunks` for `torch.compile`, which would trace its backward pass under autocast, and overflow fp16."""

    @staticmethod
    def forward(ctx: Any, reset: Tensor | None, *floats: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(reset, *floats)
        return _run_chunks(reset, *floats)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        reset, *floats = ctx.saved_tensors
        with torch.autocast(gradients[0].device.type, enabled=False):
            return None, *torch.func.vjp(lambda *inputs: _run_chunks(reset, *inputs), *floats)[1](gradients)


def _run_chunks(
    reset: Tensor | None, r: Tensor, log_w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor,
    state: Tensor, start_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Run the recurrence on tokens of shape (chunks, batch, heads, size, head size), each a row of its chunk."""
    size, head_size = k.shape[-2:]
    position = torch.arange(size, device=k.device)[:, None]
    sees = position >= position.mT
    decayed = log_w.cumsum(-2)
    if reset is not None:
        document = reset.cumsum(-2)  # 0 continues the previous chunk's
        sees = sees & (document == document.mT)
        first_token = (position * reset).cummax(-2).values
        decayed = decayed - (decayed - log_w).gather(-2, first_token.expand_as(decayed))
    sees_earlier = sees & (position > position.mT)

    # With the decay since the document's start folded in, the effect of one token on a later one is a dot product.
    decay, growth = decayed.exp(), (-decayed).exp()
    r, a, k, b = r * decay, a * (decayed - log_w).exp(), k * growth, b * growth
    output = (r @ k.mT).where(sees, 0) @ v
    u = (a @ k.mT).where(sees_earlier, 0) @ v
    r_b, a_b = (r @ b.mT).where(sees, 0), (a @ b.mT).where(sees_earlier, 0)

    kept = torch.eye(head_size, dtype=k.dtype, device=k.device)
    restarted: Tensor | float = 0.0
    if reset is not None:
        # Only a chunk's first document reads the incoming state, and only its last writes the outgoing one.
        is_first, is_last = document == 0, document == document[..., -1:, :]
        unbroken = is_first[..., -1:, :]
        if start_state is not None:
            output = output + r.where(~is_first, 0) @ start_state.mT
            u = u + a.where(~is_first, 0) @ start_state.mT
            restarted = start_state.where(~unbroken, 0)
        r, a, k, b = r.where(is_first, 0), a.where(is_first, 0), k.where(is_last, 0), b.where(is_last, 0)
        kept = kept * unbroken

    # Each u depends on the earlier ones. Solve by substitution: a product of powers of a_b explodes if a key repeats.
    solved = torch.linalg.solve_triangular(-a_b, torch.cat([a, u], -1), upper=False, unitriangular=True)
    u_from_state, u = solved.chunk(2, -1)
    transitions = (kept + u_from_state.mT @ b) * decay[..., -1:, :]
    writes = (restarted + u.mT @ b + v.mT @ k) * decay[..., -1:, :]

    states = []
    for transition, written in zip(transitions.unbind(), writes.unbind(), strict=True):
        states.append(state)
        state = state @ transition + written
    incoming = torch.stack(states).mT
    return output + r @ incoming + r_b @ (u + u_from_state @ incoming), state


def zero_padding(mask: Tensor | None, *tokens: Tensor) -> list[Tensor]:
    """Zero the padded tokens' vectors. Such a token outputs 0 and leaves the state as it is."""
    return [x if mask is None else x.where(mask[..., None, None], 0) for x in tokens]


def state_dtype(*tokens: Tensor) -> torch.dtype:
    """Return fp32, or fp64 if any of `tokens` is."""
    return torch.float64 if any(x.dtype == torch.float64 for x in tokens) else torch.float32


def default_states(
    state: Tensor | None, start_state: Tensor | None, key: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return both states in `dtype`. `start_state` defaults to zeros, and `state` to `start_state` in every row."""
    batch, _, heads, head_size = key.shape
    if start_state is None:
        start_state = key.new_zeros(heads, head_size, head_size, dtype=dtype)
    start_state = start_state.to(dtype)
    return start_state.expand(batch, -1, -1, -1) if state is None else state.to(dtype), start_state
