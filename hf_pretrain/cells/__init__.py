"""Uses a trained cell model: loads it, computes embeddings, and writes them as files and pictures."""

from hf_pretrain.cells.embeddings import embed_cells

__all__ = ["embed_cells"]
