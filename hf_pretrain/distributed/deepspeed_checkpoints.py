"""Loads a ZeRO checkpoint on any number of processes, through DeepSpeed's universal checkpoint.

The checkpoint itself is only read. Its universal form is made in a scratch folder, which is deleted after loading and
never reused, so a kill at any moment leaves nothing that a later run could mistake for a finished conversion.
"""

import argparse
import contextlib
import copy
import io
import pickle
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from transformers.integrations.deepspeed import deepspeed_load_checkpoint

from hf_pretrain.distributed.processes import first_process_first
from hf_pretrain.distributed.shards import gathered, is_sharded
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.checkpoints import explaining_a_failed_write

SCRATCH_FOLDER = ".universal"
_SHARD_NAME = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
_MOMENTS = {"exp_avg", "exp_avg_sq"}


class Layout(NamedTuple):
    """How ZeRO's state is cut up: over how many replicas, of how many processes each."""

    replicas: int
    replica_size: int


def load(wrapper: Any, checkpoint: Path, layout: Layout, output_dir: Path, strict: bool) -> None:
    """Load `checkpoint` into DeepSpeed's engine, whose layout is `layout`. Every process must call this."""
    shards = _shards_in(checkpoint)
    saved = Layout(*(1 + max(ranks) for ranks in zip(*shards, strict=True))) if shards else layout  # ZeRO-0 has none.
    wants_universal = wrapper.load_universal_checkpoint() and shards
    if saved == layout and not wants_universal:
        with _reading_universal(wrapper, False):
            deepspeed_load_checkpoint(wrapper, str(checkpoint), strict)
        return

    optimizer = _read_optimizer(shards[0, 0])
    if reason := _why_not_convertible(wrapper, optimizer, saved, layout):
        raise InputError(
            f"{checkpoint}: cannot be cut up for other processes, since {reason}. Resume on {len(shards)} as before, "
            "or start a new run from its weights."
        )
    notify_once(f"{checkpoint} is converted to DeepSpeed's universal format, which takes a copy of it on the disk.")
    source = shards[0, 0].parent
    with _universal_copy(source, output_dir / SCRATCH_FOLDER) as folder, _reading_universal(wrapper, True):
        with _without_groups_of_padding(wrapper.optimizer):
            deepspeed_load_checkpoint(wrapper, str(folder), strict)
        _restore_groups(wrapper.optimizer.optimizer, optimizer["param_groups"])
    _restore_frozen_weights(wrapper, source, saved)


def remove_scratch(output_dir: Path) -> None:
    """Delete what a run that was killed while converting has left behind."""
    shutil.rmtree(output_dir / SCRATCH_FOLDER, ignore_errors=True)


def read_without_running(file: Path) -> dict[str, Any]:
    """Read one of DeepSpeed's pickles, with its tensors mapped and a stand-in for each class that it names."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        with torch.serialization.safe_globals([(_StandIn, name) for name in names]):
            return torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError) as error:
        raise InputError(f"{file}: is damaged, or cannot be read without running code from it.") from error


class _StandIn:
    def __init__(self, *arguments: Any) -> None:
        pass


def _shards_in(checkpoint: Path) -> dict[tuple[int, int], Path]:
    """Map a replica, and a process within it, to the file with its part of the optimizer's state."""
    files = ((_SHARD_NAME.fullmatch(file.name), file) for file in checkpoint.glob("global_step*/*_optim_states.pt"))
    return {(int(match[1]), int(match[2])): file for match, file in files if match}


def _read_optimizer(shard: Path) -> dict[str, Any]:
    """Return the state dict of the optimizer inside ZeRO's."""
    zero = read_without_running(shard)["optimizer_state_dict"]
    return zero.get("base_optimizer_state") or zero.get("optimizer_state_dict") or {}


