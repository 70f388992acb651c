"""Train a sentencepiece or byte-level BPE on a corpus."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="files, folders or globs of text")
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="the folder to write")
    type_help = "sentencepiece as in Llama 2, or byte_bpe as in GPT-2 and Qwen (default: %(default)s)"
    parser.add_argument("--type", choices=["sentencepiece", "byte_bpe"], default="sentencepiece", help=type_help)
    parser.add_argument("--vocab_size", type=int, default=32000, help="number of tokens (default: %(default)s)")
    unit_help = "whether a document in a .txt file is a line, which gives newlines no token, or a file (default: line)"
    parser.add_argument("--text_unit", choices=["line", "file"], default="line", help=unit_help)
    parser.add_argument("--text_field", help="the field of each record that holds the text (default: detected)")
    parser.add_argument("--encoding", help="encoding of the text files (default: UTF-8, or what their BOM says)")
    parser.add_argument("--skip_broken_lines", action="store_true", help="skip and count unreadable lines")
    parser.add_argument("--seed", type=int, default=0, help="seed for sampling a large corpus (default: 0)")
    parser.add_argument("--overwrite", action="store_true", help="replace a tokenizer that is already in DIR")


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.data.text import Corpus
    from hf_pretrain.files.writing import check_destination, move_into_place, staging_for
    from hf_pretrain.formats.byte_bpe import train_byte_bpe
    from hf_pretrain.formats.sentencepiece_training import train_sentencepiece

    output = args.output.expanduser()
    check_destination(output, is_file=False, overwrite=args.overwrite)
    reading = {name: getattr(args, name) for name in ("encoding", "text_unit", "text_field", "skip_broken_lines")}
    corpus = Corpus(args.inputs, **reading)
    train = train_byte_bpe if args.type == "byte_bpe" else train_sentencepiece
    with staging_for(output) as staged:  # First, so that an unwritable place does not cost a training run.
        tokenizer = train(corpus.texts(), args.vocab_size, seed=args.seed)
        tokenizer.save_pretrained(staged)
        move_into_place(staged, output, replaces=["tokenizer"])
    print(f"Wrote {output} ({len(tokenizer):,} pieces).")
