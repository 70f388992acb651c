"""accelerate launch recipes/pretrain_geneformer.py [--config PRESET_OR_YAML] --data COUNTS_OR_DATASET..."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import AutoModelForMaskedLM
from transformers.hf_argparser import HfArg

from hf_pretrain import GeneformerTrainer
from hf_pretrain.errors import exit_on_input_error
from hf_pretrain.runs import Run, parse_arguments
from hf_pretrain.runs.cells import CellOptions, cell_max_length, cell_model, read_cells, split_cells


@dataclass
class Options(CellOptions):
    """Pretrain Geneformer to predict the masked genes of cells."""

    mlm_probability: float = HfArg(default=0.15, help="Share of each cell's genes to mask and predict.")

    evaluation = ("eval_data", "held_out")


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(Options, recipe="pretrain_geneformer", default_config="geneformer-tiny", argv=argv)
    options.max_length = cell_max_length(options)
    cells, other_cells = read_cells(options, args=args)
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    train, held_out = split_cells(cells, other_cells, options.held_out if evaluates else None)
    if held_out is None:
        args.eval_strategy, args.eval_on_start = "no", False
    run = Run(args, options, {"data": cells.digest, "cells": len(train), "vocabulary": cells.vocabulary.digest})
    if run.finished:
        return

    trainer = GeneformerTrainer(
        model=cell_model(AutoModelForMaskedLM, options, cells.vocabulary),
        args=args,
        train_dataset=train,
        eval_dataset=held_out,
        token_dictionary=cells.vocabulary,
        mlm_probability=options.mlm_probability,
        muon=options.muon,
    )
    run.train(trainer)


if __name__ == "__main__":
    main()
