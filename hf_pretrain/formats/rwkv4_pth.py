"""Reads and writes the original RWKV-4 checkpoint: a `.pth` of named tensors, with `vocab.json` beside it.

There is no config, so sizes come from the tensors' shapes. `vocab.json` maps decimal ids to characters, in UTF-16,
and has no special tokens. Reading keeps the model's size, and maps our special tokens to characters (`stand_ins`).
Writing removes their rows, so the file always has the size that the original code computes from its corpus.
"""

import codecs
import functools
import json
import re
import unicodedata
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.files.limits import LARGEST_DICTIONARY, check_file, parse_json
from hf_pretrain.formats.families import ModelAndTokenizer
from hf_pretrain.formats.reading import require_shapes, save_tensors
from hf_pretrain.models.configuration_rwkv4 import Rwkv4Config
from hf_pretrain.models.modeling_rwkv4 import Rwkv4ForCausalLM
from hf_pretrain.models.tokenization_char import CharTokenizer

ORIGINAL_NAMES = {
    "embeddings": "emb",
    "pre_ln": "ln0",
    "attention": "att",
    "feed_forward": "ffn",
    "ffn_pre": "ffnPre",
    "time_mix_key": "time_mix_k",
    "time_mix_value": "time_mix_v",
    "time_mix_receptance": "time_mix_r",
}
ORIGINAL_EPSILON = 1e-5
CURE = "Give a trained-N.pth from RWKV-4, or a checkpoint of RWKV-7; other versions of RWKV are not supported."
VOCAB_NAME = "vocab.json"
_VOCAB_CURE = "Use the vocab.json that the training run wrote."


def is_rwkv4(tensors: dict[str, Tensor]) -> bool:
    """Return whether a file has RWKV-4's channel-mix, and not the norm over heads that later versions add."""
    return any(key.endswith(".ffn.time_mix_r") for key in tensors) and not any(".ln_x." in key for key in tensors)


def read_rwkv4(path: Path, tensors: dict[str, Tensor], dtype: torch.dtype | None) -> ModelAndTokenizer:
    """Build a model from a file's tensors. With no `dtype`, use the narrowest that holds every weight exactly."""
    copy_mask = tensors.pop("copy_mask", None)
    config = config_from_shapes(path, tensors)
    check_shapes(path, tensors, config)
    config.dtype = dtype or functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors.values()})

    tokenizer = read_vocab_beside(path, config.vocab_size)
    if tokenizer is not None:
        config.stand_ins = stand_ins_for(tokenizer)
    if copy_mask is not None and copy_mask.ndim == 2:  # headQK's causal mask, of shape (context, context).
        config.context_length = len(copy_mask)
    else:
        notify_once(f"{path} does not record its context length. Taking it to be {config.context_length}.")

    model = empty_model(config)
    # Copies, because DeepSpeed saves its weights as views of one buffer, which safetensors cannot store.
    weights = {key: tensors.pop(original_key(key)).to(config.dtype, copy=True) for key in model.state_dict()}
    model.load_state_dict(weights, assign=True)
    return model.eval(), tokenizer


def write_pth(model: Rwkv4ForCausalLM, tokenizer: PreTrainedTokenizerBase | None, path: Path) -> None:
    """Write the weights under their original names, and a character tokenizer as `vocab.json` beside them."""
    config = model.config
    tensors = {original_key(key): tensor for key, tensor in model.state_dict().items()}
    if config.head_qk_dim:  # The original loads strictly, and this constant is part of its state.
        tensors["copy_mask"] = torch.ones(config.context_length, config.context_length, dtype=model.dtype).tril()
    if isinstance(tokenizer, CharTokenizer):
        for key in ("emb.weight", "head.weight"):
            tensors[key] = tensors[key][: len(tokenizer.characters)].clone()
        write_vocab(tokenizer, path.with_name(VOCAB_NAME))
        if config.vocab_size > len(tokenizer.characters):
            notify_once(f"{VOCAB_NAME} holds only characters, so the pad, EOS and unknown tokens are left out.")
    elif tokenizer is not None:
        notify_once(f"{VOCAB_NAME} holds only characters, so this tokenizer is not written. Keep its files.")
    save_tensors(tensors, path)


