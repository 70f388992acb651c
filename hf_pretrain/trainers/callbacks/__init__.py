"""Callbacks that report on a run: its curves, progress bar, samples and throughput."""

from hf_pretrain.trainers.callbacks.samples import SampleGeneration

__all__ = ["SampleGeneration"]
