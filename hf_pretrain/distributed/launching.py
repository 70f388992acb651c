"""Starting a run: from the launcher's environment and the user's settings to processes that train together."""

import importlib.util
import os
import shutil
import socket
import sysconfig
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from accelerate.utils import DeepSpeedPlugin, get_int_from_env, parse_flag_from_env
from transformers import Trainer, TrainingArguments
from transformers.utils import is_torch_xla_available

from hf_pretrain.distributed.deepspeed_config import (
    check_tensor_parallel_layout,
    complete_config,
    read_as_deepspeed_does,
    silence_deprecations,
)
from hf_pretrain.distributed.deepspeed_engine import DeepSpeedEngine
from hf_pretrain.distributed.deepspeed_files import DeepSpeedFile, read_deepspeed, tensor_parallel_size
from hf_pretrain.distributed.engine import Engine
from hf_pretrain.distributed.fsdp_engine import FSDPEngine
from hf_pretrain.distributed.fsdp_settings import asks_for_fsdp, complete_fsdp_keywords, fsdp_settings
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.settings import Setting

_PROCESS_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def launched_processes() -> int:
    """Count the processes that the launcher started, whether or not they have joined each other."""
    return get_int_from_env(_PROCESS_COUNTS, 1)


def deepspeed_layer(chosen: Mapping[str, Any]) -> dict[str, Setting]:
    """Return the values that the chosen DeepSpeed file has in place of "auto", under TrainingArguments' names."""
    file = _chosen_file(chosen)
    return {} if file is None else file.as_settings()


def prepare_launch(settings: dict[str, Any]) -> None:
    """Change the keywords for `TrainingArguments` into ones that work for the way this process was started."""
    if (tasks := get_int_from_env(["SLURM_STEP_NUM_TASKS"], 1)) > 1 and not os.environ.keys() & set(_PROCESS_COUNTS):
        raise InputError(
            f"srun started {tasks} tasks, and each would train alone. Set WORLD_SIZE, RANK, LOCAL_RANK and MASTER_ADDR "
            "for one run, or WORLD_SIZE=1 for separate ones."
        )
    # Without this, Trainer refuses bf16 on a CPU, and several processes each train alone.
    settings.setdefault("use_cpu", not (torch.accelerator.is_available() or is_torch_xla_available()))
    settings["use_cpu"] |= parse_flag_from_env("ACCELERATE_USE_CPU")
    complete_fsdp_keywords(settings)
    file = _chosen_file(settings)
    refuse_split_sequences(settings.get("parallelism_config"), {} if file is None else file.config)
    if file is None:
        return
    if asks_for_fsdp(settings.get("fsdp")):
        raise InputError("--fsdp and DeepSpeed both shard the model. Use one of them.")
    _require_deepspeed(settings["use_cpu"])
    complete_config(file, settings, launched_processes())
    settings["deepspeed"] = file.config
    _start_deepspeed(settings)
    silence_deprecations()


def tensor_parallel_layer(chosen: Mapping[str, Any]) -> dict[str, Setting]:
    """Return the default DeepSpeed file for a chosen `tensor_parallel_size`, after checking the process count.

    This runs before DeepSpeed starts, and long before a model of many gigabytes is built.
    """
    size, processes = chosen.get("tensor_parallel_size", 1), launched_processes()
    if size > 1 and processes % size:
        raise InputError(
            f"tensor_parallel_size is {size}, which does not divide the number of processes, {processes}. "
            f"Start with `accelerate launch --num_processes {size}`, or pass --tensor_parallel_size 1."
        )
    if size <= 1 or "deepspeed" in chosen or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return {}
    return {"deepspeed": Setting("tensor_parallel", "tensor_parallel_size")}


def settle_tensor_parallel_size(args: TrainingArguments, requested: int | None) -> int:
    """Return the tensor-parallel size: `requested`, which overrides the DeepSpeed file's, or else the file's own.

    Call it only while parsing, since it completes the DeepSpeed settings inside the new `args`.
    """
    if args.deepspeed_plugin is None:
        return requested or 1
    config = args.deepspeed_plugin.deepspeed_config
    if requested == 1:
        config.pop("tensor_parallel", None)
    elif requested:
        config.setdefault("tensor_parallel", {})["autotp_size"] = requested
    size = tensor_parallel_size(config)
    check_tensor_parallel_layout(size, config.get("zero_optimization", {}).get("stage", 0), args.world_size)
    return size


def set_learning_rate(args: TrainingArguments, rate: float) -> None:
    """Change the peak rate, also where it has already replaced a DeepSpeed file's "auto"."""
    args.learning_rate = rate
    config = {} if args.deepspeed_plugin is None else args.deepspeed_plugin.deepspeed_config
    for section, key in ("optimizer", "lr"), ("scheduler", "warmup_max_lr"):
        if key in (values := config.get(section, {}).get("params", {})):
            values[key] = rate


def casts_weights(args: TrainingArguments) -> bool:
    """Whether the engine will cast the weights to the run's precision. Otherwise autocast runs over fp32 weights."""
    return args.deepspeed_plugin is not None


