"""Parses a recipe's command line: its default preset, then `--config`, then flags, each overriding the one before."""

import argparse
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn, TypeVar, get_type_hints

import torch
from accelerate.utils import parse_flag_from_env
from transformers import HfArgumentParser, TrainingArguments, set_seed
from transformers.hf_argparser import HfArg, string_to_bool
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations
from transformers.utils import is_torch_tf32_available
from transformers.utils.logging import disable_progress_bar

from hf_pretrain.distributed.launching import deepspeed_layer, prepare_launch
from hf_pretrain.errors import InputError, check_range, did_you_mean, notify_once
from hf_pretrain.files.settings import Setting
from hf_pretrain.optim.muon import MuonConfig
from hf_pretrain.runs import presets
from hf_pretrain.runs.flags import cooldown_layers
from hf_pretrain.runs.legacy import UNDECLARED_EXCLUSIVE_OPTIONS
from hf_pretrain.runs.optimizer_options import MUON, split_off_muon
from hf_pretrain.runs.presets import ConfigFile, Layer, OptionPairs, lineage, merge

Names = tuple[str, ...]

_BATCH_SIZES = ("per_device_train_batch_size", "per_device_eval_batch_size")
_POSITIVE = (*_BATCH_SIZES, "gradient_accumulation_steps", "num_train_epochs")
_NOT_NEGATIVE = ("learning_rate", "weight_decay", "seed", "data_seed", "dataloader_num_workers")
# Names from other tools, which spelling alone would not match to ours in a "did you mean".
_USUAL_SHORTHAND = {"lr": "learning_rate", "batch_size": "per_device_train_batch_size", "epochs": "num_train_epochs"}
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
    parser = _Parser(options_class, own_recipe)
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
    for source in filter(None, (deepspeed_layer, translate)):
        layer = {name: parser.convert(name, setting) for name, setting in source(merged(chosen)).items()}
        chosen.insert(-1, layer)  # Before the flags, which override it.
    settings = merged([*defaults, *chosen])
    if on_gpu:
        explicit = merged([layer for layer in chosen if not isinstance(layer, _GpuDefaults)])
        settings = presets.fitted_to_gpu(settings, explicit)
    _check_ranges(settings, options_class)

    own = {option.name for option in dataclasses.fields(options_class)}
    options = options_class(**{name: value for name, value in settings.items() if name in own})
    options.chosen, options.flags = frozenset(merged(chosen)), flags
    muon, others = split_off_muon({name: value for name, value in settings.items() if name not in own})
    options.muon = muon or options.muon
    _trace_rate(options, [*defaults, *chosen], settings)
    args = _training_arguments(others)
    set_seed(args.seed)
    return options, args


def _trace_rate(options: RecipeOptions, layers: Sequence[Layer], settings: Layer) -> None:
    """Set `options.inherited_rate`. A Muon preset's rate does not count as chosen for another optimizer."""
    source = next((layer for layer in reversed(layers) if "learning_rate" in layer), None)
    if not isinstance(source, _Preset):
        return
    tuned_for = merge([layer for layer in layers if isinstance(layer, _Preset)])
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


class _Preset(Layer):
    """The settings of a shipped preset."""

    def __init__(self, name: str, settings: Layer) -> None:
        super().__init__(settings)
        self.name = name


class _GpuDefaults(Layer):
    """The `on_gpu` section of a shipped preset. Unlike a user's own, it is adapted to the GPU and the launcher."""


