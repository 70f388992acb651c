import os
import signal

import datasets
import pytest
import torch
from safetensors.torch import load_file

from hf_pretrain import InputError, TrainingInterrupted
from tests.launch import launch
from tests.trainers.base.runs import At, saved_steps, send, trained
from tests.trainers.decoders import documents


def on_the_second_process(action):
    return lambda model: os.environ["RANK"] == "1" and action(model)


def spoil_the_loss(model):
    model.transformer.drop.register_forward_hook(lambda module, inputs, output: output * torch.nan)


def stop_resume_and_diverge(folder, engine):
    trained(folder / "unbroken", **engine)
    with pytest.raises(TrainingInterrupted) as stop:
        trained(folder / "run", At("on_step_begin", 2, on_the_second_process(send(signal.SIGTERM))), **engine)
    assert (stop.value.code, saved_steps(folder / "run")) == (143, [2, 3])
    trained(folder / "run", resume=True, **engine)

    with pytest.raises(InputError, match=r"The loss is (nan|not finite) at step 4"):
        trained(folder / "nan", At("on_step_begin", 3, on_the_second_process(spoil_the_loss)), **engine)
    assert saved_steps(folder / "nan") == [2]

    slower = trained(folder / "nan", resume=True, learning_rate=0, **engine)
    return slower.state.global_step


@pytest.mark.parametrize("engine", [{}, {"deepspeed": "zero2"}, {"deepspeed": "zero3"}], ids=["ddp", "zero2", "zero3"])
def test_what_happens_to_one_process_stops_all_and_they_resume(engine, tmp_path):
    def weights(name):
        return load_file(tmp_path / name / "model.safetensors")

    assert launch(stop_resume_and_diverge, tmp_path, engine) == [6, 6]
    torch.testing.assert_close(weights("run/checkpoint-6"), weights("unbroken/checkpoint-6"), atol=0, rtol=0)
    torch.testing.assert_close(weights("nan/checkpoint-6"), weights("nan/checkpoint-2"), atol=0, rtol=0)
    if engine:
        with pytest.raises(InputError, match="engine was ZeRO-., now plain"):  # noqa: RUF043
            trained(tmp_path / "run", resume=True)


PLAIN = {"dropout": 0, "optim": "sgd"}


def stream():
    return datasets.Dataset.from_list(documents([16] * 10)).to_iterable_dataset(num_shards=2)


def go_on_with_two(folder):
    halves = {"per_device_train_batch_size": 1, **PLAIN}
    trained(folder / "two", resume=folder / "one/checkpoint-2", **halves)
    trained(folder / "stream-two", resume=folder / "stream/checkpoint-2", data=stream(), **halves)


def test_another_number_of_processes_goes_on_at_the_same_token(tmp_path):
    trained(tmp_path / "one", **PLAIN)
    trained(tmp_path / "stream", data=stream(), **PLAIN)
    launch(go_on_with_two, tmp_path)
    trained(tmp_path / "one-again", resume=tmp_path / "two/checkpoint-4", **PLAIN)
    one, *others = (
        load_file(tmp_path / name / "checkpoint-6/model.safetensors") for name in ("one", "two", "one-again")
    )
    for other in others:
        torch.testing.assert_close(other, one, atol=1e-6, rtol=0)
    streamed = (load_file(tmp_path / name / "checkpoint-6/model.safetensors") for name in ("stream-two", "stream"))
    torch.testing.assert_close(*streamed, atol=1e-6, rtol=0)
