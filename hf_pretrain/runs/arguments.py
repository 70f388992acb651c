"""Parses a recipe's command line: its default preset, then `--config`, then flags, each overriding the one before."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from transformers import TrainingArguments, set_seed
from transformers.hf_argparser import HfArg
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations
from transformers.utils.logging import disable_progress_bar

from hf_pretrain.distributed.fsdp_building import note_recipe_arguments
from hf_pretrain.distributed.launching import deepspeed_layer, prepare_launch
from hf_pretrain.distributed.processes import limit_waits
from hf_pretrain.errors import InputError, check_range, did_you_mean, notify_once
from hf_pretrain.files.locking import locked
from hf_pretrain.files.settings import Setting
from hf_pretrain.optim.muon import MuonConfig
from hf_pretrain.runs import presets
from hf_pretrain.runs.flags import cooldown_layers
from hf_pretrain.runs.ignored import notify_of_ignored
from hf_pretrain.runs.legacy import UNDECLARED_EXCLUSIVE_OPTIONS
from hf_pretrain.runs.optimizer_options import MUON, split_off_muon
from hf_pretrain.runs.parser import GpuDefaults, PresetLayer, RecipeParser
from hf_pretrain.runs.presets import Layer, OptionPairs, lineage, merge
from hf_pretrain.trainers.base.checks import check_skipping

Names = tuple[str, ...]

_BATCH_SIZES = ("per_device_train_batch_size", "per_device_eval_batch_size")
_POSITIVE = (*_BATCH_SIZES, "gradient_accumulation_steps", "num_train_epochs", "save_minutes", "ddp_timeout")
_NOT_NEGATIVE = ("learning_rate", "weight_decay", "seed", "data_seed", "dataloader_num_workers")
_LOGGER_PACKAGES = ("tensorboard", "wandb", "mlflow", "trackio")


@dataclass
class RecipeOptions:
    """The options of every recipe. A recipe adds its own in a subclass, whose docstring heads `--help`."""

    config: str | None = HfArg(default=None, help="Preset name or YAML file of settings. Flags override it.")
    model_name_or_path: str | None = HfArg(default=None, help="Start from this saved model, not from random weights.")
    overwrite_output_dir: bool = HfArg(default=False, help="Replace the run in --output_dir with a new one.")
    allow_changes: bool = HfArg(default=False, help="Resume even if the data, seed or global batch size has changed.")
    cooldown_from: str | None = HfArg(
        default=None, kw_only=True, help="Branch from this checkpoint into a new --output_dir, and decay the rate to 0."
    )
    save_minutes: float | None = HfArg(
        default=None, kw_only=True, help="Also save whenever this many minutes have passed since the last checkpoint."
    )
    save_in_background: bool = HfArg(
        default=False, kw_only=True, help="Go on training while a checkpoint is written, from a copy in host memory."
    )
    skip_nonfinite: bool = HfArg(
        default=False, kw_only=True, help="Skip and count a step whose loss or gradient is not finite."
    )
    skip_spikes: float | None = HfArg(
        default=None, kw_only=True, help="Skip a step whose gradient norm is over this many times the recent median."
    )
    chosen: frozenset[str] = field(default=frozenset(), init=False)
    """The names of the settings that `--config` or a flag set, as opposed to defaults."""
    flags: dict[str, Any] = field(default_factory=dict, init=False)
    """The flags that were given, which a cooldown inherits."""
    muon: MuonConfig | None = field(default=None, init=False)
    """The trainer's `muon` argument: what `--optim muon` and `--optim_args` ask for."""
    inherited_rate: str | None = field(default=None, init=False)
    """The preset that the learning rate is from, if it was tuned for another model or optimizer. `Run` sees to it."""

    # A subclass describes its own options by listing their names in these.
    architecture: ClassVar[Names] = ()
    """Options that go into a new model's config. A saved model keeps its own values."""
    weights: ClassVar[Names] = ("model_name_or_path",)
    """Options that name the weights to start from."""
    inputs: ClassVar[Names] = ("config",)
    """Options that name other input files. A run never overwrites those, and does not record their paths."""
    incidental: ClassVar[Names] = ()
    """Options that may change when a run resumes."""
    positive: ClassVar[Names] = ()
    not_negative: ClassVar[Names] = ()
    mutually_exclusive: ClassVar[OptionPairs] = UNDECLARED_EXCLUSIVE_OPTIONS
    """Pairs of options or training arguments. Setting one of a pair drops an inherited value of the other."""
    needs: ClassVar[Mapping[str, Names]] = {}
    """Under an option's name, those that have no effect without it. The bases' entries apply too."""
    evaluation: ClassVar[Names] = ("eval_data",)
    """Options that have no effect without an `eval_strategy`. Empty for a recipe that evaluates in any case."""
    help_groups: ClassVar[Mapping[str, Names]] = {
        "Model": ("model_name_or_path",),
        "Run": (
            *("config", "max_tokens", "cooldown_from", "overwrite_output_dir"),
            *("save_minutes", "save_in_background", "skip_nonfinite", "skip_spikes"),
        ),
    }
    """The options that `--help` explains, by title, beyond the bases'. Without this, all that a class adds.

    An empty title takes a base's options out of their group."""
    rate_factor: ClassVar[float] = 1.0
    """Scales a learning rate that `Run` chooses, for a kind of training that takes less or more than pretraining."""


