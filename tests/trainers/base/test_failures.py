"""Bad data saves the run before it ends it, bad steps can be skipped, and a report that fails ends nothing."""

import contextlib
import functools
import math
import multiprocessing
import os
import random
import signal
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import IterableDataset
from transformers import PrinterCallback

from hf_pretrain import CausalLMTrainer, InputError, TrainingDiverged, TrainingInterrupted
from hf_pretrain.trainers.callbacks import SampleGeneration
from hf_pretrain.trainers.callbacks.curves import draw_runs
from tests.launch import launch, outcomes_of
from tests.trainers.base.runs import At, saved_steps, send, trained, trainer_in
from tests.trainers.base.test_background_saves import hold_writes_until_waited_for, saving
from tests.trainers.cells import berts
from tests.trainers.decoders import VOCAB, assert_same_weights, documents, logged
from tests.trainers.rl.plain import PROMPTS, count_a, policy, ppo_trainer

IN_ORDER = {"train_sampling_strategy": "sequential", "save_strategy": "no"}


def with_unknown_id(row, rows=24):
    data = documents([16] * rows)
    data[row]["input_ids"][3] = VOCAB
    return data


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        for example in self.examples:
            if isinstance(example, Exception):
                raise example
            yield example


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.text.blocks._ROWS_IN_A_BLOCK", 3)
    monkeypatch.setattr("hf_pretrain.data.text.blocks._FEWEST_TOKENS_IN_A_BLOCK", 1)
    monkeypatch.setattr("hf_pretrain.data.text.streams._DOCUMENTS_AT_ONCE", 1)
    monkeypatch.setattr("hf_pretrain.data.text.streams._EXAMPLES_TO_SAMPLE", 1)


def stream_that_breaks(at):
    return Stream([*documents([16] * at), OSError("the disk is gone")])


def resume_a_broken_stream(folder, at, step, error):
    """The rows that the failed step had taken must not be lost."""
    with pytest.raises(error, match="the disk is gone") as failure:
        trained(folder, data=stream_that_breaks(at), **IN_ORDER)
    assert failure.value.__notes__ == [f"The run is saved at step {step}, in {folder}/checkpoint-{step}."]
    whole = Stream(documents([16] * 24))
    resumed = trained(folder, resume=True, data=whole, **IN_ORDER)
    assert_same_weights(resumed.model, trained(folder / "unbroken", data=whole, **IN_ORDER).model, atol=0)


def test_a_stream_that_breaks_is_saved_where_its_last_step_ended(small_blocks, tmp_path):
    resume_a_broken_stream(tmp_path, at=10, step=4, error=OSError)


def test_a_mistake_before_the_first_step_saves_nothing(tmp_path):
    with pytest.raises(InputError, match="token id"):
        trained(tmp_path, data=with_unknown_id(0), **IN_ORDER)
    assert saved_steps(tmp_path) == []


def test_a_save_that_fails_too_does_not_hide_the_mistake(tmp_path):
    spoil = At("on_step_end", 2, lambda model: model.lm_head.weight.data.fill_(torch.nan))
    with pytest.raises(InputError, match=r"token id.*Step 2 could not be saved: Some weights are not finite"):
        trained(tmp_path, spoil, data=with_unknown_id(4), **IN_ORDER)


def test_a_workers_error_for_a_cell_is_one_line(arguments, tmp_path):
    def collate(examples):
        if len(examples[0]["input_ids"]) == berts.LENGTHS[5]:
            raise InputError("cells.h5ad, row 5: is damaged.")
        return berts.hide_thirds(examples)

    args = arguments(per_device_train_batch_size=1, dataloader_num_workers=1, **IN_ORDER)
    with pytest.raises(InputError, match=r"^cells.h5ad, row 5: is damaged. The run is saved at step 4, in \S+$"):
        berts.train(berts.bert(), args, data_collator=collate)


def test_a_worker_that_dies_within_a_step_lets_it_end(tmp_path):
    def kill_the_worker(model):
        (worker,) = set(multiprocessing.active_children()) - others
        os.kill(worker.pid, signal.SIGKILL)
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        time.sleep(0.05)

    others, kill = set(multiprocessing.active_children()), At("on_pre_optimizer_step", 1, kill_the_worker)
    with pytest.raises(InputError, match=r"worker .* Killed.*saved at step 2"):
        trained(tmp_path, kill, dataloader_num_workers=1, save_strategy="no")
    assert_same_weights(trained(tmp_path, resume=True).model, trained(tmp_path / "unbroken").model, atol=0)


