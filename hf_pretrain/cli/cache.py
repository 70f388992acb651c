"""List the token cache, or prune it by age, by size, or of entries whose data is gone."""

import argparse
import time
from pathlib import Path
from typing import TYPE_CHECKING

from hf_pretrain.cli._documents import printable
from hf_pretrain.cli._sizes import describe_size, size
from hf_pretrain.errors import InputError, check_range, counted

if TYPE_CHECKING:
    from hf_pretrain.files.cache import Entry

_SECONDS_IN_A_DAY = 24 * 60 * 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "prune"], default="list", help="default: list")
    add = parser.add_argument_group("what prune deletes, besides the remains of killed runs").add_argument
    add("--older_than", type=float, metavar="DAYS", help="entries that no run has opened for this long")
    add("--orphaned", action="store_true", help="entries made from a file that no longer exists")
    add("--max_size", type=size, metavar="SIZE", help="the least recently used, until the rest fit in this, as in 50GB")
    add("--dry_run", action="store_true", help="nothing: only show what would go")


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.files import cache

    if args.older_than is not None:
        check_range("older_than", args.older_than, at_least=0)
    if args.action == "list" and (args.orphaned or args.older_than is not None or args.max_size is not None):
        raise InputError("--older_than, --orphaned and --max_size are flags of hf-pretrain cache prune.")
    entries = sorted(cache.entries(), key=lambda entry: entry.last_used)
    if args.action == "list":
        for entry in entries:
            print(describe(entry))
        print(f"{printable(str(cache.root()))}: {total(entries)}.")
        return

    deleted, left = [], sum(entry.size for entry in entries)
    for entry in sorted(entries, key=lambda entry: not is_unwanted(entry, args)):
        if is_unwanted(entry, args) or (args.max_size is not None and left > args.max_size):
            if args.dry_run or cache.remove(entry.path):
                print(describe(entry))
                deleted.append(entry)
                left -= entry.size
            else:
                print(f"Kept {entry.path.name}, which is being written.")
    print(f"{'Would delete' if args.dry_run else 'Deleted'} {total(deleted)}, leaving {describe_size(left)}.")


def is_unwanted(entry: "Entry", args: argparse.Namespace) -> bool:
    """Return whether an entry should go, however small the cache is."""
    is_old = args.older_than is not None and time.time() - entry.last_used > args.older_than * _SECONDS_IN_A_DAY
    return not entry.is_complete or is_old or (args.orphaned and any(map(is_gone, entry.sources)))


def is_gone(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:  # A file that this user may not see is still there.
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def describe(entry: "Entry") -> str:
    """Return an entry's name, size, time of last use, kind and first source, as a line of a table."""
    kind = entry.kind or ("unknown" if entry.is_complete else "unfinished")
    sources = "".join(map(str, entry.sources[:1]))
    if len(entry.sources) > 1:
        sources += f" and {len(entry.sources) - 1:,} more"
    if gone := sum(map(is_gone, entry.sources)):
        sources += f" ({gone:,} gone)"
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    return printable(f"{entry.path.name}  {describe_size(entry.size):>8}  {used}  {kind:<16}  {sources}").rstrip()


def total(entries: list["Entry"]) -> str:
    return f"{counted(len(entries), 'entry', 'entries')} of {describe_size(sum(entry.size for entry in entries))}"
