"""Sizes and options of RWKV-7, under the names that flash-linear-attention (fla) gives them."""

import math
from typing import Any, ClassVar

from huggingface_hub.dataclasses import strict

from .remote_code import ConfigWithCode

FORMAT_VERSION = 1
GROUP_NORM_EPS = 64e-5  # The original's, at any head size.
# A default rank is this multiple of the width's square root, rounded to 32s.
RANK_FACTORS = {"decay_low_rank_dim": 2.5, "a_low_rank_dim": 2.5, "v_low_rank_dim": 1.7, "gate_low_rank_dim": 5}

# What fla assumes where a config.json is silent.
_FLA_DEFAULTS = {
    "vocab_size": 32000, "hidden_size": 2048, "num_hidden_layers": 24, "head_dim": 64, "norm_eps": 1e-5,
    "decay_low_rank_dim": 64, "a_low_rank_dim": 64, "v_low_rank_dim": 16, "gate_low_rank_dim": 128,
}  # fmt: skip
# With any other value of these, fla builds another architecture.
_FLA_FIXED = {"hidden_act": "sqrelu", "norm_first": True, "norm_bias": True, "attn": None, "tie_word_embeddings": False}
_FLA_WITHOUT_EFFECT = ("attn_mode", "fuse_norm", "fuse_cross_entropy", "fuse_linear_cross_entropy", "initializer_range")
_WORLD_AND_PILE_ROWS = (65536, 50304)


@strict
class Rwkv7Config(ConfigWithCode):
    """The config of an RWKV-7 model. It also takes the other keys of fla's `RWKV7Config`.

    Args:
        context_length: The training length, fla's `max_position_embeddings`. Inputs may be longer.
        head_dim: The size of a head, which must divide `hidden_size`.
        intermediate_size: Inner width of the channel-mix. Defaults to four times `hidden_size`.
        decay_low_rank_dim, a_low_rank_dim, v_low_rank_dim, gate_low_rank_dim: The ranks of the maps to the decay, the
            in-context learning rate, the first layer's share of the value, and the gate. They default to the
            original's for this width.
        group_norm_eps: The epsilon of the norm over each head's output. fla does not read it, and uses
            `head_dim * norm_eps`, as a folder that fla wrote does here.
        use_l2warp: L2Wrap, which pulls each position's largest logit towards zero. Changes gradients, not the reported
            loss. The spelling is fla's, and `l2_wrap` is another name for it.
        has_start_states: Each layer has a learned state from which documents start, as after state tuning.
    """

    model_type = "rwkv7"
    attribute_map: ClassVar = {"l2_wrap": "use_l2warp", "layer_norm_epsilon": "norm_eps"}

    vocab_size: int = 65536
    context_length: int = 4096
    hidden_size: int = 768
    num_hidden_layers: int = 12
    head_dim: int | None = 64
    intermediate_size: int | None = None
    decay_low_rank_dim: int | None = None
    a_low_rank_dim: int | None = None
    v_low_rank_dim: int | None = None
    gate_low_rank_dim: int | None = None
    norm_eps: float = 1e-5
    group_norm_eps: float | None = GROUP_NORM_EPS
    use_l2warp: bool = True
    has_start_states: bool = False
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    use_cache: bool = True
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self._require_format_version(FORMAT_VERSION)
        self._require_positive("vocab_size", "hidden_size", "num_hidden_layers")
        self._absorb_fla_keys(kwargs)
        for name, factor in RANK_FACTORS.items():
            if getattr(self, name) is None:
                setattr(self, name, 32 * max(1, round(factor * math.sqrt(self.hidden_size) / 32)))
        if self.intermediate_size is None:
            self.intermediate_size = 4 * self.hidden_size
        if not self.head_dim or self.hidden_size % self.head_dim:
            raise ValueError(f"hidden_size {self.hidden_size} is not a multiple of head_dim {self.head_dim}.")
        if self.group_norm_eps is None:
            self.group_norm_eps = self.head_dim * self.norm_eps
        self._require_positive("context_length", "head_dim", "intermediate_size", "norm_eps", "group_norm_eps")
        self._require_positive(*RANK_FACTORS)
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Read a stored config. One that fla wrote gets fla's defaults, so that the model computes what it did."""
        if "format_version" not in config_dict:
            config_dict = {**_FLA_DEFAULTS, "hidden_ratio": 4, "group_norm_eps": None, **config_dict}
            ends = config_dict.get("bos_token_id", 1), config_dict.get("eos_token_id", 2)
            if ends == (1, 2) and config_dict["vocab_size"] in _WORLD_AND_PILE_ROWS:  # fla's defaults, left unset.
                config_dict |= {"bos_token_id": 0, "eos_token_id": 0}
        return super().from_dict(config_dict, **kwargs)

    def _absorb_fla_keys(self, keys: dict[str, Any]) -> None:
        """Remove fla's other keys from `keys`, after taking what they say about the sizes."""
        for name, fixed in _FLA_FIXED.items():
            if (value := keys.pop(name, fixed)) != fixed:
                raise ValueError(f"{name}={value!r} makes another architecture than RWKV-7, which has {fixed!r}.")
        widths = keys.pop("value_dim", None) or self.hidden_size
        if set(widths if isinstance(widths, list) else [widths]) != {self.hidden_size}:
            raise ValueError(f"value_dim={widths} makes another architecture than RWKV-7, which has hidden_size.")
        for name in _FLA_WITHOUT_EFFECT:
            keys.pop(name, None)

        heads, ratio = keys.pop("num_heads", None), keys.pop("hidden_ratio", None)
        if self.head_dim is None and heads:  # Only then, because fla's converter writes 32 heads at any width.
            self.head_dim = self.hidden_size // heads
        if self.intermediate_size is None and ratio:
            self.intermediate_size = 32 * math.ceil(int(self.hidden_size * ratio) / 32)
        # Under that name, it would be taken for a limit.
        self.context_length = keys.pop("max_position_embeddings", None) or self.context_length

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")
