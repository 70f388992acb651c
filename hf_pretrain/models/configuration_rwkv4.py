"""Sizes and options of RWKV-4."""

from typing import Any

from huggingface_hub.dataclasses import strict

from .remote_code import ConfigWithCode

FORMAT_VERSION = 1
SIZE_FIELDS = (
    "vocab_size", "context_length", "hidden_size", "num_hidden_layers", "attention_hidden_size", "intermediate_size",
    "layer_norm_epsilon",
)  # fmt: skip


@strict
class Rwkv4Config(ConfigWithCode):
    """The config of an RWKV-4 model. The size fields are those of transformers' `RwkvConfig`.

    Args:
        context_length: The training length, and how many tokens headQK looks back. Inputs may be longer.
        attention_hidden_size: Width of the WKV recurrence. Defaults to `hidden_size`.
        intermediate_size: Inner width of the channel-mix. Defaults to four times `hidden_size`.
        head_qk_dim: Width of headQK, which raises the logits of recently seen tokens. 0 turns it off.
        ffn_pre: Give the first block a second channel-mix in place of its time-mix.
        l2_wrap: Pull each position's largest logit towards zero. Changes gradients, not the reported loss.
        stand_ins: Pairs of a token id past the vocabulary and the id to read in its place. An imported model has no
            rows for its tokenizer's special tokens, and adding some would change its probabilities.
    """

    model_type = "rwkv4"

    vocab_size: int = 50277
    context_length: int = 1024
    hidden_size: int = 512
    num_hidden_layers: int = 6
    attention_hidden_size: int | None = None
    intermediate_size: int | None = None
    layer_norm_epsilon: float = 1e-5
    head_qk_dim: int = 0
    ffn_pre: bool = False
    l2_wrap: bool = False
    stand_ins: list[list[int]] | None = None
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    tie_word_embeddings: bool = False
    use_cache: bool = True
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self._require_format_version(FORMAT_VERSION)
        if self.attention_hidden_size is None:
            self.attention_hidden_size = self.hidden_size
        if self.intermediate_size is None:
            self.intermediate_size = 4 * self.hidden_size
        for name in SIZE_FIELDS:
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")
        if self.head_qk_dim < 0:
            raise ValueError(f"head_qk_dim must be positive, or 0 for no headQK, not {self.head_qk_dim}.")
        super().__post_init__(**kwargs)
