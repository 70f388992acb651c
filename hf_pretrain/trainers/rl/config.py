"""The settings that all methods share. The recipes' flags take their defaults and help from the fields."""

from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, get_type_hints

from hf_pretrain.errors import InputError, check_range, did_you_mean

# These decide how fast a run goes or what it logs, so they may change freely when it resumes.
INCIDENTAL = ("compile_sampling", "cuda_graphs", "use_transformers_continuous_batching", "log_completions")

# These are not in the fields' metadata, all of which `HfArgumentParser` passes to argparse.
_BOUNDS: dict[Field[Any], dict[str, Any]] = {}


def setting(default: Any, help: str, choices: Sequence[str] = (), **bounds: float) -> Any:
    """Declare a field with its help, and with its `choices` or the `bounds` that `check_range` holds a number to."""
    declared = field(default=default, metadata={"help": help, "choices": choices} if choices else {"help": help})
    _BOUNDS[declared] = bounds
    return declared


@dataclass(kw_only=True)
class RLConfig:
    """The settings of prompts, responses and rewards, whatever the method.

    Most fields are described by their help below. The others:

    Args:
        stop_sequences: A response ends with the token that completes one of these.
        reward_weights: A weight for each reward function. By default each has 1.
        chat_template_kwargs: Passed to the chat template, for prompts that are lists of messages.
    """

    num_layers_unfrozen: int = setting(-1, "Train only this many top layers. -1 trains everything.", at_least=-1)
    seq_length: int | None = setting(None, "Most tokens in a prompt plus its response. By default, the context.")
    stop_sequences: Sequence[str] = ()
    keep_stop_sequences: bool = setting(False, "Leave the stop sequence in the text that reward functions read.")
    reward_weights: list[float] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    compile_sampling: bool = setting(False, "Run sampling's step through torch.compile.")
    cuda_graphs: bool = setting(False, "Replay sampling's step as a CUDA graph.")
    use_transformers_continuous_batching: bool = setting(False, "Sample with transformers' continuous batching.")
    log_completions: bool = setting(False, "Write each training sample, with its rewards, to completions.jsonl.")

    def __post_init__(self) -> None:
        kinds = get_type_hints(type(self))  # `HfArgumentParser` strips None from the fields' own types.
        for each in filter(_BOUNDS.__contains__, fields(self)):
            _check(each, getattr(self, each.name), kinds[each.name])

        stops: Any = self.stop_sequences or ()
        self.stop_sequences = tuple(stops) if isinstance(stops, list | tuple) else (stops,)
        if not all(isinstance(stop, str) and stop for stop in self.stop_sequences):
            raise InputError(f"stop_sequences must be strings that are not empty, not {stops!r}.")
        if self.reward_weights is not None:
            if not isinstance(self.reward_weights, list | tuple):
                raise InputError(f"reward_weights must be a list of numbers, not {self.reward_weights!r}.")
            for weight in self.reward_weights:
                check_range("Each of reward_weights", weight, float)
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise InputError(f"chat_template_kwargs must be a dictionary, not {self.chat_template_kwargs!r}.")
        self._check_method()
        if self.seq_length is not None:
            longest = max(self.sampling(training)["max_new_tokens"] for training in (True, False))
            name = f"seq_length, to hold a prompt and {longest} new tokens,"
            check_range(name, self.seq_length, int, at_least=longest + 1)

    def _check_method(self) -> None:
        """Check and complete the method's own settings."""

    def sampling(self, training: bool) -> dict[str, Any]:
        """Return the keywords of `Distribution`, for training or for evaluation."""
        raise NotImplementedError

    @property
    def needs_reference(self) -> bool:
        """Whether there is a KL term."""
        raise NotImplementedError


def _check(declared: Field[Any], value: Any, kind: Any) -> None:
    """Hold a field's value to the type, the choices and the bounds that `setting` has declared."""
    name, choices, bounds = declared.name, declared.metadata.get("choices"), _BOUNDS[declared]
    if choices and value not in choices:
        raise InputError(
            f"{name} must be one of {', '.join(choices)}, not {value!r}.{did_you_mean(str(value), choices)}"
        )
    if kind is bool and not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")
    is_unset = value is None and kind in (int | None, float | None)
    if not is_unset and (bounds or kind == float | None):
        check_range(name, value, int if kind in (int, int | None) else float, **bounds)
