"""The sampler that the trainers use by default, which runs the live model in the training process.

transformers' `generate` cannot return log-probabilities without storing every logit, reads a prompt once for each of
its samples, and applies whatever is in the model's generation config.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import nn

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.ops.devices import upload
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.samplers.compiling import BlockCompiler
from hf_pretrain.trainers.rl.samplers.decoders import Decoder, PlainDecoder, Shortcuts
from hf_pretrain.trainers.rl.samplers.forward import SamplingModel, Step
from hf_pretrain.trainers.rl.samplers.interface import Completion, Request, check_requests
from hf_pretrain.trainers.rl.samplers.loop import Generation, HasEnded, Response
from hf_pretrain.trainers.rl.samplers.preallocated import PreallocatedDecoder
from hf_pretrain.trainers.rl.samplers.probing import find_shortcuts, steps_wait_for_gpu

_WORTH_PACKING = 16  # Packing the weights takes about as long as it saves on this many tokens.
_WORTH_SHARING = 1024  # Fewer repeated prompt tokens than this cost less to read again than to arrange for sharing.


class BuiltinSampler:
    """Samples from the model that is trained, with one prefill for equal prompts and a preallocated cache.

    Args:
        compile: Run the decode step through `torch.compile`. A string names the back end.
        cuda_graphs: Record the decode step as a CUDA graph, and replay it.
    """

    def __init__(self, *, compile: bool | str = False, cuda_graphs: bool = False) -> None:
        if isinstance(compile, str) and compile not in torch.compiler.list_backends(exclude_tags=()):
            raise InputError(f"compile must be True, False or a back end of torch.compile, not {compile!r}.")
        self.compile, self.cuda_graphs = compile, cuda_graphs
        self._loaded: nn.Module | None = None
        self._probed: tuple[object, ...] = ()  # The model, device and dtype that the settings below were chosen for.
        self._shortcuts = Shortcuts()
        self._compiler: BlockCompiler | None = None
        self._records = False

    def load_weights(self, model: nn.Module) -> None:
        """Sample from this model. Nothing is copied."""
        self._loaded = model

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], distribution: Distribution) -> list[Completion]:
        """Return a completion for each request, from one batch. This puts the model in evaluation mode."""
        if self._loaded is None:
            raise InputError("The sampler has no model yet. Call load_weights first.")
        device = next(self._loaded.parameters()).device
        model = SamplingModel(self._loaded, device)
        check_requests(requests, distribution, model)
        with without_cudnn_attention():
            responses = self.respond(
                model,
                requests,
                distribution,
                lambda _, response: response[-1] in distribution.end_tokens,
                ProcessGroup(device),
            )
        return [Completion(response.ids, response.logprobs.tolist()) for response in responses]

    def respond(
        self,
        model: SamplingModel,
        requests: Sequence[Request],
        distribution: Distribution,
        has_ended: HasEnded,
        processes: ProcessGroup,
        batch_size: int | None = None,
    ) -> list[Response]:
        """Sample for a trainer, on all its processes together, with at most `batch_size` requests in a batch."""
        responses: dict[int, Response] = {}
        if self._probed != (conditions := (model.model, model.device, model.dtype)):
            with model.prepared(packs=False):  # Each way that is tried would pack a copy of its own.
                self._choose_settings(model, processes)
            self._probed = conditions
        with model.prepared(packs=distribution.max_new_tokens >= _WORTH_PACKING and not self.compile):
            batches = self._batches(requests, batch_size or len(requests) or 1)
            while processes.anyone_needs_a_pass(bool(batches)):
                # A sharded model needs every process in every pass. One that has finished repeats a request.
                indices = batches.pop() if batches else [0]
                batch = [requests[index] for index in indices]
                new = Generation(batch, distribution, has_ended, processes).run(
                    *self._prefill(model, batch, distribution.max_new_tokens - 1)
                )
                responses = dict(zip(indices, new, strict=True)) | responses
        return [responses[index] for index in range(len(requests))]

    def _choose_settings(self, model: SamplingModel, processes: ProcessGroup) -> None:
        """Find the model's shortcuts, and turn on those of the options that it allows."""
        self._shortcuts, self._compiler, self._records = find_shortcuts(model), None, False
        obstacle = None if self._shortcuts.preallocation else f"{model.name} samples without a preallocated cache"
        if model.is_sharded or processes.in_lockstep:
            obstacle = "the model is sharded"
        if self.compile and obstacle:
            notify_once(f"Sampling runs uncompiled: {obstacle}.")
        elif self.compile:
            self._compiler = BlockCompiler(self.compile if isinstance(self.compile, str) else "inductor")
        if self.cuda_graphs:
            if model.device.type != "cuda":
                obstacle = "the model is not on a GPU"
            elif not obstacle and steps_wait_for_gpu(model, self._shortcuts):
                obstacle = f"{model.name} reads from the GPU in its forward pass"
            if obstacle:
                notify_once(f"Sampling uses no CUDA graphs: {obstacle}.")
            self._records = not obstacle

    def _batches(self, requests: Sequence[Request], size: int) -> list[list[int]]:
        """Return the indices of each batch's requests."""
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[None if self._shortcuts.padding else len(request.ids)].append(index)
        return [each[start : start + size] for each in alike.values() for start in range(0, len(each), size)]

    def _prefill(self, model: SamplingModel, requests: Sequence[Request], steps: int) -> tuple[Decoder, Step]:
        """Read each distinct prompt once. Return a decoder with a row for each request, and its first prediction."""
        plain, prompts = PlainDecoder(model, self._shortcuts), [tuple(request.ids) for request in requests]
        if not self._shortcuts.selecting_rows:
            return plain, plain.prefill(prompts)
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        sources = [places[prompt] for prompt in prompts]
        step = plain.prefill(list(places))
        if len(places) < len(prompts):
            step = step.select(upload(torch.tensor(sources), model.device))
        if self._shortcuts.preallocation:
            repeated_keys = (len(prompts) - len(places)) * plain.mask.shape[1]
            shares = self._shortcuts.sharing_prompts and not self._compiler and repeated_keys >= _WORTH_SHARING
            return PreallocatedDecoder(model, plain, sources, steps, self._compiler, self._records, shares), step
        if len(places) < len(prompts):
            plain.select(sources)
        return plain, step
