"""Shows what a model writes as it learns."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_pretrain.errors import reporting
from hf_pretrain.files.run_files import SAMPLES_NAME
from hf_pretrain.generation import generate_text


class SampleGeneration(TrainerCallback):
    """Continues the prompts at the start and every `eval_steps`, or at each evaluation if that is not set.

    The results are printed, added to `samples.jsonl` in the output folder, and sent to wandb if it is reporting.
    `sampling` goes to `generate_text`.
    """

    def __init__(self, prompts: Sequence[str], **sampling: Any) -> None:
        self.prompts, self.sampling = prompts, sampling

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.is_world_process_zero and (path := Path(args.output_dir) / SAMPLES_NAME).is_file():
            # Steps past the checkpoint are about to be taken again. A line without its end was cut off by the crash.
            with reporting(f"Cutting {SAMPLES_NAME} back to the checkpoint"):
                lines = path.read_bytes().split(b"\n")[:-1] if state.global_step else []
                kept = [line + b"\n" for line in lines if json.loads(line)["step"] <= state.global_step]
                path.write_bytes(b"".join(kept))
        if state.global_step == 0:
            self._sample(args, state, **kwargs)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if args.eval_steps and state.global_step % state.eval_steps == 0:
            self._sample(args, state, **kwargs)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not args.eval_steps:
            self._sample(args, state, **kwargs)

    @reporting("Sampling")  # All processes sample alike, so a bad prompt or setting fails on all at the same point.
    def _sample(
        self, args: TrainingArguments, state: TrainerState, model: Any, processing_class: Any, **_: Any
    ) -> None:
        """Generate, print and store one sample for each prompt."""
        # Every process generates, since a sharded model needs them all. The seed keeps dropout's generator as it was.
        samples = [
            generate_text(model, processing_class, text, seed=args.seed, **self.sampling) for text in self.prompts
        ]
        if not state.is_world_process_zero:
            return
        with (Path(args.output_dir) / SAMPLES_NAME).open("a", encoding="utf-8") as file:
            for prompt, sample in zip(self.prompts, samples, strict=True):
                tqdm.write(f"step {state.global_step}: {sample!r}")
                print(
                    json.dumps({"step": state.global_step, "prompt": prompt, "sample": sample}, ensure_ascii=False),
                    file=file,
                )
        if "wandb" in args.report_to and (wandb := sys.modules.get("wandb")) and wandb.run:
            table = wandb.Table(
                columns=["question", "pred"], data=list(map(list, zip(self.prompts, samples, strict=True)))
            )
            wandb.log({"samples": table, "train/global_step": state.global_step})
