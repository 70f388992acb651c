"""To Trainer the rollout buffer is one endless epoch. To users an epoch is a pass over the prompts."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class Epochs(TrainerCallback):
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, train_dataloader: Any, **_: Any
    ) -> None:
        state.epoch = train_dataloader.epoch
        if train_dataloader.has_ended_epoch and state.global_step < state.max_steps:  # Trainer ends the last itself.
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
            control.should_save |= args.save_strategy == "epoch"