class _Parser(HfArgumentParser):
    """Reads flags and config files into layers of settings, with the same types and checks for both."""

    def __init__(self, options_class: type[RecipeOptions], recipe: str) -> None:
        super().__init__([options_class, TrainingArguments], description=options_class.__doc__, allow_abbrev=False)
        self._recipe = recipe
        self._type_hints = get_type_hints(TrainingArguments) | get_type_hints(options_class)
        self.names = {action.dest for action in self._actions}
        optim: Any = self._option_string_actions["--optim"]
        optim.choices = [MUON, *optim.choices]

    def format_help(self) -> str:
        self.usage = f"%(prog)s [--config {{{','.join(presets.presets_of(self._recipe))}}} or FILE] [options]"
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def read_flags(self, argv: Sequence[str] | None) -> Layer:
        """Return only the flags that were given, without any default."""
        unset = object()
        found, unknown = self.parse_known_args(argv, argparse.Namespace(**{a.dest: unset for a in self._actions}))
        if unknown:
            flag = unknown[0].partition("=")[0]
            meant = f"--{_USUAL_SHORTHAND.get(flag[2:], flag[2:])}" if flag.startswith("--") else flag
            raise InputError(f"{flag} is not an option.{did_you_mean(meant, self._option_string_actions)}")
        return {name: value for name, value in vars(found).items() if value is not unset}

    def asks_for_cpu(self, flags: Layer, files: Iterable[ConfigFile]) -> bool:
        """Return whether the flags, the config files or the launcher ask to train on the CPU."""
        layers = [{"use_cpu": self.convert("use_cpu", file.own["use_cpu"])} for file in files if "use_cpu" in file.own]
        return merge([*layers, flags]).get("use_cpu") or parse_flag_from_env("ACCELERATE_USE_CPU")

    def read_layers(self, files: Iterable[ConfigFile], on_gpu: bool) -> Iterator[Layer]:
        """Yield each file's own settings and then, on a GPU, its `on_gpu` section."""
        for file in files:
            stem, is_shipped = file.path.stem, file.path in presets.presets().values()
            own = {name: self.convert(name, setting) for name, setting in file.own.items()}
            yield _Preset(stem, own) if is_shipped else own
            gpu_only = {name: self.convert(name, setting) for name, setting in file.on_gpu.items()}
            if on_gpu:
                if gpu_only.get("tf32") and not is_torch_tf32_available():
                    notify_once(f"This GPU has no TF32, so {stem} runs without it.")
                    del gpu_only["tf32"]
                yield _GpuDefaults(gpu_only) if is_shipped else gpu_only
            elif gpu_only and not file.is_default:
                notify_once(f"Not on a GPU, so {stem} runs without its settings for one: {', '.join(gpu_only)}.")

    def convert(self, name: str, setting: Setting) -> Any:
        """Check and convert a file's value as the flag of the same name would be."""
        actions = {action.dest: action for action in reversed(self._actions) if action.dest not in ("help", "config")}
        if name not in actions:
            suggestion = did_you_mean(_USUAL_SHORTHAND.get(name, name), actions)
            raise InputError(f"{setting.place}: {name} is not an option.{suggestion}")
        action, value, hint = actions[name], setting.value, str(self._type_hints[name])
        if value is None or (isinstance(value, dict) and "dict" in hint):
            return value
        # Start from the text as written: YAML would read `no` as False, `1.10` as 1.1 and `0100` as 64.
        is_switch = isinstance(value, bool) and "bool" in hint
        written = value if is_switch or setting.written is None else setting.written
        try:
            if isinstance(written, list) and "list" in hint:
                return [_convert_one(action, item) for item in written]
            return [_convert_one(action, written)] if action.nargs == "+" else _convert_one(action, written)
        except (ValueError, TypeError, OverflowError, argparse.ArgumentTypeError) as error:
            kinds = {int: "a whole number", float: "a number", string_to_bool: "true or false", dict: "a mapping"}
            if isinstance(error, argparse.ArgumentTypeError) and action.type not in kinds:
                raise InputError(f"{setting.place}: {name}: {error}") from None
            wanted = f"one of {', '.join(map(str, action.choices))}" if action.choices else kinds.get(action.type)
            raise InputError(f"{setting.place}: {name} is {value!r}, but must be {wanted or 'text'}.") from None


def _convert_one(action: Any, value: Any) -> Any:
    """Convert a scalar to the type of an argparse action, and check it against the action's choices."""
    if isinstance(value, list | dict):
        raise TypeError(value)
    if action.type is int and float(value).is_integer():
        return int(float(value))  # 1e3 is a whole number too.
    converted = action.type(str(value))
    if action.choices and converted not in action.choices:
        raise ValueError(value)
    return converted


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
