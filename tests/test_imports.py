"""What importing the package costs, and that its models run without it."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_pretrain import BaichuanConfig, BaichuanForCausalLM, Rwkv4Config, Rwkv4ForCausalLM
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "hf_pretrain"


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def test_importing_loads_no_more_than_transformers_model_classes():
    added = python(
        "import sys\n"
        "from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM\n"
        "before = set(sys.modules)\n"
        "import hf_pretrain.cli\n"
        "print(*set(sys.modules) - before)",
        cwd=ROOT,
    ).split()
    assert {name.partition(".")[0] for name in added} - sys.stdlib_module_names == {"hf_pretrain"}
    assert not [name for name in added if name.startswith(("hf_pretrain.trainers", "hf_pretrain.data"))]


def test_help_loads_only_the_command_modules():
    added = python(
        "import contextlib, io, sys, hf_pretrain\n"
        "before = set(sys.modules)\n"
        "from hf_pretrain.cli import COMMANDS, main\n"
        "for argv in [['--help'], *([name, '--help'] for name in COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()) as shown:\n"
        "        main(argv)\n"
        "    assert 'usage:' in shown.getvalue()\n"
        "print(*set(sys.modules) - before)",
        cwd=ROOT,
    ).split()
    assert [name for name in added if not name.startswith("hf_pretrain.cli")] == []


def test_models_are_flat_and_import_only_their_siblings_and_the_fast_paths():
    for path in (PACKAGE / "models").rglob("*.py"):
        assert path.parent.name == "models"
        for name in imports_of(path):
            assert not name.startswith(("..", "hf_pretrain")) or name.startswith("hf_pretrain.ops."), (path, name)


def test_models_run_without_the_package_or_a_compiler(tmp_path):
    model = Rwkv4ForCausalLM(Rwkv4Config(vocab_size=9, hidden_size=8, num_hidden_layers=2, head_qk_dim=4))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(tmp_path / "saved")
    shutil.copytree(PACKAGE / "models", tmp_path / "copied")
    loss = python(
        "import sys, torch\n"
        "sys.modules['hf_pretrain'] = None\n"
        "from copied.modeling_rwkv4 import Rwkv4ForCausalLM\n"
        "ids = torch.arange(9)[None]\n"
        "loss = Rwkv4ForCausalLM.from_pretrained('saved')(ids, labels=ids).loss\n"
        "loss.backward()\n"
        "print(loss.item())",
        cwd=tmp_path,
        env=os.environ | {"PATH": ""},
    )
    ids = torch.arange(9)[None]
    assert float(loss) == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def test_a_decoder_and_its_tokenizer_load_without_the_package(tmp_path):
    tokenizer = train_sentencepiece(["the cat sat"], 270)
    sizes = {"vocab_size": 270, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = BaichuanConfig(**sizes, num_attention_heads=2, initializer_range=0.5, position_embedding="alibi")
    model = BaichuanForCausalLM(config)
    model.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    shutil.copytree(PACKAGE / "models", tmp_path / "copied")
    loss = python(
        "import sys\n"
        "sys.modules['hf_pretrain'] = None\n"
        "from transformers import AutoTokenizer\n"
        "from copied.modeling_baichuan import BaichuanForCausalLM\n"
        "tokenizer = AutoTokenizer.from_pretrained('tokenizer', trust_remote_code=True)\n"
        "ids = tokenizer.encode(' a  cat', return_tensors='pt')\n"
        "print(BaichuanForCausalLM.from_pretrained('saved')(ids, labels=ids).loss.item())",
        cwd=tmp_path,
        env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")},
    )
    ids = tokenizer.encode(" a  cat", return_tensors="pt")
    assert float(loss) == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)
