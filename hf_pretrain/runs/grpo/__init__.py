"""What `recipes/train_grpo.py` needs around the trainer: its options, and the tasks that they describe."""

from hf_pretrain.runs.grpo.answers import answer_reward
from hf_pretrain.runs.grpo.options import GRPOOptions, parse_grpo_arguments
from hf_pretrain.runs.grpo.tasks import DigitsTask, Task
from hf_pretrain.runs.rl.summary import Summary

__all__ = ["DigitsTask", "GRPOOptions", "Summary", "Task", "answer_reward", "parse_grpo_arguments"]
