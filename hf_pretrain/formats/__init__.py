"""Other projects' checkpoints and settings."""

from hf_pretrain.formats.loading import load_pretrained

__all__ = ["load_pretrained"]
