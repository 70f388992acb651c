"""What the cell recipes share: their options, and loading the cells and the model that those name."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import BertConfig, PreTrainedModel, TrainingArguments
from transformers.hf_argparser import HfArg
from transformers.utils.logging import disable_progress_bar

from hf_pretrain.cells.models import load_cell_model, read_cell_config, read_cell_vocabulary
from hf_pretrain.data.cells import tokenized
from hf_pretrain.data.cells.class_files import class_names
from hf_pretrain.data.cells.inputs import find_count_files, stored_files
from hf_pretrain.data.cells.matrix_market import COMPANION
from hf_pretrain.data.cells.report import first_few
from hf_pretrain.data.cells.splits import label_cells, split_cells
from hf_pretrain.data.cells.tokenized import TokenizedCells, open_tokenized, tokenized_folder
from hf_pretrain.data.cells.tokenizing import check_max_length, tokenize_cells, write_simulated_cells
from hf_pretrain.data.cells.vocabulary import GeneVocabulary, require_medians
from hf_pretrain.distributed.fsdp_building import built_in_shards
from hf_pretrain.distributed.processes import first_process_first
from hf_pretrain.distributed.shards import editing_whole
from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.files import cache
from hf_pretrain.files.count_options import CountOptions
from hf_pretrain.runs.arguments import Names, RecipeOptions
from hf_pretrain.runs.flags import cooldown_source
from hf_pretrain.runs.starting_point import new_model
from hf_pretrain.runs.vocabulary import OTHER_FOLDER, folders_with_own_tokenizer

__all__ = ["CellOptions", "cell_max_length", "cell_model", "label_cells", "read_cells", "split_cells"]

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "initializer_range")
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
_DICTIONARIES = ("token_dictionary", "gene_medians", "gene_names", "gene_aliases")
_CELLS = "cells"  # The dataset's folder inside a cache entry.


@dataclass
class _CellDataOptions(RecipeOptions):
    """Which cells to read, and in which vocabulary."""

    data: list[str] | None = HfArg(default=None, help="Files of counts or a tokenized dataset. Simulated by default.")
    eval_data: list[str] | None = HfArg(default=None, help="Cells to evaluate on. By default a part of --data.")
    held_out: float = HfArg(default=0.05, help="Share of --data to evaluate on, if there is no --eval_data.")
    token_dictionary: str | None = HfArg(default=None, help="File of gene -> token id. By default saved or fitted.")
    gene_medians: str | None = HfArg(default=None, help="File of gene -> median. By default saved or fitted.")
    cls_and_eos: bool = HfArg(default=False, help="Add Geneformer V2's <cls> and <eos> to a fitted vocabulary.")
    max_length: int = HfArg(default=2048, help="Maximum tokens in a cell. With a saved model, its limit by default.")


@dataclass
class CellOptions(CountOptions, _CellDataOptions):
    """The options of the cell recipes: the data, how to read files of counts, and the model."""

    hidden_size: int = HfArg(default=64, help="Hidden size of a new model.")
    intermediate_size: int = HfArg(default=128, help="Width of the MLPs in a new model.")
    num_hidden_layers: int = HfArg(default=2, help="Layers in a new model.")
    num_attention_heads: int = HfArg(default=2, help="Attention heads in a new model.")
    initializer_range: float = HfArg(default=0.02, help="Standard deviation of a new model's initial weights.")
    dropout: float = HfArg(default=0.0, help="Hidden and attention dropout. A saved model keeps its own by default.")

    architecture: ClassVar[Names] = _SIZES
    positive: ClassVar[Names] = ("max_length", *_SIZES)
    not_negative: ClassVar[Names] = ("held_out", "dropout")
    inputs: ClassVar[Names] = (*RecipeOptions.inputs, "data", "eval_data", *_DICTIONARIES)
    needs: ClassVar[Mapping[str, Names]] = {"data": tuple(option.name for option in fields(CountOptions))}
    evaluation: ClassVar[Names] = ()
    holds_out_cells: ClassVar[bool] = True
    """Whether `held_out` is a share of the cells, which `eval_data` then replaces. If not, it is of named genes."""
    help_groups: ClassVar[Mapping[str, Names]] = {
        "Data": ("data", "eval_data", "held_out", "token_dictionary", "gene_medians", "layer", "max_length"),
        "Model": ("hidden_size", "num_hidden_layers", "num_attention_heads", "dropout"),
    }

    def __post_init__(self) -> None:
        for name in ("held_out", "dropout"):
            if getattr(self, name) >= 1:
                raise InputError(f"{name} is {getattr(self, name)}, but must be a share below 1, such as 0.1.")


def cell_max_length(options: CellOptions) -> int:
    """Return the maximum number of tokens in a cell. With a saved model, that is its limit unless less was chosen."""
    if options.model_name_or_path is None:
        return options.max_length
    positions = read_cell_config(options.model_name_or_path).max_position_embeddings
    if "max_length" not in options.chosen:
        return positions
    if options.max_length > positions:
        notify_once(f"max_length is lowered to the model's context, {positions:,}.")
    return min(options.max_length, positions)


@first_process_first()
def read_cells(
    options: CellOptions, attributes: Sequence[str] = (), *, args: TrainingArguments | None = None
) -> tuple[TokenizedCells, TokenizedCells | None]:
    """Return the cells of `--data` and those of `--eval_data` or None, in one vocabulary and cut to `cell_max_length`.

    Files of counts are tokenized once, into the cache.

    Args:
        attributes: The attributes of the cells to keep when tokenizing.
        args: If they go on with a run, the cells are in that run's own vocabulary.
    """
    saved = cooldown_source(options.flags) or options.model_name_or_path
    vocabulary = read_cell_vocabulary(saved, options.token_dictionary, options.gene_medians)
    options = copy.copy(options)
    options.max_length = cell_max_length(options)
    own = args and next(map(GeneVocabulary.from_folder, folders_with_own_tokenizer(options, args)), None)
    if own and own.medians and vocabulary and options.gene_medians and vocabulary.medians != own.medians:
        raise InputError(f"{options.gene_medians}: are not the medians that the run was trained with. {OTHER_FOLDER}")
    cells = _load(options.data, options, vocabulary, attributes)  # For an unchanged command, this is in the cache.
    is_fitted = own and not options.gene_medians and (vocabulary is None or vocabulary.digest == own.digest)
    if is_fitted and options.data and cells.vocabulary != own:
        with contextlib.suppress(InputError):  # These cells cannot be put into it, and `Run` refuses them.
            cells = _load(options.data, options, own, attributes)
    if options.eval_data and options.holds_out_cells and "held_out" in options.flags:
        notify_once("held_out has no effect beside --eval_data.")
    if options.cls_and_eos and cells.vocabulary.cls_id is None:
        notify_once("cls_and_eos is ignored: the given vocabulary has no <cls> or <eos>.")
    return cells, _load(options.eval_data, options, cells.vocabulary, attributes) if options.eval_data else None


def cell_model(
    auto_class: Any,
    options: CellOptions,
    vocabulary: GeneVocabulary,
    *,
    class_names_file: str | None = None,
    **settings: Any,
) -> PreTrainedModel:
    """Load the model that `options` name, or build a new one.

    Args:
        auto_class: Chooses the head, as `AutoModelForMaskedLM` does.
        class_names_file: Names the classes of a saved classifier, in place of its config.
        settings: More values for the model's config. A saved head is kept only if `id2label` has its classes.
    """
    dropouts = dict.fromkeys(_DROPOUTS, options.dropout)
    sizes = {name: getattr(options, name) for name in _SIZES}
    if options.model_name_or_path is None:
        if options.hidden_size % options.num_attention_heads:
            raise InputError(f"hidden_size is {options.hidden_size}, but must be a multiple of num_attention_heads.")
        tokens = {"vocab_size": len(vocabulary), "pad_token_id": vocabulary.pad_id}
        config = BertConfig(
            hidden_act="relu", max_position_embeddings=options.max_length, **tokens, **sizes, **dropouts, **settings
        )
        return new_model(config, auto_class)

    disable_progress_bar()  # Or every process would draw one while it loads.
    config = read_cell_config(options.model_name_or_path)
    for name in sorted(options.chosen.intersection(sizes)):
        if sizes[name] != getattr(config, name):
            notify_once(f"{name}={sizes[name]} is ignored: the saved model has {getattr(config, name)}.")
    classes = [str(name) for _, name in sorted(settings.get("id2label", {}).items())]
    is_classifier = any(name.endswith("Classification") for name in config.architectures or ())
    if class_names_file and not is_classifier:
        notify_once(f"class_names is ignored, because {options.model_name_or_path} is no classifier.")
    rows = _rows_of_saved_head(config, auto_class, classes, class_names_file) if classes and is_classifier else []
    # A sharded load cannot skip a head of another shape, so its saved weights get a name that nothing loads.
    renamed = None if rows else {r"^classifier\.": "earlier_head."}
    config.update(settings | (dropouts if "dropout" in options.chosen else {}))
    with built_in_shards():
        model: Any = load_cell_model(options.model_name_or_path, auto_class, config, new_head=True, key_mapping=renamed)
    if classes and is_classifier:
        _fit_head(model.classifier, rows, config.initializer_range)
    return model


@torch.no_grad()
def _fit_head(head: Any, rows: list[int], deviation: float) -> None:
    """Put a loaded head's `rows` in order, or draw it anew if there are none. One of the same shape always loads."""
    with editing_whole(head, head.parameters()):
        head.weight.copy_(head.weight[rows] if rows else torch.normal(0, deviation, head.weight.shape))
        head.bias.copy_(head.bias[rows] if rows else torch.zeros(head.bias.shape))


