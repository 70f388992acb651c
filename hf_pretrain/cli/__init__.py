"""The `hf-pretrain` command. Each subcommand is a module with a docstring, `add_arguments` and `run`."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from transformers.utils import logging

from hf_pretrain import __version__
from hf_pretrain.errors import InputError, did_you_mean, exit_on_input_error

COMMANDS = {
    name.replace("_", "-"): importlib.import_module(f"{__name__}.{name}")
    for _, name, _ in pkgutil.iter_modules(__path__)
    if not name.startswith("_")
}


class Parser(argparse.ArgumentParser):
    """Reports a usage mistake as an `InputError`, in one line, and takes no abbreviated flag."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line. An unknown flag is an error that suggests the closest one."""
    parser = Parser(prog="hf-pretrain", description="Tools around pretrained models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))

    args, unknown = parser.parse_known_args(argv)
    if unknown:
        hint = did_you_mean(unknown[0].partition("=")[0], [f"--{name}" for name in vars(args)])
        raise InputError(f"unknown argument {unknown[0]}.{hint} See hf-pretrain {args.command} --help.")
    return args


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run a subcommand. Exit with status 2 for a user's mistake, 130 for Ctrl-C and 141 for a closed pipe."""
    args = parse(argv)
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # A reader such as `head` closed the pipe. Python's final flush would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
