"""RWKV-4's recurrent state, as a transformers `Cache`."""

from collections.abc import Callable

from torch import Tensor

from .rwkv4_head_qk import CopyWindow
from .rwkv_common import RecurrentCache


class Rwkv4Cache(RecurrentCache):
    """For each block, its two norms' outputs for the last token and its WKV state. Also the tokens that headQK sees."""

    copy_window: CopyWindow | None = None

    def reset(self) -> None:
        super().reset()
        self.copy_window = None

    def _apply(self, change: Callable[[Tensor], Tensor]) -> None:
        super()._apply(change)
        if self.copy_window is not None:
            self.copy_window = CopyWindow(*map(change, self.copy_window))
