from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from hf_pretrain import InputError
from hf_pretrain.recipes.pretrain_rwkv import Options
from hf_pretrain.runs import RecipeOptions, arguments, parse_arguments, parser
from hf_pretrain.runs.presets import default_preset, lineage, merge, presets, recipe_of
from hf_pretrain.runs.record import RunRecord


@pytest.fixture
def parse(tmp_path):
    def run(*flags, yaml=None, encoding="utf-8"):
        if yaml is not None:
            (tmp_path / "my run.yaml").write_bytes(yaml.encode(encoding))
            flags = ["--config", str(tmp_path / "my run.yaml"), *flags]
        return parse_arguments(Options, recipe="pretrain_rwkv", default_config="rwkv-tiny", argv=flags)

    return run


def test_flags_override_the_file_which_overrides_the_defaults(parse):
    options, args = parse("--hidden_size", "48", yaml="hidden_size: 32\nmax_steps: 7\n")
    assert (options.hidden_size, args.max_steps, args.adam_beta2) == (48, 7, 0.99)
    assert options.chosen == {"config", "hidden_size", "max_steps"}
    assert args.output_dir == "runs/pretrain_rwkv"


def test_an_option_drops_an_inherited_one_that_it_excludes(parse):
    options, args = parse("--num_train_epochs", "2", "--lr_scheduler_type", "cosine")
    assert (args.max_steps, options.final_learning_rate) == (-1, None)
    assert parse("--config", "rwkv-enwik8", "--save_steps", "5")[0].save_every_epochs is None
    assert parse("--config", "rwkv-enwik8", "--max_steps", "-1")[1].num_train_epochs == 500


def test_an_options_class_declares_its_exclusive_options_or_gets_the_released_ones(tmp_path):
    @dataclass
    class Undeclared(RecipeOptions):
        save_every_epochs: int | None = None

    @dataclass
    class Declared(Undeclared):
        mutually_exclusive = (("save_every_epochs", "seed"),)

    def kept(options_class, flag):
        options, _ = parse_arguments(options_class, recipe="mine", default_config=str(defaults), argv=[flag, "5"])
        return options.save_every_epochs

    defaults = tmp_path / "defaults.yaml"
    defaults.write_text("save_every_epochs: 3")
    assert (kept(Undeclared, "--save_steps"), kept(Undeclared, "--seed")) == (None, 3)
    assert (kept(Declared, "--save_steps"), kept(Declared, "--seed")) == (3, None)


def test_every_preset_names_a_recipe_that_has_a_default_preset():
    recipes = {recipe_of(name) for name in presets()}
    scripts = {path.stem for path in presets()["rwkv-tiny"].parents[1].glob("[!_]*.py")}
    assert recipes == scripts - {"tokenize_corpus"}  # That one trains nothing.
    assert all(map(default_preset, recipes))
    assert (recipe_of("baichuan2-13b"), recipe_of("open-llama-tiny")) == ("pretrain_baichuan", "pretrain_open_llama")
    assert default_preset("train_ppo") == "ppo-tiny"


def test_a_renamed_recipe_keeps_its_presets_and_a_file_may_extend_any(parse, caplog):
    options, args = parse_arguments(
        Options, recipe="mine", default_config="rwkv-tiny", argv=["--config", "rwkv-enwik8"]
    )
    assert (options.hidden_size, args.output_dir) == (512, "runs/mine")
    assert parse(yaml="extends: cell-classifier-v1")[1].warmup_steps == 500
    assert "written for" not in caplog.text
    parse(yaml="recipe: train_ppo")
    assert "written for the recipe train_ppo" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it(encoding, parse):
    yaml = "learning_rate: 1e-3\r\n\r\nmax_steps: 10_000\r\nsave_steps: 1e3\r\nmax_length: 1e2\r\neval_strategy: no\r\n"
    options, args = parse(yaml=yaml + "data: café.txt\r\nffn_pre: yes\r\nreport_to: []", encoding=encoding)
    assert (args.learning_rate, args.max_steps, args.save_steps, args.eval_strategy) == (1e-3, 10_000, 1000, "no")
    assert (options.max_length, options.data, options.ffn_pre) == (100, ["café.txt"], True)


def test_text_stays_as_it_was_written(parse):
    options, args = parse(yaml="output_dir: 2024_01_02\nprompt: Yes\nrun_name: 1.10\nsave_steps: 0100\ndata: [007]")
    assert (args.output_dir, args.run_name, args.save_steps) == ("2024_01_02", "1.10", 100)
    assert (options.prompt, options.data) == ("Yes", ["007"])
    assert parse(yaml='{\n\t"prompt": "\\ud83d\\ude00"\n}')[0].prompt == "😀"


