"""accelerate launch recipes/pretrain_geneformer.py [--config PRESET_OR_YAML] --data COUNTS_OR_DATASET..."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import AutoModelForMaskedLM
from transformers.hf_argparser import HfArg

from hf_pretrain import GeneformerTrainer
from hf_pretrain.errors import exit_on_input_error
from hf_pretrain.runs import Run, parse_arguments
from hf_pretrain.runs.cells import CellOptions, cell_max_length, cell_model, read_cells, split_cells
from hf_pretrain.runs.geneformer import log_counts_reader, settle_start_and_loss


@dataclass
class Options(CellOptions):
    """Pretrain Geneformer to predict the masked genes of cells."""

    mlm_probability: float = HfArg(default=0.15, help="Share of each cell's genes to mask and predict.")
    svd_start: bool = HfArg(default=False, kw_only=True, help="Start a new model's gene embeddings from an SVD.")
    contrastive_weight: float = HfArg(
        default=0.0, kw_only=True, help="Weight of a loss that matches two halves of each cell. 0 turns it off."
    )
    label: str | None = HfArg(
        default=None, kw_only=True, help="Report how well the embeddings, and PCA, predict this attribute."
    )

    evaluation = ("eval_data", "held_out", "label")
    incidental = ("label",)
    not_negative = (*CellOptions.not_negative, "contrastive_weight")


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(Options, recipe="pretrain_geneformer", default_config="geneformer-tiny", argv=argv)
    options.max_length = cell_max_length(options)
    fingerprints = settle_start_and_loss(options, args)
    cells, other_cells = read_cells(options, [options.label] if options.label else [], args=args)
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    train, held_out = split_cells(cells, other_cells, options.held_out if evaluates else None)
    if held_out is None:
        args.eval_strategy, args.eval_on_start = "no", False
    # The digest covers the label, which may change on resuming. The checkpoint then still checks the tokens.
    data = f"data with {options.label}" if options.label else "data"
    fingerprints |= {data: cells.digest, "cells": len(train), "vocabulary": cells.vocabulary.digest}
    run = Run(args, options, fingerprints)
    if run.finished:
        return

    trainer = GeneformerTrainer(
        model=cell_model(AutoModelForMaskedLM, options, cells.vocabulary),
        args=args,
        train_dataset=train,
        eval_dataset=held_out,
        token_dictionary=cells.vocabulary,
        mlm_probability=options.mlm_probability,
        svd_start=options.svd_start,
        contrastive_weight=options.contrastive_weight,
        label=options.label,
        log_counts=log_counts_reader(options, cells, other_cells),
        muon=options.muon,
    )
    run.train(trainer)


if __name__ == "__main__":
    main()
