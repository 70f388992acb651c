"""The plan as text: the job, its steps and FLOPs, memory under each engine, and the flags that fit."""

import math
from collections.abc import Iterator, Sequence

from hf_pretrain.runs.planning.job import Job, Settings
from hf_pretrain.runs.planning.memory import MASKED_SHARE, Engine, engines_for, estimate
from hf_pretrain.runs.ppo.options import PPOOptions
from hf_pretrain.trainers.base.flops import FlopCounter
from hf_pretrain.trainers.rl.ppo.config import PPOConfig

GIB = 2**30
_USABLE = 0.9  # The rest is for the driver, and for what the allocator wastes.


def describe_plan(job: Job, settings: Settings, device_memory: float) -> str:
    """`device_memory` is in bytes."""
    parts = _work(job, settings), _table(job, _USABLE * device_memory), _advice(job, _USABLE * device_memory)
    return "\n\n".join("\n".join(part) for part in parts)


def _work(job: Job, settings: Settings) -> Iterator[str]:
    precision = "16-bit" if job.half_precision else "fp32"
    how = ", with activation checkpointing" * job.recomputing
    yield f"{type(job.model).__name__}: {job.model.num_parameters():,} parameters, trained in {precision}{how}"
    tokens, flops = job.rows_per_step * job.max_length, _flops_per_step(job)
    yield (
        f"A step: {job.batch_size} x {job.accumulation} x {job.replicas} rows (batch, accumulation, replicas) of "
        f"{job.max_length:,} tokens = {tokens:,} tokens, {flops:.3g} FLOPs"
    )
    if steps := _steps(job, settings):
        yield f"The run: {steps:,} steps, {steps * tokens:,} tokens, {steps * flops:.3g} FLOPs"
    else:
        yield "The run: its steps depend on the data. Give --tokens."
    if job.kind == "masked":
        yield "Every cell counts as full length here, so tokens, FLOPs and activations are upper limits."
    if job.kind == "ppo":
        yield "Every row counts as full length, and FLOPs are the updates' alone."
        yield "Memory includes the reference and sampling, but no reward model."


def _flops_per_step(job: Job) -> float:
    flops = FlopCounter(job.model, causal=job.kind != "masked")([job.max_length])
    if job.kind == "masked":
        flops -= round(6 * (1 - MASKED_SHARE) * job.max_length * job.model.get_input_embeddings().weight.numel())
    return flops * job.rows_per_step


def _steps(job: Job, settings: Settings) -> int | None:
    if tokens := settings.get("tokens"):
        return math.ceil(tokens / job.rows_per_step / job.max_length)
    if settings.get("max_steps", -1) > 0:
        return int(settings["max_steps"])
    if job.kind == "ppo":
        if settings.get("throughput"):
            return max(1, settings.get("num_prompts", PPOOptions.num_prompts) // job.rows_per_step)
        config = PPOConfig(**{name: settings[name] for name in ("num_rollouts", "ppo_epochs") if name in settings})
        return settings.get("num_rounds", 0) * config.steps_per_round(job.batch_size * job.accumulation)
    if rows := settings.get("samples_per_epoch"):
        return math.ceil(max(1, rows // job.rows_per_step) * settings.get("num_train_epochs", 1))
    return None


def _table(job: Job, room: float) -> Iterator[str]:
    yield f"GiB on each device, of which {room / GIB:.3g} are counted as usable:"
    rows: list[Sequence[str]] = [
        ("", "weights", "gradients", "optimizer", "working", "total", "fits", "on the host", "largest batch")
    ]
    for engine in engines_for(job):
        memory = estimate(job, engine, job.batch_size, job.recomputing)
        sizes = memory.weights, memory.gradients, memory.optimizer, memory.working, memory.total
        plain, recomputing = (_largest_batch(job, engine, room, recomputing) for recomputing in (False, True))
        fits = "yes" if memory.total <= room else "no"
        rows.append((engine.name, *map(_in_gib, sizes), fits, _in_gib(memory.host), f"{plain:,} ({recomputing:,})"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
    yield "In brackets: with activation checkpointing."


def _in_gib(size: float) -> str:
    return f"{size / GIB:,.2f}"


def _largest_batch(job: Job, engine: Engine, room: float, recomputing: bool) -> int:
    fits, too_large = 0, 2**20
    while too_large - fits > 1:
        middle = (fits + too_large) // 2
        if estimate(job, engine, middle, recomputing).total <= room:
            fits = middle
        else:
            too_large = middle
    return fits


def _advice(job: Job, room: float) -> Iterator[str]:
    """Recomputing costs a third more FLOPs, and offloading usually more still. The global batch stays as it is."""
    rows = job.batch_size * job.accumulation
    choices = [(engine, recomputing) for recomputing in (job.recomputing, True) for engine in engines_for(job)]
    for engine, recomputing in sorted(choices, key=lambda choice: choice[0].offloads):
        if largest := _largest_batch(job, engine, room, recomputing):
            batch_size = next(size for size in range(min(largest, rows), 0, -1) if rows % size == 0)
            flags = [f"--deepspeed {engine.name}"] * (engine.stage > 0) + ["--activation_checkpointing"] * recomputing
            flags += [f"--per_device_train_batch_size {batch_size} --gradient_accumulation_steps {rows // batch_size}"]
            yield f"Settings that fit: {' '.join(flags)}"
            return
    yield "Nothing fits. Use more or larger devices, or a shorter --max_length."
