"""Sets `hf-pretrain plan`'s estimates beside the measured peaks of small runs on a CPU.

python -m benchmarks.plan

The peak is that of torch's allocator in the first process, from building the model to the end of the second step.
"""

import gc
import itertools
import tempfile
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import CausalLMTrainer, GeneformerTrainer
from hf_pretrain.runs import built_in_shards
from hf_pretrain.runs.planning.job import job_class
from hf_pretrain.runs.planning.memory import STRATEGIES, estimate
from tests.launch import launch, launched_arguments

_LENGTH, _VOCABULARY = 256, 4096
_SIZES = {"vocab_size": _VOCABULARY, "hidden_size": 256, "num_hidden_layers": 4}
MODELS: dict[str, dict[str, Any]] = {
    "baichuan": _SIZES | {"intermediate_size": 688, "num_attention_heads": 4},
    "rwkv4": _SIZES,
    "gpt2": _SIZES | {"num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 0, "attn_pdrop": 0},
    "bert": _SIZES | {"intermediate_size": 512, "num_attention_heads": 4, "hidden_act": "relu"},
}
CASES = [
    *((model_type, "ddp", 1, 8, {}) for model_type in MODELS),
    ("baichuan", "ddp", 1, 8, {"bf16": True}),
    ("baichuan", "ddp", 1, 8, {"activation_checkpointing": True}),
    *(("baichuan", engine, 2, 1, {}) for engine in ("ddp", "zero1", "zero2", "zero3", "fsdp")),
    *(("baichuan", engine, 2, 1, {"bf16": True}) for engine in ("zero1", "zero2", "zero3", "fsdp")),
]


def planned_and_measured(model_type: str, engine: str, devices: int, batch_size: int, flags: dict) -> tuple[float, int]:
    with torch.device("meta"):
        model = _build(model_type)
    kind = job_class(None, model_type)
    job = kind(model=model, max_length=_LENGTH, half_precision="bf16" in flags, on_cpu=True, devices=devices)
    chosen = next(known for known in STRATEGIES if known.name == engine)
    planned = estimate(job, chosen, batch_size, recomputing="activation_checkpointing" in flags).total
    sharding = {"ddp": {}, "fsdp": {"fsdp": True}}.get(engine, {"deepspeed": engine})
    settings = flags | {"per_device_train_batch_size": batch_size} | sharding
    measured = launch(_peak, model_type, settings, processes=devices)[0] if devices > 1 else _peak(model_type, settings)
    return planned, measured


def _build(model_type: str) -> torch.nn.Module:
    auto_class = AutoModelForMaskedLM if model_type == "bert" else AutoModelForCausalLM
    return auto_class.from_config(AutoConfig.for_model(model_type, **MODELS[model_type]))


def _peak(model_type: str, settings: dict) -> int:
    rows = [{"input_ids": row} for row in np.random.default_rng(0).integers(2, _VOCABULARY, (32, _LENGTH)).tolist()]
    gc.collect()  # What an earlier run frees during this one would be subtracted.
    with tempfile.TemporaryDirectory() as folder:
        args = launched_arguments(folder, max_steps=2, gradient_accumulation_steps=2, save_strategy="no", **settings)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            with built_in_shards(args):
                model = _build(model_type)
            if model_type == "bert":
                genes = {"<pad>": 0, "<mask>": 1} | {f"gene-{index}": index for index in range(2, _VOCABULARY)}
                GeneformerTrainer(model, args, train_dataset=rows, token_dictionary=genes).train()
            else:
                CausalLMTrainer(model, args, train_dataset=rows, max_length=_LENGTH).train()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def main() -> None:
    rows = []
    for case in CASES:
        planned, measured = planned_and_measured(*case)
        sizes = f"{planned / 2**20:.0f}", f"{measured / 2**20:.0f}", f"{planned / measured:.2f}"
        rows.append([*case[:4], ", ".join(case[4]), *sizes])
    print(describe_machine(("torch", "transformers", "deepspeed")))
    print(markdown_table(["model", "engine", "devices", "batch", "flags", "planned MiB", "measured", "ratio"], rows))


if __name__ == "__main__":
    main()
