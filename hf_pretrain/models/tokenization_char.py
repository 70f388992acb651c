"""A tokenizer with one token for each character."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import BatchEncoding, TokenizersBackend

from .tokenization_sentencepiece import GENERAL_ROUTE_OPTIONS

SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}

# From this many characters on, a call looks its ids up in a table. The stock code keeps offsets and a string for
# every token, which takes too much memory for a corpus.
LONG_TEXT = 2**16


class CharTokenizer(TokenizersBackend):
    """One token for each character. Characters have the first ids, then the pad, EOS and unknown tokens.

    Encoding adds nothing, and text that spells a special token stays text. It is saved as an ordinary
    `tokenizer.json`: a BPE model without merges.
    """

    model_input_names: ClassVar = ["input_ids", "attention_mask"]

    @classmethod
    def from_text(cls, text: str | Iterable[str]) -> Self:
        """Build a tokenizer for the characters of `text`, or of its chunks, numbered in code-point order."""
        seen: set[str] = set()
        for chunk in [text] if isinstance(text, str) else text:
            seen.update(chunk)
        return cls.from_characters(sorted(seen))

    @classmethod
    def from_characters(cls, characters: Sequence[str]) -> Self:
        """Build a tokenizer that numbers `characters` in the order given."""
        if not characters or len(set(characters)) < len(characters):
            raise ValueError("A vocabulary needs at least one character, and no character twice.")
        for character in characters:
            if len(character) != 1 or "\ud800" <= character <= "\udfff":
                raise ValueError(f"{character!r} is not a single Unicode character.")
        vocab = {token: index for index, token in enumerate([*characters, *SPECIAL_TOKENS.values()])}
        backend = Tokenizer(BPE(vocab, merges=[], unk_token=SPECIAL_TOKENS["unk_token"]))
        backend.decoder = decoders.Fuse()
        return cls(
            tokenizer_object=backend, split_special_tokens=True, clean_up_tokenization_spaces=False, **SPECIAL_TOKENS
        )

    @property
    def characters(self) -> str:
        """The characters, in id order."""
        return "".join(self.convert_ids_to_tokens(list(range(self.vocab_size - len(SPECIAL_TOKENS)))))

    def _encode_plus(self, text: Any, **options: Any) -> BatchEncoding:
        """Encode long plain text with a table from code point to id, and anything else as the base class does."""
        texts = [text] if isinstance(text, str) else text
        if not self._can_look_up(texts, options):
            return super()._encode_plus(text, **options)
        table = np.full(sys.maxunicode + 1, self.unk_token_id, dtype=np.int32)
        known = code_points(self.characters)
        table[known] = np.arange(len(known))
        rows = [table[code_points(row)].tolist() for row in texts]
        data = {"input_ids": rows}
        if options.get("return_attention_mask") is not False:
            data["attention_mask"] = [[1] * len(row) for row in rows]
        if isinstance(text, str) and options.get("return_tensors") is None:
            return BatchEncoding({name: values[0] for name, values in data.items()})
        return BatchEncoding(data, tensor_type=options.get("return_tensors"))

    def _can_look_up(self, texts: Any, options: dict[str, Any]) -> bool:
        """Return whether the input is long enough for the table, and the options ask only for plain ids."""
        return (
            isinstance(texts, list | tuple)
            and all(isinstance(text, str) for text in texts)
            and sum(map(len, texts)) >= LONG_TEXT
            and not any(options.get(name) for name in GENERAL_ROUTE_OPTIONS)
            and options.get("padding_strategy", "do_not_pad") == "do_not_pad"
            and options.get("truncation_strategy", "do_not_truncate") == "do_not_truncate"
            and self.split_special_tokens
            and options.get("split_special_tokens") is not False
            and len(self) == self.vocab_size  # No tokens were added.
            and self.num_special_tokens_to_add() == 0
        )


def code_points(text: str) -> np.ndarray:
    """Return each character's code point, as an array of shape (len(text),)."""
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
