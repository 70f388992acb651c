"""Turns a record into a document's text, whichever of the common layouts its fields have.

A document is a list of parts, each of which will end in an EOS: one for plain text, one for each turn of a dialogue.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal

from hf_pretrain.data.text.columns import notify_of_ignored_columns
from hf_pretrain.errors import did_you_mean, notify_once

Record = Mapping[str, Any]
Layout = Callable[[Record, Counter[str]], list[str]]
Mode = Literal["auto", "pretrain", "instruct"]


class BrokenRecord(ValueError):
    """A record that cannot be read. The message says why and what to do, and the reader adds the file and line."""


class DamagedFile(BrokenRecord):
    """A fault after which the rest of the file cannot be read."""


def document_parts(record: Record, mode: Mode, text_field: str | None, dropped: Counter[str]) -> list[str]:
    """Return a record's text parts, by the first layout whose fields are all present. A null counts as absent."""
    if text_field is not None:
        layouts: dict[tuple[str, ...], Layout] = {(text_field,): lambda record, _: [_text(record, text_field)]}
    else:
        layouts = _LAYOUTS[mode]
    for fields, layout in layouts.items():
        if all(record.get(field) is not None for field in fields):
            return [part for part in layout(record, dropped) if part and not part.isspace()]
    for fields in layouts:
        if all(field in record for field in fields):
            raise BrokenRecord(f"{next(field for field in fields if record[field] is None)} is null. Give it a value.")
    present = [str(name) for name, value in record.items() if value is not None]
    if text_field is not None:
        raise BrokenRecord(f"no field {text_field} among {present}.{did_you_mean(text_field, present)}")
    raise BrokenRecord(f"no known layout has the fields {present}. Name the field with the text in --text_field.")


def _text(record: Any, field: str) -> str:
    """Return a field that must be a valid string."""
    value = record.get(field) if isinstance(record, Mapping) else None
    if not isinstance(value, str):
        raise BrokenRecord(f"{field} is {value!r:.40}, but must be a string.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BrokenRecord(f"{field} has half of a surrogate pair, which is not a character.") from None
    return value


def _items(record: Record, field: str) -> list[Any]:
    """Return a field that must be a list of messages."""
    if not isinstance(record[field], list):
        raise BrokenRecord(f"{field} is {record[field]!r:.40}, but must be a list.")
    for item in record[field]:  # A message may have a `weight` of its own.
        notify_of_ignored_columns(item, used=())
    return record[field]


def _turn(prompt: str, completion: str) -> str:
    return f"user:{prompt}\nsystem:{completion}"


def _stripped(prompt: str, completion: str) -> Layout:
    """Return the layout that makes one turn of two fields, with their surrounding whitespace removed."""
    return lambda record, _: [_turn(_text(record, prompt).strip(), _text(record, completion).strip())]


def _without_escapes(record: Record, field: str, dropped: Counter[str]) -> str:
    """Return a field without the literal backslash-n pairs that some instruction sets have for line breaks."""
    dropped["escaped_newlines"] += _text(record, field).count("\\n")
    return _text(record, field).replace("\\n", "")


def _prompt_completion(record: Record, dropped: Counter[str]) -> list[str]:
    return [_turn(_text(record, "prompt").removesuffix("Output:").strip(), _text(record, "completion").strip())]


def _instruction_output(record: Record, dropped: Counter[str]) -> list[str]:
    """Read an Alpaca-style record: one turn, or several if its text has `Human:` and `Assistant:` markers."""
    instruction, output = _without_escapes(record, "instruction", dropped), _without_escapes(record, "output", dropped)
    if record.get("input"):
        instruction += "\n" + _without_escapes(record, "input", dropped)
    for field in filter(record.get, ("system", "history")):
        notify_once(f"The `{field}` field of instruction records is not used. Give such dialogues as `messages`.")
    if "Human:" not in instruction or "Assistant:" not in instruction + output:
        return [_turn(instruction, output)]
    exchanges = [part.split("Assistant:") for part in (instruction + output).split("Human:") if part.strip()]
    pairs = [exchange for exchange in exchanges if len(exchange) == 2]
    dropped["unpaired_messages"] += len(exchanges) - len(pairs)
    return [_turn(prompt.strip(), completion.strip()) for prompt, completion in pairs]


def _instruction_answer(record: Record, dropped: Counter[str]) -> list[str]:
    return [_turn(_without_escapes(record, "instruction", dropped), _without_escapes(record, "answer", dropped))]


def _conversations(record: Record, dropped: Counter[str]) -> list[str]:
    """Read a ShareGPT-style record: a turn for each pair of `human` and `gpt` messages."""
    messages = [(_text(item, "from"), _text(item, "value").strip()) for item in _items(record, "conversations")]
    first = 1 if messages and messages[0][0] != "human" else 0
    pairs = zip(messages[first::2], messages[first + 1 :: 2], strict=False)
    turns = [_turn(asked[1], answer[1]) for asked, answer in pairs if (asked[0], answer[0]) == ("human", "gpt")]
    dropped["unpaired_messages"] += len(messages) - 2 * len(turns)
    return turns


def _messages(record: Record, dropped: Counter[str]) -> list[str]:
    """Read chat messages: a turn for each assistant message, with all messages since the last one as its prompt."""
    turns, prompt = [], list[str]()
    for item in _items(record, "messages"):
        if _text(item, "role") == "assistant":
            turns.append(_turn("\n".join(prompt), _text(item, "content").strip()))
            prompt.clear()
        else:
            prompt.append(_text(item, "content").strip())
    dropped["unpaired_messages"] += len(prompt)
    return turns


# Each layout under the fields that it needs, in the order in which they are tried.
_PRETRAINING: dict[tuple[str, ...], Layout] = {
    ("title", "content"): lambda record, _: [f"{_text(record, 'title')}\n{_text(record, 'content')}"],
    ("text",): lambda record, _: [_text(record, "text")],
    ("content",): lambda record, _: [_text(record, "content")],
}
_INSTRUCTION: dict[tuple[str, ...], Layout] = {
    ("prompt", "completion"): _prompt_completion,
    ("instruction", "output"): _instruction_output,
    ("instruction", "answer"): _instruction_answer,
    ("conversations",): _conversations,
    ("inputs", "targets"): _stripped("inputs", "targets"),
    ("message_1", "message_2"): _stripped("message_1", "message_2"),
    ("INSTRUCTION", "RESPONSE"): _stripped("INSTRUCTION", "RESPONSE"),
    ("messages",): _messages,
}
_LAYOUTS = {"pretrain": _PRETRAINING, "instruct": _INSTRUCTION, "auto": _INSTRUCTION | _PRETRAINING}
