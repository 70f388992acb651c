"""What any on-policy reinforcement learning method needs. Each algorithm has a subfolder on top of this.

The `trainer` takes its batches from the `buffer`, and a method subclasses those two and `config`. When the buffer is
empty, it has `sampling` run a round. The modules, in the order of that round:

- Prompts: `prompts` tokenizes and orders them.
- Responses: `samplers/` generates them from a `distribution`, which calls `drawing`. They are kept as `rollouts`.
- Rewards: `scoring` adds up those of `user_functions`. `rewards` makes such a function from a classifier.
- Log-probabilities: `policy` makes the passes, with `layouts` for the rows and `output_layer` for a large vocabulary.
  The KL is from `reference` or `adapter_reference`. Sampling shares `language_model` and `precision` with it.
- Reports: `metrics` for the logs and evaluation, and `sample_log` for every sample.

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
