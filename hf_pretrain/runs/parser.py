"""Reads a recipe's flags and config files into layers of settings."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, get_type_hints

from accelerate.utils import parse_flag_from_env
from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool
from transformers.utils import is_torch_tf32_available

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.settings import Setting
from hf_pretrain.runs import presets
from hf_pretrain.runs.help_page import short_help
from hf_pretrain.runs.legacy import NEWER_PRESET_OPTIONS
from hf_pretrain.runs.optimizer_options import MUON
from hf_pretrain.runs.presets import ConfigFile, Layer, merge

# Names from other tools, which spelling alone would not match to ours in a "did you mean".
_USUAL_SHORTHAND = {"lr": "learning_rate", "batch_size": "per_device_train_batch_size", "epochs": "num_train_epochs"}


class PresetLayer(Layer):
    """The settings of a shipped preset."""

    def __init__(self, name: str, settings: Layer) -> None:
        super().__init__(settings)
        self.name = name


class GpuDefaults(Layer):
    """The `on_gpu` section of a shipped preset. Unlike a user's own, it is adapted to the GPU and the launcher."""


class _FullHelp(argparse.Action):
    def __call__(self, parser: Any, *args: Any, **kwargs: Any) -> None:
        print(parser.format_help(), HfArgumentParser.format_help(parser), sep="\n", end="")
        parser.exit()


class RecipeParser(HfArgumentParser):
    """Reads flags and config files into layers of settings, with the same types and checks for both."""

    def __init__(self, options_class: Any, recipe: str) -> None:
        super().__init__([options_class, TrainingArguments], description=options_class.__doc__, allow_abbrev=False)
        self._recipe, self._options_class = recipe, options_class
        self.add_argument("--help-all", action=_FullHelp, nargs=0, dest="help", help="explain every option and exit")
        self._type_hints = get_type_hints(TrainingArguments) | get_type_hints(options_class)
        self.names = {action.dest for action in self._actions}
        optim: Any = self._option_string_actions["--optim"]
        optim.choices = [MUON, *optim.choices]

    def format_help(self) -> str:
        names = ",".join(presets.presets_of(self._recipe))
        config = f"{{{names}}} or FILE" if names else "FILE"
        self.usage = f"%(prog)s [--config {config}] [options]"
        return short_help(self, self._options_class)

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
            lacking = NEWER_PRESET_OPTIONS - self.names if is_shipped else ()
            own = {name: self.convert(name, setting) for name, setting in file.own.items() if name not in lacking}
            yield PresetLayer(stem, own) if is_shipped else own
            gpu_only = {name: self.convert(name, setting) for name, setting in file.on_gpu.items()}
            if on_gpu:
                if gpu_only.get("tf32") and not is_torch_tf32_available():
                    notify_once(f"This GPU has no TF32, so {stem} runs without it.")
                    del gpu_only["tf32"]
                yield GpuDefaults(gpu_only) if is_shipped else gpu_only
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
