"""What RWKV-4 and RWKV-7 share: norms, the recurrent cache, both ends of a pass, and the loss with L2Wrap."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Cache, PreTrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from .token_layout import IGNORE_INDEX, TokenLayout

# These files travel with saved models, and may meet a transformers that still has the older name.
CACHE_FIELD = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
HEAD_INIT_SCALE = 0.5
L2_WRAP_WEIGHT = 0.5e-4
# On a CPU a block takes a long batch in segments, whose widest tensor has about this many elements. The allocator
# reuses memory of that size, but maps fresh pages for anything larger, which doubles the time of a step.
SEGMENT_ELEMENTS = 2**22


def linear(in_features: int, out_features: int, *, init_scale: float, bias: bool = False) -> nn.Linear:
    """Build a plain `nn.Linear`, as adapters and quantizers expect, and note the scale of its initialization on it."""
    layer = nn.Linear(in_features, out_features, bias=bias)
    layer.init_scale = init_scale  # type: ignore[assignment]
    return layer


def segment_length(stream: Tensor, weight: Tensor, most_tokens: int) -> int:
    """Return how many positions of `stream` a block takes at once. `weight` is any of the block's."""
    sharded = hasattr(weight, "ds_id")  # Under ZeRO-3 all processes must call a layer equally often.
    if not stream.is_cpu or sharded or torch.compiler.is_compiling():
        return stream.shape[1]
    return max(most_tokens // max(len(stream), 1), 64)


class StreamNorm(nn.LayerNorm):
    """A LayerNorm that computes in the residual stream's dtype (fp32 or wider), and returns its weights' dtype."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config.hidden_size, eps=config.layer_norm_epsilon)

    def forward(self, stream: Tensor) -> Tensor:
        weight, bias = self.weight.to(stream.dtype), self.bias.to(stream.dtype)
        return F.layer_norm(stream, self.normalized_shape, weight, bias, self.eps).to(self.weight.dtype)


class RecurrentCache(Cache):
    """The recurrent state, whose size does not grow with the text.

    A forward pass returns a new cache and leaves the one it was given alone. So gradients flow through it, and one
    prefix can be continued many times.
    """

    is_croppable = False

    def __init__(self, blocks: list[tuple[Tensor | None, ...]], length: int) -> None:
        super().__init__(layers=[])
        self.blocks = blocks
        self.length = length

    @classmethod
    def checked(cls, cache: Any) -> Self | None:
        """Return the cache that a model was given, after refusing one of another kind."""
        if cache is not None and not isinstance(cache, cls):
            raise TypeError(f"RWKV cannot use a {type(cache).__name__}. Start with no cache, and pass on the output's.")
        return cache

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def detach(self) -> Self:
        """Return the same state without its autograd history, for truncated backpropagation through time."""
        detached = copy.copy(self)
        detached._apply(Tensor.detach)
        return detached

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._apply(lambda tensor: tensor[indices.to(tensor.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._apply(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def reset(self) -> None:
        self.blocks, self.length = [() for _ in self.blocks], 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise NotImplementedError("A recurrent state cannot forget tokens. Keep the earlier cache instead.")

    def _apply(self, change: Callable[[Tensor], Tensor]) -> None:
        self.blocks = [tuple(None if part is None else change(part) for part in state) for state in self.blocks]


def begin_pass(
    model: Any, input_ids: Tensor | None, inputs_embeds: Tensor | None, cache: Cache | None, use_cache: bool | None
) -> tuple[Tensor, bool]:
    """Return the residual stream for the model's first block, and whether the pass should return a cache."""
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("Give exactly one of input_ids and inputs_embeds.")
    if use_cache is None:
        use_cache = cache is not None or (model.config.use_cache and not model.training)
    stream: Any = inputs_embeds if input_ids is None else model.embeddings(input_ids)
    return stream.to(torch.promote_types(stream.dtype, torch.float32)), use_cache  # It overflows fp16 in deep models.


def targets_of_logits(
    hidden: Tensor,
    labels: Tensor | None,
    shift_labels: Tensor | None,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    logits_to_keep: int | Tensor,
) -> Tensor | None:
    """Return the target of each position that gets logits, or None if there are no labels."""
    if shift_labels is None and labels is not None:
        shift_labels = TokenLayout.of(hidden, attention_mask, position_ids).next_labels(labels)
    if shift_labels is None or shift_labels.shape != hidden.shape[:2]:  # The caller may have selected them already.
        return shift_labels
    return select_positions(shift_labels, logits_to_keep)


def rwkv_loss(
    logits: Tensor,
    *,
    shift_labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    z_loss_weight: float = 0.0,
    report_z_loss: bool = True,
    **_: Any,
) -> Tensor:
    """Return the mean cross-entropy plus a penalty on the squared largest logit.

    With `report_z_loss=False`, the penalty adds its gradient but not its value, which is RWKV's L2Wrap.
    """
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    targets = shift_labels.flatten().to(logits.device)
    labelled = targets != IGNORE_INDEX
    total = F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")
    if z_loss_weight:
        penalty = z_loss_weight * (logits.max(-1).values * labelled).square().sum()
        total = total + (penalty if report_z_loss else penalty - penalty.detach())
    count = labelled.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch, device=total.device)
    return total / count.masked_fill(count == 0, 1)


def select_positions(tensor: Tensor, keep: int | Tensor) -> Tensor:
    """Index a (batch, time, ...) tensor by any form of `logits_to_keep`."""
    if isinstance(keep, int):
        return tensor[:, -keep:] if keep else tensor
    if keep.ndim == 1:
        return tensor[:, keep]
    if keep.dtype == torch.bool:
        return tensor[keep]
    return tensor[torch.arange(len(keep), device=keep.device)[:, None], keep]
