"""A job to plan. `Job` is causal pretraining, and a subclass beside a recipe's options says how its kind differs."""

import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats.config_fields import with_overrides
from hf_pretrain.formats.families import FAMILIES
from hf_pretrain.runs.lm import LMOptions, NewDecoder

Settings = Mapping[str, Any]

_NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}  # The default ids may lie past a small vocabulary.
# The kinds of job under `runs`, by recipe or by a saved model's type. Each is imported only if it is planned.
_KINDS: dict[str | None, str] = {
    "pretrain_lm": "planning.job:ConfiguredJob",
    "train_ppo": "ppo.job:PPOJob",
    "train_grpo": "grpo.job:GRPOJob",
    **dict.fromkeys(("pretrain_geneformer", "classify_cells", "classify_genes", "bert"), "cell_job:MaskedJob"),
}


@dataclass(kw_only=True)
class Job:
    """A training run to plan. Its model is on the meta device, where weights take no memory."""

    auto_class: ClassVar[Any] = AutoModelForCausalLM
    is_causal: ClassVar = True
    notes: ClassVar[tuple[str, ...]] = ()
    """Caveats to print with the plan."""

    model: PreTrainedModel
    max_length: int
    settings: Settings = field(default_factory=dict)
    batch_size: int = 1
    accumulation: int = 1
    half_precision: bool = False
    recomputing: bool = False
    """Whether activation checkpointing is on."""
    muon: bool = False
    on_cpu: bool = False
    devices: int = 1
    devices_per_machine: int = 8
    tensor_parallel_size: int = 1

    @property
    def replicas(self) -> int:
        return self.devices // self.tensor_parallel_size

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.accumulation * self.replicas

    @property
    def scored_share(self) -> float:
        """The share of tokens that go through the output layer."""
        return 1.0

    @property
    def has_reference(self) -> bool:
        """Whether a frozen copy of the trained layers is kept."""
        return False

    @classmethod
    def new_config(cls, recipe: str, settings: Settings) -> PreTrainedConfig:
        """Return the config of the model that a recipe would train from scratch with these settings."""
        for model_type, family in FAMILIES.items():
            if family.recipe == recipe:
                guess = family.guess_vocab_size(settings) if family.guess_vocab_size else None
                return sized_config(model_type, settings, guess, max_position_embeddings=settings.get("max_length"))
        raise InputError(f"No registered model family has the recipe {recipe}. Give a saved model.")

    def steps_in_run(self) -> int | None:
        """Return the run's length in steps if neither `max_tokens` nor `max_steps` is set. None if the data decides."""
        rows = self.settings.get("samples_per_epoch")
        if not rows:
            return None
        return math.ceil(max(1, rows // self.rows_per_step) * self.settings.get("num_train_epochs", 1))

    def trained_blocks(self, blocks: list[nn.Module]) -> list[nn.Module] | None:
        """Return the blocks that train if the rest of the model is frozen, and None if every weight trains."""
        return None

    def cached_rows(self) -> int:
        """Return how many rows are generated at once, each with a key-value cache."""
        return 0


class ConfiguredJob(Job):
    """Causal pretraining of the decoder that `model_config` describes."""

    @classmethod
    def new_config(cls, recipe: str, settings: Settings) -> PreTrainedConfig:
        names = ("model_config", "config_overrides", *LMOptions.architecture)
        options = LMOptions(**{name: settings[name] for name in names if name in settings})
        if isinstance(options.config_overrides, str):  # A file may give one without a list.
            options.config_overrides = [options.config_overrides]
        config = NewDecoder(options).outline.config
        if "vocab_size" not in settings:
            return config
        no_ids = {role: None for role in ("pad_token_id", *_NO_SPECIAL_TOKENS) if hasattr(config, role)}
        return with_overrides(config, {"vocab_size": settings["vocab_size"], **no_ids})


def job_class(recipe: str | None, model_type: str | None = None) -> type[Job]:
    """Return the kind of job of this recipe, or else of this model type, and otherwise `Job`."""
    kind = _KINDS.get(recipe) or _KINDS.get(model_type)
    return pkgutil.resolve_name(f"hf_pretrain.runs.{kind}") if kind else Job


def sized_config(model_type: str, settings: Settings, vocab_guess: int | None, **derived: Any) -> PreTrainedConfig:
    """Build a config from those of `settings` and `derived` that it has as fields."""
    defaults = AutoConfig.for_model(model_type, **_NO_SPECIAL_TOKENS)
    given = {**settings, **derived, "max_length": None}  # In a config, `max_length` is an option of `generate`.
    sizes = {key: value for key, value in given.items() if key in vars(defaults) and value is not None}
    if "vocab_size" not in sizes:
        sizes["vocab_size"] = vocab_guess or defaults.vocab_size
        notify_once(f"Assuming a vocabulary of {sizes['vocab_size']:,}. Give yours in --vocab_size.")
    return type(defaults)(**sizes | _NO_SPECIAL_TOKENS)
