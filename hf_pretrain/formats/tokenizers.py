"""One way in for a tokenizer that is given apart from a model."""

import os
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend

from hf_pretrain.errors import InputError
from hf_pretrain.formats.loading import explained, is_hub_name

_USUAL_EOS_TOKENS = ("<|endoftext|>", "</s>", "<eos>")


def load_tokenizer(path: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """Load a folder, a Hub name or a bare `tokenizer.json`. No code from the files is run."""
    local = Path(path).expanduser()
    if not local.exists() and (local.suffix in (".json", ".model") or not is_hub_name(os.fspath(path))):
        raise InputError(f"{local}: no such file or folder. Give a tokenizer's file, folder or Hub name.")
    with explained(f"{local}: cannot read the tokenizer"):
        if not local.is_file():
            return AutoTokenizer.from_pretrained(local if local.is_dir() else path, trust_remote_code=False)
        tokenizer = TokenizersBackend(tokenizer_file=str(local))
    # The file lists its special tokens, but not their roles.
    tokenizer.eos_token = next((token for token in _USUAL_EOS_TOKENS if token in tokenizer.get_added_vocab()), None)
    return tokenizer
