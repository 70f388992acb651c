"""Reads and writes the original RWKV-7 checkpoint: a `.pth` of named tensors, whose shapes give every size."""

import functools
import re
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.formats.families import ModelAndTokenizer
from hf_pretrain.formats.reading import require_shapes, save_tensors
from hf_pretrain.formats.tokenizers import load_tokenizer
from hf_pretrain.models.configuration_rwkv7 import GROUP_NORM_EPS, Rwkv7Config
from hf_pretrain.models.modeling_rwkv7 import Rwkv7ForCausalLM
from hf_pretrain.models.tokenization_world import VOCABULARY_NAME, WorldTokenizer

# Applied in order to one of our names.
_RENAMINGS = {
    r"^model\.": "", "^embeddings": "emb", "^layers": "blocks", r"^norm\b": "ln_out", "^lm_head": "head",
    "pre_norm": "ln0", "attn_norm": "ln1", "ffn_norm": "ln2", r"\battn\b": "att", "g_norm": "ln_x",
    "r_proj": "receptance", "k_proj": "key", "v_proj": "value", "o_proj": "output",
    r"_lora\.lora\.2\.bias": "0", r"_lora\.lora\.0\.weight": "1", r"_lora\.lora\.2\.weight": "2",
}  # fmt: skip
_FACTOR, _VECTOR = re.compile(r"att\.[wavg][12]$"), re.compile(r"att\.([wav]0|k_[ka])$|ffn\.x_k$")
_UNUSED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
_RANK_SOURCES = {"decay_low_rank_dim": "w1", "a_low_rank_dim": "a1", "gate_low_rank_dim": "g1"}
# A tensor that marks each of RWKV's other versions. Later ones keep the marks of earlier ones, so they come first.
_OTHER_VERSIONS = {
    r"\.qkv\.": "RWKV-7b", r"\.s_emb": "RWKV-7a (DeepEmbed)", r"\.time_maa_": "RWKV-6", r"\.att\.ln_x\.": "RWKV-5",
}  # fmt: skip
_FIXED = {"norm_eps": 1e-5, "group_norm_eps": GROUP_NORM_EPS}
CURE = "Give a checkpoint of RWKV-7 (x070), as its trainer wrote it."


def original_key(key: str) -> str:
    """Return the original code's name for one of our weights."""
    for pattern, replacement in _RENAMINGS.items():
        key = re.sub(pattern, replacement, key)
    return key


def original_tensors(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return views of our weights, or of their gradients, with the original's names and shapes."""
    tensors = {original_key(key): weight for key, weight in weights.items()}
    return {
        key: tensor.T if _FACTOR.search(key) else tensor.view(1, 1, -1) if _VECTOR.search(key) else tensor
        for key, tensor in tensors.items()
    }


def without_wrappers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the prefix that the original trainer's wrapper around the model leaves on the names."""
    return {key.removeprefix("_forward_module."): tensor for key, tensor in tensors.items()}


def is_rwkv7(tensors: dict[str, Tensor]) -> bool:
    """Return whether a file is of an RWKV with matrix states. `read_rwkv7` names those that it does not read."""
    return any(re.search(r"\.att\.(r_k|ln_x\.weight|time_state)$", key) for key in tensors)


def read_rwkv7(path: Path, tensors: dict[str, Tensor], dtype: torch.dtype | None) -> ModelAndTokenizer:
    """Build a model from a file's tensors. With no `dtype`, use the narrowest that holds every weight exactly."""
    renamed = without_wrappers(tensors)
    tensors.clear()  # So that each is freed once it is copied.
    tensors = renamed
    _refuse_other_kinds(path, tensors)
    config = _config_from_shapes(path, tensors)
    for key in _UNUSED:
        tensors.pop(key, None)
    with torch.device("meta"):
        model = Rwkv7ForCausalLM(config)
    outline = model.state_dict()
    require_shapes(path, tensors, original_tensors(outline), CURE)

    config.dtype = dtype or functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors.values()})
    weights = {key: torch.empty(weight.shape, dtype=config.dtype) for key, weight in outline.items()}
    for key, view in original_tensors(weights).items():
        view.copy_(tensors.pop(key))
    model.load_state_dict(weights, assign=True)
    notify_once(f"{path} does not record its context length. Taking it to be {config.context_length}.")
    return model.eval(), _adopt_vocabulary_beside(path, model)


