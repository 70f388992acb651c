"""A recipe's short `--help`: its main options in groups, and only the names of its others."""

import argparse
import dataclasses
import inspect
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

_WIDTH, _COLUMN = 120, 28
_TRAINING = (
    *("output_dir", "max_steps", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("learning_rate", "optim", "lr_scheduler_type", "warmup_steps", "weight_decay", "bf16", "deepspeed"),
    *("eval_strategy", "eval_steps", "save_steps", "logging_steps", "seed", "report_to", "push_to_hub"),
)


def short_help(parser: argparse.ArgumentParser, options_class: Any) -> str:
    """Return the page. Each flag is followed by its default, if it has one."""
    actions = {action.dest: action for action in reversed(parser._actions)}
    groups = _groups(options_class)
    shown = {name for names in groups.values() for name in names}
    own = [field.name for field in dataclasses.fields(options_class) if field.init]
    summary = " ".join((parser.description or "").split())
    lines = [textwrap.fill(" ".join(parser.format_usage().split()), _WIDTH, break_on_hyphens=False)]
    lines.append(textwrap.fill(summary, _WIDTH, break_on_hyphens=False))
    for title, names in groups.items():
        lines += ["", f"{title}:", *(_explained(actions[name]) for name in names)]
    lines += ["", "Training (any field of TrainingArguments is a flag, and --optim also takes muon):"]
    unused = "num_train_epochs" if actions["max_steps"].default > 0 else None  # Its default would mislead.
    lines.append(_listed(f"--{name}" if name == unused else _with_default(actions[name]) for name in _TRAINING))
    lines += ["", "--help-all explains those, and these:" if set(own) - shown else "--help-all explains those."]
    lines.append(_listed(f"--{name}" for name in own if name not in shown))
    return "\n".join(lines).rstrip() + "\n"


def _groups(options_class: Any) -> dict[str, list[str]]:
    """Join the `help_groups` of the class and its bases. With none, a class shows all the options that it adds."""
    fields = {field.name for field in dataclasses.fields(options_class) if field.init}
    titles: dict[str, str] = {}
    for base in reversed(options_class.__mro__):
        declared: Mapping[str, Iterable[str]] = vars(base).get("help_groups", {})
        titles |= {name: title for title, names in declared.items() for name in names}
    undeclared: list[str] = []
    for base in options_class.__mro__:
        if "help_groups" in vars(base):
            break
        undeclared += [name for name in inspect.get_annotations(base) if name not in titles]
    groups: dict[str, list[str]] = {}
    for name, title in (dict.fromkeys(undeclared, "Options") | titles).items():
        if name in fields and title:
            groups.setdefault(title, []).append(name)
    return dict(sorted(groups.items(), key=lambda group: (group[0] == "Run", group[0] == "Model")))


def _with_default(action: argparse.Action) -> str:
    default = getattr(action.default, "value", action.default)  # It may be an enum.
    if isinstance(default, float) and default.is_integer():
        default = int(default)
    is_shown = isinstance(default, int | float | str) and default is not False and default not in ("", -1)
    return f"--{action.dest} {default}" if is_shown else f"--{action.dest}"


def _explained(action: argparse.Action) -> str:
    flag, text = f"  {_with_default(action)} ".ljust(_COLUMN), (action.help or "").replace("%%", "%")
    return textwrap.fill(text, _WIDTH, initial_indent=flag, subsequent_indent=" " * _COLUMN) or flag.rstrip()


def _listed(flags: Iterable[str]) -> str:
    """Fill lines with the flags, keeping each beside its value."""
    text = "  ".join(flag.replace(" ", "\0") for flag in flags)
    filled = textwrap.fill(text, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    return filled.replace("\0", " ")
