"""The promises that every trainer keeps on a CUDA device: the CPU's update, and an exact resume.

Both take `build`, a function from `TrainingArguments` to a new trainer. It is called under a fixed seed, so it should
create its model, on the CPU, each time.
"""

import contextlib
from typing import NamedTuple

import torch
from transformers import Trainer, TrainingArguments, set_seed

from tests.gpu import simulated
from tests.gpu.observer import Observation, observe_steps
from tests.sweeps import ALL_CASES

# Inductor writes machine code for the card, so by default the simulated device stops at the traced graphs.
COMPILE_BACKEND = "aot_eager" if simulated.is_active() and not simulated.WITH_INDUCTOR else "inductor"
# A rate that takes the dropout path and drops nothing, for comparing with a CPU, whose random numbers differ.
NEGLIGIBLE_DROPOUT = 1e-12
# The largest relative error of any one parameter's update. For 16 bits it is ten times the dtype's epsilon.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2}
# A card has time for every combination of cases.
SWEEP = ALL_CASES or not simulated.is_active()

_IN_FP32_ON_THE_CPU = {
    "use_cpu": True,
    "bf16": False,
    "fp16": False,
    "torch_compile": False,
    "torch_compile_backend": None,
    "use_liger_kernel": False,
}


class Trained(NamedTuple):
    trainer: Trainer
    steps: list[Observation]
    update: dict[str, torch.Tensor]  # What training added to each trainable parameter, on the CPU.


def arguments(folder, **changes):
    """Quiet settings for one step of plain SGD on the device, which leaves the gradient in the weights."""
    settings = {
        "output_dir": str(folder),
        "max_steps": 1,
        "per_device_train_batch_size": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_strategy": "no",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if changes.get("torch_compile"):
        settings["torch_compile_backend"] = COMPILE_BACKEND
    return TrainingArguments(**settings | changes)


def train(build, folder, resume_from=None, **settings):
    """Build a trainer with these settings, and observe each step of its training."""
    args = arguments(folder, **settings)
    set_seed(0)
    trainer = build(args)
    assert trainer.args.device.type == ("cpu" if args.use_cpu else "cuda")
    if args.fp16:
        # From the usual 65,536, a run's first steps overflow and are skipped.
        trainer.accelerator.scaler._init_scale = 256.0
    before = _trainable_weights(trainer)
    with observe_steps(trainer) as steps:
        trainer.train(resume_from_checkpoint=resume_from)
    after = _trainable_weights(trainer)
    return Trained(trainer, steps, {name: after[name] - before[name] for name in before})


def assert_update_matches_cpu(build, folder, tolerance=None, **settings):
    """Train on the device with `settings`, and uncompiled in fp32 on the CPU. Return the device's run.

    Each parameter's update is compared on its own, so that a large one cannot hide a wrong small one.
    """
    expected = train(build, folder / "cpu", **settings | _IN_FP32_ON_THE_CPU).update
    trained = train(build, folder / "cuda", **settings)
    if tolerance is None:
        tolerance = TOLERANCES[next((name for name in ("bf16", "fp16") if settings.get(name)), "fp32")]

    assert trained.update.keys() == expected.keys()
    typical = torch.cat([update.flatten() for update in expected.values()]).square().mean().sqrt()
    assert typical > 0, "the CPU's run changed no weight"
    errors = {}
    for name, update in expected.items():
        # Some gradients are zero but for rounding, such as that of a key's bias.
        size = max(update.square().mean().sqrt(), typical / 10)
        errors[name] = float((trained.update[name] - update).square().mean().sqrt() / size)
    too_far = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not too_far, f"updates differ from the CPU's by more than {tolerance}: {too_far}"
    return trained


def assert_resume_is_exact(build, folder, stop=2, **settings):
    """A run resumed after step `stop` ends on the unbroken run's weights, bit for bit. Return the resumed run.

    On a card, flash attention's backward adds in an order that varies, so not even two unbroken runs agree. Both runs
    therefore use torch's deterministic algorithms, which leaves the checkpoint as the only source of a difference.
    """
    defaults = {"max_steps": 2 * stop, "optim": "adamw_torch_fused", "learning_rate": 1e-2, "max_grad_norm": 1.0}
    settings = defaults | {"lr_scheduler_type": "linear", "save_strategy": "steps", "save_steps": stop} | settings
    with _deterministic_algorithms():
        unbroken = train(build, folder / "unbroken", **settings)
        resumed = train(build, folder / "resumed", str(folder / "unbroken" / f"checkpoint-{stop}"), **settings)
    assert len(resumed.steps) == len(unbroken.steps) - stop > 0
    assert any(update.any() for update in unbroken.update.values()), "the run changed no weight"
    expected = _trainable_weights(unbroken.trainer)
    torch.testing.assert_close(_trainable_weights(resumed.trainer), expected, rtol=0, atol=0)
    return resumed


def _trainable_weights(trainer):
    return {
        name.replace("_orig_mod.", ""): parameter.detach().to("cpu", torch.float64)
        for name, parameter in trainer.model.named_parameters()
        if parameter.requires_grad
    }


@contextlib.contextmanager
def _deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
