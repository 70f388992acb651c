"""A program written against release 0.1.0 still runs: its imports, its calls, its flags and its presets."""

import importlib
import json
import pkgutil
import sys
from pathlib import Path

import pytest
import torch

from hf_pretrain import CausalLMTrainer
from hf_pretrain._moved import MOVED
from hf_pretrain.ops.document_attention import varlen_obstacle
from tests.released.interface import command_lines, module_paths, parameters, preset_files, resolve
from tests.trainers.decoders import decoder, documents

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())


def sort_out(written):
    """The names that may be given by position, each name's default, and which of `*` and `**` take anything more."""
    positional, defaults, variadic, keyword_only = [], {}, set(), False
    for parameter in written:
        name, _, default = parameter.partition("=")
        if name.startswith("*"):
            keyword_only = True
            if name != "*":
                variadic.add("*" * name.count("*"))
            continue
        defaults[name] = default or None
        if not keyword_only:
            positional.append(name)
    return positional, defaults, variadic


def still_binds(released, today):
    """Whether every call that suited `released` means the same to `today`."""
    if released is None or today is None:
        return released == today
    (old_order, old_defaults, old_variadic), (order, defaults, variadic) = sort_out(released), sort_out(today)
    # A new positional parameter would take what used to go to *args.
    same_order = old_order == (order if "*" in old_variadic else order[: len(old_order)])
    same_defaults = all(name in defaults and old in (None, defaults[name]) for name, old in old_defaults.items())
    new_are_optional = all(defaults[name] for name in defaults.keys() - old_defaults.keys())
    return same_order and same_defaults and new_are_optional and old_variadic <= variadic


@pytest.mark.parametrize(
    ("released", "today", "binds"),
    [
        ("a b=1 * c=2", "a=0 b=1 d=3 c=2 * e=4 **more", True),
        ("a b", "b a", False),
        ("a b=1", "a * b=1", False),
        ("a b=1", "a b=2", False),
        ("a b=1", "a b", False),
        ("a", "a * b", False),
        ("* a=1", "* b=1", False),
        ("a *more", "a b=1 *more", False),
        ("a **more", "a", False),
    ],
)
def test_what_counts_as_a_break(released, today, binds):
    assert still_binds(released.split(), today.split()) == binds


def test_every_name_imports_and_every_call_binds():
    today = {name: parameters(resolve(name)) for name in RELEASED["names"]}
    assert {name: today[name] for name, old in RELEASED["names"].items() if not still_binds(old, today[name])} == {}


def test_every_flag_takes_what_it_took():
    today = command_lines()
    assert RELEASED["flags"].keys() - today.keys() == set()
    for flag, released in RELEASED["flags"].items():
        for key in ("type", "nargs", "default"):
            assert today[flag].get(key) == released.get(key), flag
        assert "choices" not in today[flag] or set(today[flag]["choices"]) >= set(released["choices"]), flag


def test_no_command_requires_more():
    commands = {flag.rpartition(" --")[0] for flag in RELEASED["flags"]}
    for flag, today in command_lines().items():
        if today.get("required") and any(flag.startswith(f"{command} ") for command in commands - {"hf-pretrain"}):
            assert RELEASED["flags"].get(flag, {}).get("required"), flag


def test_every_preset_exists():
    assert set(RELEASED["presets"]) <= set(preset_files())


def test_varlen_obstacle_gives_its_released_reasons():
    half = torch.zeros(5, 4, 8, dtype=torch.bfloat16)
    assert varlen_obstacle(half.float(), half.float(), 0, None) == "needs bf16 or fp16"
    assert varlen_obstacle(half, half, 0.1, None) == "has no dropout"
    assert varlen_obstacle(half, half, 0, torch.ones(4)) == "has no ALiBi"


def test_every_module_imports_from_its_released_path():
    for name in set(RELEASED["modules"]) - set(module_paths()):
        module = importlib.import_module(name)
        assert module is sys.modules[module.__name__]  # Today's module itself, and no second copy of it.
        package, _, last = name.rpartition(".")
        assert getattr(importlib.import_module(package), last) is module


def test_every_entry_of_the_table_leads_somewhere():
    for old, new in MOVED.items():
        assert resolve(f"hf_pretrain.{old}") is pkgutil.resolve_name(f"hf_pretrain.{new}")
    with pytest.raises(ImportError):
        from hf_pretrain.trainers import NeverReleased  # noqa: F401


@pytest.mark.parametrize("hook", ["count_labels", "_count_labels"])
@pytest.mark.parametrize("in_a_mixin", [False, True])
def test_a_hook_is_overridden_and_called_under_either_name(hook, in_a_mixin, arguments):
    counts = []

    def count(self, batch):
        counts.append(getattr(super(owner, self), hook)(batch))
        return counts[-1]

    owner = type("Owner", () if in_a_mixin else (CausalLMTrainer,), {hook: count})
    subclass = type("Subclass", (owner, CausalLMTrainer), {})
    trainer = subclass(decoder("rwkv"), arguments(max_steps=1), train_dataset=documents([12]), max_length=16)
    trainer.train()
    assert counts == [11]


def test_a_star_import_has_the_released_names():
    names = {}
    exec("from hf_pretrain.trainers import *", names)
    assert {"Run", "load_text", "parse_arguments"} <= names.keys()


def test_released_class_attributes_of_a_trainer(arguments):
    subclass = type("Subclass", (CausalLMTrainer,), {"_metrics_to_minimize": ("loss", "wer")})
    assert subclass(decoder("rwkv"), arguments(metric_for_best_model="wer")).args.greater_is_better is False
    with pytest.raises(TypeError, match="name one hook"):
        type("Both", (CausalLMTrainer,), {"count_labels": len, "_count_labels": sum})