def _rows_of_saved_head(config: BertConfig, auto_class: Any, classes: list[str], names_file: str | None) -> list[int]:
    """Return the row of the saved head for each class, or nothing if that head is not for these classes. Say which."""
    saved, place = class_names(config, names_file), config.name_or_path
    is_same_kind = any(name.endswith(auto_class.__name__.partition("For")[2]) for name in config.architectures or ())
    if is_same_kind and sorted(saved) == sorted(classes):
        notify_once(f"The head of {place} is for the same classes, and is trained further.")
        return [saved.index(name) for name in classes]
    notify_once(f"The head of {place} is for other classes ({first_few(saved)}), so it is replaced with a new one.")
    return []


def _load(
    inputs: list[str] | None, options: CellOptions, vocabulary: GeneVocabulary | None, attributes: Sequence[str]
) -> TokenizedCells:
    """Open, tokenize or simulate the cells of `inputs`, and cut them to `options.max_length`."""
    if inputs:
        folder = tokenized_folder(inputs, options, names_genes=not options.holds_out_cells)
        folder = folder or _tokenize_into_cache(inputs, options, vocabulary, attributes)
    else:
        folder = _simulate_into_cache(vocabulary, options.cls_and_eos)
    cells = open_tokenized(folder, vocabulary, is_explicit=bool(options.token_dictionary))
    return _cut(cells, folder, options.max_length)


