"""Muon, the weights that it suits, initial weights and learning-rate schedules."""

from hf_pretrain.optim.initialization import zero_output_projections

__all__ = ["zero_output_projections"]
