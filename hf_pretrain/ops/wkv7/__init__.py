"""RWKV-7's recurrence."""

from hf_pretrain.ops.wkv7.dispatch import wkv7

__all__ = ["wkv7"]