def _simulate_into_cache(vocabulary: GeneVocabulary | None, cls_and_eos: bool) -> Path:
    """Return the cached folder of simulated cells."""
    cls_and_eos = cls_and_eos if vocabulary is None else vocabulary.cls_id is not None

    def simulate(entry: Path) -> cache.Summary:
        write_simulated_cells(entry / _CELLS, cls_and_eos)
        return {}

    folder = cache.cached(["simulated cells", cls_and_eos], simulate)[0] / _CELLS
    if vocabulary is not None and vocabulary.digest != open_tokenized(folder, None).vocabulary.digest:
        raise InputError("No --data was given, and simulated cells do not have this vocabulary's genes. Give --data.")
    notify_once(f"No --data was given, so the cells are simulated, with made-up genes. They are in {folder}.")
    return folder


def _tokenize_into_cache(
    inputs: list[str], options: CellOptions, vocabulary: GeneVocabulary | None, attributes: Sequence[str]
) -> Path:
    """Return the cached folder of these files' tokenized cells."""
    paths = find_count_files(inputs)
    if vocabulary is not None and options.model_name_or_path:
        require_medians(vocabulary)
    settings: dict[str, Any] = options.as_keywords() | {"max_length": options.max_length, "attributes": [*attributes]}
    settings["cls_and_eos"] = options.cls_and_eos and vocabulary is None

    def tokenize(entry: Path) -> cache.Summary:
        return {"report": str(tokenize_cells(paths, entry / _CELLS, vocabulary=vocabulary, **settings))}

    # The cache key covers every file that tokenizing reads: also the lists beside a .mtx, and the tables of genes.
    folders = dict.fromkeys(path.parent for path in paths if ".mtx" in path.name.lower())
    lists = sorted(file for folder in folders for file in folder.iterdir() if COMPANION.fullmatch(file.name))
    tables = [Path(name).expanduser() for name in (options.gene_names, options.gene_aliases) if name]
    stamps = cache.file_stamps([*stored_files(paths), *lists, *filter(Path.is_file, tables)])
    genes = vocabulary and (vocabulary.digest, vocabulary.medians)
    entry, summary = cache.cached(["cells", stamps, settings, genes], tokenize)
    notify_once(summary["report"])
    return entry / _CELLS


def _cut(cells: TokenizedCells, folder: Path, max_length: int) -> TokenizedCells:
    """Return the cells, or a cached copy cut to `max_length` if any is longer."""
    longer = tokenized.count_longer(cells.dataset, max_length)
    if not longer:
        return cells
    check_max_length(max_length, cls_and_eos=cells.vocabulary.cls_id is not None)

    def write(entry: Path) -> cache.Summary:
        tokenized.write_dataset(tokenized.cut_batches(cells.dataset, max_length, cells.vocabulary.eos_id), entry)
        return {}

    count = counted(longer, "cell is", "cells are")
    notify_once(f"{folder}: {count} cut to --max_length {max_length}, in a copy in the cache.")
    stamps = cache.file_stamps(sorted(folder.glob("data-*.arrow")))
    entry, _ = cache.cached(["cut cells", stamps, cells.digest, max_length, cells.vocabulary.eos_id], write)
    return open_tokenized(entry, cells.vocabulary)
