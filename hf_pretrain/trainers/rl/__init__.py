"""What any on-policy reinforcement learning method needs. Each algorithm has a subfolder on top of this.

A round takes `prompts`, continues them with the `policy` (`sampling`), has the user's functions score the responses
(`scoring`), and compares them with the frozen `reference`. The results are `rollouts`. The `buffer` serves them to the
`trainer`, and a method subclasses those two.

This module declares the files that a method saves. Every run and push reads them, so it imports nothing of the trainer.
"""

import json
from pathlib import Path

from hf_pretrain.errors import notify_once
from hf_pretrain.files import RunFile
from hf_pretrain.files.side_files import read_metadata, strip_side_file


def state_files(method: str) -> tuple[RunFile, ...]:
    """Declare the files that a method's checkpoints add, whose names all begin with its own."""
    return (
        RunFile(rf"{method}_reference\.safetensors", "training_state"),
        RunFile(rf"{method}_rollouts_\d+\.safetensors", "training_state", scrub=_remove_rollouts),
    )


def _remove_rollouts(file: Path) -> None:
    """Keep only the progress in a file that is about to be pushed. Each rollout begins with a user's prompt."""
    state = json.loads(read_metadata(file)["state"])
    if state["rollouts"]:
        notify_once("Pushed checkpoints leave out the rollouts, which hold prompts. Resuming one starts a new round.")
        strip_side_file(file, {}, state=json.dumps(state | {"rollouts": 0}))
