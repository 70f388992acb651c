"""The lock that a live run holds on its output folder.

It is a POSIX record lock, not `filelock`'s `flock`: forked loader workers do not inherit it, so it ends with the
process that took it, however that dies. NFS and Lustre extend it to other machines.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from hf_pretrain.all_processes import Group, from_each_process
from hf_pretrain.errors import InputError, notify_once

LOCK_NAME = ".lock"

# Closing any descriptor of the file would end the lock, so a process that holds it must not open it again.
_held: set[tuple[int, Path]] = set()


@contextlib.contextmanager
def locked(folder: Path, group: Group = None) -> Iterator[None]:
    """Keep other runs out of `folder` for the block, or raise `InputError` if one is there. Blocks may be nested.

    The first process of `group` takes the lock for all of them. A folder that does not exist is not locked, or made.
    """
    with contextlib.ExitStack() as stack:
        takes_it = (group is None or group.rank() == 0) and folder.is_dir()
        from_each_process(lambda: stack.enter_context(_holding(folder)) if takes_it else None, group)
        yield


@contextlib.contextmanager
def _holding(folder: Path) -> Iterator[None]:
    path = folder.resolve() / LOCK_NAME
    key = os.getpid(), path
    descriptor = None if key in _held else _take(path, folder)
    if descriptor is None:
        yield
        return
    _held.add(key)
    try:
        yield
    finally:
        _held.remove(key)
        with contextlib.suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _take(path: Path, folder: Path) -> int | None:
    """Lock the file and return its descriptor. Return None where there can be no lock."""
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:  # A finished run can be read in a read-only folder, and a save there has its own error.
            return None
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
        except (OSError, AttributeError) as error:  # Windows has no `lockf`.
            holder = os.read(descriptor, 200).decode(errors="replace").strip()
            os.close(descriptor)
            if getattr(error, "errno", None) in (errno.EACCES, errno.EAGAIN):
                raise InputError(
                    f"{folder}: is in use by a live run ({holder or 'just starting'}). Wait for it to end, stop it, "
                    "or use another output_dir."
                ) from None
            notify_once(f"{folder} is on a file system without locks, so nothing keeps a second run out of it.")
            return None
        if os.fstat(descriptor).st_nlink:  # Otherwise the run before has just ended, and deleted this file.
            with contextlib.suppress(OSError):  # A full disk.
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
            return descriptor
        os.close(descriptor)
