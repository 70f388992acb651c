import numpy as np
import pytest

from hf_pretrain.data.cells.rows import Masking


@pytest.mark.parametrize("probability", [0.15, 1])
def test_shares_are_80_10_10_and_special_tokens_stay(probability):
    cell = np.tile([2, 500, 501, 502, 3, 0], 40_000)
    inputs, labels = Masking(1000, 1, [0, 1, 2, 3], probability)(cell, [0])
    genes, chosen = cell > 3, labels != -100
    assert not chosen[~genes].any()
    assert (inputs == cell)[~chosen].all()
    assert (labels == cell)[chosen].all()
    assert chosen[genes].mean() == pytest.approx(probability, abs=0.004)

    hidden, kept = inputs == 1, chosen & (inputs == cell)
    replaced = chosen & ~hidden & ~kept
    assert [share.sum() / chosen.sum() for share in (hidden, replaced, kept)] == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.01
    )
    assert inputs[replaced].min() >= 4
    assert inputs[replaced].mean() == pytest.approx(501.5, abs=25)
