"""A small run with dropout, Adam and a falling rate, so that any state which a resume loses shows in the weights."""

import signal
from pathlib import Path

from transformers import TrainerCallback

from hf_pretrain import CausalLMTrainer
from tests.launch import launched_arguments
from tests.trainers.decoders import decoder, documents

SETTINGS = {
    "use_cpu": True,
    "max_steps": 6,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "save_steps": 2,
}


class At(TrainerCallback):
    """Calls `action(model)` at one event, when the given number of steps is done."""

    def __init__(self, event, step, action):
        setattr(self, event, lambda args, state, control, model, **_: self._act(state.global_step == step, model))
        self.action = action

    def _act(self, now, model):
        if now:
            self.action(model)


def send(number):
    return lambda model: signal.raise_signal(number)


def trainer_in(folder, *callbacks, data=None, dropout=0.1, kind=CausalLMTrainer, **changes):
    args = launched_arguments(folder, **SETTINGS | changes)
    return kind(
        model=decoder("gpt2", resid_pdrop=dropout),
        args=args,
        train_dataset=documents([16] * 10) if data is None else data,
        eval_dataset=documents([16], seed=1),
        callbacks=list(callbacks),
        **({"max_length": 16} if kind is CausalLMTrainer else {}),
    )


def trained(folder, *callbacks, resume=None, **changes):
    trainer = trainer_in(folder, *callbacks, **changes)
    trainer.train(resume)
    return trainer


def saved_steps(folder):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))
