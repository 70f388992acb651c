"""RWKV-4's WKV recurrence."""

from hf_pretrain.ops.wkv.dispatch import choose_backend, wkv

__all__ = ["choose_backend", "wkv"]
