"""Two shortcuts suit nearly every architecture. Each is tried on a few tokens before it is trusted."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_pretrain.trainers.ppo.layers import Trunk


def some_tokens(vocab_size: int, device: torch.device) -> Tensor:
    return torch.tensor([[5, 3, 7, 4]], device=device) % vocab_size


def agree(logits: Tensor, expected: Tensor, low_precision: bool) -> bool:
    logits, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (logits, expected))
    return bool((logits - expected).norm() <= (0.1 if low_precision else 0.005) * expected.norm())


@torch.no_grad()
def trunk_can_be_replayed(model: PreTrainedModel, reference: PreTrainedModel, trunk: Trunk, vocab_size: int) -> bool:
    """Not where layers hand on more than their hidden states, such as shared keys or a router's state."""
    ids = some_tokens(vocab_size, model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    outputs: list[Tensor] = []
    with trunk.recording(model, outputs):
        expected = model.eval()(**inputs).logits
    if len(outputs) != 1 or outputs[0].shape[:2] != ids.shape:
        return False
    try:
        with trunk.replaying(reference, outputs[0]):
            return torch.allclose(reference(**inputs).logits, expected, atol=1e-6)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):  # It missed what an empty layer lacks.
        return False
