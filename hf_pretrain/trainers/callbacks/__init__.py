"""Callbacks that report on a run: its curves, progress bar, samples and throughput."""

from hf_pretrain.trainers.callbacks.figures import Figures
from hf_pretrain.trainers.callbacks.samples import SampleGeneration

__all__ = ["Figures", "SampleGeneration"]
