"""A deletion screen with the shape of Geneformer V1, against `BertForMaskedLM` as Geneformer's perturber calls it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset, load_from_disk
from transformers import BertConfig, BertForMaskedLM

from benchmarks.harness.report import Headline, Report, against_peers
from benchmarks.harness.settings import Settings, real_data
from benchmarks.harness.training import OURS
from benchmarks.harness.turns import Clock, Side, take_turns

PLAIN = "BertForMaskedLM, as Geneformer calls it"
CELLS = "cells/pbmc_facs_2048.dataset"
QUARTILES = (467, 580, 788)  # Of the lengths of those cells.
PLAIN_BATCH = 100  # Geneformer's default.


class Shape(NamedTuple):
    layers: int = 6
    width: int = 256
    heads: int = 4
    feed_forward: int = 512
    vocab: int = 25_426
    has_cls: bool = False

    @property
    def special_tokens(self) -> list[str]:
        return ["<pad>", "<mask>", *["<cls>", "<eos>"] * self.has_cls]

    def shrunk(self) -> "Shape":
        return self._replace(layers=3, width=32, heads=4, feed_forward=64, vocab=96)

    def random_cell(self, length: int) -> list[int]:
        genes = np.random.default_rng(length).permutation(range(len(self.special_tokens), self.vocab))[:length].tolist()
        return [2, *genes, 3] if self.has_cls else genes


class Screen(NamedTuple):
    """Cells, and how many genes to delete in turn from each: a run of ranks from its middle, or by default all."""

    cells: list[list[int]]
    genes: int | None = None

    def positions(self, cell: list[int], shape: Shape) -> range:
        if self.genes is None:
            return range(shape.has_cls, len(cell) - shape.has_cls)
        return range(len(cell) // 2, len(cell) // 2 + self.genes)


Run = Callable[[], list[np.ndarray]]
"""Returns the cosines."""


def ours(model: BertForMaskedLM, shape: Shape, screen: Screen) -> Run:
    from hf_pretrain.cells import perturb_cells
    from hf_pretrain.data.cells.vocabulary import GeneVocabulary

    names = [*shape.special_tokens, *(f"gene{token}" for token in range(len(shape.special_tokens), shape.vocab))]
    vocabulary = GeneVocabulary.load({name: token for token, name in enumerate(names)})

    def run(cells: list[list[int]], genes: Any) -> np.ndarray:
        scores = perturb_cells(model, Dataset.from_dict({"input_ids": cells}), vocabulary, genes=genes, screen=True)
        return scores["cosine"].to_numpy()

    if screen.genes is None:
        return lambda: [run(screen.cells, "all")]
    return lambda: [run([cell], [names[cell[at]] for at in screen.positions(cell, shape)]) for cell in screen.cells]


def plain(model: BertForMaskedLM, shape: Shape, screen: Screen) -> Run:
    """Only the model's calls and the cosines. Geneformer's own perturber also builds a dataset for each cell."""

    def states(input_ids: torch.Tensor) -> torch.Tensor:
        outputs = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), output_hidden_states=True)
        return outputs.hidden_states[-2]

    @torch.no_grad()
    def run(tokens: list[int]) -> np.ndarray:
        cell = torch.tensor(tokens, device=model.device)
        original, cosines = states(cell[None])[0], []
        columns = torch.arange(len(cell) - 1, device=model.device)
        compared = slice(1 if shape.has_cls else None)
        for deleted in torch.tensor(screen.positions(tokens, shape), device=model.device).split(PLAIN_BATCH):
            kept = columns + (columns >= deleted[:, None])
            by_token = F.cosine_similarity(states(cell[kept])[:, compared], original[kept[:, compared]], dim=-1)
            cosines.append(by_token.mean(1))
        return torch.cat(cosines).cpu().numpy()

    return lambda: [run(cell) for cell in screen.cells]


def time_screen(side: Callable[..., Run], shape: Shape, screen: Screen, device: str, clock: Clock) -> None:
    config = BertConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=shape.feed_forward,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        max_position_embeddings=2048,
        hidden_act="relu",
    )
    torch.manual_seed(0)
    run = side(BertForMaskedLM(config).to(device).eval(), shape, screen)
    clock.start()
    while True:
        clock.notes["mean_cosine"] = float(np.concatenate(run()).mean())
        clock.lap()


def sides(shape: Shape, screen: Screen, device: str) -> dict[str, Side]:
    return {
        name: partial(time_screen, side, shape, screen, device) for name, side in {OURS: ours, PLAIN: plain}.items()
    }


def compare(settings: Settings) -> Report:
    """A whole screen would take the plain model many minutes, so each cell gives a run of ranks from its middle."""
    shape, genes = (Shape().shrunk(), 4) if settings.quick else (Shape(), 20)
    folder = None if settings.quick else real_data(CELLS)
    if folder:
        dataset = load_from_disk(str(folder))
        lengths = np.array(dataset["length"][:])
        cells = [dataset[int(np.abs(lengths - length).argmin())]["input_ids"] for length in QUARTILES]
    else:
        cells = [shape.random_cell(length // 20 if settings.quick else length) for length in QUARTILES]
    results = take_turns(sides(shape, Screen(cells, genes), settings.device), settings, seconds=80)
    found, expected = (side.notes["mean_cosine"] for side in results.values())
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)

    model = f"{shape.layers} layers of width {shape.width}"
    data = "real blood cells (Zheng et al. 2017)" if folder else "random cells (stand-ins)"
    about = (
        f"{model} in fp32. A turn deletes {genes} genes of consecutive ranks, one at a time, from each of three {data} "
        f"with {', '.join(f'{len(cell):,}' for cell in cells)} genes. The plain model takes a cell's {genes} copies as "
        f"one batch. At Geneformer's default of {PLAIN_BATCH} it needs more memory still."
    )
    headline = Headline("Perturbation", f"{model}, a deletion screen, fp32", [OURS, PLAIN])
    return Report([about, against_peers(results, "turn")], results, headline)
