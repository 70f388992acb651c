"""Writes a plan as text: the job's steps and FLOPs, its memory under each strategy, and the flags that fit."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from hf_pretrain.errors import counted
from hf_pretrain.runs.planning.job import Job
from hf_pretrain.runs.planning.memory import Strategy, estimate, strategies_for
from hf_pretrain.trainers.base.flops import FlopCounter

GIB = 2**30
_USABLE = 0.9  # The rest is for the driver, and for what the allocator wastes.


def describe_plan(job: Job, device_memory: float) -> str:
    """Return the text that `hf-pretrain plan` prints. `device_memory` is in bytes."""
    parts = _work(job), _table(job, _USABLE * device_memory), _advice(job, _USABLE * device_memory)
    return "\n\n".join("\n".join(part) for part in parts)


def _work(job: Job) -> Iterator[str]:
    """Yield the lines on the model's size, and on the tokens and FLOPs of a step and of the run."""
    precision = "16-bit" if job.half_precision else "fp32"
    how = " by Muon" * job.muon + ", with activation checkpointing" * job.recomputing
    yield f"{type(job.model).__name__}: {job.model.num_parameters():,} parameters, trained in {precision}{how}"
    tokens, flops = job.rows_per_step * job.max_length, _flops_per_step(job)
    yield (
        f"A step: {job.batch_size} x {job.accumulation} x {job.replicas} rows (batch, accumulation, replicas) of "
        f"{job.max_length:,} tokens = {tokens:,} tokens, {flops:.3g} FLOPs"
    )
    if steps := _steps(job):
        yield f"The run: {counted(steps, 'step')}, {steps * tokens:,} tokens, {steps * flops:.3g} FLOPs"
    else:
        yield "The run: its steps depend on the data. Give --tokens."
    yield from job.notes


def _flops_per_step(job: Job) -> float:
    """Count a step's FLOPs, less the output layer's on tokens that are not scored."""
    flops = FlopCounter(job.model, causal=job.is_causal)([job.max_length])
    flops -= round(6 * (1 - job.scored_share) * job.max_length * job.model.get_input_embeddings().weight.numel())
    return flops * job.rows_per_step


def _steps(job: Job) -> int | None:
    """Return the number of steps in the run, or None if it depends on the data."""
    if "max_tokens" in job.settings:
        return math.ceil(job.settings["max_tokens"] / job.rows_per_step / job.max_length)
    if job.settings.get("max_steps", -1) > 0:
        return int(job.settings["max_steps"])
    return job.steps_in_run()


def _table(job: Job, room: float) -> Iterator[str]:
    """Yield a table of memory under each strategy. `room` is a device's usable bytes."""
    yield f"GiB on each device, of which {room / GIB:.3g} are counted as usable:"
    header = ("", "weights", "gradients", "optimizer", "working", "total", "fits", "on the host", "largest batch")
    rows: list[Sequence[str]] = [header]
    for strategy in strategies_for(job):
        memory = estimate(job, strategy, job.batch_size, job.recomputing)
        sizes = memory.weights, memory.gradients, memory.optimizer, memory.working, memory.total
        plain, recomputing = (_largest_batch(job, strategy, room, recomputing) for recomputing in (False, True))
        fits = "yes" if memory.total <= room else "no"
        rows.append((strategy.name, *map(_in_gib, sizes), fits, _in_gib(memory.host), f"{plain:,} ({recomputing:,})"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
    yield "In brackets: with activation checkpointing."
    if job.muon:
        yield "Muon needs whole matrices, so it has no ZeRO rows. For ZeRO's figures, give --optim adamw_torch_fused."


def _in_gib(size: float) -> str:
    return f"{size / GIB:,.2f}"


def _largest_batch(job: Job, strategy: Strategy, room: float, recomputing: bool) -> int:
    """Find by bisection the largest batch that fits in `room` bytes, or 0 if none does."""
    fits, too_large = 0, 2**20
    while too_large - fits > 1:
        middle = (fits + too_large) // 2
        if estimate(job, strategy, middle, recomputing).total <= room:
            fits = middle
        else:
            too_large = middle
    return fits


def _advice(job: Job, room: float) -> Iterator[str]:
    """Yield the flags that fit. Muon is given up only if nothing fits with it."""
    if flags := _flags_that_fit(job, room):
        yield f"Settings that fit: {flags}"
    elif job.muon and (flags := _flags_that_fit(dataclasses.replace(job, muon=False), room)):
        yield f"Nothing fits with Muon. Settings that fit: --optim adamw_torch_fused {flags}"
    else:
        yield "Nothing fits. Use more or larger devices, or a shorter --max_length."


def _flags_that_fit(job: Job, room: float) -> str | None:
    """Return the flags of the fastest setup that fits, with the same global batch.

    More sharding is tried first, then activation checkpointing (a third more FLOPs), then offloading (slower still).
    """
    rows = job.batch_size * job.accumulation
    choices = [(strategy, recomputing) for recomputing in (job.recomputing, True) for strategy in strategies_for(job)]
    for strategy, recomputing in sorted(choices, key=lambda choice: choice[0].offloads):
        largest = _largest_batch(job, strategy, room, recomputing)
        if largest:
            batch_size = next(size for size in range(min(largest, rows), 0, -1) if rows % size == 0)
            flags = strategy.flags + ["--activation_checkpointing"] * recomputing
            flags += [f"--per_device_train_batch_size {batch_size} --gradient_accumulation_steps {rows // batch_size}"]
            return " ".join(flags)
    return None
