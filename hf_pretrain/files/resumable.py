"""Which settings may change when a run resumes. A recipe's `run.json` and a checkpoint are both held to this table."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any


class OnChange(enum.Enum):
    """What a resumed run does when a setting differs from the recorded one."""

    APPLY = enum.auto()
    """Use the new value from the next step on, with a notice."""
    CONFIRM = enum.auto()
    """Refuse without `allow_changes`, because the run would see other data or compute another loss."""
    REFUSE = enum.auto()
    """Refuse, because the saved weights or optimizer state would not fit."""
    ASK_ENGINE = enum.auto()
    """Refuse if the engine cannot load its checkpoint after the change."""


# Settings that are not listed only decide how fast a run goes, and may change freely.
ON_CHANGE = {
    **dict.fromkeys(("learning_rate", "final_learning_rate", "num_train_epochs", "max_steps"), OnChange.APPLY),
    "max_tokens": OnChange.APPLY,
    **dict.fromkeys(("warmup_steps", "lr_scheduler_type", "lr_scheduler_kwargs", "max_grad_norm"), OnChange.APPLY),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "momentum"), OnChange.APPLY),
    **dict.fromkeys(("data", "seed", "data_seed", "train_sampling_strategy"), OnChange.CONFIRM),
    **dict.fromkeys(("global_batch_size", "steps_per_epoch", "dataloader_drop_last"), OnChange.CONFIRM),
    **dict.fromkeys(("label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16"), OnChange.CONFIRM),
    **dict.fromkeys(("optim", "optim_args", "vocabulary", "model_config"), OnChange.REFUSE),
    **dict.fromkeys(("engine", "processes"), OnChange.ASK_ENGINE),
}


def settings_that(rule: OnChange, table: Mapping[str, OnChange] = ON_CHANGE) -> list[str]:
    """The names of the settings that follow `rule`."""
    return [name for name in table if table[name] is rule]


def find_changes(earlier: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` that has changed to a phrase that says how.

    A setting that either side lacks counts as unchanged, since an older release may not have recorded it.
    """
    changed = [name for name in names if name in earlier and name in now and earlier[name] != now[name]]
    return {name: _phrase(name, earlier[name], now[name]) for name in changed}


def _phrase(name: str, earlier: Any, now: Any) -> str:
    """Say how a setting has changed. Of a mapping, name only the keys that differ."""
    if not (isinstance(earlier, dict) and isinstance(now, dict)):
        return f"{name} was {earlier}, now {now}"
    keys = [key for key in earlier | now if key not in earlier or key not in now or earlier[key] != now[key]]
    return "; ".join(_phrase(f"{name}.{key}", earlier.get(key), now.get(key)) for key in keys)


def describe_changes(earlier: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> str:
    """The phrases of `find_changes` as one text, which is empty if nothing has changed."""
    return "; ".join(find_changes(earlier, now, names).values())
