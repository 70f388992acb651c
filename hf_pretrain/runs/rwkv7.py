"""The options, data and model of the RWKV-7 recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments
from transformers.hf_argparser import HfArg

from hf_pretrain.data.text import ConsecutiveWindows, LongText, TokenSequence, demo_text, notify_of_overlap
from hf_pretrain.data.text.cubic_windows import CubicWindows
from hf_pretrain.data.text.folders import find_text_files
from hf_pretrain.data.text.token_files.source import find_sources
from hf_pretrain.distributed.launching import set_learning_rate
from hf_pretrain.distributed.processes import first_process_first
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.finding import data_suffix, matching_paths
from hf_pretrain.formats.byte_bpe import train_byte_bpe
from hf_pretrain.models.configuration_rwkv7 import RANK_FACTORS, Rwkv7Config
from hf_pretrain.models.tokenization_char import CharTokenizer
from hf_pretrain.runs.lora import LoraOptions
from hf_pretrain.runs.starting_point import new_model
from hf_pretrain.runs.text import DecoderOptions, TextData, load_documents, new_config, notify_of_ignored_vocab_size
from hf_pretrain.runs.vocabulary import tokenizer_of_run

_SIZES = ("num_hidden_layers", "hidden_size", "head_dim", "intermediate_size", *RANK_FACTORS)
_ROW_MULTIPLE = 64  # It gives the published 65,536 rows for the World vocabulary, and 50,304 for the Pile's.
_STATE_RATES = 1.0, 0.01  # RWKV-PEFT's first and last.
# Choosing one of these says that plain text holds documents.
_ABOUT_DOCUMENTS = ("data_weights", "text_unit", "text_field", "min_tokens", "long_documents", "isolate_documents")
# These do not, although only documents have a use for them.
_ONLY_FOR_DOCUMENTS = ("mode", "skip_broken_lines", "start_token", "assistant_only", "chat_template", "dialogue_format")


def _size(what: str, default: str = "the original's") -> Any:
    return HfArg(default=None, help=f"{what} in a new model. By default, {default}.")


@dataclass(kw_only=True)
class Rwkv7Options(LoraOptions, DecoderOptions):
    """Pretrain RWKV-7, or continue a saved one, on packed documents or on windows."""

    windows: bool | None = HfArg(
        default=None,
        help="Cut rows across documents, as the original does. By default, only for plain text.",
        metadata={"nargs": "?", "const": True},
    )
    tokenizer_path: str | None = HfArg(
        default=None, help="Tokenizer file, folder or Hub name. By default, characters for plain text, or a new BPE."
    )
    head_dim: int = HfArg(default=64, help="Size of a head in a new model.")
    intermediate_size: int = _size("Width of the channel-mix", "4 times --hidden_size")
    decay_low_rank_dim: int | None = _size("Rank of the map to the decay")
    a_low_rank_dim: int | None = _size("Rank of the map to the in-context learning rate")
    v_low_rank_dim: int | None = _size("Rank of the map to the first layer's share of the value")
    gate_low_rank_dim: int | None = _size("Rank of the map to the gate")
    num_attention_heads: int = field(default=0, init=False)  # No option: `head_dim` decides.
    l2_wrap: bool = HfArg(default=True, help="Add RWKV's penalty that pulls the largest logit towards zero.")
    final_learning_rate: float | None = HfArg(
        default=None, help="Learning rate at the end of a cosine decay. By default, --learning_rate / 10."
    )
    tune_states: bool = HfArg(default=False, help="Train only the states from which a saved model starts a row.")
    states: str | None = HfArg(default=None, help="A .pth of tuned states to merge into the saved model first.")

    architecture: ClassVar = (*_SIZES, "l2_wrap")
    positive: ClassVar = ("max_length", "vocab_size", "final_learning_rate", *_SIZES)
    inputs: ClassVar = (*DecoderOptions.inputs, "states")
    mutually_exclusive: ClassVar = (("final_learning_rate", "lr_scheduler_type"),)
    help_groups: ClassVar = {"Data": ("windows",), "Model": ("tune_states",), "Run": ("final_learning_rate",)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.tune_states or self.states) and not self.model_name_or_path:
            raise InputError("Tuned states belong to a trained model. Give --model_name_or_path.")
        if self.tune_states and self.lora_rank:
            raise InputError("--tune_states and --lora_rank each freeze what the other trains. Give one of them.")
        if self.windows and self.streaming:
            raise InputError("Windows are cut from tokenized data, and not from a stream. Pass --windows false.")


def settle_rates(options: Rwkv7Options, args: TrainingArguments) -> None:
    """Give state tuning its own rates in place of a preset's, and let a default final rate follow the peak."""
    final = args.learning_rate / 10
    if options.tune_states and options.inherited_rate:
        (peak, final), options.inherited_rate = _STATE_RATES, None
        options.chosen -= {"final_learning_rate"} - options.flags.keys()
        set_learning_rate(args, peak)
        notify_once(f"The learning rate is {peak:g}, as is usual for state tuning. --learning_rate sets another.")
    if options.final_learning_rate and "final_learning_rate" not in options.chosen:
        options.final_learning_rate = final


