"""Checks, then times, `WorldTokenizer` against a plain Python trie, on a text at two lengths and without its spaces.

python -m benchmarks.world_tokenizer rwkv_vocab_v20230424.txt wikitext2_valid.txt

Ours is the public `encode`. A figure is the best of several turns, and leaves out building the tries.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import WorldTokenizer
from hf_pretrain.models.tokenization_world import read_vocabulary


class PlainTrie:
    """Nested dictionaries. It reads on while a token could follow, and goes back to the last whole one."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.root: dict[int | None, Any] = {}
        for index, token in enumerate(tokens, 1):
            node = self.root
            for byte in token:
                node = node.setdefault(byte, {})
            node[None] = index

    def encode(self, text: str) -> list[int]:
        data, ids, start = text.encode(), [], 0
        size, root = len(data), self.root
        while start < size:
            node, position = root, start
            while position < size and (child := node.get(data[position])) is not None:
                node, position = child, position + 1
                if None in node:
                    index, start = node[None], position
            ids.append(index)
        return ids


def best_seconds(sides: Sequence[Callable[[str], object]], text: str, turns: int) -> list[float]:
    best = [float("inf")] * len(sides)
    for _ in range(turns):
        for side, encode in enumerate(sides):
            start = time.perf_counter()
            encode(text)
            best[side] = min(best[side], time.perf_counter() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("vocabulary", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--characters", type=int, default=1_000_000, help="the longer of the two lengths")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    ours, plain = WorldTokenizer(options.vocabulary), PlainTrie(read_vocabulary(options.vocabulary))
    prose = options.text.read_text(encoding="utf-8")
    texts = {"as it is": prose, "no white space": "".join(prose.split()), "one letter": "a", "only spaces": " "}
    rows = []
    for name, source in texts.items():
        for length in (options.characters // 10, options.characters):
            text = (source * (length // len(source) + 1))[:length]
            if ours.encode(text) != plain.encode(text):
                raise SystemExit(f"The ids differ on the text {name}.")
            seconds = best_seconds([ours.encode, plain.encode], text, options.turns)
            speeds = [f"{len(text.encode()) / each / 1e6:.1f}" for each in seconds]
            rows.append([name, f"{length:,}", *speeds, f"{seconds[1] / seconds[0]:.2f}x"])
    print(describe_machine(["transformers"]), end="\n\n")
    print(markdown_table(["text", "characters", "ours, MB/s", "plain trie, MB/s", "speed"], rows))


if __name__ == "__main__":
    main()
