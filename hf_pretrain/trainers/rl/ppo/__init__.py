"""Proximal policy optimization against a reward function.

This module declares the files that PPO saves. Every run and push reads them, so it imports nothing of the trainer.
"""

from hf_pretrain.files import RunFile
from hf_pretrain.trainers.rl import state_files

FILES = (
    RunFile(r"ppo_value_head\.safetensors", "model"),
    *state_files("ppo"),
    RunFile(r"ppo_\w+\.(json|safetensors)", "training_state", published=False),
)
