"""Fast, resumable pretraining on the Hugging Face Trainer. Importing it registers its models with the Auto classes."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from hf_pretrain import _moved, formats  # noqa: F401  They install the old paths, and register the model families.
from hf_pretrain.errors import InputError, TrainingDiverged, TrainingInterrupted
from hf_pretrain.files import count_options, reading_options, register_files  # noqa: F401  --help needs the options.
from hf_pretrain.models.configuration_baichuan import BaichuanConfig
from hf_pretrain.models.configuration_open_llama import OpenLlamaConfig
from hf_pretrain.models.configuration_rwkv4 import Rwkv4Config
from hf_pretrain.models.configuration_rwkv7 import Rwkv7Config
from hf_pretrain.models.modeling_baichuan import BaichuanForCausalLM, BaichuanModel
from hf_pretrain.models.modeling_open_llama import OpenLlamaForCausalLM, OpenLlamaModel
from hf_pretrain.models.modeling_rwkv4 import Rwkv4ForCausalLM, Rwkv4Model
from hf_pretrain.models.modeling_rwkv7 import Rwkv7ForCausalLM, Rwkv7Model
from hf_pretrain.models.tokenization_char import CharTokenizer
from hf_pretrain.models.tokenization_sentencepiece import SentencePieceTokenizer
from hf_pretrain.models.tokenization_world import WorldTokenizer

__version__ = "0.1.0"
__all__ = [
    "BaichuanConfig", "BaichuanForCausalLM", "BaichuanModel", "CausalLMTrainer", "CellClassifierTrainer",
    "CharTokenizer", "GRPOConfig", "GRPOTrainer", "GeneClassifierTrainer", "GeneformerPretrainer", "GeneformerTrainer",
    "InputError", "LengthGroupedSampler", "MuonConfig", "OpenLlamaConfig", "OpenLlamaForCausalLM", "OpenLlamaModel",
    "PPOConfig", "PPOTrainer", "PackingCollator", "Rwkv4Config", "Rwkv4ForCausalLM", "Rwkv4Model", "Rwkv7Config",
    "Rwkv7ForCausalLM", "Rwkv7Model", "SentencePieceTokenizer", "TrainingDiverged", "TrainingInterrupted",
    "WorldTokenizer", "classifier_reward", "training_arguments",
]  # fmt: skip

register_files("hf_pretrain.trainers.rl.ppo:FILES")
register_files("hf_pretrain.trainers.rl.grpo:FILES")

# In a checkout, recipes/ and ds_configs/ are next to the package. Once installed, they are inside it.
_checkout = Path(__file__).parents[1]
if (_checkout / "setup.cfg").is_file():
    __path__.append(str(_checkout))

# Loaded on first use, because Trainer brings in much that using a model does not need.
_LAZY_EXPORTS = {
    "CausalLMTrainer": "hf_pretrain.trainers.causal_lm",
    "CellClassifierTrainer": "hf_pretrain.trainers.cells.classifier",
    "GeneClassifierTrainer": "hf_pretrain.trainers.cells.gene_classifier",
    "GeneformerPretrainer": "hf_pretrain.trainers.cells.pretraining",
    "GeneformerTrainer": "hf_pretrain.trainers.cells.pretraining",
    "LengthGroupedSampler": "hf_pretrain.data.cells.rows",
    "MuonConfig": "hf_pretrain.optim.muon",
    "GRPOConfig": "hf_pretrain.trainers.rl.grpo.config",
    "GRPOTrainer": "hf_pretrain.trainers.rl.grpo.trainer",
    "PPOConfig": "hf_pretrain.trainers.rl.ppo.config",
    "PPOTrainer": "hf_pretrain.trainers.rl.ppo.trainer",
    "PackingCollator": "hf_pretrain.data.text.packing",
    "classifier_reward": "hf_pretrain.trainers.rl.rewards",
    "training_arguments": "hf_pretrain.runs.legacy.training_arguments",
}

if TYPE_CHECKING:
    from hf_pretrain.data.cells.rows import LengthGroupedSampler
    from hf_pretrain.data.text.packing import PackingCollator
    from hf_pretrain.optim.muon import MuonConfig
    from hf_pretrain.runs.legacy.training_arguments import training_arguments
    from hf_pretrain.trainers.causal_lm import CausalLMTrainer
    from hf_pretrain.trainers.cells.classifier import CellClassifierTrainer
    from hf_pretrain.trainers.cells.gene_classifier import GeneClassifierTrainer
    from hf_pretrain.trainers.cells.pretraining import GeneformerPretrainer, GeneformerTrainer
    from hf_pretrain.trainers.rl.grpo.config import GRPOConfig
    from hf_pretrain.trainers.rl.grpo.trainer import GRPOTrainer
    from hf_pretrain.trainers.rl.ppo.config import PPOConfig
    from hf_pretrain.trainers.rl.ppo.trainer import PPOTrainer
    from hf_pretrain.trainers.rl.rewards import classifier_reward
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_EXPORTS})
