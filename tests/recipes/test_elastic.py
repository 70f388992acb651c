"""A recipe's run goes on at the same token on another number of processes."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from hf_pretrain.recipes import pretrain_baichuan
from hf_pretrain.runs import Run
from tests.launch import launch

FLAGS = (
    "--max_length 32 --hidden_size 16 --intermediate_size 16 --num_hidden_layers 1 --vocab_size 300 --streaming "
    "--eval_strategy no --max_steps 4 --save_steps 2 --save_total_limit 0 --adam_epsilon 0.01 --learning_rate 0.02"
)


def run(root, batch):
    with mock.patch.object(Run, "show_sample"):
        pretrain_baichuan.main(f"{FLAGS} --data {root}/a.txt --output_dir {root}/run {batch}".split())


def test_a_streamed_run_of_two_processes_goes_on_in_one(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    Path(tmp_path, "a.txt").write_text("\n".join(f"Line {n} is open{' and busy' * (n % 4)}." for n in range(40)))
    launch(run, tmp_path, "--per_device_train_batch_size 3")
    folder, unbroken = tmp_path / "run", tmp_path / "unbroken"
    shutil.move(folder / "checkpoint-4", unbroken)
    (folder / "model.safetensors").unlink()

    with pytest.raises(SystemExit):
        run(tmp_path, "--per_device_train_batch_size 3")
    assert "per_device_train_batch_size 3, gradient_accumulation_steps 2" in capsys.readouterr().err
    run(tmp_path, "--per_device_train_batch_size 3 --gradient_accumulation_steps 2")
    weights = [load_file(each / "model.safetensors") for each in (folder, unbroken)]
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)
    states = [json.loads((each / "trainer_state.json").read_text()) for each in (folder, unbroken)]
    assert states[0]["num_input_tokens_seen"] == states[1]["num_input_tokens_seen"]
