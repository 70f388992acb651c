"""Which files make up a run."""

from pathlib import Path

from hf_pretrain import models

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "merges.txt")

# The source files that may be saved with one of our models or tokenizers.
CODE_FILES = tuple(sorted(path.name for path in Path(models.__file__).parent.glob("[!_]*.py")))
# Files of a replaced tokenizer or model that a loader might mix with the new one's.
STALE_TOKENIZER_FILES = (
    *TOKENIZER_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "special_tokens_map.json",
    "tokenization_sentencepiece.py",
)
STALE_FILES = (
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "adapter_config.json",
    "adapter_model.*",
    *CODE_FILES,
    *STALE_TOKENIZER_FILES,
)
