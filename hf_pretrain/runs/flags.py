"""`run_flags.json`: the flags that a run was started with, which a cooldown inherits. It is never published."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hf_pretrain.errors import InputError
from hf_pretrain.files.checkpoints import checkpoints_in, fault_at_a_glance
from hf_pretrain.files.run_files import FLAGS_NAME, TOKENIZER_FILES
from hf_pretrain.files.writing import read_json, write_json

FORMAT_VERSION = 1
_COOLDOWN_LENGTHS = ("max_tokens", "max_steps")
LENGTHS = (*_COOLDOWN_LENGTHS, "num_train_epochs")
"""The settings that each give a run's length."""
# These say where one run goes and how it starts, or are secret.
_NOT_INHERITED = (
    *("output_dir", "overwrite_output_dir", "run_name", "push_to_hub", "hub_model_id", "hub_revision", "hub_token"),
    *("cooldown_from", "resume_from_checkpoint", "allow_changes", "ignore_data_skip", *LENGTHS),
)


def write_flags(folder: Path, flags: Mapping[str, Any]) -> None:
    """Write the flags that a cooldown from this run should inherit."""
    kept = {name: value for name, value in flags.items() if name not in _NOT_INHERITED}
    write_json(folder / FLAGS_NAME, {"format_version": FORMAT_VERSION, "flags": kept})


def cooldown_layers(flags: dict[str, Any], known: Collection[str]) -> list[dict[str, Any]]:
    """Return the layers of flags: for a cooldown the inherited ones and its tokenizer, and then `flags` themselves.

    A cooldown that has begun needs nothing of its parent, whose checkpoint may be gone.

    Args:
        known: The names of the recipe's options.
    """
    if not flags.get("cooldown_from"):
        return [flags]
    checkpoint = Path(flags["cooldown_from"]).expanduser()
    if "output_dir" not in flags:
        raise InputError(f"A cooldown needs a folder of its own. Add --output_dir {checkpoint.parent}-cooldown.")
    if not flags.keys() & _COOLDOWN_LENGTHS:
        length = " or ".join(f"--{name}" for name in _COOLDOWN_LENGTHS if name in known)
        raise InputError(f"A cooldown needs a length of its own. Add {length}.")
    # The parent's whole command may have been repeated, with its own length.
    own_length = "max_tokens" if "max_tokens" in flags else "max_steps"
    flags = {name: value for name, value in flags.items() if name == own_length or name not in LENGTHS}

    source = Path(str(cooldown_source(flags)))
    fault = "it is a run's folder" if checkpoints_in(source) else fault_at_a_glance(source)
    if source == checkpoint and fault:
        others = [path.name for path in checkpoints_in(checkpoint) or checkpoints_in(checkpoint.parent)]
        hint = f" Choose from {', '.join(others)}." if others else ""
        raise InputError(f"--cooldown_from {checkpoint}: not a complete checkpoint ({fault}).{hint}")
    inherited = _read_flags(checkpoint.parent if source == checkpoint else Path(flags["output_dir"]))
    if unknown := sorted(inherited.keys() - set(known)):
        raise InputError(f"{checkpoint}: its run had --{unknown[0]}, which this recipe lacks. Use that run's recipe.")
    if "data" in flags:
        inherited.pop("data_weights", None)
    if "tokenizer_path" in known and any((source / name).is_file() for name in TOKENIZER_FILES):
        inherited["tokenizer_path"] = str(source)
    return [inherited, flags]


def cooldown_source(flags: Mapping[str, Any]) -> str | None:
    """Return the folder that a cooldown takes its tokenizer from: the latest that it saved, or else its parent's."""
    if not flags.get("cooldown_from"):
        return None
    folder = Path(flags["output_dir"])
    own = [] if flags.get("overwrite_output_dir") else [*checkpoints_in(folder), folder]
    saved = (path for path in own if fault_at_a_glance(path) is None)
    return str(next(saved, Path(flags["cooldown_from"]).expanduser()))


def _read_flags(folder: Path) -> dict[str, Any]:
    """Return a run's flags. Without the file there are none, and the user repeats them."""
    path = folder / FLAGS_NAME
    if not path.exists():
        return {}
    stored = read_json(path)
    is_known = isinstance(stored, dict) and stored.get("format_version") == FORMAT_VERSION
    if not (is_known and isinstance(stored.get("flags"), dict)):
        raise InputError(f"{path}: damaged, or from a newer hf_pretrain. Delete it, and repeat that run's flags.")
    return stored["flags"]


def inherited_context(flags: Mapping[str, Any]) -> int:
    """Return the context length of a cooldown's parent, which shorter rows must not lower. Return 0 for other runs."""
    source = cooldown_source(flags)
    config = (read_json(Path(source, "config.json")) if source else None) or {}
    return config.get("max_position_embeddings") or config.get("n_positions") or 0
