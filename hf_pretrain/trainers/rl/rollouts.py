"""Sampled responses: one as a `Rollout`, several as a `RolloutBatch`, and as the text that a reward function reads."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from hf_pretrain.ops.devices import upload

_CONTEXT = 4  # Tokens decoded ahead of a text: enough to cover a character that is split into bytes.


@dataclass
class Rollout:
    """One sampled response and its per-token data. Checkpoints store these fields by name."""

    tokens: Tensor  # (length,): the prompt, then the response.
    trunk: Tensor | None  # (length - 1, hidden): the frozen layers' output, if there are any.
    sampled_logprobs: Tensor  # (response,), as are the fields below.
    logprobs: Tensor  # The same, except in low precision, where they are recomputed as training computes them.
    values: Tensor | None = None  # The critic's, if there is one.
    advantages: Tensor | None = None
    reference_logprobs: Tensor | None = None  # For a KL term that is part of the loss, and not of the reward.

    @property
    def length(self) -> int:
        """The number of tokens in the response."""
        return len(self.sampled_logprobs)

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.length

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that are set, by name."""
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}


@dataclass
class RolloutBatch:
    """Rollouts collated for a forward pass. Padding is on the right, where a causal model cannot see it.

    It is not a dictionary, because Trainer may cast the floats in a dictionary to the run's low precision.
    """

    input_ids: Tensor  # (batch, length), without each rollout's last token.
    predicts: Tensor  # (batch, length): true at the positions that predict a response token.
    trunk: Tensor | None  # (batch, length, hidden)
    lengths: Tensor  # (batch,): the responses' lengths.
    targets: Tensor  # (tokens,), as are the fields below: all responses' tokens, concatenated.
    rows: Tensor  # The index of each target's rollout.
    offsets: Tensor  # Each target's index in its response.
    sampled_logprobs: Tensor
    logprobs: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None
    values: Tensor | None
    returns: Tensor | None

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], device: torch.device) -> "RolloutBatch":
        """Collate the rollouts and copy the batch to `device`. Missing advantages become zeros."""

        def joined(name: str) -> Tensor:
            return torch.cat([getattr(rollout, name) for rollout in rollouts])

        def joined_if_set(name: str) -> Tensor | None:
            return None if getattr(rollouts[0], name) is None else joined(name)

        lengths = torch.tensor([rollout.length for rollout in rollouts])
        ends = torch.tensor([len(rollout.tokens) - 1 for rollout in rollouts])[:, None]
        starts = ends - lengths[:, None]
        tokens = pad_sequence([rollout.tokens for rollout in rollouts], batch_first=True)
        columns = torch.arange(tokens.shape[1] - 1)
        predicts = (starts <= columns) & (columns < ends)
        trunks = [rollout.trunk for rollout in rollouts if rollout.trunk is not None]
        logprobs, values = joined("logprobs"), joined_if_set("values")
        advantages = torch.zeros_like(logprobs) if rollouts[0].advantages is None else joined("advantages")
        batch = cls(
            input_ids=tokens[:, :-1].contiguous(),
            predicts=predicts,
            trunk=pad_sequence(trunks, batch_first=True) if trunks else None,
            lengths=lengths,
            targets=tokens[:, 1:][predicts],
            rows=torch.repeat_interleave(lengths),
            offsets=(columns - starts)[predicts],
            sampled_logprobs=joined("sampled_logprobs"),
            logprobs=logprobs,
            advantages=advantages,
            reference_logprobs=joined_if_set("reference_logprobs"),
            values=values,
            returns=None if values is None else advantages + values,
        )
        return dataclasses.replace(batch, **{k: upload(v, device) for k, v in vars(batch).items() if v is not None})

    def per_rollout(self, values: Tensor) -> Tensor:
        """Sum `values` (tokens,) over each response, giving (batch,). The order of the sums is fixed on a GPU too."""
        return values.new_zeros(self.predicts.shape).index_put((self.rows, self.offsets), values).sum(1)


@dataclass(frozen=True)
class ResponseDecoder:
    """Decodes prompts and responses, and finds where a response ends.

    Training uses the sampled tokens, and never tokenizes this text again. Without a tokenizer, lists of token ids take
    the place of the texts.

    Args:
        keep_stop: Whether a response's text includes the stop sequence that ended it.
    """

    tokenizer: PreTrainedTokenizerBase | None
    stop_sequences: Sequence[str] = ()
    end_tokens: Sequence[int] = ()
    keep_stop: bool = False

    def prompt(self, ids: list[int]) -> Any:
        return ids if self.tokenizer is None else self._decode(ids)

    def output(self, prompt: list[int], response: list[int]) -> Any:
        """Return the response's text, without its end token and cut at the first stop sequence."""
        if response[-1] in self.end_tokens:
            response = response[:-1]
        if self.tokenizer is None:
            return response
        text = self._continuation(prompt, response)
        if self.keep_stop:
            return self._through_stop(prompt, response, text)
        stops = [text.index(stop) for stop in self.stop_sequences if stop in text]
        return text[: min(stops)].rstrip() if stops else text

    def has_ended(self, prompt: list[int], response: list[int]) -> bool:
        """Whether the last token is an end token or completes a stop sequence."""
        if response[-1] in self.end_tokens:
            return True
        if not self.stop_sequences:
            return False
        window = max(len(stop.encode()) for stop in self.stop_sequences) + _CONTEXT
        before, tail = prompt[-_CONTEXT:] + response[:-window], response[-window:]
        text = self._continuation(before, tail, skip_special_tokens=not self._stops_at_special_tokens)
        return any(stop in text for stop in self.stop_sequences)

    def _through_stop(self, prompt: list[int], response: list[int], text: str) -> str:
        """Cut `text` after the first stop sequence. One that has a special token, which `text` lacks, is put back."""
        if ends := [text.index(stop) + len(stop) for stop in self.stop_sequences if stop in text]:
            return text[: min(ends)]
        if self.stop_sequences and self._stops_at_special_tokens:
            full = self._continuation(prompt, response, skip_special_tokens=False)
            if ends := [full.index(stop) + len(stop) for stop in self.stop_sequences if stop in full]:
                return full[: min(ends)]
        return text

    @functools.cached_property
    def _stops_at_special_tokens(self) -> bool:
        """Whether a stop sequence contains a special token, which decoding must then keep."""
        assert self.tokenizer is not None
        specials = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return any(special in stop for special in specials for stop in self.stop_sequences)

    def _continuation(self, before: list[int], ids: list[int], **options: bool) -> str:
        """Decode `ids` as they read after `before`. Without context, SentencePiece would drop a leading space."""
        context = before[-_CONTEXT:]
        start, full = self._decode(context, **options), self._decode(context + ids, **options)
        return full.removeprefix(start) if full.startswith(start) else self._decode(ids, **options)

    def _decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        assert self.tokenizer is not None
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
