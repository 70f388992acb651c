"""Group relative policy optimization and its variants, in which a prompt's other completions replace the critic.

This module declares the files that GRPO saves. Every run and push reads them, so it imports nothing of the trainer.
"""

from hf_pretrain.trainers.rl import state_files

FILES = state_files("grpo")
