import multiprocessing
import os
import signal

import pytest
import torch

from hf_pretrain import InputError, TrainingInterrupted
from tests.trainers.base.runs import At, saved_steps, send, trained, trainer_in
from tests.trainers.decoders import assert_same_weights, logged


def spoil_gradient(model):
    hook = model.lm_head.weight.register_hook(lambda gradient: (hook.remove(), gradient * torch.inf)[1])


@pytest.mark.parametrize(
    ("number", "event", "step", "saved"),
    [
        (signal.SIGINT, "on_step_begin", 2, [2, 3]),
        (signal.SIGTERM, "on_substep_end", 0, [1]),
        (signal.SIGTERM, "on_pre_optimizer_step", 4, [2, 4, 5]),
        (signal.SIGTERM, "on_save", 2, [2, 3]),
        (signal.SIGTERM, "on_step_end", 4, [2, 4]),
    ],
)
def test_a_signal_saves_at_the_end_of_the_step_and_exits_as_interrupted(number, event, step, saved, tmp_path):
    handler = signal.getsignal(number)
    with pytest.raises(TrainingInterrupted) as stop:
        trained(tmp_path, At(event, step, send(number)), gradient_accumulation_steps=2)
    assert stop.value.code == 128 + number
    assert saved_steps(tmp_path) == saved
    assert signal.getsignal(number) == handler
    unbroken = trained(tmp_path / "unbroken", gradient_accumulation_steps=2)
    assert_same_weights(trained(tmp_path, resume=True, gradient_accumulation_steps=2).model, unbroken.model, atol=0)


def test_a_signal_saves_even_where_nothing_else_is_saved(tmp_path):
    with pytest.raises(TrainingInterrupted):
        trained(tmp_path, At("on_step_end", 3, send(signal.SIGTERM)), save_strategy="no", enable_jit_checkpoint=True)
    assert saved_steps(tmp_path) == [3]


def test_loader_workers_outlive_a_signal_to_the_whole_job(tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)  # From now on, torch starts a thread in each worker before `worker_init_fn` runs.
    torch.set_num_threads(threads)

    def signal_every_process(model):
        workers = [worker.pid for worker in set(multiprocessing.active_children()) - others]
        assert len(workers) == 2
        os.system(f"kill -TERM {os.getpid()} {workers[0]} {workers[1]}; sleep 0.2")

    others = set(multiprocessing.active_children())
    with pytest.raises(TrainingInterrupted):
        trained(tmp_path, At("on_step_begin", 2, signal_every_process), dataloader_num_workers=2)
    assert saved_steps(tmp_path) == [2, 3]


def test_a_second_ctrl_c_stops_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.distributed.signals._SECONDS_OF_ECHO", -1)
    with pytest.raises(KeyboardInterrupt) as stop:
        trained(tmp_path, At("on_step_begin", 2, send(signal.SIGINT)), At("on_step_end", 3, send(signal.SIGINT)))
    assert not isinstance(stop.value, TrainingInterrupted)
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize(
    ("event", "step", "spoil", "message"),
    [
        ("on_step_begin", 3, lambda model: model.lm_head.weight.data.fill_(torch.nan), "The loss is nan at step 4"),
        ("on_step_begin", 3, spoil_gradient, "The gradient norm is (nan|inf) at step 4"),
        ("on_step_end", 4, lambda model: model.lm_head.weight.data[0].fill_(torch.inf), "not finite at step 4"),
    ],
)
def test_numbers_that_are_not_finite_stop_the_run_before_a_save(event, step, spoil, message, tmp_path):
    with pytest.raises(InputError, match=f"{message}.*resume from .*checkpoint-2"):
        trained(tmp_path, At(event, step, spoil), save_total_limit=1)
    assert saved_steps(tmp_path) == [2]


def test_a_checkpoint_whose_next_step_fails_does_not_displace_the_one_before(tmp_path):
    with pytest.raises(InputError, match="at step 5"):
        trained(tmp_path, At("on_step_begin", 4, spoil_gradient), save_total_limit=1)
    assert saved_steps(tmp_path) == [2, 4]


def test_a_step_that_the_loss_scaler_skips_is_no_error(tmp_path):
    trainer = trainer_in(tmp_path, At("on_step_begin", 3, spoil_gradient))
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4)
    trainer.train()
    assert trainer.accelerator.scaler.get_scale() == 2
    assert saved_steps(tmp_path) == [2, 4, 6]


def test_a_signal_at_the_end_of_an_epoch_loses_no_evaluation(tmp_path):
    by_epoch = {"max_steps": 10, "eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    with pytest.raises(TrainingInterrupted):
        trained(tmp_path, At("on_step_end", 5, send(signal.SIGTERM)), **by_epoch)
    assert saved_steps(tmp_path) == [5]
    resumed, unbroken = trained(tmp_path, resume=True, **by_epoch), trained(tmp_path / "unbroken", **by_epoch)
    assert logged(resumed, "eval_loss") == logged(unbroken, "eval_loss")
    assert_same_weights(resumed.model, unbroken.model, atol=0)
