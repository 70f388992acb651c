"""Says which of the user's settings have no effect, where the settings alone show it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from transformers import TrainingArguments

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.runs.presets import Layer

if TYPE_CHECKING:
    from hf_pretrain.runs.arguments import Names, RecipeOptions

_HUB = ("hub_model_id", "hub_private_repo", "hub_strategy", "hub_always_push", "hub_revision", "hub_token")
_DDP = ("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph")
_WORKERS = ("dataloader_prefetch_factor", "dataloader_multiprocessing_context")
_TRACKIO = ("trackio_space_id", "trackio_bucket_id", "trackio_static_space_id")
_EVALUATION = (
    *("eval_delay", "eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object"),
    *("bf16_full_eval", "fp16_full_eval", "per_device_eval_batch_size"),
)
_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau")


def notify_of_ignored(given: Layer, options: "RecipeOptions", args: TrainingArguments) -> None:
    """Give a notice for each of the `given` settings that does nothing, and refuse a command not to train.

    Args:
        given: The flags and the settings in the user's own files.
    """
    if given.get("do_train") is False:
        raise InputError("do_train is false, but a recipe always trains. To score a model, run `hf-pretrain evaluate`.")
    for names, reason in _without_effect(given, options, args):
        for name in names:
            if name in given:
                notify_once(f"{name} has no effect {reason}.")


def _without_effect(given: Layer, options: "RecipeOptions", args: TrainingArguments) -> Iterator[tuple["Names", str]]:
    """Yield settings that do nothing in this run, with the reason."""
    for base in type(options).__mro__:
        for needed, names in vars(base).get("needs", {}).items():
            if not getattr(options, needed):
                yield names, f"without --{needed}"

    evaluates = args.eval_strategy != "no" or args.eval_on_start
    if not evaluates and options.evaluation:
        yield (*options.evaluation, *_EVALUATION), "without an --eval_strategy"
    if given.get("do_eval") != evaluates:
        yield ("do_eval",), f"here: --eval_strategy decides, and is {args.eval_strategy.value}"
    if args.do_predict:
        yield ("do_predict",), "in a recipe, which has no test set"
    for name in "eval", "save", "logging":
        if getattr(args, f"{name}_strategy") != "steps":
            yield (f"{name}_steps",), f"without --{name}_strategy steps"
    if args.save_strategy == "no" and not options.save_minutes:
        yield ("save_total_limit", "save_only_model", "save_in_background"), "with --save_strategy no"

    if args.max_steps > 0:
        yield ("num_train_epochs",), "beside --max_steps"
    if args.lr_scheduler_type in _WITHOUT_WARMUP and args.warmup_steps:
        yield ("warmup_steps",), f"with --lr_scheduler_type {args.lr_scheduler_type.value}"
    if not any(name in args.optim.value for name in ("galore", "apollo")):
        yield ("optim_target_modules",), "with this --optim"
    if args.optim.value in ("adamw_torch", "adamw_torch_fused") and not options.muon:
        yield ("optim_args",), f"with --optim {args.optim.value}"
    if args.optim.value in ("sgd", "adagrad", "rmsprop", "adafactor"):
        yield ("adam_beta1", "adam_beta2", "adam_epsilon"), f"with --optim {args.optim.value}"

    switches = {
        "push_to_hub": _HUB,
        "dataloader_num_workers": _WORKERS,
        "use_liger_kernel": ("liger_kernel_config",),
        "activation_checkpointing": ("activation_checkpointing_kwargs",),
        "report_to": ("run_name", "project", *_TRACKIO),
    }
    for needed, names in switches.items():
        if not getattr(args, needed):
            yield names, f"without --{needed}"
    if args.world_size == 1:
        yield _DDP, "on one process"
    unread = ("length_column_name", "label_names", "remove_unused_columns", "include_for_metrics")
    yield unread, "in a recipe, which makes its own batches and metrics"
