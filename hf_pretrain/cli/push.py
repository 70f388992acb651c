"""Publish a saved model on the Hub, with its tokenizer, code and card."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a saved model, adapter or checkpoint")
    parser.add_argument(
        "repository", metavar="REPO", help="the repository, as NAME or OWNER/NAME; created if it does not exist"
    )
    parser.add_argument(
        "--private", action="store_true", help="create a private repository, and refuse an existing public one"
    )
    parser.add_argument("--revision", help="the branch to push to; created if it does not exist (default: main)")
    parser.add_argument("--message", help="the commit message (default: Upload the model)")


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.formats.model_folder import require_model
    from hf_pretrain.hub.push import push_folder
    from hf_pretrain.hub.repository import Repository
    from hf_pretrain.hub.snapshot import notify_of_other_files

    folder = args.folder.expanduser()
    require_model(folder)
    repository = Repository(args.repository, private=args.private or None, revision=args.revision)
    notify_of_other_files(folder)
    commit = push_folder(folder, repository, args.message or "Upload the model")
    print(f"Pushed {folder} to {commit.commit_url}")
