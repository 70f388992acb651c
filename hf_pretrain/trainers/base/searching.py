"""What a hyperparameter search ranks its trials by. Trainer would add up all metrics, a count of tokens included."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import default_compute_objective

from hf_pretrain.errors import InputError

_TOKENS = "num_input_tokens_seen"


class EvaluationMetrics(dict[str, float]):
    """The count of training tokens can be looked up here, but is not listed, as it says nothing of the model."""

    tokens_seen = 0

    def __missing__(self, name: str) -> float:
        if name != _TOKENS:
            raise KeyError(name)
        return self.tokens_seen

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name == _TOKENS else super().get(name, default)


class Searching(Trainer):
    _metrics_to_minimize: tuple[str, ...]

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = EvaluationMetrics(super().evaluate(*args, **kwargs))
        metrics.pop(_TOKENS, None)
        metrics.tokens_seen = self.state.num_input_tokens_seen
        return metrics

    def hyperparameter_search(
        self,
        hp_space: Callable[[Any], dict[str, float]] | None = None,
        compute_objective: Callable[[dict[str, float]], float] | None = None,
        n_trials: int = 20,
        direction: str | list[str] = "minimize",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Without `compute_objective`, the best trial has the lowest loss or the highest reward, in either direction.

        As in Trainer, maximizing with `compute_metrics` ranks trials by the sum of those metrics. Passing Trainer's
        `default_compute_objective` is the same as passing none: it would add up scores, losses and lengths alike.
        """
        if compute_objective in (None, default_compute_objective) and isinstance(direction, str):
            compute_objective = functools.partial(self._objective, maximize=direction == "maximize")
        return super().hyperparameter_search(hp_space, compute_objective, n_trials, direction, *args, **kwargs)

    def _objective(self, metrics: dict[str, float], maximize: bool) -> float:
        if maximize and self.compute_metrics is not None:
            scores = {name: value for name, value in metrics.items() if not name.endswith(self._metrics_to_minimize)}
            return default_compute_objective(scores)
        prefixes = [f"eval_{name}" for name in self.eval_dataset] if isinstance(self.eval_dataset, dict) else ["eval"]
        for name, higher_is_better in (("loss", False), ("reward", True)):
            if f"{prefixes[0]}_{name}" in metrics:
                mean = statistics.fmean(metrics[f"{prefix}_{name}"] for prefix in prefixes)
                return mean if higher_is_better == maximize else -mean
        raise InputError("This trainer reports neither a loss nor a reward. Give the search a compute_objective.")
