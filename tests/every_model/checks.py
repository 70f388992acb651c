"""The promises, checked for one model type through the public interface. A broken one is an AssertionError."""

import copy
import itertools
import math

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    PrinterCallback,
    TrainerCallback,
    TrainingArguments,
)

from hf_pretrain import CausalLMTrainer, InputError, PPOConfig, PPOTrainer
from tests.every_model.tiny import CONTEXT, VOCAB, tiny_model

ROW = 32
PENALTIES = {"output_router_logits": True, "z_loss_coefficient": 0.1}


def documents(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(3, VOCAB - 1, (length,), generator=generator).tolist()} for length in lengths]


class Recorder(TrainerCallback):
    """Keeps each step's gradients and weights."""

    def __init__(self):
        self.gradients, self.weights = [], []

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.gradients.append(gradient_of(model))

    def on_step_end(self, *args, model, **kwargs):
        self.weights.append(copy.deepcopy(model.state_dict()))

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        metrics["eval_step"] = state.global_step


def gradient_of(model):
    parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    return torch.cat([part.flatten() for part in parts])


def trainer_for(model, folder, settings, trainer_class=CausalLMTrainer, **options):
    defaults = {"max_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0, "logging_steps": 1, "save_strategy": "no"}
    args = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **defaults | settings)
    recorder = Recorder()
    trainer = trainer_class(model, args, callbacks=[recorder], **options)
    trainer.remove_callback(PrinterCallback)
    return trainer, recorder


def steps_of(trainer, recorder):
    """Train, and return the loss and the gradient of each step."""
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return list(zip(losses, recorder.gradients, strict=True))


