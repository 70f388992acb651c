import pytest

from hf_pretrain.files import RunFile, register_files, run_files
from hf_pretrain.files.run_files import SAVED_MODEL, outputs_in, stale_files
from hf_pretrain.files.writing import atomic_write
from hf_pretrain.hub.scrubbing import scrub
from hf_pretrain.hub.snapshot import checkpoint_files, model_files, report_files

# Whether a new run replaces the file, a push uploads it, and a conversion deletes it.
FATES = {
    "model-00001-of-00002.safetensors": (True, True, True),
    "pytorch_model.bin": (False, True, True),
    "model.fp16.safetensors": (False, False, True),
    "vocab.json": (True, True, False),
    "vocab.txt": (False, True, False),
    "additional_chat_templates/tools.jinja": (False, True, True),
    "modeling_rwkv4.py": (True, False, True),
    "README.md": (False, True, False),
    "samples.jsonl": (True, False, False),
    "training_args.bin": (True, False, False),
    "optimizer.pt": (False, True, False),
    "ppo_value_head.safetensors": (True, True, False),
    "notes.txt": (False, False, False),
    "models/other.safetensors": (False, False, False),
}
LAZY_ROWS = [RunFile(r"critic\.pt", "model")]


def test_what_becomes_of_each_kind_of_file(tmp_path):
    for name in FATES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    outputs, stale = outputs_in(tmp_path), stale_files(tmp_path, SAVED_MODEL)
    pushed = {*checkpoint_files(tmp_path), *report_files(tmp_path)}
    assert {name: (tmp_path / name in outputs, name in pushed, tmp_path / name in stale) for name in FATES} == FATES


def test_a_trainer_adds_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setattr(run_files, "_table", list(run_files._table))
    monkeypatch.setattr(run_files, "_lazy_rows", list(run_files._lazy_rows))
    for name in ("critic.pt", "replay.txt"):
        (tmp_path / name).write_text("private")
    assert outputs_in(tmp_path) == checkpoint_files(tmp_path) == []

    def empty(file):
        with atomic_write(file) as draft:
            draft.touch()

    register_files(RunFile(r"replay\.txt", "training_state", scrub=empty), f"{__name__}:LAZY_ROWS")
    assert (model_files(tmp_path), checkpoint_files(tmp_path)) == (["critic.pt"], ["critic.pt", "replay.txt"])
    scrub(tmp_path)
    assert [path.read_text() for path in outputs_in(tmp_path)] == ["private", ""]
    with pytest.raises(ValueError, match="Choose from weights, model"):
        RunFile("head", "weight")