def test_a_reward_that_fails_within_a_round_resumes_exactly(arguments, tmp_path):
    def ppo(failing_call=None):
        calls = []

        def reward(outputs):
            noisy = [count + random.random() for count in count_a(outputs)]
            calls.append(outputs)
            return [float("nan")] * len(noisy) if len(calls) == failing_call else noisy

        args = arguments(max_steps=5, per_device_train_batch_size=2)
        return ppo_trainer(policy("gpt2"), args, reward, PROMPTS, num_rollouts=4, chunk_size=2, ppo_epochs=1)

    with pytest.raises(InputError, match=r"Rewards must be finite.*saved at step 2"):
        ppo(failing_call=4).train()
    unbroken, resumed = ppo(), ppo()
    unbroken.train()
    resumed.train(True)
    assert_same_weights(resumed.model, unbroken.model, atol=0)
    assert logged(resumed, "reward") == logged(unbroken, "reward")


def test_ppo_obeys_the_clock_and_a_signal_though_each_step_takes_all_prompts(arguments):
    args = arguments(max_steps=5, per_device_train_batch_size=2)
    keywords = {"save_minutes": 1e-9, "callbacks": [At("on_step_begin", 1, send(signal.SIGTERM))]}
    with pytest.raises(TrainingInterrupted):
        ppo_trainer(policy("gpt2"), args, count_a, PROMPTS[:2], keywords, num_rollouts=2, ppo_epochs=1).train()
    assert saved_steps(args.output_dir) == [1, 2]


# Skipping


class Unlucky(CausalLMTrainer):
    """On the last process, step 3 has a NaN loss, step 4 an infinite gradient, and step 11 a spike."""

    def __init__(self, **keywords):
        super().__init__(max_length=16, skip_nonfinite=True, skip_spikes=20, **keywords)

    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        step = self.state.global_step + 1 if self.args.process_index == self.args.world_size - 1 else None
        if step == 4:
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss * (1000 if step == 11 else 1) + (torch.nan if step == 3 else 0)


def skip_and_resume(folder, **engine):
    def weights(step, run="unbroken"):
        return load_file(folder / run / f"checkpoint-{step}/model.safetensors")

    def changed(first, last):
        return any(not torch.equal(weight, weights(last)[name]) for name, weight in weights(first).items())

    settings = {"kind": Unlucky, "max_steps": 12, "weight_decay": 0.1, "save_strategy": "no", **engine}
    saves = At("on_step_end", 0, None)
    saves.on_step_end = lambda args, state, control, **_: vars(control).update(
        should_save=state.global_step in (2, 4, 10, 11, 12)
    )
    unbroken = trained(folder / "unbroken", saves, **settings)
    assert [changed(*steps) for steps in ((2, 4), (4, 10), (10, 11), (11, 12))] == [False, True, False, True]
    assert logged(unbroken, "skipped_nonfinite") == [0, 0, 1] + [2] * 9
    assert logged(unbroken, "skipped_spikes") == [0] * 10 + [1, 1]
    assert logged(unbroken, "learning_rate") == pytest.approx([0.01 * left / 12 for left in range(12, 0, -1)], abs=1e-3)

    resumed = trained(folder / "resumed", saves, resume=folder / "unbroken/checkpoint-10", **settings)
    torch.testing.assert_close(weights(12, "resumed"), weights(12), atol=0, rtol=0)
    assert [logged(resumed, name)[-1] for name in ("skipped_nonfinite", "skipped_spikes")] == [2, 1]


def test_bad_steps_are_skipped_and_counted_across_a_resume(tmp_path, caplog):
    skip_and_resume(tmp_path)
    assert "The loss is nan at step 3, so that step is skipped." in caplog.text


def nan_in_steps(trainer, *steps):
    compute = trainer.compute_loss
    trainer.compute_loss = lambda *args, **kwargs: (
        compute(*args, **kwargs) * (torch.nan if trainer.state.global_step + 1 in steps else 1)
    )
    return trainer


def test_a_skipped_step_does_not_lower_the_logged_loss(tmp_path):
    def losses(logging_steps):
        trainer = nan_in_steps(trainer_in(tmp_path, max_steps=4, logging_steps=logging_steps, **IN_ORDER), 3)
        trainer.skip_nonfinite = True
        trainer.train()
        return logged(trainer, "loss")

    first, second, third, fourth = losses(1)
    assert math.isnan(third)
    assert losses(2) == pytest.approx([(first + second) / 2, fourth])


def test_ppo_and_cells_skip_a_step_and_resume_exactly(arguments):
    args = functools.partial(arguments, max_steps=4, per_device_train_batch_size=2, save_strategy="steps", save_steps=2)
    for make in (
        lambda: ppo_trainer(policy("gpt2"), args(), trainer={"skip_nonfinite": True}),
        lambda: berts.trainer_for(berts.bert(), args(), skip_nonfinite=True),
    ):
        unbroken, resumed = nan_in_steps(make(), 2), make()
        unbroken.train()
        resumed.train(f"{unbroken.args.output_dir}/checkpoint-2")
        assert_same_weights(resumed.model, unbroken.model, atol=0)
        assert resumed._watchdog.report()["skipped_nonfinite"] == 1


