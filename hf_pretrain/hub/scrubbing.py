"""Removes private data from a snapshot before it is uploaded: this machine's paths, and any training text."""

import contextlib
import json
import pickletools
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from hf_pretrain.errors import notify_once
from hf_pretrain.files import run_files
from hf_pretrain.files.side_files import strip_side_file
from hf_pretrain.files.writing import atomic_write, write_json
from hf_pretrain.formats import adapters, sentencepiece_file

_ABSOLUTE_PATH = re.compile(r"(~?/|[A-Za-z]:[\\/]|file://)[^\n]*\w[^\n]*")
_FOLDERS_IN_TEXT = re.compile(r"""(?<![^\s"'=(\[,:_])~?/([^/\s]+/)+""")
# Tokens, labels and templates may look like paths, and must stay as they are.
_VOCABULARIES = re.compile(r"(tokenizer|vocab|added_tokens|special_tokens_map|gene_medians|.*\.index)\.json")
_VERBATIM_KEYS = re.compile(r".*(_token|_tokens|_tokens_decoder|_template|_strings)|id2label|label2id")


def scrub(folder: Path) -> None:
    """Remove private data from every file under `folder`. A second call changes nothing.

    Files are replaced and never written into, so the originals of hard links stay as they are.
    """
    for file in sorted(folder.rglob("*")):
        if file.suffix == ".json" and not _VOCABULARIES.fullmatch(file.name):
            _scrub_json(file)
        elif file.suffix in (".pt", ".pth") and zipfile.is_zipfile(file):
            _scrub_torch_file(file)
        elif file.suffix == ".model":
            with contextlib.suppress(ValueError, KeyError):  # Other kinds of vocabulary go by the same name.
                _scrub_sentencepiece(file)
        elif file.match("stream_*.safetensors"):
            _scrub_stream_position(file)
        for row in run_files.rows():
            if row.scrub and row.matches(file.name):
                row.scrub(file)


def without_paths(value: Any) -> Any:
    """Return `value`, at any depth of dicts and lists, with each absolute path cut down to its last name."""
    if isinstance(value, dict):
        return {
            without_paths(key): item if _VERBATIM_KEYS.fullmatch(str(key)) else without_paths(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    if isinstance(value, Path):
        return value.name
    if not isinstance(value, str):
        return value
    if _ABSOLUTE_PATH.fullmatch(value):
        return re.split(r"[\\/]", value.rstrip("\\/"))[-1]
    return _FOLDERS_IN_TEXT.sub("", value)


def _scrub_json(file: Path) -> None:
    """Remove the paths from a JSON file."""
    stored = json.loads(file.read_bytes())
    clean = without_paths(stored)
    if file.name == adapters.CONFIG_NAME:  # A folder's last name would be taken for a name on the Hub.
        clean["base_model_name_or_path"] = adapters.hub_base_of(file.parent)
    elif file.name == "config.json":
        clean.pop("_name_or_path", None)
    if clean != stored:
        write_json(file, clean)


def _scrub_torch_file(file: Path) -> None:
    """Remove the paths from a `torch.save` archive, without unpickling it. DeepSpeed stores its config in these."""
    with zipfile.ZipFile(file) as archive:
        pickles = {name: archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")}
        clean = {name: _pickle_without_paths(pickle) for name, pickle in pickles.items()}
        if clean == pickles:
            return
        with atomic_write(file) as draft, zipfile.ZipFile(draft, "w") as copy:
            for name in archive.namelist():
                if name in clean:
                    copy.writestr(name, clean[name])
                    continue
                with archive.open(name) as source, copy.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)


def _pickle_without_paths(pickle: bytes) -> bytes:
    """Return the pickle with each string's paths cut down.

    torch writes protocol 2, where a string is one byte of opcode, four bytes of length, and then UTF-8.
    """
    parts, done = [], 0
    for opcode, text, start in pickletools.genops(pickle):
        if opcode.name == "BINUNICODE" and start and _looks_like_text(text) and without_paths(text) != text:
            clean = without_paths(text).encode()
            parts += [pickle[done : start + 1], len(clean).to_bytes(4, "little"), clean]
            done = start + 5 + int.from_bytes(pickle[start + 1 : start + 5], "little")
    return b"".join([*parts, pickle[done:]])


def _looks_like_text(text: Any) -> bool:
    """Return False for bytes, such as a generator's state, which protocol 2 also stores as strings."""
    return len(text) > 8 and text.isprintable()


def _scrub_sentencepiece(file: Path) -> None:
    """Remove the paths of the files that the tokenizer was trained on."""
    stored = file.read_bytes()
    clean = sentencepiece_file.without_paths(stored)
    if clean != stored:
        with atomic_write(file) as draft:
            draft.write_bytes(clean)


def _scrub_stream_position(file: Path) -> None:
    """Keep a stream's position in the data, and remove the rows that were packed but not yet trained on."""
    tensors = load_file(file)
    if any(tensor.numel() for tensor in tensors.values()):
        notify_once("Pushed checkpoints leave out the rows that the stream has read ahead. Resuming one skips them.")
        strip_side_file(file, {name: tensor.new_empty(0, *tensor.shape[1:]) for name, tensor in tensors.items()})
