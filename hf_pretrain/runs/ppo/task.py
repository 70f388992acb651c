"""The PPO recipe's task for a saved policy, and the length of its run."""

import functools

from hf_pretrain.data.chat_prompts import is_messages, render_chat
from hf_pretrain.data.prompts import Prompt
from hf_pretrain.errors import notify_once
from hf_pretrain.runs.ppo.options import PPOOptions
from hf_pretrain.runs.rl.task import RLTask, digest_of_prompts

_DEFAULT_ROUNDS = 100


class Task(RLTask):
    """Trains a saved policy on the user's prompts and reward. Subclasses supply substitutes for what is not given."""

    options: PPOOptions

    @functools.cached_property
    def prompts(self) -> list[Prompt]:
        """The training prompts. A run that release 0.1.0 began knows its chats by their text, and still gets that."""
        rows, recorded = super().prompts, self._earlier_run and self._earlier_run.settings.get("prompts")
        if not recorded or recorded == digest_of_prompts(rows):
            return rows
        as_text = [
            row | {"prompt": render_chat(row["prompt"], self.tokenizer)} if is_messages(row["prompt"]) else row
            for row in rows
        ]
        return as_text if recorded == digest_of_prompts(as_text) else rows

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
