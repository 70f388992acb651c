"""The base class of the Baichuan and Open-Llama configs."""

from typing import Any, ClassVar

from .remote_code import ConfigWithCode

FORMAT_VERSION = 1
SIZE_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "max_position_embeddings",
)  # fmt: skip


class DecoderConfig(ConfigWithCode):
    """A Llama without biases or grouped keys. Fields mean what they do in transformers' `LlamaConfig`."""

    keys_to_ignore_at_inference: ClassVar = ["cache"]
    attention_bias: ClassVar = False
    mlp_bias: ClassVar = False

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    rope_parameters: dict | None = None
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    tie_word_embeddings: bool = False
    use_cache: bool = True
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self._require_format_version(FORMAT_VERSION)
        self._check_sizes()
        # These Llama options are fixed here, so a stored value must agree.
        for name in ("head_dim", "num_key_value_heads", "attention_bias", "mlp_bias"):
            given = kwargs.pop(name, None)
            if given not in (None, getattr(self, name)):
                raise ValueError(f"{name} is {getattr(self, name)} in this {self.model_type} model, not {given}.")

        # This names the original's code, which a folder saved from here will not hold.
        kwargs.pop("tokenizer_class", None)
        super().__post_init__(**kwargs)

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def num_key_value_heads(self) -> int:
        return self.num_attention_heads

    @property
    def is_rotary(self) -> bool:
        return True

    def _check_sizes(self) -> None:
        for name in SIZE_FIELDS:
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"hidden_size ({self.hidden_size}) must be a multiple of num_attention_heads "
                f"({self.num_attention_heads})."
            )
        if self.is_rotary and self.head_dim % 2:
            raise ValueError(f"Rotary positions need an even hidden_size / num_attention_heads, not {self.head_dim}.")
        if self.pad_token_id is not None and self.pad_token_id >= self.vocab_size:
            raise ValueError(f"pad_token_id ({self.pad_token_id}) must be below vocab_size ({self.vocab_size}).")
