"""The model that a recipe starts from: the saved one that its options name, with a tokenizer, or a new one."""

from collections.abc import Collection
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.distributed.fsdp_building import built_in_shards
from hf_pretrain.distributed.shards import loads_in_shards
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.adapters import is_adapter
from hf_pretrain.formats.tokenizers import load_tokenizer
from hf_pretrain.runs.arguments import RecipeOptions

_added_token_ids: WeakKeyDictionary[PreTrainedModel, range] = WeakKeyDictionary()


def load_model_and_tokenizer(
    options: RecipeOptions, tokenizer_path: str | None, adjustable: Collection[str] = ()
) -> tuple[PreTrainedModel | None, PreTrainedTokenizerBase | None]:
    """Load the saved model and the tokenizer to start from. Either is None if the recipe has to make its own.

    Args:
        tokenizer_path: Overrides the tokenizer that was saved with the model. The embeddings grow to fit it.
        adjustable: The architecture options that no weight depends on. A saved model takes those that the user chose.
            For the other architecture options it keeps its own value, with a notice.
    """
    weight_flags = [f"--{name}" for name in options.weights if getattr(options, name)]
    if len(weight_flags) > 1:
        raise InputError(f"{' and '.join(weight_flags)} both name the weights to start from. Give one of them.")
    tokenizer = None if tokenizer_path is None else load_tokenizer(tokenizer_path)
    if options.model_name_or_path is None:
        return None, tokenizer

    _require_loadable_in_shards(options.model_name_or_path)
    with built_in_shards():
        model, saved_tokenizer = load_pretrained(options.model_name_or_path)
    if tokenizer is None:
        tokenizer = saved_tokenizer
    if tokenizer is None:
        raise InputError(f"{options.model_name_or_path}: has no tokenizer. Name the model's own with --tokenizer_path.")
    if saved_tokenizer is not None and saved_tokenizer.get_vocab().items() - tokenizer.get_vocab().items():
        notify_once("--tokenizer_path numbers its tokens differently from the tokenizer that the model was saved with.")

    for name in sorted(options.chosen.intersection(options.architecture)):
        wanted, saved = getattr(options, name), getattr(model.config, name, None)
        if name in adjustable and hasattr(model.config, name):
            setattr(model.config, name, wanted)
        elif wanted != saved:
            notify_once(f"{name}={wanted} is ignored: the saved model has {saved}.")
    if len(tokenizer) > model.config.vocab_size:
        notify_once(f"The embeddings grow from {model.config.vocab_size:,} rows to the tokenizer's {len(tokenizer):,}.")
        _added_token_ids[model] = range(model.config.vocab_size, len(tokenizer))
        with built_in_shards():
            model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def new_model(config: PreTrainedConfig, auto_class: Any = None, **options: Any) -> PreTrainedModel:
    """Call `from_config` of `auto_class`, by default the causal LM's. FSDP and ZeRO-3 get the model in shards."""
    with built_in_shards():
        return (auto_class or AutoModelForCausalLM).from_config(config, **options)


def added_token_ids(model: PreTrainedModel) -> range:
    """Return the rows that `load_model_and_tokenizer` added to this model's embeddings."""
    return _added_token_ids.get(model, range(0))


def fit_max_length(options: Any, model: PreTrainedModel | None) -> int:
    """Return `options.max_length`, lowered to a saved model's context length unless the user chose it."""
    positions = None if model is None else getattr(model.config, "max_position_embeddings", None)
    if positions and "max_length" not in options.chosen and positions < options.max_length:
        notify_once(f"max_length is lowered to the model's context, {positions:,}.")
        return positions
    return options.max_length


def _require_loadable_in_shards(name: str) -> None:
    """Refuse a `.pth` file or an adapter when weights load in shards, which only `from_pretrained` can do."""
    path = Path(name).expanduser()
    is_pth = path.suffix == ".pth" or (any(path.glob("*.pth")) and not (path / "config.json").is_file())
    if loads_in_shards() and (is_pth or is_adapter(path)):
        raise InputError(
            f"{name}: ZeRO-3 loads a model in shards, which takes a full model's folder. Make one with "
            "`hf-pretrain convert`."
        )
