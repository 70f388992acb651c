"""accelerate launch recipes/classify_cells.py --model_name_or_path MODEL --data COUNTS_OR_DATASET... --label NAME"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import AutoModelForSequenceClassification, PreTrainedModel, Trainer, TrainerCallback
from transformers.hf_argparser import HfArg

from hf_pretrain import CellClassifierTrainer
from hf_pretrain.errors import InputError, exit_on_input_error, notify_once
from hf_pretrain.runs import Run, parse_arguments
from hf_pretrain.runs.cells import CellOptions, cell_max_length, cell_model, label_cells, read_cells


@dataclass
class Options(CellOptions):
    """Fine-tune Geneformer to tell classes of cells apart, and score it on held-out cells."""

    label: str = HfArg(default="cell_type", help="The attribute that holds each cell's class.")
    split_by: str | None = HfArg(default=None, help="Hold out complete groups by this attribute, such as donor.")
    freeze_layers: int = HfArg(default=0, help="Freeze this many of the lowest layers, and the embeddings with them.")

    not_negative = (*CellOptions.not_negative, "freeze_layers")


def freeze(model: PreTrainedModel, count: int) -> None:
    """Freeze the embeddings and the lowest `count` layers."""
    layers = model.bert.encoder.layer
    if count > len(layers):
        raise InputError(f"freeze_layers is {count}, but the model has {len(layers)} layers.")
    for part in model.bert.embeddings, layers[:count]:
        part.requires_grad_(False)


class FinalScores(TrainerCallback):
    """Writes eval_results.json as training ends, so that it is there before the run counts as finished or is pushed."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.scores: dict[str, float] = {}

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.scores = self.trainer.evaluate()
        self.trainer.save_metrics("eval", self.scores, combined=False)


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(Options, recipe="classify_cells", default_config="cell-classifier-tiny", argv=argv)
    options.max_length = cell_max_length(options)
    cells, other_cells = read_cells(options, list(filter(None, [options.label, options.split_by])), args=args)
    train, held_out, classes = label_cells(cells, other_cells, options.held_out, options.label, options.split_by)
    run = Run(args, options, {"data": cells.digest, "cells": len(train), "vocabulary": cells.vocabulary.digest})
    if run.finished:
        return

    if options.model_name_or_path is None:
        notify_once("No --model_name_or_path was given, so the classifier starts from random weights.")
    model = cell_model(
        AutoModelForSequenceClassification,
        options,
        cells.vocabulary,
        id2label=dict(enumerate(classes)),
        label2id={name: number for number, name in enumerate(classes)},
    )
    if options.freeze_layers:
        freeze(model, options.freeze_layers)
    trainer = CellClassifierTrainer(
        model=model,
        args=args,
        train_dataset=train,
        eval_dataset=held_out,
        token_dictionary=cells.vocabulary,
        muon=options.muon,
    )
    final = FinalScores(trainer)
    trainer.add_callback(final)
    run.train(trainer)

    if trainer.is_world_process_zero():
        accuracy, macro_f1 = final.scores["eval_accuracy"], final.scores["eval_macro_f1"]
        print(f"On {len(held_out):,} held-out cells: accuracy {accuracy:.1%}, macro F1 {macro_f1:.3f}")


if __name__ == "__main__":
    main()