def test_the_advice_after_a_bad_step_knows_of_the_save_in_flight(tmp_path, monkeypatch):
    hold_writes_until_waited_for(monkeypatch)
    with pytest.raises(TrainingDiverged, match=r"resume from .*checkpoint-2"):
        nan_in_steps(saving(tmp_path), 4).train()


@pytest.mark.parametrize("last", [5, 6], ids=["signal", "end"])
def test_a_run_that_ends_among_bad_steps_keeps_the_checkpoint_before_them(last, tmp_path):
    stop = At("on_step_begin", last - 1, send(signal.SIGTERM))
    trainer = nan_in_steps(trainer_in(tmp_path, stop, save_total_limit=1, data=documents([16] * 20)), 4, 5, 6)
    trainer.skip_nonfinite = True
    with contextlib.suppress(TrainingInterrupted):
        trainer.train()
    assert saved_steps(tmp_path) == [2, 4, last]


def test_a_lasting_rise_is_no_spike_and_endless_nan_is_not_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.trainers.base.watchdog._MOST_SKIPPED_STEPS", 3)
    trainer = trainer_in(tmp_path, kind=Unlucky)

    def check(norm):
        trainer._watchdog.losses.append(torch.tensor(1.0))
        trainer._watchdog.check_step(norm)

    for norm in [0.0] * 40 + [1.0] * 40 + [100.0] * 40:
        check(norm)
    assert trainer._watchdog.report()["skipped_spikes"] == 16
    with pytest.raises(TrainingDiverged, match="After 2 skipped steps in a row, the gradient norm is nan"):
        for _ in range(3):
            check(torch.nan)


@pytest.mark.parametrize("option", [{"skip_spikes": True}, {"skip_spikes": 0.5}, {"skip_nonfinite": "no"}])
def test_an_option_that_cannot_work_is_refused(option):
    with pytest.raises(InputError, match=f"{next(iter(option))} must be"):
        CausalLMTrainer(**option)


# Several processes


def fail_on_the_second_process(folder, engine):
    with pytest.raises(InputError, match=rf"token id {VOCAB}.*saved at step 2"):
        trained(folder, data=with_unknown_id(11), **IN_ORDER | engine)

    trainer = trainer_in(folder / "eval", eval_strategy="steps", eval_steps=1, per_device_eval_batch_size=1, **engine)
    trainer.eval_dataset = with_unknown_id(3, rows=4)
    with pytest.raises(InputError, match=rf"token id {VOCAB}.*saved at step 1"):
        trainer.train()

    skip_and_resume(folder, **engine)


@pytest.mark.parametrize("engine", [{"fsdp": True}, {"deepspeed": "zero3"}], ids=["fsdp", "zero3"])
def test_sharded_processes_save_and_skip_together(engine, tmp_path):
    launch(fail_on_the_second_process, tmp_path, engine)


def fail_and_then_hang(folder):
    fail_on_the_second_process(folder, {})

    small_blocks.__wrapped__(pytest.MonkeyPatch())
    is_second = os.environ["RANK"] == "1"  # It needs example 17 for its third block, which the first does not read.
    resume_a_broken_stream(folder / "stream", at=17, step=3, error=OSError if is_second else RuntimeError)

    def hang(model):
        while is_second and not (folder / "gave up").exists():
            time.sleep(0.05)

    try:
        trained(folder / "hung", At("on_step_end", 1, hang), ddp_timeout=3)
    finally:
        (folder / "gave up").touch()


def test_ddp_processes_save_and_skip_together_and_give_up_on_one_that_hangs(tmp_path):
    first, _ = outcomes_of(fail_and_then_hang, tmp_path)
    assert first.status == 1 and "Timed out waiting 3000ms" in first.output, first.output
    assert "Another process has not answered for 3 seconds" in first.output


# Reports


def test_curves_samples_and_loggers_that_fail_end_nothing(tmp_path, monkeypatch, caplog):
    def fail(*args, **kwargs):
        raise OSError("no room")

    monkeypatch.setattr("hf_pretrain.trainers.callbacks.curves.plot_log", fail)
    monkeypatch.setattr("hf_pretrain.trainers.callbacks.samples.generate_text", fail)
    monkeypatch.setattr(PrinterCallback, "on_log", fail)
    assert trained(tmp_path, SampleGeneration(["a"]), max_steps=2).state.global_step == 2
    for report in ("Drawing the curves", "Sampling", "PrinterCallback"):
        assert caplog.text.count(f"{report} failed, which does not stop the run (OSError: no room).") == 1


def test_names_in_curves_stay_text():
    names = ["$\\oops$", "_hidden", "a\nb\udcff", "x" * 500]
    figure = draw_runs({name: [{"step": 1, "loss": 1.0}] for name in names})
    texts = figure.axes[0].get_legend().get_texts()
    assert [text.get_text().removesuffix(": training") for text in texts[:3]] == [*names[:2], "a\\nb\\udcff"]
    assert max(text.get_window_extent().width for text in texts) < figure.bbox.width
