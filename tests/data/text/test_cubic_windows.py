import numpy as np
import pytest

from hf_pretrain.data.text import TokenSequence
from hf_pretrain.data.text.cubic_windows import CubicWindows, magic_prime
from hf_pretrain.data.text.documents import Documents


def windows_of(tokens, length, seed=None):
    return CubicWindows(TokenSequence(Documents([{"input_ids": np.arange(tokens)}])), length, seed)


def starts(windows, epoch):
    return windows.batch(epoch, np.arange(len(windows)))["input_ids"][:, 0].tolist()


def test_the_prime_is_the_largest_that_cubing_permutes():
    assert [magic_prime(limit) for limit in (0, 2, 3, 5, 6, 11, 12, 36, 197, 198)] == [
        0,
        0,
        2,
        2,
        5,
        5,
        11,
        29,
        191,
        197,
    ]


def test_the_first_epoch_has_the_originals_order():
    assert starts(windows_of(195 * 4, 4), 0)[:5] == [4 * window for window in (118, 180, 130, 103, 43)]


@pytest.mark.parametrize("tokens", [5, 9, 12, 13, 24, 400, 403])
def test_an_epoch_has_each_window_once(tokens):
    windows = windows_of(tokens, 4)
    assert sorted(starts(windows, 0)) == list(range(0, tokens - 4, 4))
    assert sorted(-(-start // 4) for start in starts(windows, 1))[:-1] in [
        list(range(first, first + len(windows) - 1)) for first in (0, 1)
    ]
    batch = windows.batch(1, range(len(windows) + 1))
    assert batch.lengths == [4] * len(windows) and (batch["shift_labels"][-1] == -100).all()


def test_seeds_and_epochs_have_orders_of_their_own():
    orders = [starts(windows_of(400, 4, seed), epoch) for seed, epoch in [(None, 0), (None, 1), (0, 0), (1, 0), (1, 1)]]
    assert len({tuple(start // 4 for start in order[:50]) for order in orders}) == 5
