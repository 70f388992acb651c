"""What the recipes that train a decoder on documents share: their options, and the way from those to data."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TrainingArguments
from transformers.hf_argparser import HfArg
from transformers.trainer_utils import IntervalStrategy

from hf_pretrain.data.text import Corpus, LengthFilter, demo_text, notify_of_overlap
from hf_pretrain.data.text.shards import ReadingOptions
from hf_pretrain.distributed.processes import first_process_first
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files import cache
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece
from hf_pretrain.formats.tokenizers import load_tokenizer
from hf_pretrain.runs.arguments import Names, RecipeOptions
from hf_pretrain.runs.record import RunRecord

_READING = tuple(field.name for field in dataclasses.fields(ReadingOptions))
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@dataclass
class DecoderOptions(RecipeOptions):
    data: list[str] | None = HfArg(default=None, help="Sources: files, folders, globs, datasets folders or Hub names.")
    data_weights: list[float] | None = HfArg(default=None, help="Each source's share of the tokens.")
    eval_data: list[str] | None = HfArg(default=None, help="Sources to evaluate on. By default, under 1%% of --data.")
    streaming: bool = HfArg(default=False, help="Tokenise while training, with no cache. Needs --max_steps.")
    encoding: str | None = HfArg(default=None, help="For text that is neither UTF-8 nor UTF-16, such as gb18030.")
    text_unit: Literal["line", "file"] = HfArg(default="line", help="What a document is in a text file.")
    text_field: str | None = HfArg(default=None, help="The field with the text, if no known layout fits.")
    mode: Literal["auto", "pretrain", "instruct"] = HfArg(default="auto", help="The layouts that records may have.")
    skip_broken_lines: bool = HfArg(default=False, help="Count lines that cannot be read, and go on.")
    min_tokens: int = HfArg(default=0, help="Drop documents with fewer tokens, EOS included.")
    long_documents: Literal["keep", "truncate", "sample"] = HfArg(
        default="keep", help="Of a document longer than a row, use everything, its start, or a random window."
    )
    max_length: int = HfArg(default=256, help="Tokens in a row.")
    isolate_documents: bool = HfArg(default=True, help="Keep the documents in a row from seeing each other.")
    tokenizer_path: str | None = HfArg(default=None, help="A tokenizer's file, folder or Hub name, or else a new one.")
    vocab_size: int = HfArg(default=1024, help="Pieces in a new tokenizer.")
    hidden_size: int = HfArg(default=128, help="Width of a new model.")
    intermediate_size: int = HfArg(default=352, help="Width of its MLPs.")
    num_hidden_layers: int = HfArg(default=2, help="Its layers.")
    num_attention_heads: int = HfArg(default=4, help="Its heads.")
    prompt: str = HfArg(default="", help="The start of the sample that is printed at the end.")

    architecture: ClassVar[Names] = _SIZES
    positive = ("max_length", "vocab_size", *_SIZES)
    not_negative: ClassVar[Names] = ("min_tokens",)
    inputs: ClassVar[Names] = (*RecipeOptions.inputs, "data", "eval_data", "tokenizer_path")
    incidental: ClassVar[Names] = ("prompt", "skip_broken_lines", "encoding")


class TextData(NamedTuple):
    train: Any
    held_out: Any
    tokenizer: PreTrainedTokenizerBase


@first_process_first()
def load_text(options: DecoderOptions, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase | None) -> TextData:
    """Datasets for `CausalLMTrainer`. With no `tokenizer`, one is trained on the data.

    Turns evaluation off in `args` if the data is too small to hold anything out.
    """
    if options.streaming and args.max_steps <= 0:
        raise InputError("A stream's length is not known in advance. Give --max_steps with --streaming.")
    reading = {name: getattr(options, name) for name in _READING}
    corpus = Corpus(options.data or demo_text(), weights=options.data_weights, **reading)
    held_out = Corpus(options.eval_data, **reading) if options.eval_data else None
    if held_out is not None:
        notify_of_overlap(corpus.files, held_out.files)
    elif args.eval_strategy != "no" or args.eval_on_start:
        corpus, held_out = corpus.hold_out()
        if held_out is None:
            notify_once("No document fits in 1% of the data, so there is no evaluation. Give --eval_data for one.")
            args.eval_strategy, args.eval_on_start = IntervalStrategy.NO, False

    if tokenizer is None:
        tokenizer = _new_tokenizer(corpus, options.vocab_size)
    elif "vocab_size" in options.chosen and options.vocab_size != len(tokenizer):
        notify_once(f"vocab_size={options.vocab_size} is ignored: the tokenizer has {len(tokenizer)} tokens.")

    seed = args.seed if args.data_seed is None else args.data_seed
    cutting = () if options.long_documents == "keep" else (options.long_documents, options.max_length, seed)
    prepare = corpus.stream if options.streaming else corpus.tokenize
    train: Any = prepare(tokenizer, LengthFilter(options.min_tokens, *cutting))
    if not (options.streaming or options.overwrite_output_dir) and (earlier := RunRecord.read(Path(args.output_dir))):
        train = train.as_recorded(earlier.settings.get("data"))
    evaluation = None if held_out is None else held_out.tokenize(tokenizer)
    if evaluation is not None and not options.eval_data:
        notify_once(f"{len(evaluation):,} documents of {evaluation.num_tokens:,} tokens are held out for evaluation.")
    return TextData(train, evaluation, tokenizer)


def _new_tokenizer(corpus: Corpus, vocab_size: int) -> PreTrainedTokenizerBase:
    def train(entry: Path) -> cache.Summary:
        train_sentencepiece(corpus.texts(), vocab_size).save_pretrained(entry / "tokenizer")
        return {}

    notify_once(f"No --tokenizer_path was given, so the run has its own, of {vocab_size:,} pieces from the data.")
    return load_tokenizer(cache.cached(["tokenizer", corpus.stamp(), vocab_size], train)[0] / "tokenizer")


def new_config(
    config_class: type[PreTrainedConfig], options: DecoderOptions, tokenizer: PreTrainedTokenizerBase, **others: Any
) -> PreTrainedConfig:
    """The config of a new model: `others`, overridden by the options and by what the tokenizer decides."""
    roles = ("pad_token_id", "bos_token_id", "eos_token_id")
    settings = {"max_position_embeddings": options.max_length, **others, "vocab_size": len(tokenizer)}
    settings |= {name: getattr(tokenizer, name) for name in roles}
    settings |= {name: getattr(options, name) for name in options.architecture}
    try:
        return config_class(**settings)
    except (ValueError, StrictDataclassError) as error:
        raise InputError(f"These options make no model: {error.__cause__ or error}") from None
