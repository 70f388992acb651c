"""Loading and converting models and tokenizers, and the registry of model families."""

# Importing a family's module registers it. Add a new one to this line.
from hf_pretrain.formats import llama_variants, rwkv4, rwkv7  # noqa: F401
from hf_pretrain.formats.families import Exporter, ModelFamily, PthReader, StockReader, register_family
from hf_pretrain.formats.loading import load_pretrained

__all__ = ["Exporter", "ModelFamily", "PthReader", "StockReader", "load_pretrained", "register_family"]
