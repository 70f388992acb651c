"""What the classifier recipes share: their options, reading the task that those name, and the model to fine-tune."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pyarrow.compute as pc
from transformers import PreTrainedModel, TrainingArguments
from transformers.hf_argparser import HfArg

from hf_pretrain.data.cells.gene_classes import read_gene_classes
from hf_pretrain.data.cells.gene_names import GeneNames
from hf_pretrain.data.cells.gene_task import gene_task
from hf_pretrain.data.cells.inputs import find_count_files
from hf_pretrain.data.cells.tasks import Split, Task, cell_task
from hf_pretrain.data.cells.tokenized import attribute_of, is_tokenized
from hf_pretrain.data.cells.tokenizing import simulated_gene_classes
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.runs.arguments import Names
from hf_pretrain.runs.cells import CellOptions, cell_max_length, cell_model, read_cells
from hf_pretrain.runs.cross_validation import train_and_score

__all__ = ["ClassifierOptions", "Split", "classifier_model", "read_cell_task", "read_gene_task", "train_and_score"]


@dataclass
class ClassifierOptions(CellOptions):
    """The options of both classifier recipes."""

    folds: int = HfArg(default=0, kw_only=True, help="Train on everything, and cross-validate in this many folds.")
    freeze_layers: int = HfArg(
        default=0, kw_only=True, help="Freeze this many of the lowest layers, and the embeddings with them."
    )
    class_names: str | None = HfArg(
        default=None, kw_only=True, help="File that names the classes of a saved classifier whose config does not."
    )

    not_negative: ClassVar[Names] = (*CellOptions.not_negative, "freeze_layers", "folds")
    inputs: ClassVar[Names] = (*CellOptions.inputs, "class_names")
    needs: ClassVar[Mapping[str, Names]] = {"model_name_or_path": ("class_names",)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds == 1:
            raise InputError("folds is 1, but must be at least 2. For one split, leave it out and set --held_out.")


def read_cell_task(options: ClassifierOptions, args: TrainingArguments, label: str, group: str | None = None) -> Task:
    """Read the cells, and split them to learn the attribute `label`, keeping together those of one `group`."""
    _check_folds(options, args)
    if options.folds and options.eval_data:
        raise InputError("--folds and --eval_data both say which cells to score. Give one of them.")
    options.max_length = cell_max_length(options)
    attributes = [label, group] if group else [label]
    cells, others = read_cells(options, attributes, args=args)

    named, scored = None, (others or cells).dataset
    is_of_several_files = len(_count_files(options.eval_data or options.data)) > 1
    if is_of_several_files and pc.count_distinct(attribute_of(scored, "cell_name")).as_py() < len(scored):
        # Samples share barcodes. These are tokenized apart, since a run's record would change with a file's name.
        with_files, others_with_files = read_cells(options, [*attributes, "source_file"], args=args)
        named = (others_with_files or with_files).dataset
    return cell_task(cells, others, options.held_out, label, group, options.folds, named)


def read_gene_task(
    options: ClassifierOptions, args: TrainingArguments, files: list[str] | None, column: str | None, max_cells: int
) -> Task:
    """Read the cells and the classes of genes in `files`, and split the genes. Simulated cells need no file."""
    _check_folds(options, args)
    if options.data and not files:
        raise InputError("--data needs --gene_classes: a file that lists the genes of each class.")
    for file in files or ():  # Tokenizing may take long.
        if not Path(file).expanduser().is_file():
            raise InputError(f"{file}: no such file. Give --gene_classes a table or a dictionary of genes.")
    options.max_length = cell_max_length(options)
    cells, others = read_cells(options, args=args)
    names = GeneNames(cells.vocabulary, options, _count_files(options.data))
    classes = read_gene_classes(files, names, column) if files else simulated_gene_classes()
    settings: dict[str, Any] = {"share": options.held_out, "num_folds": options.folds, "max_cells": max_cells}
    return gene_task(cells, others, classes, names, **settings)


def classifier_model(auto_class: Any, options: ClassifierOptions, task: Task) -> PreTrainedModel:
    """Load or build the model with a head for the task's classes, and freeze the layers that `options` ask for."""
    if options.model_name_or_path is None:
        start = "starts from random weights" if task.unit == "cell" else "is not pretrained"
        notify_once(f"No --model_name_or_path was given, so the classifier {start}.")
    model: Any = cell_model(
        auto_class,
        options,
        task.vocabulary,
        class_names_file=options.class_names,
        id2label=dict(enumerate(task.classes)),
        label2id={name: number for number, name in enumerate(task.classes)},
    )
    if options.freeze_layers:
        freeze(model, options.freeze_layers)
    return model


def freeze(model: PreTrainedModel, count: int) -> None:
    """Freeze the embeddings and the lowest `count` layers."""
    layers = model.bert.encoder.layer
    if count > len(layers):
        raise InputError(f"freeze_layers is {count}, but the model has {len(layers)} layers.")
    for part in model.bert.embeddings, layers[:count]:
        part.requires_grad_(False)


def _count_files(inputs: list[str] | None) -> list[Path]:
    return find_count_files(inputs) if inputs and not is_tokenized(inputs[0]) else []


def _check_folds(options: ClassifierOptions, args: TrainingArguments) -> None:
    """Refuse what cannot apply to every fold, and say where the held-out scores also choose the model."""
    if not options.folds:
        if args.load_best_model_at_end:
            notify_once("load_best_model_at_end chooses by the held-out scores, so they will flatter the model.")
        return
    if options.cooldown_from or args.resume_from_checkpoint:
        raise InputError("--folds trains several models, so no one checkpoint can start it. The same command resumes.")
    if args.metric_for_best_model:
        raise InputError(
            "--folds only scores what it holds out, and steers nothing by it. Set no best model or metric."
        )
    if "held_out" in options.flags:
        notify_once("held_out has no effect beside --folds.")
