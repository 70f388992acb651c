import numpy as np
import pytest
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from benchmarks.comparisons.cell_order import BATCH, RANKS, read_lengths, resample, waste
from hf_pretrain import InputError, LengthGroupedSampler


@pytest.mark.parametrize("count", [0, 1, 5, 6, 7, 100, 1237, 70_001])
@pytest.mark.parametrize("longest", [3, 100_000])
def test_each_row_comes_once_and_the_longest_first(count, longest):
    lengths = np.random.default_rng(0).integers(0, longest, count)
    sampler = LengthGroupedSampler(lengths.tolist(), 3, world_size=2)
    order = list(sampler)
    assert sorted(order) == list(range(len(sampler))) == list(range(count))
    assert not count or (type(order[0]) is int and lengths[order[0]] == lengths.max())


def test_the_order_follows_the_seed_the_epoch_and_the_global_batch_alone():
    def order(batch_size=4, epoch=0, **options):
        sampler = LengthGroupedSampler(np.arange(500) % 37, batch_size, **options)
        sampler.set_epoch(epoch)
        np.random.seed(None)
        return tuple(sampler)

    assert order() == order(2, world_size=2) == order(1, world_size=4)
    assert len({order(), order(epoch=1), order(seed=1), order(epoch=1, seed=1)}) == 4


def test_accelerate_shares_it_out_once_and_sets_its_epoch():
    lengths, shares = np.arange(40) % 7, []
    for rank in range(2):
        loader = DataLoader(range(40), batch_size=4, sampler=LengthGroupedSampler(lengths, 4, world_size=2))
        loader = prepare_data_loader(loader, num_processes=2, process_index=rank)
        loader.set_epoch(3)
        shares.append([batch.tolist() for batch in loader])
    dealt = np.stack(shares, axis=1).flatten()
    assert dealt.tolist() == LengthGroupedSampler(lengths, 8).order(3).tolist()


@pytest.mark.parametrize("real", [False, True])
def test_twelve_ranks_waste_little(real, request):
    folder = str(request.getfixturevalue("shared") / "data/cells/pbmc_facs_2048.dataset") if real else None
    lengths = resample(read_lengths(folder), 144_000)
    assert waste(LengthGroupedSampler(lengths, BATCH, world_size=RANKS), lengths) < 0.03
    assert waste(LengthGroupedSampler(lengths, BATCH), lengths) > 0.25


def test_an_empty_batch_is_refused():
    with pytest.raises(InputError, match="at least 1"):
        LengthGroupedSampler([1], 0)
