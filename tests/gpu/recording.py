"""A stand-in for CUDA graphs on the simulated device, with their semantics: a tape of operators on fixed tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_pretrain.trainers.rl.samplers.graphs import waits_for_gpu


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


class TapeRecorder:
    def warm_up(self, function):
        return function()

    def record(self, function):
        results = []
        with Tape() as tape:
            assert not waits_for_gpu(lambda: results.append(function()))
        return tape.replay, results[0]
