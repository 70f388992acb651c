"""From a launcher's environment and a DeepSpeed file to TrainingArguments under which the processes work together."""

import importlib.util
import os
import shutil
import socket
import sysconfig
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from accelerate.utils import DeepSpeedPlugin, get_int_from_env, parse_flag_from_env
from transformers import TrainingArguments
from transformers.utils import is_torch_xla_available

from hf_pretrain.distributed.deepspeed_config import check_with_deepspeed, use_one_spelling
from hf_pretrain.distributed.deepspeed_files import DeepSpeedFile, read_deepspeed, tensor_parallel_size
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.settings import Setting

_PRECISIONS = ("bf16", "fp16")
_PROCESS_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def launched_processes() -> int:
    """How many processes the launcher started, whether or not they know of each other."""
    return get_int_from_env(_PROCESS_COUNTS, 1)


def deepspeed_layer(chosen: Mapping[str, Any]) -> dict[str, Setting]:
    """What the chosen DeepSpeed file says in place of "auto", as TrainingArguments."""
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
    if settings.get("fsdp") and settings["use_cpu"]:
        raise InputError("FSDP shards nothing on a CPU. Use --deepspeed zero3.")
    file = _chosen_file(settings)
    refuse_split_sequences(settings.get("parallelism_config"), {} if file is None else file.config)
    if file is None:
        return
    if settings.get("fsdp"):
        raise InputError("--fsdp and DeepSpeed both shard the model. Use one of them.")
    _require_deepspeed(settings["use_cpu"])
    _adopt_arguments(file, settings)
    _complete(file, settings)
    use_one_spelling(file.config, file.place)
    check_with_deepspeed(file.config, file.place)
    stage = file.config["zero_optimization"].get("stage", 0)
    check_tensor_parallel_layout(tensor_parallel_size(file.config), stage, launched_processes())
    if settings["use_cpu"]:
        _fit_to_cpu(file.config, settings)
    settings["deepspeed"] = file.config
    _start_deepspeed(settings)
    quieten_deepspeed()


def quieten_deepspeed() -> None:
    """ZeRO-3 draws this warning from torch for every layer of every step."""
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)


def _chosen_file(settings: Mapping[str, Any]) -> DeepSpeedFile | None:
    if source := settings.get("deepspeed"):
        return read_deepspeed(source)
    if not parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return None
    # DeepSpeed was turned on in accelerate's file or flags.
    named = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    return read_deepspeed(DeepSpeedPlugin().deepspeed_config if named == "none" else named)


def _require_deepspeed(on_cpu: bool) -> None:
    if not importlib.util.find_spec("deepspeed"):
        raise InputError("DeepSpeed is not installed. Run `pip install 'hf_pretrain[deepspeed]'`.")
    if on_cpu:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if not shutil.which("ninja"):  # It builds DeepSpeed's kernels, and is in an environment that was not activated.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    # With the first, accelerate would turn DeepSpeed off. With the second, it would refuse the file made here.
    for name in ("ACCELERATE_USE_CPU", "ACCELERATE_CONFIG_DS_FIELDS"):
        os.environ.pop(name, None)


def _adopt_arguments(file: DeepSpeedFile, settings: dict[str, Any]) -> None:
    if any(map(settings.get, _PRECISIONS)):
        for name in _PRECISIONS:
            settings.setdefault(name, False)
    for name, value in file.arguments.items():
        if settings.setdefault(name, value) != value:
            notify_once(f"{file.place}: its {name} of {value} gives way to {settings[name]}.")
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision in _PRECISIONS and not any(map(settings.get, _PRECISIONS)):
        settings[precision] = True


def _complete(file: DeepSpeedFile, settings: Mapping[str, Any]) -> None:
    """Where a file is silent, DeepSpeed would take its own default and pass over the arguments."""
    config = file.config
    config |= dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    for name in _PRECISIONS:
        config.setdefault(name, {})["enabled"] = "auto"
    config["fp16"].pop("fp16", None)  # RWKV's own file has this stray key, which DeepSpeed has come to refuse.
    if "adam" in str(config.get("optimizer", {}).get("type")).lower():
        config["optimizer"].setdefault("params", {}).update(
            dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
        )
    if "optimizer" in config and "optim" in settings:
        notify_once(f"optim is ignored, because {file.place} has an optimizer of its own.")
    if "scheduler" in config:
        notify_once(f"The learning rate follows the scheduler in {file.place}, not the arguments' schedule.")
    if not importlib.util.find_spec("tensorboard") and config.pop("tensorboard", None):
        notify_once(f"{file.place}: its tensorboard section is ignored until you `pip install tensorboard`.")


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


def check_tensor_parallel_layout(size: int, stage: int, processes: int) -> None:
    if processes % size:
        raise InputError(f"Tensor parallelism over {size} processes needs a multiple of that many, not {processes}.")
    if size > 1 and stage == 3:
        raise InputError("Tensor parallelism does not go with ZeRO stage 3 here. Use one of them, or stage 1 or 2.")


def _fit_to_cpu(config: dict[str, Any], settings: dict[str, Any]) -> None:
    from deepspeed.accelerator import get_accelerator

    if settings.get("fp16") and not get_accelerator().is_fp16_supported():
        notify_once("This CPU has no fp16, so the run is in fp32.")
        settings["fp16"] = False
    offloaded = config["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none"
    if str(config.get("optimizer", {}).get("type")).lower() == "adamw" and not offloaded:
        config["optimizer"]["params"].setdefault("torch_adam", True)  # The same steps, with nothing to compile.


def _start_deepspeed(settings: Mapping[str, Any]) -> None:
    """ZeRO-3 shards a model as it is built, so the processes must have met by then."""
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
    """The rows in one optimizer step, over all processes."""
    replicas = args.world_size // (tensor_parallel_size(args.deepspeed) if isinstance(args.deepspeed, dict) else 1)
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * replicas
