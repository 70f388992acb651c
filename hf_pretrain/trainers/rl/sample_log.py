"""Writes every training sample, with its columns and rewards, to one file of JSON lines."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.errors import reporting
from hf_pretrain.files.run_files import COMPLETIONS_NAME
from hf_pretrain.trainers.rl.scoring import Score
from hf_pretrain.trainers.rl.user_functions import Sample

FORMAT_VERSION = 1
_STEP = re.compile(rb'\{"step": (\d+),.*\n')


class SampleLog:
    """The log of one call of `train`. It continues the file from the step at which it first writes."""

    def __init__(self, output_dir: str | Path, processes: ProcessGroup) -> None:
        self._path, self._processes = Path(output_dir, COMPLETIONS_NAME), processes
        self._has_written = False

    def write(self, step: int, samples: Sequence[Sample], scores: Sequence[Score], **more: Sequence[Any]) -> None:
        """Append the samples of all replicas, in the order of their prompts. Every process must call this.

        Args:
            step: The optimizer steps that the policy had taken when it sampled them.
            more: Further fields, each with a value for each sample.
        """
        lines = []
        for index, (sample, score) in enumerate(zip(samples, scores, strict=True)):
            row = {"step": step, **_fields(sample, score), **{name: values[index] for name, values in more.items()}}
            line = json.dumps(_as_json(row | {"format_version": FORMAT_VERSION}), ensure_ascii=False)
            lines.append((sample.source.position, line))
        lines = self._processes.from_all_replicas(lines)
        if self._processes.process == 0:
            with reporting(f"Writing {COMPLETIONS_NAME}"):
                self._append(step, [line for _, line in sorted(lines)])

    def _append(self, step: int, lines: list[str]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            if not self._has_written:
                # A run that was interrupted leaves the samples since its checkpoint, and perhaps half a line.
                file.seek(0)
                kept = 0
                while (line := _STEP.fullmatch(file.readline())) and int(line[1]) < step:
                    kept = file.tell()
                file.truncate(kept)
                self._has_written = True
            # JSON leaves these three as they are, but many readers take them for the end of a line.
            text = "".join(f"{line}\n" for line in lines).translate({c: f"\\u{c:04x}" for c in (0x85, 0x2028, 0x2029)})
            file.write(text.encode(errors="backslashreplace"))


def _fields(sample: Sample, score: Score) -> dict[str, Any]:
    return {
        "row": sample.source.index,
        "prompt": sample.given_prompt,
        "completion": sample.output,
        "length": len(sample.output_ids),
        "finished": sample.finished,
        "columns": sample.source.metadata,
        "extra": score.extra,
        "rewards": score.by_function,
        "reward": score.total,
    }


def _as_json(value: Any) -> Any:
    """Convert a value to what strict JSON can hold. NaN becomes None, and an unknown object its text."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_as_json, value)]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
