"""Samples responses, scores them and compares them with the reference."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.errors import InputError
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.policy import Policy
from hf_pretrain.trainers.rl.prompts import Prompt
from hf_pretrain.trainers.rl.rollouts import ResponseDecoder, Rollout, RolloutBatch
from hf_pretrain.trainers.rl.samplers import BuiltinSampler, Request, Sampler
from hf_pretrain.trainers.rl.samplers.external import external_responses
from hf_pretrain.trainers.rl.samplers.forward import SamplingModel
from hf_pretrain.trainers.rl.samplers.loop import Response
from hf_pretrain.trainers.rl.scoring import Sample, UserFunction


@dataclass(frozen=True)
class Experience:
    """Samples responses, scores them and compares them with the reference, for both training and evaluation.

    Args:
        inference: Enters inference, with autocast on and gradients off, and yields the module to call.
        seed: Together with a prompt's position, seeds the response to it.
    """

    policy: Policy
    inference: Callable[[], contextlib.AbstractContextManager[nn.Module]]
    distribution: Distribution
    decoder: ResponseDecoder
    reward_fn: UserFunction
    processes: ProcessGroup
    seed: Sequence[int]
    sampler: Sampler = field(default_factory=BuiltinSampler)

    @property
    def sampler_is_external(self) -> bool:
        """Whether another engine samples. Its rollouts have no values, and their `logprobs` must be recomputed."""
        return not isinstance(self.sampler, BuiltinSampler)

    def generate(self, prompts: Sequence[Prompt], batch_size: int | None = None) -> tuple[list[Rollout], list[Sample]]:
        """Sample a response to each prompt. Return them in the prompts' order, as tensors and as text.

        Args:
            batch_size: The most responses that the built-in sampler works on at once.
        """
        requests = [Request(prompt.ids, (*self.seed, prompt.position)) for prompt in prompts]
        policy, processes, has_ended = self.policy, self.processes, self.decoder.has_ended
        with self.inference() as wrapper:
            if isinstance(self.sampler, BuiltinSampler):
                model = SamplingModel(policy.model, processes.device, wrapper, policy.value_head, policy.trunk)
                responses = self.sampler.respond(model, requests, self.distribution, has_ended, processes, batch_size)
            else:
                responses = external_responses(self.sampler, policy, requests, self.distribution, has_ended, processes)
        rollouts = list(map(_as_rollout, prompts, responses))
        return rollouts, list(map(self._as_text, prompts, rollouts))

    def score(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """Return each sample's rewards, one for each response token."""
        return self.processes.once_in_replica(lambda: self.reward_fn.rewards(samples) if samples else [])

    def log_ratios(self, rollouts: Sequence[Rollout], batches: Iterable[Sequence[int]]) -> list[Tensor]:
        """Return log p_policy - log p_reference for each rollout's response tokens.

        In low precision, this also recomputes the rollouts' `logprobs` and `values`. A pass over full rows rounds
        differently from sampling, by enough to clip the probability ratio.

        Args:
            batches: The rollouts' indices for each pass. Training should start with the same batches.
        """
        log_ratios: dict[int, Tensor] = {}
        with self.inference() as wrapper:
            for indices in batches:
                chosen = [rollouts[index] for index in indices]
                batch = RolloutBatch.of(chosen, self.processes.device)
                if self.policy.is_low_precision:
                    recomputed = self.policy.logprobs_and_values(wrapper, batch, self.distribution)
                    for rollout, logprobs, values in _by_rollout(chosen, *recomputed):
                        rollout.logprobs, rollout.values = logprobs, values
                reference = self.policy.reference_logprobs(wrapper, batch, self.distribution)
                for index, (rollout, logprobs) in zip(indices, _by_rollout(chosen, reference), strict=True):
                    log_ratios[index] = rollout.logprobs - logprobs
        return [log_ratios[index] for index in range(len(rollouts))]

    def _as_text(self, prompt: Prompt, rollout: Rollout) -> Sample:
        decoder, ids, response = self.decoder, prompt.ids, rollout.tokens[len(prompt.ids) :].tolist()
        finished = decoder.has_ended(ids, response)
        return Sample(prompt, decoder.prompt(ids), decoder.output(ids, response), response, finished)


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """Estimate KL(p, q) from log p - log q at tokens drawn from p. The estimate is unbiased and never negative."""
    return torch.expm1(-log_ratio) + log_ratio


def _as_rollout(prompt: Prompt, response: Response) -> Rollout:
    if not response.logprobs.isfinite().all():
        raise InputError(
            f"The policy's logits are not finite after prompt {prompt.index}. Lower learning_rate, or use bf16 in "
            "place of fp16."
        )
    tokens = torch.tensor(prompt.ids + response.ids)
    return Rollout(tokens, response.trunk, response.logprobs, response.logprobs, response.values)


def _by_rollout(rollouts: Sequence[Rollout], *tensors: Tensor) -> Iterator[tuple]:
    """Split tensors of shape (tokens,) by response, and yield each rollout with its parts, in fp32 on the CPU."""
    lengths = [len(rollout.values) for rollout in rollouts]
    return zip(rollouts, *(tensor.to("cpu", torch.float32).split(lengths) for tensor in tensors), strict=True)
