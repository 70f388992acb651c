"""A causal LM with a value head and a reference, and the three kinds of pass that PPO makes through them."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import DynamicCache, PreTrainedModel
from transformers.generation.utils import ALL_CACHE_NAMES

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.patching import faster_forward, run_inside, swapped
from hf_pretrain.fastpaths.probe import Obstacle, obstacle_to, stop_rescaling
from hf_pretrain.ops.precision import product_dtype
from hf_pretrain.ops.transfers import host_copy, upload
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.layers import (
    agree,
    checkpointing_without_dropout,
    freeze_lower_layers,
    frozen_copy,
    some_tokens,
    trunk_can_be_replayed,
)
from hf_pretrain.trainers.rl.ppo.heads import (
    CentredProduct,
    ValueHead,
    casting_frozen_weights_once,
    low_precision_cache,
)
from hf_pretrain.trainers.rl.rollouts import RolloutBatch


class Step(NamedTuple):
    logits: Tensor
    values: Tensor
    cache: dict[str, Any]  # Under the model's own name for it. Empty if the model keeps none.


class Policy:
    """The model's own forward pass makes every logit, so that any capping, scaling or special head applies.

    Passes take a `wrapper`: the model itself, or the DDP module or DeepSpeed engine around it.
    """

    def __init__(self, model: Any, num_layers_unfrozen: int, seed: int) -> None:
        self.model = model
        has_adapter = hasattr(model, "disable_adapter")
        self.bare: PreTrainedModel = model.get_base_model() if has_adapter else model
        head, generates = self.bare.get_output_embeddings(), hasattr(self.bare, "prepare_inputs_for_generation")
        if head is None or not generates or self.bare.config.is_encoder_decoder:
            raise InputError(f"{self.name} is not a causal LM. Load it with AutoModelForCausalLM.")
        self.vocab_size, width = getattr(head.weight, "ds_shape", head.weight.shape)
        self.value_head = ValueHead(width, seed)
        stop_rescaling(self.bare)

        keywords = inspect.signature(self.bare.forward).parameters
        self._takes_positions = "position_ids" in keywords
        is_current = type(self.bare).forward.__module__.startswith(("transformers.", "hf_pretrain."))
        self._selects_logits = is_current and "logits_to_keep" in keywords  # Older code takes no mask there.
        self._copies_tokens = bool(getattr(self.bare.config, "head_qk_dim", 0))  # RWKV adds these to the head's logits.
        self._mask_is_optional = is_current and self._takes_positions

        self.trunk = None
        if has_adapter and num_layers_unfrozen >= 0:
            notify_once("num_layers_unfrozen is ignored: with an adapter, the adapter is what trains.")
        elif num_layers_unfrozen >= 0:
            self.trunk = freeze_lower_layers(self.bare, num_layers_unfrozen)
        if not any(weight.requires_grad for weight in model.parameters()):
            cure = "Load the adapter with is_trainable=True" if has_adapter else "Leave some layers unfrozen"
            raise InputError(f"None of the policy's weights can train. {cure}.")
        self.reference = None if has_adapter else frozen_copy(self.bare, self.trunk)
        can_run = not hasattr(head.weight, "ds_id")  # A model built in shards waits for its engine.
        if self.trunk and can_run and not trunk_can_be_replayed(self.bare, self.reference, self.trunk, self.vocab_size):
            notify_once(f"{self.name}'s layers share more than hidden states, so the frozen ones run in every pass.")
            self.trunk = self.reference = None
            self.reference = frozen_copy(self.bare, None)
        self._takes_padding: bool | None = None
        self._uses_cache = True

    @property
    def name(self) -> str:
        return type(self.bare).__name__

    @property
    def dtype(self) -> torch.dtype:
        """That of its matmuls, under the autocast that is in force."""
        return product_dtype(self.bare.get_input_embeddings().weight)

    @property
    def is_low_precision(self) -> bool:
        return self.dtype.itemsize < 4

    def takes_padding(self, wrapper: nn.Module, device: torch.device) -> bool:
        """Whether padding on the left changes nothing. Some models disregard the mask, or count positions their way."""
        if self._takes_padding is None:
            with self.sampling([]):
                self._try_shortcuts(wrapper, some_tokens(self.vocab_size, device))
            if not self._takes_padding:
                notify_once(
                    f"Padding changes {self.name}'s logits, so only prompts of one length are sampled together."
                )
        return bool(self._takes_padding)

    def _try_shortcuts(self, wrapper: nn.Module, ids: Tensor) -> None:
        """Keep the cache and padding as far as the logits stay those of a plain pass. The cache matters more."""
        ids = torch.cat([ids, ids.flip(1)])  # Some caches are right only for a single row.
        mask = torch.ones_like(ids)
        self._uses_cache = self._takes_padding = False
        plain = self.step(wrapper, ids, mask, {}).logits

        def check(ids: Tensor, mask: Tensor) -> None:
            cache = self.step(wrapper, ids[:, :-1], mask[:, :-1], {}).cache
            logits = self.step(wrapper, ids, mask, cache).logits
            if plain.isfinite().all() and not agree(logits, plain, self.is_low_precision):
                raise Obstacle("gives other logits")

        config = self.bare.config.get_text_config()
        # Padding shifts the blocks of block-sparse attention, which shows only at greater lengths.
        has_blocks = hasattr(config, "index_block_size") and "indexed_attention" in getattr(config, "layer_types", ())
        # Padded rows come with their positions, without which some caches are wrong. So both are tried together.
        for uses_cache, takes_padding in itertools.product([True, False], [False] if has_blocks else [True, False]):
            self._uses_cache, self._takes_padding = uses_cache, takes_padding
            padding = (6 if takes_padding else 0, 0)
            if obstacle_to(check, F.pad(ids, padding), F.pad(mask, padding)) is None:
                return

    @contextlib.contextmanager
    def sampling(self, trunk_outputs: list[Tensor]) -> Iterator[None]:
        """Around a chunk's calls of `step`, each of which adds to `trunk_outputs` if layers are frozen."""
        self.model.eval()
        recording = self.trunk.recording(self.bare, trunk_outputs) if self.trunk else contextlib.nullcontext()
        with recording, self._accurate_head(self.bare), casting_frozen_weights_once(self.model):
            yield

    def step(
        self, wrapper: nn.Module, input_ids: Tensor, attention_mask: Tensor, cache: dict[str, Any], padded: bool = True
    ) -> Step:
        """What follows each row. A cache holds all of its tokens but the last."""
        inputs = {"attention_mask": attention_mask, "use_cache": self._uses_cache, **cache}
        if self._takes_positions and self._takes_padding is not False:
            inputs["position_ids"] = (attention_mask.cumsum(1) - 1).clamp(min=0)
        gpu_cache = self._gpu_cache(cache) if input_ids.is_cuda else None
        if gpu_cache is not None and self._mask_is_optional and not padded:
            inputs["attention_mask"] = None  # transformers would wait for the device to learn that it is all ones.
        if self._uses_cache:
            inputs = self.bare.prepare_inputs_for_generation(
                input_ids, next_sequence_length=1 if cache else None, is_first_iteration=not cache, **inputs
            )
        else:  # Exactly the pass that training makes. Some models add tokens of their own for generation.
            inputs["input_ids"] = input_ids
        caches: dict[str, Any] = {}

        def work() -> tuple[Tensor, Tensor]:
            output, hidden = self._forward(self.model, self.bare, inputs, None)
            caches.update({name: output[name] for name in ALL_CACHE_NAMES if name in output.keys()})  # noqa: SIM118
            return output.logits.flatten(0, -2), self.value_head(hidden)

        with contextlib.nullcontext() if gpu_cache is None else low_precision_cache(gpu_cache):
            logits, values = run_inside(wrapper, self.model, work)
        return Step(logits, values, caches if self._uses_cache else {})

    def _gpu_cache(self, caches: dict[str, Any]) -> DynamicCache | None:
        """The model's cache, if it is the standard one and SDPA reads it."""
        if self.bare.config._attn_implementation != "sdpa":
            return None
        return next((cache for cache in caches.values() if type(cache) is DynamicCache), None)

    def logprobs_and_values(
        self, wrapper: nn.Module, batch: RolloutBatch, distribution: Distribution
    ) -> tuple[Tensor, Tensor]:
        def work() -> tuple[Tensor, Tensor]:
            with checkpointing_without_dropout(self.bare):
                logprobs, hidden = self._score(self.model, self.bare, batch, distribution)
            return logprobs, self.value_head(hidden)

        with self._lookups_added_to_the_head():  # Outside the pass, in which ZeRO-3 gathers any weight that is named.
            return run_inside(wrapper, self.model, work)

    def reference_logprobs(self, wrapper: nn.Module, batch: RolloutBatch, distribution: Distribution) -> Tensor:
        def work() -> Tensor:
            if self.reference is not None:
                return self._score(self.reference, self.reference, batch, distribution)[0]
            with self.model.disable_adapter():
                return self._score(self.model, self.bare, batch, distribution)[0]

        return run_inside(wrapper, self.model, work)

    def _score(
        self, model: nn.Module, bare: PreTrainedModel, batch: RolloutBatch, distribution: Distribution
    ) -> tuple[Tensor, Tensor]:
        model.eval()  # Dropout would make the ratio differ from 1 before anything is learnt.
        inputs = {"input_ids": batch.input_ids, "attention_mask": torch.ones_like(batch.input_ids), "use_cache": False}
        with contextlib.ExitStack() as context:
            context.enter_context(self._accurate_head(bare))
            if self.trunk and batch.trunk is not None:
                context.enter_context(self.trunk.replaying(bare, batch.trunk.clone()))
            output, hidden = self._forward(model, bare, inputs, batch.predicts)
        return distribution.logprobs(output.logits.flatten(0, -2), batch.targets, batch.places), hidden

    def _forward(
        self, model: nn.Module, bare: PreTrainedModel, inputs: dict[str, Any], wanted: Tensor | None
    ) -> tuple[Any, Tensor]:
        """The output with logits at the `wanted` positions alone, or else the last, and the hidden states there."""
        seen: list[Tensor] = []
        # A model that selects by a mask waits for a GPU in both passes, so there the hook selects by position.
        model_selects = self._selects_logits and (wanted is None or wanted.is_cpu or self._copies_tokens)

        def select(head: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            hidden = arguments[0]
            if not model_selects:
                hidden = hidden[:, -1:] if wanted is None else _select(hidden, wanted)[None]
            seen.append(hidden.flatten(0, -2))
            return hidden, *arguments[1:]

        if model_selects:
            inputs = inputs | {"logits_to_keep": 1 if wanted is None else wanted}
        forward: Callable[..., Any] = model.forward if model is self.model else model  # Its hooks have run already.
        with bare.get_output_embeddings().register_forward_pre_hook(select, prepend=True), faster_forward(bare):
            output = forward(**inputs, return_dict=True)
        return output, seen[0]

    def _lookups_added_to_the_head(self) -> contextlib.AbstractContextManager[None]:
        """A tied table's gradient is the head's plus a few rows. Otherwise those rows get a table of zeros first."""
        table, head = self.bare.get_input_embeddings(), self.bare.get_output_embeddings()
        plain = type(table) is nn.Embedding and type(head) is nn.Linear and not table.scale_grad_by_freq
        if plain and table.weight is head.weight and table.weight.is_cpu and not self.is_low_precision:
            return swapped(table, "sparse", True)
        return contextlib.nullcontext()

    def _accurate_head(self, bare: PreTrainedModel) -> contextlib.AbstractContextManager[None]:
        head = bare.get_output_embeddings()
        if self.is_low_precision and type(head) is nn.Linear and "forward" not in vars(head):
            return swapped(head, "forward", CentredProduct(head))
        return contextlib.nullcontext()


def _select(hidden: Tensor, wanted: Tensor) -> Tensor:
    """`hidden[wanted]` for a mask of (batch, length), without reading from the device."""
    positions = host_copy(wanted).flatten().nonzero().squeeze(1)
    return hidden.flatten(0, 1).index_select(0, upload(positions, hidden.device))
