"""Trains a lossless sentencepiece BPE on a random sample of a corpus, in bounded memory."""

import io
import re
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats.passages import PASSAGE_CHARACTERS, sample_passages
from hf_pretrain.models.tokenization_sentencepiece import SentencePieceTokenizer

__all__ = ["train_sentencepiece"]

RESERVED_PIECES = 4 + 256  # Unknown, BOS, EOS, pad and the bytes.
FEWEST_CHARACTERS = 128  # This many characters may get a piece, however small the vocabulary.

TRAINER_OPTIONS: dict[str, Any] = {
    "model_type": "bpe",
    "byte_fallback": True,
    "split_digits": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "pad_id": 3,
    "max_sentence_length": 4 * PASSAGE_CHARACTERS,  # In bytes. Longer sentences would be skipped.
    "hard_vocab_limit": False,
    "num_threads": 1,  # The count is stored in the file, which should not depend on the machine.
    "minloglevel": 2,
}


def train_sentencepiece(texts: Iterable[str], vocab_size: int, *, seed: int = 0) -> SentencePieceTokenizer:
    """Train a BPE with byte fallback and single digits. Its first pieces are `<unk>`, `<s>`, `</s>` and `<pad>`.

    Args:
        texts: Documents of any length, read once.
        vocab_size: The number of pieces. Text that cannot fill it gives fewer, with a notice.
        seed: Chooses the sample, if there are more than about 50 million characters.
    """
    from sentencepiece import SentencePieceTrainer

    if not RESERVED_PIECES < vocab_size < 2**31:
        raise InputError(
            f"vocab_size must be above {RESERVED_PIECES}, which the bytes and special tokens take, and below 2**31, "
            f"not {vocab_size}."
        )
    sample = sample_passages(texts, seed)
    sample = without_rare_characters(sample, limit=max((vocab_size - RESERVED_PIECES) // 2, FEWEST_CHARACTERS))
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(sample), model_writer=model, vocab_size=vocab_size, **TRAINER_OPTIONS
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise InputError(
                f"vocab_size {vocab_size} is too small for this text's characters. Give at least {needed[1]}."
            ) from error
        raise InputError(f"sentencepiece cannot train on this text ({error}). Check the input files.") from error

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "tokenizer.model")
        path.write_bytes(model.getvalue())
        tokenizer = SentencePieceTokenizer(path)
    if len(tokenizer) < vocab_size:
        notify_once(f"The text fills only {len(tokenizer)} of the {vocab_size} pieces, so the vocabulary is smaller.")
    return tokenizer


def without_rare_characters(passages: list[str], limit: int) -> list[str]:
    """Cut out all but the `limit` most common characters, splitting the passages there.

    sentencepiece gives nearly every character a piece, which for Chinese leaves a small vocabulary no merges.
    """
    counts = Counter[str]()
    for passage in passages:
        counts.update(passage)
    if len(counts) <= limit:
        return passages
    notify_once(f"The commonest {limit:,} of {len(counts):,} characters get a piece. The rest are spelt in bytes.")
    common = re.compile(f"[{''.join(re.escape(character) for character, _ in counts.most_common(limit))}]+")
    return [run for passage in passages for run in common.findall(passage)]
