"""The World tokenizer of RWKV-5 and later, which repeatedly takes the longest token that begins the remaining bytes.

A plain trie reads ahead and then backs up to the last whole token. Here each node knows which tokens to emit and
where to go on when the next byte does not fit, so no byte is read twice, and text needs no cutting into words.
"""

import ast
import codecs
import functools
import os
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from transformers import BatchEncoding, PreTrainedTokenizer

VOCABULARY_NAME = "rwkv_vocab_v20230424.txt"  # llama.cpp's converter looks for this name.
END_OF_TEXT = "<|rwkv_tokenizer_end_of_text|>"
LARGEST_FILE, LONGEST_TOKEN = 8 << 20, 1024

# A blank line ends a turn, so none may be inside what the system or the user says.
CHAT_TEMPLATE = r"""
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- 'Assistant: ' + message.content | trim }}
    {%- elif message.role in ('system', 'user') %}
        {{- message.role | capitalize + ': ' }}
        {{- message.content.replace('\r\n', '\n').split('\n') | select | join('\n') | trim }}
    {%- else %}
        {{- raise_exception('World chats have only system, user and assistant turns, and no ' + message.role) }}
    {%- endif %}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant: <think' if enable_thinking else 'Assistant:' }}
{%- endif %}
""".strip()

_LINE = re.compile(r"""(\d{1,9}) (b?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")) (\d{1,9})""")
# A token's name spells each byte with one visible letter, as byte-level BPE does.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LETTERS = {byte: 256 + number for number, byte in enumerate(_INVISIBLE)}
_FROM_LETTERS = {letter: byte for byte, letter in _TO_LETTERS.items()}
_ON_MISMATCH = -1  # A node's key, beside its bytes, for the ids to emit and the node to go on from.

Node = dict[int, Any]


class WorldTokenizer(PreTrainedTokenizer):
    """Gives the original's ids. Encoding adds and normalizes nothing, and text that spells a special token stays text.

    Id 0 ends a document, and is the EOS, BOS and pad token.

    Args:
        vocab_file: A vocabulary in the original's format. It is read at once and not needed afterwards.
    """

    vocab_files_names: ClassVar = {"vocab_file": VOCABULARY_NAME}
    model_input_names: ClassVar = ["input_ids", "attention_mask"]
    _auto_class = "AutoTokenizer"  # Saves this file and an `auto_map`.

    def __init__(self, vocab_file: str | os.PathLike[str], **kwargs: Any) -> None:
        self._tokens = read_vocabulary(vocab_file)
        self._names = [END_OF_TEXT, *(token.decode("latin-1").translate(_TO_LETTERS) for token in self._tokens)]
        self._ids = {name: index for index, name in enumerate(self._names)}
        kwargs.pop("auto_map", None)
        _forget_blank_line(kwargs)
        defaults = {
            **dict.fromkeys(("bos_token", "eos_token", "pad_token"), END_OF_TEXT),
            "chat_template": CHAT_TEMPLATE,
            "split_special_tokens": "chat_template" not in kwargs,  # The Hub's templates spell id 0.
        }
        super().__init__(**defaults | kwargs)

    @functools.cached_property
    def _trie(self) -> Node:
        return _build_trie(self._tokens)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the trie, whose links run too deep to pickle."""
        return {name: value for name, value in vars(self).items() if name != "_trie"}

    @property
    def vocab_size(self) -> int:
        return len(self._names)

    def get_vocab(self) -> dict[str, int]:
        return self._ids | self._added_tokens_encoder

    def _convert_token_to_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def _convert_id_to_token(self, index: int) -> str:
        """A model has more rows than there are tokens, so it can write ids that stand for nothing."""
        return self._names[index] if 0 <= index < len(self._names) else ""

    def _ids_of(self, text: str) -> list[int]:
        """Return the ids of a text, in which only the words that `add_tokens` added are kept whole."""
        added = self._added_tokens_decoder.items()
        words = {token.content: index for index, token in added if index >= self.vocab_size and not token.special}
        if not words:
            return _longest_matches(self._trie, text.encode())
        ids: list[int] = []
        for part in re.split(f"({'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})", text):
            ids += [words[part]] if part in words else _longest_matches(self._trie, part.encode())
        return ids

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return self.convert_ids_to_tokens(self._ids_of(text))

    def _encode_plus(self, text: Any, **options: Any) -> BatchEncoding:
        """Plain text goes straight to ids. The general route makes a string of every token on the way."""
        if text and isinstance(text, str) and not options.get("sanitize_control_tokens"):
            is_split = options.get("split_special_tokens", self.split_special_tokens)
            if is_split or not any(word in text for word in self._added_tokens_encoder):
                text = self._ids_of(text)
        return super()._encode_plus(text, **options)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """Join the bytes before decoding them, since a token can end inside a character."""
        parts = (
            token.translate(_FROM_LETTERS).encode("latin-1") if token in self._ids else token.encode()
            for token in tokens
        )
        return b"".join(parts).decode(errors="replace")

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-{VOCABULARY_NAME}" if filename_prefix else VOCABULARY_NAME)
        write_vocabulary(self._tokens, path)
        return (str(path),)


def _forget_blank_line(settings: dict[str, Any]) -> None:
    """The Hub's tokenizers add the blank line as a second, special token, whose id no model was trained on."""
    added = settings.get("added_tokens_decoder", {})
    settings["added_tokens_decoder"] = {index: token for index, token in added.items() if str(token) != "\n\n"}
    if str(settings.get("eos_token")) == "\n\n":
        del settings["eos_token"]


