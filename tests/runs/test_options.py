import importlib
from dataclasses import dataclass

import pytest

from hf_pretrain import InputError, MuonConfig
from hf_pretrain.recipes.pretrain_baichuan import Options
from hf_pretrain.runs import RecipeOptions, parse_arguments
from hf_pretrain.runs.presets import merge, presets, recipe_of


def parse(flags):
    return parse_arguments(Options, recipe="pretrain_baichuan", default_config="baichuan-tiny", argv=flags.split())


def test_muon_is_taken_out_of_the_training_arguments(tmp_path):
    options, args = parse("--optim muon --optim_args momentum=0.9,ns_steps=6,nesterov=false,initial_momentum=None")
    assert options.muon == MuonConfig(momentum=0.9, ns_steps=6, nesterov=False, initial_momentum=None)
    assert args.optim.value.startswith("adamw_torch") and not args.optim_args
    (tmp_path / "run.yaml").write_text("optim: muon\noptim_args: momentum=0.8")
    assert parse(f"--config {tmp_path}/run.yaml")[0].muon.momentum == 0.8
    options, args = parse(f"--config {tmp_path}/run.yaml --optim sgd")
    assert (options.muon, args.optim_args) == (None, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optim muon --optim_args momentun=0.9", "Did you mean momentum"),
        ("--optim muon --optim_args momentum", "NAME=VALUE"),
        ("--optim muon --optim_args momentum=high", "must be a number"),
        ("--optim muon --optim_args nesterov=maybe", "true or false"),
        ("--optim muon --deepspeed zero2", "--optim adamw_torch_fused"),
        ("--do_eval --do_train false", "hf-pretrain evaluate"),
        ("--lora_rank -1", "lora_rank"),
        ("--lora_rank 2 --lora_dropout 1", "lora_dropout"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(InputError, match=message):
        parse(flags)


def test_muon_is_refused_under_accelerates_deepspeed(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setattr("hf_pretrain.runs.arguments.deepspeed_layer", lambda chosen: {})
    with pytest.raises(InputError, match="DeepSpeed does not"):
        parse("--optim muon")


def test_another_schedule_or_length_drops_what_went_with_the_inherited_one():
    preset = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": {"a": 1}, "max_steps": 5}
    flags = {"lr_scheduler_type": "cosine", "max_tokens": 10}
    assert merge([preset, flags]) == flags
    assert merge([preset, {"lr_scheduler_type": "warmup_stable_decay"}]) == preset


def test_ignored_flags_say_so_and_a_presets_settings_do_not(caplog):
    parse("--config baichuan-7b --eval_strategy no --save_strategy no --do_train --lr_scheduler_type constant")
    assert "no effect" not in caplog.text
    ignored = {"do_eval": "", "do_predict": "", "eval_steps": 5, "eval_data": "x", "num_train_epochs": 2}
    ignored |= {"hub_model_id": "a/b", "length_column_name": "n", "lora_alpha": 4, "warmup_steps": 3, "run_name": "r"}
    ignored |= {"save_in_background": ""}
    flags = " ".join(f"--{name} {value}" for name, value in ignored.items())
    parse(f"--eval_strategy no --save_strategy no --max_steps 4 --lr_scheduler_type constant {flags}")
    assert {line.split()[0] for line in caplog.messages if "no effect" in line} == ignored.keys()


@pytest.mark.parametrize("recipe", sorted({recipe_of(name) for name in presets()}))
def test_help_fits_a_screen(recipe, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(f"hf_pretrain.recipes.{recipe}").main(["--help"])
    page = capsys.readouterr().out
    assert len(page.splitlines()) <= 55 and max(map(len, page.splitlines())) <= 120
    assert "--model_name_or_path" in page and "--learning_rate" in page and "--ddp_backend" not in page
    assert "\n  --skip_nonfinite  " in page and "\n  --skip_spikes  " in page


def test_help_explains_the_options_of_a_class_without_groups_and_help_all_everything(capsys, tmp_path):
    (tmp_path / "own.yaml").write_text("seed: 1")

    @dataclass
    class Own(RecipeOptions):
        """Train my way."""

        colour: str = "red"

    for flag, expected in ("--help", "Options:\n  --colour red"), ("--help-all", "--ddp_backend"):
        with pytest.raises(SystemExit):
            parse_arguments(Own, recipe="own", default_config=str(tmp_path / "own.yaml"), argv=[flag])
        page = capsys.readouterr().out
        assert expected in page and "[--config FILE]" in page
