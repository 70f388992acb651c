"""What training and sampling both need to know about a causal LM."""

import inspect
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_pretrain.distributed.shards import full_shape
from hf_pretrain.distributed.wrappers import without_peft_wrapper
from hf_pretrain.errors import InputError
from hf_pretrain.ops.devices import matmul_dtype


class LanguageModel:
    """A causal LM with its sizes, its precision and what its forward pass accepts. Subclasses make the passes.

    Args:
        model: A causal LM, or a peft model around one. `base` is the causal LM in either case.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.base: PreTrainedModel = without_peft_wrapper(model)
        self.name = type(self.base).__name__
        head, generates = self.base.get_output_embeddings(), hasattr(self.base, "prepare_inputs_for_generation")
        if head is None or not generates or self.base.config.is_encoder_decoder:
            raise InputError(f"{self.name} is not a causal LM. Load it with AutoModelForCausalLM.")
        self.vocab_size, self.hidden_size = full_shape(head.weight)

        keywords = inspect.signature(self.base.forward).parameters
        self.takes_positions = "position_ids" in keywords
        # Remote code may be old, and then needs an attention mask and takes no tensor as `logits_to_keep`.
        self.is_maintained = type(self.base).forward.__module__.startswith(("transformers.", "hf_pretrain."))
        self.selects_logits = self.is_maintained and "logits_to_keep" in keywords

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the model's matmuls under the current autocast."""
        return matmul_dtype(self.base.get_input_embeddings().weight)

    @property
    def is_low_precision(self) -> bool:
        return self.dtype.itemsize < 4
