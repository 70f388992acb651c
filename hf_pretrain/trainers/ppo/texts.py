"""From sampled tokens to what a reward function reads. Text never turns back into tokens."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

_CONTEXT = 4  # Enough tokens to begin a character that is spelt in bytes.


@dataclass(frozen=True)
class Texts:
    """Without a tokenizer, the lists of token ids stand for the texts."""

    tokenizer: PreTrainedTokenizerBase | None
    stop_sequences: Sequence[str] = ()
    end_tokens: Sequence[int] = ()

    def prompt(self, ids: list[int]) -> Any:
        return ids if self.tokenizer is None else self._decode(ids)

    def output(self, prompt: list[int], response: list[int]) -> Any:
        if response[-1] in self.end_tokens:
            response = response[:-1]
        if self.tokenizer is None:
            return response
        text = self._continuation(prompt, response)
        stops = [text.index(stop) for stop in self.stop_sequences if stop in text]
        return text[: min(stops)].rstrip() if stops else text

    def has_ended(self, prompt: list[int], response: list[int]) -> bool:
        """Whether the newest token ends the response."""
        if response[-1] in self.end_tokens:
            return True
        if not self.stop_sequences:
            return False
        window = max(len(stop.encode()) for stop in self.stop_sequences) + _CONTEXT
        before, tail = prompt[-_CONTEXT:] + response[:-window], response[-window:]
        text = self._continuation(before, tail, skip_special_tokens=not self._stops_at_special_tokens)
        return any(stop in text for stop in self.stop_sequences)

    @functools.cached_property
    def _stops_at_special_tokens(self) -> bool:
        assert self.tokenizer is not None
        specials = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return any(special in stop for special in specials for stop in self.stop_sequences)

    def _continuation(self, before: list[int], ids: list[int], **options: bool) -> str:
        """SentencePiece drops the space at the start of whatever it decodes, so this decodes some context too."""
        context = before[-_CONTEXT:]
        start, whole = self._decode(context, **options), self._decode(context + ids, **options)
        return whole.removeprefix(start) if whole.startswith(start) else self._decode(ids, **options)

    def _decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        assert self.tokenizer is not None
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
