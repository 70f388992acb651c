"""Using a trained cell model: loading it, and its embeddings with their files and pictures."""

from hf_pretrain.cells.embeddings import embed_cells

__all__ = ["embed_cells"]
