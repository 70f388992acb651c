"""The sampling loop for one batch: it draws tokens, notices where responses end, and drops their rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.ops.devices import upload
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.samplers.decoders import Decoder
from hf_pretrain.trainers.rl.samplers.forward import Step
from hf_pretrain.trainers.rl.samplers.interface import Request

_TOKENS_PER_GPU_READ = 8  # Each read stalls the host. Tokens sampled past a response's end are discarded.

HasEnded = Callable[[list[int], list[int]], bool]
"""Given a prompt and the response so far, says whether the response is complete."""


class Response(NamedTuple):
    """A completion, with what else sampling has computed for it."""

    ids: list[int]
    logprobs: Tensor  # (response,), in fp32 on the host, as are the values.
    values: Tensor | None = None
    trunk: Tensor | None = None  # (prompt + response - 1, hidden), on the device.


class Generation:
    """Samples a response to each request. A request's random numbers come from its own seed alone."""

    def __init__(
        self, requests: Sequence[Request], distribution: Distribution, has_ended: HasEnded, processes: ProcessGroup
    ) -> None:
        self._requests, self._distribution = requests, distribution
        self._has_ended, self._processes = has_ended, processes
        count, steps, device = len(requests), distribution.max_new_tokens, processes.device
        self._responses: list[list[int]] = [[] for _ in requests]
        self._finished = [False] * count
        self._start = max(len(request.ids) for request in requests)  # The column of every response's first token.

        uniforms = [np.random.default_rng(request.seed).random(steps, np.float32) for request in requests]
        self._uniforms = upload(torch.from_numpy(np.stack(uniforms, 1)), device)  # (steps, requests), as are these:
        self._tokens = torch.zeros(steps, count, dtype=torch.long, device=device)
        self._logprobs, self._values = torch.zeros(2, steps, count, device=device)
        self._trunk: Tensor | None = None  # (requests, start + steps, hidden)
        self._rows = list(range(count))  # The request in each of the decoder's rows.
        self._row_indices = torch.arange(count, device=device)  # The same, on the device.
        self._steps_read = 0

    def run(self, decoder: Decoder, step: Step) -> list[Response]:
        """Sample until every response has ended or reached `max_new_tokens`. `step` predicts the first tokens."""
        with decoder.decoding():
            self._sample(decoder, step)
        return self._collect(has_values=step.values is not None)

    def _sample(self, decoder: Decoder, step: Step) -> None:
        steps, stride = self._distribution.max_new_tokens, _TOKENS_PER_GPU_READ if self._tokens.is_cuda else 1
        for offset in range(steps - 1):
            is_due = (offset + 1) % stride == 0
            # Where each draw waits for the GPU anyway, the earlier tokens arrive during that wait.
            rides_along = is_due and stride > 1 and self._distribution.draws_wait
            earlier = self._unread(offset).to("cpu", non_blocking=True) if rides_along else None
            self._draw(step, offset)
            if is_due:
                self._read(self._unread(offset + 1) if earlier is None else earlier)
                if not self._processes.anyone_needs_a_pass(not all(self._finished)):
                    return
                self._drop_finished_rows(decoder)
            step = decoder.advance(self._tokens[offset][self._row_indices])
        self._draw(step, steps - 1)
        self._read(self._unread(steps))

    def _draw(self, step: Step, offset: int) -> None:
        """Sample each row's token at `offset`, and record it with its log-probability, value and trunk output."""
        rows, distribution = self._row_indices, self._distribution
        logprobs = distribution.scores(step.logits, torch.full_like(rows, offset)).log_softmax(1)
        tokens = distribution.draw(logprobs, self._uniforms[offset][rows])
        # The processes of a tensor-parallel group must all continue from the same tokens.
        if self._processes.replica_size > 1:
            tokens = self._processes.same_in_replica(self._tokens[offset].index_put((rows,), tokens))[rows]
        self._tokens[offset][rows] = tokens
        self._logprobs[offset][rows] = logprobs.gather(1, tokens[:, None]).squeeze(1).float()
        if step.values is not None:
            self._values[offset][rows] = step.values.float()
        if (hidden := step.trunk) is not None:
            if self._trunk is None:
                self._trunk = hidden.new_empty(len(rows), self._start + len(self._tokens), *hidden.shape[2:])
            end = self._start + offset
            self._trunk[rows, end - hidden.shape[1] : end] = hidden

    def _unread(self, end: int) -> Tensor:
        return self._tokens[self._steps_read : end]

    def _read(self, tokens: Tensor) -> None:
        """Append `tokens` (steps, requests) to the unfinished responses."""
        self._steps_read += len(tokens)
        for column in tokens.tolist():
            for row in self._rows:
                if not self._finished[row]:
                    self._responses[row].append(column[row])
                    self._finished[row] = self._has_ended(self._requests[row].ids, self._responses[row])

    def _drop_finished_rows(self, decoder: Decoder) -> None:
        """Shrink the batch, by moving its last unfinished rows into the places of finished ones."""
        unfinished = [place for place, row in enumerate(self._rows) if not self._finished[row]]
        size = decoder.rows_for(len(unfinished) or 1)  # One stays, for passes that other processes need.
        if size < len(self._rows):
            moving = [place for place in unfinished if place >= size]
            kept = [moving.pop() if moving and self._finished[self._rows[place]] else place for place in range(size)]
            decoder.select(kept)
            self._rows = [self._rows[place] for place in kept]
            self._row_indices = upload(torch.tensor(self._rows), self._processes.device)

    def _collect(self, has_values: bool) -> list[Response]:
        """Cut each response's part out of the padded tensors."""
        logprobs, values = torch.stack([self._logprobs.T, self._values.T]).cpu()
        responses = []
        for row, (request, ids) in enumerate(zip(self._requests, self._responses, strict=True)):
            read = slice(self._start - len(request.ids), self._start + len(ids) - 1)
            trunk = None if self._trunk is None else self._trunk[row, read]
            own_values = values[row, : len(ids)] if has_values else None
            responses.append(Response(ids, logprobs[row, : len(ids)], own_values, trunk))
        return responses
