"""Tokenizes a chat through its tokenizer's template, finds the assistant's tokens, and counts what is left out.

Templates are arbitrary programs, and some rewrite earlier turns. So a message's place in the text is found by
rendering the whole chat again with that message changed, and comparing the two.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.data.text.chats import REASONING_FIELDS, Chat, Message
from hf_pretrain.data.text.records import BrokenRecord
from hf_pretrain.data.text.stores import Document
from hf_pretrain.errors import notify_once
from hf_pretrain.formats.start_token import added_start

_MARK = "\ue000\ue001"  # Private-use characters, which no template writes.
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)


class ChatEncoder:
    """Turns chats into documents.

    Args:
        start: The id to put before a chat in the plain layout. A template decides for itself how a chat starts.
        assistant_only: Label only the assistant's turns, each with the token that ends it.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, start: int | None, assistant_only: bool) -> None:
        self._tokenizer, self._assistant_only = tokenizer, assistant_only
        self._bos = added_start(tokenizer)
        self._plain_start = start if self._bos is None else self._bos
        special = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
        self._special = {*special, *tokenizer.all_special_ids} - {tokenizer.unk_token_id} | {tokenizer.eos_token_id}

    def __call__(self, chat: Chat, dropped: Counter[str]) -> Document:
        """Return the chat's document. Raise `BrokenRecord` if the template refuses it."""
        ids, is_assistant = self._templated(chat, dropped) if self._tokenizer.chat_template else self._plain(chat)
        input_ids = np.array(ids, dtype=np.int32)
        labels = np.where(is_assistant, input_ids, IGNORED_LABEL) if self._assistant_only else input_ids
        return Document(input_ids, labels)

    def _plain(self, chat: Chat) -> tuple[list[int], list[bool]]:
        """Write `role:text` lines, with an EOS after each of the assistant's and at the end."""
        notify_once(
            "The tokenizer has no chat template, so dialogues are written as `user:` and `assistant:` lines. "
            "For another layout, give it one (--chat_template)."
        )
        ids = [] if self._plain_start is None else [self._plain_start]
        mask, text, turns = [False] * len(ids), "", chat.plain_turns()
        for number, (role, said) in enumerate(turns, 1):
            text += f"{role}:{said}"
            if role == "assistant" or number == len(turns):
                spans = [(len(text) - len(said), len(text))] if role == "assistant" else []
                more, inside = self._tokenize(text, spans)
                ids += [*more, self._tokenizer.eos_token_id]
                mask += [*inside, role == "assistant"]
                text = ""
            else:
                text += "\n"
        return ids, mask

    def _templated(self, chat: Chat, dropped: Counter[str]) -> tuple[list[int], list[bool]]:
        try:
            text = self._render(chat.messages, chat.tools)
            spans = list(self._assistant_spans(chat, text)) if self._assistant_only else []
        except _TEMPLATE_ERRORS as error:
            opening = chat.texts()[0][:60]
            raise BrokenRecord(f"The chat template refuses the chat that begins {opening!r}: {error!s:.200}") from None
        dropped.update(self._left_out(chat, text))
        # The special tokens that a template spells are those tokens, whatever the tokenizer does in other text.
        ids, mask = self._tokenize(text, spans, split_special_tokens=False)
        for last in np.flatnonzero(np.diff([*mask, False], prepend=False) & ~np.array([*mask, False])) - 1:
            end = self._end_of_turn(ids, int(last))
            mask[last:end] = [True] * (end - last)
        if chat.messages[-1]["role"] == "assistant" and self._special.isdisjoint(ids[-3:]):
            ids, mask = [*ids, self._tokenizer.eos_token_id], [*mask, True]  # Or the model would never stop.
        if self._bos is not None and ids[:1] != [self._bos]:
            ids, mask = [self._bos, *ids], [False, *mask]
        return ids, mask

    def _render(self, messages: list[Message], tools: list[Any], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **options)

    def _try_to_render(self, messages: list[Message], tools: list[Any], **options: Any) -> str:
        """Render a changed chat. If the template refuses the change, return no text."""
        try:
            return self._render(messages, tools, **options)
        except _TEMPLATE_ERRORS:
            return ""

    def _assistant_spans(self, chat: Chat, text: str) -> Iterator[tuple[int, int]]:
        """Yield the characters of each assistant's turn, from the end of its header to the end of what it says."""
        question = [{"role": "user", "content": "?"}]
        prompt = self._try_to_render(question, [], add_generation_prompt=True)
        header, stop = prompt[_shared(prompt, self._try_to_render(question, [])) :], 0
        closing = self._plain_closing(question)
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            bare = _replaced(chat.messages, index, {"role": "assistant", "content": _MARK})
            marked = self._try_to_render(bare, chat.tools)  # A template may insist on the call before a result.
            marked = marked or self._render(_replaced(bare, index, message | {"content": _MARK}), chat.tools)
            before, found, after = marked.partition(_MARK)
            if not found and not message.get("tool_calls"):
                continue
            start = _shared(text, before)
            if header.strip() and (at := text.rfind(header, stop, start)) >= 0:
                start = at + len(header)  # The model itself writes what follows, such as an empty <think>.
            stop = len(text) - _shared(text[start:][::-1], (after if found else marked)[::-1])
            if text.startswith(closing, stop):
                stop += len(closing)
            yield start, max(stop, start + 1)

    def _plain_closing(self, question: list[Message]) -> str:
        """Return the text that closes an assistant's turn, or nothing if a special token does. It must be trained."""
        closing = self._try_to_render([*question, {"role": "assistant", "content": _MARK}], []).partition(_MARK)[2]
        return closing if self._special.isdisjoint(self._tokenize(closing, [], split_special_tokens=False)[0]) else ""

    def _end_of_turn(self, ids: list[int], last: int) -> int:
        """Return the index after the special token that closes a turn, given the index of the turn's last word."""
        for index in range(last, min(last + 4, len(ids))):
            if ids[index] in self._special:
                return index + 1
            if index > last and self._tokenizer.decode(ids[index : index + 1]).strip():
                break
        return last + 1

    def _left_out(self, chat: Chat, text: str) -> Counter[str]:
        """Count the parts of the chat that its text lacks."""
        counts, messages = Counter[str](), chat.messages
        if chat.tools and self._try_to_render(messages, []) == text:
            counts["untemplated_tools"] += len(chat.tools)
        numbered = [each | {"content": f"{each['content']}<{index}>"} for index, each in enumerate(messages)]
        shown = self._try_to_render(numbered, chat.tools)
        for index, message in enumerate(messages):
            if said := message["content"].strip():
                is_whole = said in text or json.dumps(said, ensure_ascii=False)[1:-1] in text
                counts["untemplated_messages"] += not is_whole or (bool(shown) and f"<{index}>" not in shown)
            for reason, fields, count in [
                ("untemplated_tool_calls", ("tool_calls",), len(message.get("tool_calls", ()))),
                ("untemplated_reasoning", REASONING_FIELDS, int("reasoning_content" in message)),
            ]:
                if count:
                    without = {name: value for name, value in message.items() if name not in fields}
                    is_lost = self._try_to_render(_replaced(messages, index, without), chat.tools) == text
                    counts[reason] += count * is_lost
        return +counts

    def _tokenize(self, text: str, spans: list[tuple[int, int]], **options: Any) -> tuple[list[int], list[bool]]:
        """Return the text's ids, and for each whether it has a character in one of the spans."""
        options |= {"add_special_tokens": False, "verbose": False}
        spans = spans if self._assistant_only else []
        has_offsets = bool(spans) and self._tokenizer.is_fast
        encoded = self._tokenizer(text, return_offsets_mapping=has_offsets, **options)
        ids = encoded["input_ids"]
        mask = np.zeros(len(ids), dtype=bool)
        for start, stop in spans:
            if has_offsets:
                starts, stops = np.array(encoded["offset_mapping"]).T
                mask |= (stops > start) & (starts < stop)
            else:
                before, through = (self._tokenizer.encode(text[:cut], **options) for cut in (start, stop))
                shared = _shared(ids, through)
                mask[_shared(ids, before) : shared + (shared < len(through))] = True
        return ids, mask.tolist()


def _replaced(messages: list[Message], index: int, message: Message) -> list[Message]:
    return [*messages[:index], message, *messages[index + 1 :]]


def _shared(whole: Any, part: Any) -> int:
    """Return the length of the prefix that two texts, or two lists of ids, have in common."""
    return len(part) if whole[: len(part)] == part else len(os.path.commonprefix([whole, part]))  # noqa: RUF071
