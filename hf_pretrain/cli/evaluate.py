"""Measure a saved model's loss, perplexity and bits per byte on each source of documents."""

import argparse
import contextlib
import json
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from hf_pretrain.cli._devices import add_device_argument, find_device
from hf_pretrain.cli._documents import add_data_arguments, printable, reading_keywords
from hf_pretrain.errors import InputError, check_range
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.tokenizers import load_tokenizer

_COLUMNS = {
    "documents": ",",
    "tokens": ",",
    "bytes": ",",
    "loss": ".4f",
    "perplexity": ",.2f",
    "bits_per_byte": ".4f",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model or adapter folder, a Hub name, or a .pth file")
    parser.add_argument("--tokenizer_path", metavar="PATH", help="a tokenizer to use (default: the model's own)")
    parser.add_argument("--max_length", type=int, help="tokens in a window (default: the model's context, up to 4096)")
    parser.add_argument("--batch_size", type=int, default=1, help="rows of packed windows in a batch (default: 1)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    add_device_argument(parser)
    add_data_arguments(parser)


def run(args: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # Only the results go to stdout, whatever a library prints.
        results = evaluate(args)
    print(json.dumps(_finite(results), indent=2) if args.json else table(results))


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    """Return the figures of each source and of all together."""
    from hf_pretrain.data.text import Corpus
    from hf_pretrain.runs.scoring import Scorer, summarize, window_length
    from hf_pretrain.runs.text import with_template

    check_range("batch_size", args.batch_size, at_least=1)
    device = find_device(args.device)
    corpora = {path: Corpus(path, **reading_keywords(args)) for path in args.data}
    # Many CPUs only emulate half precision.
    model, tokenizer = load_pretrained(args.model, dtype=torch.float32 if device.type == "cpu" else None)
    if args.tokenizer_path:
        tokenizer = load_tokenizer(args.tokenizer_path)
    if tokenizer is None:
        raise InputError(f"{args.model}: has no tokenizer. Name the model's own with --tokenizer_path.")
    max_length = window_length(model, args.max_length)
    if args.chat_template:
        tokenizer = with_template(tokenizer, Path(args.chat_template).expanduser())
    labeling = {"start_token": args.start_token, "assistant_only": args.assistant_only}
    sources = {path: corpus.tokenize(tokenizer, **labeling) for path, corpus in corpora.items()}

    scorer = Scorer(model.to(device), tokenizer, max_length, args.batch_size)
    figures, total = {}, Counter[str]()
    for path, documents in sources.items():
        sums = scorer.sums(documents)
        if not sums["tokens"]:
            raise InputError(f"{path}: has no token to predict.")
        figures[path] = summarize(sums)
        total.update(sums)
    return {"model": args.model, "max_length": max_length, "sources": figures, "total": summarize(total)}


def table(results: dict[str, Any]) -> str:
    """Lay out a row for each source, and one for the total of several."""
    rows = [["source", *(name.replace("_", " ") for name in _COLUMNS)]]
    total = [("total", results["total"])] if len(results["sources"]) > 1 else []
    for source, figures in [*results["sources"].items(), *total]:
        cells = ("-" if figures[name] is None else format(figures[name], spec) for name, spec in _COLUMNS.items())
        rows.append([printable(source), *cells])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def _finite(value: Any) -> Any:
    """Put None in place of NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
