"""Uses a trained cell model: embeds cells and genes, perturbs cells, and writes the results as files and pictures."""

from hf_pretrain.cells.averages import embed_genes, state_embeddings
from hf_pretrain.cells.embeddings import embed_cells
from hf_pretrain.cells.perturbation import perturb_cells

__all__ = ["embed_cells", "embed_genes", "perturb_cells", "state_embeddings"]