def _why_not_convertible(wrapper: Any, optimizer: dict[str, Any], saved: Layout, layout: Layout) -> str | None:
    """Return why the universal format cannot carry this checkpoint, if it cannot."""
    if saved.replica_size != layout.replica_size:
        return f"its tensor-parallel groups had {saved.replica_size} processes, and now have {layout.replica_size}"
    if wrapper.zero_nvme_offload_optimizer():
        return "DeepSpeed does not convert state that is offloaded to NVMe"
    states = optimizer.get("state", {}).values()
    if not states or any(state.keys() - {"step"} != _MOMENTS for state in states):  # It would drop the rest silently.
        return "DeepSpeed converts only an optimizer whose state is Adam's two moments"
    return None


@contextlib.contextmanager
def _universal_copy(source: Path, scratch: Path) -> Iterator[Path]:
    """Yield a checkpoint folder with the universal form of `source`, which is a `global_step` folder."""
    from deepspeed.checkpoint import ds_to_universal

    options = argparse.Namespace(
        input_folder=str(source),
        output_folder=str(scratch / source.name),
        num_extract_workers=1,  # More would be forks, which outlive a killed run and go on writing.
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=False,  # Or it fails on a tensor-parallel plan with a pattern that no trained weight matches.
        inject_missing_state=True,
    )
    is_first = dist.get_rank() == 0
    try:
        with first_process_first():  # It may take longer than `ddp_timeout`.
            if is_first:
                with (
                    explaining_a_failed_write(scratch, lambda: source.parent),
                    contextlib.redirect_stdout(io.StringIO()),
                    contextlib.redirect_stderr(io.StringIO()),
                ):
                    ds_to_universal.main(options)
        yield scratch
        dist.barrier()
    finally:
        if is_first:
            shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _reading_universal(wrapper: Any, is_universal: bool) -> Iterator[None]:
    config = wrapper._config
    before, config.load_universal_checkpoint = config.load_universal_checkpoint, is_universal
    try:
        yield
    finally:
        config.load_universal_checkpoint = before


@contextlib.contextmanager
def _without_groups_of_padding(zero: Any) -> Iterator[None]:
    """Hide the last groups if this process holds only their padding, on which stages 1 and 2 fail to load.

    That befalls the small group of norms and biases, when there are many processes.
    """
    groups = zero.optimizer.param_groups
    weights = list(getattr(zero, "bit16_groups", None) or getattr(zero, "bf16_groups", ()))
    while weights and all(weight._hp_mapping is None for weight in weights.pop()):
        zero.optimizer.param_groups = groups[: len(weights)]
    try:
        yield
    finally:
        zero.optimizer.param_groups = groups


def _restore_groups(optimizer: torch.optim.Optimizer, saved_groups: list[dict[str, Any]]) -> None:
    """Give each group its own settings and step count.

    ZeRO-3 loads the first group's settings into all, so that norms would decay, and one step counter for all, which
    each of them would then advance.
    """
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        group.update({key: copy.deepcopy(value) for key, value in saved.items() if key != "params"})
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = copy.deepcopy(state["step"])


@torch.no_grad()
def _restore_frozen_weights(wrapper: Any, source: Path, saved: Layout) -> None:
    """Load the weights that no optimizer holds, such as a reference model's, which the universal format skips."""
    frozen = {name: weight for name, weight in wrapper.module.named_parameters() if not weight.requires_grad}
    if not frozen:
        return
    if any(map(is_sharded, frozen.values())):
        files = [source / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(saved.replicas)]
        parts = [read_without_running(file)["frozen_param_fragments"] or {} for file in files]
    else:
        file = source / f"mp_rank_{dist.get_rank() % saved.replica_size:02d}_model_states.pt"
        parts = [read_without_running(file)["module"]]
    for name, weight in frozen.items():
        if name in parts[0]:  # An adapter's base model is not saved.
            with gathered([weight], keep_changes=True):
                padded = torch.cat([part[name].flatten() for part in parts])
                weight.copy_(padded[: weight.numel()].view_as(weight))
