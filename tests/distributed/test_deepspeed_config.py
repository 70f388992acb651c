import json
from importlib.resources import files

import pytest
import torch
from accelerate.parallelism_config import ParallelismConfig
from transformers import TrainingArguments

from hf_pretrain import CausalLMTrainer, InputError
from hf_pretrain.distributed.deepspeed_config import check_with_deepspeed, use_one_spelling
from hf_pretrain.distributed.deepspeed_files import read_deepspeed
from hf_pretrain.distributed.launching import prepare_launch
from tests.launch import launch, launched_arguments
from tests.trainers.base.runs import At
from tests.trainers.base.stored_models import stored_model
from tests.trainers.base.test_restoring import loaded, new_trainer
from tests.trainers.decoders import assert_same_weights, decoder, documents

pytest.importorskip("deepspeed")
GATHER = "stage3_gather_16bit_weights_on_model_save"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"gather_16bit_weights_on_model_save": True}, {GATHER: True}),
        ({"stage3_gather_fp16_weights_on_model_save": False}, {GATHER: False}),
        ({"gather_16bit_weights_on_model_save": True, GATHER: True}, {GATHER: True}),
        ({"prefetch_bucket_size": "auto"}, {"stage3_prefetch_bucket_size": "auto"}),
        ({"cpu_offload": True, "cpu_offload_param": False}, {"offload_optimizer": {"device": "cpu"}}),
        ({"cpu_offload_param": True, "offload_optimizer": None}, {"offload_param": {"device": "cpu"}}),
        (True, {"stage": 1}),
    ],
)
def test_every_spelling_becomes_the_one_that_transformers_reads(given, expected):
    config = read_deepspeed({"zero_optimization": given}).config
    use_one_spelling(config, "ds.json")
    assert config["zero_optimization"] == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimization": {"max_live_parameters": 1, "stage3_max_live_parameters": 2}}, "twice"),
        ({"zero_optimization": {"stage": 2, "overlap_com": True}}, "zero_optimization.overlap_com: Extra inputs"),
        ({"zero_optimization": {"offload_param": {"device": "disk"}}}, "zero_optimization.offload_param.device"),
        ({"fp16": {"enabled": "auto", "loss_scale_window": "long"}}, "fp16.loss_scale_window"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "cannot be simultaneously enabled"),
        ({"scheduler": {"type": "Cosine"}}, "scheduler.type is 'Cosine'"),
    ],
)
def test_what_deepspeed_rejects_is_one_line(config, message):
    with pytest.raises(InputError, match=rf"^ds.json: .*{message}") as error:
        use_one_spelling(config, "ds.json")
        check_with_deepspeed(config, "ds.json")
    assert "\n" not in str(error.value)


def with_stock_arguments(folder):
    launched_arguments(folder, deepspeed="zero3")  # Makes the processes meet.

    def trainer(config, **changes):
        config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 2}} | config
        args = TrainingArguments(folder, deepspeed=config, use_cpu=True, max_steps=1, save_strategy="no", **changes)
        return CausalLMTrainer(decoder("llama"), args, train_dataset=documents([8] * 2), max_length=8)

    zero = {"stage": 3, "gather_16bit_weights_on_model_save": False, "param_persistence_threshold": "auto"}
    other_spelling = trainer({"zero_optimization": zero, "bfloat16": {"enabled": "auto"}}, bf16=True)
    other_spelling.train()
    other_spelling.save_model()
    assert other_spelling.deepspeed.zero_param_persistence_threshold() == 160
    assert other_spelling.deepspeed.bfloat16_enabled()

    with pytest.raises(InputError, match="context and sequence parallelism"):
        trainer({"sequence_parallel_size": 2}, bf16=True)
    with pytest.raises(InputError, match="optimizer is None, but must be a section"):
        trainer({"optimizer": None}, bf16=True)
    with pytest.raises(InputError, match=r"DeepSpeed rejects this: .*warmup_lenght"):
        scheduler = {"type": "WarmupLR", "params": {"warmup_lenght": 3}}
        trainer({"scheduler": scheduler, "bf16": {"enabled": True}}, bf16=True).train()


def test_the_trainer_reads_a_file_as_the_recipes_do(tmp_path):
    launch(with_stock_arguments, tmp_path, processes=1)
    assert (tmp_path / "model.safetensors").is_file()


@pytest.mark.parametrize("name", ["cp_size", "sp_size"])
def test_rows_are_not_split_between_processes(name, arguments, monkeypatch):
    with pytest.raises(InputError, match=f"parallelism_config.{name} is 2, but context and sequence parallelism"):
        CausalLMTrainer(decoder("llama"), arguments(parallelism_config=ParallelismConfig(**{name: 2})))
    with pytest.raises(InputError, match="sequence_parallel_size in the DeepSpeed file is 2"):
        prepare_launch({"deepspeed": {"sequence_parallel_size": 2}})
    monkeypatch.setenv("ACCELERATE_USE_PARALLELISM_CONFIG", "true")
    monkeypatch.setenv(f"PARALLELISM_CONFIG_{name.upper()}", "2")
    with pytest.raises(InputError, match=f"accelerate's parallelism_config_{name} is 2"):
        CausalLMTrainer(decoder("llama"), arguments())


def without_fp32_accumulation(name):
    config = json.loads((files("hf_pretrain.ds_configs") / f"{name}.json").read_text())
    del config["data_types"]
    return config


def accumulated_gradient(folder, engine):
    """Of one weight, from a gradient of 1 and eight of 1/512. Added up in bf16, the small ones are all lost."""
    from deepspeed.utils import safe_get_full_fp32_param

    settings = {"bf16": True, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    args = launched_arguments(
        folder,
        deepspeed=engine,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=9,
        save_strategy="no",
        **settings,
    )
    trainer = CausalLMTrainer(stored_model("llama"), args, train_dataset=documents([8] * 18), max_length=8)
    weight, scales = trainer.model.model.norm.weight, iter([1] + [1 / 512] * 8)
    weight.register_hook(lambda gradient: torch.full_like(gradient, next(scales)))
    before = []
    trainer.add_callback(At("on_step_begin", 0, lambda model: before.append(safe_get_full_fp32_param(weight).clone())))
    trainer.train()
    return (before[0] - safe_get_full_fp32_param(weight)).mean().item()


@pytest.mark.parametrize("name", ["zero1", "zero2_offload", "zero3"])
def test_the_shipped_files_accumulate_in_fp32(name, tmp_path):
    assert launch(accumulated_gradient, tmp_path, name) == [pytest.approx(1 + 8 / 512, abs=1e-5)] * 2


def resumed_in_bf16(folder, earlier, now):
    for name, engine, checkpoint in [("unbroken", earlier, None), ("resumed", now, folder / "unbroken/checkpoint-1")]:
        trainer = new_trainer(folder / name, lambda: loaded(folder / "start"), engine, bf16=True, max_steps=2)
        trainer.train(checkpoint)


@pytest.mark.parametrize("began_in_fp32", [True, False])
def test_a_run_resumes_with_the_accumulation_that_it_began_with(began_in_fp32, tmp_path):
    stored_model("llama").save_pretrained(tmp_path / "start")
    launch(resumed_in_bf16, tmp_path, "zero1" if began_in_fp32 else without_fp32_accumulation("zero1"), "zero1")
    assert_same_weights(loaded(tmp_path / "resumed/checkpoint-2"), loaded(tmp_path / "unbroken/checkpoint-2"), atol=0)
