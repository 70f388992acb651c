"""transformers' continuous batching, as a `Sampler`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import ContinuousBatchingConfig, GenerationConfig

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.ops.devices import upload
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.samplers.forward import SamplingModel
from hf_pretrain.trainers.rl.samplers.interface import Completion, Request, check_requests


class ContinuousBatchingSampler:
    """Samples with transformers' `generate_batch`, on the weights that are being trained and in their dtype.

    Args:
        options: Fields of `transformers.ContinuousBatchingConfig`. By default the cache has room for all requests.
    """

    def __init__(self, **options: Any) -> None:
        if fixed := options.keys() & {"return_logprobs", "seed"}:
            raise InputError(f"ContinuousBatchingSampler sets {min(fixed)} itself. Leave it out.")
        try:
            ContinuousBatchingConfig(**options)
        except TypeError as error:
            raise InputError(f"ContinuousBatchingSampler takes ContinuousBatchingConfig's fields: {error}.") from None
        self.options = options
        self._model: SamplingModel | None = None

    def load_weights(self, model: nn.Module) -> None:
        """Sample from this model. Nothing is copied."""
        self._model = SamplingModel(model, next(model.parameters()).device)
        if self._model.is_sharded or getattr(model, "tp_size", None):
            raise InputError("Continuous batching needs the whole model in each process. Use the built-in sampler.")
        if not self._model.base.is_backend_compatible():
            raise InputError(
                f"Continuous batching needs transformers' attention back ends, which {self._model.name} does not "
                "support. Use the built-in sampler."
            )

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], distribution: Distribution) -> list[Completion]:
        """Return a completion for each request."""
        if self._model is None:
            raise InputError("The sampler has no model yet. Call load_weights first.")
        if distribution.min_new_tokens:
            raise InputError("Continuous batching has no min_new_tokens. Set it to 0, or use the built-in sampler.")
        check_requests(requests, distribution, self._model)
        if not requests:
            return []
        notify_once("Continuous batching draws for a batch as a whole, so samples depend on the number of processes.")
        model, device = self._model.base, self._model.device

        def hide_unused_rows(head: nn.Module, arguments: Any, logits: Tensor) -> None:
            logits[..., distribution.vocab_size or logits.shape[-1] :] = -torch.inf

        with (
            # The engine seeds torch's global generators.
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            model.get_output_embeddings().register_forward_hook(hide_unused_rows),
        ):
            settings = _generation_config(distribution), self._batching_config(requests, distribution)
            outputs = list(model.generate_batch([request.ids for request in requests], *settings).values())
        errors = [output.error for output in outputs if output.error]
        if errors or len(outputs) < len(requests):
            cause = errors[0].strip().partition("\n")[0] if errors else "it stopped early"
            raise InputError(f"Continuous batching failed on {self._model.name}: {cause.rstrip('.')}.")
        if distribution.is_greedy or distribution.top_k or distribution.top_p < 1:
            return [_rescored(model, output.prompt_ids, output.generated_tokens, distribution) for output in outputs]
        return [Completion(output.generated_tokens, output.logprobs) for output in outputs]

    def _batching_config(self, requests: Sequence[Request], distribution: Distribution) -> ContinuousBatchingConfig:
        seed = int(np.random.default_rng(requests[0].seed).integers(2**31))
        config = ContinuousBatchingConfig(**self.options, return_logprobs=True, seed=seed)
        if not self.options.keys() & {"num_blocks", "num_sectors", "max_memory_percent"}:
            # Otherwise it would take all free memory. The scheduler keeps some blocks in reserve.
            lengths = [len(request.ids) + distribution.max_new_tokens for request in requests]
            config.num_blocks = math.ceil(1.25 * sum(math.ceil(length / config.page_size) for length in lengths)) + 1
        return config


def _generation_config(distribution: Distribution) -> GenerationConfig:
    """Return the distribution's settings, with none of the model's own."""
    config = GenerationConfig(
        max_new_tokens=distribution.max_new_tokens, eos_token_id=list(distribution.end_tokens) or -1, do_sample=False
    )
    if not distribution.is_greedy:
        config.do_sample, config.temperature = True, float(distribution.temperature)
        config.top_k, config.top_p = distribution.top_k, distribution.top_p
    return config


def _rescored(model: Any, prompt: list[int], ids: list[int], distribution: Distribution) -> Completion:
    """Compute a completion's log-probabilities anew. The engine's own are those after `top_k` and `top_p`."""
    tokens = upload(torch.tensor(prompt + ids), model.device)
    logits = model(input_ids=tokens[None, :-1], use_cache=False, logits_to_keep=len(ids)).logits[0]
    offsets = torch.arange(len(ids), device=model.device)
    return Completion(ids, distribution.plain_logprobs(logits, tokens[len(prompt) :], offsets).tolist())
