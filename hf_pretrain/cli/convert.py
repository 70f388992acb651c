"""Rewrite a saved model in another format."""

import argparse
from pathlib import Path

from hf_pretrain.formats.families import FAMILIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = dict.fromkeys(name for family in FAMILIES.values() for name in family.exporters)
    parser.add_argument("source", metavar="SRC", help="a model or adapter folder, a Hub name, or a .pth file")
    parser.add_argument("destination", metavar="DST", type=Path, help="the folder or .pth file to write")
    parser.add_argument(
        "--to",
        choices=["native", *formats],
        help="the format to write: native keeps every option, transformers loads without this package, pth is the "
        "checkpoint of the model's original code, and states is a .pth of its tuned states alone (default: pth if DST "
        "ends in .pth, otherwise native)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already at DST")


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.formats.conversion import convert

    to = args.to or ("pth" if args.destination.suffix == ".pth" else "native")
    written = convert(args.source, args.destination.expanduser(), to, overwrite=args.overwrite)
    print(f"Wrote {written} ({to}).")
