"""Rewrite a saved model in another format. Everything is written aside first, then moved into place."""

import contextlib
import filecmp
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.errors import InputError
from hf_pretrain.formats.loading import TOKENIZER_FILES, load_pretrained
from hf_pretrain.formats.rwkv_pth import why_not_pth, write_pth
from hf_pretrain.formats.rwkv_stock import why_not_stock, write_stock
from hf_pretrain.formats.rwkv_vocab import VOCAB_NAME
from hf_pretrain.models.modeling_rwkv4 import Rwkv4ForCausalLM

# Files of a replaced model that a loader might mix with the new one's.
STALE_FILES = ("model*.safetensors*", "pytorch_model*.bin*", "special_tokens_map.json", *TOKENIZER_FILES)


def convert(source: str, destination: Path, to: str, *, overwrite: bool = False) -> Path:
    """Write the model at `source` as "native", "transformers" or "pth", and return where it is."""
    if to == "pth" and destination.suffix != ".pth":
        destination = destination / "trained-1.pth"
    check_destination(destination, is_file=to == "pth", overwrite=overwrite)
    model, tokenizer = load_pretrained(source, dtype=None)
    if reason := why_not(to, model, tokenizer):
        raise InputError(f"{source}: cannot be written as {to}: {reason}. Use --to native.")

    folder = destination.parent if to == "pth" else destination
    with staging_for(folder) as staged:
        if to == "pth":
            write_pth(model, tokenizer, staged / destination.name)
            if not overwrite:
                protect_other_vocab(staged / VOCAB_NAME, folder / VOCAB_NAME)
        elif to == "transformers" and isinstance(model, Rwkv4ForCausalLM):
            write_stock(model, tokenizer, staged)
        else:
            model.save_pretrained(staged)
            if tokenizer is not None:
                tokenizer.save_pretrained(staged)
        move_into_place(staged, folder, stale=() if to == "pth" else STALE_FILES)
    return destination


def why_not(to: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    if not isinstance(model, Rwkv4ForCausalLM):
        return f"that format is for RWKV, and this is a {model.config.model_type} model" if to == "pth" else None
    if to == "pth":
        return why_not_pth(model.config, tokenizer)
    return why_not_stock(model.config) if to == "transformers" else None


def check_destination(path: Path, *, is_file: bool, overwrite: bool) -> None:
    if not path.exists():
        return
    if path.is_file() != is_file:
        raise InputError(f"{path}: exists and is not a {'file' if is_file else 'folder'}. Choose another name.")
    if not overwrite and (is_file or any(path.iterdir())):
        raise InputError(f"{path}: already exists. Choose another name, or pass --overwrite.")


def protect_other_vocab(new: Path, old: Path) -> None:
    """Checkpoints of one run share their vocab.json, so an equal one is no obstacle."""
    if new.exists() and old.exists() and not filecmp.cmp(new, old, shallow=False):
        raise InputError(f"{old}: already exists, with other contents. Choose another folder, or pass --overwrite.")


@contextlib.contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """An empty folder on the same file system, so that moving its files is atomic."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".converting-", dir=nearest) as scratch:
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
