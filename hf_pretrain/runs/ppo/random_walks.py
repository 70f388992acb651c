"""A task with a known optimum: from any node of a directed graph, take the shortest walk to node `a`.

It comes from the Decision Transformer paper (Chen et al., 2021), by way of trlX. A node is a letter, and a prompt is
the node to start from.
"""

import functools
import itertools
import string
from collections.abc import Sequence

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.data.prompts import Prompt
from hf_pretrain.distributed.shards import unsharded
from hf_pretrain.models.tokenization_char import CharTokenizer
from hf_pretrain.runs.ppo.task import Task
from hf_pretrain.runs.rl.task import Function
from hf_pretrain.trainers.rl.rewards import padded

NODES = string.ascii_lowercase[:21]
GOAL = "a"
LONGEST_WALK = 10
_EDGE_PROBABILITY = 0.1
_PRETRAINING_WALKS = 1000
_PRETRAINING_BATCH = 50
_EVALUATION_WALKS_FROM_A_NODE = 20


class RandomWalks:
    """A random graph and its reward. The default seed draws trlX's graph, on which uniform walks score 0.35."""

    def __init__(self, seed: int = 1000) -> None:
        generator = np.random.RandomState(seed)
        self.shortest: dict[str, int] = {}
        """The length in nodes of the shortest walk from each node to the goal, both ends included."""
        while len(self.shortest) < len(NODES):  # Draw graphs until every node can reach the goal.
            edges = generator.rand(len(NODES), len(NODES)) > 1 - _EDGE_PROBABILITY
            np.fill_diagonal(edges, False)
            self.exits = {node: [NODES[to] for to in row.nonzero()[0]] for node, row in zip(NODES, edges, strict=True)}
            self.exits[GOAL] = []
            self.shortest = self._distances()
        self.starts = [node for node in NODES if node != GOAL]
        self.tokenizer = CharTokenizer.from_characters(NODES)

    def reward(self, samples: Sequence[str], **_: object) -> list[float]:
        """Score each walk, from 1 for a shortest one to 0 for one that makes an illegal move or never arrives."""
        return [(LONGEST_WALK - self._length(walk)) / (LONGEST_WALK - self.shortest[walk[0]]) for walk in samples]

    def uniform_walk(self, generator: np.random.Generator) -> str:
        """Draw a walk that takes a random exit at each node, up to the goal or the length limit."""
        walk = str(generator.choice(self.starts))
        while walk[-1] != GOAL and len(walk) < LONGEST_WALK:
            walk += generator.choice(self.exits[walk[-1]])
        return walk

    def pretrain(self, seed: int, steps: int = 120) -> LlamaForCausalLM:
        """Train a tiny Llama to imitate uniform walks. It depends only on the seed, so a resumed run gets the same."""
        generator, eos, pad = np.random.default_rng(seed), self.tokenizer.eos_token_id, self.tokenizer.pad_token_id
        walks = [self.uniform_walk(generator) for _ in range(_PRETRAINING_WALKS)]
        rows = [[*map(NODES.index, walk), eos][:LONGEST_WALK] for walk in walks]
        input_ids = padded(rows, pad, torch.device("cpu"))["input_ids"]
        config = LlamaConfig(
            vocab_size=len(self.tokenizer),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=2 * LONGEST_WALK,
            bos_token_id=None,
            eos_token_id=eos,
            pad_token_id=pad,
        )
        with unsharded(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = LlamaForCausalLM(config)
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1, end_factor=0, total_iters=steps)
        for _ in range(steps):
            batch = input_ids[generator.choice(len(walks), _PRETRAINING_BATCH, replace=False)]
            model(batch, labels=batch.masked_fill(batch == pad, -100), use_cache=False).loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return model.eval()

    def _distances(self) -> dict[str, int]:
        """Return the length of the shortest walk from each node that reaches the goal within the length limit."""
        distances = {GOAL: 1}
        for length in range(2, LONGEST_WALK):
            reached = [node for node in NODES if any(to in distances for to in self.exits[node])]
            distances = dict.fromkeys(reached, length) | distances
        return distances

    def _length(self, walk: str) -> int:
        """Return the walk's length up to the goal, or `LONGEST_WALK` if it does not legally get there."""
        for length, (node, following) in enumerate(itertools.pairwise(walk[:LONGEST_WALK]), 2):
            if following not in self.exits[node]:
                break
            if following == GOAL:
                return length
        return LONGEST_WALK


class RandomWalksTask(Task):
    """The default task, which needs no files and no network. Its policy is a tiny Llama, pretrained at the start."""

    @functools.cached_property
    def _walks(self) -> RandomWalks:
        return RandomWalks()

    def _check_options(self) -> None:
        self._refuse_inputs_without_a_policy()
        self.options.notify_of_unused("--throughput", *self.options.architecture)

    def _new_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._walks.tokenizer

    def _new_policy(self) -> PreTrainedModel:
        return self._walks.pretrain(self.args.seed)

    def _new_prompts(self) -> list[str]:
        return self._walks.starts

    def _default_eval_prompts(self) -> list[Prompt]:
        return self.prompts * _EVALUATION_WALKS_FROM_A_NODE

    def _default_reward(self) -> Function:
        return self._walks.reward
