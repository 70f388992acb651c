"""What `recipes/train_ppo.py` needs around the trainer: its options, and the tasks that they describe."""

from hf_pretrain.runs.ppo.command_line import parse_ppo_arguments
from hf_pretrain.runs.ppo.options import PPOOptions
from hf_pretrain.runs.ppo.random_walks import RandomWalks, RandomWalksTask
from hf_pretrain.runs.ppo.task import Task
from hf_pretrain.runs.ppo.throughput import ThroughputTask
from hf_pretrain.runs.rl.summary import Summary

__all__ = ["PPOOptions", "RandomWalks", "RandomWalksTask", "Summary", "Task", "ThroughputTask", "parse_ppo_arguments"]
