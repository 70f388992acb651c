"""Recognizes a prompt that is a list of messages, and writes it out by a tokenizer's chat template."""

from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pretrain.errors import InputError

Messages = list[dict[str, Any]]


def is_messages(value: Any) -> bool:
    """Whether `value` is a chat: a list of dictionaries, each with a `role`."""
    is_list = isinstance(value, list | tuple | np.ndarray) and len(value) > 0
    return is_list and all(isinstance(turn, dict) and "role" in turn for turn in value)


def render_chat(messages: Messages, tokenizer: PreTrainedTokenizerBase | None, **options: Any) -> str:
    """Return the chat's text, by default up to where the assistant goes on. The caller adds a place to an error."""
    if tokenizer is None or not (tokenizer.chat_template or options.get("chat_template")):
        raise InputError("the prompt is a list of messages, but the tokenizer has no chat template. Give text.")
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options, "tokenize": False}
    try:
        return tokenizer.apply_chat_template(messages, **options)
    except Exception as error:  # A template may raise anything.
        raise InputError(f"the chat template refuses these messages ({error}). Correct them.") from None
