"""LoRA for any decoder: its options, and the adapters that they describe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn
from transformers import PreTrainedModel
from transformers.hf_argparser import HfArg
from transformers.pytorch_utils import Conv1D

from hf_pretrain.errors import InputError, check_range, counted, notify_once
from hf_pretrain.runs.arguments import Names, RecipeOptions
from hf_pretrain.runs.starting_point import added_token_ids
from hf_pretrain.trainers.base.checks import as_input_error

if TYPE_CHECKING:
    from peft import LoraConfig

_ADAPTABLE = (nn.Linear, nn.Embedding, nn.Conv1d, Conv1D)  # The layer types that LoRA can adapt.
_DEFAULT_ALPHA = 8  # With a fixed alpha, the best learning rate hardly depends on the rank.


@dataclass(kw_only=True)
class LoraOptions(RecipeOptions):
    """The options that `with_lora` reads. List this class before a recipe's other bases."""

    lora_rank: int = HfArg(default=0, help="Train only LoRA adapters of this rank. 0 turns LoRA off.")
    lora_alpha: float | None = HfArg(default=None, help="Scale LoRA adapters by this over the rank. By default, 8.")
    lora_dropout: float = HfArg(default=0.0, help="Dropout on the inputs of LoRA adapters.")
    lora_target_modules: list[str] | None = HfArg(default=None, help="Layers for LoRA. By default, all linear ones.")

    help_groups: ClassVar[Mapping[str, Names]] = {"Model": ("lora_rank",)}
    needs: ClassVar[Mapping[str, Names]] = {"lora_rank": ("lora_alpha", "lora_dropout", "lora_target_modules")}

    def __post_init__(self) -> None:
        check_range("lora_rank", self.lora_rank, at_least=0)
        check_range("lora_dropout", self.lora_dropout, at_least=0, below=1)
        if self.lora_alpha is not None:
            check_range("lora_alpha", self.lora_alpha, above=0)


def with_lora(model: PreTrainedModel, options: LoraOptions) -> Any:
    """Return the model wrapped in the adapters that `--lora_rank` asks for, or else the model itself.

    The embeddings of tokens that the saved model lacked train too.
    """
    if not options.lora_rank:
        return model
    from peft import get_peft_model

    if not any(getattr(options, name) for name in options.weights):
        notify_once("LoRA freezes a model of random weights, which then learns little. Give --model_name_or_path.")
    config = lora_config(
        model,
        options.lora_rank,
        options.lora_alpha,
        options.lora_target_modules,
        lora_dropout=options.lora_dropout,
        trainable_token_indices=_added_rows(model, options.lora_target_modules or ()),
    )
    with as_input_error("--lora_target_modules"):
        return get_peft_model(model, config)


def lora_config(
    model: PreTrainedModel, rank: int, alpha: float | None, targets: Sequence[str] | None, **more: Any
) -> "LoraConfig":
    """Return peft's config for the named layers of `model`, or with no names for all linear ones but the output."""
    from peft import LoraConfig

    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, _ADAPTABLE)}
    targets = [target for target in targets or () if target != "all-linear"]
    for target in targets:  # peft ignores a wrong name if another one matches.
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            names = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise InputError(f"--lora_target_modules: the model has no layer {target}. It has {names}.")
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha or _DEFAULT_ALPHA,
        target_modules=targets or "all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        **more,
    )


def _added_rows(model: PreTrainedModel, targets: Sequence[str]) -> dict[str, list[int]] | None:
    """Map the embedding and an untied output layer to their added rows, which frozen would stay as they were drawn."""
    ids, embedding, head = added_token_ids(model), model.get_input_embeddings(), model.get_output_embeddings()
    if not ids:
        return None
    # peft computes these layers by itself, so it would lose what a subclass adds. It follows a tie.
    tables = [embedding, head] if type(head) is nn.Linear and head.weight is not embedding.weight else [embedding]
    names = [name for name, module in model.named_modules() if module in tables]
    rows = {name: list(ids) for name in names if not any(f".{name}".endswith(f".{target}") for target in targets)}
    if rows:
        notify_once(f"Training {counted(len(ids), 'added row')} of {' and '.join(rows)} beside the adapters.")
    return rows or None
