"""What a trainer asks of an engine that generates for it, and the correction for that engine's probabilities."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from hf_pretrain.errors import InputError, check_range
from hf_pretrain.ops.devices import host_copy, upload
from hf_pretrain.trainers.base.checks import context_length, learns_positions
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.samplers.forward import SamplingModel

_LARGEST_WEIGHT = 3.0


class Request(NamedTuple):
    """A prompt to complete once."""

    ids: list[int]
    seed: int | tuple[int, ...]
    """Entropy for `numpy.random.default_rng`. It is this completion's own, whatever the batch or the process."""


class Completion(NamedTuple):
    """The tokens that follow a prompt, including the end token if one was sampled."""

    ids: list[int]
    logprobs: list[float]
    """One for each token: at the sampling temperature, and before `top_k` and `top_p` cut the distribution."""


@runtime_checkable
class Sampler(Protocol):
    """An engine that completes prompts. Each process has its own, and calls it with autocast on and gradients off."""

    def load_weights(self, model: nn.Module) -> None:
        """Take the policy's current weights. This is called before each `sample`, on all processes together."""

    def sample(self, requests: Sequence[Request], distribution: Distribution) -> list[Completion]:
        """Return a completion for each request, in order, of 1 to `distribution.max_new_tokens` tokens."""


def check_requests(requests: Sequence[Request], distribution: Distribution, model: SamplingModel) -> None:
    """Raise an `InputError` for requests that the model cannot complete. On a GPU some would trip a fatal assert."""
    check_range("max_new_tokens", distribution.max_new_tokens, int, at_least=1)
    check_range("temperature", distribution.temperature, float, at_least=0)
    check_range("top_k", distribution.top_k, int, at_least=0)
    check_range("top_p", distribution.top_p, float, at_least=0, at_most=1)
    vocab_size, context = model.vocab_size, context_length(model.base) if learns_positions(model.base) else None
    for token in distribution.end_tokens:
        check_range("Each of end_tokens", token, int, at_least=0, at_most=vocab_size - 1)
    for index, request in enumerate(requests):
        if not len(request.ids):
            raise InputError(f"Request {index} has no tokens. Start an empty prompt with the tokenizer's BOS.")
        if min(request.ids) < 0 or max(request.ids) >= vocab_size:
            raise InputError(f"Request {index} has an id outside 0 to {vocab_size - 1}. Use the model's own tokenizer.")
        if context and len(request.ids) + distribution.max_new_tokens > context:
            raise InputError(
                f"Request {index} has {len(request.ids)} tokens, and the model's context is {context}. Shorten it, or "
                f"lower max_new_tokens from {distribution.max_new_tokens}."
            )


@torch.no_grad()
def engine_weights(logprobs: Tensor, engine_logprobs: Tensor, lengths: Tensor) -> Tensor:
    """Return each completion's importance weight: its probability under the policy over that under the engine.

    A weight above 3 becomes 0, since one such completion could outweigh the rest of its batch.

    Args:
        logprobs: (tokens,), the policy's when it sampled, of all completions in turn. `engine_logprobs` likewise.
        lengths: (completions,).
    """
    ends = upload(host_copy(lengths).cumsum(0) - 1, logprobs.device)
    # In fp64, the running sum is as exact at the last completion as at the first.
    running = (logprobs - engine_logprobs).cumsum(0, dtype=torch.float32 if logprobs.is_mps else torch.float64)[ends]
    log_weights = running.diff(prepend=running.new_zeros(1)).to(logprobs.dtype)
    return log_weights.exp().masked_fill(log_weights > math.log(_LARGEST_WEIGHT), 0)
