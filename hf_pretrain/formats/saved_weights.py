"""Copies the weights in a saved folder into a model that already exists.

`save_pretrained` writes many model types under other names or layouts than they have in memory, such as one tensor
for each expert. transformers' own conversions undo that here, one weight at a time and in host memory.
"""

import copy
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel, utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from hf_pretrain.distributed.shards import full_shape, loads_in_shards
from hf_pretrain.errors import InputError
from hf_pretrain.files.writing import read_json_object
from hf_pretrain.formats.reading import explained, require_fit

OTHER_MODEL = "Build the model as it was when this was saved."
_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"\.position_ids$")  # Earlier versions of transformers saved these.


class Misfit(NamedTuple):
    """How saved weights differ from a model's, under the model's names. These are `require_fit`'s arguments."""

    missing: list[str]
    unexpected: list[str]
    misshapen: list[tuple[str, torch.Size, torch.Size]]


def weight_files(folder: Path) -> list[Path]:
    """Return the files that hold a full model's weights, or an empty list if the folder has none."""
    for single in (utils.SAFE_WEIGHTS_NAME, utils.WEIGHTS_NAME):
        index = f"{single}.index.json"
        if (folder / single).is_file():
            return [folder / single]
        if (folder / index).is_file():
            with explained(f"{folder}: cannot read {index}"):
                shards = read_json_object(folder / index)["weight_map"].values()
            return [folder / name for name in sorted(set(shards))]
    return []


@torch.no_grad()
def restore_weights(model: nn.Module, folder: Path, optional: Collection[str] = ()) -> None:
    """Overwrite every weight of the model in place, so that optimizers, ties, hooks and devices stay as they are.

    Args:
        optional: Names in the model's state dict that the folder need not hold.

    Raises:
        InputError: A weight is missing, left over or of another shape, which is checked before any is copied.
    """
    conversions, misfit = _best_conversions(model, folder, optional)
    require_fit(folder, **misfit._asdict(), cure=OTHER_MODEL)
    weights = model.state_dict(keep_vars=True)
    first_names: dict[int, str] = {}  # A tied weight is copied under its first name, and compared under the others.
    for name, value in _converted(model, _read(folder, "cpu"), conversions):
        if name not in weights:  # An obsolete buffer.
            continue
        weight = weights[name]
        if isinstance(weight, DTensor):
            value = distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
        first = first_names.setdefault(id(weight), name)
        if first == name:
            weight.copy_(value)
        elif not torch.equal(weight, value.to(weight)):
            raise InputError(f"{folder}: has different values for {first} and {name}, which are tied. {OTHER_MODEL}")


def find_misfit(model: nn.Module, folder: Path, optional: Collection[str] = ()) -> Misfit:
    """Compare a folder's weights with a model's, which may be sharded. Only names and shapes are read."""
    return _best_conversions(model, folder, optional)[1]


def complete_loading_report(report: dict[str, Any], model: PreTrainedModel, name: str) -> None:
    """Add the unexpected and mismatched keys to `from_pretrained`'s report, which omits them in a sharded load."""
    if not loads_in_shards() or hasattr(model, "peft_config"):
        return
    folder = Path(str(utils.cached_file(name, utils.CONFIG_NAME))).parent
    if weight_files(folder):
        _, report["unexpected_keys"], report["mismatched_keys"] = find_misfit(model, folder)


def not_restored(weights: dict[str, Any], restored: Iterable[str]) -> list[str]:
    """Return the names in `weights` whose tensor was not restored. A tied weight counts under any of its names."""
    done = {id(weights[name]) for name in restored if name in weights}
    return [name for name, weight in weights.items() if id(weight) not in done]


def _best_conversions(model: nn.Module, folder: Path, optional: Collection[str]) -> tuple[list[Any], Misfit]:
    """Choose the conversions that make the saved weights fit the model, and return them with what still differs."""
    saved = _read(folder, "meta")
    usual = get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else []
    misfit = _compare(model, folder, saved, usual, optional)
    # A model that was loaded with a `key_mapping` is saved under the names that it came with.
    own = getattr(model, "_weight_conversions", None)
    if any(misfit) and own:
        own_misfit = _compare(model, folder, saved, own, optional)
        if not any(own_misfit):
            return own, own_misfit
    return usual, misfit


def _compare(
    model: nn.Module, folder: Path, saved: dict[str, Tensor], conversions: list[Any], optional: Collection[str]
) -> Misfit:
    """Compare the names and shapes of the converted tensors with those of the model's weights."""
    weights = model.state_dict(keep_vars=True)
    with explained(f"{folder}: its weights cannot be put together for {type(model).__name__}"):
        shapes = {name: value.shape for name, value in _converted(model, saved, conversions)}
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    obsolete = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()), *_OLD_BUFFERS]
    return Misfit(
        missing=[name for name in not_restored(weights, shapes) if name not in optional and name not in never_saved],
        unexpected=[
            name for name in shapes if name not in weights and not any(re.search(old, name) for old in obsolete)
        ],
        misshapen=[
            (name, shape, full_shape(weights[name]))
            for name, shape in shapes.items()
            if name in weights and shape != full_shape(weights[name])
        ],
    )


def _read(folder: Path, device: str) -> dict[str, Tensor]:
    """Open the folder's tensors. The files are memory-mapped, so a tensor takes no memory until it is used."""
    files = weight_files(folder)
    if not files:
        raise InputError(f"{folder}: has no {utils.SAFE_WEIGHTS_NAME}, so it holds no full model. {OTHER_MODEL}")
    tensors: dict[str, Tensor] = {}
    for file in files:
        with explained(f"{file}: cannot read the weights"):
            tensors |= load_state_dict(file, map_location=device)
    return tensors


def _converted(model: Any, saved: dict[str, Tensor], conversions: list[Any]) -> Iterator[tuple[str, Tensor]]:
    """Yield the saved tensors under the model's names and in its layouts. An unknown one keeps its saved name."""
    conversions = copy.deepcopy(conversions)  # They keep state as they match.
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    weights, prefix = model.state_dict(), getattr(model, "base_model_prefix", None)

    pending: dict[str, WeightConverter] = {}  # Each collects the saved tensors that make up one weight.
    for key in sorted(saved, key=dot_natural_key):  # Experts are stacked in this order.
        name, pattern = rename_source_key(key, renamings, converters, prefix, weights)
        if name not in weights:
            yield key, saved[key]
        elif pattern is None:
            yield name, saved[key]
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, saved[key])
    for first_name, converter in pending.items():
        for name, value in converter.convert(first_name, model=model, config=model.config).items():
            yield name, value[0] if isinstance(value, list) else value
