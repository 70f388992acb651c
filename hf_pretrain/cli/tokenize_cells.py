"""Turn raw single-cell counts into a dataset of ranked genes for Geneformer."""

import argparse
from pathlib import Path

from hf_pretrain.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help=".h5ad, .loom, 10x .h5 or .mtx: files, folders or globs"
    )
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="the dataset folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a dataset that is already in DIR")
    parser.add_argument(
        "--max_length", type=int, help="tokens in a cell (default: that of --vocabulary, or 2048; 4096 with <cls>)"
    )
    parser.add_argument(
        "--attributes",
        metavar="NAME[=NEW]",
        nargs="+",
        action="extend",
        default=[],
        help="columns to keep; source_file names each cell's file",
    )

    group = parser.add_argument_group(
        "vocabulary", "With none given, a vocabulary and medians are fitted to the cells."
    )
    group.add_argument("--token_dictionary", metavar="FILE", help="gene -> token id, as a pickle or JSON")
    group.add_argument("--gene_medians", metavar="FILE", help="gene -> median, as a pickle or JSON")
    group.add_argument("--vocabulary", metavar="DIR", help="a saved model or tokenised dataset to take both from")
    group.add_argument("--cls_and_eos", action="store_true", help="fit a vocabulary with V2's <cls> and <eos>")
    add_reading_arguments(parser)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of every command that reads counts."""
    group = parser.add_argument_group("counts, genes and cells")
    group.add_argument("--layer", help="where the raw counts are: X, raw, a layer, or a genome of an old 10x file")
    group.add_argument("--fractional_counts", action="store_true", help="accept estimated counts that are not whole")
    group.add_argument("--gene_column", metavar="NAME", help="the column with the gene ids (default: found by itself)")
    group.add_argument("--gene_names", metavar="FILE", help="symbol -> gene id, as a pickle, JSON or text table")
    group.add_argument(
        "--gene_aliases", metavar="FILE", help="other id -> gene id; the counts of one gene are added up"
    )
    filters = group.add_mutually_exclusive_group()
    filters.add_argument(
        "--filter_column",
        metavar="NAME",
        default="filter_pass",
        help="keep the cells where it is 1 (default: %(default)s, where a file has it)",
    )
    filters.add_argument("--no_filter", action="store_true", help="ignore filter_pass")


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.data.cells.tokenizing import tokenize_cells
    from hf_pretrain.data.cells.vocabulary import GeneVocabulary

    if args.vocabulary and (args.token_dictionary or args.gene_medians):
        raise InputError("--vocabulary stands for --token_dictionary and --gene_medians. Give it, or them.")
    if args.gene_medians and not args.token_dictionary:
        raise InputError("--gene_medians needs the --token_dictionary that it was made for.")
    vocabulary = (
        GeneVocabulary.load(args.token_dictionary, args.gene_medians) if args.token_dictionary else args.vocabulary
    )
    same = [
        "max_length",
        "layer",
        "gene_names",
        "gene_aliases",
        "gene_column",
        "fractional_counts",
        "cls_and_eos",
        "overwrite",
    ]
    report = tokenize_cells(
        args.inputs,
        args.output,
        vocabulary=vocabulary,
        attributes={name: new or name for name, _, new in (text.partition("=") for text in args.attributes)},
        filter_column=None if args.no_filter else args.filter_column,
        **{name: getattr(args, name) for name in same},
    )
    print(f"Wrote {args.output}: {report}")
    if vocabulary is None:
        print(f"A vocabulary was fitted. Tokenise more for the same model with --vocabulary {args.output}.")
