"""Checks of a trainer's arguments, and of the length of sequence that its model can take."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel, SchedulerType, Trainer, TrainingArguments

from hf_pretrain.errors import InputError, check_range, did_you_mean, notify_once
from hf_pretrain.optim.muon import MuonConfig
from hf_pretrain.optim.settings import innermost

_CONTEXT_SETTINGS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def check_keywords(given: Collection[str], *constructors: Callable[..., object]) -> None:
    """Refuse a keyword that none of the constructors takes, with the nearest one that they do."""
    functions = [each.__init__ if inspect.isclass(each) else each for each in constructors]  # Never `__new__`.
    known = {name for function in functions for name in inspect.signature(function).parameters} - {"self"}
    for name in given:
        if name not in known:
            hint = did_you_mean("processing_class" if name == "tokenizer" else name, known)
            raise InputError(f"{name} is not an argument of this trainer.{hint}")


def check_arguments(
    args: TrainingArguments, final_learning_rate: float | None, has_scheduler: bool, groups_by_length: bool = False
) -> None:
    """Refuse a schedule that cannot work, and give a notice for each argument that has no effect."""
    if final_learning_rate is not None:
        if not (final_learning_rate > 0 and args.learning_rate > 0):
            raise InputError(
                "final_learning_rate and learning_rate must be above 0. To decay to 0, set lr_scheduler_type instead."
            )
        if final_learning_rate > args.learning_rate:
            notify_once("final_learning_rate is above learning_rate, so the rate will rise.")
        if has_scheduler:
            notify_once("final_learning_rate is ignored, because a scheduler was passed in.")
        elif args.lr_scheduler_type != SchedulerType.LINEAR or args.lr_scheduler_kwargs:
            notify_once("lr_scheduler_type is ignored, because final_learning_rate selects a decay of its own.")

    sampling = args.train_sampling_strategy
    orders = ("random", "sequential", "group_by_length") if groups_by_length else ("random", "sequential")
    ignored = {
        f"train_sampling_strategy={sampling}": sampling not in orders,
        "dataloader_in_order=False": not args.dataloader_in_order,
        "average_tokens_across_devices=False": not args.average_tokens_across_devices and args.world_size > 1,
        "split_batches": args.accelerator_config.split_batches,
        "dispatch_batches": args.accelerator_config.dispatch_batches,
    }
    for option in filter(ignored.get, ignored):
        notify_once(f"{option} is ignored: this trainer does its own shuffling, sharding and loss averaging.")


def muon_config(trainer: Trainer, muon: Any) -> MuonConfig | None:
    """Return the config that a trainer's `muon` argument stands for, after checking it against its other arguments."""
    if not isinstance(muon, bool | MuonConfig | None):
        raise InputError(f"muon must be True or a MuonConfig, not {muon!r}.")
    if not muon:
        return None
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise InputError("muon and optimizers or optimizer_cls_and_kwargs both choose the optimizer. Give one of them.")
    if not trainer.args.optim.value.startswith("adamw_torch") or trainer.args.optim_args:
        notify_once("optim and optim_args are ignored: with muon, the weights that it does not suit get plain AdamW.")
    return MuonConfig() if muon is True else muon


def check_skipping(skip_nonfinite: Any, skip_spikes: Any) -> None:
    if not isinstance(skip_nonfinite, bool):
        raise InputError(f"skip_nonfinite must be True or False, not {skip_nonfinite!r}.")
    if skip_spikes is not None:
        check_range("skip_spikes", skip_spikes, float, above=1)


def optimizer_name(trainer: Trainer) -> str:
    """Return the name of the optimizer that the trainer has, or else of the one that it will make."""
    if trainer.optimizer is not None:
        return type(innermost(trainer.optimizer)).__name__
    if trainer.optimizer_cls_and_kwargs is not None:
        maker = trainer.optimizer_cls_and_kwargs[0]
        return getattr(getattr(maker, "func", maker), "__name__", type(maker).__name__)  # It may be a partial.
    return f"optim {trainer.args.optim.value}"


def greater_is_better(args: TrainingArguments, minimized: tuple[str, ...]) -> bool | None:
    """Return the right value for that argument. Trainer maximizes any metric whose name does not end in "loss"."""
    name = (args.metric_for_best_model or "loss").removeprefix("eval_")
    if not name.endswith(minimized):
        if hint := did_you_mean(name, minimized):
            notify_once(f"metric_for_best_model is {name}, which this trainer does not report by itself.{hint}")
    elif args.metric_for_best_model and args.greater_is_better:
        notify_once(f"The best model is taken to be the one with the lowest {name}.")
        return False
    return args.greater_is_better


@contextlib.contextmanager
def as_input_error(argument: str) -> Iterator[None]:
    """Report a failure to build something from the user's `argument` as an `InputError`."""
    try:
        yield
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"{argument}: {error}") from error


def context_length(model: PreTrainedModel) -> int | None:
    """Return how many tokens a decoder takes in one sequence, or None if it states no limit."""
    config = model.config.get_text_config()
    stated = (getattr(config, name, None) for name in _CONTEXT_SETTINGS)
    context = next((length for length in stated if length is not None and length > 0), None)
    if context is None:
        return None
    for name, module in model.named_modules():
        # RoBERTa's family numbers its positions from one past the padding token's id.
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            return min(context, module.num_embeddings - module.padding_idx - 1)
    return context


def learns_positions(model: PreTrainedModel) -> bool:
    """Whether a table of positions makes the context a hard limit. A rotary model has no such table."""
    if getattr(model.config.get_text_config(), "rope_parameters", None):
        return False
    words = model.get_input_embeddings()
    return any(isinstance(module, nn.Embedding) and module is not words for module in model.modules())