def check_launch(args: TrainingArguments) -> None:
    """Refuse arguments that cannot work as launched, and join the processes if they have not met.

    A trainer calls this before it makes its accelerator, since not all arguments went through `prepare_launch`.
    """
    plugin = args.deepspeed_plugin
    refuse_split_sequences(args.parallelism_config, {} if plugin is None else plugin.deepspeed_config)
    if plugin is not None:
        read_as_deepspeed_does(args)
    if args.world_size == 1 < launched_processes():
        if args.device.type != "cpu":
            raise InputError(
                f"{launched_processes()} processes were started, but on {args.device.type} each would train "
                "alone, into one folder. Start one, or set use_cpu."
            )
        notify_once("use_cpu is turned on, because the processes would otherwise each train alone.")
        args.use_cpu = True
        del args._setup_devices  # A cached property. Asking for the device again joins the processes.
        _ = args.device
    if args.fsdp and plugin is not None:
        raise InputError("fsdp and DeepSpeed both shard the model. Use one of them.")
    if args.fsdp_plugin_args is not None and fsdp_settings(args) is None:
        notify_once("One process has nothing to shard, so it trains without FSDP.")
        args.fsdp = args.fsdp_plugin_args = None


def engine_for(trainer: Trainer) -> Engine:
    """Return the engine that the trainer's accelerator has chosen."""
    if trainer.is_deepspeed_enabled:
        return DeepSpeedEngine(trainer)
    if trainer.args.deepspeed_plugin is not None:
        raise InputError("accelerate's --cpu, or use_cpu in its file, turns DeepSpeed off. Launch without it.")
    settings = fsdp_settings(trainer.args)
    if settings is None or getattr(trainer.model, "is_distributed_loading_by_transformers", False):
        return Engine(trainer)
    return FSDPEngine(trainer, settings)


def _chosen_file(settings: Mapping[str, Any]) -> DeepSpeedFile | None:
    """Read the DeepSpeed file that the settings or accelerate name, if any."""
    if source := settings.get("deepspeed"):
        return read_deepspeed(source)
    if not parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return None
    # DeepSpeed was turned on in accelerate's file or flags.
    named = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    return read_deepspeed(DeepSpeedPlugin().deepspeed_config if named == "none" else named)


def _require_deepspeed(on_cpu: bool) -> None:
    """Check that DeepSpeed is installed, and set up the environment that it needs."""
    if not importlib.util.find_spec("deepspeed"):
        raise InputError("DeepSpeed is not installed. Run `pip install 'hf_pretrain[deepspeed]'`.")
    if on_cpu:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if not shutil.which("ninja"):  # It builds DeepSpeed's kernels, and is in an environment that was not activated.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    # With the first, accelerate would turn DeepSpeed off. With the second, it would refuse the file made here.
    for name in ("ACCELERATE_USE_CPU", "ACCELERATE_CONFIG_DS_FIELDS"):
        os.environ.pop(name, None)


def refuse_split_sequences(parallelism: Any, deepspeed_config: Mapping[str, Any]) -> None:
    """Refuse context and sequence parallelism, whether the arguments, accelerate or a DeepSpeed file ask for it."""
    sizes = {"sequence_parallel_size in the DeepSpeed file": deepspeed_config.get("sequence_parallel_size")}
    for name in ("cp_size", "sp_size"):
        if isinstance(parallelism, Mapping):
            sizes[f"parallelism_config.{name}"] = parallelism.get(name)
        elif parallelism is not None:
            sizes[f"parallelism_config.{name}"] = getattr(parallelism, name, None)
        elif parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
            size = get_int_from_env([f"PARALLELISM_CONFIG_{name.upper()}"], 1)
            sizes[f"accelerate's parallelism_config_{name}"] = size
    for setting, value in sizes.items():
        if value not in (None, 1):
            raise InputError(
                f"{setting} is {value}, but context and sequence parallelism are not supported: these trainers keep "
                "documents apart and count labels over whole rows, and are untested on a row that is split between "
                "processes. Set it to 1, and save memory with activation checkpointing or ZeRO."
            )


def _start_deepspeed(settings: Mapping[str, Any]) -> None:
    """Join the processes now, because ZeRO-3 shards a model as it is built."""
    import deepspeed

    if "LOCAL_RANK" not in os.environ and launched_processes() == 1:  # One device that offloads needs no launcher.
        with socket.create_server(("127.0.0.1", 0)) as server:
            address, port = server.getsockname()
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR=address, MASTER_PORT=str(port))
    if settings["use_cpu"]:  # On a GPU, TrainingArguments sees to it.
        # This kernel serves only DeepSpeed's inference engine. It takes a compiler and a minute to build.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        timeout = timedelta(seconds=settings.get("ddp_timeout", TrainingArguments.ddp_timeout))
        deepspeed.init_distributed("gloo", timeout=timeout, verbose=False)


def global_batch_size(args: TrainingArguments) -> int:
    """Count the rows in one optimizer step, over all processes."""
    replicas = args.world_size // (tensor_parallel_size(args.deepspeed) if isinstance(args.deepspeed, dict) else 1)
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * replicas
