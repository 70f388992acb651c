"""The GRPO recipe's tasks: the user's own, and a small one that needs no files."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import LlamaConfig, PreTrainedModel, PreTrainedTokenizerBase, set_seed

from hf_pretrain.data.prompts import Prompt
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.models.tokenization_char import CharTokenizer
from hf_pretrain.runs.grpo.answers import accepted_answers, answer_reward
from hf_pretrain.runs.grpo.options import GRPOOptions
from hf_pretrain.runs.rl.task import RLTask
from hf_pretrain.runs.starting_point import new_model

_TRAINING_PROMPTS = 800


class Task(RLTask):
    """Trains a saved policy on the user's prompts. Unless a reward is named, it is for giving each row's answer."""

    options: GRPOOptions

    def _prepared(self, rows: list[Prompt], source: str) -> list[Prompt]:
        """Make chats of the prompts if the options ask for that, and give `answer_reward` its column."""
        options = self.options
        if options.chat or options.system_prompt:
            if not self.tokenizer.chat_template:
                raise InputError(
                    "--chat and --system_prompt need a chat template, and the tokenizer has none. Give an instruct "
                    "model, or --chat false --system_prompt ''."
                )
            rows = [row | {"prompt": self._as_chat(row["prompt"])} for row in rows]
        if options.names_a_reward:
            return rows
        field = options.answer_field
        if field not in rows[0]:  # Like the prompt's column, it may be written in any case.
            field = next((name for name in rows[0] if name.lower() == field.lower()), field)
        if nested := next((row[field] for row in rows if isinstance(row.get(field), dict)), None):
            raise InputError(
                f"{source}: `{field}` is {nested!r:.60}, but must be a number, text or a list of those. Name another "
                "column in --answer_field, or give --reward_funcs file.py:function."
            )
        if not any(accepted_answers(row.get(field)) for row in rows):
            hint = did_you_mean(field, rows[0].keys() - {"prompt", field})
            raise InputError(
                f"{source}: has no answers in a column `{field}`, and no reward is named.{hint} Name the column in "
                "--answer_field, or give --reward_funcs file.py:function."
            )
        return [row | {"answer": row[field]} for row in rows]

    def _as_chat(self, prompt: Any) -> list[dict[str, Any]]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.options.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.options.system_prompt}, *messages]
        return messages

    def _check_reward(self) -> None:
        """Accept options that name no reward, since `answer_reward` stands in."""

    def _default_reward(self) -> Any:
        if self.options.reward_model:
            return super()._default_reward()
        notify_once(f"The reward is 1 for the answer in the column `{self.options.answer_field}`, and otherwise 0.")
        return answer_reward


# These two read tokens, since the text would hide any special tokens that the policy writes.


def correct(completion_ids: Sequence[list[int]], answer: Sequence[str]) -> list[float]:
    """Give 1 if the first token is the answer. A digit is its own token id."""
    return [float(ids[0] == int(digit)) for ids, digit in zip(completion_ids, answer, strict=True)]


def brief(completion_ids: Sequence[list[int]], finished: Sequence[bool]) -> list[float]:
    """Give 1 for a single token and then the EOS."""
    return [float(len(ids) == 2 and ended) for ids, ended in zip(completion_ids, finished, strict=True)]


class DigitsTask(RLTask):
    """The default task: after "274=", write the largest of the three digits. Its policy is a tiny, untrained Llama."""

    options: GRPOOptions

    def _check_options(self) -> None:
        self._refuse_inputs_without_a_policy()
        for name in sorted(self.options.chosen & {"chat", "system_prompt", "answer_field"}):
            notify_once(f"{name} has no effect without --model_name_or_path.")
        if not self.options.names_a_reward and self.options.reward_weights is None:
            self.options.reward_weights = [1.0, 0.2]

    @functools.cached_property
    def _questions(self) -> list[str]:
        """All thousand prompts, in one order for every seed. The first 800 are trained on."""
        return [f"{number:03}=" for number in np.random.default_rng(0).permutation(1000)]

    def _new_prompts(self) -> list[str]:
        return self._questions[:_TRAINING_PROMPTS]

    def _default_eval_prompts(self) -> list[Prompt]:
        return self._prepared([{"prompt": prompt} for prompt in self._questions[_TRAINING_PROMPTS:]], "")

    def _prepared(self, rows: list[Prompt], source: str) -> list[Prompt]:
        return [row | {"answer": max(row["prompt"][:3])} for row in rows]

    def _new_tokenizer(self) -> PreTrainedTokenizerBase:
        return CharTokenizer.from_characters("0123456789=")

    def _new_policy(self) -> PreTrainedModel:
        config = LlamaConfig(
            vocab_size=len(self.tokenizer),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=64,
            bos_token_id=None,
            eos_token_id=self.tokenizer.eos_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
        )
        set_seed(self.args.seed)  # A resumed run must build the same model, which may be its reference.
        return new_model(config)

    def _default_reward(self) -> Any:
        return [correct, brief]
