"""What a hyperparameter search ranks its trials by. Trainer would add up all metrics, a count of tokens included."""

import statistics
from typing import Any

from transformers.trainer_utils import default_compute_objective

from hf_pretrain.errors import InputError

_TOKENS = "num_input_tokens_seen"


class EvaluationMetrics(dict[str, float]):
    """An evaluation's metrics. The count of training tokens can be looked up, but is not listed among them."""

    tokens_seen = 0

    @classmethod
    def of(cls, metrics: dict[str, float], tokens_seen: int) -> "EvaluationMetrics":
        listed = cls((name, value) for name, value in metrics.items() if name != _TOKENS)
        listed.tokens_seen = tokens_seen
        return listed

    def __missing__(self, name: str) -> float:
        if name != _TOKENS:
            raise KeyError(name)
        return self.tokens_seen

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name == _TOKENS else super().get(name, default)


def search_objective(trainer: Any, metrics: dict[str, float], maximize: bool) -> float:
    """Score a trial by the trainer's objective, with the sign that makes the better model win in either direction."""
    figures = trainer.figures
    if maximize and trainer.compute_metrics is not None:  # As in Trainer, by the sum of the user's metrics.
        return default_compute_objective(
            {name: metrics[name] for name in metrics if not name.endswith(figures.minimized)}
        )
    datasets = trainer.eval_dataset
    prefixes = [f"eval_{name}" for name in datasets] if isinstance(datasets, dict) else ["eval"]
    if f"{prefixes[0]}_{figures.objective}" not in metrics:
        raise InputError(f"This trainer reports no {figures.objective}. Give the search a compute_objective.")
    mean = statistics.fmean(metrics[f"{prefix}_{figures.objective}"] for prefix in prefixes)
    return -mean if figures.objective.endswith(figures.minimized) == maximize else mean
