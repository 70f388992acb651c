"""Estimates one device's peak memory in a training step with Adam or Muon, from the model's shapes."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from hf_pretrain.formats.families import family_of
from hf_pretrain.ops.linear_cross_entropy import rows_per_chunk
from hf_pretrain.optim.matrices import muon_blocks
from hf_pretrain.optim.muon import BATCH_ELEMENTS, MOST_BATCH_ELEMENTS
from hf_pretrain.runs.planning.job import Job

# `ModelFamily.activation_factor` for stock models. All were fitted with benchmarks/plan.py.
_ACTIVATION_FACTORS = {"bert": 0.7, "gpt2": 1.9}
_DEFAULT_ACTIVATION_FACTOR = 1.3
_MOST_GATHERED = 1e9  # The parameters that ZeRO-3 keeps gathered between uses, by default.


class Strategy(NamedTuple):
    """A way to spread a run over devices: DDP, which counts as stage 0, a ZeRO stage, or FSDP, which counts as 3."""

    name: str
    """The shipped DeepSpeed file, "ddp", "fsdp" or "fsdp_hybrid"."""
    stage: int
    offloads: bool = False

    @property
    def flags(self) -> list[str]:
        """The flags that choose it."""
        own = {DDP: [], FSDP: ["--fsdp"], HYBRID_FSDP: ["--fsdp hybrid_shard"]}
        return own.get(self, [f"--deepspeed {self.name}"])


DDP, FSDP, HYBRID_FSDP = Strategy("ddp", 0), Strategy("fsdp", 3), Strategy("fsdp_hybrid", 3)

# From the least communication to the most.
STRATEGIES = (
    DDP,
    *(Strategy(f"zero{stage}", stage) for stage in (1, 2)),
    HYBRID_FSDP,
    Strategy("zero3", 3),
    FSDP,
    *(Strategy(f"zero{stage}_offload", stage, offloads=True) for stage in (2, 3)),
)


@dataclass(frozen=True)
class Memory:
    """One device's peak memory, and what it offloads to the host, in bytes."""

    weights: float
    gradients: float
    optimizer: float
    working: float
    """Activations and buffers, at the moment when they are largest."""
    host: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.working


def strategies_for(job: Job) -> list[Strategy]:
    """List the strategies that the job can use. Tensor parallelism is planned only with ZeRO-1 and ZeRO-2."""
    if job.tensor_parallel_size > 1 and not job.muon:
        return [strategy for strategy in STRATEGIES if strategy.stage in (1, 2)]
    usable = {DDP: True, FSDP: job.devices > 1, HYBRID_FSDP: job.devices > job.devices_per_machine}
    # Muon needs whole matrices, which ZeRO cuts up.
    return [strategy for strategy in STRATEGIES if usable.get(strategy, not job.muon)]


def estimate(job: Job, strategy: Strategy, batch_size: int, recomputing: bool = False) -> Memory:
    """Estimate the peak memory at a batch size, with activation checkpointing if `recomputing`."""
    blocks, held = _blocks(job.model), _size(job.model) / job.tensor_parallel_size  # Counted in parameters.
    trained_blocks = job.trained_blocks(blocks)
    if trained_blocks is None:
        trained_blocks, trained = blocks, held
    else:
        trained = sum(map(_size, trained_blocks)) / job.tensor_parallel_size
    if job.has_reference:
        held += trained
    itemsize = 2 if job.half_precision else 4

    working = _activations(job, trained_blocks, batch_size, recomputing)
    if strategy.stage == 0:
        casts = 2 * trained * job.half_precision  # Autocast keeps float32 weights, and their copies for backward.
        buckets = 4 * trained * (job.devices > 1)  # DDP's copy of the gradients.
        with_muon, batch = _muon_sizes(job.model, tuple(trained_blocks), job.devices) if job.muon else (0, 0)
        # A device holds a batch's updates, and its own share's directions twice in fp32 and as they are iterated on.
        iterated = 4 if job.on_cpu else 2
        temporaries = batch * (iterated + (8 + 2 * iterated) / job.devices)
        moments = 4 * with_muon + 8 * (trained - with_muon)
        return Memory(4 * held, 4 * trained + buckets, moments, max(working + casts, temporaries), host=0)

    if strategy in (FSDP, HYBRID_FSDP):
        shards = job.devices if strategy == FSDP else job.devices_per_machine
        with_muon = _muon_sizes(job.model, tuple(trained_blocks), shards)[0] if job.muon else 0
        moments = 4 * with_muon + 8 * (trained - with_muon)
        temporaries = _sharded_muon_temporaries(job.model, shards) if job.muon else 0
        working = max(working + _gathered_by_fsdp(job.model, itemsize), temporaries)
        return Memory(4 * held / shards, 4 * trained / shards, moments / shards, working, host=0)

    share = trained / job.replicas
    largest = max(map(_size, [job.model.get_input_embeddings(), *blocks])) / job.tensor_parallel_size
    weights = itemsize * held / (job.replicas if strategy.stage == 3 else 1)
    # The shipped files accumulate in fp32. Stage 1 does so in a full-size buffer beside the 16-bit gradients.
    gradients = (4 + 2 * job.half_precision) * trained if strategy.stage == 1 else 4 * share
    if strategy.stage > 1:  # A layer's full gradient exists until it is reduced into shards.
        working += itemsize * largest
    if strategy.stage == 3:
        working += itemsize * (largest + min(held, _MOST_GATHERED))
    if strategy.offloads:
        moved = weights if strategy.stage == 3 else 0
        return Memory(weights - moved, 0, 0, working, host=16 * share + moved)
    # The optimizer holds two moments and float32 weights, and its step needs the gradients in float32 too.
    return Memory(weights, gradients, 12 * share, max(working, 4 * share), host=0)


