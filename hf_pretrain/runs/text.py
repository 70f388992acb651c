"""The options, data loading and model config shared by the recipes that train a decoder on documents."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from huggingface_hub.errors import StrictDataclassError
from jinja2 import TemplateError
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TrainingArguments
from transformers.hf_argparser import HfArg

from hf_pretrain.data.rows import data_seed
from hf_pretrain.data.text import Corpus, LengthFilter, demo_text, notify_of_overlap
from hf_pretrain.data.text.columns import PAIRED_NOTICE
from hf_pretrain.data.text.stores import DocumentStore
from hf_pretrain.distributed.processes import first_process_first
from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.files import cache
from hf_pretrain.files.checkpoints import Manifest
from hf_pretrain.files.limits import LARGEST_SETTINGS, check_file
from hf_pretrain.files.reading_options import ReadingOptions
from hf_pretrain.files.text import read_chunks
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece
from hf_pretrain.formats.tokenizers import load_tokenizer
from hf_pretrain.runs.arguments import Names, RecipeOptions
from hf_pretrain.runs.budget import BudgetOptions
from hf_pretrain.runs.flags import inherited_context
from hf_pretrain.runs.folder import has_saved_results
from hf_pretrain.runs.record import RunRecord, earlier_record
from hf_pretrain.runs.vocabulary import tokenizer_of_run

_READING = {field.name: field for field in dataclasses.fields(ReadingOptions)}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# Ends the recorded digest of the data, unless the run began before there were start tokens and chat templates.
_READING_MARK = "-2"

TokenizerTrainer = Callable[[Iterable[str], int], PreTrainedTokenizerBase]


def _reading_flag(name: str) -> Any:
    """Declare one of the `ReadingOptions` as a recipe's flag, with its default and its help."""
    return HfArg(default=_READING[name].default, help=_READING[name].metadata["help"])


@dataclass
class DecoderOptions(BudgetOptions):
    """The options of a recipe that trains a decoder on packed documents."""

    data: list[str] | None = HfArg(default=None, help="Text or token files, folders, globs, datasets or Hub names.")
    data_weights: list[float] | None = HfArg(default=None, help="Share of the tokens for each source in --data.")
    eval_data: list[str] | None = HfArg(default=None, help="Evaluation data. By default, under 1%% of --data.")
    streaming: bool = HfArg(default=False, help="Tokenize while training, uncached. Needs --max_tokens or --max_steps.")
    encoding: str | None = _reading_flag("encoding")
    text_unit: Literal["line", "file"] = _reading_flag("text_unit")
    text_field: str | None = _reading_flag("text_field")
    mode: Literal["auto", "pretrain", "instruct"] = _reading_flag("mode")
    skip_broken_lines: bool = _reading_flag("skip_broken_lines")
    token_dtype: str | None = HfArg(default=None, kw_only=True, help=_READING["token_dtype"].metadata["help"])
    min_tokens: int = HfArg(default=0, help="Drop documents with fewer tokens than this, EOS included.")
    long_documents: Literal["keep", "truncate", "sample"] = HfArg(
        default="keep", help="For a document over --max_length, use all of it, its start, or a random window."
    )
    max_length: int = HfArg(default=256, help="Tokens in each packed row.")
    isolate_documents: bool = HfArg(default=True, help="Keep packed documents from attending to each other.")
    tokenizer_path: str | None = HfArg(default=None, help="Tokenizer file, folder or Hub name. By default, train one.")
    vocab_size: int = HfArg(default=1024, help="Vocabulary size of a newly trained tokenizer.")
    hidden_size: int = HfArg(default=128, help="Hidden size of a new model.")
    intermediate_size: int = HfArg(default=352, help="MLP width in a new model.")
    num_hidden_layers: int = HfArg(default=2, help="Layers in a new model.")
    num_attention_heads: int = HfArg(default=4, help="Attention heads in a new model.")
    prompt: str = HfArg(default="", help="Prompt for the sample that is printed after training.")
    start_token: bool | None = HfArg(
        default=None, kw_only=True, help="Start each text with BOS or EOS if the tokenizer adds none. On in new runs."
    )
    assistant_only: bool = HfArg(default=False, kw_only=True, help="In chats, train on the assistant's turns alone.")
    chat_template: str | None = HfArg(default=None, kw_only=True, help="Jinja file to use as the chat template.")
    dialogue_format: Literal["chat", "paired"] | None = HfArg(
        default=None,
        kw_only=True,
        help="Write dialogues by the chat template (the default), or as Open-Llama's pairs, without backslash-n.",
    )

    architecture: ClassVar[Names] = _SIZES
    positive: ClassVar[Names] = ("max_length", "vocab_size", *_SIZES)
    not_negative: ClassVar[Names] = ("min_tokens",)
    inputs: ClassVar[Names] = (*RecipeOptions.inputs, "data", "eval_data", "tokenizer_path", "chat_template")
    incidental: ClassVar[Names] = ("prompt", "skip_broken_lines", "encoding", "token_dtype")
    help_groups: ClassVar[Mapping[str, Names]] = {
        "Data": (
            "data",
            "data_weights",
            "eval_data",
            "streaming",
            "text_field",
            "tokenizer_path",
            "max_length",
            "assistant_only",
        ),
        "Model": ("hidden_size", "num_hidden_layers"),
    }
    needs: ClassVar[Mapping[str, Names]] = {"data": ("text_field", "skip_broken_lines", "assistant_only")}


