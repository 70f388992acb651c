"""Times how long training stands still for a checkpoint, saved plainly and in the background.

python -m benchmarks.saving [--megabytes 400] [--folder PLACE]

A save's stall is all the time between steps, from that save to the next: so it includes any wait for the thread, and
the rotation. The time lost also counts what the thread costs the steps themselves, against a run that saves nothing.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainerCallback, TrainingArguments
from transformers.utils.logging import disable_progress_bar

from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import CausalLMTrainer

_WIDTH, _VOCABULARY, _LENGTH = 256, 1024, 32
_LAYER_BYTES = 16 * _WIDTH**2 * 12  # A weight and Adam's two moments, in fp32.


class Laps(TrainerCallback):
    def __init__(self) -> None:
        self.begins: list[float] = []
        self.ends: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.begins.append(time.perf_counter())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def measure(folder: Path, options: argparse.Namespace, mode: str) -> tuple[list[float], list[float]]:
    """Return each save's stall, and the seconds from it to the next."""
    layers, every = max(1, round(options.megabytes * 1e6 / _LAYER_BYTES)), options.save_steps
    config = LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=_WIDTH,
        intermediate_size=4 * _WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    args = TrainingArguments(
        str(folder),
        max_steps=every * (options.saves + 1),
        per_device_train_batch_size=1,
        save_strategy="no" if mode == "none" else "steps",
        save_steps=every,
        save_total_limit=1,
        disable_tqdm=True,
    )
    rows, laps = (
        [{"input_ids": row} for row in torch.randint(3, _VOCABULARY, (args.max_steps, _LENGTH)).tolist()],
        Laps(),
    )
    trainer = CausalLMTrainer(
        LlamaForCausalLM(config),
        args,
        train_dataset=rows,
        max_length=_LENGTH,
        callbacks=[laps],
        save_in_background=mode == "background",
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    gaps = [begin - end for end, begin in zip(laps.ends, laps.begins[1:], strict=False)]
    saves = range(every - 1, every * options.saves, every)
    return [sum(gaps[at : at + every]) for at in saves], [laps.ends[at + every] - laps.ends[at] for at in saves]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=400, help="of a checkpoint")
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--save_steps", type=int, default=10)
    parser.add_argument("--folder", type=Path, help="on the disk to time; by default the temporary folder")
    options, stalls, periods = parser.parse_args(), {}, {}
    disable_progress_bar()
    for mode in "none", "plain", "background":
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            stalls[mode], periods[mode] = measure(Path(folder), options, mode)
            size = sum(path.stat().st_size for path in Path(folder).glob("checkpoint-*/*"))
    stall, period = ({mode: statistics.median(each[mode][1:]) for mode in each} for each in (stalls, periods))
    rows = [
        [mode, *(f"{seconds:.2f} s" for seconds in (stalls[mode][0], stall[mode], period[mode] - period["none"]))]
        for mode in ("plain", "background")
    ]
    print(markdown_table([f"save of {size / 1e6:.0f} MB", "first stall", "later stalls", "time lost"], rows))
    print(
        f"After the first, a background save stalls {stall['background'] / stall['plain']:.2f} as long as a plain one."
    )
    print(describe_machine(["torch", "transformers"]))


if __name__ == "__main__":
    main()
