"""What `recipes/train_ppo.py` needs around the trainer: its command line, and the task that it stands for."""

from hf_pretrain.trainers.ppo.recipe.command_line import parse_ppo_arguments
from hf_pretrain.trainers.ppo.recipe.options import PPOOptions
from hf_pretrain.trainers.ppo.recipe.random_walks import RandomWalks, RandomWalksTask
from hf_pretrain.trainers.ppo.recipe.summary import Summary
from hf_pretrain.trainers.ppo.recipe.task import Task
from hf_pretrain.trainers.ppo.recipe.throughput import ThroughputTask

__all__ = ["PPOOptions", "RandomWalks", "RandomWalksTask", "Summary", "Task", "ThroughputTask", "parse_ppo_arguments"]
