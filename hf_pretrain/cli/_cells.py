"""The flags and inputs that the commands on cells share: a model, its cells, and their genes' symbols."""

import argparse
import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from hf_pretrain.cli._devices import add_device_argument
from hf_pretrain.errors import InputError, check_range
from hf_pretrain.files.count_options import CountOptions

if TYPE_CHECKING:
    from transformers import BertConfig

    from hf_pretrain.cells.embeddings import CountsSource, DatasetSource, Mode
    from hf_pretrain.cells.encoder import CellEncoder
    from hf_pretrain.cells.selection import NamedCells
    from hf_pretrain.data.cells.gene_names import GeneNames
    from hf_pretrain.data.cells.vocabulary import GeneVocabulary


def add_vocabulary_arguments(parser: argparse.ArgumentParser, description: str) -> argparse._ArgumentGroup:
    """Add a group with the flags that name a vocabulary's two files, and return it."""
    group = parser.add_argument_group("vocabulary", description)
    group.add_argument("--token_dictionary", metavar="FILE", help="Pickle or JSON file of gene -> token id.")
    group.add_argument("--gene_medians", metavar="FILE", help="Pickle or JSON file of gene -> median.")
    return group


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of `CountOptions`."""
    group = parser.add_argument_group("counts, genes and cells")
    filters = group.add_mutually_exclusive_group()
    for option in dataclasses.fields(CountOptions):
        owner = filters if option.name in ("filter_column", "no_filter") else group
        action = "store_true" if option.type is bool else "store"
        owner.add_argument(f"--{option.name}", action=action, default=option.default, **option.metadata)


def add_model_and_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="Folder or Hub name of a pretrained model or a classifier.")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="Files of counts, or one tokenized dataset.")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how to run a saved model, and how to tokenize counts for it."""
    parser.add_argument("--emb_layer", type=int, default=-1, help="Layer to read: 0 is the last. Default: -1.")
    add_device_argument(parser)
    add_vocabulary_arguments(parser, "Needed only for a model that was saved without its vocabulary.")
    add_reading_arguments(parser)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """Add all that `open_inputs` reads."""
    add_model_and_inputs(parser)
    group = parser.add_argument_group("choosing cells")
    where = "Use only the cells with these attributes. Several values of one attribute are alternatives."
    group.add_argument("--where", metavar="NAME=VALUE", nargs="+", action="extend", default=[], help=where)
    group.add_argument("--max_cells", type=int, help="Use a random sample of this many cells.")
    group.add_argument("--seed", type=int, default=42, help="Seed of every random draw. Default: %(default)s.")
    parser.add_argument("--tokens_per_batch", type=int, help="Default: 4,096 on a CPU and 65,536 on a GPU.")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="Default: float32."
    )
    add_model_arguments(parser)


def read_config_and_vocabulary(args: argparse.Namespace, mode: "Mode") -> tuple["BertConfig", "GeneVocabulary"]:
    """Read all of the model but its weights, and check that it has this kind of embedding at `--emb_layer`."""
    from hf_pretrain.cells.embeddings import check_mode_and_layer
    from hf_pretrain.cells.models import read_cell_config, read_cell_vocabulary

    config = read_cell_config(args.model)
    vocabulary = read_cell_vocabulary(args.model, args.token_dictionary, args.gene_medians)
    assert vocabulary is not None
    check_mode_and_layer(config, vocabulary, mode, args.emb_layer)
    return config, vocabulary


def open_source(
    args: argparse.Namespace, vocabulary: "GeneVocabulary", max_length: int, scratch: Path, *, names_genes: bool = False
) -> "DatasetSource | CountsSource":
    """Open the inputs, which are a tokenized dataset or files of counts. `names_genes` goes to `tokenized_folder`."""
    from hf_pretrain.cells.embeddings import CountsSource, DatasetSource
    from hf_pretrain.data.cells.inputs import find_count_files
    from hf_pretrain.data.cells.tokenized import open_tokenized, tokenized_folder

    options, output = CountOptions.among(vars(args)), args.output.expanduser()
    if folder := tokenized_folder(args.inputs, options, names_genes=names_genes):
        cells = open_tokenized(folder, vocabulary, is_explicit=bool(args.token_dictionary))
        return DatasetSource(cells.dataset, vocabulary, max_length)
    paths = find_count_files(args.inputs)
    if output.exists() and any(map(output.samefile, paths)):
        raise InputError(f"--output {output}: is one of the inputs, which are never changed. Choose another place.")
    return CountsSource(paths, vocabulary, max_length, options, scratch)


@contextlib.contextmanager
def open_inputs(
    args: argparse.Namespace, device: torch.device
) -> Iterator[tuple["CellEncoder", "NamedCells", "GeneNames"]]:
    """Load the model onto `device`, and tokenize any counts into a temporary folder."""
    from transformers import BertModel

    from hf_pretrain.cells.embeddings import CountsSource
    from hf_pretrain.cells.encoder import CellEncoder
    from hf_pretrain.cells.models import load_cell_model
    from hf_pretrain.cells.selection import NamedCells
    from hf_pretrain.data.cells.gene_names import GeneNames

    check_range("--seed", args.seed, at_least=0)
    for flag in "max_cells", "tokens_per_batch":
        if vars(args)[flag] is not None:
            check_range(f"--{flag}", vars(args)[flag], above=0)
    config, vocabulary = read_config_and_vocabulary(args, "cell")
    with tempfile.TemporaryDirectory(prefix="hf_pretrain-") as scratch:
        source = open_source(args, vocabulary, config.max_position_embeddings, Path(scratch), names_genes=True)
        count_files = source.corpus.paths if isinstance(source, CountsSource) else []
        gene_names = GeneNames(vocabulary, CountOptions.among(vars(args)), count_files)
        model = load_cell_model(args.model, BertModel, config, add_pooling_layer=False)
        encoder = CellEncoder(
            model.to(device, getattr(torch, args.dtype)), vocabulary, args.emb_layer, args.tokens_per_batch
        )
        cells = NamedCells(source, Path(scratch))
        encoder.check(cells.dataset)
        yield encoder, cells, gene_names
