"""How many bytes of UTF-8 text each token stands for: the denominator of bits per byte."""

import re
from collections import Counter
from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
_REPLACEMENT = "\ufffd"


class TokenBytes:
    """Special tokens count as no bytes, so their loss is charged to the text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._sizes = dict.fromkeys(tokenizer.all_special_ids, 0)
        # Decoders strip the space before a text's first token, so each token is measured behind another.
        self._lead = tokenizer.encode("a", add_special_tokens=False)

    def total(self, token_ids: Iterable[int]) -> int:
        counts = Counter(token_ids)
        self._sizes.update({token_id: self._measure(token_id) for token_id in counts if token_id not in self._sizes})
        return sum(self._sizes[token_id] * count for token_id, count in counts.items())

    def _measure(self, token_id: int) -> int:
        text = self._decode([*self._lead, token_id]).removeprefix(self._decode(self._lead))
        piece = self._tokenizer.convert_ids_to_tokens(token_id) or ""
        if _REPLACEMENT in text and _REPLACEMENT not in piece:
            # Part of a character: sentencepiece names the byte, and byte-level BPE spells one letter per byte.
            return 1 if _BYTE_PIECE.fullmatch(piece) else len(piece)
        return len(text.encode())

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
