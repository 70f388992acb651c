"""Samples responses, and keeps the log-probabilities, values and trunk outputs that sampling computes anyway.

transformers' `generate` cannot return these without storing every logit, and it applies whatever is in the model's
generation config.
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
from hf_pretrain.ops.devices import upload
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.policy import Policy
from hf_pretrain.trainers.rl.prompts import Prompt
from hf_pretrain.trainers.rl.rollouts import ResponseDecoder, Rollout, RolloutBatch
from hf_pretrain.trainers.rl.scoring import Sample, UserFunction

_WORTH_SHRINKING = 0.75  # Dropping finished rows copies the cache, so wait until only this share is unfinished.
_TOKENS_PER_GPU_READ = 8  # Each read stalls the host. Tokens sampled past a response's end are discarded.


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

    def generate(self, prompts: Sequence[Prompt]) -> tuple[list[Rollout], list[Sample]]:
        """Sample a response to each prompt. Return them in the prompts' order, as tensors and as text."""
        by_position: dict[int, Rollout] = {}
        with self.inference() as wrapper:
            can_pad = self.policy.takes_padding(wrapper, self.processes.device)
            by_length = defaultdict(list)
            for prompt in prompts:
                by_length[None if can_pad else len(prompt.ids)].append(prompt)
            groups = list(by_length.values())
            while self.processes.anyone_needs_a_pass(bool(groups)):
                # A sharded model needs every process in every pass. One that has finished repeats a prompt.
                group = groups.pop() if groups else prompts[:1]
                for prompt, rollout in zip(group, _Generation(self, group).run(wrapper), strict=True):
                    by_position.setdefault(prompt.position, rollout)
        rollouts = [by_position[prompt.position] for prompt in prompts]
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


class _Generation:
    """The sampling loop for one batch of prompts. Left padding makes all responses start in the same column."""

    def __init__(self, experience: Experience, prompts: Sequence[Prompt]) -> None:
        self._policy, self._distribution, self._decoder = experience.policy, experience.distribution, experience.decoder
        self._prompts, self._processes = prompts, experience.processes
        device, seed = experience.processes.device, experience.seed
        self._responses: list[list[int]] = [[] for _ in prompts]
        self._finished = [False] * len(prompts)

        steps, rows = self._distribution.max_new_tokens, [torch.tensor(prompt.ids) for prompt in prompts]
        self._start = max(map(len, rows))  # The column of every response's first token.
        self._tokens = self._padded(rows, steps, 0)  # (prompts, start + steps), as is the mask.
        self._mask = self._padded([torch.ones_like(row) for row in rows], steps, 1)
        uniforms = [np.random.default_rng([*seed, prompt.position]).random(steps, np.float32) for prompt in prompts]
        self._uniforms = upload(torch.from_numpy(np.stack(uniforms)), device)
        self._logprobs, self._values = torch.zeros(2, len(prompts), steps, device=device)
        self._trunk: Tensor | None = None
        self._cache: dict[str, Any] = {}
        self._rows = list(range(len(prompts)))  # The rows that are still in the batch.
        self._row_indices = torch.arange(len(prompts), device=device)  # The same, on the device.

    def run(self, wrapper: nn.Module) -> list[Rollout]:
        """Sample until every response has ended or reached `max_new_tokens`, and return the rollouts."""
        trunk_outputs: list[Tensor] = []
        steps, stride = self._distribution.max_new_tokens, _TOKENS_PER_GPU_READ if self._tokens.is_cuda else 1
        with self._policy.sampling(trunk_outputs):
            for first in range(0, steps, stride):
                if not self._processes.anyone_needs_a_pass(not all(self._finished)):
                    break
                self._drop_finished_rows()
                offsets = range(first, min(first + stride, steps))
                for offset in offsets:
                    self._add_token(wrapper, offset, trunk_outputs)
                self._read_tokens(offsets)
        self._cache = {}
        return self._rollouts()

    def _padded(self, rows: list[Tensor], steps: int, value: int) -> Tensor:
        """Pad the rows on the left with zeros, and append `steps` columns of `value`."""
        padded = pad_sequence(rows, batch_first=True, padding_side="left")
        return upload(nn.functional.pad(padded, (0, steps), value=value), self._processes.device)

    def _drop_finished_rows(self) -> None:
        """Remove finished rows from the batch and the cache. One stays, for passes that other processes need."""
        kept = [index for index, row in enumerate(self._rows) if not self._finished[row]] or [0]
        if len(kept) <= _WORTH_SHRINKING * len(self._rows) and all(isinstance(c, Cache) for c in self._cache.values()):
            indices = upload(torch.tensor(kept), self._processes.device)
            for cache in self._cache.values():
                cache.reorder_cache(indices)
            self._row_indices = self._row_indices[indices]
            self._rows = [self._rows[index] for index in kept]

    def _add_token(self, wrapper: nn.Module, offset: int, trunk_outputs: list[Tensor]) -> None:
        """Sample each row's response token at `offset`, and record its log-probability and value."""
        rows, end = self._row_indices, self._start + offset
        padded = any(len(self._prompts[row].ids) < self._start for row in self._rows)
        logits, values, self._cache = self._policy.step(
            wrapper, self._tokens[rows, :end], self._mask[rows, :end], self._cache, padded
        )
        if not self._cache:
            notify_once(f"{self._policy.name} keeps no cache that works, so sampling rereads the text at every token.")
        if trunk_outputs:
            hidden = trunk_outputs.pop()
            if self._trunk is None:
                self._trunk = hidden.new_empty(*self._tokens.shape, *hidden.shape[2:])
            self._trunk[rows, end - hidden.shape[1] : end] = hidden

        logprobs = self._distribution.scores(logits, torch.full_like(rows, offset)).log_softmax(1)
        self._tokens[rows, end] = self._distribution.draw(logprobs, self._uniforms[rows, offset])
        # The processes of a tensor-parallel group must all continue from the same tokens.
        self._tokens[:, end] = tokens = self._processes.same_in_replica(self._tokens[:, end].clone())
        self._logprobs[rows, offset] = logprobs.gather(1, tokens[rows, None]).squeeze(1).float()
        self._values[rows, offset] = values

    def _read_tokens(self, offsets: range) -> None:
        """Copy the tokens at these offsets to the host, and append them to the unfinished responses."""
        columns = slice(self._start + offsets.start, self._start + offsets.stop)
        for row, tokens in enumerate(self._tokens[:, columns].tolist()):
            for token in tokens:
                if self._finished[row]:
                    break
                self._responses[row].append(token)
                self._finished[row] = self._decoder.has_ended(self._prompts[row].ids, self._responses[row])

    def _rollouts(self) -> list[Rollout]:
        """Cut each row's rollout out of the padded tensors."""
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


def _by_rollout(rollouts: Sequence[Rollout], *tensors: Tensor) -> Iterator[tuple]:
    """Split tensors of shape (tokens,) by response, and yield each rollout with its parts, in fp32 on the CPU."""
    lengths = [len(rollout.values) for rollout in rollouts]
    return zip(rollouts, *(tensor.to("cpu", torch.float32).split(lengths) for tensor in tensors), strict=True)
