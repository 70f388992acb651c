"""RWKV-4's recurrent state, as a transformers `Cache`."""

from collections.abc import Callable

from torch import Tensor
from transformers import Cache

from .rwkv4_head_qk import CopyWindow


class Rwkv4Cache(Cache):
    """The recurrent state, whose size does not grow with the text.

    A forward pass returns a new cache and leaves the one it was given alone. So gradients flow through it, and one
    prefix can be continued many times.
    """

    is_croppable = False

    def __init__(self, blocks: list[tuple[Tensor | None, ...]], length: int) -> None:
        super().__init__(layers=[])
        self.blocks = blocks
        self.length = length
        self.copy_window: CopyWindow | None = None

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def detach(self) -> "Rwkv4Cache":
        """Return the same state without its autograd history, for truncated backpropagation through time."""
        detached = Rwkv4Cache(self.blocks, self.length)
        detached.copy_window = self.copy_window
        detached._apply(Tensor.detach)
        return detached

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._apply(lambda tensor: tensor[indices.to(tensor.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._apply(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def reset(self) -> None:
        self.blocks, self.length, self.copy_window = [() for _ in self.blocks], 0, None

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise NotImplementedError("A recurrent state cannot forget tokens. Keep the earlier cache instead.")

    def _apply(self, change: Callable[[Tensor], Tensor]) -> None:
        self.blocks = [tuple(None if part is None else change(part) for part in state) for state in self.blocks]
        if self.copy_window is not None:
            self.copy_window = CopyWindow(*map(change, self.copy_window))
