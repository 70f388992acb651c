"""Stream text from a saved model."""

import argparse

import torch

from hf_pretrain.cli._devices import add_device_argument, find_device
from hf_pretrain.errors import InputError
from hf_pretrain.formats import load_pretrained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model or adapter folder, a Hub name, or a .pth file")
    parser.add_argument("--prompt", default="", help="the text to continue (default: none)")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message, and print the reply")
    parser.add_argument("--max_new_tokens", type=int, default=500, help="most tokens to generate (default: 500)")
    parser.add_argument("--temperature", type=float, default=1.0, help="sampling temperature; 0 is greedy (default: 1)")
    parser.add_argument("--top_p", type=float, default=0.9, help="probability mass to sample from (default: 0.9)")
    parser.add_argument(
        "--repetition_penalty", type=float, default=1.0, help="above 1 discourages repeats (default: 1)"
    )
    parser.add_argument("--seed", type=int, help="random seed, which makes the text repeatable")
    add_device_argument(parser)


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.generation import check_sampling, generate_text

    sampling = {name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_p", "repetition_penalty")}
    check_sampling(**sampling)
    device = find_device(args.device)

    # Many CPUs only emulate half precision.
    dtype = torch.float32 if device.type == "cpu" else None
    model, tokenizer = load_pretrained(args.model, dtype=dtype, allow_unmerged=True)
    if tokenizer is None:
        raise InputError(f"{args.model}: has no tokenizer. Save one in the folder, or put vocab.json beside the .pth.")
    generate_text(model.to(device), tokenizer, args.prompt, seed=args.seed, stream=True, chat=args.chat, **sampling)
