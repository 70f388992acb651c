"""Files are written aside and then moved into place, so that a failure leaves nothing half done."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from hf_pretrain import models
from hf_pretrain.errors import InputError
from hf_pretrain.formats.tokenizers import TOKENIZER_FILES

# The source files that may be saved with one of our models or tokenizers.
CODE_FILES = tuple(sorted(path.name for path in Path(models.__file__).parent.glob("[!_]*.py")))
# Files of a replaced tokenizer or model that a loader might mix with the new one's.
STALE_TOKENIZER_FILES = (
    *TOKENIZER_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "special_tokens_map.json",
    "tokenization_sentencepiece.py",
)
STALE_FILES = (
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "adapter_config.json",
    "adapter_model.*",
    *CODE_FILES,
    *STALE_TOKENIZER_FILES,
)


def check_destination(path: Path, *, is_file: bool, overwrite: bool) -> None:
    try:
        path.stat()
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another name.") from None
    if path.is_file() != is_file:
        raise InputError(f"{path}: exists and is not a {'file' if is_file else 'folder'}. Choose another name.")
    if not overwrite and (is_file or any(path.iterdir())):
        raise InputError(f"{path}: already exists. Choose another name, or pass --overwrite.")


@contextlib.contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """An empty folder on the same file system, so that moving its files is atomic."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=nearest) as scratch:
            staged = Path(scratch, "model")  # The temporary folder itself is closed to other users.
            staged.mkdir()
            yield staged
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{folder}: cannot be written ({cause}). Choose another place, or make room.") from error


def move_into_place(staged: Path, folder: Path, stale: tuple[str, ...]) -> None:
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(folder)
        return
    written = {file.replace(folder / file.name) for file in list(staged.iterdir())}
    for file in {file for pattern in stale for file in folder.glob(pattern)} - written:
        file.unlink()
