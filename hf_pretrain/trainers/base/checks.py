"""The TrainingArguments that our trainers refuse, correct or ignore, each with a word to the user."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator

from torch import nn
from transformers import PreTrainedModel, SchedulerType, TrainingArguments

from hf_pretrain.errors import InputError, did_you_mean, notify_once


def check_keywords(given: Collection[str], *constructors: Callable[..., object]) -> None:
    known = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    for name in given:
        if name not in known:
            hint = did_you_mean("processing_class" if name == "tokenizer" else name, known)
            raise InputError(f"{name} is not an argument of this trainer.{hint}")


def check_arguments(
    args: TrainingArguments, final_learning_rate: float | None, has_scheduler: bool, groups_by_length: bool = False
) -> None:
    if final_learning_rate is not None:
        if not (final_learning_rate > 0 and args.learning_rate > 0):
            raise InputError("Exponential decay never reaches 0: set final_learning_rate and learning_rate above it.")
        if final_learning_rate > args.learning_rate:
            notify_once("final_learning_rate is above learning_rate, so the rate will rise.")
        if has_scheduler:
            notify_once("final_learning_rate is ignored, because a scheduler was passed in.")
        elif args.lr_scheduler_type != SchedulerType.LINEAR or args.lr_scheduler_kwargs:
            notify_once("lr_scheduler_type is ignored, because final_learning_rate selects exponential decay.")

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
        notify_once(f"{option} is ignored: this trainer orders, shares and weighs its rows itself.")


def check_best_metric(args: TrainingArguments, to_minimize: Collection[str]) -> None:
    """Trainer takes the highest value of any metric whose name does not end in "loss" for the best."""
    name = (args.metric_for_best_model or "loss").removeprefix("eval_")
    if name.endswith(tuple(to_minimize)):
        if args.metric_for_best_model and args.greater_is_better:
            notify_once(f"The best model is taken to be the one with the lowest {name}.")
            args.greater_is_better = False
    elif hint := did_you_mean(name, to_minimize):
        notify_once(f"metric_for_best_model is {name}, which this trainer does not report by itself.{hint}")


def check_stream(args: TrainingArguments) -> None:
    for name in ("save_strategy", "eval_strategy"):
        if getattr(args, name) == "epoch":
            raise InputError(f"To Trainer a stream is one endless epoch, so {name} epoch would never act. Use steps.")


@contextlib.contextmanager
def blaming(argument: str) -> Iterator[None]:
    """For building something from the user's arguments, where a failure is theirs to mend."""
    try:
        yield
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"{argument}: {error}") from error


# How many tokens a decoder can take in one sequence.


_CONTEXT_SETTINGS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def context_length(model: PreTrainedModel) -> int | None:
    """None if the model states no limit."""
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
