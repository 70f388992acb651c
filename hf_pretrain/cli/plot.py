"""Draw the curves of one or more runs together, against steps or tokens."""

import argparse
from pathlib import Path
from typing import Any

from hf_pretrain.errors import InputError, did_you_mean

_FORMATS = (".png", ".svg", ".pdf", ".jpg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, finished or not, or a checkpoint")
    parser.add_argument("--x", choices=["steps", "tokens"], default="steps", help="horizontal axis (default: steps)")
    parser.add_argument(
        "--y", nargs="+", metavar="NAME", help="logged figures for the top row (default: reward, or else loss)"
    )
    parser.add_argument(
        "--output", type=Path, default="curves.png", metavar="FILE", help="picture to write (default: curves.png)"
    )


def run(args: argparse.Namespace) -> None:
    import dataclasses

    from hf_pretrain.data.text.source_rows import short_names
    from hf_pretrain.trainers.callbacks.curves import AXES, draw_runs
    from hf_pretrain.trainers.callbacks.figures import DEFAULT_FIGURES

    output = args.output.expanduser()
    if output.suffix.lower() not in _FORMATS:
        raise InputError(f"{output}: is not a picture's name. End it in one of {', '.join(_FORMATS)}.")
    histories = {run: read_history(Path(run).expanduser()) for run in args.runs}
    for run, history in histories.items():
        if not any(entry.get(AXES[args.x]) for entry in history):
            raise InputError(f"{run}: has logged no {args.x}.")

    figures = DEFAULT_FIGURES
    logged = {name for history in histories.values() for entry in history for name in entry}
    if shown := args.y or (["reward"] if "reward" in logged else None):  # The loss of an RL run says nothing.
        for name in shown:
            if not logged & {name, f"eval_{name}"}:
                raise InputError(f"No run has logged {name}.{did_you_mean(name, logged)}")
        figures = dataclasses.replace(figures, large_plots={name: name for name in shown})

    picture = draw_runs(dict(zip(short_names(list(histories)), histories.values(), strict=True)), figures, args.x)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        picture.savefig(output)
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}.") from None
    print(f"Wrote {output}.")


def read_history(folder: Path) -> list[dict[str, Any]]:
    """Return a run's log, from the folder itself or from its newest checkpoint, whichever got further."""
    from transformers.trainer import TRAINER_STATE_NAME

    from hf_pretrain.files.checkpoints import checkpoints_in, fault_at_a_glance
    from hf_pretrain.files.writing import read_json

    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Give a run's output_dir, or one of its checkpoints.")
    histories = []
    newest = next((path for path in checkpoints_in(folder) if not fault_at_a_glance(path)), None)
    for place in filter(None, [folder, newest]):
        state = read_json(place / TRAINER_STATE_NAME)
        if isinstance(state, dict) and isinstance(log := state.get("log_history"), list):
            histories.append([entry for entry in log if isinstance(entry, dict) and isinstance(entry.get("step"), int)])
    if not any(histories):
        raise InputError(f"{folder}: has no log in a {TRAINER_STATE_NAME}, here or in a complete checkpoint.")
    return max(filter(None, histories), key=lambda history: history[-1]["step"])
