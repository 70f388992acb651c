"""How a trainer describes the figures that it logs, for the progress bar, the curves, the card and a search."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

_LARGEST_EXPONENT = 700  # `math.exp` overflows soon after.


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The figures of a trainer, by their names in its logs. The defaults suit one that minimizes a loss.

    Args:
        objective: The figure that says how good the model is. Evaluation reports it as `eval_<objective>`.
        minimized: The endings of the figures for which lower is better. For all others, higher is.
        progress_bar: The figures on the progress bar, each with its format.
        large_plots: The figures in the top row of the curves, each with its title. Evaluations are drawn beside them.
        small_plots: Those in the bottom row.
        optional_plots: Those drawn only if they have a finite value: in the bottom row, unless among `large_plots`.
        evaluation_label: What the curves' legend calls an evaluation.
    """

    objective: str = "loss"
    minimized: tuple[str, ...] = ("loss", "perplexity", "bits_per_byte")
    progress_bar: Mapping[str, str] = field(
        default_factory=lambda: {"loss": "loss {:.3f}", "tokens_per_second": "{:,.0f} tokens/s", "mfu": "MFU {:.0%}"}
    )
    large_plots: Mapping[str, str] = field(default_factory=lambda: {"loss": "Loss"})
    small_plots: Mapping[str, str] = field(
        default_factory=lambda: {
            "learning_rate": "Learning rate",
            "grad_norm": "Gradient norm",
            "tokens_per_second": "Tokens per second",
        }
    )
    optional_plots: Mapping[str, str] = field(
        default_factory=lambda: {"expert_imbalance": "Busiest expert / mean", "idle_experts": "Share of idle experts"}
    )
    evaluation_label: str = "held-out"


DEFAULT_FIGURES = Figures()


def perplexity(loss: float) -> float:
    """The perplexity for a mean loss in nats."""
    return math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
