"""What the two cell recipes share: their options, and the way from those to cells and a model."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from transformers import BertConfig, PreTrainedModel, TrainingArguments
from transformers.hf_argparser import HfArg
from transformers.trainer_utils import IntervalStrategy
from transformers.utils.logging import disable_progress_bar

from hf_pretrain.cells.models import load_cell_model, read_cell_config, read_cell_vocabulary
from hf_pretrain.data.cells.inputs import find_count_files
from hf_pretrain.data.cells.matrix_market import COMPANION
from hf_pretrain.data.cells.simulation import write_simulated_cells
from hf_pretrain.data.cells.sources import CountOptions
from hf_pretrain.data.cells.tokenized import (
    TokenizedCells,
    attribute_of,
    count_longer,
    cut_batches,
    open_tokenized,
    subset,
    tokenized_folder,
    write_dataset,
)
from hf_pretrain.data.cells.tokenizing import tokenize_cells
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.distributed.processes import first_process_first
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files import cache
from hf_pretrain.runs.arguments import Names, RecipeOptions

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


# Which cells a recipe trains on and which it holds out. That depends on the cells alone, never on a seed.


_MOST_HELD_OUT = 10_000
_MOST_CLASSES = 10_000
_NO_LABEL = {"", "nan", "na", "n/a", "<na>"}


class LabelledCells(NamedTuple):
    train: Dataset
    held_out: Dataset
    classes: list[str]


def hold_out_cells(
    cells: TokenizedCells, others: TokenizedCells | None, share: float, args: TrainingArguments
) -> tuple[Dataset, Dataset | None]:
    """`others` are held out, or else a share of `cells`, up to 10,000. With neither, evaluation is turned off."""
    if others is not None:
        _notify_if_same(cells, others)
        return cells.dataset, others.dataset
    if args.eval_strategy == "no" and not args.eval_on_start:
        return cells.dataset, None
    total = len(cells.dataset)
    if not (count := min(int(share * total), _MOST_HELD_OUT)):
        notify_once(f"A share of {share} of {total:,} cells is none, so there is no evaluation.")
        args.eval_strategy, args.eval_on_start = IntervalStrategy.NO, False
        return cells.dataset, None
    held = np.zeros(total, bool)
    held[np.random.default_rng(0).choice(total, count, replace=False)] = True
    notify_once(f"{count:,} of {total:,} cells are held out for evaluation.")
    return subset(cells.dataset, ~held), subset(cells.dataset, held)


def label_cells(
    cells: TokenizedCells, others: TokenizedCells | None, share: float, label: str, group: str | None = None
) -> LabelledCells:
    """Datasets with the class numbers of the attribute `label` in `labels`. Cells without a value are left out.

    `others` are held out, or else a share of each class, or with `group` whole groups such as donors.
    """
    codes, classes = _categories(cells.dataset, label)
    if not 2 <= len(classes) <= _MOST_CLASSES:
        raise InputError(f"--label {label}: has {len(classes):,} distinct values. Give one with 2 to 10,000 classes.")
    dataset, known = _with_labels(cells.dataset, codes), codes >= 0
    if unlabelled := np.count_nonzero(~known):
        notify_once(f"{unlabelled:,} of {len(codes):,} cells have no {label}, and are left out.")

    if others is None:
        held = _share_of_each_class(codes, share) if group is None else _whole_groups(cells, group, known, share)
        if not held.any():
            raise InputError(f"--held_out {share} leaves no cell to score on. Raise it, or give --eval_data.")
        held_out, known = subset(dataset, held), known & ~held
    else:
        _notify_if_same(cells, others)
        if group is not None:
            notify_once("split_by is ignored, because --eval_data is what is held out.")
        held_out = _labelled_alike(others.dataset, label, classes)
    if unseen := [classes[code] for code in np.setdiff1d(range(len(classes)), codes[known])]:
        notify_once(f"No cell of these classes is left to train on: {', '.join(unseen[:10])}.")
    notify_once(f"{len(classes):,} classes of {label}: {known.sum():,} cells to train on, {len(held_out):,} held out.")
    return LabelledCells(subset(dataset, known), held_out, classes)


def _categories(dataset: Dataset, name: str) -> tuple[np.ndarray, list[str]]:
    """Each cell's number among the sorted values of an attribute, or -1, and those values."""
    if name not in (names := [column for column in dataset.column_names if column not in ("input_ids", "length")]):
        raise InputError(
            f"The cells have no attribute {name}. They have: {', '.join(names) or 'none'}.{did_you_mean(name, names)} "
            "Tokenising keeps those named in --attributes."
        )
    values = attribute_of(dataset, name)
    is_fraction = pa.types.is_floating(values.type) and pc.any(pc.less(pc.floor(values), values)).as_py()
    if is_fraction or pa.types.is_nested(values.type):
        raise InputError(f"The attribute {name} holds measurements, not categories. Choose another.")
    encoded = pc.utf8_trim_whitespace(values.cast(pa.string())).fill_null("").dictionary_encode()
    found = encoded.dictionary.to_pylist()
    kept = [value for value in found if value.lower() not in _NO_LABEL]
    categories = sorted(kept, key=lambda value: (len(value) if value.isdecimal() else np.inf, value))  # 2 before 10.
    return _renumbered(encoded.indices.to_numpy(), found, categories), categories


def _renumbered(codes: np.ndarray, old: list[str], new: list[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(new)}
    return np.array([*(numbers.get(name, -1) for name in old), -1])[codes]


def _with_labels(dataset: Dataset, codes: np.ndarray) -> Dataset:
    return dataset.select_columns("input_ids").add_column("labels", codes)


def _labelled_alike(dataset: Dataset, label: str, classes: list[str]) -> Dataset:
    codes = _renumbered(*_categories(dataset, label), classes)
    if (codes < 0).all():
        raise InputError(f"--eval_data: no cell's {label} is a class of --data, such as {classes[0]}.")
    if left_out := np.count_nonzero(codes < 0):
        notify_once(f"{left_out:,} cells of --eval_data are not scored: their {label} is missing or not in --data.")
    return subset(_with_labels(dataset, codes), codes >= 0)


def _share_of_each_class(codes: np.ndarray, share: float) -> np.ndarray:
    generator, held = np.random.default_rng(0), np.zeros(len(codes), bool)
    for code in range(codes.max() + 1):
        members = np.flatnonzero(codes == code)
        held[generator.choice(members, min(round(share * len(members)), len(members) - 1), replace=False)] = True
    return held


def _whole_groups(cells: TokenizedCells, name: str, labelled: np.ndarray, share: float) -> np.ndarray:
    """Groups in a random order, as many as come nearest to the share. Cells of no group are trained on."""
    codes, groups = _categories(cells.dataset, name)
    sizes = np.bincount(codes[labelled & (codes >= 0)], minlength=len(groups))
    order = np.random.default_rng(0).permutation(np.flatnonzero(sizes))
    if len(order) < 2:
        raise InputError(f"--split_by {name}: the labelled cells have fewer than two values of it. Choose another.")
    chosen = np.sort(order[: np.abs(sizes[order[:-1]].cumsum() - share * labelled.sum()).argmin() + 1])
    listed = ", ".join(groups[code] for code in chosen[:10]) + ", ..." * (len(chosen) > 10)
    notify_once(f"Held out by {name}: {listed}.")
    return labelled & np.isin(codes, chosen)


def _notify_if_same(cells: TokenizedCells, others: TokenizedCells) -> None:
    if cells.digest == others.digest:
        notify_once("--eval_data holds the cells of --data, so its scores say nothing of new cells.")
