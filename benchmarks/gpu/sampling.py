"""Sampling from Llama 1.1B in bf16, against transformers' `generate`. A lap is the mean time of a token."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import LlamaForCausalLM

from benchmarks.gpu.comparison import REHEARSED_LAYERS, Comparison, compile_backend
from benchmarks.gpu.llama import TINY, Sizes, llama
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS
from benchmarks.harness.turns import Clock, Side
from hf_pretrain.ops.varlen_attention import without_cudnn_attention


class Workload(NamedTuple):
    prompts: int = 8
    group: int = 8
    prompt_length: int = 200
    new_tokens: int = 128  # No completion ends sooner, so all sides do the same work.


Sampling = Callable[[LlamaForCausalLM, list[list[int]], int], Callable[[], object]]


def generate(model: LlamaForCausalLM, prompts: list[list[int]], new_tokens: int) -> Callable[[], object]:
    ids = torch.tensor(prompts, device="cuda")
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": new_tokens, "use_cache": True, "pad_token_id": 0}
    model.generation_config.eos_token_id = None
    return partial(model.generate, ids, attention_mask=torch.ones_like(ids), **options)


def ours(
    options: dict[str, Any], model: LlamaForCausalLM, prompts: list[list[int]], new_tokens: int
) -> Callable[[], object]:
    from hf_pretrain.trainers.rl.samplers import BuiltinSampler, Distribution, Request

    sampler = BuiltinSampler(**options)
    sampler.load_weights(model)
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
    return partial(sampler.sample, requests, Distribution(new_tokens))


def time_tokens(sampling: Sampling, sizes: Sizes, work: Workload, clock: Clock) -> None:
    """A lap includes the prefill, and whatever is recorded for a batch."""
    prompts = np.random.default_rng(0).integers(3, sizes.vocab, (work.prompts, work.prompt_length))
    model = llama(sizes).to(torch.bfloat16).eval()
    call = sampling(model, prompts.repeat(work.group, 0).tolist(), work.new_tokens)
    clock.start()
    with without_cudnn_attention():  # It would build a plan at each of `generate`'s tokens.
        while True:
            started = clock.now()
            call()
            clock.lap((clock.now() - started) / work.new_tokens)


def sides(sizes: Sizes, work: Workload) -> dict[str, Side]:
    compiled, recorded = {"compile": compile_backend()}, {"cuda_graphs": True}
    options: dict[str, dict[str, Any]] = {OURS: {}, f"{OURS}, compiled": compiled}
    if torch.backends.cuda.is_built():  # The simulated device has no graphs.
        options |= {f"{OURS}, CUDA graphs": recorded, f"{OURS}, compiled, CUDA graphs": compiled | recorded}
    samplings: dict[str, Sampling] = {name: partial(ours, each) for name, each in options.items()}
    return {name: partial(time_tokens, each, sizes, work) for name, each in {"generate": generate, **samplings}.items()}


def comparisons(settings: Settings) -> list[Comparison]:
    sizes, work = (TINY, Workload(2, 2, 5, 3)) if settings.quick else (Sizes(), Workload())
    about = (
        f"{sizes.layers} layers of width {sizes.width:,}, with bf16 weights. {work.prompts} prompts of "
        f"{work.prompt_length} tokens get {work.group} completions of {work.new_tokens} each. A lap is one token."
    )
    rehearsals = sides(sizes._replace(layers=min(sizes.layers, REHEARSED_LAYERS)), work)
    rows = work.prompts * work.group
    return [Comparison("Sampling from Llama 1.1B", about, sides(sizes, work), rows, None, lambda _: {}, rehearsals)]