def _gathered_by_fsdp(model: nn.Module, itemsize: int) -> float:
    """Return the bytes of whole weights and gradients in FSDP's backward pass."""
    blocks = _blocks(model)
    layer, outside = max(map(_size, blocks), default=0), _size(model) - sum(map(_size, blocks))
    # One layer runs while the next is gathered. Its gradient is copied into an fp32 buffer to be reduced.
    return itemsize * outside + (3 * itemsize + 4) * layer


@functools.cache
def _sharded_muon_temporaries(model: nn.Module, shards: int) -> float:
    """Return the bytes that a device needs for the matrices that it owns in one batch, in six fp32 copies."""
    counts = Counter(weight.shape for weight in muon_blocks(model))
    owned = []
    for shape, count in counts.items():
        batch = min(count, shards * max(BATCH_ELEMENTS // (shards * shape.numel()), 1))
        owned.append(shape.numel() * (batch / shards if len(shape) == 3 else math.ceil(batch / shards)))
    return 6 * 4 * max(owned, default=0)


@functools.cache
def _muon_sizes(model: nn.Module, blocks: tuple[nn.Module, ...], devices: int) -> tuple[int, int]:
    """Count the parameters in `blocks` that Muon updates, and those in its largest batch of equal matrices."""
    trained = {weight for block in blocks for weight in block.parameters()}
    total, largest_batch, waiting = 0, 0, Counter[tuple[int, int]]()
    for weight, parts in muon_blocks(model).items():
        for part in parts if weight in trained else ():
            count, outputs, inputs = part.view(weight).flatten(1, 2).shape
            total += count * outputs * inputs
            waiting[outputs, inputs] += count
            batch = waiting[outputs, inputs] * outputs * inputs
            largest_batch = max(largest_batch, batch)
            if batch >= (BATCH_ELEMENTS if waiting[outputs, inputs] >= devices else MOST_BATCH_ELEMENTS):
                del waiting[outputs, inputs]
    return total, largest_batch


def _activations(job: Job, blocks: list[nn.Module], batch_size: int, recomputing: bool) -> float:
    """Return the bytes of a training pass through `blocks` with its loss, or of sampling if that takes more."""
    config, itemsize = job.model.config.get_text_config(), 2 if job.half_precision else 4
    tokens, table = batch_size * job.max_length, job.model.get_input_embeddings().weight
    stock_factor = _ACTIVATION_FACTORS.get(config.model_type, _DEFAULT_ACTIVATION_FACTOR)
    factor = (family_of(config).activation_factor or stock_factor) / job.tensor_parallel_size
    per_block = [factor * _widths(block, getattr(config, "num_experts_per_tok", 1)) for block in blocks]
    # Checkpointing keeps each block's input, and recomputes one block at a time.
    kept = config.hidden_size * len(blocks) + max(per_block, default=0) if recomputing else sum(per_block)

    training = itemsize * tokens * (kept + 4 * config.hidden_size) + _loss(job, tokens * job.scored_share, *table.shape)

    keys_and_values = 2 * config.hidden_size * config.num_hidden_layers / job.tensor_parallel_size
    return max(training, itemsize * job.cached_rows() * job.max_length * keys_and_values)


def _loss(job: Job, scored: float, vocab_size: int, width: int) -> float:
    """Return the peak bytes of the fused loss over `scored` tokens.

    It holds the head's gradient in fp32, at first with a chunk of logits and later with a scaled copy.
    """
    logits, head = min(scored, rows_per_chunk(vocab_size, job.on_cpu, width)) * vocab_size, vocab_size * width
    per_half_logit = 6 if job.on_cpu else 2  # A CPU also keeps an fp32 copy.
    per_logit = per_half_logit if job.half_precision else 4
    return 4 * head + max(2 * job.half_precision * head + per_logit * logits, 4 * head)


@functools.cache  # The search for the largest batch asks these hundreds of times.
def _blocks(model: nn.Module) -> list[nn.Module]:
    """Return the model's stack of layers, which is taken to be its largest `ModuleList`."""
    return list(max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=_size, default=[]))


@functools.cache
def _widths(block: nn.Module, active_experts: int) -> int:
    """Return the summed input and output widths of a block's matmuls, for one token."""
    matrices = [weight for weight in block.parameters() if weight.ndim > 1 and min(weight.shape[-2:]) > 1]
    return sum(sum(weight.shape[-2:]) * (active_experts if weight.ndim > 2 else 1) for weight in matrices)


@functools.cache
def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
