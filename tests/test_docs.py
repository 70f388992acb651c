"""The manual's examples, run for two steps on tiny stand-ins for the files and models that they name."""

import importlib
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, TrainingArguments

from hf_pretrain import CharTokenizer, Rwkv4Config, Rwkv4ForCausalLM, cli
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece
from hf_pretrain.runs.presets import presets
from tests.trainers.decoders import decoder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
LINES = [f"Once upon a time, {number} cats said: ROMEO{' and more' * (number % 7)}." for number in range(600)]
RECIPE = re.compile(r"(?:recipes/|hf_pretrain\.recipes\.)(\w+)(?:\.py)? ?(.*)")
OWN_SCRIPT = re.compile(r"python (\w+\.py) ?(.*)")
FILE_NAME = re.compile(r"# (\w[\w-]*\.(?:py|yaml))\n")
SHELL = ("", "sh", "bash")
# Their flags are checked, but they need a large model, several processes, or an original's files.
ONLY_PARSED = re.compile(
    r"--config \S*(\db|enwik8|minipile|\d\dm|sentiment|\.yaml)|SmolLM2-135M |grpo-instruct"
    r"|--deepspeed|--num_processes|\.pkl|trained-200|--tune_states|--to states|fetched|train_(ppo|grpo).py *('|$)"
)
NOT_FOR_PARSING = re.compile(r"--help|--train_config|deepspeed.json|^srun |ppo_config.yml|convert_hf_to_gguf")
FORMAT_VERSION = re.compile(r"(?m)^_?FORMAT\w*(?:, \w+)? = .*?(\d+)\W*$")
# Each module that sets the version of a stored format, and the file by which the page of formats knows it.
FORMATS = {
    "cells/class_scores.py": "held_out_probabilities.arrow",
    "cells/outputs.py": ".h5ad",
    "cells/score_folder.py": "perturbation.json",
    "data/cells/tokenizing.py": "tokenizing.json",
    "data/cells/vocabulary.py": "gene_medians.json",
    "data/text/blocks.py": "stream_N.safetensors",
    "data/text/manifest.py": "manifest.json",
    "files/cache.py": "summary.json",
    "files/checkpoints.py": "checkpoint.json",
    "files/side_files.py": ".safetensors",
    "models/configuration_decoder.py": "config.json",
    "models/configuration_rwkv4.py": "config.json",
    "models/configuration_rwkv7.py": "config.json",
    "models/tokenization_sentencepiece.py": "tokenizer_config.json",
    "runs/flags.py": "run_flags.json",
    "runs/record.py": "run.json",
    "trainers/rl/sample_log.py": "completions.jsonl",
}


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text_of(page))


def commands(code):
    lines = (line.partition(" #")[0].strip() for line in code.replace("\\\n", " ").splitlines())
    return [line for line in lines if line.startswith("hf-pretrain") or RECIPE.search(line) or OWN_SCRIPT.match(line)]


def has_examples(page):
    return any(language == "python" or (language in SHELL and commands(code)) for language, code in blocks(page))


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with pa.output_stream(name) as file:
        file.write(text.encode())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_text_files()
        write_cells()
        write_models()
    return folder


def write_text_files():
    for name in ("book.txt", "books/one.txt", "notes.txt"):
        write(name, "\n".join(LINES))
    for name in ("corpus", "pile", "wudao", "more"):
        write(f"{name}/0.jsonl.zst", "".join(json.dumps({"text": f"{name} {line}"}) + "\n" for line in LINES))
    write("prompts.txt", "Once upon\ncats said")
    write("held_out.txt", "a time")
    write("rewards.py", next(code for page in PAGES for _, code in blocks(page) if code.startswith("# rewards.py")))
    write("my-run.yaml", dict(blocks("docs/recipes.md"))["yaml"])


def write_cells():
    symbols = ["CD79A", "MS4A1", "CD74", *(f"GENE{number}" for number in range(37))]
    cells = anndata.AnnData(
        np.random.default_rng(0).poisson(1.0, (100, 40)).astype(np.float32),
        obs=pd.DataFrame({"cell_type": ["B cell", "T cell"] * 50}, index=[f"cell-{number}" for number in range(100)]),
        var=pd.DataFrame({"symbol": symbols}, index=[f"ENSG{number:011}" for number in range(40)]),
    )
    cells.obs["donor"] = np.arange(100) // 20
    write("dosage.csv", "".join(f"{symbol},{'in' * (row % 2)}sensitive\n" for row, symbol in enumerate(symbols)))
    for name in ("pbmc.h5ad", "new_sample.h5ad", "atlas/one.h5ad", "new/one.h5"):
        Path(name).parent.mkdir(exist_ok=True)
        cells.write_h5ad(name)
    cli.main(["tokenize-cells", "pbmc.h5ad", "--output", "cells"])


