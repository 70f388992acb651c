"""Samples responses, scores them and compares them with the reference."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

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
from hf_pretrain.trainers.rl.scoring import Rewards, Score
from hf_pretrain.trainers.rl.user_functions import Sample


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
    rewards: Rewards
    processes: ProcessGroup
    seed: Sequence[int]
    sampler: Sampler = field(default_factory=BuiltinSampler)

    @property
    def sampler_is_external(self) -> bool:
        """Whether another engine samples. Its rollouts have no values, and their `logprobs` must be recomputed."""
        return type(self.sampler) is not BuiltinSampler  # A subclass is called through its own two methods.

    def generate(self, prompts: Sequence[Prompt], batch_size: int | None = None) -> tuple[list[Rollout], list[Sample]]:
        """Sample a response to each prompt. Return them in the prompts' order, as tensors and as text.

        Args:
            batch_size: The most responses that the built-in sampler works on at once.
        """
        requests = [Request(prompt.ids, (*self.seed, prompt.position)) for prompt in prompts]
        policy, processes, has_ended = self.policy, self.processes, self.decoder.has_ended
        with self.inference() as wrapper:
            if type(self.sampler) is BuiltinSampler:
                model = SamplingModel(policy.model, processes.device, wrapper, policy.value_head, policy.trunk)
                responses = self.sampler.respond(model, requests, self.distribution, has_ended, processes, batch_size)
            else:
                responses = external_responses(self.sampler, policy, requests, self.distribution, has_ended, processes)
        rollouts = list(map(_as_rollout, prompts, responses))
        return rollouts, list(map(self._as_text, prompts, rollouts))

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        """Return each sample's rewards."""
        return self.processes.once_in_replica(lambda: self.rewards(samples))

    @property
    def rounds_differently(self) -> bool:
        """Whether sampling's log-probabilities differ from training's by enough to clip the probability ratio."""
        with self.inference():
            return self.policy.is_low_precision or self.sampler_is_external

    def complete(self, batches: Iterable[Sequence[Rollout]], recompute: bool) -> None:
        """Set the rollouts' `reference_logprobs`, if there is a reference.

        Args:
            batches: The rollouts of each pass. Training should start with the same batches, which round alike.
            recompute: Also replace their `logprobs` and `values` with those of a pass such as training makes.
        """
        policy = self.policy
        if not (recompute or policy.has_reference):
            return
        with self.inference() as wrapper:
            for rollouts in batches:
                batch, results = RolloutBatch.of(rollouts, self.processes.device), {}
                if recompute:
                    results["logprobs"], results["values"] = policy.logprobs_and_values(
                        wrapper, batch, self.distribution
                    )
                if policy.has_reference:
                    results["reference_logprobs"] = policy.reference_logprobs(wrapper, batch, self.distribution)
                for name, joined in results.items():
                    if joined is not None:
                        parts = joined.to("cpu", torch.float32).split([rollout.length for rollout in rollouts])
                        for rollout, part in zip(rollouts, parts, strict=True):
                            setattr(rollout, name, part)

    def _as_text(self, prompt: Prompt, rollout: Rollout) -> Sample:
        decoder, ids, response = self.decoder, prompt.ids, rollout.tokens[len(prompt.ids) :].tolist()
        finished = decoder.has_ended(ids, response)
        return Sample(prompt, decoder.prompt(ids), decoder.output(ids, response), response, finished)


def log_ratio_of(rollout: Rollout) -> Tensor:
    """Return log p_policy - log p_reference for each response token, or zeros if the reference has not been run."""
    reference = rollout.reference_logprobs
    return torch.zeros(rollout.length) if reference is None else rollout.logprobs - reference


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
