import numpy as np
import pytest
import torch

from hf_pretrain.runs.ppo import RandomWalks


def walks_from(walk, exits):
    yield walk
    if len(walk) < 7:
        for node in exits[walk[-1]]:
            yield from walks_from(walk + node, exits)


def test_the_default_graph_is_the_published_one():
    task, generator = RandomWalks(), np.random.default_rng(0)
    assert sum(map(len, task.exits.values())) == 51
    assert {task.shortest[start] for start in task.starts} == {2, 3, 4, 5}
    assert np.mean(task.reward([task.uniform_walk(generator) for _ in range(4000)])) == pytest.approx(0.352, abs=0.02)


@pytest.mark.parametrize("seed", [1000, 0, 1, 2])
def test_the_best_walk_from_every_start_scores_one(seed):
    task = RandomWalks(seed)
    for start in task.starts:
        if task.shortest[start] <= 7:
            assert max(task.reward(list(walks_from(start, task.exits)))) == 1


def test_scores_on_a_graph_small_enough_to_work_out():
    task = RandomWalks()
    task.exits, task.shortest = {"a": [], "b": ["a", "c"], "c": ["b"]}, {"b": 2, "c": 3}
    samples = ["ba", "bcba", "cba<eos>", "baccc", "ca", "b", "bc<eos>", "bcbcbcbcba"]
    assert task.reward(samples) == [1, 6 / 8, 1, 1, 0, 0, 0, 0]


def test_pretraining_depends_on_its_seed_alone():
    def weights(seed):
        torch.rand(1)
        return RandomWalks().pretrain(seed, steps=2).lm_head.weight

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))
