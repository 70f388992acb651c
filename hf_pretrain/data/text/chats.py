"""Reads dialogues and instructions into one form, `Chat`, which is the one that chat templates take."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hf_pretrain.data.text.records import BrokenRecord, Record, items_in, text_in
from hf_pretrain.files.limits import parse_json

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Templates differ in which one they read.
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool", "function": "tool"}


@dataclass(frozen=True)
class Chat:
    """Messages, each with a `role` and a string as its `content`, and the schemas of the tools that they may call."""

    messages: list[Message]
    tools: list[Any]

    def plain_turns(self) -> list[tuple[str, str]]:
        """Return each turn's role and all of its text, with tools, reasoning and calls between tags."""
        turns = [("system", f"<tools>{_json(self.tools)}</tools>")] if self.tools else []
        for message in self.messages:
            reasoning = f"<think>{message['reasoning_content']}</think>" if "reasoning_content" in message else ""
            calls = (f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ()))
            turns.append((message["role"], reasoning + message["content"] + "".join(calls)))
        return turns

    def texts(self) -> list[str]:
        """Return each turn as `role:text`."""
        return [f"{role}:{text}" for role, text in self.plain_turns()]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _parsed(value: Any) -> Any:
    """Return what a string of JSON stands for, and any other value as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return parse_json(value, "a tool")
    return value


def _tool_calls(value: Any) -> list[Message]:
    """Return one call or several in the form of transformers, whose templates expect `arguments` as an object."""
    calls, value = [], _parsed(value)
    for call in value if isinstance(value, list) else [value]:
        nested = isinstance(call, Mapping) and call.get("function") is not None
        function = call["function"] if nested else call
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise BrokenRecord(f"a tool call is {call!r:.40}, but must have a name and arguments.")
        function = {**function, "arguments": _parsed(function.get("arguments") or {})}
        calls.append({"type": "function", **(call if nested else {}), "function": function})
    return calls


def _message(item: Any, dropped: Counter[str]) -> Message:
    """Read a message of `role` and `content`, or of ShareGPT's `from` and `value`."""
    if not isinstance(item, Mapping):
        raise BrokenRecord(f"a message is {item!r:.40}, but must have a role and content.")
    role_field, field = ("role", "content") if item.get("from") is None else ("from", "value")
    role, message = text_in(item, role_field), {name: value for name, value in item.items() if value is not None}
    if role == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _tool_calls(item.get(field))}

    reasoning = [text_in(item, name) for name in REASONING_FIELDS if message.pop(name, None)][:1]
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = _tool_calls(calls)
    texts = []
    if isinstance(item.get(field), list):
        for part in item[field]:
            part = part if isinstance(part, Mapping) else {"text": part}
            if part.get("thinking") is not None:
                reasoning.append(text_in(part, "thinking"))
            elif part.get("text") is not None or "type" not in part:
                texts.append(text_in(part, "text"))
            else:
                dropped["parts_without_text"] += 1
    elif field in message or not (calls or reasoning):
        texts.append(text_in(item, field))
    if reasoning:
        message |= dict.fromkeys(REASONING_FIELDS, "".join(reasoning))
    return message | {"role": _ROLES.get(role, role), "content": "".join(texts)}


def _chat(record: Record, items: list[Any], dropped: Counter[str]) -> Chat:
    """Return the chat of these messages, with the record's own `system` and `tools`."""
    messages = [_message(item, dropped) for item in items]
    if record.get("system"):
        system = {"role": "system", "content": text_in(record, "system")}
        if not (messages and system.items() <= messages[0].items()):
            messages.insert(0, system)
    tools = _parsed(record.get("tools") or [])
    tools = [*map(_parsed, tools)] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BrokenRecord(f"tools is {record['tools']!r:.40}, but must be a list of JSON schemas.")
    chat = Chat(messages, tools)
    text_in({"a tool or a call": "".join(chat.texts())}, "a tool or a call")
    return chat if any(text.strip() for _, text in chat.plain_turns()) else Chat([], [])


def _dialogue(field: str) -> Callable[[Record, Counter[str]], Chat]:
    return lambda record, dropped: _chat(record, items_in(record, field), dropped)


def _exchange(question: str, answer: str) -> Callable[[Record, Counter[str]], Chat]:
    """Return the layout of two fields, each a text or a list of messages, with Alpaca's `input` and `history`."""

    def read(record: Record, dropped: Counter[str]) -> Chat:
        items = []
        for pair in items_in(record, "history") if record.get("history") else ():
            if not isinstance(pair, list) or len(pair) != 2:
                raise BrokenRecord(f"history has {pair!r:.40}, but must be a list of [question, answer] pairs.")
            items += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        for role, field in [("user", question), ("assistant", answer)]:
            if isinstance(record[field], list):
                items += items_in(record, field)
            else:
                more = "\n" + text_in(record, "input") if field == "instruction" and record.get("input") else ""
                items.append({"role": role, "content": text_in(record, field) + more})
        return _chat(record, items, dropped)

    return read


# Each layout under the fields that it needs, in the order in which they are tried.
CHAT_LAYOUTS: dict[tuple[str, ...], Callable[[Record, Counter[str]], Chat]] = {
    ("messages",): _dialogue("messages"),
    ("conversations",): _dialogue("conversations"),
    **{
        fields: _exchange(*fields)
        for fields in [
            *[("prompt", "completion"), ("instruction", "output"), ("instruction", "answer")],
            *[("inputs", "targets"), ("message_1", "message_2"), ("INSTRUCTION", "RESPONSE")],
        ]
    },
}