def load_rows(options: Rwkv7Options, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase | None) -> TextData:
    """Return the documents or the windows that the options ask for. Set `options.windows` to which it is."""
    if tokenizer is not None and options.vocab_size == _rows_for(tokenizer):
        options.chosen -= {"vocab_size"}  # It is what the model gets, so no notice may call it ignored.
    if options.windows is not False and _is_one_text(options):
        options.windows = True
        for name in _ONLY_FOR_DOCUMENTS:
            if name in options.chosen and getattr(options, name):
                notify_once(f"{name} has no effect on plain text that is read as one. --windows false reads documents.")
        train, held_out, tokenizer = _load_text(options, args, tokenizer)
    else:
        if options.windows and options.start_token is None:
            options.start_token = False  # The EOS before a document is its start.
        train, held_out, tokenizer = load_documents(options, args, tokenizer, train_tokenizer=train_byte_bpe)
        if not options.windows:
            options.windows = False
            return TextData(train, held_out, tokenizer)
        if "isolate_documents" in options.chosen and options.isolate_documents:
            notify_once("isolate_documents has no effect with --windows, which are cut across documents.")
        train, held_out = TokenSequence(train), None if held_out is None else TokenSequence(held_out)
    evaluation = None if held_out is None else ConsecutiveWindows(held_out, options.max_length)
    return TextData(CubicWindows(train, options.max_length, args.data_seed), evaluation, tokenizer)


def _is_one_text(options: Rwkv7Options) -> bool:
    """Return whether all data is plain text, and no option takes it for documents."""
    if options.streaming or options.chosen.intersection(_ABOUT_DOCUMENTS):
        return False
    paths = [*(options.data or ()), *(options.eval_data or ())]
    is_local = all(matching_paths(Path(path).expanduser(), missing_ok=True) for path in paths)
    if not is_local or any(find_sources(paths, options.token_dtype)):
        return False
    return not paths or all(data_suffix(file) in ("", ".txt") for file in find_text_files(paths, options.encoding))


@first_process_first()
def _load_text(options: Rwkv7Options, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase | None) -> TextData:
    """Read the files as one text, with its line ends. With no `tokenizer`, its characters are the tokens."""
    text = LongText(options.data or demo_text(), options.encoding)
    eval_text = LongText(options.eval_data, options.encoding) if options.eval_data else None
    if tokenizer is None:
        notify_once("No --tokenizer_path was given, so the text's characters are the tokens.")
        tokenizer = CharTokenizer.from_text(part.characters() for part in (text, eval_text) if part)
    tokenizer = tokenizer_of_run(options, args, tokenizer)
    assert tokenizer is not None
    notify_of_ignored_vocab_size(options, tokenizer)
    tokens = text.tokenize(tokenizer)
    if eval_text:
        notify_of_overlap(text.files, eval_text.files)
        return TextData(tokens, eval_text.tokenize(tokenizer), tokenizer)
    if args.eval_strategy != "no" or args.eval_on_start:
        return TextData(*tokens.hold_out(), tokenizer)
    return TextData(tokens, None, tokenizer)


def new_rwkv7(options: Rwkv7Options, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    """Build a model with the original's initial weights."""
    config = new_config(Rwkv7Config, options, tokenizer)
    config.vocab_size = _rows_for(tokenizer)
    return new_model(config)


def _rows_for(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the rows of the embedding, rounded up for the GPU's matmuls unless the tokens are characters."""
    return len(tokenizer) + (0 if isinstance(tokenizer, CharTokenizer) else -len(tokenizer) % _ROW_MULTIPLE)
