"""The PPO recipe's task for a saved policy, and the length of its run."""

from typing import Any

from hf_pretrain.data.chat_prompts import is_messages, render_chat
from hf_pretrain.errors import notify_once
from hf_pretrain.runs.ppo.options import PPOOptions
from hf_pretrain.runs.record import earlier_record
from hf_pretrain.runs.rl.task import RLTask, digest_of_prompts

_DEFAULT_ROUNDS = 100


class Task(RLTask):
    """Trains a saved policy on the user's prompts and reward. Subclasses supply substitutes for what is not given."""

    options: PPOOptions

    @property
    def fingerprints(self) -> dict[str, Any]:
        """What identifies the task to `Run`. Release 0.1.0 identified a chat by its text, and its runs still do."""
        fingerprints, earlier = super().fingerprints, earlier_record(self.options, self.args)
        if earlier and earlier.settings.get("prompts") != fingerprints["prompts"]:
            as_text = digest_of_prompts(
                row | {"prompt": render_chat(row["prompt"], self.tokenizer)} if is_messages(row["prompt"]) else row
                for row in self.prompts
            )
            if as_text == earlier.settings.get("prompts"):
                fingerprints["prompts"] = as_text
        return fingerprints

    @property
    def max_steps(self) -> int:
        """The run's length: as in trlX, the lower of `max_steps` and `num_rounds`. -1 if `num_train_epochs` decides."""
        limits = [self.args.max_steps] if self.args.max_steps > 0 else []
        if self.options.num_rounds:
            steps = self.options.num_rounds * self._steps_per_round
            limits.append(steps)
            if steps < self.args.max_steps or "num_train_epochs" in self.options.chosen:
                notify_once(f"num_rounds (trlX's train.epochs) ends the run after {steps:,} steps.")
        return min(limits, default=-1 if "num_train_epochs" in self.options.chosen else self._default_steps())

    def _default_steps(self) -> int:
        return _DEFAULT_ROUNDS * self._steps_per_round

    @property
    def _batch_size(self) -> int:
        return self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps

    @property
    def _steps_per_round(self) -> int:
        return self.options.ppo_config().steps_per_round(self._batch_size)
