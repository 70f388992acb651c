import json

import pytest

from hf_pretrain.distributed.deepspeed_files import read_deepspeed
from hf_pretrain.errors import InputError

FILE = {
    "train_micro_batch_size_per_gpu": 3,
    "gradient_clipping": "auto",
    "bfloat16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.9, 0.95]}},
    "zero_optimization": {"stage": 2},
}


def test_values_become_arguments_and_auto_takes_their_places():
    _, config, arguments = read_deepspeed(FILE)
    assert arguments == {
        "per_device_train_batch_size": 3,
        "bf16": True,
        "learning_rate": 1e-3,
        "adam_beta1": 0.9,
        "adam_beta2": 0.95,
    }
    assert config["optimizer"]["params"] == {"lr": "auto", "betas": "auto"}
    assert FILE["train_micro_batch_size_per_gpu"] == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_editors_save_it(encoding, newline, tmp_path):
    (path := tmp_path / "ds.json").write_text(json.dumps(FILE, indent=2) + "\n\n", encoding, newline=newline)
    assert read_deepspeed(path)[1:] == read_deepspeed(FILE)[1:]


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3", "zero2_offload", "zero3_offload", "tensor_parallel"])
def test_the_shipped_files_leave_everything_to_the_arguments(name):
    assert read_deepspeed(name).arguments == {}


def test_a_total_batch_is_shared_out(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    file = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 3}
    assert read_deepspeed(file).arguments["gradient_accumulation_steps"] == 2
    assert read_deepspeed(file | {"tensor_parallel": {"autotp_size": 2}}).arguments["gradient_accumulation_steps"] == 4
    with pytest.raises(InputError, match="train_batch_size is 25"):
        read_deepspeed(file | {"train_batch_size": 25})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("zero4", "Did you mean zero"),
        ("{}", "holds no settings"),
        ('{"zero_optimization": {"stage": 2}', "line 1: not valid JSON"),
        ('{"zero_optimisation": {"stage": 2}}', "Did you mean zero_optimization"),
        ('{"zero_optimization": 2}', "must be a section"),
        ('{"fp16": {}, "fp16": {}}', "fp16 is set twice"),
        ('{"tensor_parallel": {"autotp_size": "two"}}', "must be a number of processes"),
    ],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(InputError, match=message):
        read_deepspeed(source)