class TextData(NamedTuple):
    """The datasets for `CausalLMTrainer`, and the tokenizer that made them."""

    train: Any
    held_out: Any
    tokenizer: PreTrainedTokenizerBase


@first_process_first()
def load_documents(
    options: DecoderOptions,
    args: TrainingArguments,
    tokenizer: PreTrainedTokenizerBase | None,
    *,
    train_tokenizer: TokenizerTrainer = train_sentencepiece,
) -> TextData:
    """Read and tokenize the documents that the options name. With no `tokenizer`, `train_tokenizer` makes one.

    A run that resumes keeps its own tokenizer.
    `held_out` is None if no evaluation was asked for, or if the data is too small to hold anything out.
    """
    if options.streaming and args.max_steps <= 0 and not options.max_tokens and not options.cooldown_from:
        raise InputError(
            "A stream's length is not known in advance. Give --max_tokens or --max_steps with --streaming."
        )
    tokenizer = tokenizer_of_run(options, args, tokenizer)
    earlier = _earlier_settings(options, args)
    is_older = earlier is not None and _began_before_chat_templates(earlier)
    if is_older:
        notify_once(PAIRED_NOTICE)
    reading = {name: getattr(options, name) for name in _READING}
    reading["dialogue_format"] = options.dialogue_format or ("paired" if is_older else "chat")
    reading["legacy_files"] = is_older
    corpus = Corpus(options.data or demo_text(), weights=options.data_weights, **reading)
    held_out = Corpus(options.eval_data, **reading) if options.eval_data else None
    if held_out is not None:
        notify_of_overlap(corpus.files, held_out.files)
    elif args.eval_strategy != "no" or args.eval_on_start:
        corpus, held_out = corpus.hold_out(each_source=not is_older and len(options.data or ()) > 1)
        if held_out is None:
            notify_once("No document fits in 1% of the data, so there is no evaluation. Give --eval_data for one.")

    if tokenizer is None and corpus.tokenizer_path:
        tokenizer = load_tokenizer(corpus.tokenizer_path)
    if tokenizer is None:
        tokenizer = _new_tokenizer(corpus, options.vocab_size, train_tokenizer)
    else:
        notify_of_ignored_vocab_size(options, tokenizer)

    if options.chat_template:
        tokenizer = with_template(tokenizer, Path(options.chat_template).expanduser())

    cutting = () if options.long_documents == "keep" else (options.long_documents, options.max_length, data_seed(args))
    prepare = corpus.stream if options.streaming else corpus.tokenize
    start_token = not is_older if options.start_token is None else options.start_token
    labeling: dict[str, Any] = {"start_token": start_token, "assistant_only": options.assistant_only}
    train: Any = prepare(tokenizer, LengthFilter(options.min_tokens, *cutting), **labeling)
    if earlier is not None and is_older:
        if not options.start_token and options.dialogue_format != "chat":  # Otherwise `Run` sees other data.
            train = train.as_recorded(earlier.get("data"))
        if options.cooldown_from and not options.dialogue_format and train.digest != earlier.get("data"):
            notify_once("The new data is read as the parent's was. --dialogue_format chat keeps all of each dialogue.")
    else:
        train.digest, train.older_readings = train.digest + _READING_MARK, None
    if options.assistant_only and not options.streaming:
        _notify_of_cut_chats(train, options.max_length)
    evaluation = None if held_out is None else held_out.tokenize(tokenizer, **labeling)
    if evaluation is not None and not options.eval_data:
        size = f"{counted(len(evaluation), 'document')} ({counted(evaluation.num_tokens, 'token')})"
        notify_once(f"{size} {'is' if len(evaluation) == 1 else 'are'} held out for evaluation.")
    return TextData(train, evaluation, tokenizer)


