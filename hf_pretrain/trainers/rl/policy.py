"""The model that is trained, and its forward passes for training and for the reference."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel
from transformers.activations import NewGELUActivation

from hf_pretrain.distributed.shards import has_sharded_layers, is_sharded
from hf_pretrain.distributed.wrappers import is_peft_wrapper
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.fused_loss import LogitTransform, check_fused_loss
from hf_pretrain.fastpaths.internals import stop_rescaling
from hf_pretrain.fastpaths.patching import faster_forward, run_inside, swapped
from hf_pretrain.fastpaths.probe import Probe, attempt
from hf_pretrain.ops.devices import host_copy, true_positions
from hf_pretrain.trainers.rl import output_layer
from hf_pretrain.trainers.rl.adapter_reference import AdapterReference
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.language_model import LanguageModel
from hf_pretrain.trainers.rl.layouts import Call, PaddedRows, choose_layout, in_order
from hf_pretrain.trainers.rl.precision import accurate_head
from hf_pretrain.trainers.rl.reference import freeze_lower_layers, frozen_copy, trunk_can_be_replayed
from hf_pretrain.trainers.rl.rollouts import RolloutBatch


class Policy(LanguageModel):
    """A causal LM together with its value head and its reference model, both of which are optional.

    All logits come from the model's own forward pass, so that any capping, scaling or special output layer applies.
    Each pass takes a `wrapper`, which is the model itself or the engine's module around it.

    Args:
        num_layers_unfrozen: Train only this many top layers, or the full model if it is -1.
        make_value_head: Given the hidden size, builds a module from hidden states (rows, hidden) to values (rows,).
        needs_reference: Whether there is a KL term. Without one, no reference is built.
        adapter_is_new: Whether the model's adapter was made for this run. One that was not is its own reference.
    """

    def __init__(
        self,
        model: Any,
        num_layers_unfrozen: int = -1,
        make_value_head: Callable[[int], nn.Module] | None = None,
        *,
        needs_reference: bool = True,
        adapter_is_new: bool = False,
    ) -> None:
        super().__init__(model)
        self.has_reference, has_adapter = needs_reference, is_peft_wrapper(model)
        self.value_head = make_value_head(self.hidden_size) if make_value_head else None
        stop_rescaling(self.base)
        # With this setting, the model adds scores for copying earlier tokens to the output layer's logits.
        self._copies_tokens = bool(getattr(self.base.config, "head_qk_dim", 0))

        self.trunk = None
        if has_adapter and num_layers_unfrozen >= 0:
            notify_once("num_layers_unfrozen is ignored: with an adapter, the adapter is what trains.")
        elif num_layers_unfrozen >= 0:
            self.trunk = freeze_lower_layers(self.base, num_layers_unfrozen)
        if not any(weight.requires_grad for weight in model.parameters()):
            cure = "Leave some layers unfrozen"
            if hasattr(model, "peft_config"):  # Also where transformers has loaded the adapter, without a wrapper.
                cure = "Load the adapter with PeftModel.from_pretrained(..., is_trainable=True)"
            raise InputError(f"None of the policy's weights can train. {cure}.")
        can_run = not is_sharded(self.base.get_output_embeddings().weight)  # Not until its engine has started.
        if self.trunk and can_run and not trunk_can_be_replayed(self.base, self.trunk, self.vocab_size):
            notify_once(f"{self.name}'s layers share more than hidden states, so the frozen ones run in every pass.")
            self.trunk = None
        self.reference = frozen_copy(self.base, self.trunk) if needs_reference and not has_adapter else None
        self.adapter_reference = AdapterReference(model, adapter_is_new) if needs_reference and has_adapter else None
        self._layout = PaddedRows()  # As the two below, until `probe_passes` has run.
        self._transform: LogitTransform | None = None
        self._holds_logits_because: str | None = None

    @property
    def shares_prompts(self) -> bool:
        """Whether the training and reference passes are sure to run each distinct prompt of a batch once."""
        return self._layout.always_shares(self.base)

    def probe_passes(self, probe: Probe, prompts_repeat: bool) -> None:
        """Turn on the faster passes that are exact for the model. Call it under `probe.conditions()`.

        Args:
            prompts_repeat: Whether each prompt has several responses.
        """
        self._layout = choose_layout(probe, prompts_repeat)
        if self.vocab_size >= output_layer.LARGE_VOCABULARY and not self._copies_tokens:
            # Otherwise GPT-2 warns of an unknown `loss_type`, which reads as if it were about GRPO's.
            with swapped(self.base, "loss_type", getattr(self.base, "loss_type", None) or "ForCausalLM"):
                self._transform, self._holds_logits_because = attempt(check_fused_loss, probe)

    def logprobs_and_values(
        self, wrapper: nn.Module, batch: RolloutBatch, distribution: Distribution
    ) -> tuple[Tensor, Any]:
        """Return each response token's log-probability and value, both (tokens,). Without a critic, values are None."""

        def work() -> tuple[Tensor, Tensor | None]:
            logprobs, hidden = self._logprobs(self.model, self.base, batch, distribution)
            return logprobs, None if self.value_head is None else self.value_head(hidden)

        with self._sparse_tied_embeddings():  # Inside the pass, looking at a sharded weight would gather it.
            return run_inside(wrapper, self.model, work)

    def reference_logprobs(self, wrapper: nn.Module, batch: RolloutBatch, distribution: Distribution) -> Tensor:
        """Return the reference's log-probability for each response token, (tokens,)."""

        def work() -> Tensor:
            if self.adapter_reference is not None:
                with self.adapter_reference.in_place_of(self.model, batch.input_ids.device):
                    return self._logprobs(self.model, self.base, batch, distribution)[0]
            assert self.reference is not None
            return self._logprobs(self.reference, self.reference, batch, distribution)[0]

        return run_inside(wrapper, self.model, work)

    def _logprobs(
        self, model: nn.Module, base: PreTrainedModel, batch: RolloutBatch, distribution: Distribution
    ) -> tuple[Tensor, Tensor]:
        """Return the response tokens' log-probabilities (tokens,) and last hidden states (tokens, hidden)."""
        model.eval()  # Dropout would make the ratio differ from 1 before anything is learned.

        def run(call: Call) -> tuple[Any, Tensor]:
            with contextlib.ExitStack() as context:
                context.enter_context(accurate_head(base))
                context.enter_context(call.setting())
                context.enter_context(_fused_gelu(base))
                context.enter_context(_checkpointing_in_eval_mode(base, call.setting))
                if self.trunk and call.trunk is not None:
                    context.enter_context(self.trunk.replaying(base, call.trunk))
                return self._forward(model, base, call.inputs, call.wanted)

        def score(call: Call) -> tuple[Tensor, Tensor]:
            tokens = batch.targets[call.tokens], batch.offsets[call.tokens]
            if self._transform is not None:
                head = base.get_output_embeddings()
                with output_layer.logprobs_for_logits(head, self._transform, distribution, *tokens) as logprobs:
                    hidden = run(call)[1]
                return logprobs[0], hidden
            output, hidden = run(call)
            return distribution.logprobs(output.logits.flatten(0, -2), *tokens), hidden

        are_many = len(batch.targets) * self.vocab_size > output_layer.MOST_LOGITS
        if are_many and self._holds_logits_because:
            notify_once(f"All of a batch's logits are held at once: {self.name} {self._holds_logits_because}.")
        calls = self._layout.calls(base, batch, lambda earlier: run(earlier)[0])
        logprobs, hidden = zip(*map(score, calls), strict=True)
        return in_order(calls, logprobs), in_order(calls, hidden)

    def _forward(
        self, model: nn.Module, base: PreTrainedModel, inputs: dict[str, Any], wanted: Tensor | None
    ) -> tuple[Any, Tensor]:
        """Run the model with logits only where needed. Return its output, and the hidden states (rows, hidden) there.

        Args:
            wanted: A mask (batch, length) of the positions that need logits. None if no logits are needed.
        """
        seen: list[Tensor] = []
        # Indexing with a mask makes the host wait for a GPU, forward and backward. So there the hook uses indices.
        model_selects = self.selects_logits and (wanted is None or wanted.is_cpu or self._copies_tokens)

        def select(head: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            hidden = arguments[0]
            if not model_selects and wanted is not None:
                hidden = hidden.flatten(0, 1).index_select(0, true_positions(host_copy(wanted), hidden.device))[None]
            seen.append(hidden.flatten(0, -2))
            return hidden, *arguments[1:]

        if model_selects:
            inputs = inputs | {"logits_to_keep": 1 if wanted is None else wanted}
        # The policy's own hooks have run already, in `run_inside`.
        forward: Callable[..., Any] = model.forward if model is self.model else model
        with base.get_output_embeddings().register_forward_pre_hook(select, prepend=True), faster_forward(base):
            output = forward(**inputs, return_dict=True)
        return output, seen[0]

    def _sparse_tied_embeddings(self) -> contextlib.AbstractContextManager[None]:
        """Give tied embeddings a sparse gradient on a CPU, which saves filling a dense one with zeros."""
        table, head = self.base.get_input_embeddings(), self.base.get_output_embeddings()
        plain = type(table) is nn.Embedding and type(head) is nn.Linear and not table.scale_grad_by_freq
        plain &= not has_sharded_layers(self.base)
        if plain and table.weight is head.weight and table.weight.is_cpu and not self.is_low_precision:
            return swapped(table, "sparse", True)
        return contextlib.nullcontext()


@contextlib.contextmanager
def _fused_gelu(model: nn.Module) -> Iterator[None]:
    """Compute GPT-2's activation, which transformers writes out in eight operators, with torch's one."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if type(module) is NewGELUActivation:
                stack.enter_context(
                    swapped(module, "forward", functools.partial(nn.functional.gelu, approximate="tanh"))
                )
        yield


@contextlib.contextmanager
def _checkpointing_in_eval_mode(model: nn.Module, setting: Callable[[], Any]) -> Iterator[None]:
    """Apply activation checkpointing in the block. transformers does so only in training mode, which has dropout.

    Args:
        setting: Makes the context in which a layer runs, which has ended by the time that it runs again.
    """

    def checkpointed(layer: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if args and args[0].is_leaf:  # Otherwise reentrant checkpointing gives the layer's weights no gradient.
            args = args[0].detach().requires_grad_(), *args[1:]

        def run(*args: Any) -> Any:
            with setting(), _fused_gelu(layer):
                return forward(*args, **kwargs)

        return layer._gradient_checkpointing_func(run, *args)

    with contextlib.ExitStack() as stack:
        layers = model.modules() if torch.is_grad_enabled() else ()
        for layer in layers:
            if isinstance(layer, GradientCheckpointingLayer) and getattr(layer, "gradient_checkpointing", False):
                stack.enter_context(swapped(layer, "forward", functools.partial(checkpointed, layer, layer.forward)))
        yield
