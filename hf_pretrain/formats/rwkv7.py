"""The RWKV-7 family. Its folders have flash-linear-attention's layout, and `rwkv7_pth` has the original's."""

from typing import Any

from torch import Tensor
from transformers import CONFIG_MAPPING
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Chunk, WeightConverter, WeightRenaming

from hf_pretrain.formats import rwkv7_pth
from hf_pretrain.formats.families import Exporter, ModelFamily, PthReader, register_family
from hf_pretrain.models.configuration_rwkv7 import Rwkv7Config
from hf_pretrain.models.modeling_rwkv7 import Rwkv7ForCausalLM, Rwkv7Model
from hf_pretrain.models.tokenization_world import WorldTokenizer

_WORLD_ROWS, _CHARACTERS = 65536, 256  # Typical vocabularies of large and of small models.


class _ConfigRegistry(dict[str, Any]):
    """AutoConfig's registered classes, in which fla cannot take over RWKV-7.

    Importing any part of fla, as `wkv7` does on a GPU, registers its model type over ours. Its model needs a GPU and
    has no document resets. Its classes still work by name, and the Auto classes still build them from its config.
    """

    def __setitem__(self, model_type: str, config_class: Any) -> None:
        if model_type != Rwkv7Config.model_type or not config_class.__module__.startswith("fla."):
            super().__setitem__(model_type, config_class)


class _Rows(Chunk):
    """Splits a matrix into its rows, each (1, 1, columns)."""

    def convert(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return {name: row[None] for name, row in super().convert(*args, **kwargs).items()}


class _OnlyOnLoading(WeightConverter):
    """A conversion that `save_pretrained` does not undo."""

    def reverse_transform(self) -> WeightRenaming:
        return WeightRenaming(self.source_patterns, self.source_patterns)


# Until April 2025, fla stored a layer's six mixes as one matrix.
_STACKED_MIXES = _OnlyOnLoading("attn.x_x", [f"attn.x_{name}" for name in "rwkvag"], [_Rows()])
register_checkpoint_conversion_mapping(Rwkv7Model.__name__, [_STACKED_MIXES], overwrite=True)
CONFIG_MAPPING._extra_content = _ConfigRegistry(CONFIG_MAPPING._extra_content)
register_family(
    ModelFamily(
        config_class=Rwkv7Config,
        causal_lm_class=Rwkv7ForCausalLM,
        base_model_class=Rwkv7Model,
        tokenizer_class=WorldTokenizer,
        tokenizer_aliases=["RwkvTokenizer"],
        pth_reader=PthReader(rwkv7_pth.is_rwkv7, rwkv7_pth.read_rwkv7),
        exporters={
            "pth": Exporter(rwkv7_pth.write_pth, rwkv7_pth.why_not_pth),
            "states": Exporter(rwkv7_pth.write_states, rwkv7_pth.why_not_states),
        },
        uses_every_weight=True,
        takes_weight_decay=lambda name: name.endswith(".weight") and "_lora.lora." not in name,
        rate_factor=lambda name: 2 if name.endswith("w_lora.lora.2.bias") else 1,  # The original's w0.
        recipe="pretrain_rwkv7",
        guess_vocab_size=lambda settings: _WORLD_ROWS if settings["hidden_size"] > 512 else _CHARACTERS,
        activation_factor=1.4,
    )
)
