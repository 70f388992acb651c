"""The saved model and tokenizer that a recipe's options name."""

from collections.abc import Collection
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import is_deepspeed_zero3_enabled

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.adapters import is_adapter
from hf_pretrain.formats.tokenizers import load_tokenizer
from hf_pretrain.runs.arguments import RecipeOptions


def load_starting_point(
    options: RecipeOptions, tokenizer_path: str | None, adjustable: Collection[str] = ()
) -> tuple[PreTrainedModel | None, PreTrainedTokenizerBase | None]:
    """Either is None where the recipe is to make its own.

    Args:
        adjustable: The options of the architecture that no weight depends on. A saved model takes those if they were
            chosen, and keeps its own value of the others, with a notice.
    """
    if len(given := [f"--{name}" for name in options.weights if getattr(options, name)]) > 1:
        raise InputError(f"{' and '.join(given)} both name the weights to start from. Give one of them.")
    tokenizer = None if tokenizer_path is None else load_tokenizer(tokenizer_path)
    if options.model_name_or_path is None:
        return None, tokenizer
    _require_loadable_in_shards(options.model_name_or_path)
    model, saved_tokenizer = load_pretrained(options.model_name_or_path)
    if tokenizer is None:
        tokenizer = saved_tokenizer
    if tokenizer is None:
        raise InputError(f"{options.model_name_or_path}: has no tokenizer. Name the model's own with --tokenizer_path.")
    if saved_tokenizer is not None and saved_tokenizer.get_vocab().items() - tokenizer.get_vocab().items():
        notify_once("--tokenizer_path numbers its tokens differently from the tokenizer that the model was saved with.")
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions and "max_length" not in options.chosen and positions < getattr(options, "max_length", 0):
        notify_once(f"Rows hold {positions} tokens, which is all that the saved model reads.")
        vars(options)["max_length"] = positions
    for name in sorted(options.chosen.intersection(options.architecture)):
        if name in adjustable and hasattr(model.config, name):
            setattr(model.config, name, getattr(options, name))
        elif getattr(options, name) != (kept := getattr(model.config, name, None)):
            notify_once(f"{name}={getattr(options, name)} is ignored: the saved model has {kept}.")
    if len(tokenizer) > model.config.vocab_size:
        notify_once(f"The embeddings grow from {model.config.vocab_size:,} rows to the tokenizer's {len(tokenizer):,}.")
        model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def _require_loadable_in_shards(name: str) -> None:
    path = Path(name).expanduser()
    is_pth = path.suffix == ".pth" or (any(path.glob("*.pth")) and not (path / "config.json").is_file())
    if is_deepspeed_zero3_enabled() and (is_pth or is_adapter(path)):
        raise InputError(
            f"{name}: ZeRO-3 loads a model in shards, which takes a whole model's folder. Make one with "
            "`hf-pretrain convert`."
        )
