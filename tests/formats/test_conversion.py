import errno
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from hf_pretrain import CharTokenizer, InputError
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.conversion import convert

TEXT = "a <unk>\n\t 中😀 b"
WITHOUT_THE_PACKAGE = f"""
import sys
sys.modules["hf_pretrain"] = None
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("stock")
model, report = AutoModelForCausalLM.from_pretrained("stock", output_loading_info=True)
assert not any(report.values()), report
ids = tokenizer({TEXT!a}, return_tensors="pt").input_ids
assert tokenizer.decode(ids[0]) == {TEXT!a}
torch.save((ids, model(ids).logits), "result.pt")
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_deep_model_runs_in_transformers_without_this_package(save_native, tmp_path):
    native = save_native(num_hidden_layers=8)
    convert(str(native), tmp_path / "stock", "transformers")
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)
    model, tokenizer = load_pretrained(native)
    ids, logits = torch.load(tmp_path / "result.pt")
    assert ids.tolist() == [tokenizer.encode(TEXT)]
    assert_close(logits, model(ids).logits)


def test_the_way_back_from_transformers_is_exact(save_native, tmp_path):
    native = save_native()
    model, tokenizer = load_pretrained(native)
    again, same = load_pretrained(convert(str(native), tmp_path / "stock", "transformers"))
    assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert isinstance(same, CharTokenizer) and same.characters == tokenizer.characters


@pytest.mark.parametrize(
    ("options", "to", "reason"),
    [
        ({"ffn_pre": True}, "transformers", "no ffnPre"),
        ({"head_qk_dim": 4}, "transformers", "no headQK"),
        ({"num_hidden_layers": 1}, "transformers", "one layer"),
        ({"layer_norm_epsilon": 1e-3}, "transformers", "layer_norm_epsilon"),
        ({"intermediate_size": 20}, "pth", "intermediate_size at 64"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(save_native, tmp_path, options, to, reason):
    with pytest.raises(InputError, match=reason):
        convert(str(save_native(**options)), tmp_path / "out", to)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("existing", "destination", "to"),
    [("out/notes.txt", "out", "native"), ("a.pth", "a.pth", "pth"), ("vocab.json", "a.pth", "pth")],
)
def test_nothing_is_overwritten_unasked(save_native, tmp_path, existing, destination, to):
    native = str(save_native())
    (tmp_path / existing).parent.mkdir(exist_ok=True)
    (tmp_path / existing).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"already exists.*--overwrite"):
        convert(native, tmp_path / destination, to)
    assert contents(tmp_path) == before
    load_pretrained(convert(native, tmp_path / destination, to, overwrite=True))


def test_overwriting_replaces_only_the_model(save_native, tmp_path):
    native = save_native()
    (native / "notes.txt").write_text("mine")
    (native / "pytorch_model.bin").write_text("stale")
    convert(str(native), native, "transformers", overwrite=True)
    assert (native / "notes.txt").exists() and not (native / "pytorch_model.bin").exists()
    load_pretrained(native)


def test_checkpoints_of_one_run_share_a_folder(save_native, tmp_path):
    native = str(save_native())
    for name in "trained-1.pth", "trained-2.pth":
        convert(native, tmp_path / name, "pth")
    with pytest.raises(InputError, match=r"such as .*trained-2\.pth"):
        load_pretrained(tmp_path)


def test_a_failed_write_leaves_nothing(save_native, tmp_path, monkeypatch):
    def full_disk(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    native = save_native()
    before = contents(tmp_path)
    monkeypatch.setattr(CharTokenizer, "save_pretrained", full_disk)
    with pytest.raises(InputError, match="No space left"):
        convert(str(native), tmp_path / "new" / "out", "native")
    assert contents(tmp_path) == before
