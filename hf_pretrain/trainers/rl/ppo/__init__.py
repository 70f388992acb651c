"""Proximal policy optimization against a reward function.

This module declares the files that PPO saves. Every run and push reads them, so it imports nothing of the trainer.
"""

import json
from pathlib import Path

from hf_pretrain.errors import notify_once
from hf_pretrain.files import RunFile
from hf_pretrain.files.side_files import read_metadata, strip_side_file


def _remove_rollouts(file: Path) -> None:
    """Keep only PPO's progress in a file that is about to be pushed. Each rollout begins with a user's prompt."""
    state = json.loads(read_metadata(file)["state"])
    if state["rollouts"]:
        notify_once("Pushed checkpoints leave out the rollouts, which hold prompts. Resuming one starts a new round.")
        strip_side_file(file, {}, state=json.dumps(state | {"rollouts": 0}))


FILES = (
    RunFile(r"ppo_value_head\.safetensors", "model"),
    RunFile(r"ppo_reference\.safetensors", "training_state"),
    RunFile(r"ppo_rollouts_\d+\.safetensors", "training_state", scrub=_remove_rollouts),
    RunFile(r"ppo_\w+\.(json|safetensors)", "training_state", published=False),
)
