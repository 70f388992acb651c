"""The recipe helpers of release 0.1.0 that write into their `options` or `args`.

Copies of that release's recipes depend on those writes. Each function here calls a helper that only returns a value,
and then makes the assignment that a recipe makes for itself. New recipes should call those helpers directly.
"""

from collections.abc import Collection, Sequence

from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import IntervalStrategy

from hf_pretrain.data.cells.tokenized import TokenizedCells
from hf_pretrain.runs.arguments import RecipeOptions
from hf_pretrain.runs.cells import CellOptions, cell_max_length, read_cells, split_cells
from hf_pretrain.runs.starting_point import fit_max_length, load_model_and_tokenizer
from hf_pretrain.runs.text import DecoderOptions, TextData, load_documents


def load_starting_point(
    options: RecipeOptions, tokenizer_path: str | None, adjustable: Collection[str] = ()
) -> tuple[PreTrainedModel | None, PreTrainedTokenizerBase | None]:
    """Call `load_model_and_tokenizer`, and set `options.max_length`, if there is one, to `fit_max_length`."""
    model, tokenizer = load_model_and_tokenizer(options, tokenizer_path, adjustable)
    if model is not None and hasattr(options, "max_length"):
        options.max_length = fit_max_length(options, model)
    return model, tokenizer


def load_text(options: DecoderOptions, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase | None) -> TextData:
    """Call `load_documents`, and turn evaluation off in `args` if nothing is held out."""
    data = load_documents(options, args, tokenizer)
    if data.held_out is None:
        _turn_off_evaluation(args)
    return data


def load_cells(options: CellOptions, attributes: Sequence[str] = ()) -> tuple[TokenizedCells, TokenizedCells | None]:
    """Call `read_cells`, and set `options.max_length` to `cell_max_length`."""
    cells = read_cells(options, attributes)
    options.max_length = cell_max_length(options)
    return cells


def hold_out_cells(
    cells: TokenizedCells, others: TokenizedCells | None, share: float, args: TrainingArguments
) -> tuple[Dataset, Dataset | None]:
    """Call `split_cells`, and turn evaluation off in `args` if nothing is held out."""
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    train, held_out = split_cells(cells, others, share if evaluates else None)
    if held_out is None:
        _turn_off_evaluation(args)
    return train, held_out


def _turn_off_evaluation(args: TrainingArguments) -> None:
    args.eval_strategy, args.eval_on_start = IntervalStrategy.NO, False
