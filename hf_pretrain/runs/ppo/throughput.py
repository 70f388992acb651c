"""A task that only measures speed: a policy with random weights, random prompts, and a constant reward.

The random models are StarCoder2s, which have GPT-3's proportions, rotary positions and a tensor-parallel plan.
"""

import sys
from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Starcoder2Config

from hf_pretrain.distributed.launching import casts_weights
from hf_pretrain.distributed.shards import unsharded
from hf_pretrain.errors import InputError
from hf_pretrain.formats import load_pretrained
from hf_pretrain.models.tokenization_char import SPECIAL_TOKENS, CharTokenizer
from hf_pretrain.runs.ppo.task import Task
from hf_pretrain.runs.rl.task import Function
from hf_pretrain.runs.starting_point import new_model
from hf_pretrain.trainers.rl.rewards import moved_to, padded

_REWARD = 0.5
_DEFAULT_LENGTH = 512
_REWARD_HEAD_SIZE = 64
_FIRST_CHARACTER = 0x20000  # From this code point on there are no spaces, controls or surrogates.


class ThroughputTask(Task):
    """Measures speed. The reward function runs a causal LM to take realistic time, and returns a constant.

    `reward_model` may name that LM. `max_steps` defaults to the number of prompts divided by the global batch size.
    """

    def _check_options(self) -> None:
        options = self.options
        options.notify_of_unused("a classifier", "reward_label", "reward_logits")
        has_text = options.prompts or options.inline_prompts or options.eval_prompts
        if has_text and not (options.tokenizer_path or options.model_name_or_path):
            raise InputError("The random policy has no tokenizer to read prompts with. Name one in --tokenizer_path.")
        width, heads = options.hidden_size, options.num_attention_heads
        if width % (2 * heads):
            raise InputError(f"A hidden_size of {width} does not split into {heads} heads of an even size. Change one.")
        if options.reward_width % _REWARD_HEAD_SIZE:
            raise InputError(f"reward_width is {options.reward_width}, but must be a multiple of {_REWARD_HEAD_SIZE}.")
        if self._prompt_length < 1:
            raise InputError(f"max_new_tokens leaves no room for a prompt in {self._length} tokens. Set seq_length.")

    def _new_tokenizer(self) -> PreTrainedTokenizerBase:
        """Make a tokenizer with one character for each token, so that a prompt's length in tokens is exact."""
        fewest, most = len(SPECIAL_TOKENS) + 1, sys.maxunicode - _FIRST_CHARACTER
        if not fewest <= self.options.vocab_size <= most:
            raise InputError(f"vocab_size is {self.options.vocab_size}, but must be from {fewest} to {most:,}.")
        count = self.options.vocab_size - len(SPECIAL_TOKENS)
        return CharTokenizer.from_characters([chr(_FIRST_CHARACTER + index) for index in range(count)])

    def _new_policy(self) -> PreTrainedModel:
        options = self.options
        # Weights that will be cast anyway are built in low precision, which halves the host memory.
        dtype = self._precision if casts_weights(self.args) else torch.float32
        return self._random_model(options.num_hidden_layers, options.hidden_size, options.num_attention_heads, dtype)

    def _new_prompts(self) -> list[str]:
        ordinary = np.setdiff1d(np.arange(len(self.tokenizer)), self.tokenizer.all_special_ids)
        rows = np.random.default_rng(self.args.seed).choice(ordinary, (self.options.num_prompts, self._prompt_length))
        return self.tokenizer.batch_decode(rows.tolist())

    def _default_reward(self) -> Function:
        options, device = self.options, self.args.device
        model, tokenizer = self._timed_model()
        length = min(self._length, getattr(model.config, "max_position_embeddings", None) or self._length)

        @torch.no_grad()
        def reward(samples: Sequence[str]) -> list[float]:
            rows = [row[-length:] or [0] for row in tokenizer(list(samples), verbose=False)["input_ids"]]
            with moved_to(model, device, options.park_reward_model):
                for start in range(0, len(rows), options.reward_batch_size):
                    inputs = padded(rows[start : start + options.reward_batch_size], 0, device)
                    model(**inputs, use_cache=False).logits[0, 0, 0].item()  # Reading a value waits for the device.
            return [_REWARD] * len(rows)

        return reward

    def _default_steps(self) -> int:
        return max(1, len(self.prompts) // (self._batch_size * self._replicas))

    def _timed_model(self) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        """Load or build the causal LM that the reward function runs, unsharded, with its tokenizer."""
        options = self.options
        with unsharded():
            if not options.reward_model:
                sizes = options.reward_layers, options.reward_width, options.reward_width // _REWARD_HEAD_SIZE
                return self._random_model(*sizes, self._precision).eval(), self.tokenizer
            model, tokenizer = load_pretrained(options.reward_model, dtype=self._precision)
        if tokenizer is None:
            raise InputError(f"{options.reward_model}: has no tokenizer. Save the model's own in its folder.")
        return model, tokenizer

    def _random_model(self, layers: int, width: int, heads: int, dtype: torch.dtype) -> PreTrainedModel:
        config = Starcoder2Config(
            vocab_size=len(self.tokenizer),
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            max_position_embeddings=self._length,
            bos_token_id=self.tokenizer.bos_token_id,
            eos_token_id=self.tokenizer.eos_token_id,
        )
        return new_model(config, dtype=dtype)

    @property
    def _length(self) -> int:
        return self.options.seq_length or _DEFAULT_LENGTH

    @property
    def _prompt_length(self) -> int:
        return self._length - self.options.ppo_config().gen_kwargs["max_new_tokens"]
