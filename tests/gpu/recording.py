"""A stand-in for CUDA graphs on the simulated device, with their semantics: a tape of operators on fixed tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    """A replay runs none of the model's Python, so any number or tensor a step took from the host stays as it was."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.autocast("cuda", enabled=False):
            for operator, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class TapedGraph:
    """Takes the place of `torch.cuda.CUDAGraph`."""

    def capture_begin(self, pool, capture_error_mode):
        self._pool, self._tape, self._mode = pool or object(), Tape(), torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        self._tape.__enter__()

    def capture_end(self):
        self._tape.__exit__(None, None, None)
        torch.cuda.set_sync_debug_mode(self._mode)

    def pool(self):
        return self._pool

    def replay(self):
        self._tape.replay()

    def reset(self):
        del self._tape, self._pool
