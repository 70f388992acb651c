"""Fast paths: tensors in, tensors out."""

from hf_pretrain.ops.wkv import wkv

__all__ = ["wkv"]
