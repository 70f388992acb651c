"""Text data: reading files, tokenizing, and cutting into rows. The names here are public, and the modules are not."""

from hf_pretrain.data.text.corpus import Corpus
from hf_pretrain.data.text.long_text import ConsecutiveWindows, LongText, RandomWindows, TokenSequence, demo_text
from hf_pretrain.data.text.shard_writing import tokenize_to_shards
from hf_pretrain.data.text.tokenizing import LengthFilter
from hf_pretrain.files.finding import notify_of_overlap

__all__ = [
    "ConsecutiveWindows",
    "Corpus",
    "LengthFilter",
    "LongText",
    "RandomWindows",
    "TokenSequence",
    "demo_text",
    "notify_of_overlap",
    "tokenize_to_shards",
]
