"""Turn raw single-cell counts into a dataset of ranked genes for Geneformer."""

import argparse
from pathlib import Path

from hf_pretrain.cli._cells import add_reading_arguments, add_vocabulary_arguments
from hf_pretrain.errors import InputError
from hf_pretrain.files.count_options import CountOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help=".h5ad, .zarr, .loom, .h5 or .mtx; folders; globs.")
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="Dataset folder to write.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a dataset that is already in --output.")
    parser.add_argument(
        "--max_length", type=int, help="Maximum tokens in a cell. Default: --vocabulary's, or 2048 (4096 with <cls>)."
    )
    kept = "Cell attributes to keep as columns. The attribute source_file names each cell's file."
    parser.add_argument("--attributes", metavar="NAME[=NEW]", nargs="+", action="extend", default=[], help=kept)
    group = add_vocabulary_arguments(parser, "With none given, a vocabulary and medians are fitted to the cells.")
    group.add_argument("--vocabulary", metavar="DIR", help="Use the token ids and medians of a saved model or dataset.")
    group.add_argument("--cls_and_eos", action="store_true", help="Add V2's <cls> and <eos> to a fitted vocabulary.")
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.data.cells.tokenizing import tokenize_cells
    from hf_pretrain.data.cells.vocabulary import given_vocabulary

    if args.vocabulary and (args.token_dictionary or args.gene_medians):
        raise InputError("--vocabulary stands for --token_dictionary and --gene_medians. Give it, or them.")
    vocabulary = args.vocabulary or given_vocabulary(args.token_dictionary, args.gene_medians)
    report = tokenize_cells(
        args.inputs,
        args.output,
        vocabulary=vocabulary,
        max_length=args.max_length,
        attributes={name: new or name for name, _, new in (text.partition("=") for text in args.attributes)},
        cls_and_eos=args.cls_and_eos,
        overwrite=args.overwrite,
        **CountOptions.among(vars(args)).as_keywords(),
    )
    print(f"Wrote {args.output}: {report}")
    if vocabulary is None:
        print(f"A vocabulary was fitted. Tokenize more for the same model with --vocabulary {args.output}.")
