"""What the user asks of FSDP, in `fsdp_config` or in accelerate's config file, and how accelerate is kept out of it.

accelerate runs FSDP only on GPUs, and turns it into DDP on CPUs without a word. `FSDPEngine` calls `fully_shard`
itself, so accelerate must take the run for plain data parallelism.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.utils import get_int_from_env, parse_flag_from_env, patch_environment
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from hf_pretrain.distributed.shards import SHARD_DIMENSION
from hf_pretrain.errors import InputError, check_range, did_you_mean, notify_once
from hf_pretrain.files.settings import read_settings

# For each strategy, whether a layer's weights are freed after its forward pass, and which processes share them out.
# FSDP2 spells the first two as booleans, and accelerate's files also number FSDP1's.
_STRATEGIES = {
    **dict.fromkeys(("true", "full_shard", "1"), (True, "all")),
    **dict.fromkeys(("false", "shard_grad_op", "2"), (False, "all")),
    **dict.fromkeys(("no_shard", "3"), (False, "none")),
    **dict.fromkeys(("hybrid_shard", "4"), (True, "machine")),
    **dict.fromkeys(("hybrid_shard_zero2", "5"), (False, "machine")),
}
_RENAMED = {"offload_params": "cpu_offload", "transformer_cls_to_wrap": "transformer_layer_cls_to_wrap"}
_READ = (
    *("version", "reshard_after_forward", "sharding_strategy", "cpu_offload", "activation_checkpointing"),
    *("auto_wrap_policy", "transformer_layer_cls_to_wrap", "state_dict_type"),
)
# Trainer's own defaults, and what only tunes FSDP1 or accelerate's loading.
_WITHOUT_EFFECT = (
    *("min_num_params", "xla", "xla_fsdp_v2", "xla_fsdp_grad_ckpt", "xla_fsdp_settings", "cpu_ram_efficient_loading"),
    *("sync_module_states", "use_orig_params", "forward_prefetch", "backward_prefetch", "limit_all_gathers"),
)
_STATE_DICT_TYPES = ("FULL_STATE_DICT", "SHARDED_STATE_DICT")


@dataclass(frozen=True, kw_only=True)
class FSDPSettings:
    """How a model is sharded.

    Args:
        shards: The processes that share out one copy of the weights. Those with the same part average their gradients.
        reshard_after_forward: Free a layer's gathered weights after its forward pass, as ZeRO-3 does.
        layer_classes: The modules whose weights are gathered together. None stands for the model's own layers.
        gathers_checkpoints: Whether a checkpoint also holds the model as `save_pretrained` writes it.
    """

    device_type: str
    processes: int
    shards: int
    reshard_after_forward: bool
    cpu_offload: bool
    activation_checkpointing: bool
    layer_classes: tuple[str, ...] | None
    gathers_checkpoints: bool

    @property
    def mesh(self) -> DeviceMesh:
        """The processes' layout. Every process must ask for it."""
        return _mesh(self.device_type, self.processes // self.shards, self.shards)


def asks_for_fsdp(fsdp: Any) -> bool:
    """Whether the `fsdp` argument or accelerate's launcher turns FSDP on."""
    return bool(fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")


def fsdp_settings(args: TrainingArguments) -> FSDPSettings | None:
    """Return the run's settings, or None if it does not use FSDP. That of PyTorch/XLA is left to Trainer."""
    if not asks_for_fsdp(args.fsdp) or args.parallel_mode != ParallelMode.DISTRIBUTED:
        return None
    config = _launchers_config() | (_checked(args.fsdp_config) if args.fsdp else {})
    if config.get("xla"):
        return None
    reshards, among = _strategy(config)
    per_machine = get_int_from_env(["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"], args.world_size)
    shards = _requested_shards(args) or {"all": args.world_size, "machine": per_machine, "none": 1}[among]
    state_dict_type = config.get("state_dict_type", "FULL_STATE_DICT")
    if state_dict_type not in _STATE_DICT_TYPES:
        raise InputError(f"FSDP's state_dict_type is {state_dict_type}. Use {' or '.join(_STATE_DICT_TYPES)}.")
    if str(config.get("version")) == "1":
        notify_once("FSDP version 1 runs as FSDP2, with the same sharding.")
    return FSDPSettings(
        device_type=args.device.type,
        processes=args.world_size,
        shards=shards,
        reshard_after_forward=reshards,
        cpu_offload=_is_on(config, "cpu_offload") and args.device.type != "cpu",
        activation_checkpointing=_is_on(config, "activation_checkpointing"),
        layer_classes=_layer_classes(config),
        gathers_checkpoints=state_dict_type == "FULL_STATE_DICT",
    )


def complete_fsdp_keywords(settings: dict[str, Any]) -> None:
    """Put all of a recipe's FSDP settings into `fsdp_config`, in a form that `TrainingArguments` accept."""
    words = settings["fsdp"].lower().split() if isinstance(settings.get("fsdp"), str) else []
    if words == ["false"]:
        settings["fsdp"] = None
    if not settings.get("fsdp"):
        if settings.get("fsdp_config"):
            notify_once("fsdp_config is ignored without --fsdp.")
            settings["fsdp_config"] = None
        return
    config = _checked(_read_config(settings.get("fsdp_config") or {}))
    for word in words:
        if word == "offload":
            config.setdefault("cpu_offload", True)
        elif word in _STRATEGIES:
            config.setdefault("sharding_strategy", word)
        elif word != "auto_wrap":
            raise InputError(f"--fsdp: {word} is no way to shard.{did_you_mean(word, [*_STRATEGIES, 'offload'])}")
    if str(config.get("reshard_after_forward", True)).lower() not in ("true", "false"):
        config["sharding_strategy"] = config.pop("reshard_after_forward")  # Trainer takes names only for FSDP1.
    _strategy(config)
    if "cpu_offload" in config:
        config["cpu_offload"] = _is_on(config, "cpu_offload")
    if config.get("cpu_offload") and not settings["use_cpu"]:
        # Offloaded gradients are clipped on the CPU. With these, accelerate starts gloo beside NCCL.
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_OFFLOAD_PARAMS="true")
    settings.update(fsdp=True, fsdp_config=config)


@contextlib.contextmanager
def hidden_from_accelerate(args: TrainingArguments) -> Iterator[None]:
    """Inside, a new accelerator sees neither FSDP nor its layout."""
    if not asks_for_fsdp(args.fsdp) or (args.fsdp and args.fsdp_config.get("xla")):
        yield
        return
    shown = args.fsdp_plugin_args, args.parallelism_config
    args.fsdp_plugin_args = args.parallelism_config = None
    try:
        with patch_environment(accelerate_use_fsdp="false", accelerate_use_parallelism_config="false"):
            yield
    finally:
        args.fsdp_plugin_args, args.parallelism_config = shown


@functools.cache
def _mesh(device_type: str, replicas: int, shards: int) -> DeviceMesh:
    if replicas == 1:
        return init_device_mesh(device_type, (shards,), mesh_dim_names=(SHARD_DIMENSION,))
    return init_device_mesh(device_type, (replicas, shards), mesh_dim_names=("replicas", SHARD_DIMENSION))


def _read_config(source: str | Mapping[str, Any]) -> Mapping[str, Any]:
    """Read `--fsdp_config`: a mapping, JSON text, or the name of a JSON or YAML file."""
    if not isinstance(source, str):
        return source
    if not source.lstrip().startswith("{"):
        return {name: setting.value for name, setting in read_settings(Path(source).expanduser()).items()}
    try:
        return json.loads(source)
    except ValueError as error:
        raise InputError(f"fsdp_config is not valid JSON ({error}).") from None


def _checked(config: Any) -> dict[str, Any]:
    """Return `fsdp_config` under Trainer's names, with a notice for each key that means nothing here."""
    named = {name.removeprefix("fsdp_"): value for name, value in config.items() if value is not None}
    named = {_RENAMED.get(name, name): value for name, value in named.items()}
    for name in named:
        if name not in (*_READ, *_WITHOUT_EFFECT):
            notify_once(f"fsdp_config: {name} is ignored.{did_you_mean(name, _READ)}")
    return named


def _launchers_config() -> dict[str, Any]:
    """Return the settings of accelerate's config file, which its launcher passes on as variables."""
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return {}
    if os.environ.get("FSDP_IGNORED_MODULES"):
        notify_once("fsdp_ignored_modules is ignored: every weight is sharded.")
    names = {name: name for name in _READ} | _RENAMED
    found = {own: os.environ[key] for name, own in names.items() if (key := f"FSDP_{name.upper()}") in os.environ}
    return {name: value for name, value in found.items() if value.lower() != "none"}


def _strategy(config: Mapping[str, Any]) -> tuple[bool, str]:
    """Combine the two keys that name a strategy. The launcher sets both, and the unused one to the default."""
    chosen = []
    for key in "sharding_strategy", "reshard_after_forward":
        name = str(config.get(key, True)).lower().lstrip("_")
        if name not in _STRATEGIES:
            known = ", ".join(each for each in _STRATEGIES if not each.isdigit())
            raise InputError(f"FSDP's {key} is {config[key]}, but must be one of {known}.")
        chosen.append(_STRATEGIES[name])
    return all(reshards for reshards, _ in chosen), next((among for _, among in chosen if among != "all"), "all")


def _requested_shards(args: TrainingArguments) -> int | None:
    """Return the size of a group of shards, if a `ParallelismConfig` gives it."""
    given, sizes = args.parallelism_config, {}
    for name in "dp_replicate_size", "dp_shard_size", "tp_size":
        if given is not None:
            size = given.get(name) if isinstance(given, Mapping) else getattr(given, name)
        else:
            size = get_int_from_env([f"PARALLELISM_CONFIG_{name.upper()}"], 1)
        sizes[name] = 1 if size is None else size
        check_range(name, sizes[name], int, at_least=1)
    replicas, shards, tensor_parallel = sizes.values()
    if tensor_parallel > 1:
        raise InputError("FSDP is not combined with tensor parallelism. Set tp_size to 1.")
    if replicas == shards == 1:
        return None
    if args.world_size % (replicas * shards) or (min(replicas, shards) > 1 and replicas * shards != args.world_size):
        raise InputError(
            f"dp_replicate_size {replicas} and dp_shard_size {shards} do not fit {args.world_size} processes. Their "
            "product must be that number."
        )
    return shards if shards > 1 else args.world_size // replicas


def _layer_classes(config: Mapping[str, Any]) -> tuple[str, ...] | None:
    policy, names = config.get("auto_wrap_policy"), config.get("transformer_layer_cls_to_wrap")
    if policy == "NO_WRAP":
        return ()
    if policy == "SIZE_BASED_WRAP":
        notify_once("SIZE_BASED_WRAP is ignored: FSDP gathers the model's layers one by one.")
        return None
    text = names if isinstance(names, str) else ",".join(names or ())
    return tuple(text.replace(",", " ").split()) or None


def _is_on(config: Mapping[str, Any], name: str) -> bool:
    return str(config.get(name)).lower() in ("true", "1", "yes", "on")
