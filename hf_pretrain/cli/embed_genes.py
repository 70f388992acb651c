"""Write each gene's mean hidden state in a Geneformer model, over the cells that hold it, as a table or an .h5ad."""

import argparse
from pathlib import Path

from hf_pretrain.cli._cells import add_input_arguments, open_inputs
from hf_pretrain.cli._devices import find_device
from hf_pretrain.errors import InputError, check_range, counted, notify_once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="FILE", type=Path, required=True, help="The .csv or .h5ad to write.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an existing file.")
    parser.add_argument("--min_cells", type=int, default=1, help="Leave out genes in fewer cells. Default: 1.")
    add_input_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import numpy as np
    import pandas as pd

    from hf_pretrain.cells.averages import average_genes
    from hf_pretrain.cells.encoder import sample_rows
    from hf_pretrain.cells.outputs import require_anndata, write_embeddings
    from hf_pretrain.files.tables import write_csv
    from hf_pretrain.files.writing import check_destination, move_into_place, staging_for

    output = args.output.expanduser()
    if output.suffix.lower() not in (".csv", ".h5ad"):
        raise InputError(f"--output {output}: give a name that ends in .csv or .h5ad.")
    check_range("--min_cells", args.min_cells, above=0)
    check_destination(output, is_file=True, overwrite=args.overwrite)
    if is_h5ad := output.suffix.lower() == ".h5ad":
        require_anndata()

    with staging_for(output.parent) as staged, open_inputs(args, find_device(args.device)) as inputs:
        encoder, cells, gene_names = inputs
        rows = sample_rows(np.flatnonzero(cells.where(args.where)), args.max_cells, args.seed)
        means, counts = average_genes(encoder, cells.dataset, rows)
        is_kept = counts >= args.min_cells
        if not is_kept.any():
            raise InputError(f"No gene is in {args.min_cells:,} of the {len(rows):,} cells. Lower --min_cells.")
        if not is_kept.all():
            notify_once(f"Genes left out, as they are in under {args.min_cells:,} cells: {np.sum(~is_kept):,}.")
        means = means[is_kept]
        genes = pd.DataFrame({"gene_name": means.index.map(gene_names.symbol), "cells": counts[is_kept]}, means.index)
        if is_h5ad:
            genes = genes.astype({"gene_name": object}).set_axis(genes.index.astype(object))
            write_embeddings(staged / output.name, means.to_numpy(), genes, {}, mode="gene", layer=args.emb_layer)
        else:
            write_csv(genes.join(means).reset_index(), staged / output.name)
        move_into_place(staged, output.parent)
    shape = f"{counted(len(means), 'gene')} by {means.shape[1]:,} dimensions"
    print(f"Wrote {output}: {shape}, from {counted(len(rows), 'cell')}.")
