"""Sizes and options of Baichuan and Baichuan2, and how to read them from an original config.json."""

import json
import os
from pathlib import Path
from typing import Any, ClassVar, Self

from huggingface_hub.dataclasses import strict
from transformers.utils import logging

from .configuration_decoder import DecoderConfig

logger = logging.get_logger(__name__)

POSITIONS_BY_WIDTH = {4096: "rope", 5120: "alibi"}
BAICHUAN2_VOCAB_SIZES = range(125_696, 128_001)  # As published, or with the tokens that a fine-tune added.


@strict
class BaichuanConfig(DecoderConfig):
    """The config of a Baichuan or Baichuan2 model. The defaults are Baichuan-7B's.

    Args:
        position_embedding: "rope" as in the 7B models, or "alibi" as in the 13B ones.
        norm_head: Scale each row of the output layer to unit length, as Baichuan2 does.
        z_loss_weight: Add this much of the squared largest logit to each token's loss.
    """

    model_type = "baichuan"
    attention_dropout: ClassVar = 0.0

    vocab_size: int = 64000
    max_position_embeddings: int = 4096
    position_embedding: str = "rope"
    norm_head: bool = False
    z_loss_weight: float | int = 0.0

    def __post_init__(self, **kwargs: Any) -> None:
        if self.position_embedding not in ("rope", "alibi"):
            raise ValueError(f"position_embedding must be 'rope' or 'alibi', not {self.position_embedding!r}.")
        if not 0 <= self.z_loss_weight < float("inf"):
            raise ValueError(f"z_loss_weight must be 0 or a positive number, not {self.z_loss_weight}.")
        self.z_loss_weight = float(self.z_loss_weight)
        super().__post_init__(**kwargs)

    @property
    def is_rotary(self) -> bool:
        return self.position_embedding == "rope"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict(complete_original(config_dict, overrides=kwargs), **kwargs)

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike[str]) -> Self:
        return cls.from_dict(json.loads(Path(json_file).read_bytes()))


def complete_original(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that an original config.json lacks, guessing the variant with a warning.

    The four published variants share one model type, and differ only in the code that came with them.
    """
    config = {key: value for key, value in raw.items() if value is not None or key.endswith("_token_id")}
    if config.get("gradient_checkpointing") is not True:  # A stored `[false]` would switch it on.
        config.pop("gradient_checkpointing", None)

    guesses = []
    for key, guess in [("position_embedding", guess_positions), ("norm_head", guess_norm_head)]:
        if key in overrides:
            config[key] = overrides[key]
        elif key not in config:
            config[key], evidence = guess(config)
            guesses.append(f"{key}={config[key]!r}, since {evidence}")
    if guesses:
        logger.warning_once(
            f"This Baichuan config does not name its variant. Assuming {', and '.join(guesses)}. "
            "To choose otherwise, add the key to config.json."
        )
    if "model_max_length" in config:
        config.setdefault("max_position_embeddings", config["model_max_length"])
    return config


def guess_positions(raw: dict[str, Any]) -> tuple[str, str]:
    """Return "rope" or "alibi", and the evidence for it."""
    width = raw.get("hidden_size", BaichuanConfig.hidden_size)
    if width in POSITIONS_BY_WIDTH:
        return POSITIONS_BY_WIDTH[width], f"hidden_size is {width}"
    if "max_position_embeddings" in raw:
        return "rope", "it has max_position_embeddings"
    if "model_max_length" in raw:
        return "alibi", "it has model_max_length and no max_position_embeddings"
    return "rope", "it has no model_max_length"


def guess_norm_head(raw: dict[str, Any]) -> tuple[bool, str]:
    """Return whether the model has Baichuan2's NormHead, and the evidence for it."""
    vocab_size = raw.get("vocab_size", BaichuanConfig.vocab_size)
    if vocab_size in BAICHUAN2_VOCAB_SIZES:
        return True, f"vocab_size {vocab_size} is Baichuan2's or just above"
    if "z_loss_weight" in raw:
        return True, "it has z_loss_weight, which only Baichuan2 reads"
    return False, f"vocab_size {vocab_size} is not Baichuan2's"
