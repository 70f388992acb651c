"""Tokenize text ahead of training, into shards, on one machine or many."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from hf_pretrain.cli._documents import add_data_arguments, reading_keywords
from hf_pretrain.cli._sizes import size
from hf_pretrain.errors import InputError, check_range, counted
from hf_pretrain.files.reading_options import ReadingOptions
from hf_pretrain.formats.tokenizers import load_tokenizer

if TYPE_CHECKING:
    from hf_pretrain.data.text.shard_writing import ShardingJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--task", type=int, help="which share of the data to tokenize, counted from 0")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that all tasks of a job have in common."""
    add = parser.add_argument
    add("--tokenizer_path", metavar="PATH", required=True, help="a tokenizer's file, folder or Hub name")
    add("--output", metavar="DIR", type=Path, required=True, help="the folder to write, which all tasks share")
    add("--num_tasks", type=int, default=1, help="shares into which the data is divided by size (default: 1)")
    add("--workers", type=int, default=0, help="processes in each task (default: one per core)")
    add("--shard_size", type=size, metavar="SIZE", help="input for each shard (default: 1/256, within 1MiB to 1GiB)")
    add("--min_tokens", type=int, default=0, help="drop documents with fewer tokens than this (default: 0)")
    add(
        "--long_documents",
        choices=["keep", "truncate", "sample"],
        default="keep",
        help="for a document over --max_length, keep all of it, its start, or a random window (default: keep)",
    )
    add("--max_length", type=int, help="tokens to which --long_documents cuts")
    add("--seed", type=int, default=42, help="seed of the random windows (default: 42)")
    add_data_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Do the share of the job that `args.task` names, or all of it."""
    from hf_pretrain.data.rows import describe_dropped

    if args.task is None and args.num_tasks > 1:
        raise InputError(f"--num_tasks {args.num_tasks} needs --task, from 0 to {args.num_tasks - 1}.")
    manifest = prepare(args).run(args.task or 0, args.num_tasks, args.workers)
    if not manifest.is_complete:
        finished = f"{len(manifest.shards):,} of {counted(manifest.plan.num_shards, 'shard')}"
        print(f"Task {args.task} is done. So far {args.output} has {finished}.")
        return
    counts = f"{counted(manifest.documents, 'document')} ({counted(manifest.tokens, 'token')}, {manifest.plan.dtype})"
    print(f"{args.output} is complete: {counts} in {counted(len(manifest.paths), 'shard')}.")
    if what := describe_dropped(manifest.dropped):
        print(f"Left out {what}.")
    print(f"Train with --data {shlex.quote(str(manifest.folder))}")


def prepare(args: argparse.Namespace) -> "ShardingJob":
    """Check the flags, load the tokenizer and divide the data. Nothing is written."""
    from hf_pretrain.data.text.shard_writing import ShardingJob
    from hf_pretrain.data.text.tokenizing import Labeling, LengthFilter
    from hf_pretrain.runs.text import with_template

    if (args.long_documents == "keep") != (args.max_length is None):
        raise InputError("--max_length and --long_documents truncate or sample go together. Give both, or neither.")
    for name, least in {"workers": 0, "min_tokens": 0, "max_length": 2, "seed": 0}.items():
        if (value := getattr(args, name)) is not None:
            check_range(name, value, at_least=least)
    cutting = () if args.long_documents == "keep" else (args.long_documents, args.max_length, args.seed)
    tokenizer = load_tokenizer(args.tokenizer_path)
    tokenizer.name_or_path = args.tokenizer_path
    if args.chat_template:
        tokenizer = with_template(tokenizer, Path(args.chat_template).expanduser())
    labeling = Labeling(args.start_token, args.assistant_only)
    filtering, reading = LengthFilter(args.min_tokens, *cutting), ReadingOptions(**reading_keywords(args))
    return ShardingJob(args.data, args.output, tokenizer, filtering, labeling, reading, args.shard_size)
