"""From prompts to scored rollouts: what training and evaluation share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hf_pretrain.trainers.ppo.distribution import Distribution
from hf_pretrain.trainers.ppo.policy import Policy
from hf_pretrain.trainers.ppo.prompt_set import Prompt
from hf_pretrain.trainers.ppo.rollouts import Rollout, RolloutBatch
from hf_pretrain.trainers.ppo.sampling import sample
from hf_pretrain.trainers.ppo.scoring import Sample, UserFunction
from hf_pretrain.trainers.ppo.team import Team
from hf_pretrain.trainers.ppo.texts import Texts


@dataclass(frozen=True)
class Experience:
    """`inference` gives the module to call, with autocast on and gradients off."""

    policy: Policy
    inference: Callable[[], contextlib.AbstractContextManager[nn.Module]]
    distribution: Distribution
    texts: Texts
    reward_fn: UserFunction
    team: Team
    seed: Sequence[int]

    def generate(self, prompts: Sequence[Prompt]) -> tuple[list[Rollout], list[Sample]]:
        with self.inference() as wrapper:
            rollouts = sample(self.policy, wrapper, prompts, self.distribution, self.texts, self.team, self.seed)
        return rollouts, list(map(self._as_text, prompts, rollouts))

    def _as_text(self, prompt: Prompt, rollout: Rollout) -> Sample:
        texts, ids, response = self.texts, prompt.ids, rollout.tokens[len(prompt.ids) :].tolist()
        return Sample(prompt, texts.prompt(ids), texts.output(ids, response), response, texts.has_ended(ids, response))

    def score(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        return self.team.once_in_replica(lambda: self.reward_fn.rewards(samples) if samples else [])

    def log_ratios(self, rollouts: Sequence[Rollout], batches: Iterable[Sequence[int]]) -> list[Tensor]:
        """Each token's log-probability under the policy less that under the reference.

        In low precision a pass over whole rows rounds differently from sampling, by enough to clip the ratio. So
        there the rollouts' log-probabilities and values are computed again, in the batches that training starts with.
        """
        log_ratios: dict[int, Tensor] = {}
        with self.inference() as wrapper:
            for indices in batches:
                chosen = [rollouts[index] for index in indices]
                batch = RolloutBatch.of(chosen, self.team.device)
                if self.policy.is_low_precision:
                    again = self.policy.logprobs_and_values(wrapper, batch, self.distribution)
                    for rollout, logprobs, values in _by_rollout(chosen, *again):
                        rollout.logprobs, rollout.values = logprobs, values
                reference = self.policy.reference_logprobs(wrapper, batch, self.distribution)
                for index, (rollout, logprobs) in zip(indices, _by_rollout(chosen, reference), strict=True):
                    log_ratios[index] = rollout.logprobs - logprobs
        return [log_ratios[index] for index in range(len(rollouts))]


def _by_rollout(rollouts: Sequence[Rollout], *tensors: Tensor) -> Iterator[tuple]:
    lengths = [len(rollout.values) for rollout in rollouts]
    return zip(rollouts, *(tensor.to("cpu", torch.float32).split(lengths) for tensor in tensors), strict=True)
