"""Runs the PPO recipe's default task with three seeds, and scores the policies that it saves. The optimum is 1.

python -m benchmarks.ppo_random_walks [recipe flags]

The figures are computed here from walks that transformers' `generate` samples, at temperature 1.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain.recipes import train_ppo
from hf_pretrain.runs.ppo import RandomWalks

WALKS_FROM_A_NODE, MOVES, BAR = 100, 9, 0.95


def score(policy: PreTrainedModel, task: RandomWalks) -> float:
    prompts = task.tokenizer(task.starts * WALKS_FROM_A_NODE, return_tensors="pt")
    torch.manual_seed(0)
    walks = policy.generate(**prompts, max_new_tokens=MOVES, do_sample=True, top_k=0)
    return statistics.mean(task.reward(task.tokenizer.batch_decode(walks)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options, flags = parser.parse_known_args()
    task, rows, scores = RandomWalks(), [], []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            train_ppo.main([*flags, "--seed", str(seed), "--output_dir", folder])
            seconds = time.perf_counter() - start
            scores.append(score(AutoModelForCausalLM.from_pretrained(folder), task))
        generator = np.random.default_rng(seed)
        uniform = task.reward([task.uniform_walk(generator) for _ in task.starts * WALKS_FROM_A_NODE])
        figures = statistics.mean(uniform), score(task.pretrain(seed), task), scores[-1]
        rows.append((seed, *(f"{figure:.3f}" for figure in figures), f"{seconds:.0f} s"))
    print(f"\n{describe_machine(['torch', 'transformers'])}\n")
    print(markdown_table(["seed", "uniform walks", "pretrained", "after PPO", "run"], rows))
    print(
        f"\nThe lowest is {min(scores):.3f} of the optimum, which {'meets' if min(scores) >= BAR else 'misses'} {BAR}."
    )


if __name__ == "__main__":
    main()
