"""A sampled response with what is known about it, and several of them as one batch."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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
