"""Attention with shared prefixes against documents that are written out in full."""

import pytest
import torch

from hf_pretrain.ops import shared_prefix_attention as module
from hf_pretrain.ops.shared_prefix_attention import (
    SharedPrefixLayout,
    plain_shared_prefix_attention,
    shared_prefix_attention,
)

DOCUMENTS = [9, 3, 40, 1, 6, 30, 2], [0, 7, 7, 7, 0, 4, 4], [0, 0, 0, 0, 4, 4, 4]


def test_the_documents_in_full():
    tokens, own = SharedPrefixLayout([3, 1, 2], [0, 0, 2], [0, 1, 0], "cpu").in_full
    assert (tokens.tolist(), own.tolist()) == ([0, 1, 2, 3, 0, 1, 4, 5], [0, 1, 2, 3, 6, 7])


@pytest.mark.parametrize("block", [8, 512])
@pytest.mark.parametrize("options", [{}, {"window": 5}, {"alibi_slopes": torch.rand(4).double(), "scale": 0.2}])
def test_it_equals_plain_attention(options, block, monkeypatch):
    monkeypatch.setattr(module, "_SKIPPED_BLOCK", block)
    layout = SharedPrefixLayout(*DOCUMENTS, "cpu")
    states = [torch.randn(91, heads, 8, dtype=torch.double, requires_grad=True) for heads in (4, 2, 2)]
    outputs = [
        attend(*states, layout, **options) for attend in (shared_prefix_attention, plain_shared_prefix_attention)
    ]
    upstream = torch.randn_like(outputs[0])
    torch.testing.assert_close(*([output, *torch.autograd.grad(output, states, upstream)] for output in outputs))


def test_the_scores_grow_linearly_with_a_group():
    def scores(size):
        layout = SharedPrefixLayout([300] + [200] * (size - 1), [0] + [100] * (size - 1), [0] * size, "cpu")
        return sum(count * queries * keys for count, queries, keys in layout._batches.shapes)

    assert [scores(size) for size in (2, 16)] == [300 * 300 + others * 200 * 300 for others in (1, 15)]
