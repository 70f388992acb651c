"""Sizes and options of Open-Llama."""

from typing import Any, ClassVar

from huggingface_hub.dataclasses import strict

from .configuration_decoder import DecoderConfig


@strict
class OpenLlamaConfig(DecoderConfig):
    """The config of an Open-Llama model. The keys and defaults are those of the original class.

    Args:
        hidden_dropout_prob: Dropout on the output of each MLP.
        attention_dropout_prob: Dropout on the attention weights.
        use_memory_efficient_attention: With False there is no attention dropout, as in the original. It does not
            choose a kernel: `attn_implementation` does.
        use_stable_embedding: Follow the token lookup with a LayerNorm, and start the embedding Xavier-normal.
        shared_input_output_embedding: Use the embedding as the output layer, whatever `tie_word_embeddings` says.
    """

    model_type = "open-llama"
    attribute_map: ClassVar = {"use_memorry_efficient_attention": "use_memory_efficient_attention"}

    vocab_size: int = 100000
    hidden_dropout_prob: float | int = 0.1
    attention_dropout_prob: float | int = 0.1
    use_memory_efficient_attention: bool = True
    use_stable_embedding: bool = True
    shared_input_output_embedding: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        self.attention_dropout_prob = kwargs.pop("attention_dropout", self.attention_dropout_prob)
        for name in ("hidden_dropout_prob", "attention_dropout_prob"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        super().__post_init__(**kwargs)

    @property
    def attention_dropout(self) -> float:
        """The rate in effect, under the name that Llama's attention reads."""
        return float(self.attention_dropout_prob) if self.use_memory_efficient_attention else 0.0
