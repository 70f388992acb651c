"""Keeps a run on the tokenizer or gene vocabulary that its weights were trained with, whatever else may change."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from transformers import PreTrainedTokenizerBase, TrainingArguments

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.checkpoints import Manifest, checkpoints_in, fault_at_a_glance
from hf_pretrain.files.run_files import TOKENIZER_FILES
from hf_pretrain.formats.tokenizers import load_tokenizer
from hf_pretrain.runs.arguments import RecipeOptions
from hf_pretrain.runs.flags import cooldown_source
from hf_pretrain.runs.record import RunRecord
from hf_pretrain.trainers.base.resumption import vocabulary_digest

Given = TypeVar("Given", bound=PreTrainedTokenizerBase | None)

OTHER_FOLDER = "For a new run, use another --output_dir, or pass --overwrite_output_dir."


def folders_with_own_tokenizer(options: RecipeOptions, args: TrainingArguments) -> Iterator[Path]:
    """Yield the folders in which the run that this command goes on with has saved its tokenizer. A new run has none."""
    output_dir = Path(args.output_dir)
    candidates = [Path(name) for name in (args.resume_from_checkpoint, cooldown_source(options.flags)) if name]
    goes_on = not options.overwrite_output_dir and RunRecord.read(output_dir)
    for folder in [*candidates, *checkpoints_in(output_dir), output_dir] if goes_on else candidates:
        is_saved = any((folder / name).is_file() for name in TOKENIZER_FILES)
        if is_saved and (folder == output_dir or fault_at_a_glance(folder) is None):
            yield folder


def tokenizer_of_run(options: RecipeOptions, args: TrainingArguments, given: Given) -> Given | PreTrainedTokenizerBase:
    """Return the tokenizer to train with: `given` for a new run, and otherwise one with the contents of the run's own.

    A tokenizer is known by its contents and not by its path. A `--tokenizer_path` with other ids is refused.
    """
    for folder in folders_with_own_tokenizer(options, args):
        with contextlib.suppress(InputError):  # It is damaged, or loading it would run code.
            own = load_tokenizer(folder)
            break
    else:
        return given
    if given is None:
        return own
    has_same_ids = vocabulary_digest(given) == Manifest.read(folder).settings.get("vocabulary", vocabulary_digest(own))
    if has_same_ids and _splitting_rules(given) == _splitting_rules(own):
        return given  # The token cache knows it, and may not know its saved copy.
    if not has_same_ids and "tokenizer_path" in options.chosen:
        raise InputError(
            f"{folder}: was trained with another vocabulary than this command's, so its ids would mean other tokens. "
            f"To go on with its own, leave out --tokenizer_path. {OTHER_FOLDER}"
        )
    notify_once(f"This command's tokenizer would give other tokens, so the run keeps its own, from {folder}.")
    return own


def _splitting_rules(tokenizer: Any) -> Any:
    """Return what decides, besides the vocabulary, which tokens a text becomes."""
    if hasattr(tokenizer, "backend_tokenizer"):
        stages = json.loads(tokenizer.backend_tokenizer.to_str())
        return [stages[name] for name in ("normalizer", "pre_tokenizer", "model")]
    return tokenizer.sp_model.serialized_model_proto() if hasattr(tokenizer, "sp_model") else None