def logits_of(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def plain_step(model, examples):
    """The reference: next-token cross-entropy of each document run alone, and its gradient."""
    rows = [example["input_ids"] for example in examples]
    model.train().zero_grad()
    total = sum(F.cross_entropy(logits_of(model, ids)[:-1], torch.tensor(ids[1:]), reduction="sum") for ids in rows)
    loss = total / sum(len(ids) - 1 for ids in rows)
    loss.backward()
    return loss.item(), gradient_of(model)


def own_step(model, example):
    """The model's own loss on one document, with its penalties, and its gradient."""
    ids = torch.tensor([example["input_ids"]])
    model.train().zero_grad()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.item(), gradient_of(model)


def assert_same_step(actual, expected, what):
    (loss, gradient), (expected_loss, expected_gradient) = actual, expected
    assert abs(loss - expected_loss) <= 2e-5 * expected_loss, f"{what}: the loss is {loss}, not {expected_loss}"
    error = (gradient - expected_gradient).norm() / expected_gradient.norm()
    assert error <= 2e-4, f"{what}: the gradient is off by {error:.1e} of its norm"


def assert_same_weights(model, expected, what):
    actual = model.state_dict()
    assert actual.keys() == expected.keys(), f"{what}: other names"
    differing = [name for name in expected if not torch.equal(actual[name], expected[name])]
    assert not differing, f"{what}: {len(differing)} tensors differ, such as {differing[0]}"


@torch.no_grad()
def effect_of_later_tokens(model):
    """The most that a logit changes with the tokens that follow it."""
    (first, second) = (example["input_ids"] for example in documents(19, 19))
    original = logits_of(model.eval(), first)
    return max((original - logits_of(model, first[:cut] + second[cut:]))[:cut].abs().max() for cut in (2, 11))


def padding_collator():
    """Pads the batches on the left and on the right in turn."""
    sides = itertools.cycle(["left", "right"])

    def collate(examples):
        rows, side = [torch.tensor(example["input_ids"]) for example in examples], next(sides)
        ids = F.pad(pad_sequence(rows, batch_first=True, padding_side=side), (3, 0) if side == "left" else (0, 3))
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    return collate


def packed_equals_separate(model_type, folder):
    examples, model = documents(17, 13, 12, 4, 2), tiny_model(model_type)
    trainer, recorder = trainer_for(model, folder, {}, train_dataset=examples, max_length=ROW)
    try:
        (step,) = steps_of(trainer, recorder)
    except InputError as error:
        assert "not causal" not in str(error) or effect_of_later_tokens(model) > 0, "a causal model was refused"
        raise
    evaluated = trainer.evaluate(examples)["eval_loss"]
    expected = plain_step(model, examples)
    assert_same_step(step, expected, "packed")
    assert abs(evaluated - expected[0]) <= 2e-5 * expected[0], f"evaluation gives {evaluated}, not {expected[0]}"
    assert effect_of_later_tokens(model) < 1e-5, "a model that is not causal was trained"


def padded_equals_unpadded(model_type, folder):
    examples, model = documents(13, 6), tiny_model(model_type)
    options = {"train_dataset": examples, "data_collator": padding_collator()}
    left, right = steps_of(*trainer_for(model, folder, {"max_steps": 2}, **options))
    expected = plain_step(model, examples)
    assert_same_step(left, expected, "padded on the left")
    assert_same_step(right, expected, "padded on the right")


def padding_stays_out_of_penalties(model_type, folder):
    """In a new model, whose padding token has an embedding of zeros."""
    model = tiny_model(model_type, noise=0, **PENALTIES)
    examples = documents(13)
    (step,) = steps_of(*trainer_for(model, folder, {}, train_dataset=examples, max_length=ROW))
    if not any(hasattr(model.config.get_text_config(), name) for name in PENALTIES):
        assert_same_step(step, plain_step(model, examples), "a new model")
        return

    options = {"train_dataset": examples, "data_collator": padding_collator()}
    left, right = steps_of(*trainer_for(model, folder, {"max_steps": 2}, **options))
    expected = own_step(model, examples[0])
    assert_same_step(step, expected, "penalties in a packed row")
    assert_same_step(left, expected, "penalties, padded on the left")
    assert_same_step(right, expected, "penalties, padded on the right")


def default_rows_fit_the_context(model_type, folder):
    trainer, _ = trainer_for(tiny_model(model_type), folder, {"per_device_eval_batch_size": 1})
    assert math.isfinite(trainer.evaluate(documents(CONTEXT + 6))["eval_loss"]), "a long document has no finite loss"


def weights_survive(model_type, folder):
    """The best model is the one of its step, resumed equals unbroken, and saved equals trained."""
    examples = documents(7, 6, 8, 5)
    settings = {"max_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 1}
    options = {"train_dataset": examples, "max_length": 16}
    best = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "step", "greater_is_better": False}
    model = tiny_model(model_type)
    trainer, unbroken = trainer_for(model, folder / "unbroken", settings | best, eval_dataset=examples[:1], **options)
    trainer.train()
    assert_same_weights(model, unbroken.weights[0], "the best model")

    model = tiny_model(model_type, seed=1)
    trainer, _ = trainer_for(model, folder / "resumed", settings, **options)
    trainer.train(resume_from_checkpoint=str(folder / "unbroken" / "checkpoint-1"))
    assert_same_weights(model, unbroken.weights[1], "resumed")

    trainer.save_model(folder / "saved")
    # transformers has no Auto class for the text part of some multimodal models.
    loader = AutoModelForCausalLM if type(model.config) in MODEL_FOR_CAUSAL_LM_MAPPING else type(model)
    saved, report = loader.from_pretrained(folder / "saved", output_loading_info=True)
    assert not any(report.values()), f"saved: {report}"
    assert_same_weights(saved, unbroken.weights[1], "saved")
    ids = examples[0]["input_ids"]
    assert torch.allclose(logits_of(saved, ids), logits_of(model.eval(), ids), atol=1e-5), "saved: other logits"


def ppo_steps(model_type, folder):
    """Sampling, from a cache and with padded prompts, must give the probabilities of a plain forward pass."""
    model = tiny_model(model_type)
    config = PPOConfig(num_rollouts=3, ppo_epochs=1, gen_kwargs={"max_new_tokens": 3, "min_new_tokens": 3})
    options = {"train_dataset": documents(9, 9, 4), "ppo_config": config}
    options["reward_fn"] = lambda samples: [float(index) for index in range(len(samples))]
    trainer, recorder = trainer_for(model, folder, {"per_device_train_batch_size": 3}, PPOTrainer, **options)
    ((_, gradient),) = steps_of(trainer, recorder)
    assert gradient.isfinite().all() and gradient.any(), "PPO has no finite gradient"
    gap = trainer.state.log_history[0]["logprob_gap_max"]
    assert gap < 1e-3, f"PPO's sampling and training differ by {gap:.1e} nats"


CHECKS = {
    "packed": packed_equals_separate,
    "padded": padded_equals_unpadded,
    "penalties": padding_stays_out_of_penalties,
    "context": default_rows_fit_the_context,
    "weights": weights_survive,
    "ppo": ppo_steps,
}