@pytest.fixture
def on_gpu(parse, monkeypatch):
    """The settings that are on, of those that a GPU changes."""

    def settings(*flags, **options):
        given = vars(parse(*flags, **options)[1])
        return {name for name in ("bf16", "fp16", "tf32", "torch_compile") if given.get(name)}

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(arguments, "notify_of_ignored", lambda *given: None)
    monkeypatch.setattr(arguments, "note_recipe_arguments", lambda args: None)
    monkeypatch.setattr(parser, "is_torch_tf32_available", lambda: True)
    monkeypatch.setattr(arguments, "_training_arguments", lambda given: SimpleNamespace(seed=0, **given))
    return settings


def test_gpu_settings_apply_only_on_a_gpu(on_gpu, caplog):
    assert on_gpu() == {"bf16", "torch_compile"}
    assert on_gpu("--use_cpu") == set()
    assert not caplog.text
    assert on_gpu("--config", "rwkv-enwik8") == {"bf16", "tf32", "torch_compile"}
    assert on_gpu("--config", "rwkv-enwik8", "--fp16") == {"fp16", "tf32", "torch_compile"}
    assert on_gpu("--config", "rwkv-enwik8", "--use_cpu") == set()
    assert on_gpu(yaml="extends: rwkv-enwik8\nuse_cpu: true") == set()
    assert "runs without its settings for one: bf16, tf32, torch_compile" in caplog.text


@pytest.mark.parametrize("preset", [name for name in presets() if not name.startswith(("ppo-", "grpo-"))])
def test_every_pretraining_preset_turns_on_bf16_and_the_compiler(preset):
    section = merge([{name: given.value for name, given in file.on_gpu.items()} for file in lineage(preset)])
    assert section.items() >= {"bf16": True, "torch_compile": True}.items()


def test_a_presets_gpu_settings_yield_to_the_user_the_launcher_and_the_card(on_gpu, monkeypatch, caplog):
    assert on_gpu("--use_liger_kernel") == {"bf16"}
    assert on_gpu("--use_liger_kernel", "--torch_compile") == {"bf16", "torch_compile"}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    assert on_gpu("--bf16") == on_gpu(yaml="on_gpu:\n  bf16: true") == {"bf16", "torch_compile"}
    assert on_gpu() == {"fp16", "torch_compile"}
    assert "has no bf16" in caplog.text
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert on_gpu() == {"torch_compile"}


@pytest.mark.parametrize("began", [set(), {"fp16"}])
def test_a_run_keeps_its_precision_when_its_presets_has_changed(began, on_gpu, tmp_path, caplog):
    RunRecord({"bf16": False, "fp16": "fp16" in began}).write(tmp_path)
    flags = "--config", "rwkv-enwik8", "--output_dir", str(tmp_path)
    assert on_gpu(*flags) == began | {"tf32"}
    assert "as it began" in caplog.text
    assert on_gpu("--resume_from_checkpoint", str(tmp_path / "checkpoint-5")) == began
    assert on_gpu(*flags, "--bf16") == on_gpu(*flags, "--overwrite_output_dir") == {"bf16", "tf32", "torch_compile"}


@pytest.mark.parametrize(
    ("flags", "yaml", "message"),
    [
        (["--learning_rat", "1"], None, "--learning_rat is not an option. Did you mean --learning_rate"),
        (["--lr", "1"], None, "Did you mean --learning_rate"),
        (["--config", "baichuan-tiny"], None, "a preset of another recipe"),
        (["--max_steps", "many"], None, "invalid int value"),
        (["--max_length", "0"], None, "max_length is 0, but must be above 0"),
        (["--fp16", "--bf16"], None, "At most one of fp16 and bf16"),
        (["--config", "rwkv-shakespear"], None, "Did you mean rwkv-shakespeare"),
        ([], "\nhiden_size: 3", "line 2: hiden_size is not an option. Did you mean hidden_size"),
        ([], "max_steps: 2.5", "line 1: max_steps is 2.5, but must be a whole number"),
        ([], "learning_rate: 0,001", "must be a number"),
        ([], "seed: 1\nseed: 2", "line 2: seed is set twice"),
        ([], "seed: [1\n", "not valid YAML"),
        ([], "seed: !!python/object:os.getcwd {}", "not valid YAML"),
        ([], "output_dir: [a]", "must be text"),
        (["--learning_rate", "inf"], None, "finite"),
        ([], "seed=1", "not a mapping"),
        ([], "extends: my run.yaml", "extends itself"),
    ],
)
def test_mistakes_are_named(flags, yaml, message, parse):
    with pytest.raises(InputError, match=message):
        parse(*flags, yaml=yaml)


def test_help_lists_presets_and_options(parse, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    with pytest.raises(SystemExit):
        parse("--help")
    usage, rest = capsys.readouterr().out.split("\n", 1)
    assert "rwkv-enwik8" in usage and "baichuan" not in usage
    assert {"--encoding", "--learning_rate"} <= set(rest.split())
