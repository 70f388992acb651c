import signal

import pytest
import torch

from hf_pretrain import TrainingInterrupted
from tests.launch import launch
from tests.trainers.base.runs import At, send
from tests.trainers.base.stored_models import stored_model
from tests.trainers.base.test_restoring import SECOND_IS_BEST, loaded, new_trainer
from tests.trainers.decoders import assert_same_weights, logged
from tests.trainers.rl.plain import PROMPTS, policy, ppo_trainer


class AveragedSGD(torch.optim.Optimizer):
    """SGD on `z`, whose running mean is the weights in evaluation. In training they are a tenth of the way to `z`."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.5, "steps": 0, "train_mode": False})

    @torch.no_grad()
    def _switch(self, train_mode, share):
        for group in self.param_groups:
            for weight in group["params"]:
                if group["train_mode"] != train_mode and "z" in self.state[weight]:
                    weight.lerp_(self.state[weight]["z"], share)
            group["train_mode"] = train_mode

    def train(self):
        self._switch(True, 0.1)

    def eval(self):
        self._switch(False, -1 / 9)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["train_mode"]
            group["steps"] += 1
            for weight in group["params"]:
                z = self.state[weight].setdefault("z", weight.clone())
                weight.lerp_(z, -1 / 9)
                z.sub_(weight.grad, alpha=group["lr"])
                weight.lerp_(z, 1 / group["steps"]).lerp_(z, 0.1)


def averaging(folder, engine=None, start=None, **changes):
    build = (lambda: loaded(start)) if start else (lambda: stored_model("gpt_neox"))
    trainer = new_trainer(folder, build, engine, **{"max_steps": 4, "lr_scheduler_type": "constant"} | changes)
    trainer.optimizer_cls_and_kwargs = AveragedSGD, {}
    return trainer


def evaluation_weights_at(step, folder):
    """Switched by hand, in a run that saves nothing."""
    trainer, model = averaging(folder, max_steps=step, save_strategy="no"), stored_model("gpt_neox")

    def look(trained):
        before = trained.get_output_embeddings().weight.clone()
        trainer.optimizer.eval()
        model.load_state_dict(trained.state_dict())
        assert (trained.get_output_embeddings().weight - before).abs().max() > 1e-4

    trainer.add_callback(At("on_step_end", step, look))
    trainer.train()
    return model


def test_every_route_saves_the_evaluation_weights_and_leaves_training_as_it_was(tmp_path):
    trainer = averaging(tmp_path)
    trainer.add_callback(At("on_step_end", 3, lambda model: trainer.save_model(tmp_path / "midway")))
    trainer.train()
    trainer.model.save_pretrained(tmp_path / "by-hand")
    trainer.save_model()
    for step, names in {3: ["checkpoint-3", "midway"], 4: ["checkpoint-4", "by-hand", ""]}.items():
        expected = evaluation_weights_at(step, tmp_path / "plain")
        for name in names:
            assert_same_weights(loaded(tmp_path / name), expected, atol=0)


@pytest.mark.parametrize("changes", [{"save_strategy": "no"}, {"eval_strategy": "steps", "eval_steps": 1}])
def test_resumed_equals_unbroken(changes, tmp_path):
    unbroken = averaging(tmp_path / "unbroken", **changes)
    unbroken.train()
    broken = averaging(tmp_path / "run", **changes)
    broken.add_callback(At("on_step_end", 2, send(signal.SIGTERM)))
    with pytest.raises(TrainingInterrupted):
        broken.train()
    resumed = averaging(tmp_path / "run", **changes)
    resumed.train(True)
    assert_same_weights(resumed.model, unbroken.model, atol=0)


def test_the_best_model_is_saved_as_it_was_evaluated(tmp_path):
    trainer = averaging(tmp_path, **SECOND_IS_BEST)
    trainer.train()
    trainer.save_model()
    assert_same_weights(loaded(tmp_path), loaded(tmp_path / "checkpoint-2"), atol=0)


def test_ppo_samples_from_the_training_weights_after_an_evaluation(arguments):
    args = arguments(max_steps=4, per_device_train_batch_size=4, eval_strategy="steps", eval_steps=2, logging_steps=1)
    keywords = {"eval_dataset": PROMPTS, "optimizer_cls_and_kwargs": (AveragedSGD, {})}
    trainer = ppo_trainer(policy(), args, trainer=keywords)
    trainer.train()
    assert max(logged(trainer, "logprob_gap_max")) < 1e-5


def train_and_resume(folder, engine):
    for name, checkpoint in [("unbroken", None), ("resumed", folder / "unbroken/checkpoint-2")]:
        trainer = averaging(folder / name, engine, folder / "start", save_steps=2, max_steps=3)
        trainer.train(checkpoint)
        trainer.save_model()


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_the_evaluation_weights_reach_the_model_under_zero(engine, tmp_path):
    pytest.importorskip("deepspeed")
    stored_model("gpt_neox").save_pretrained(tmp_path / "start")
    launch(train_and_resume, tmp_path, engine)
    for step, name in {2: "unbroken/checkpoint-2", 3: "unbroken"}.items():
        assert_same_weights(loaded(tmp_path / name), evaluation_weights_at(step, tmp_path / "plain"), atol=1e-5)
    assert_same_weights(loaded(tmp_path / "resumed"), loaded(tmp_path / "unbroken"), atol=0)
