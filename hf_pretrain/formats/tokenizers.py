"""Loads a tokenizer from a folder, the Hub or a bare file."""

import os
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend

from hf_pretrain.errors import InputError
from hf_pretrain.files.writing import read_json_object
from hf_pretrain.formats.families import FAMILIES, STOCK, ModelFamily
from hf_pretrain.formats.reading import explained, is_hub_name
from hf_pretrain.formats.sentencepiece_file import require_whole
from hf_pretrain.models.tokenization_sentencepiece import SentencePieceTokenizer
from hf_pretrain.models.tokenization_world import VOCABULARY_NAME, WorldTokenizer, is_vocabulary

_USUAL_EOS_TOKENS = ("<|endoftext|>", "</s>", "<eos>")


def load_tokenizer(path: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """Load a folder, a Hub name, or a bare `tokenizer.json`, sentencepiece or World file. None of its code is run."""
    local = Path(path).expanduser()
    if not local.exists() and (local.suffix in (".json", ".model", ".txt") or not is_hub_name(os.fspath(path))):
        raise InputError(f"{local}: no such file or folder. Give a tokenizer's file, folder or Hub name.")
    failure = "cannot read the tokenizer" if local.exists() else "no such file or folder, and the Hub gave no tokenizer"
    with explained(f"{local}: {failure}"):
        if local.is_file():
            return _read_file(local)
        if local.is_dir():
            return _read_folder(local)
        return AutoTokenizer.from_pretrained(path, trust_remote_code=False)


def _read_file(path: Path) -> PreTrainedTokenizerBase:
    """Load a `tokenizer.json`, a sentencepiece model or a World vocabulary, whichever the file is."""
    if path.name == VOCABULARY_NAME or is_vocabulary(path):
        return WorldTokenizer(path)
    with path.open("rb") as file:
        is_json = file.read(1) == b"{" or path.suffix == ".json"
    if not is_json:
        require_whole(path)
        return SentencePieceTokenizer(path)
    tokenizer = TokenizersBackend(tokenizer_file=str(path))
    # The file lists its special tokens, but not their roles.
    tokenizer.eos_token = next((token for token in _USUAL_EOS_TOKENS if token in tokenizer.get_added_vocab()), None)
    return tokenizer


def _read_folder(folder: Path) -> PreTrainedTokenizerBase:
    """Load a saved tokenizer, or the only tokenizer file in a folder that has no tokenizer config."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    names = {file.name for file in files}
    if not names & {"tokenizer_config.json", "tokenizer.json", "merges.txt"}:
        candidates = [file for file in files if file.suffix == ".model" or file.name == VOCABULARY_NAME]
        if "tokenizer.model" in names:
            return _read_file(folder / "tokenizer.model")
        if len(candidates) > 1:
            raise InputError(f"{folder}: holds several tokenizers. Give one of them, such as {candidates[0]}.")
        if candidates or (len(files) == 1 and names != {"config.json"}):
            return _read_file((candidates or files)[0])

    family = _family_in(folder) if "tokenizer.model" in names and "tokenizer.json" not in names else STOCK
    if family.overrides_saved_tokenizer and family.tokenizer_class is not None:
        tokenizer = family.tokenizer_class.from_pretrained(folder)
    else:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if isinstance(tokenizer, SentencePieceTokenizer):
        require_whole(folder / "tokenizer.model")
    return tokenizer


def _family_in(folder: Path) -> ModelFamily:
    """Return the family that the folder's config.json names, or `STOCK`."""
    config = folder / "config.json"
    return FAMILIES.get(read_json_object(config).get("model_type", ""), STOCK) if config.is_file() else STOCK
