"""Samples through another engine, and checks what it returns."""

from collections.abc import Sequence

import torch

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.errors import InputError
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.policy import Policy
from hf_pretrain.trainers.rl.samplers.interface import Completion, Request, Sampler
from hf_pretrain.trainers.rl.samplers.loop import HasEnded, Response


def external_responses(
    sampler: Sampler,
    policy: Policy,
    requests: Sequence[Request],
    distribution: Distribution,
    has_ended: HasEnded,
    processes: ProcessGroup,
) -> list[Response]:
    """Give the engine the current weights, and return its completions, each cut after its end token or stop string."""
    name = type(sampler).__name__
    vocab_size = min(policy.vocab_size, distribution.vocab_size or policy.vocab_size)

    def respond() -> list[Response]:
        completions = sampler.sample(requests, distribution)
        if len(completions) != len(requests):
            raise InputError(f"{name} returned {len(completions)} completions for {len(requests)} requests.")
        responses = []
        for request, completion in zip(requests, completions, strict=True):
            ids = _until_end(request.ids, completion.ids, has_ended)
            if fault := _find_fault(completion, ids, distribution, vocab_size):
                raise InputError(f"{name} returned a completion with {fault}.")
            logprobs = torch.as_tensor(completion.logprobs, dtype=torch.float32, device="cpu")
            responses.append(Response(ids, logprobs[: len(ids)]))
        return responses

    policy.model.eval()
    sampler.load_weights(policy.model)
    return processes.once_in_replica(respond)


def _until_end(prompt: list[int], tokens: Sequence[int], has_ended: HasEnded) -> list[int]:
    response: list[int] = []
    for token in tokens:
        response.append(int(token))
        if token < 0 or has_ended(prompt, response):
            break
    return response


def _find_fault(completion: Completion, ids: list[int], distribution: Distribution, vocab_size: int) -> str | None:
    """Describe what is wrong with a completion, of which `ids` are kept. The policy must be able to give each token."""
    if len(completion.logprobs) != len(completion.ids):
        return f"{len(completion.logprobs)} log-probabilities for {len(completion.ids)} tokens"
    if not 1 <= len(ids) <= distribution.max_new_tokens:
        return f"{len(ids)} tokens, and it must have 1 to {distribution.max_new_tokens}, without the prompt's"
    if outside := [token for token in ids if not 0 <= token < vocab_size]:
        return f"the token {outside[0]}, and the vocabulary ends at {vocab_size - 1}"
    if ids[-1] in distribution.end_tokens and len(ids) <= distribution.min_new_tokens:
        return f"an end token among its first {distribution.min_new_tokens}, which min_new_tokens rules out"
    return None
