"""Samples responses, and keeps the log-probabilities, the values and the trunk's output that arise on the way.

`generate` returns none of these without storing every logit, and applies whatever a model's generation config holds.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.ops.transfers import upload
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.ppo.policy import Policy
from hf_pretrain.trainers.rl.prompts import Prompt
from hf_pretrain.trainers.rl.rollouts import Rollout, RolloutBatch, Texts
from hf_pretrain.trainers.rl.scoring import Sample, UserFunction

_WORTH_SHRINKING = 0.75  # Dropping finished rows copies the cache, so it waits until this share of them is left.
_TOKENS_PER_GPU_READ = 8  # A read stalls the host. What is sampled past a response's end is thrown away.


def sample(
    policy: Policy,
    wrapper: nn.Module,
    prompts: Sequence[Prompt],
    distribution: Distribution,
    texts: Texts,
    team: ProcessGroup,
    seed: Sequence[int],
) -> list[Rollout]:
    """A rollout for each prompt, in their order."""
    together = policy.takes_padding(wrapper, team.device)
    by_length = defaultdict(list)
    for prompt in prompts:
        by_length[together or len(prompt.ids)].append(prompt)
    groups = list(by_length.values())
    rollouts: dict[int, Rollout] = {}
    while team.anyone_needs_a_pass(bool(groups)):
        group = groups.pop() if groups else list(prompts[:1])
        sampled = _Chunk(group, distribution, texts, team, seed).sample(policy, wrapper)
        rollouts = {prompt.position: rollout for prompt, rollout in zip(group, sampled, strict=True)} | rollouts
    return [rollouts[prompt.position] for prompt in prompts]


class _Chunk:
    """Prompts that are continued together. They are padded on the left, so that all responses start in one column."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        distribution: Distribution,
        texts: Texts,
        team: ProcessGroup,
        seed: Sequence[int],
    ) -> None:
        self._prompts, self._distribution, self._texts, self._team = prompts, distribution, texts, team
        self._responses: list[list[int]] = [[] for _ in prompts]
        self._finished = [False] * len(prompts)

        steps, rows = distribution.max_new_tokens, [torch.tensor(prompt.ids) for prompt in prompts]
        self._start = max(map(len, rows))
        self._tokens = self._padded(rows, steps, 0)
        self._mask = self._padded([torch.ones_like(row) for row in rows], steps, 1)
        uniforms = [np.random.default_rng([*seed, prompt.position]).random(steps, np.float32) for prompt in prompts]
        self._uniforms = upload(torch.from_numpy(np.stack(uniforms)), team.device)
        self._logprobs, self._values = torch.zeros(2, len(prompts), steps, device=team.device)
        self._trunk: Tensor | None = None
        self._cache: dict[str, Any] = {}
        self._rows = list(range(len(prompts)))  # Those that the cache still holds.
        self._row_indices = torch.arange(len(prompts), device=team.device)

    def sample(self, policy: Policy, wrapper: nn.Module) -> list[Rollout]:
        trunk_outputs: list[Tensor] = []
        steps, stride = self._distribution.max_new_tokens, _TOKENS_PER_GPU_READ if self._tokens.is_cuda else 1
        with policy.sampling(trunk_outputs):
            for first in range(0, steps, stride):
                if not self._team.anyone_needs_a_pass(not all(self._finished)):
                    break
                self._drop_finished_rows()
                places = range(first, min(first + stride, steps))
                for place in places:
                    self._add_token(policy, wrapper, place, trunk_outputs)
                self._read_tokens(places)
        self._cache = {}
        return self._rollouts()

    def _padded(self, rows: list[Tensor], steps: int, value: int) -> Tensor:
        padded = pad_sequence(rows, batch_first=True, padding_side="left")
        return upload(nn.functional.pad(padded, (0, steps), value=value), self._team.device)

    def _drop_finished_rows(self) -> None:
        """One row always stays, for the passes that other processes still need."""
        kept = [index for index, row in enumerate(self._rows) if not self._finished[row]] or [0]
        if len(kept) <= _WORTH_SHRINKING * len(self._rows) and all(isinstance(c, Cache) for c in self._cache.values()):
            indices = upload(torch.tensor(kept), self._team.device)
            for cache in self._cache.values():
                cache.reorder_cache(indices)
            self._row_indices = self._row_indices[indices]
            self._rows = [self._rows[index] for index in kept]

    def _add_token(self, policy: Policy, wrapper: nn.Module, place: int, trunk_outputs: list[Tensor]) -> None:
        rows, end = self._row_indices, self._start + place
        padded = any(len(self._prompts[row].ids) < self._start for row in self._rows)
        logits, values, self._cache = policy.step(
            wrapper, self._tokens[rows, :end], self._mask[rows, :end], self._cache, padded
        )
        if not self._cache:
            notify_once(f"{policy.name} keeps no cache, or a faulty one, so sampling rereads the text at every token.")
        if trunk_outputs:
            hidden = trunk_outputs.pop()
            if self._trunk is None:
                self._trunk = hidden.new_empty(*self._tokens.shape, *hidden.shape[2:])
            self._trunk[rows, end - hidden.shape[1] : end] = hidden

        logprobs = self._distribution.scores(logits, torch.full_like(rows, place)).log_softmax(1)
        self._tokens[rows, end] = self._distribution.draw(logprobs, self._uniforms[rows, place])
        self._tokens[:, end] = tokens = self._team.same_in_replica(self._tokens[:, end].clone())
        self._logprobs[rows, place] = logprobs.gather(1, tokens[rows, None]).squeeze(1).float()
        self._values[rows, place] = values

    def _read_tokens(self, places: range) -> None:
        """Add the tokens at these places to the responses, each as far as its end."""
        columns = slice(self._start + places.start, self._start + places.stop)
        for row, tokens in enumerate(self._tokens[:, columns].tolist()):
            for token in tokens:
                if self._finished[row]:
                    break
                self._responses[row].append(token)
                self._finished[row] = self._texts.has_ended(self._prompts[row].ids, self._responses[row])

    def _rollouts(self) -> list[Rollout]:
        rollouts = []
        logprobs, values = self._logprobs.cpu(), self._values.cpu()
        for row, (prompt, response) in enumerate(zip(self._prompts, self._responses, strict=True)):
            read = slice(self._start - len(prompt.ids), self._start + len(response) - 1)
            sampled = logprobs[row, : len(response)]
            if not sampled.isfinite().all():
                raise InputError(
                    f"The policy's logits are not finite after prompt {prompt.index}. Lower learning_rate, or use "
                    "bf16 in place of fp16."
                )
            tokens = torch.tensor(prompt.ids + response)
            trunk = None if self._trunk is None else self._trunk[row, read]
            rollouts.append(Rollout(tokens, trunk, sampled, sampled, values[row, : len(response)]))
        return rollouts


# From prompts to scored rollouts: what training and evaluation share.


@dataclass(frozen=True)
class Experience:
    """`inference` gives the module to call, with autocast on and gradients off."""

    policy: Policy
    inference: Callable[[], contextlib.AbstractContextManager[nn.Module]]
    distribution: Distribution
    texts: Texts
    reward_fn: UserFunction
    team: ProcessGroup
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
