"""The kinds of job that can be planned. `Job` is causal pretraining, and each subclass says how its kind differs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedConfig, PreTrainedModel

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats.config_fields import with_overrides
from hf_pretrain.formats.families import FAMILIES
from hf_pretrain.runs.lm import LMOptions, NewDecoder
from hf_pretrain.runs.ppo.options import PPOOptions
from hf_pretrain.trainers.rl.grpo.config import GRPOConfig
from hf_pretrain.trainers.rl.ppo.config import PPOConfig

Settings = Mapping[str, Any]

MASKED_SHARE = 0.15
_NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}  # The default ids may lie past a small vocabulary.
_V1_GENES, _V2_GENES = 25426, 20275  # Geneformer's vocabularies.


@dataclass(kw_only=True)
class Job:
    """A training run to plan. Its model is on the meta device, where weights take no memory."""

    recipes: ClassVar[tuple[str, ...]] = ()
    """The recipes whose presets are jobs of this kind."""
    model_types: ClassVar[tuple[str, ...]] = ()
    """The saved models that are jobs of this kind."""
    auto_class: ClassVar[Any] = AutoModelForCausalLM
    is_causal: ClassVar = True
    scored_share: ClassVar = 1.0
    """The share of tokens that go through the output layer."""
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
    def has_reference(self) -> bool:
        """Whether a frozen copy of the trained layers is kept."""
        return False

    @classmethod
    def new_config(cls, recipe: str, settings: Settings) -> PreTrainedConfig:
        """Return the config of the model that a recipe would train from scratch with these settings."""
        for model_type, family in FAMILIES.items():
            if family.recipe == recipe:
                guess = family.guess_vocab_size(settings) if family.guess_vocab_size else None
                return _sized_config(model_type, settings, guess, max_position_embeddings=settings.get("max_length"))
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

    recipes = ("pretrain_lm",)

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


class MaskedJob(Job):
    """Masked-LM training on cells."""

    recipes = ("pretrain_geneformer", "classify_cells", "classify_genes")
    model_types = ("bert",)
    auto_class = AutoModelForMaskedLM
    is_causal = False
    scored_share = MASKED_SHARE
    notes = ("Every cell counts as full length here, so tokens, FLOPs and activations are upper limits.",)

    @classmethod
    def new_config(cls, recipe: str, settings: Settings) -> PreTrainedConfig:
        genes = _V2_GENES if settings.get("cls_and_eos") else _V1_GENES
        return _sized_config("bert", settings, genes, max_position_embeddings=settings["max_length"])


class RLJob(Job):
    """Training on sampled responses."""

    notes = (
        "Every row counts as full length, and FLOPs are those of the updates only.",
        "Memory includes sampling and any reference, but no reward model.",
    )

    def trained_blocks(self, blocks: list[nn.Module]) -> list[nn.Module] | None:
        unfrozen = self.settings.get("num_layers_unfrozen", -1)
        return None if unfrozen < 0 else blocks[max(len(blocks) - unfrozen, 0) :]


class PPOJob(RLJob):
    """PPO. A new model is sized as in the throughput benchmark."""

    recipes = ("train_ppo",)

    @property
    def has_reference(self) -> bool:
        return True

    @classmethod
    def new_config(cls, recipe: str, settings: Settings) -> PreTrainedConfig:
        width, heads = settings["hidden_size"], settings["num_attention_heads"]
        return _sized_config("starcoder2", settings, None, intermediate_size=4 * width, num_key_value_heads=heads)

    def steps_in_run(self) -> int:
        settings = self.settings
        if settings.get("throughput"):
            return max(1, settings.get("num_prompts", PPOOptions.num_prompts) // self.rows_per_step)
        config = PPOConfig(**{name: settings[name] for name in ("num_rollouts", "ppo_epochs") if name in settings})
        return settings.get("num_rounds", 0) * config.steps_per_round(self.batch_size * self.accumulation)

    def cached_rows(self) -> int:
        return self.settings.get("chunk_size", 0)


class GRPOJob(RLJob):
    """GRPO or RLOO, which keep a reference only for a KL term."""

    recipes = ("train_grpo",)

    @property
    def _config(self) -> GRPOConfig:
        names = ("method", "beta", "num_generations", "steps_per_generation", "generation_batch_size")
        return GRPOConfig(**{name: self.settings[name] for name in names if name in self.settings})

    @property
    def has_reference(self) -> bool:
        return self._config.needs_reference

    def cached_rows(self) -> int:
        return self._config.round_size(self.batch_size, self.accumulation, self.replicas)


def job_class(recipe: str | None, model_type: str | None = None) -> type[Job]:
    """Return the kind of job that claims this recipe or model type, and otherwise `Job`."""
    for kind in *Job.__subclasses__(), *RLJob.__subclasses__():
        if recipe in kind.recipes or model_type in kind.model_types:
            return kind
    return Job


def _sized_config(model_type: str, settings: Settings, vocab_guess: int | None, **derived: Any) -> PreTrainedConfig:
    """Build a config from those of `settings` and `derived` that it has as fields."""
    defaults = AutoConfig.for_model(model_type, **_NO_SPECIAL_TOKENS)
    given = {**settings, **derived, "max_length": None}  # In a config, `max_length` is an option of `generate`.
    sizes = {key: value for key, value in given.items() if key in vars(defaults) and value is not None}
    if "vocab_size" not in sizes:
        sizes["vocab_size"] = vocab_guess or defaults.vocab_size
        notify_once(f"Assuming a vocabulary of {sizes['vocab_size']:,}. Give yours in --vocab_size.")
    return type(defaults)(**sizes | _NO_SPECIAL_TOKENS)
