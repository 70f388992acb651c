"""Describes the public interface of whichever `hf_pretrain` is imported: the release's, or today's."""

import argparse
import ast
import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from types import FunctionType
from unittest import mock

from transformers import HfArgumentParser, PreTrainedConfig, TrainingArguments

import hf_pretrain
from hf_pretrain import cli

ROOT = Path(hf_pretrain.__file__).parents[1]
RECIPES = sorted(path.stem for path in ROOT.glob("recipes/[!_]*.py"))
# The manual names this one without its module.
_MENTIONED = ["hf_pretrain.data.rows.RowStream"]
# What docs/extending.md teaches a subclass to define or to call.
HOOKS = {
    "BaseTrainer": [
        *("build_rows", "count_labels", "summarize_evaluation"),
        *("share_of_step", "add_to_evaluation", "on_device", "card_settings", "card_data"),
    ],
    "Rows": ["__len__"],
}
# Any other method that overrides a library's has the library's signature.
_OVERRIDES_WITH_OPTIONS = ("forward", "train", "push_to_hub")


def resolve(name):
    """The object with this dotted name. `hf_pretrain.ops.wkv` is the function, as in an import, not its package."""
    owner, _, last = name.rpartition(".")
    try:
        return getattr(pkgutil.resolve_name(owner), last)
    except AttributeError:
        return importlib.import_module(name)


def public_names():
    """Each package's `__all__`, what a recipe imports, and what the manual imports or names in full."""
    names = set(_MENTIONED)
    for path in ROOT.glob("hf_pretrain/**/__init__.py"):
        package = importlib.import_module(".".join(path.parent.relative_to(ROOT).parts))
        names.update(f"{package.__name__}.{name}" for name in vars(package).get("__all__", ()))
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("recipes/*.py")]
    for page in {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/api.md"}:
        text = page.read_text(encoding="utf-8")
        sources += re.findall(r"(?ms)^```python\n(.*?)^```", text)
        names.update(re.findall(r"`(hf_pretrain(?:\.\w+)+)[`(]", text))
    for source in sources:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hf_pretrain"):
                names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return sorted(name for name in names if not inspect.ismodule(resolve(name)))


def public_interface():
    """The public names and their classes' members. An inherited member is listed under one class alone."""
    objects = {name: resolve(name) for name in public_names()}
    classes = {value: name for name, value in objects.items() if inspect.isclass(value)}
    for cls, name in classes.items():
        inherited = {owner for base in cls.__mro__[1:] if base in classes for owner in base.__mro__}
        for owner in filter(_is_ours, set(cls.__mro__) - inherited):
            # The release has the hooks with an underscore.
            hooks = [hook if hasattr(cls, hook) else f"_{hook}" for hook in HOOKS.get(owner.__name__, ())]
            for member in [*_methods_of(owner, cls), *(hook for hook in hooks if hasattr(cls, hook))]:
                objects[f"{name}.{member}"] = getattr(cls, member)
    return dict(sorted(objects.items()))


def recipe_definitions():
    """The classes, functions and constants that the recipes define, which a user's copy may import."""
    names = []
    for recipe in RECIPES:
        for node in ast.parse((ROOT / f"recipes/{recipe}.py").read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                names.append(f"hf_pretrain.recipes.{recipe}.{node.name}")
            elif isinstance(node, ast.Assign):
                names += [f"hf_pretrain.recipes.{recipe}.{target.id}" for target in node.targets]
    return {name: resolve(name) for name in names}


def _is_ours(cls):
    return cls.__module__.startswith("hf_pretrain")


def _methods_of(owner, cls):
    kinds = FunctionType | classmethod | staticmethod | property | functools.cached_property
    libraries = [base for base in cls.__mro__ if not _is_ours(base)]
    for name, value in vars(owner).items():
        overrides = any(name in vars(base) for base in libraries) and name not in _OVERRIDES_WITH_OPTIONS
        if isinstance(value, kinds) and not (name.startswith("_") or overrides or name in HOOKS["BaseTrainer"]):
            yield name


def parameters(value):
    """As they are written in a `def`, less the annotations and `self`. None for what is not called."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return None
    if inspect.isclass(value) and issubclass(value, dict):
        return ["*args", "**kwargs"]
    found = inspect.signature(value.__init__ if _has_a_custom_new(value) else value).parameters
    left_out = {"self"}
    if inspect.isclass(value) and issubclass(value, PreTrainedConfig):  # Those vary with transformers' version.
        left_out.update(inspect.signature(PreTrainedConfig).parameters)
    written = []
    for name, parameter in found.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(each.startswith("*") for each in written):
            written.append("*")
        if name not in left_out:
            text = str(parameter.replace(annotation=parameter.empty))
            written.append(re.sub(r"<function (\w+) at \w+>", r"\1", text))
    return written


def _has_a_custom_new(value):
    return inspect.isclass(value) and not issubclass(value, tuple) and value.__new__ is not object.__new__


def module_paths():
    paths = (path.relative_to(ROOT).with_suffix("") for path in ROOT.glob("hf_pretrain/**/*.py"))
    return sorted(".".join(path.parts).removesuffix(".__init__") for path in paths if path.name != "__main__")


def preset_files():
    """What `--config` and `--deepspeed` take by name, and accelerate's files beside the latter."""
    paths = [*ROOT.glob("recipes/configs/*.yaml"), *ROOT.glob("ds_configs/*.json"), *ROOT.glob("ds_configs/*.yaml")]
    return sorted(path.relative_to(ROOT).as_posix() for path in paths)


def command_lines():
    """For each recipe and subcommand, what its flags take. Those of `TrainingArguments` are transformers' to keep."""
    stock = {action.dest for action in HfArgumentParser(TrainingArguments)._actions}
    commands = {}
    for recipe in RECIPES:
        parser = _parser_of(importlib.import_module(f"hf_pretrain.recipes.{recipe}").main)
        commands[recipe] = [action for action in parser._actions if action.dest not in stock]
    *commands["hf-pretrain"], subcommands = _parser_of(cli.parse)._actions
    commands |= {f"hf-pretrain {name}": parser._actions for name, parser in subcommands.choices.items()}
    return {
        f"{command} {flag}": _describe(action)
        for command, actions in commands.items()
        for place, action in enumerate(actions)
        for flag in action.option_strings or [f"argument {place}"]
        if action.dest != "help" and not _is_a_dashed_twin(flag, action)
    }


def _is_a_dashed_twin(flag, action):
    """HfArgumentParser adds `--max-length` to `--max_length` by itself."""
    return "-" in flag[2:] and f"--{flag[2:].replace('-', '_')}" in action.option_strings


def _parser_of(main):
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=EOFError) as parse:
        try:
            main([])
        except EOFError:
            return parse.call_args.args[0]


def _describe(action):
    described = {
        "type": action.type.__name__ if action.type in (int, float) else None,
        "nargs": action.nargs,
        "choices": action.choices and list(action.choices),
        "default": action.default,
        "required": action.required or None,
    }
    return {key: value for key, value in described.items() if value is not None}