def _build_trie(tokens: Sequence[bytes]) -> Node:
    """Return the root of a trie of the tokens, which are numbered from 1 and include every single byte."""
    root: Node = {}
    for index, token in enumerate(tokens, 1):
        node = root
        for byte in token:
            node = node.setdefault(byte, {})
        node[_ON_MISMATCH] = (index,), root

    # Any other node falls back as its parent does, and then takes its own byte. That passes only shallower nodes.
    parents = deque(root.values())
    while parents:
        parent = parents.popleft()
        for byte, child in parent.items():
            if byte == _ON_MISMATCH:
                continue
            parents.append(child)
            if _ON_MISMATCH not in child:
                ids, node = parent[_ON_MISMATCH]
                while byte not in node:
                    more, node = node[_ON_MISMATCH]
                    ids += more
                child[_ON_MISMATCH] = ids, node[byte]
    return root


def _longest_matches(root: Node, data: bytes) -> list[int]:
    ids: list[int] = []
    node = root
    for byte in data:
        while byte not in node:
            more, node = node[_ON_MISMATCH]
            ids += more
        node = node[byte]
    while node is not root:
        more, node = node[_ON_MISMATCH]
        ids += more
    return ids


def is_vocabulary(path: Path) -> bool:
    """Return whether a file begins as a World vocabulary does."""
    with path.open("rb") as file:
        return re.match(r"\s*\d+ b?['\"]", _text_of(file.read(64), errors="ignore")) is not None


def read_vocabulary(path: str | os.PathLike[str] | None) -> list[bytes]:
    """Return the tokens from id 1 on. Each line has an id, a Python literal and a length in bytes. None is run."""
    if path is None:
        raise ValueError(f"There is no {VOCABULARY_NAME}, the file that holds the tokens.")
    if Path(path).stat().st_size > LARGEST_FILE:
        raise ValueError(f"The file has over {LARGEST_FILE >> 20} MiB, so it is not a World vocabulary.")
    tokens: dict[bytes, int] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", _text_of(Path(path).read_bytes())), 1):
        if not line.strip():
            continue
        try:
            token = _token_in(line.strip(), index=len(tokens) + 1)
            if token in tokens:
                raise ValueError(f"it repeats the token of line {tokens[token]}")
        except (ValueError, SyntaxError) as error:
            raise ValueError(f"Line {number} of the vocabulary is damaged: {error}.") from None
        tokens[token] = number
    if missing := [byte for byte in range(256) if bytes([byte]) not in tokens]:
        raise ValueError(f"The vocabulary is incomplete: it has no token for the byte {missing[0]:#04x}.")
    return list(tokens)


def _text_of(data: bytes, errors: str = "strict") -> str:
    return data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig", errors)


def _token_in(line: str, index: int) -> bytes:
    if not (match := _LINE.fullmatch(line)):
        raise ValueError("it is not an id, a quoted token and a length")
    if int(match[1]) != index:
        raise ValueError(f"it has the id {match[1]} where {index} is due")
    literal = match[2]
    value = ast.literal_eval(literal) if literal[0] == "b" or "\\" in literal else literal[1:-1]
    token = value.encode() if isinstance(value, str) else value
    if len(token) != int(match[3]):
        raise ValueError(f"its token has {len(token)} bytes and not {match[3]}, as if saved in another encoding")
    if not 0 < len(token) <= LONGEST_TOKEN:
        raise ValueError(f"a token must have 1 to {LONGEST_TOKEN} bytes")
    return token


def write_vocabulary(tokens: Sequence[bytes], path: Path) -> None:
    """Write tokens in the original's format, numbered from 1."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for index, token in enumerate(tokens, 1):
            try:
                literal = repr(token.decode())
            except UnicodeDecodeError:
                literal = repr(token)
            file.write(f"{index} {literal} {len(token)}\n")