Options = TypeVar("Options", bound=RecipeOptions)


def parse_arguments(
    options_class: type[Options],
    *,
    recipe: str,
    default_config: str,
    argv: Sequence[str] | None = None,
    translate: Callable[[Layer], Mapping[str, Setting]] | None = None,
) -> tuple[Options, TrainingArguments]:
    """Return the recipe's own options and stock `TrainingArguments`.

    Also seeds the global generators, so that the model which the recipe builds next is the same every time.

    Args:
        recipe: The recipe's name. `output_dir` defaults to `runs/<recipe>`.
        default_config: The preset or file with the recipe's defaults. `--config` takes the presets of the recipe that
            this file names, so a renamed copy of a recipe keeps the original's presets.
        translate: Given the settings that the user chose, returns more, such as those of another project's files.
            They override `--config`, and flags override them.
    """
    if not sys.stderr.isatty():
        disable_progress_bar()
    merged = functools.partial(merge, mutually_exclusive=options_class.mutually_exclusive)
    own_recipe = presets.recipe_of(default_config) or recipe
    parser = RecipeParser(options_class, own_recipe)
    output, default_files = {"output_dir": f"runs/{recipe}"}, list(lineage(default_config))
    # These defaults are only shown by --help. Those that apply depend on --use_cpu, which is not known yet.
    parser.set_defaults(**merged([output, *parser.read_layers(default_files, torch.cuda.is_available())]))
    flags = merged(cooldown_layers(parser.read_flags(argv), parser.names))
    config_files = list(lineage(flags["config"])) if flags.get("config") else []
    if config_files:
        presets.check_recipe(flags["config"], config_files[-1], own_recipe)

    on_gpu = torch.cuda.is_available() and not parser.asks_for_cpu(flags, config_files)
    defaults = [output, *parser.read_layers(default_files, on_gpu)]
    chosen = [*parser.read_layers(config_files, on_gpu), flags]
    given = merged([layer for layer in chosen if not isinstance(layer, PresetLayer | GpuDefaults)])
    for source in filter(None, (deepspeed_layer, translate)):
        layer = {name: parser.convert(name, setting) for name, setting in source(merged(chosen)).items()}
        chosen.insert(-1, layer)  # Before the flags, which override it.
    settings = merged([*defaults, *chosen])
    if on_gpu:
        explicit = merged([layer for layer in chosen if not isinstance(layer, GpuDefaults)])
        settings = presets.fitted_to_gpu(settings, explicit)
    _check_ranges(settings, options_class)

    own = {option.name for option in dataclasses.fields(options_class)}
    options = options_class(**{name: value for name, value in settings.items() if name in own})
    options.chosen, options.flags = frozenset(merged(chosen)), flags
    muon, others = split_off_muon({name: value for name, value in settings.items() if name not in own})
    options.muon = muon or options.muon
    _trace_rate(options, [*defaults, *chosen], settings)
    args = _training_arguments(others)
    with locked(Path(args.output_dir), torch.distributed.group.WORLD):
        pass  # A second command is refused before it has spent hours on its data. `Run` takes the lock to keep.
    notify_of_ignored(given, options, args)
    note_recipe_arguments(args)
    set_seed(args.seed)
    return options, args


