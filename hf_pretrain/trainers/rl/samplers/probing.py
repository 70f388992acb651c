"""Finds out on a few tokens which of sampling's shortcuts leave a model's logits unchanged."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.internals import attention_name
from hf_pretrain.fastpaths.probe import FallbackNeeded, find_fallback_reason
from hf_pretrain.ops.devices import upload
from hf_pretrain.trainers.rl.samplers.decoders import Decoder, PlainDecoder, Shortcuts
from hf_pretrain.trainers.rl.samplers.forward import SamplingModel
from hf_pretrain.trainers.rl.samplers.graphs import waits_for_gpu
from hf_pretrain.trainers.rl.samplers.preallocated import PreallocatedDecoder

_TEXTS = ((5, 3, 7, 4), (4, 7, 3, 5))  # Two rows, since some caches are correct only for one.
_LONGER = (6, 2, 5, 3, 7, 4, 2, 6, 3, 5)  # A third row, beside which those two get padding.


def find_shortcuts(model: SamplingModel) -> Shortcuts:
    """Try the shortcuts, and give a notice for each that the model cannot take. The cache has priority."""
    trial = _Trial(model)
    # Padded rows come with their positions, without which some caches are wrong. So both are tried together.
    choices = itertools.starmap(Shortcuts, itertools.product([True, False], repeat=2))
    found = next((each for each in choices if find_fallback_reason(trial.check, each) is None), Shortcuts())
    if not found.padding:
        notify_once(f"Padding affects {model.name}, so only prompts of one length are sampled together.")
    if not (found.cache and trial.caches):
        notify_once(f"{model.name} keeps no cache that works, so sampling rereads the text at every token.")
        return Shortcuts(padding=found.padding, selecting_rows=True)

    is_recurrent = all(isinstance(cache, Cache) and all(cache.is_linear) for cache in trial.caches)
    found = dataclasses.replace(found, selecting_rows=True)
    if not is_recurrent:  # A recurrent state does not grow, so there is nothing to preallocate.
        for preallocated in _preallocated_choices(model, found):
            if (reason := find_fallback_reason(trial.check, preallocated)) is None:
                return preallocated
        notify_once(f"Sampling uses no preallocated cache, which is slower: {model.name} {reason}.")
    if find_fallback_reason(trial.check, found) is None:
        return found
    notify_once(f"The rows of {model.name}'s cache cannot be copied, so sampling reads a prompt once for each sample.")
    return dataclasses.replace(found, selecting_rows=False)


def _preallocated_choices(model: SamplingModel, found: Shortcuts) -> Iterator[Shortcuts]:
    """Yield the ways to use a preallocated cache, best first."""
    preallocated, attention = dataclasses.replace(found, preallocation=True), attention_name(model.base.config)
    if attention != "eager":  # A model's own eager attention may have sinks or a cap.
        # On a GPU, or in low precision, one call of SDPA is better than two that share the prompts.
        sharing = [True, False] if model.device.type == "cpu" and not model.is_low_precision else [False]
        for blocks, shares in itertools.product([True, False] if model.llama_blocks else [False], sharing):
            yield dataclasses.replace(preallocated, own_attention=True, llama_blocks=blocks, sharing_prompts=shares)
    if attention in ("eager", "sdpa"):  # These take the step's mask.
        yield preallocated


def steps_wait_for_gpu(model: SamplingModel, shortcuts: Shortcuts) -> bool:
    """Whether a step with a preallocated cache reads from the device, as a loop over experts or dynamic RoPE does."""
    prefilled = PlainDecoder(model, shortcuts)
    tokens = prefilled.prefill(_in_vocabulary(model, _TEXTS)).logits.argmax(1)
    decoder = PreallocatedDecoder(model, prefilled, range(len(tokens)), steps=2)
    with decoder.decoding():
        decoder.advance(tokens)  # The first may set something up.
        return waits_for_gpu(lambda: decoder.advance(tokens))


class _Trial:
    """Compares the logits after `_TEXTS` with those of a pass that takes no shortcut."""

    def __init__(self, model: SamplingModel) -> None:
        self._model = model
        self._expected = PlainDecoder(model, Shortcuts()).prefill(_in_vocabulary(model, _TEXTS)).logits
        self.caches: list[Any] = []  # The model's own, in the latest check.

    def check(self, shortcuts: Shortcuts) -> None:
        """Raise `FallbackNeeded` if the shortcuts change the logits."""
        model = self._model
        _check_known_limits(model, shortcuts)
        texts = _in_vocabulary(model, (*_TEXTS, _LONGER) if shortcuts.padding else _TEXTS)
        rows = [1, 0, 1, 0] if shortcuts.selecting_rows else list(range(len(texts)))
        plain = PlainDecoder(model, shortcuts)
        plain.prefill([text[:-2] for text in texts])
        self.caches = list(plain.caches.values())
        decoder: Decoder = plain
        if shortcuts.preallocation:
            decoder = PreallocatedDecoder(model, plain, rows, steps=2, share_prompts=shortcuts.sharing_prompts)
        elif shortcuts.selecting_rows:
            plain.select(rows)
        with decoder.decoding():
            for tokens in upload(torch.tensor([texts[row][-2:] for row in rows]).T, model.device):
                logits = decoder.advance(tokens).logits
        expected = torch.stack([self._expected[row] for row in rows[:2]])
        if expected.isfinite().all() and not _logits_agree(logits[:2], expected, model.is_low_precision):
            raise FallbackNeeded("gives other logits with one")


def _check_known_limits(model: SamplingModel, shortcuts: Shortcuts) -> None:
    """Raise `FallbackNeeded` if the shortcuts would change the logits only in a text that is longer than the trial."""
    config = model.base.config.get_text_config()
    has_blocks = hasattr(config, "index_block_size") and "indexed_attention" in getattr(config, "layer_types", ())
    if shortcuts.padding and has_blocks:
        raise FallbackNeeded("has block-sparse attention, whose blocks padding would shift")
    if shortcuts.preallocation:
        # Other attention may take the last key for the query's own, as GPT-Neo's does.
        if not model.base.is_backend_compatible():
            raise FallbackNeeded("does not support transformers' attention back ends")
        if getattr(config, "keep_window_size", None):  # Doge. Unused columns would change which keys win.
            raise FallbackNeeded("keeps its best keys, and breaks ties by the cache's length")


def _in_vocabulary(model: SamplingModel, texts: tuple[tuple[int, ...], ...]) -> list[list[int]]:
    return [[token % model.vocab_size for token in text] for text in texts]


def _logits_agree(logits: Tensor, expected: Tensor, low_precision: bool) -> bool:
    """Whether two sets of logits are equal up to rounding, and up to a constant in each row."""
    logits, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (logits, expected))
    return bool((logits - expected).norm() <= (0.1 if low_precision else 0.005) * expected.norm())
