"""Llama's block for one new token in each row, in a third of the operators.

With so few tokens, calling an operator costs about as much as running it on a CPU, and far more on a GPU.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_pretrain.fastpaths.internals import forward_hooks
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.trainers.rl.samplers.attention import attend
from hf_pretrain.trainers.rl.samplers.weights import joined_linear

_SOURCES = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")}


class LlamaBlocks:
    """Replacements for those of a model's modules that are stock blocks of Llama's kind, with no hooks inside.

    Args:
        packs: Whether to pack their weights, which then must not change.
    """

    def __init__(self, modules: Iterable[nn.Module], packs: bool) -> None:
        self._steps = {block: _BlockStep(block, packs) for block in modules if _is_stock_block(block)}

    def __len__(self) -> int:
        return len(self._steps)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Use the replacements for a `with` block, in which each pass has a preallocated cache."""
        with ExitStack() as stack:
            for block, step in self._steps.items():
                stack.enter_context(swapped(block, "forward", step))
            yield


class _BlockStep:
    """The forward pass of one block. It looks everything up beforehand, since a module's attributes are slow."""

    def __init__(self, block: Any, packs: bool) -> None:
        attention, mlp = block.self_attn, block.mlp
        self._index, self._scale, self._head_size = attention.layer_idx, attention.scaling, attention.head_dim
        self._group, self._activation = attention.num_key_value_groups, mlp.act_fn.forward
        self._norms = _Norm(block.input_layernorm), _Norm(block.post_attention_layernorm)
        self._head_norms = (_Norm(attention.q_norm), _Norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
        self._qkv = joined_linear([attention.q_proj, attention.k_proj, attention.v_proj], packs)
        self._gate_up = joined_linear([mlp.gate_proj, mlp.up_proj], packs)
        self._output, self._down = joined_linear([attention.o_proj], packs), joined_linear([mlp.down_proj], packs)
        signs = block.input_layernorm.weight.new_ones(self._head_size)
        signs[: self._head_size // 2] = -1
        self._signs = signs

    def __call__(
        self, hidden: Tensor, attention_mask: Tensor, position_embeddings: tuple[Tensor, Tensor], cache: Any, **_: Any
    ) -> Tensor:
        """Map `hidden` (rows, 1, width) to the block's output."""
        rows = hidden.shape[0]
        heads = self._qkv(self._norms[0](hidden)).view(rows, -1, self._head_size)
        key_heads = heads.shape[1] // (self._group + 2)
        sizes = [self._group * key_heads, key_heads]
        turning, value = heads.split_with_sizes([sum(sizes), key_heads], 1)
        if self._head_norms:
            parts = turning.split_with_sizes(sizes, 1)
            turning = torch.cat([norm(part) for norm, part in zip(self._head_norms, parts, strict=True)], 1)
        cos, sin = position_embeddings
        turned = torch.addcmul(turning * cos, turning.roll(self._head_size // 2, -1), sin * self._signs)
        query, key = turned.to(value.dtype).unsqueeze(2).split_with_sizes(sizes, 1)
        keys, values = cache.layers[self._index].update(key, value.unsqueeze(2))
        hidden = hidden + self._output(attend(query, keys, values, attention_mask, self._scale).flatten(2))
        gate, up = self._gate_up(self._norms[1](hidden)).chunk(2, -1)
        return hidden + self._down(self._activation(gate) * up)


class _Norm:
    def __init__(self, norm: Any) -> None:
        self._weight, self._epsilon = norm.weight, norm.variance_epsilon

    def __call__(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden.to(self._weight.dtype), self._weight.shape, self._weight, self._epsilon)


def _is_stock_block(module: nn.Module) -> bool:
    source = type(module).__module__
    if source not in _SOURCES or not type(module).__name__.endswith("DecoderLayer"):
        return False
    is_watched = any(forward_hooks(inner) for child in module.children() for inner in child.modules())
    return not is_watched and [type(child).__module__ for child in module.children()] == [source] * 4
