import numpy as np
import pytest
from datasets import Dataset

from hf_pretrain.data.text import ConsecutiveWindows, RandomWindows, TokenSequence
from hf_pretrain.data.text.documents import Documents


def counting(length):
    """The tokens 0, 1, 2 and so on, stored in uneven parts."""
    parts = np.split(np.arange(length), [3, 3, 4, 11])
    return TokenSequence(Documents(Dataset.from_dict({"input_ids": [part.tolist() for part in parts]})))


def test_random_windows_reach_every_start_and_predict_the_next_token():
    batch = RandomWindows(counting(20), 8, rows_per_epoch=300).batch(0, range(300))
    assert set(batch["input_ids"][:, 0].tolist()) == set(range(12))
    assert (batch["input_ids"].diff() == 1).all()
    assert (batch["shift_labels"] == batch["input_ids"] + 1).all()


def test_a_window_depends_on_seed_epoch_and_position_alone():
    def start(seed, epoch, positions):
        return RandomWindows(counting(10_000), 8, 10, seed).batch(epoch, positions)["input_ids"][-1, 0].item()

    assert start(1, 2, [3]) == start(1, 2, [0, 7, 3])
    assert len({start(1, 2, [3]), start(0, 2, [3]), start(1, 0, [3]), start(1, 2, [0])}) == 4


@pytest.mark.parametrize("length", [2, 17, 18, 24])
def test_consecutive_windows_predict_each_token_once(length):
    windows = ConsecutiveWindows(counting(length), 8)
    batch = windows.batch(0, range(len(windows) + 2))
    assert batch["shift_labels"][batch["shift_labels"] != -100].tolist() == list(range(1, length))
    assert len(batch.lengths) == len(windows)


def test_the_last_hundredth_is_held_out():
    train, held_out = counting(1099).hold_out()
    assert held_out.read(0, 99).tolist() == list(range(1089, 1099))
    assert train.read(1080, 2000).tolist() == list(range(1080, 1089))
