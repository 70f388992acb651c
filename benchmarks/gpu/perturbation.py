"""Whole deletion screens with Geneformer V1 and V2-104M in fp32, against `BertForMaskedLM` as Geneformer calls it."""

from benchmarks.comparisons.perturbation import PLAIN_BATCH, Screen, Shape, sides
from benchmarks.gpu.comparison import Comparison
from benchmarks.harness.settings import Settings

# The lengths are the 10th, 30th, ..., 90th percentiles of 3,774 blood cells' (Zheng et al. 2017), and their median.
MODELS = {
    "V1": (Shape(), [393, 487, 580, 723, 1237]),
    "V2-104M": (Shape(layers=12, width=768, heads=12, feed_forward=3072, vocab=20_275, has_cls=True), [580]),
}


def comparison(name: str, shape: Shape, lengths: list[int]) -> Comparison:
    screen = Screen([shape.random_cell(length) for length in lengths])
    about = (
        f"{shape.layers} layers of width {shape.width}, in fp32. A lap deletes each gene in turn from cells of "
        f"{', '.join(f'{length:,}' for length in lengths)} random genes. The plain model's batch is {PLAIN_BATCH}."
    )
    tokens = sum(length * (len(cell) - 1) for length, cell in zip(lengths, screen.cells, strict=True))
    return Comparison(f"Perturbation with {name}", about, sides(shape, screen, "cuda"), tokens, None, lambda _: {})


def comparisons(settings: Settings) -> list[Comparison]:
    if settings.quick:
        return [comparison(name, shape.shrunk(), [20]) for name, (shape, _) in MODELS.items()]
    return [comparison(name, *sizes) for name, sizes in MODELS.items()]
