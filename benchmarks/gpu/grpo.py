"""A GRPO step of a 0.5B Llama against TRL 1.20, with sampling, scoring and the update."""

from collections.abc import Mapping

from benchmarks.comparisons.grpo import GROUP, TINY, TRL, TRL_VERSION, Task, sides
from benchmarks.gpu.comparison import REHEARSED_LAYERS, Comparison, Result, speedup
from benchmarks.harness.settings import Settings, has_peer
from benchmarks.harness.turns import Side

# Qwen2.5-0.5B's layers and vocabulary. With one end token, nearly all completions reach their full length.
TASK = Task(24, 896, 14, 2, 4864, 151_936, end_tokens=1, prompts=8, prompt_tokens=512, new_tokens=96, batch_size=16)


def figures(results: Mapping[str, Result]) -> dict[str, float | None]:
    return {"grpo_speed": speedup(results, TRL)}


def offline_sides(settings: Settings, task: Task) -> dict[str, Side]:
    return {name: side for name, side in sides(settings, task).items() if name != TRL or has_peer("trl", TRL_VERSION)}


def comparisons(settings: Settings) -> list[Comparison]:
    task = TINY._replace(layers=1, prompts=1, new_tokens=3) if settings.quick else TASK
    about = f"{task.layers} layers of width {task.width:,}. A step is {task.about()}, which are the tokens counted."
    rehearsal = task._replace(layers=min(task.layers, REHEARSED_LAYERS), prompts=1, new_tokens=3, batch_size=GROUP)
    tokens = task.prompts * GROUP * task.new_tokens
    measured, rehearsed = (offline_sides(settings, each) for each in (task, rehearsal))
    return [Comparison("GRPO", about, measured, tokens, None, figures, rehearsed)]