def _trace_rate(options: RecipeOptions, layers: Sequence[Layer], settings: Layer) -> None:
    """Set `options.inherited_rate`. A Muon preset's rate does not count as chosen for another optimizer."""
    source = next((layer for layer in reversed(layers) if "learning_rate" in layer), None)
    if not isinstance(source, PresetLayer):
        return
    tuned_for = merge([layer for layer in layers if isinstance(layer, PresetLayer)])
    model_options = (*options.weights, *options.architecture, "model_config", "config_overrides")
    if any(settings.get(name) != tuned_for.get(name) for name in model_options):
        options.inherited_rate = source.name
    if tuned_for.get("optim") == MUON and not options.muon:
        options.inherited_rate, options.chosen = source.name, options.chosen - {"learning_rate"}
    elif options.muon and tuned_for.get("optim") != MUON and not options.inherited_rate:
        notify_once(
            f"Muon takes {source.name}'s learning rate of {source['learning_rate']:g}, which was tuned for AdamW. "
            "That is safe, and a new model often does better at three times as much."
        )


def _check_ranges(settings: Layer, options_class: type[RecipeOptions]) -> None:
    """Refuse values and combinations that would otherwise fail later, inside Trainer."""
    for name, value in settings.items():
        if name in (*_POSITIVE, *options_class.positive):
            check_range(name, value, above=0)
        elif name in (*_NOT_NEGATIVE, *options_class.not_negative):
            check_range(name, value, at_least=0)
        elif isinstance(value, float):
            check_range(name, value)
    check_range("seed", settings.get("seed", 0), below=2**32)
    check_skipping(settings.get("skip_nonfinite", False), settings.get("skip_spikes"))
    if settings.get("dataloader_persistent_workers") and not settings.get("dataloader_num_workers"):
        raise InputError("dataloader_persistent_workers needs workers. Set dataloader_num_workers.")
    if settings.get("save_strategy") == "best" and "metric_for_best_model" not in settings:
        raise InputError("save_strategy best needs a metric_for_best_model, such as loss.")
    if settings.get("max_steps") == 0:
        raise InputError("max_steps is 0, but must be above 0, or -1 to count epochs.")


def _training_arguments(settings: Layer) -> TrainingArguments:
    """Build the `TrainingArguments`, and check that the loggers in `report_to` can be used."""
    prepare_launch(settings)
    try:
        args = TrainingArguments(**settings)
    except (ValueError, ImportError) as error:
        raise InputError(str(error)) from None
    limit_waits(args.ddp_timeout)
    for name in args.report_to:
        if name not in INTEGRATION_TO_CALLBACK:
            raise InputError(f"report_to: {name} is not a known logger.{did_you_mean(name, INTEGRATION_TO_CALLBACK)}")
        if name in _LOGGER_PACKAGES and name not in get_available_reporting_integrations():
            raise InputError(f"report_to: {name} is not installed. Run `pip install {name}`.")
    if args.device.type == "cpu" and args.world_size == torch.get_num_threads() == 1 and (os.cpu_count() or 1) > 1:
        notify_once(
            f"Training on 1 of {os.cpu_count()} CPU cores. For more, set OMP_NUM_THREADS, or give "
            "`accelerate launch` the option --num_cpu_threads_per_process."
        )
    return args
