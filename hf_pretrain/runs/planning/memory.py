"""The peak memory of one device in a training step with Adam, estimated from the model's shapes."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from hf_pretrain.ops.linear_cross_entropy import rows_per_chunk
from hf_pretrain.runs.planning.job import Job

MASKED_SHARE = 0.15
# What a block keeps for the backward pass, over the inputs and outputs of its matrices. Fitted by benchmarks/plan.py.
_KEPT = {"rwkv4": 1.25, "bert": 0.7, "gpt2": 1.9}
_USUALLY_KEPT = 1.3
_MOST_GATHERED = 1e9  # The parameters that ZeRO-3 keeps whole between uses, by default.


class Engine(NamedTuple):
    name: str
    """The shipped DeepSpeed file, or "ddp"."""
    stage: int
    offloads: bool = False


# From the least communication to the most.
ENGINES = (
    Engine("ddp", 0),
    Engine("zero1", 1),
    Engine("zero2", 2),
    Engine("zero3", 3),
    Engine("zero2_offload", 2, offloads=True),
    Engine("zero3_offload", 3, offloads=True),
)


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float
    working: float
    """Activations and buffers, at the moment when they are largest."""
    host: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.working


def engines_for(job: Job) -> list[Engine]:
    return [engine for engine in ENGINES if job.tensor_parallel_size == 1 or engine.stage in (1, 2)]


def estimate(job: Job, engine: Engine, batch_size: int, recomputing: bool = False) -> Memory:
    """`recomputing` stands for activation checkpointing."""
    blocks = _blocks(job.model)
    trained_blocks = blocks if job.unfrozen_layers < 0 else blocks[max(len(blocks) - job.unfrozen_layers, 0) :]
    held = _size(job.model) / job.tensor_parallel_size
    trained = held if job.unfrozen_layers < 0 else sum(map(_size, trained_blocks)) / job.tensor_parallel_size
    if job.kind == "ppo":
        held += trained  # The reference copies what trains.
    narrow = 2 if job.half_precision else 4

    working = _activations(job, trained_blocks, batch_size, recomputing)
    if engine.stage == 0:
        casts = 2 * trained * job.half_precision  # Autocast keeps float32 weights, and their copies for backward.
        buckets = 4 * trained * (job.devices > 1)
        return Memory(4 * held, 4 * trained + buckets, 8 * trained, working + casts, host=0)

    share = trained / job.replicas
    largest = max(map(_size, [job.model.get_input_embeddings(), *blocks])) / job.tensor_parallel_size
    weights = narrow * held / (job.replicas if engine.stage == 3 else 1)
    # The shipped files accumulate in fp32. Stage 1 does so in a whole buffer beside the 16-bit gradients.
    gradients = (4 + 2 * job.half_precision) * trained if engine.stage == 1 else 4 * share
    if engine.stage > 1:  # A layer's whole gradient exists until it is shared out.
        working += narrow * largest
    if engine.stage == 3:
        working += narrow * (largest + min(held, _MOST_GATHERED))
    if engine.offloads:
        moved = weights if engine.stage == 3 else 0
        return Memory(weights - moved, 0, 0, working, host=16 * share + moved)
    # The optimizer holds two moments and float32 weights, and its step needs the gradients in float32 too.
    return Memory(weights, gradients, 12 * share, max(working, 4 * share), host=0)


def _activations(job: Job, blocks: list[nn.Module], batch_size: int, recomputing: bool) -> float:
    config, narrow = job.model.config.get_text_config(), 2 if job.half_precision else 4
    tokens, table = batch_size * job.max_length, job.model.get_input_embeddings().weight
    factor = _KEPT.get(config.model_type, _USUALLY_KEPT) / job.tensor_parallel_size
    per_block = [factor * _widths(block, getattr(config, "num_experts_per_tok", 1)) for block in blocks]
    kept = config.hidden_size * len(blocks) + max(per_block, default=0) if recomputing else sum(per_block)

    scored = tokens * (MASKED_SHARE if job.kind == "masked" else 1)
    training = narrow * tokens * (kept + 4 * config.hidden_size) + _loss(job, scored, *table.shape)

    keys_and_values = 2 * config.hidden_size * config.num_hidden_layers / job.tensor_parallel_size
    return max(training, narrow * job.chunk_size * job.max_length * keys_and_values)


def _loss(job: Job, scored: float, vocab_size: int, width: int) -> float:
    """The fused loss holds the head's gradient in fp32, with a chunk of logits at first and a scaled copy later."""
    logits, head = min(scored, rows_per_chunk(vocab_size, job.on_cpu, width)) * vocab_size, vocab_size * width
    per_logit = 4 if not job.half_precision else 6 if job.on_cpu else 2
    return 4 * head + max(2 * job.half_precision * head + per_logit * logits, 4 * head)


def _blocks(model: nn.Module) -> list[nn.Module]:
    return list(max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=_size, default=[]))


def _widths(block: nn.Module, active_experts: int) -> int:
    matrices = [weight for weight in block.parameters() if weight.ndim > 1 and min(weight.shape[-2:]) > 1]
    return sum(sum(weight.shape[-2:]) * (active_experts if weight.ndim > 2 else 1) for weight in matrices)


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
