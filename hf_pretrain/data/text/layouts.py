"""Turns a record into a document's text, whichever of the common layouts its fields have.

A document is a `Chat`, or a list of parts that will each end in an EOS: one for plain text, and one for each turn of
a dialogue in Open-Llama's paired format.
"""

from collections import Counter
from collections.abc import Callable
from typing import Literal

from hf_pretrain.data.text.chats import CHAT_LAYOUTS, REASONING_FIELDS, Chat
from hf_pretrain.data.text.records import BrokenRecord, Record, items_in, text_in
from hf_pretrain.errors import did_you_mean, notify_once

Layout = Callable[[Record, Counter[str]], list[str] | Chat]
Mode = Literal["auto", "pretrain", "instruct"]


def document_parts(
    record: Record, mode: Mode, text_field: str | None, dropped: Counter[str], paired: bool = False
) -> list[str] | Chat:
    """Return a record's chat or text parts, by the first layout whose fields are all present. Nulls are absent."""
    if text_field is not None:
        layouts: dict[tuple[str, ...], Layout] = {(text_field,): lambda record, _: [text_in(record, text_field)]}
    else:
        layouts = (_PAIRED_LAYOUTS if paired else _LAYOUTS)[mode]
    for fields, layout in layouts.items():
        if all(record.get(field) is not None for field in fields):
            found = layout(record, dropped)
            return found if isinstance(found, Chat) else [part for part in found if part and not part.isspace()]
    for fields in layouts:
        if all(field in record for field in fields):
            raise BrokenRecord(f"{next(field for field in fields if record[field] is None)} is null. Give it a value.")
    present = [str(name) for name, value in record.items() if value is not None]
    if text_field is not None:
        raise BrokenRecord(f"no field {text_field} among {present}.{did_you_mean(text_field, present)}")
    raise BrokenRecord(f"no known layout has the fields {present}. Name the field with the text in --text_field.")


def known_fields(mode: Mode, text_field: str | None, paired: bool = False) -> list[tuple[str, ...]]:
    """Return the fields that each layout needs, in the order in which `document_parts` tries them."""
    return [(text_field,)] if text_field is not None else list((_PAIRED_LAYOUTS if paired else _LAYOUTS)[mode])


def _turn(prompt: str, completion: str) -> str:
    return f"user:{prompt}\nsystem:{completion}"


def _stripped(prompt: str, completion: str) -> Layout:
    """Return the layout that makes one turn of two fields, with their surrounding whitespace removed."""
    return lambda record, _: [_turn(text_in(record, prompt).strip(), text_in(record, completion).strip())]


def _without_escapes(record: Record, field: str, dropped: Counter[str]) -> str:
    """Return a field without the literal backslash-n pairs that some instruction sets have for line breaks."""
    dropped["escaped_newlines"] += text_in(record, field).count("\\n")
    return text_in(record, field).replace("\\n", "")


def _prompt_completion(record: Record, dropped: Counter[str]) -> list[str]:
    return [_turn(text_in(record, "prompt").removesuffix("Output:").strip(), text_in(record, "completion").strip())]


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
    messages = [(text_in(item, "from"), text_in(item, "value").strip()) for item in items_in(record, "conversations")]
    first = 1 if messages and messages[0][0] != "human" else 0
    pairs = zip(messages[first::2], messages[first + 1 :: 2], strict=False)
    turns = [_turn(asked[1], answer[1]) for asked, answer in pairs if (asked[0], answer[0]) == ("human", "gpt")]
    dropped["unpaired_messages"] += len(messages) - 2 * len(turns)
    return turns


def _messages(record: Record, dropped: Counter[str]) -> list[str]:
    """Read chat messages: a turn for each assistant message, with all messages since the last one as its prompt."""
    turns, prompt = [], list[str]()
    for item in items_in(record, "messages"):
        if isinstance(item, dict) and any(map(item.get, ("tool_calls", *REASONING_FIELDS))):
            notify_once("Paired dialogues leave out tool calls and reasoning. --dialogue_format chat keeps them.")
        if text_in(item, "role") == "assistant":
            turns.append(_turn("\n".join(prompt), text_in(item, "content").strip()))
            prompt.clear()
        else:
            prompt.append(text_in(item, "content").strip())
    dropped["unpaired_messages"] += len(prompt)
    return turns


# Each layout under the fields that it needs, in the order in which they are tried.
_PRETRAINING: dict[tuple[str, ...], Layout] = {
    ("title", "content"): lambda record, _: [f"{text_in(record, 'title')}\n{text_in(record, 'content')}"],
    ("text",): lambda record, _: [text_in(record, "text")],
    ("content",): lambda record, _: [text_in(record, "content")],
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
_PAIRED_LAYOUTS = {"pretrain": _PRETRAINING, "instruct": _INSTRUCTION, "auto": _INSTRUCTION | _PRETRAINING}
_LAYOUTS: dict[str, dict[tuple[str, ...], Layout]] = {
    "pretrain": _PRETRAINING,
    "instruct": {**CHAT_LAYOUTS},
    "auto": {**CHAT_LAYOUTS, **_PRETRAINING},
}