def why_not_pth(config: Rwkv4Config, tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    """Return why the original code cannot run this model, or None if it can."""
    fixed = {
        "attention_hidden_size": config.hidden_size,
        "intermediate_size": 4 * config.hidden_size,
        "layer_norm_epsilon": ORIGINAL_EPSILON,
    }
    for name, value in fixed.items():
        if getattr(config, name) != value:
            return f"the original code fixes {name} at {value}, and this model has {getattr(config, name)}"
    if isinstance(tokenizer, CharTokenizer) and len(tokenizer) > tokenizer.vocab_size:
        return f"{VOCAB_NAME} cannot hold the tokens that were added to this tokenizer"
    return None


def original_key(key: str) -> str:
    """Return the original code's name for one of our weights."""
    return ".".join(ORIGINAL_NAMES.get(part, part) for part in key.removeprefix("rwkv.").split("."))


def config_from_shapes(path: Path, tensors: dict[str, Tensor]) -> Rwkv4Config:
    """Infer the config from the tensors' names and shapes."""

    def rows(pattern: str) -> int | None:
        return next((len(value) for key, value in tensors.items() if re.fullmatch(pattern, key) and value.ndim), None)

    blocks = {key.split(".")[1] for key in tensors if key.startswith("blocks.")}
    embedding = tensors.get("emb.weight", torch.empty(0))
    if embedding.ndim != 2 or not embedding.numel() or not blocks:
        raise InputError(f"{path}: lacks the emb.weight matrix or the blocks of an RWKV model. {CURE}")
    return Rwkv4Config(
        vocab_size=embedding.shape[0],
        hidden_size=embedding.shape[1],
        num_hidden_layers=len(blocks),
        attention_hidden_size=rows(r"blocks\.\d+\.att\.key\.weight") or None,
        intermediate_size=rows(r"blocks\.\d+\.ffn\.key\.weight") or None,
        head_qk_dim=rows(r"head_[qk]\.weight") or 0,
        ffn_pre=any(".ffnPre." in key for key in tensors),
    )


def empty_model(config: Rwkv4Config) -> Rwkv4ForCausalLM:
    """Build a model on the meta device, where its weights take no memory."""
    with torch.device("meta"):
        return Rwkv4ForCausalLM(config)


def check_shapes(path: Path, tensors: dict[str, Tensor], config: Rwkv4Config) -> None:
    """Raise `InputError` unless the tensors are exactly those of a model with this config."""
    needed = {original_key(key): tensor for key, tensor in empty_model(config).state_dict().items()}
    require_shapes(path, tensors, needed, CURE)


def read_vocab_beside(path: Path, size: int) -> CharTokenizer | None:
    """Read the `vocab.json` next to a `.pth`, which must have `size` characters. Return None if there is none."""
    vocab_path = path.with_name(VOCAB_NAME)
    if not vocab_path.exists():
        notify_once(f"{path} has no {VOCAB_NAME} beside it, so the model comes without a tokenizer.")
        return None
    tokenizer = read_vocab(vocab_path)
    if len(tokenizer.characters) != size:
        found = counted(len(tokenizer.characters), "character")
        raise InputError(
            f"{vocab_path}: has {found}, but {path.name} was trained on {size}. "
            f"Each run of the original overwrites {VOCAB_NAME}: use the one from this model's corpus."
        )
    return tokenizer


def stand_ins_for(tokenizer: CharTokenizer) -> list[list[int]]:
    """Pair each special token's id with the character that the model reads in its place.

    The original reads an unknown character as a space, and its closest match for EOS is a newline.
    """
    space, newline = (max(tokenizer.characters.find(character), 0) for character in " \n")
    return [[tokenizer.pad_token_id, space], [tokenizer.eos_token_id, newline], [tokenizer.unk_token_id, space]]


def read_vocab(path: Path) -> CharTokenizer:
    """Read an original `vocab.json` as a tokenizer with the same ids."""
    check_file(path, LARGEST_DICTIONARY, "a vocabulary")
    try:
        # Given bytes, json tells UTF-8, UTF-16 and UTF-32 apart, with or without a BOM. Pairs keep repeated ids.
        entries = parse_json(path.read_bytes(), path, object_pairs_hook=tuple)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). {_VOCAB_CURE}") from error
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not valid {error.encoding}"
        raise InputError(f"{path}: {problem}. Save the whole file as UTF-8 or UTF-16.") from error
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise InputError(f"{place}: not JSON ({error.msg}). {_VOCAB_CURE}") from error

    if not isinstance(entries, tuple) or not all(key.isdecimal() and isinstance(value, str) for key, value in entries):
        raise InputError(f'{path}: does not map ids to characters, as in {{"0": "a", "1": "b"}}. {_VOCAB_CURE}')
    characters = {int(key): recompose(character) for key, character in entries}
    gaps = [index for index in range(len(entries)) if index not in characters]
    if gaps:
        size = counted(len(entries), "entry", "entries")
        raise InputError(f"{path}: has {size}, but none with id {gaps[0]}. {_VOCAB_CURE}")
    try:
        return CharTokenizer.from_characters([characters[index] for index in range(len(entries))])
    except ValueError as error:
        raise InputError(f"{path}: {error} {_VOCAB_CURE}") from error


def recompose(character: str) -> str:
    """Rejoin an accent that an editor split from its letter. Single characters stay, as NFC would change some."""
    return unicodedata.normalize("NFC", character) if len(character) > 1 else character


def write_vocab(tokenizer: CharTokenizer, path: Path) -> None:
    """Write `vocab.json` as the original does, in UTF-16 with a BOM."""
    text = json.dumps(dict(enumerate(tokenizer.characters)), ensure_ascii=False)
    path.write_bytes(codecs.BOM_UTF16_LE + text.encode("utf-16-le"))