def write_models():
    pieces = train_sentencepiece(LINES, 330)
    sizes = {"vocab_size": 330, "n_embd": 16, "n_layer": 3, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2}
    sentiment = AutoConfig.for_model("gpt2", **sizes, pad_token_id=0, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    models = {
        "distilbert/distilgpt2": AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **sizes)),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": AutoModelForSequenceClassification.from_config(
            sentiment
        ),
        "path/to/Baichuan2-7B-Base": decoder("baichuan2-7b"),
    }
    for name, model in models.items():
        model.save_pretrained(name)
        pieces.save_pretrained(name)
    shutil.copy("distilbert/distilgpt2/tokenizer.model", ".")

    characters = CharTokenizer.from_text(LINES)
    for part in (
        characters,
        Rwkv4ForCausalLM(Rwkv4Config(vocab_size=len(characters), hidden_size=16, num_hidden_layers=2)),
    ):
        part.save_pretrained("rwkv")
    cli.main(["convert", "rwkv", "trained-500.pth"])


@pytest.fixture
def workspace(files, hub, tmp_path, monkeypatch):
    def shortened(args):
        args.max_steps, args.save_steps, args.eval_steps, args.use_cpu = 2, 2, 2, True
        args.hub_model_id = "OWNER/NAME"
        check(args)

    check = TrainingArguments.__post_init__
    monkeypatch.setattr(TrainingArguments, "__post_init__", shortened)
    monkeypatch.setattr("hf_pretrain.runs.run._SAMPLE_TOKENS", 5)
    monkeypatch.setattr("hf_pretrain.trainers.callbacks.curves.plot_log", lambda history, path, figures: path.touch())
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))


class Parsed(Exception):
    pass


def run_command(line, monkeypatch):
    if NOT_FOR_PARSING.search(line):
        return
    if line.startswith("hf-pretrain"):
        (cli.parse if ONLY_PARSED.search(line) else cli.main)(shlex.split(line)[1:])
        return
    if script := OWN_SCRIPT.match(line):
        monkeypatch.setattr("sys.argv", [script[1], *shlex.split(script[2])])
        runpy.run_path(script[1], run_name="__main__")
        return
    name, flags = RECIPE.search(line).groups()
    main = importlib.import_module(f"hf_pretrain.recipes.{name}").main
    if not ONLY_PARSED.search(line):
        flags = re.sub(r"--max_tokens \S+", "--max_tokens 7k", flags)  # It sets its own steps.
        main(shlex.split(re.sub(r"checkpoint-\d+", "checkpoint-2", flags)))
        return

    def stop(settings):
        raise Parsed

    with monkeypatch.context() as patch, pytest.raises(Parsed):
        patch.setattr("hf_pretrain.runs.arguments.prepare_launch", stop)
        patch.setenv("WORLD_SIZE", "8")
        main(shlex.split(flags))


@pytest.mark.parametrize("page", [page for page in PAGES if has_examples(page)], ids=lambda page: page.stem)
def test_examples_run(page, workspace, monkeypatch):
    """The blocks run in order. One that starts with a file's name, as a comment, is saved under that name."""
    names = {"__name__": "example"}
    for language, code in blocks(page):
        if file_name := FILE_NAME.match(code):
            write(file_name[1], code)
        if language == "python":
            if code.startswith("trainer.") and "trainer" not in names:
                exec(dict(blocks("README.md"))["python"], names)
            exec(compile(code, page.name, "exec"), names)
        elif language in SHELL:
            for line in commands(code):
                run_command(line, monkeypatch)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "tests/gpu/README.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", text_of(page))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], name


def test_the_readme_lists_every_page():
    readme = text_of("README.md")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_page_of_commands_is_complete():
    recipes = {path.stem for path in ROOT.glob("recipes/[!_]*.py")}
    assert set(re.findall(r"(?m)^\| \[`([\w-]+)`", text_of("docs/commands.md"))) == recipes | cli.COMMANDS.keys()


def test_the_page_of_presets_is_complete():
    assert presets().keys() - set(re.findall(r"`([^`]+)`", text_of("docs/presets.md"))) == set()


def test_the_page_of_formats_has_every_version():
    package = ROOT / "hf_pretrain"
    in_source = {
        path.relative_to(package).as_posix(): version[1]
        for path in package.rglob("*.py")
        if (version := FORMAT_VERSION.search(text_of(path)))
    }
    on_page = dict(re.findall(r"(?m)`([^`]+)` \| (\d+) \|$", text_of("docs/formats.md")))
    assert in_source == {module: on_page.get(file) for module, file in FORMATS.items()}
    assert on_page.keys() == set(FORMATS.values())


def test_no_install_command_looks_for_the_package_on_pypi():
    assert [page.name for page in PAGES if re.search(r"pip install \W?hf.pretrain(?![^\n`]* @ )", text_of(page))] == []