def notify_of_ignored_vocab_size(options: DecoderOptions, tokenizer: PreTrainedTokenizerBase) -> None:
    """Give a notice if the user chose a `vocab_size`, and a tokenizer that is not trained here has another."""
    if "vocab_size" in options.chosen and options.vocab_size != len(tokenizer):
        notify_once(f"vocab_size={options.vocab_size} is ignored: the tokenizer has {len(tokenizer)} tokens.")


def _notify_of_cut_chats(documents: DocumentStore, max_length: int) -> None:
    cut = longest = 0
    for lengths in documents.lengths_in_parts():
        cut, longest = cut + int((lengths > max_length).sum()), max(longest, int(lengths.max()))
    if cut:
        notify_once(
            f"{counted(cut, 'document is', 'documents are')} longer than a row, and what follows a cut is trained on "
            f"without what came before. The longest has {longest:,} tokens: raise --max_length."
        )


def _record_to_go_on_with(options: RecipeOptions, args: TrainingArguments) -> RunRecord | None:
    """Return `earlier_record`, unless its run saved nothing, and so starts again as a new one."""
    record = earlier_record(options, args)
    return record if options.cooldown_from or has_saved_results(Path(args.output_dir)) else None


def _earlier_settings(options: DecoderOptions, args: TrainingArguments) -> dict[str, Any] | None:
    """Return the recorded settings of the run that this command goes on with, or None for a new run."""
    if record := _record_to_go_on_with(options, args):
        return record.settings
    named = args.resume_from_checkpoint
    return Manifest.read(Path(named)).settings or None if named and Path(named).is_dir() else None


def began_with_legacy_files(options: RecipeOptions, args: TrainingArguments) -> bool:
    """Return whether the run that this command goes on with needs `LongText(legacy_files=True)`.

    Give the answer to `Run` as the fingerprint "legacy_files". A record without one is from release 0.1.0.
    """
    record = _record_to_go_on_with(options, args)
    if record is None and args.resume_from_checkpoint:
        record = RunRecord.read(Path(args.resume_from_checkpoint).parent)
    return record is not None and record.settings.get("legacy_files", True)


def _began_before_chat_templates(settings: Mapping[str, Any]) -> bool:
    if isinstance(digest := settings.get("data"), str):
        return not digest.endswith(_READING_MARK)
    return "start_token" not in settings and "labeling" not in settings


def with_template(tokenizer: PreTrainedTokenizerBase, path: Path) -> PreTrainedTokenizerBase:
    """Return a copy of the tokenizer with the chat template in this file. The template is saved with the model."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give --chat_template a Jinja file.")
    check_file(path, LARGEST_SETTINGS, "a chat template")
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = "".join(read_chunks(path, "utf-8-sig"))
    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except (TemplateError, TypeError, ValueError, RecursionError, SyntaxError) as error:
        raise InputError(f"{path}: not a chat template that works ({error}).") from None
    if "Hello" not in text:
        raise InputError(f"{path}: not a chat template, since it does not write the user's message.")
    return tokenizer


def _new_tokenizer(corpus: Corpus, vocab_size: int, train_tokenizer: TokenizerTrainer) -> PreTrainedTokenizerBase:
    """Train a tokenizer on the corpus, or load it from the cache."""

    def train(entry: Path) -> cache.Summary:
        train_tokenizer(corpus.texts(), vocab_size).save_pretrained(entry / "tokenizer")
        return {}

    notify_once(f"No --tokenizer_path was given, so a tokenizer of {vocab_size:,} tokens is trained on the data.")
    kind = [] if train_tokenizer is train_sentencepiece else [train_tokenizer.__name__]
    return load_tokenizer(cache.cached(["tokenizer", corpus.stamp(), vocab_size, *kind], train)[0] / "tokenizer")


def new_config(
    config_class: type[PreTrainedConfig], options: DecoderOptions, tokenizer: PreTrainedTokenizerBase, **others: Any
) -> PreTrainedConfig:
    """Return the config of a new model: `others`, overridden by the options and the tokenizer's size and ids."""
    roles = ("pad_token_id", "bos_token_id", "eos_token_id")
    settings = {
        "max_position_embeddings": max(options.max_length, inherited_context(options.flags)),
        **others,
        "vocab_size": len(tokenizer),
    }
    settings |= {name: getattr(tokenizer, name) for name in roles}
    settings |= {name: getattr(options, name) for name in options.architecture}
    try:
        return config_class(**settings)
    except (ValueError, StrictDataclassError) as error:
        raise InputError(f"A model cannot be built with these options: {error.__cause__ or error}") from None
