"""The registry of model families.

A family describes itself in one `ModelFamily`, beside its converters. Shared code names no family: it asks
`family_of(model)`, which gives `STOCK` for transformers' own models.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.errors import InputError, counted

OptionalTokenizer: TypeAlias = PreTrainedTokenizerBase | None
ModelAndTokenizer = tuple[PreTrainedModel, OptionalTokenizer]
FILE_FORMATS = ("pth", "states")
"""The formats that are one `.pth` file."""


@dataclass(frozen=True)
class Exporter:
    """Writes a family's models in another format.

    Args:
        write: Takes the model, its tokenizer or None, and a path: a file for `FILE_FORMATS`, or else an empty folder.
        why_not: Takes the config and the tokenizer. Returns why the format cannot hold this model, or None if it can.
    """

    write: Callable[[Any, OptionalTokenizer, Path], None]
    why_not: Callable[[Any, OptionalTokenizer], str | None] = lambda config, tokenizer: None


@dataclass(frozen=True)
class PthReader:
    """Reads a family's bare `.pth` files, which hold named tensors and no config.

    Args:
        recognizes: Takes a file's tensors, and returns whether they are this family's. Every family is asked in turn.
        read: Takes the path, the tensors and a dtype (None for the stored one). Returns the model and its tokenizer.
        advice: A sentence for the error about a file that no family recognizes, which says what this reader takes.
    """

    recognizes: Callable[[dict[str, torch.Tensor]], bool]
    read: Callable[[Path, dict[str, torch.Tensor], torch.dtype | None], ModelAndTokenizer]
    advice: str = ""


@dataclass(frozen=True)
class StockReader:
    """Loads one of transformers' own model types as this family. The weights must have the same names in both.

    Args:
        model_type: The stock model type.
        convert_config: Takes the stock config, and returns the family's.
        convert_tokenizer: Takes the loaded model and the tokenizer saved with it, and returns the tokenizer to use.
    """

    model_type: str
    convert_config: Callable[[Any], PreTrainedConfig]
    convert_tokenizer: Callable[[Any, Any], PreTrainedTokenizerBase] = lambda model, tokenizer: tokenizer


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """Everything that shared code needs to know about one model type. Only the first two fields are required."""

    config_class: type[PreTrainedConfig]
    causal_lm_class: type[PreTrainedModel]
    base_model_class: type[PreTrainedModel] | None = None
    tokenizer_class: type[PreTrainedTokenizerBase] | None = None

    # Loading and converting.
    tokenizer_aliases: Sequence[str] = ()
    """Class names in other projects' folders that stand for `tokenizer_class`."""
    overrides_saved_tokenizer: bool = False
    """Read a folder's `tokenizer.model` with `tokenizer_class`, whichever class the folder names."""
    strict_loading: bool = True
    """Whether a saved weight that the model does not use is an error. Otherwise it gets a notice."""
    pth_reader: PthReader | None = None
    stock_reader: StockReader | None = None
    exporters: Mapping[str, Exporter] = field(default_factory=dict)
    """The formats that `hf-pretrain convert --to` can write besides "native", by name."""
    tie_flags: Sequence[str] = ("tie_word_embeddings",)
    """The config fields that tie the output layer to the embedding. Merging an adapter may turn them off."""

    # Training.
    uses_every_weight: bool = False
    """Whether every weight gets a gradient in every step, which lets DDP skip its search for unused ones."""
    takes_weight_decay: Callable[[str], bool] = lambda name: True
    """Takes the name of a weight that is no bias and in no norm, and returns whether `weight_decay` applies to it."""
    rate_factor: Callable[[str], float] | None = None
    """Takes a weight's name, and returns the factor on its learning rate."""
    has_llama_layers: bool = False
    """Whether it is laid out as Llama, with its RMSNorm, MLP and RoPE, which `use_liger_kernel` can replace."""
    tensor_parallel_plan: Callable[[Any], list[dict[str, Any]]] | None = None
    """Takes the config, and returns DeepSpeed's `layer_specs`. None uses the config's `base_model_tp_plan`."""
    flops_per_token: Callable[[Any], int] | None = None
    """Takes the model, and returns a token's forward and backward FLOPs, apart from attention between tokens.
    None counts the matmuls with its weights."""

    # `hf-pretrain plan`.
    recipe: str | None = None
    """The recipe whose presets give the sizes of a model of this family."""
    guess_vocab_size: Callable[[Mapping[str, Any]], int] | None = None
    """Takes the settings of a preset that leaves the vocabulary to the data. None uses the config's default."""
    activation_factor: float | None = None
    """The activations that a block keeps for the backward pass, as a multiple of its matmuls' inputs and outputs."""


