"""How many tokens a decoder can take in one sequence."""

from torch import nn
from transformers import PreTrainedModel

_CONTEXT_SETTINGS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def context_length(model: PreTrainedModel) -> int | None:
    """None if the model states no limit."""
    config = model.config.get_text_config()
    stated = (getattr(config, name, None) for name in _CONTEXT_SETTINGS)
    context = next((length for length in stated if length is not None and length > 0), None)
    if context is None:
        return None
    for name, module in model.named_modules():
        # RoBERTa's family numbers its positions from one past the padding token's id.
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            return min(context, module.num_embeddings - module.padding_idx - 1)
    return context


def learns_positions(model: PreTrainedModel) -> bool:
    """Whether a table of positions makes the context a hard limit. A rotary model has no such table."""
    if getattr(model.config.get_text_config(), "rope_parameters", None):
        return False
    words = model.get_input_embeddings()
    return any(isinstance(module, nn.Embedding) and module is not words for module in model.modules())
