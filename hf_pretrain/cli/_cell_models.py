"""The flags and inputs that `perturb-cells` and `embed-genes` share: a model, its cells, and their genes' symbols."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from hf_pretrain.cli._devices import add_device_argument
from hf_pretrain.cli.embed_cells import open_source
from hf_pretrain.cli.tokenize_cells import add_reading_arguments, add_vocabulary_arguments
from hf_pretrain.errors import check_range
from hf_pretrain.files.count_options import CountOptions

if TYPE_CHECKING:
    from hf_pretrain.cells.encoder import CellEncoder
    from hf_pretrain.cells.selection import NamedCells
    from hf_pretrain.data.cells.gene_names import GeneNames


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="Folder or Hub name of a pretrained model or a classifier.")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="Files of counts, or one tokenized dataset.")
    group = parser.add_argument_group("choosing cells")
    where = "Use only the cells with these attributes. Several values of one attribute are alternatives."
    group.add_argument("--where", metavar="NAME=VALUE", nargs="+", action="extend", default=[], help=where)
    group.add_argument("--max_cells", type=int, help="Use a random sample of this many cells.")
    group.add_argument("--seed", type=int, default=42, help="Seed of every random draw. Default: %(default)s.")
    group = parser.add_argument_group("running the model")
    group.add_argument("--emb_layer", type=int, default=-1, help="Layer to read: 0 is the last. Default: -1.")
    group.add_argument("--tokens_per_batch", type=int, help="Default: 4,096 on a CPU and 65,536 on a GPU.")
    group.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="Default: float32."
    )
    add_device_argument(parser)
    add_vocabulary_arguments(parser, "Needed only for a model that was saved without its vocabulary.")
    add_reading_arguments(parser)


@contextlib.contextmanager
def open_inputs(
    args: argparse.Namespace, device: torch.device
) -> Iterator[tuple["CellEncoder", "NamedCells", "GeneNames"]]:
    """Load the model onto `device`, and tokenize any counts into a temporary folder."""
    from transformers import BertModel

    from hf_pretrain.cells.embeddings import CountsSource, check_mode_and_layer
    from hf_pretrain.cells.encoder import CellEncoder
    from hf_pretrain.cells.models import load_cell_model, read_cell_config, read_cell_vocabulary
    from hf_pretrain.cells.selection import NamedCells
    from hf_pretrain.data.cells.gene_names import GeneNames
    from hf_pretrain.data.cells.tokenized import is_tokenized

    check_range("--seed", args.seed, at_least=0)
    for flag in "max_cells", "tokens_per_batch":
        if vars(args)[flag] is not None:
            check_range(f"--{flag}", vars(args)[flag], above=0)
    config = read_cell_config(args.model)
    vocabulary = read_cell_vocabulary(args.model, args.token_dictionary, args.gene_medians)
    assert vocabulary is not None
    check_mode_and_layer(config, vocabulary, "cell", args.emb_layer)
    options = CountOptions.among(vars(args))
    if is_tokenized(args.inputs[0]):  # Here the tables of names serve a dataset too, so they are not ignored.
        args = argparse.Namespace(**vars(args) | {"gene_names": None, "gene_aliases": None})
    with tempfile.TemporaryDirectory(prefix="hf_pretrain-") as scratch:
        source = open_source(args, vocabulary, config.max_position_embeddings, args.output.expanduser(), Path(scratch))
        count_files = source.corpus.paths if isinstance(source, CountsSource) else []
        gene_names = GeneNames(vocabulary, options, count_files)
        model = load_cell_model(args.model, BertModel, config, add_pooling_layer=False)
        encoder = CellEncoder(
            model.to(device, getattr(torch, args.dtype)), vocabulary, args.emb_layer, args.tokens_per_batch
        )
        cells = NamedCells(source, Path(scratch))
        encoder.check(cells.dataset)
        yield encoder, cells, gene_names