def save_native(model: PreTrainedModel, tokenizer: OptionalTokenizer, folder: Path) -> None:
    """Save a model and its tokenizer under their own classes."""
    model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


# Loading is not strict, because published models often carry old buffers and extra heads.
STOCK = ModelFamily(
    config_class=PreTrainedConfig,
    causal_lm_class=PreTrainedModel,
    strict_loading=False,
    exporters={"transformers": Exporter(save_native)},
)
FAMILIES: dict[str, ModelFamily] = {}
"""The registered families, by model type."""


def register_family(family: ModelFamily) -> None:
    """Register a family with this package and with transformers' Auto classes, which refuse a stock model type."""
    config = family.config_class
    transformers.AutoConfig.register(config.model_type, config)
    transformers.AutoModelForCausalLM.register(config, family.causal_lm_class)
    if family.base_model_class is not None:
        transformers.AutoModel.register(config, family.base_model_class)
    if family.tokenizer_class is not None:
        transformers.AutoTokenizer.register(config, family.tokenizer_class)
    for name in family.tokenizer_aliases:  # AutoTokenizer takes the name of a "slow" class as an alias.
        alias = type(name, (), {})
        transformers.AutoTokenizer.register(
            config, slow_tokenizer_class=alias, fast_tokenizer_class=family.tokenizer_class, exist_ok=True
        )
    FAMILIES[config.model_type] = family


def family_of(model_or_config: Any) -> ModelFamily:
    """Return the family of a model or a config, or `STOCK` if it has none. A subclass is in its parent's family."""
    config = getattr(model_or_config, "config", model_or_config)
    for config_class in type(config).__mro__:
        model_type = getattr(config_class, "model_type", "")
        if model_type in FAMILIES:
            return FAMILIES[model_type]
    return STOCK


def uses_every_weight(model: Any) -> bool:
    """Return whether every weight is known to get a gradient in every step. A subclass or wrapper may add others."""
    family = family_of(model)
    return family.uses_every_weight and type(model) is family.causal_lm_class


def plan_tensor_parallelism(model: nn.Module, section: dict[str, Any]) -> None:
    """Complete the `tensor_parallel` section of a DeepSpeed config in place, with the plan of the model's family.

    Raises:
        InputError: The model has no plan, so DeepSpeed would guess one, or its heads do not divide evenly.
    """
    section.setdefault("vocab_parallel_lm_head", False)  # Losses and sampling need the full logits.
    if section.keys() & {"partition_config", "preset_model"}:  # The user's own plan.
        return
    if hasattr(model, "peft_config"):
        raise InputError("Tensor parallelism cannot split a model with adapters. Use ZeRO, as in --deepspeed zero3.")
    config: Any = getattr(model, "config", None)
    plan = family_of(model).tensor_parallel_plan
    if plan is None and not getattr(config, "base_model_tp_plan", None):
        raise InputError(
            f"{type(model).__name__} has no plan for tensor parallelism. Use ZeRO, as in --deepspeed zero3."
        )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % section["autotp_size"]:
        shared = counted(heads, "attention head")
        raise InputError(f"{section['autotp_size']} processes cannot share {shared} equally. Change autotp_size.")
    if plan is not None:
        section["partition_config"] = {"use_default_specs": False, "layer_specs": plan(config)}