def write_pth(model: Rwkv7ForCausalLM, tokenizer: PreTrainedTokenizerBase | None, path: Path) -> None:
    """Write the weights under their original names, and a World tokenizer's vocabulary beside them."""
    tensors = {key: tensor.contiguous() for key, tensor in original_tensors(model.state_dict()).items()}
    # The original never uses these in its first layer, but it loads strictly.
    width, rank = model.config.hidden_size, model.config.v_low_rank_dim
    assert rank is not None
    for key, shape in zip(_UNUSED, [(1, 1, width), (width, rank), (rank, width)], strict=True):
        tensors[key] = torch.zeros(shape, dtype=model.dtype)
    if isinstance(tokenizer, WorldTokenizer):
        tokenizer.save_vocabulary(str(path.parent))
    elif tokenizer is not None:
        notify_once("Only the World vocabulary goes beside a .pth, so this tokenizer is not written. Keep its files.")
    if model.config.has_start_states:
        notify_once("The tuned states are written as time_state, which the original's trainer and demos do not read.")
    save_tensors(tensors, path)


def why_not_pth(config: Rwkv7Config, tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    """Return why the original code would compute something else, or None if it would not."""
    for name, value in _FIXED.items():
        if abs(getattr(config, name) / value - 1) > 1e-6:
            return f"the original code fixes {name} at {value}, and this model has {getattr(config, name):g}"
    return None


def write_states(model: Rwkv7ForCausalLM, tokenizer: PreTrainedTokenizerBase | None, path: Path) -> None:
    """Write the tuned start states alone."""
    tensors = original_tensors(model.state_dict())
    save_tensors({key: x.to("cpu", copy=True) for key, x in tensors.items() if key.endswith(".time_state")}, path)


def why_not_states(config: Rwkv7Config, tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    return None if config.has_start_states else "it has no tuned states"


def _adopt_vocabulary_beside(path: Path, model: Rwkv7ForCausalLM) -> PreTrainedTokenizerBase | None:
    """Return the World tokenizer if its file is next to the `.pth` and fits, and give the model its special ids."""
    vocabulary = path.with_name(VOCABULARY_NAME)
    if not vocabulary.exists():
        notify_once(f"{path} has no {VOCABULARY_NAME} beside it, so the model comes without a tokenizer.")
        return None
    tokenizer = load_tokenizer(str(vocabulary))
    if tokenizer.vocab_size > model.config.vocab_size:
        notify_once(f"{path} has too few embeddings for the {VOCABULARY_NAME} beside it, so it has no tokenizer.")
        return None
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    model.config.update(ids)
    model.generation_config.update(**ids)
    return tokenizer


def _refuse_other_kinds(path: Path, tensors: dict[str, Tensor]) -> None:
    if all(key.endswith(".time_state") for key in tensors):
        raise InputError(
            f"{path}: holds only tuned states. Give their model, and add them with --states or load_states."
        )
    is_seventh = any(key.endswith((".att.r_k", ".att.k_k")) for key in tensors)
    for mark, version in _OTHER_VERSIONS.items():
        if is_seventh == version.startswith("RWKV-7") and any(re.search(mark, key) for key in tensors):
            raise InputError(f"{path}: is a checkpoint of {version}, which is not supported. RWKV-4 and RWKV-7 are.")


def _config_from_shapes(path: Path, tensors: dict[str, Tensor]) -> Rwkv7Config:
    def shape(key: str) -> torch.Size:
        if key not in tensors or tensors[key].ndim != 2 or not tensors[key].numel():
            raise InputError(f"{path}: lacks the matrix {key}. {CURE}")
        return tensors[key].shape

    (vocab_size, width), (heads, head_dim) = shape("emb.weight"), shape("blocks.0.att.r_k")
    if heads * head_dim != width:
        raise InputError(f"{path}: has {counted(heads, 'head')} of {head_dim} channels, but a width of {width}. {CURE}")
    layers = len({key.split(".")[1] for key in tensors if key.startswith("blocks.")})
    ranks = {name: shape(f"blocks.0.att.{factor}")[1] for name, factor in _RANK_SOURCES.items()}
    if layers > 1 or _UNUSED[1] in tensors:
        ranks["v_low_rank_dim"] = shape(f"blocks.{min(layers - 1, 1)}.att.v1")[1]
    return Rwkv7Config(
        vocab_size=vocab_size,
        hidden_size=width,
        num_hidden_layers=layers,
        head_dim=head_dim,
        intermediate_size=shape("blocks.0.ffn.key.weight")[0],
        has_start_states=any(key.endswith(".time_state") for key in tensors),
        **ranks,
    )
