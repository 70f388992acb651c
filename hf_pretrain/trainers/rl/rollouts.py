"""A sampled response with what is known about it, and several of them as one batch."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from hf_pretrain.ops.transfers import upload


@dataclass
class Rollout:
    """`tokens` is the prompt and the response. `trunk` has a row for each of them but the last, if layers are frozen.

    The rest have an entry for each token of the response. `logprobs` differs from `sampled_logprobs` only in low
    precision, where it is computed again as training will compute it.
    """

    tokens: Tensor
    trunk: Tensor | None
    sampled_logprobs: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}


@dataclass
class RolloutBatch:
    """Padded on the right, where a causal model cannot see it. Per-token fields list the responses end to end.

    It is not a dictionary, because Trainer would cast the numbers in one to DeepSpeed's low precision.
    """

    input_ids: Tensor
    predicts: Tensor  # True at the positions that predict a token of the response.
    trunk: Tensor | None
    targets: Tensor
    places: Tensor  # Of each target in its response.
    sampled_logprobs: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], device: torch.device) -> "RolloutBatch":
        def joined(name: str) -> Tensor:
            return torch.cat([getattr(rollout, name) for rollout in rollouts])

        ends = torch.tensor([len(rollout.tokens) - 1 for rollout in rollouts])[:, None]
        starts = ends - torch.tensor([len(rollout.values) for rollout in rollouts])[:, None]
        tokens = pad_sequence([rollout.tokens for rollout in rollouts], batch_first=True)
        columns = torch.arange(tokens.shape[1] - 1)
        predicts = (starts <= columns) & (columns < ends)
        trunks = [rollout.trunk for rollout in rollouts if rollout.trunk is not None]
        values = joined("values")
        advantages = torch.zeros_like(values) if rollouts[0].advantages is None else joined("advantages")
        batch = cls(
            input_ids=tokens[:, :-1].contiguous(),
            predicts=predicts,
            trunk=pad_sequence(trunks, batch_first=True) if trunks else None,
            targets=tokens[:, 1:][predicts],
            places=(columns - starts)[predicts],
            sampled_logprobs=joined("sampled_logprobs"),
            logprobs=joined("logprobs"),
            values=values,
            advantages=advantages,
            returns=advantages + values,
        )
        return dataclasses.replace(batch, **{k: upload(v, device) for k, v in vars(batch).items() if v is not None})


# From sampled tokens to what a reward function reads. Text never turns back into tokens.


_CONTEXT = 4  # Enough tokens to begin a character that is spelt in bytes.


@dataclass(frozen=True)
class Texts:
    """Without a tokenizer, the lists of token ids stand for the texts."""

    tokenizer: PreTrainedTokenizerBase | None
    stop_sequences: Sequence[str] = ()
    end_tokens: Sequence[int] = ()

    def prompt(self, ids: list[int]) -> Any:
        return ids if self.tokenizer is None else self._decode(ids)

    def output(self, prompt: list[int], response: list[int]) -> Any:
        if response[-1] in self.end_tokens:
            response = response[:-1]
        if self.tokenizer is None:
            return response
        text = self._continuation(prompt, response)
        stops = [text.index(stop) for stop in self.stop_sequences if stop in text]
        return text[: min(stops)].rstrip() if stops else text

    def has_ended(self, prompt: list[int], response: list[int]) -> bool:
        """Whether the newest token ends the response."""
        if response[-1] in self.end_tokens:
            return True
        if not self.stop_sequences:
            return False
        window = max(len(stop.encode()) for stop in self.stop_sequences) + _CONTEXT
        before, tail = prompt[-_CONTEXT:] + response[:-window], response[-window:]
        text = self._continuation(before, tail, skip_special_tokens=not self._stops_at_special_tokens)
        return any(stop in text for stop in self.stop_sequences)

    @functools.cached_property
    def _stops_at_special_tokens(self) -> bool:
        assert self.tokenizer is not None
        specials = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return any(special in stop for special in specials for stop in self.stop_sequences)

    def _continuation(self, before: list[int], ids: list[int], **options: bool) -> str:
        """SentencePiece drops the space at the start of whatever it decodes, so this decodes some context too."""
        context = before[-_CONTEXT:]
        start, whole = self._decode(context, **options), self._decode(context + ids, **options)
        return whole.removeprefix(start) if whole.startswith(start) else self._decode(ids, **options)

    def _decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        assert self.tokenizer is not None
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
