"""A tokenizer that leaves the work to sentencepiece, so that its ids and text are exactly that library's.

transformers' Llama tokenizer imitates a sentencepiece file, and differs on leading and repeated spaces, on text that
spells a special token, and wherever the file normalises.
"""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any, ClassVar

from transformers import BatchEncoding, PreTrainedTokenizer
from transformers.utils import logging

logger = logging.get_logger(__name__)

FORMAT_VERSION = 1
GENERAL_ROUTE_OPTIONS = (
    "text_pair",
    "is_split_into_words",
    "return_token_type_ids",
    "return_overflowing_tokens",
    "return_special_tokens_mask",
    "return_offsets_mapping",
    "return_length",
    "sanitize_control_tokens",
)
PADDING_OPTIONS = ("max_length", "pad_to_multiple_of", "padding_side", "return_attention_mask")


class SentencePieceTokenizer(PreTrainedTokenizer):
    """Special tokens are the file's own, and text that spells one stays text.

    Args:
        vocab_file: A sentencepiece model. It is read at once and not needed afterwards.
        add_bos_token: Start each text with BOS.
        add_eos_token: End each text with EOS.
    """

    vocab_files_names: ClassVar = {"vocab_file": "tokenizer.model"}
    model_input_names: ClassVar = ["input_ids", "attention_mask"]
    # Saves this file and an `auto_map`. Without one, AutoTokenizer overrules the saved class beside some configs.
    _auto_class = "AutoTokenizer"

    def __init__(
        self,
        vocab_file: str | os.PathLike[str],
        add_bos_token: bool = False,
        add_eos_token: bool = False,
        **kwargs: Any,
    ) -> None:
        self.sp_model = read_sentencepiece(vocab_file)
        self.add_bos_token, self.add_eos_token = add_bos_token, add_eos_token
        if "format_version" not in kwargs:
            forget_stray_pad(kwargs, self.vocab_size)
        elif kwargs["format_version"] > FORMAT_VERSION:
            raise ValueError(f"This tokenizer has format version {kwargs['format_version']}. Upgrade hf_pretrain.")
        kwargs.pop("auto_map", None)
        for role, index in self._special_pieces().items():
            if kwargs.get(role) is None and index >= 0:
                kwargs[role] = self.sp_model.id_to_piece(index)
        super().__init__(**{"split_special_tokens": True} | kwargs | {"format_version": FORMAT_VERSION})
        if None in self.build_inputs_with_special_tokens([]):
            raise ValueError(f"{vocab_file} lacks the piece that add_bos_token or add_eos_token would add.")

    def _special_pieces(self) -> dict[str, int]:
        pieces = self.sp_model
        # Extended vocabularies append <pad> without declaring it. Where it is absent, this is the unknown piece.
        pad = pieces.pad_id() if pieces.pad_id() >= 0 else pieces.piece_to_id("<pad>")
        return {
            "unk_token": pieces.unk_id(),
            "bos_token": pieces.bos_id(),
            "eos_token": pieces.eos_id(),
            "pad_token": pad,
        }

    @property
    def vocab_size(self) -> int:
        return self.sp_model.get_piece_size()

    def get_vocab(self) -> dict[str, int]:
        pieces = self.sp_model.id_to_piece(list(range(self.vocab_size)))
        return {piece: index for index, piece in enumerate(pieces)} | self.added_tokens_encoder

    def _convert_token_to_id(self, token: str) -> int:
        return self.sp_model.piece_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self.sp_model.id_to_piece(index)

    def _added_words(self) -> list[str]:
        """What `add_tokens` added, which sentencepiece does not know."""
        added = self._added_tokens_decoder.items()
        return [token.content for index, token in added if index >= self.vocab_size and not token.special]

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        words = sorted(self._added_words(), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, words))})", text) if words else [text]
        tokens: list[str] = []
        for part in parts:
            tokens += [part] if part in words else self.sp_model.id_to_piece(self.sp_model.encode(part))
        return tokens

    def _encode_plus(self, text: Any, **options: Any) -> BatchEncoding:
        """Plain text goes straight to ids. The general route makes a string of every token on the way."""
        texts = [text] if isinstance(text, str) else text
        if not self._is_plain(texts, options):
            return super()._encode_plus(text, **options)
        rows = self.sp_model.encode(list(texts), num_threads=1)
        if options.get("add_special_tokens", True) and (self.add_bos_token or self.add_eos_token):
            before, after = self._frame()
            rows = [before + row + after for row in rows]

        data = {"input_ids": rows}
        padding = options.get("padding_strategy", "do_not_pad")
        if padding != "do_not_pad" or options.get("return_attention_mask") is not False:
            data = self.pad(data, padding=padding, **{name: options.get(name) for name in PADDING_OPTIONS}).data
        if isinstance(text, str) and options.get("return_tensors") is None:
            return BatchEncoding({name: values[0] for name, values in data.items()})
        return BatchEncoding(data, tensor_type=options.get("return_tensors"))

    def _is_plain(self, texts: Any, options: dict[str, Any]) -> bool:
        return (
            isinstance(texts, list | tuple)
            and len(texts) > 0
            and all(isinstance(text, str) for text in texts)
            and not any(options.get(name) for name in GENERAL_ROUTE_OPTIONS)
            and options.get("text_pair") is None
            and options.get("truncation_strategy", "do_not_truncate") == "do_not_truncate"
            and bool(options.get("split_special_tokens", self.split_special_tokens))
            and not self._added_words()
        )

    def _frame(self) -> tuple[list[int], list[int]]:
        return [self.bos_token_id] if self.add_bos_token else [], [self.eos_token_id] if self.add_eos_token else []

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        before, after = self._frame()
        return before + token_ids_0 + after + ([] if token_ids_1 is None else before + token_ids_1 + after)

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        if already_has_special_tokens:
            return super().get_special_tokens_mask(token_ids_0, token_ids_1, already_has_special_tokens=True)
        blanks = [[-1] * len(ids) for ids in (token_ids_0, token_ids_1) if ids is not None]
        return [int(index >= 0) for index in self.build_inputs_with_special_tokens(*blanks)]

    def _decode(
        self,
        token_ids: int | list[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        **kwargs: Any,
    ) -> str:
        """sentencepiece's text, with the special and added tokens, which it would leave out, spelt in between."""
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        skipped, size = set(self.all_special_ids if skip_special_tokens else ()), len(self)
        # A model's embedding is often rounded up, so it can write ids that stand for nothing.
        kept = [index for index in ids if index < size and index not in skipped]
        spelt = {
            index: token.content
            for index, token in self._added_tokens_decoder.items()
            if index >= self.vocab_size or self.sp_model.is_control(index)
        }
        text = "".join(
            "".join(spelt[index] for index in run) if is_spelt else self.sp_model.decode(list(run))
            for is_spelt, run in itertools.groupby(kept, spelt.__contains__)
        )
        if clean_up_tokenization_spaces is None:
            clean_up_tokenization_spaces = self.clean_up_tokenization_spaces
        return self.clean_up_tokenization(text) if clean_up_tokenization_spaces else text

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens), clean_up_tokenization_spaces=False)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        prefix = f"{filename_prefix}-" if filename_prefix else ""
        path = Path(save_directory, prefix + self.vocab_files_names["vocab_file"])
        path.write_bytes(self.sp_model.serialized_model_proto())
        return (str(path),)

    def _save_pretrained(self, save_directory: str, file_names: tuple[str, ...], **options: Any) -> tuple[str, ...]:
        # transformers leaves these two out, because its own tokenizers keep them in tokenizer.json.
        path = Path(file_names[0])
        framing = {"add_bos_token": self.add_bos_token, "add_eos_token": self.add_eos_token}
        config = json.dumps(json.loads(path.read_bytes()) | framing, indent=2, sort_keys=True, ensure_ascii=False)
        path.write_text(config + "\n", encoding="utf-8")
        return super()._save_pretrained(save_directory, file_names, **options)


def read_sentencepiece(path: str | os.PathLike[str] | None) -> Any:
    from sentencepiece import SentencePieceProcessor

    if path is None:
        raise ValueError("There is no tokenizer.model, the file that holds the pieces.")
    processor = SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(Path(path).read_bytes())
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is not a whole sentencepiece model.") from error
    return processor


def forget_stray_pad(settings: dict[str, Any], pieces: int) -> None:
    """One Baichuan2 release lists a <pad> just past its embedding, where the model cannot look it up."""
    added = settings.get("added_tokens_decoder", {})
    if [str(token) for index, token in added.items() if index >= pieces] != ["<pad>"]:
        return
    logger.warning_once(f"Ignoring the added token <pad>, which lies past the tokenizer's {pieces} pieces.")
    settings["added_tokens_decoder"] = {index: token for index, token in added.items() if index < pieces}
    if str(settings.get("pad_token")) == "<pad>":
        del settings["pad_token"]
