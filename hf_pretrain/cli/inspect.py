"""Show a training batch as text, with its documents, its padding and the tokens that count."""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_pretrain.cli._documents import LABELING, SWITCH, add_data_arguments, printable, reading_keywords
from hf_pretrain.errors import InputError, check_range, counted
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.adapters import is_adapter
from hf_pretrain.formats.tokenizers import load_tokenizer

_RECIPE_OPTIONS = ("data", "data_weights", "max_length", "min_tokens", "long_documents", "isolate_documents")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="a model or a run's folder, whose tokenizer is used")
    add("--tokenizer_path", metavar="PATH", help="a tokenizer's file, folder or Hub name, in place of MODEL")
    add("--step", type=int, default=1, help="the training step to show, counted from 1 (default: 1)")
    add("--batch_size", type=int, default=8, help="rows in a step, over all processes and passes (default: 8)")
    add("--max_length", type=int, default=256, help="tokens in each packed row (default: 256)")
    add("--seed", type=int, default=42, help="the run's data_seed, or else its seed (default: 42)")
    add("--hold_out", default=True, help="false if the run has --eval_data or no evaluation (default: true)", **SWITCH)
    add("--isolate_documents", default=True, help="keep packed documents apart (default: true)", **SWITCH)
    add("--data_weights", type=float, nargs="+", metavar="SHARE", help="share of the tokens for each source in --data")
    add("--min_tokens", type=int, default=0, help="drop documents with fewer tokens than this (default: 0)")
    add(
        "--long_documents",
        choices=["keep", "truncate", "sample"],
        default="keep",
        help="for a document over --max_length, use all of it, its start, or a random window (default: keep)",
    )
    add_data_arguments(parser)


def run(args: argparse.Namespace) -> None:
    for name, least in {"step": 1, "batch_size": 1, "max_length": 2, "seed": 0, "min_tokens": 0}.items():
        check_range(name, getattr(args, name), at_least=least)
    tokenizer = find_tokenizer(args)
    rows = training_rows(args, tokenizer)
    steps_per_epoch = -(-len(rows) // args.batch_size)
    epoch, index = divmod(args.step - 1, steps_per_epoch)
    positions = range(index * args.batch_size, min((index + 1) * args.batch_size, len(rows)))
    print(f"Step {args.step:,} is batch {index + 1:,} of {steps_per_epoch:,} in epoch {epoch + 1:,}.")
    for line in describe([rows.batch(epoch, [position]) for position in positions], tokenizer):
        print(line)


def find_tokenizer(args: argparse.Namespace) -> Any:
    """Load the tokenizer. The weights are read only where they say where it is."""
    if args.tokenizer_path:
        return load_tokenizer(args.tokenizer_path)
    if args.model is None:
        from hf_pretrain.data.text import Corpus

        if path := Corpus(args.data, **reading_keywords(args)).tokenizer_path:
            return load_tokenizer(path)
        raise InputError("Give a MODEL or --tokenizer_path, since a batch depends on the tokenizer.")
    path = Path(args.model).expanduser()
    if not (path.suffix == ".pth" or is_adapter(path)):
        return load_tokenizer(args.model)
    _, tokenizer = load_pretrained(args.model, dtype=None, allow_unmerged=True)
    if tokenizer is None:
        raise InputError(f"{args.model}: has no tokenizer. Name the model's own with --tokenizer_path.")
    return tokenizer


def training_rows(args: argparse.Namespace, tokenizer: Any) -> Any:
    """Return the `Rows` of a new run, through the calls that a recipe and its trainer make."""
    from transformers import TrainingArguments

    from hf_pretrain.data.text.document_rows import rows_for
    from hf_pretrain.data.text.packing import PackingCollator
    from hf_pretrain.runs.text import DecoderOptions, load_documents

    flags = {name: getattr(args, name) for name in (*_RECIPE_OPTIONS, *LABELING)}
    options = DecoderOptions(**flags, **reading_keywords(args))
    with tempfile.TemporaryDirectory() as empty:
        evaluation = "epoch" if args.hold_out else "no"
        training = TrainingArguments(empty, use_cpu=True, seed=args.seed, eval_strategy=evaluation)
        documents = load_documents(options, training, tokenizer).train
    collator = PackingCollator(args.max_length, tokenizer.pad_token_id, args.isolate_documents)
    return rows_for(documents, tokenizer, collator, args.seed, training=True)


def describe(rows: list[Any], tokenizer: Any) -> Iterator[str]:
    """Yield the lines that show packed rows, each a `Batch` of one, document by document."""
    from hf_pretrain.data.rows import IGNORED_LABEL

    width, real = rows[0]["input_ids"].shape[1], sum(sum(row.lengths) for row in rows)
    labels = sum(int((row["labels"] != IGNORED_LABEL).sum()) for row in rows)
    padding = len(rows) * width - real
    yield (
        f"{counted(len(rows), 'row')} of {width:,} tokens: {counted(labels, 'counts', 'count')}, "
        f"{counted(real - labels, 'is', 'are')} only read, and {counted(padding, 'is', 'are')} padding."
    )
    yield "Text after + counts in the loss. Text after - is only read."
    for row_number, row in enumerate(rows, 1):
        yield f"\nrow {row_number}"
        ids, in_loss, end = row["input_ids"][0].tolist(), (row["labels"][0] != IGNORED_LABEL).tolist(), sum(row.lengths)
        bounds = [*row.document_starts[0, :end].nonzero()[0].tolist(), end]
        for number, (start, stop) in enumerate(itertools.pairwise(bounds), 1):
            scored = counted(sum(in_loss[start:stop]), "counts", "count")
            yield f"  document {number}: {counted(stop - start, 'token')}, of which {scored}"
            yield from _stretches(ids[start:stop], in_loss[start:stop], tokenizer)
        if end < width:
            yield f"  padding: {counted(width - end, 'token')}"


def _stretches(ids: list[int], in_loss: list[bool], tokenizer: Any) -> Iterator[str]:
    """Yield a line for each stretch of a document in which all tokens count, or none."""
    start, before = 0, ""
    for counts, group in itertools.groupby(in_loss):
        stop = start + len(list(group))
        # Decoding from the document's start keeps the space before a stretch, unless it begins inside a character.
        so_far = tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False)
        text = so_far.removeprefix(before) if so_far.startswith(before) else tokenizer.decode(ids[start:stop])
        shown = printable(text.replace("\\", "\\\\"))
        yield f'    {"+" if counts else "-"} "{shown}"'
        start, before = stop, so_far
