"""Helpers for every reader of saved models and tokenizers: telling Hub names from paths, and wording errors."""

import contextlib
import shlex
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch

from hf_pretrain.errors import InputError, hiding_log


def is_hub_name(name: str) -> bool:
    """Return whether a name could be a Hub repository id, so that a mistyped path fails without a request."""
    owner, slash, _ = name.partition("/")
    looks_local = name.startswith(("/", ".", "~")) or name.endswith(".pth") or (slash and Path(owner).is_dir())
    return name.count("/") <= 1 and not looks_local


def refuse_bare_shards(folder: Path) -> None:
    """Refuse a checkpoint that has its weights only in FSDP's shards, and say how to make a model of it."""
    shards = folder / "pytorch_model_fsdp_0"
    if shards.is_dir() and not any(folder.glob("*model*.safetensors")):
        command = shlex.join(["accelerate", "merge-weights", str(shards), str(folder)])
        raise InputError(f"{folder}: holds its weights only in FSDP's shards. Join them first: {command}")


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turn any exception in this context into one `InputError` that starts with `failure`.

    It also hides transformers' load report, whose findings `require_fit` states.
    """
    try:
        with hiding_log("transformers.modeling_utils", "LOAD REPORT"):
            yield
    except (MemoryError, InputError):
        raise
    except Exception as error:  # json, safetensors, tokenizers and the Hub client share no narrower base class.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{failure}: it needs code of its own, which is never run here. Convert it to a model type that "
                "transformers knows."
            ) from error
        cause = " ".join(str(error).split("\n\n")[0].split()).rstrip(".") or type(error).__name__
        raise InputError(f"{failure} ({cause}). Check the name, or save or download the model again.") from error


def require_fit(
    source: Path | str,
    *,
    missing: Collection[str],
    unexpected: Collection[str],
    misshapen: Collection[tuple[str, Sequence[int], Sequence[int]]],
    cure: str,
) -> None:
    """Raise `InputError` if the saved weights do not match the model's.

    Args:
        misshapen: For each tensor, its name, the shape found and the shape needed.
        cure: The sentence that ends the message.
    """
    faults = []
    if missing:
        faults.append(f"lacks {name_some(missing)}")
    if unexpected:
        faults.append(f"has the unexpected {name_some(unexpected)}")
    if misshapen:
        name, found, needed = min(misshapen)
        faults.append(f"has {name} with shape {tuple(found)}, not {tuple(needed)}")
    if faults:
        raise InputError(f"{source}: {', and '.join(faults)}. {cure}")


def require_shapes(path: Path, found: dict[str, torch.Tensor], needed: dict[str, torch.Tensor], cure: str) -> None:
    """Raise `InputError` unless a file's tensors have exactly the names and shapes of `needed`."""
    shapes = [(key, found[key].shape, needed[key].shape) for key in needed.keys() & found.keys()]
    require_fit(
        path,
        missing=needed.keys() - found.keys(),
        unexpected=found.keys() - needed.keys(),
        misshapen=[each for each in shapes if each[1] != each[2]],
        cure=cure,
    )


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """Write a `.pth` file of named tensors."""
    try:
        torch.save(tensors, path)
    except RuntimeError as error:  # How torch reports a full disk.
        raise OSError(str(error)) from error


def name_some(keys: Collection[str]) -> str:
    """Name the first key and count the rest, as in "key a and 2 more"."""
    return f"key {min(keys)}" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
