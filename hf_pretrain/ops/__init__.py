"""Kernels: tensors in, tensors out, each beside a plain PyTorch reference."""

from hf_pretrain.ops.document_attention import DocumentLayout, document_attention
from hf_pretrain.ops.linear_cross_entropy import linear_cross_entropy
from hf_pretrain.ops.wkv import wkv
from hf_pretrain.ops.wkv7 import wkv7

__all__ = ["DocumentLayout", "document_attention", "linear_cross_entropy", "wkv", "wkv7"]
