"""`--optim muon`, which stock `TrainingArguments` do not know, and `--optim_args` for it."""

import dataclasses
from typing import Any

from accelerate.utils import parse_flag_from_env

from hf_pretrain.errors import InputError, did_you_mean
from hf_pretrain.optim.muon import MuonConfig
from hf_pretrain.runs.presets import Layer

MUON = "muon"


def split_off_muon(settings: Layer) -> tuple[MuonConfig | None, Layer]:
    """Return the Muon that the settings ask for, or None, and the settings that are left for `TrainingArguments`."""
    if settings.get("optim") != MUON:
        return None, settings
    if settings.get("deepspeed") or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        raise InputError(
            "Muon needs whole matrices, which DeepSpeed does not give it. Pass --optim adamw_torch_fused, or shard "
            "with --fsdp instead."
        )
    others = {name: value for name, value in settings.items() if name not in ("optim", "optim_args")}
    return _muon_config(settings.get("optim_args", "")), others


def _muon_config(optim_args: str) -> MuonConfig:
    """Read text such as "momentum=0.9, ns_steps=6"."""
    known = [field.name for field in dataclasses.fields(MuonConfig)]
    values = {}
    for assignment in filter(str.strip, optim_args.split(",")):
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (equals and text):
            raise InputError(f"optim_args: {assignment.strip()} must be NAME=VALUE, such as momentum=0.9.")
        if name not in known:
            hint = did_you_mean(name, known) or f" It has {', '.join(known)}."
            raise InputError(f"optim_args: Muon has no setting {name}.{hint}")
        values[name] = _value_of(text)
    if not isinstance(values.get("nesterov", True), bool):
        raise InputError(f"optim_args: nesterov must be true or false, not {values['nesterov']!r}.")
    try:
        return MuonConfig(**values)
    except InputError as error:
        raise InputError(f"optim_args: {error}") from None


def _value_of(text: str) -> Any:
    """Return the number, truth value or None that `text` spells, or else the text."""
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return {"true": True, "false": False, "none": None, "null": None}.get(text.lower(), text)
