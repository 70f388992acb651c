"""The token that a text starts from when its tokenizer adds none, in training and in generation."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pretrain.models.tokenization_sentencepiece import SentencePieceTokenizer


def default_start(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the id that generation starts from with no prompt: BOS, or else EOS."""
    # A SentencePieceTokenizer that adds no BOS added none in training, so its models start texts after EOS.
    if tokenizer.bos_token_id is None or isinstance(tokenizer, SentencePieceTokenizer):
        return tokenizer.bos_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    return tokenizer.bos_token_id


def added_start(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the id that the tokenizer itself puts before every text, if there is one."""
    first = tokenizer.encode("a")[:1]
    return first[0] if first and first != tokenizer.encode("a", add_special_tokens=False)[:1] else None


def missing_start(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the id to put before each document, or None if the tokenizer adds its own."""
    return default_start(tokenizer) if added_start(tokenizer) is None else None


def record_start(model: Any, token_id: int) -> None:
    """Note in the generation config, which is saved with the model, that its documents began with this token."""
    if (config := getattr(model, "generation_config", None)) is not None:
        config.bos_token_id = config.document_start_token_id = token_id
        config._from_model_config = False  # transformers would otherwise rebuild it from the model's config.


def recorded_start(model: Any) -> int | None:
    """Return the token that `record_start` noted."""
    return getattr(getattr(model, "generation_config", None), "document_start_token_id", None)
