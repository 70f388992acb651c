"""Rewrites a saved model in another format, with the exporters of its family."""

import filecmp
from pathlib import Path

from transformers import PreTrainedModel

from hf_pretrain.errors import InputError
from hf_pretrain.files.run_files import SAVED_MODEL
from hf_pretrain.files.writing import check_destination, move_into_place, staging_for
from hf_pretrain.formats.adapters import has_adapter
from hf_pretrain.formats.families import FAMILIES, FILE_FORMATS, OptionalTokenizer, family_of, save_native
from hf_pretrain.formats.loading import load_pretrained
from hf_pretrain.formats.merging import merge_in_place

_FOLDER_FIRST = "Convert to a folder with --to transformers, and then"
_ONE_FILE = "Give a folder's name, and the weights will be model.safetensors in it."
# The endings of formats that are not written here, and the way to each.
_OTHER_FORMATS = {
    **dict.fromkeys([".gguf", ".ggml"], f"{_FOLDER_FIRST} run llama.cpp's convert_hf_to_gguf.py on it."),
    ".onnx": f"{_FOLDER_FIRST} run `optimum-cli export onnx` on it.",
    **dict.fromkeys([".safetensors", ".bin", ".pt", ".ckpt", ".h5", ".npz"], _ONE_FILE),
    ".pth": "Give a folder's name, or use --to pth.",
}


def convert(source: str, destination: Path, to: str, *, overwrite: bool = False) -> Path:
    """Write the model at `source` in the format `to`, and return its path: a `.pth` file or a folder."""
    is_file = to in FILE_FORMATS
    suffix = destination.suffix.lower()
    if suffix in _OTHER_FORMATS and not (is_file and destination.suffix == ".pth"):
        written = "a .pth file" if is_file else "a folder"
        raise InputError(f"{destination}: --to {to} writes {written}, not a {suffix} file. {_OTHER_FORMATS[suffix]}")
    if is_file and destination.suffix != ".pth":
        destination = destination / ("trained-1.pth" if to == "pth" else f"{to}.pth")
    check_destination(destination, is_file=is_file, overwrite=overwrite)
    model, tokenizer = load_pretrained(source, dtype=None)
    if has_adapter(model):  # The folder held both a model and an adapter. `save_pretrained` would write the adapter.
        model = merge_in_place(model)

    if reason := why_not(to, model, tokenizer):
        raise InputError(f"{source}: cannot be written as {to}: {reason}. Only --to native holds this model.")

    write = save_native if to == "native" else family_of(model).exporters[to].write
    folder = destination.parent if is_file else destination
    with staging_for(folder) as staged:
        write(model, tokenizer, staged / destination.name if is_file else staged)
        if is_file:
            for companion in set(staged.iterdir()) - {staged / destination.name}:
                protect_other_vocab(companion, destination, overwrite)
        move_into_place(staged, folder, replaces=() if is_file else SAVED_MODEL)
    return destination


def why_not(to: str, model: PreTrainedModel, tokenizer: OptionalTokenizer) -> str | None:
    """Return why the format `to` cannot hold this model, or None if it can."""
    exporters = family_of(model).exporters
    if to in exporters:
        return exporters[to].why_not(model.config, tokenizer)
    if to == "native":
        return None
    owners = " and ".join(name for name, family in FAMILIES.items() if to in family.exporters) or "no known"
    return f"that format is for {owners} models, and this is a {model.config.model_type} model"


def protect_other_vocab(new: Path, destination: Path, overwrite: bool) -> None:
    """Refuse to change a file beside a `.pth`, such as its vocabulary, which the folder's checkpoints all share."""
    old = destination.with_name(new.name)
    if not old.exists() or filecmp.cmp(new, old, shallow=False):
        return
    others = sorted(set(old.parent.glob("*.pth")) - {destination})
    if others:
        raise InputError(f"{old}: already exists, and {others[0].name} needs it as it is. Choose another folder.")
    if not overwrite:
        raise InputError(f"{old}: already exists, with other contents. Choose another folder, or pass --overwrite.")
