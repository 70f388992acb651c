"""What the two cell recipes share: their options, and the way from those to cells and a model."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from transformers import BertConfig, PreTrainedModel
from transformers.hf_argparser import HfArg
from transformers.utils.logging import disable_progress_bar

from hf_pretrain.data.cells.dataset_folder import write_dataset
from hf_pretrain.data.cells.inputs import find_count_files
from hf_pretrain.data.cells.matrix_market import COMPANION
from hf_pretrain.data.cells.simulation import write_simulated_cells
from hf_pretrain.data.cells.sources import CountOptions
from hf_pretrain.data.cells.tokenized import TokenizedCells, count_longer, cut_batches, open_tokenized, tokenized_folder
from hf_pretrain.data.cells.tokenizing import tokenize_cells
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.data.text import cache
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats.cell_models import load_cell_model, read_cell_config, read_cell_vocabulary
from hf_pretrain.trainers.arguments import Names, RecipeOptions
from hf_pretrain.trainers.launching import first_process_first

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "initializer_range")
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
_DICTIONARIES = ("token_dictionary", "gene_medians", "gene_names", "gene_aliases")
_CELLS = "cells"


@dataclass
class CellOptions(RecipeOptions):
    data: list[str] | None = HfArg(default=None, help="Files of counts, or a tokenised dataset. By default simulated.")
    eval_data: list[str] | None = HfArg(default=None, help="Cells to evaluate on. By default a part of --data.")
    held_out: float = HfArg(default=0.05, help="The share of --data in that part.")
    token_dictionary: str | None = HfArg(default=None, help="Gene -> id. By default the model's, the data's or new.")
    gene_medians: str | None = HfArg(default=None, help="Gene -> median, with the same defaults.")
    cls_and_eos: bool = HfArg(default=False, help="Give a new vocabulary V2's <cls> and <eos>.")
    max_length: int = HfArg(default=2048, help="Tokens in a cell. With a saved model, by default all that it reads.")
    layer: str | None = HfArg(default=None, help="Where the raw counts are: X, raw or a layer.")
    fractional_counts: bool = HfArg(default=False, help="Accept estimated counts that are not whole.")
    gene_column: str | None = HfArg(default=None, help="The column with the gene ids.")
    gene_names: str | None = HfArg(default=None, help="Symbol -> gene id, as a pickle, JSON or text table.")
    gene_aliases: str | None = HfArg(default=None, help="Other id -> gene id.")
    filter_column: str = HfArg(default="filter_pass", help="Keep the cells where it is 1, if a file has it.")
    no_filter: bool = HfArg(default=False, help="Ignore filter_pass.")
    hidden_size: int = HfArg(default=64, help="Width of a new model.")
    intermediate_size: int = HfArg(default=128, help="Width of its MLPs.")
    num_hidden_layers: int = HfArg(default=2, help="Its layers.")
    num_attention_heads: int = HfArg(default=2, help="Its heads.")
    initializer_range: float = HfArg(default=0.02, help="Standard deviation of its initial weights.")
    dropout: float = HfArg(default=0.0, help="Of hidden states and attention. A saved model's own is the default.")

    architecture: ClassVar[Names] = _SIZES
    positive: ClassVar[Names] = ("max_length", *_SIZES)
    not_negative: ClassVar[Names] = ("held_out", "dropout")
    inputs: ClassVar[Names] = (*RecipeOptions.inputs, "data", "eval_data", *_DICTIONARIES)

    def __post_init__(self) -> None:
        for name in ("held_out", "dropout"):
            if getattr(self, name) >= 1:
                raise InputError(f"{name} is {getattr(self, name)}, but must be a share below 1, such as 0.1.")


@first_process_first()
def load_cells(options: CellOptions, attributes: Sequence[str] = ()) -> tuple[TokenizedCells, TokenizedCells | None]:
    """The cells of `data` and of `eval_data`, in one vocabulary. Counts are tokenised once, into the cache.

    Sets `options.max_length` to what a saved model reads, unless less was chosen.
    """
    name = options.model_name_or_path
    vocabulary = read_cell_vocabulary(name, options.token_dictionary, options.gene_medians)
    if name is not None:
        positions = read_cell_config(name).max_position_embeddings
        if "max_length" in options.chosen and options.max_length > positions:
            notify_once(f"Cells hold up to {positions:,} tokens, which is all that the saved model reads.")
        options.max_length = min(options.max_length, positions) if "max_length" in options.chosen else positions
    cells = _load(options.data, options, vocabulary, attributes)
    if options.cls_and_eos and cells.vocabulary.cls_id is None:
        notify_once("cls_and_eos is ignored: the vocabulary is already made, and has neither.")
    return cells, _load(options.eval_data, options, cells.vocabulary, attributes) if options.eval_data else None


def _load(
    inputs: list[str] | None, options: CellOptions, vocabulary: GeneVocabulary | None, attributes: Sequence[str]
) -> TokenizedCells:
    reading = CountOptions.among(vars(options))
    if not inputs:
        folder = _simulated(vocabulary, options.cls_and_eos)
    elif (given := tokenized_folder(inputs)) is not None:
        reading.notify_of_no_use(folder := given)
    else:
        folder = _tokenized(find_count_files(inputs), options, reading, vocabulary, attributes)
    cells = open_tokenized(folder, vocabulary, vouched_for=bool(options.token_dictionary))
    return _cut(cells, folder, options.max_length)


def _simulated(vocabulary: GeneVocabulary | None, cls_and_eos: bool) -> Path:
    cls_and_eos = cls_and_eos if vocabulary is None else vocabulary.cls_id is not None

    def simulate(entry: Path) -> cache.Summary:
        write_simulated_cells(entry / _CELLS, cls_and_eos)
        return {}

    folder = cache.cached(["simulated cells", cls_and_eos], simulate)[0] / _CELLS
    if vocabulary is not None and vocabulary.digest != open_tokenized(folder, None).vocabulary.digest:
        raise InputError("No --data was given, and simulated cells do not have this vocabulary's genes. Give --data.")
    notify_once(f"No --data was given, so the cells are simulated, and teach no biology. They are in {folder}.")
    return folder


def _tokenized(
    paths: list[Path],
    options: CellOptions,
    reading: CountOptions,
    vocabulary: GeneVocabulary | None,
    attributes: Sequence[str],
) -> Path:
    if vocabulary is not None and vocabulary.medians is None and options.model_name_or_path:
        raise InputError("Counts are ranked by the medians that the model was trained with. Give --gene_medians.")
    settings = dataclasses.asdict(reading)
    settings.update(max_length=options.max_length, attributes=list(attributes))
    settings["cls_and_eos"] = options.cls_and_eos and vocabulary is None

    def tokenize(entry: Path) -> cache.Summary:
        return {"report": str(tokenize_cells(paths, entry / _CELLS, vocabulary=vocabulary, **settings))}

    folders = dict.fromkeys(path.parent for path in paths if ".mtx" in path.name.lower())
    lists = sorted(file for folder in folders for file in folder.iterdir() if COMPANION.fullmatch(file.name))
    tables = [Path(name).expanduser() for name in (reading.gene_names, reading.gene_aliases) if name]
    stamps = cache.file_stamps([*paths, *lists, *filter(Path.is_file, tables)])
    genes = vocabulary and (vocabulary.digest, vocabulary.medians)
    entry, summary = cache.cached(["cells", stamps, settings, genes], tokenize)
    notify_once(summary["report"])
    return entry / _CELLS


def _cut(cells: TokenizedCells, folder: Path, max_length: int) -> TokenizedCells:
    if not (longer := count_longer(cells.dataset, max_length)):
        return cells
    if max_length < 3 and cells.vocabulary.cls_id is not None:
        raise InputError(f"--max_length {max_length}: leaves no room for a gene. Give 3 or more.")

    def copy(entry: Path) -> cache.Summary:
        write_dataset(cut_batches(cells.dataset, max_length, cells.vocabulary.eos_id), entry)
        return {}

    notify_once(f"{folder}: {longer:,} cells are cut to --max_length {max_length}, in a copy in the cache.")
    stamps = cache.file_stamps(sorted(folder.glob("data-*.arrow")))
    entry, _ = cache.cached(["cut cells", stamps, cells.digest, max_length, cells.vocabulary.eos_id], copy)
    return open_tokenized(entry, cells.vocabulary)


def cell_model(auto_class: Any, options: CellOptions, vocabulary: GeneVocabulary, **settings: Any) -> PreTrainedModel:
    """The saved model of `options`, or a new one, with the head of `auto_class` and `settings` in its config."""
    dropouts = dict.fromkeys(_DROPOUTS, options.dropout)
    sizes = {name: getattr(options, name) for name in _SIZES}
    if options.model_name_or_path is None:
        if options.hidden_size % options.num_attention_heads:
            raise InputError(f"hidden_size is {options.hidden_size}, but must be a multiple of num_attention_heads.")
        tokens = {"vocab_size": len(vocabulary), "pad_token_id": vocabulary.pad_id}
        config = BertConfig(
            hidden_act="relu", max_position_embeddings=options.max_length, **tokens, **sizes, **dropouts, **settings
        )
        return auto_class.from_config(config)

    disable_progress_bar()  # Or every process would draw one while it loads.
    config = read_cell_config(options.model_name_or_path)
    for name in sorted(options.chosen.intersection(sizes)):
        if sizes[name] != (kept := getattr(config, name)):
            notify_once(f"{name}={sizes[name]} is ignored: the saved model has {kept}.")
    # ZeRO-3 cannot pass over a head of another shape, so that is renamed to something that nothing loads.
    renamed = None if len(settings.get("id2label", ())) == config.num_labels else {r"^classifier\.": "earlier_head."}
    config.update(settings | (dropouts if "dropout" in options.chosen else {}))
    return load_cell_model(options.model_name_or_path, auto_class, config, new_head=True, key_mapping=renamed)
