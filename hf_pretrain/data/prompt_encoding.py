"""Turns a prompt, which is text or a list of messages, into tokens, and finds the tokens that end a response."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.data.chat_prompts import Messages, render_chat
from hf_pretrain.errors import InputError

_QUESTION = [{"role": "user", "content": "?"}]
_MARK = "\ue000"  # A private-use character, which no template writes.


class PromptEncoder:
    """Tokenizes prompts. A special token that is spelt out becomes that token, and a BOS is never doubled.

    Args:
        template_kwargs: Passed to the chat template.
        as_released: Add no BOS, and leave special tokens to the tokenizer, as release 0.1.0 did.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_kwargs: Mapping[str, Any] | None = None,
        as_released: bool = False,
    ) -> None:
        self._tokenizer, self._template_kwargs, self._as_released = tokenizer, template_kwargs or {}, as_released

    def encode(self, prompt: str | Messages) -> list[int]:
        """Return the prompt's tokens, or none if it is empty. Raise `InputError` if the template refuses it."""
        text = prompt if isinstance(prompt, str) else render_chat(prompt, self._tokenizer, **self._template_kwargs)
        if self._as_released:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids, bos = _tokenize(self._tokenizer, text), self._tokenizer.bos_token_id
        # Of the tokens that the tokenizer adds, a prompt takes the first, and not an EOS at its end.
        first = _tokenize(self._tokenizer, text, add_special_tokens=True)[:1]
        if ids and first != ids[:1]:
            ids = first + ids
        while ids[:2] == [bos, bos]:
            del ids[0]
        return ids

    def is_chat(self, prompt: str | Messages) -> bool:
        """Whether the prompt is a list of messages, or text that the chat template has written."""
        return not isinstance(prompt, str) or (bool(self._header.strip()) and prompt.endswith(self._header))

    @functools.cached_property
    def header_length(self) -> int:
        """The number of tokens that open the assistant's turn."""
        return len(_tokenize(self._tokenizer, self._header))

    @functools.cached_property
    def _header(self) -> str:
        """What the template writes after the user's last word: the end of that turn and the start of the next."""
        with contextlib.suppress(InputError):
            question = [{"role": "user", "content": _MARK}]
            return render_chat(question, self._tokenizer, **self._template_kwargs).partition(_MARK)[2]
        return ""


def end_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, vocab_size: int, end_of_turn: bool = False
) -> tuple[int, ...]:
    """Return the tokens that end a response: the tokenizer's EOS, and those at which `generate` would stop.

    Args:
        end_of_turn: Add the token with which the chat template closes the assistant's turn.
    """
    listed = getattr(getattr(model, "generation_config", model.config), "eos_token_id", None)
    tokens = {getattr(tokenizer, "eos_token_id", None), *(listed if isinstance(listed, list | tuple) else [listed])}
    if end_of_turn and tokenizer is not None:
        tokens.add(_end_of_turn_token(tokenizer))
    return tuple(sorted(token for token in tokens if token is not None and 0 <= token < vocab_size))


def _end_of_turn_token(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the added token with which the chat template closes the assistant's turn, if there is one."""
    try:
        chat = render_chat(
            [*_QUESTION, {"role": "assistant", "content": _MARK}], tokenizer, add_generation_prompt=False
        )
    except InputError:
        return None
    closing = _tokenize(tokenizer, chat.partition(_MARK)[2])
    first = next((token for token in closing if tokenizer.decode([token]).strip()), None)
    return first if first in tokenizer.added_tokens_decoder and first != tokenizer.unk_token_id else None


def _tokenize(tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool = False) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, split_special_tokens=False, verbose=False)
